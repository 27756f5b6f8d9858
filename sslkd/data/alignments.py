"""Stage 2: one class table for a corpus, and each set's labels as an archive that matches its features."""

import logging
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sslkd.data.classes import ClassTable, load_class_tables, reconcile_class_tables
from sslkd.data.datadir import DataDir, find_sets
from sslkd.data.intervals import TIMELINE_DTYPE
from sslkd.data.labels import (
    NO_LABEL,
    FrameTiming,
    collapse_label_runs,
    compute_frame_labels,
    describe_labels,
    match_label_length,
)
from sslkd.data.lexicon import Lexicon
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.io.atomic import create_atomic_directory, write_transcripts
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.specifiers import make_ark_scp_wspecifier
from sslkd.io.streams import read_input_lines
from sslkd.io.tables import Table
from sslkd.io.writer import open_table_writer

log = logging.getLogger(__name__)


def count_pdfs(kaldi_model: Path) -> int:
    """Return the number of pdfs of a Kaldi model, from hmm-info."""
    for line in read_input_lines(f"hmm-info --print-args=false {shlex.quote(str(kaldi_model))} |"):
        if match := re.fullmatch(r"number of pdfs (\d+)", line.text):
            return int(match[1])
    raise UserError(f"{kaldi_model}: the output of hmm-info has no 'number of pdfs' line")


def write_class_table(
    data: Path, output: Path, num_classes: int | None, kaldi_ali_dirs: Sequence[Path], units: str | None = None
) -> None:
    """Write the corpus's class table to `output`.

    Its source is the first of: the Kaldi model's pdfs, DATA/classes.txt, the transcripts read as `units`, the labels.
    """
    classes_path = data / "classes.txt"
    is_listed = classes_path.exists() and not kaldi_ali_dirs
    tables_by_source = load_class_tables(classes_path if is_listed else None, num_classes)
    for path in kaldi_ali_dirs:
        tables_by_source[str(path)] = ClassTable.from_count(count_pdfs(path / "final.mdl"))
    trees = [path / "tree" for path in kaldi_ali_dirs if (path / "tree").exists()]
    if len({tree.read_bytes() for tree in trees}) > 1:
        raise UserError(f"{', '.join(map(str, trees))} differ, and so do their pdfs; align every set with one model")
    classes = reconcile_class_tables(tables_by_source) or (
        _collect_transcript_classes(data, units) if units else _collect_label_classes(data)
    )
    classes.write(output)
    log.info("%d classes", len(classes))


def _collect_transcript_classes(data: Path, units: str) -> ClassTable:
    sets = [directory for name, directory in find_sets(data).items() if name != "unlabelled"]
    text_paths = [directory.path / "text" for directory in sets if not directory.label_file]
    transcript_symbols = Lexicon.from_corpus(data, units).collect_symbols(text_paths)
    timed_symbols = set().union(*(directory.timed_symbols for directory in sets))
    if len(timed_symbols & transcript_symbols) < len(timed_symbols) / 2:
        examples = format_truncated_list(sorted(timed_symbols - transcript_symbols))
        problem = f"timed labels such as {examples} are not units of the transcripts"
        raise UserError(f"{data}: {problem}; use one phone set for both")
    return ClassTable(tuple(sorted(transcript_symbols | timed_symbols)))


def _collect_label_classes(data: Path) -> ClassTable:
    sets = [directory for name, directory in find_sets(data).items() if name != "unlabelled" and directory.label_file]
    if not sets:
        raise UserError(
            f"{data / 'train'}: has no labels; add text, phones.ctm, textgrids or ali.scp, or give --kaldi-ali-dir"
        )
    tables = [
        Table(f"scp:{directory.path / 'ali.scp'}", INTEGERS) for directory in sets if directory.has_file("ali.scp")
    ]
    classes_by_source = {table.name: ClassTable.from_description(table.description) for table in tables}
    if classes := reconcile_class_tables(classes_by_source):
        return classes
    if len(tables) == len(sets):
        return ClassTable.from_count(1 + max(int(labels.max(initial=0)) for table in tables for _, labels in table))
    if tables:
        raise UserError(f"{data}: some sets have numbered labels and some have named ones; add classes.txt")
    train_symbols, *held_out_symbols = (directory.timed_symbols for directory in sets)
    for directory, symbols in zip(sets[1:], held_out_symbols, strict=True):
        lowercase_symbols = {symbol.lower() for symbol in train_symbols - symbols}
        if mismatches := sorted(symbol for symbol in symbols - train_symbols if symbol.lower() in lowercase_symbols):
            examples = format_truncated_list(mismatches)
            raise UserError(f"{directory.path}: the phones {examples} are in another letter case than train's")
    return ClassTable(tuple(sorted(train_symbols.union(*held_out_symbols))))


