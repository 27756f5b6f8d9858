"""Validation of data directories: all format errors at once, and held-out speech that occurs in training sets."""

import math
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path

from sslkd.data.classes import ClassTable, ScoreMap
from sslkd.data.datadir import DataDir, find_originals, find_sets
from sslkd.data.leaks import find_leaks, list_source_intervals
from sslkd.data.listing import parse_transcript
from sslkd.errors import UserError, format_error, format_truncated_list
from sslkd.io.audio import MAX_OVERSHOOT_SECONDS, open_recording
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.records import INTEGERS, MATRIX, RecordType
from sslkd.io.tables import Table
from sslkd.io.textfile import parse_keyed_lines, read_lines

# Adjacent segments of one recording may share this much padding.
_PADDING_SECONDS = 0.5


class _Problems(dict[str, None]):
    """An ordered set of error messages."""

    def add(self, error: Exception | str) -> None:
        """Record `error`, unless its message is already recorded."""
        self[error if isinstance(error, str) else format_error(error)] = None

    def run_check(self, check: Callable[..., object], *arguments: object) -> None:
        """Call `check` with `arguments`, and record the error that it raises."""
        try:
            check(*arguments)
        except (UserError, OSError) as error:
            self.add(error)


def find_problems(path: Path, check_audio: bool = False, check_labels: bool = True) -> list[str]:
    """Return the error messages for `path`, a data directory or a DATA directory of several.

    With `check_audio`, the audio is checked even where there is a feats.scp. `check_labels` covers frame labels.
    """
    problems = _Problems()
    if not path.is_dir():
        raise UserError(f"{path}: no such directory")
    is_corpus = (path / "train").is_dir() and not (path / "utt2spk").exists()
    sets = find_sets(path, problems.add) if is_corpus else {"": DataDir(path, problems.add)}
    for directory in sets.values():
        _check_directory(directory, problems, not check_audio and directory.has_file("feats.scp"), check_labels)
    if check_labels and (path / "classes.txt").exists():
        problems.run_check(ClassTable.read, path / "classes.txt")
    if check_labels and (path / "score_map.txt").exists():
        problems.run_check(ScoreMap, path / "score_map.txt", ClassTable(()))
    for held_out, training in product(("dev", "test"), ("train", "unlabelled")):
        if held_out in sets and training in sets:
            problems.run_check(_check_sets_disjoint, sets[held_out], sets[training])
    if "unlabelled" in sets:
        problems.run_check(_check_ids_disjoint, sets["unlabelled"], sets["train"])
    return list(problems)


def _check_directory(directory: DataDir, problems: _Problems, uses_feats: bool, check_labels: bool) -> None:
    path = directory.path

    def check_keys(name: str, keys: Collection[str], requires_all: bool) -> None:
        if extra_keys := [key for key in keys if key not in directory.speakers]:
            problems.add(f"{path / name}: has {format_truncated_list(extra_keys)}, which utt2spk does not list")
        if requires_all and (missing_keys := [key for key in directory.speakers if key not in keys]):
            problems.add(f"{path / name}: lacks {format_truncated_list(missing_keys)}, which utt2spk lists")

    def check_speakers() -> None:
        if not directory.original_utterances:
            problems.add(f"{path / 'utt2spk'}: lists no utterances")

    def check_table(name: str, record_type: RecordType, requires_all: bool) -> None:
        table = Table(f"scp:{path / name}", record_type)
        table.locations = directory.read_script(name)
        for key, location in table.locations.items():
            if location.is_file:
                problems.run_check(table.probe_rows, key)
        check_keys(name, table.locations, requires_all)

    def check_audio() -> None:
        if not directory.has_file("wav.scp"):
            raise UserError(f"{path}: has neither wav.scp nor feats.scp")
        _check_recordings(directory, problems)
        check_keys("segments" if directory.has_file("segments") else "wav.scp", directory.segments, True)

    problems.run_check(check_speakers)
    if uses_feats:
        problems.run_check(check_table, "feats.scp", MATRIX, True)
    else:
        problems.run_check(check_audio)
    if check_labels and directory.has_file("ali.scp"):
        problems.run_check(check_table, "ali.scp", INTEGERS, False)
    if check_labels:
        problems.run_check(lambda: directory.timed_labels)
    if directory.has_file("utt2episode"):
        problems.run_check(lambda: check_keys("utt2episode", directory.listed_episodes, False))
    if directory.has_file("text"):
        lines = read_lines(path / "text")
        problems.run_check(lambda: check_keys("text", parse_keyed_lines(lines, parse_transcript, problems.add), False))


def _check_recordings(directory: DataDir, problems: _Problems) -> None:
    """Check each audio file's header, and the segments against its duration. Commands in wav.scp are not run."""

    def probe_duration(key: str) -> tuple[float, str]:
        location = directory.recordings[key]
        if not location.is_file:
            return math.inf, ""
        try:
            with open_recording(location) as recording:
                return recording.duration_seconds, ""
        except UserError as error:
            return math.inf, f"{directory.path / 'wav.scp'}: '{key}' ({location.source}): {error}"

    durations = {}
    results = map_in_threads(probe_duration, directory.recordings, count_available_cores(), 64)
    for key, (duration, problem) in zip(directory.recordings, results, strict=True):
        durations[key] = duration
        if problem:
            problems.add(problem)
    for recording, start, end, _, source_line in directory.segments.values() if directory.has_file("segments") else ():
        if recording not in durations:
            problems.add(f"{source_line}: the recording '{recording}' is not in wav.scp")
        elif start >= durations[recording] or end > durations[recording] + MAX_OVERSHOOT_SECONDS:
            problems.add(f"{source_line}: the segment is outside the {durations[recording]:g} s of '{recording}'")


def _check_ids_disjoint(first: DataDir, second: DataDir) -> None:
    originals = find_originals([*first.copies.items(), *second.copies.items()])
    second_ids = {originals.get(key, key) for key in second.speakers}
    if shared_keys := [key for key in first.speakers if originals.get(key, key) in second_ids]:
        raise UserError(
            f"{format_truncated_list(shared_keys)} of {first.path} are in {second.path} too; remove them from one"
        )


def _check_sets_disjoint(held_out: DataDir, training: DataDir) -> None:
    """Raise UserError if the sets share an utterance id, features, audio, or a copy of an audio file."""
    _check_ids_disjoint(held_out, training)
    if leaks := find_leaks(list_source_intervals(held_out), list_source_intervals(training), _PADDING_SECONDS):
        pairs = format_truncated_list([f"{held_out_key} (as {key})" for key, held_out_key in leaks.items()])
        raise UserError(f"the speech {pairs} of {held_out.path} is in {training.path} too; remove it from one")
