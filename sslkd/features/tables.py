"""Table-to-table feature operations: the equivalents of copy-feats, compute-cmvn-stats, apply-cmvn and others."""

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from sslkd.errors import UserError
from sslkd.features.cmvn import Features, accumulate_cmvn_stats, normalize_utterances
from sslkd.features.provenance import Description, record_cmvn
from sslkd.io.records import MATRIX, SPEECH_COMPRESSION, encode_record
from sslkd.io.specifiers import is_table_specifier, strip_table_prefix
from sslkd.io.streams import open_output, read_input_lines
from sslkd.io.tables import Table, read_object
from sslkd.io.textfile import parse_keyed_lines
from sslkd.io.writer import open_table_writer

log = logging.getLogger(__name__)


def write_features(
    feats: Features, wspecifier: str, description: dict[str, Any] | None = None, compress: bool = False
) -> None:
    """Write `feats` as float32 matrices to `wspecifier`, and log the utterance and frame counts."""
    utterance_count = frame_count = 0
    with open_table_writer(wspecifier, description, SPEECH_COMPRESSION if compress else None) as write:
        for key, matrix in feats:
            write(key, matrix.astype(np.float32, copy=False))
            utterance_count, frame_count = utterance_count + 1, frame_count + len(matrix)
    log.info("done %d utterances (%d frames)", utterance_count, frame_count)


def copy_features(rspecifier: str, wspecifier: str, compress: bool = False) -> None:
    """Copy a feature table and its description."""
    table = Table(rspecifier, MATRIX)
    write_features(table, wspecifier, dict(table.description), compress)


def map_features(
    transform: Callable[[np.ndarray], np.ndarray],
    update_description: Callable[[Description], Description],
    rspecifier: str,
    wspecifier: str,
) -> None:
    """Apply `transform` to each matrix, and `update_description` to the table's description."""
    table = Table(rspecifier, MATRIX)
    feats = ((key, transform(matrix)) for key, matrix in table)
    write_features(feats, wspecifier, update_description(table.description))


def require_uniform_dimension(feats: Features, table_name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the non-empty matrices of `feats`; raise UserError if their dimensions differ."""
    dimension = 0
    for key, matrix in feats:
        if not matrix.size:
            log.warning("%s: skipping '%s': it has no frames", table_name, key)
            continue
        dimension = dimension or matrix.shape[1]
        if matrix.shape[1] != dimension:
            raise UserError(f"{table_name}: '{key}' has {matrix.shape[1]} columns, but earlier ones have {dimension}")
        yield key, matrix


def make_speaker_lookup(utt2spk: str | None, spk2utt: str | None = None) -> Callable[[str], str]:
    """Return a function from utterance id to speaker id. With neither file, it is the identity."""
    source = utt2spk or spk2utt
    if not source:
        return lambda key: key
    lines = read_input_lines(strip_table_prefix(source))
    if utt2spk:
        speakers = parse_keyed_lines(lines, lambda line: line.parse_fields("utterance speaker", 2, 2)[1])
    else:
        keys_by_speaker = parse_keyed_lines(lines, lambda line: line.fields[1:])
        speakers = {key: speaker for speaker, keys in keys_by_speaker.items() for key in keys}

    def get_speaker(key: str) -> str:
        if key not in speakers:
            raise UserError(f"{source}: has no speaker for '{key}'")
        return speakers[key]

    return get_speaker


def compute_cmvn_stats(rspecifier: str, output: str, utt2spk: str | None, spk2utt: str | None) -> None:
    """Write CMVN statistics to `output`: a wspecifier, or a file for global statistics."""
    feats = require_uniform_dimension(Table(rspecifier, MATRIX), rspecifier)
    is_global = not is_table_specifier(output)
    if is_global and (utt2spk or spk2utt):
        raise UserError(f"'{output}': statistics for each speaker need a wspecifier, such as ark:cmvn.ark")
    statistics = accumulate_cmvn_stats(feats, (lambda _: "") if is_global else make_speaker_lookup(utt2spk, spk2utt))
    if not statistics:
        raise UserError(f"{rspecifier}: has no frames")
    if is_global:
        with open_output(output) as stream:
            stream.write(encode_record(statistics[""]))
    else:
        write_statistics(statistics, output)


def write_statistics(statistics: dict[str, np.ndarray], wspecifier: str) -> None:
    """Write the CMVN `statistics` to `wspecifier`, sorted by key."""
    with open_table_writer(wspecifier) as write:
        for name in sorted(statistics):
            write(name, statistics[name])


def apply_cmvn(source: str, rspecifier: str, wspecifier: str, utt2spk: str | None, norm_vars: bool) -> None:
    """Normalise a feature table with the statistics in `source`: an rspecifier, or a file of global statistics."""
    get_speaker = make_speaker_lookup(utt2spk)
    global_stats = None if is_table_specifier(source) else read_object(source, MATRIX)
    load_stats = lru_cache(maxsize=1024)(Table(source, MATRIX).read) if global_stats is None else lambda _: global_stats
    table = Table(rspecifier, MATRIX)
    group = "global" if global_stats is not None else "speaker" if utt2spk else "utterance"
    feats = normalize_utterances(
        require_uniform_dimension(table, rspecifier), lambda key: load_stats(get_speaker(key)), norm_vars
    )
    write_features(feats, wspecifier, record_cmvn(table.description, group, norm_vars))
