"""Timed labels as arrays: read from CTM files and from the phone tiers of TextGrids, and formatted as CTM."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sslkd.data.textgrid import read_textgrid
from sslkd.data.tiers import PHONE_TIER_NAMES, ROUNDING_SECONDS, split_tier_name
from sslkd.errors import ErrorHandler, UserError, prefix_errors, raise_error
from sslkd.io.columns import Columns, parse_blocks
from sslkd.io.fingerprint import walk_files
from sslkd.io.textfile import normalize_text, read_blocks

SILENCE = "sil"
_COMMENT = re.compile(r"^[^\S\n]*;;.*", re.MULTILINE)


class Interval(NamedTuple):
    """A symbol, and its start and end in seconds."""

    start: float
    end: float
    symbol: str


# A timeline is a structured array of intervals in time order: a corpus has too many for one object each.
TIMELINE_DTYPE = np.dtype([("start", float), ("end", float), ("symbol", object)])


def make_timeline(starts: ArrayLike, ends: ArrayLike, symbols: list[str]) -> np.ndarray:
    """Return an array of TIMELINE_DTYPE, with the symbols in NFC."""
    timeline = np.zeros(len(symbols), TIMELINE_DTYPE)
    normalized = {symbol: sys.intern(normalize_text(symbol)) for symbol in set(symbols)}
    timeline["start"], timeline["end"], timeline["symbol"] = starts, ends, list(map(normalized.__getitem__, symbols))
    return timeline


def read_ctm(path: Path, report: ErrorHandler = raise_error) -> dict[tuple[str, str], np.ndarray]:
    """Return the timeline of each (utterance or recording, channel), and pass each error to `report`."""
    indices_by_key = defaultdict[tuple[str, str], int](count().__next__)

    def parse_columns(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        columns.check_field_count("utterance channel start duration phone", 5, 6)
        starts, durations = columns.parse_seconds(2), columns.parse_seconds(3)
        if (np.minimum(starts, durations) < 0).any():
            raise UserError("the start and the duration cannot be negative")
        row_keys = zip(columns[0].tolist(), columns[1].tolist(), strict=True)
        timeline = make_timeline(starts, starts + durations, columns[4].tolist())
        return np.fromiter(map(indices_by_key.__getitem__, row_keys), np.int32), timeline

    blocks = (
        block._replace(text=_COMMENT.sub("", block.text)) if ";;" in block.text else block
        for block in read_blocks(path)
    )
    parsed_blocks = list(parse_blocks(blocks, parse_columns, report))
    if not indices_by_key:
        return {}
    keys = list(indices_by_key)
    key_indices, rows = map(np.concatenate, zip(*parsed_blocks, strict=True))
    parsed_blocks.clear()
    order = np.lexsort((rows["end"], rows["start"], key_indices))
    key_indices, rows = key_indices[order], rows[order]
    is_same_key = key_indices[:-1] == key_indices[1:]
    is_overlap = (rows["end"][:-1] - rows["start"][1:] > ROUNDING_SECONDS) | (rows[:-1] == rows[1:])
    overlap_indices = np.flatnonzero(is_same_key & is_overlap)
    # Report only the first overlap of each timeline.
    for index in overlap_indices[np.unique(key_indices[overlap_indices], return_index=True)[1]]:
        first, second = rows[index], rows[index + 1]
        problem = f"'{first['symbol']}' overlaps '{second['symbol']}' at {second['start']:g} s"
        hint = "the fourth field is a duration, not an end time"
        report(UserError(f"{path}: in '{keys[key_indices[index]][0]}', {problem}; {hint}"))
    return dict(zip(keys, np.split(rows, np.flatnonzero(~is_same_key) + 1), strict=True))


def format_ctm_lines(key: str, intervals: Iterable[Interval]) -> Iterator[str]:
    """Return a five-field CTM line for each interval, on channel 1."""
    return (
        f"{key} 1 {_format_seconds(start)} {_format_seconds(end - start)} {symbol}" for start, end, symbol in intervals
    )


def _format_seconds(seconds: float) -> str:
    """Seven decimals hold any 16 kHz sample's time exactly."""
    return f"{seconds:.7f}".removesuffix("00000")


def find_textgrids(directory: Path, report: ErrorHandler = raise_error) -> dict[str, Path]:
    """Return the TextGrids by stem, at any depth: the Montreal Forced Aligner makes a directory for each speaker."""
    paths_by_stem: dict[str, Path] = {}
    for path in walk_files(directory):
        if path.suffix.lower() == ".textgrid" and paths_by_stem.setdefault(path.stem, path) != path:
            problem = f"has the same name as {paths_by_stem[path.stem]}"
            report(UserError(f"{path}: {problem}; name each after its utterance"))
    return paths_by_stem


def read_phone_tiers(path: Path) -> dict[str, np.ndarray]:
    """Return the timeline of each 'SPEAKER - phones' tier by speaker ('' for 'phones'), with blanks as silence."""
    grid, timelines = read_textgrid(path), {}
    with prefix_errors(path):
        for tier in grid.tiers:
            kind, speaker = split_tier_name(tier.name)
            if kind in PHONE_TIER_NAMES and tier.is_interval_tier:
                if speaker in timelines:
                    raise UserError(f"two tiers are named '{tier.name}'; rename one")
                tier.check_complete()
                entries = [(start, end, token or SILENCE) for start, end, token in tier.normalize_entries()]
                timelines[speaker] = np.array(entries, TIMELINE_DTYPE)
        if not timelines:
            tier_names = ", ".join(tier.name for tier in grid.tiers)
            raise UserError(f"no interval tier is named 'phones' (it has {tier_names})")
    return timelines
