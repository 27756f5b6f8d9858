"""A directory's manifest, which records the command that wrote each file, and so which files a command may replace.

A line is `name<TAB>command[<TAB>checksum]`, and the last line for a name is the valid one.
Version 0.1.0 wrote only the names.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sslkd.errors import UserError
from sslkd.io.checksum import compute_checksum
from sslkd.io.scope import check_not_input, get_scope, suspend_read_tracking

MANIFEST = ".sslkd-files"

# The scoring commands' files in a model directory are tuned for that model, and are removed when it is replaced.
_MODEL_COMMANDS = {"train", "select-model", "select-ctc-model", "estimate-hlda"}
_SCORING_COMMANDS = {
    "tune-ctc",
    "evaluate",
    "score-words",
    "rescore-words",
    "kaldi-score",
    "train-confidence",
    "score-ctc",
    "add-word-decoder",
}
# The settings of `sslkd run` decide which command of each set writes a directory.
_PIPELINE_ALTERNATIVES = ({"train", "select-model"}, {"make-ali", "align"}, {"make-sets", "make-ctc-sets"})
# Users correct these commands' text files by hand, so the manifest has their checksums.
_EDITABLE_OUTPUT_COMMANDS = ("prepare-", "align-folder", "decode-phones")
# These write one file for each utterance, and keep the files of other utterances.
_INCREMENTAL_COMMANDS = {"decode-phones"}

# For lines without a command: the writers of single files, by name.
_FILE_WRITERS = {
    r"(dev|test)\.(post\.(ark|ark\.json|scp)|phones\.hyp)|scores\.json|decoder\.json": "evaluate",
    r"(dev|test)\.words\.hyp|wer\.json": "score-words|rescore-words|kaldi-score",
    r"scales\.json": "score-words",
    r"confidence\.npz|nce\.json": "train-confidence",
}
# One command wrote all the other files. The first pattern that matches one of their names identifies it.
_DIRECTORY_WRITERS = {
    r"model\.json": "train|select-model",
    r"graph\.npz": "make-decoding-graph",
    r"gmm\.npz": "train-gmm",
    r"hlda\.npz": "estimate-hlda",
    r"labelled\.scp": "store-states",
    r"words\.ctm": "select-hypotheses",
    r"missing_words\.txt": "align",
    r"(.+)\.1\.scp": r"merge-shards --stem=\1",
    r"lat\.1\.gz": "merge-shards",
    r"ali\.ark": "make-ali",
    r"feats\.ark": "finish-feats",
    r"summary\.json": "make-sets|split",
    r"spk2utt": "prepare-timit|prepare-librispeech|prepare-demo",
    r"wav\.scp": "prepare-folder",
    r"feats\.scp": "draw-audio",
    r".+\.TextGrid": "decode-phones",
    r".+\.wav": "prepare-demo",
}
_UNKNOWN_WRITER = "another program"


class Entry(NamedTuple):
    """One file's record in a manifest."""

    writer: str
    """The command that wrote the file, or the candidates joined by '|'."""
    checksum: str = ""

    def is_written_by(self, commands: Collection[str]) -> bool:
        """Return whether one of `commands` wrote the file."""
        return any(command in commands for command in self.writer.split("|"))


def get_writer() -> str:
    """Return the name that manifests record for the running command."""
    return get_scope().command or _UNKNOWN_WRITER


def create_entry(path: Path, writer: str) -> Entry:
    """Return the entry for the file at `path`, which `writer` has just written."""
    is_editable = writer.startswith(_EDITABLE_OUTPUT_COMMANDS) and path.suffix != ".wav"
    return Entry(writer, str(compute_checksum(path)) if is_editable else "")


def format_entries(entries: Mapping[str, Entry]) -> bytes:
    """Return the manifest's lines for `entries`."""
    return os.fsencode("".join("\t".join([name, *filter(None, entries[name])]) + "\n" for name in sorted(entries)))


def append_entry(directory: Path, name: str, entry: Entry) -> None:
    """Add one line to the manifest. Unlike rewriting it, that keeps the lines of concurrent jobs."""
    if read_manifest(directory).get(name) != entry:
        with open(directory / MANIFEST, "ab") as stream:
            stream.write(format_entries({name: entry}))


def read_manifest(directory: Path) -> dict[str, Entry]:
    """Return the entries by file name; none if `directory` has no manifest."""
    rows = []
    with suppress(FileNotFoundError), suspend_read_tracking():
        rows = [os.fsdecode(line).split("\t") for line in (directory / MANIFEST).read_bytes().splitlines() if line]
    entries = dict(_infer_entries([row[0] for row in rows if len(row) == 1]))
    entries |= {row[0]: Entry(*row[1:3]) for row in rows if len(row) > 1}
    return {name: entry for name, entry in entries.items() if "/" not in name}


def _infer_entries(names: list[str]) -> Iterator[tuple[str, Entry]]:
    matches = (
        (re.fullmatch(pattern, name), writer) for pattern, writer in _DIRECTORY_WRITERS.items() for name in names
    )
    directory_writer = next((match.expand(writer) for match, writer in matches if match), _UNKNOWN_WRITER)
    for name in names:
        writers = (writer for pattern, writer in _FILE_WRITERS.items() if re.fullmatch(pattern, name))
        yield name, Entry(next(writers, directory_writer))
    if "scores.json" in names and "classes.txt" not in names:
        yield "classes.txt", Entry("evaluate")


def _list_equivalent_writers(writer: str) -> set[str]:
    alternatives = _PIPELINE_ALTERNATIVES if get_scope().is_pipeline else ()
    return next((commands for commands in alternatives if writer in commands), {writer})


def check_replaceable(path: Path, entry: Entry | None, writer: str) -> None:
    """Raise UserError unless `path` is absent, or is unedited output of `writer` and not an input."""
    if not os.path.lexists(path):
        return
    check_not_input(path)
    remedy = "remove it, or choose another output path"
    if entry is None or path.is_dir():
        raise UserError(f"{path}: was not written by sslkd; {remedy}")
    if not entry.is_written_by(_list_equivalent_writers(writer)):
        raise UserError(f"{path}: was written by {entry.writer.replace('|', ' or ')}, not by this command; {remedy}")
    if entry.checksum and path.is_file() and entry.checksum != str(compute_checksum(path)):
        raise UserError(f"{path}: was edited after {entry.writer} wrote it; {remedy}")


def list_replaced_files(directory: Path, names: Iterable[str], writer: str) -> set[str]:
    """Return the files that are removed when `writer` publishes `names`; raise UserError if one has to be kept."""
    entries, writers = read_manifest(directory), _list_equivalent_writers(writer)
    previous_names = {name for name, entry in entries.items() if entry.is_written_by(writers)}
    stale_names: set[str] = set()
    if writer in _MODEL_COMMANDS and (previous_names or get_scope().is_pipeline):
        stale_names = {name for name, entry in entries.items() if entry.is_written_by(_SCORING_COMMANDS)}
    replaced_names = set(names) if writer in _INCREMENTAL_COMMANDS else previous_names.union(names)
    for name in sorted(replaced_names - stale_names):
        check_replaceable(directory / name, entries.get(name), writer)
    for name in sorted(stale_names):
        check_not_input(directory / name)
    return replaced_names | stale_names