@contextmanager
def open_alignment_writer(
    directory: Path, classes: ClassTable, feats: Table, allow_empty: bool = False
) -> Iterator[Callable[[str, np.ndarray, Sequence[str]], None]]:
    """Yield a function of (key, labels, phones) that fills ali.ark, ali.scp and phones.text in `directory`."""
    description = describe_labels(classes, FrameTiming.from_description(feats.description))
    wspecifier = make_ark_scp_wspecifier(directory, "ali")
    phones: dict[str, Sequence[str]] = {}

    def write_alignment(key: str, labels: np.ndarray, symbols: Sequence[str]) -> None:
        write_labels(key, labels)
        phones[key] = symbols

    with open_table_writer(wspecifier, description, allow_empty=allow_empty) as write_labels:
        yield write_alignment
    classes.write(directory / "classes.txt")
    write_transcripts(directory / "phones.text", {key: symbols for key, symbols in phones.items() if symbols})
    log.info("%d of %d utterances have labels", len(phones), len(feats.locations))


def make_alignments(
    directory: DataDir, feats_rspecifier: str, classes: ClassTable, output: Path, kaldi_ali_dirs: Sequence[Path]
) -> None:
    """Write one label per feature frame to `output`, for each labelled utterance of `directory`."""
    feats = Table(feats_rspecifier, MATRIX)
    timing = FrameTiming.from_description(feats.description)
    labelled_keys, adjusted_count = set(), 0
    with (
        create_atomic_directory(output) as staging,
        open_alignment_writer(staging, classes, feats, allow_empty=True) as write_alignment,
    ):
        for source, key, input_labels in _iterate_input_labels(directory, kaldi_ali_dirs, classes):
            if key not in feats:
                continue
            frame_count, _ = feats.probe_rows(key)
            with prefix_errors(f"{source}: '{key}'"):
                if key in labelled_keys:
                    raise UserError("is aligned in two directories; give each once")
                if input_labels.dtype != TIMELINE_DTYPE:
                    labels = match_label_length(input_labels, frame_count, len(classes))
                    adjusted_count += len(input_labels) != frame_count
                    symbols = [classes.symbols[column] for column in collapse_label_runs(labels)]
                else:
                    offset = directory.timed_labels[key].offset
                    labels = compute_frame_labels(input_labels, frame_count, timing, classes, offset)
                    symbols = input_labels["symbol"].tolist()
            if (labels != NO_LABEL).any():
                write_alignment(key, labels, symbols if classes.is_named else [])
                labelled_keys.add(key)
        if not labelled_keys and directory.label_file and not kaldi_ali_dirs:
            raise UserError(f"{directory.path / directory.label_file}: has no label for any frame of {feats.name}")
    if adjusted_count:
        log.info("%d alignments were trimmed or padded by 1 or 2 frames", adjusted_count)


def _iterate_input_labels(
    directory: DataDir, kaldi_ali_dirs: Sequence[Path], classes: ClassTable
) -> Iterator[tuple[object, str, np.ndarray]]:
    """Yield (source, key, labels), where the labels are one class per frame or a timeline."""
    for path in kaldi_ali_dirs:
        archives = sorted(path.glob("ali.*.gz"))
        if not archives:
            raise UserError(f"{path}: has no ali.*.gz; give a Kaldi alignment directory, as align_si.sh writes")
        unzip_command = shlex.join(["gunzip", "-c", *map(str, archives)])
        convert_command = shlex.join(["ali-to-pdf", "--print-args=false", str(path / "final.mdl"), "ark:-", "ark:-"])
        table = Table(f"ark:{unzip_command} | {convert_command} |", INTEGERS)
        yield from ((path, key, labels) for key, labels in table)
    if kaldi_ali_dirs:
        return
    if directory.label_file == "ali.scp":
        table = Table(f"scp:{directory.path / 'ali.scp'}", INTEGERS)
        reconcile_class_tables({"the corpus": classes, table.name: ClassTable.from_description(table.description)})
        yield from ((table.name, key, table[key]) for key in sorted(table.locations))
    elif directory.label_file:
        source = directory.path / directory.label_file
        yield from ((source, key, directory.timed_labels[key].timeline) for key in sorted(directory.timed_labels))
