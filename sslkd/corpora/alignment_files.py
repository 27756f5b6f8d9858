"""The output of align-folder: each recording's tiers or CTM files, and the table of utterances."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.corpora.recording_annotations import RecordingTranscript
from sslkd.data.annotations import AnnotationFile
from sslkd.data.intervals import Interval
from sslkd.data.tiers import Entry, find_unused_name, normalize_token
from sslkd.data.timed_transcript import SUFFIXES_BY_FORMAT, TimedTranscript, write_tiers
from sslkd.data.transcripts import clean_entries
from sslkd.errors import prefix_errors
from sslkd.io.atomic import open_atomic_file

# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_CELL_LENGTH = 2000


class TimedWord(NamedTuple):
    """A word and its phones, in seconds of the recording. `speaker` is as its tier names it."""

    interval: Interval
    confidence: float
    phones: list[Interval]
    speaker: str


class UtteranceRow(NamedTuple):
    """A row of the table. An utterance that could not be aligned has a `problem` and no `score`."""

    file: str
    speaker: str = ""
    start: float | None = None
    end: float | None = None
    score: float | None = None
    worst_word: str = ""
    problem: str = ""
    text: str = ""


def list_output_paths(stem_path: Path, output_format: str) -> list[Path]:
    """Return the files of one recording; `stem_path` is their path without a suffix."""
    suffixes = [SUFFIXES_BY_FORMAT[output_format], *([".phones.ctm"] if output_format == "ctm" else [])]
    return [stem_path.with_name(stem_path.name + suffix) for suffix in suffixes]


def write_alignment(
    paths: Sequence[Path], transcript: RecordingTranscript, words: Sequence[TimedWord], duration: float
) -> None:
    """Write `words` to the `paths` from `list_output_paths`."""
    files, suffix = transcript.files, paths[0].suffix.lower()
    if suffix == SUFFIXES_BY_FORMAT["ctm"]:
        words = sorted(words)
        tokens = [word.interval._replace(symbol=normalize_token(word.interval.symbol)) for word in words]
        TimedTranscript(files.key, tokens, duration, [word.confidence for word in words]).write(paths[0])
        TimedTranscript(files.key, sorted(phone for word in words for phone in word.phones), duration).write(paths[1])
        return
    base_paths = [path for path in files.annotation_paths if path.suffix.lower() == suffix]
    base_path = transcript.path if transcript.path in base_paths else next(iter(base_paths), None)
    tiers = {} if transcript.path == base_path else _copy_tiers(transcript)
    words_by_speaker = defaultdict(list)
    for word in sorted(words):
        words_by_speaker[word.speaker].append(word)
    has_several_speakers = len({sentence.tier_speaker for sentence in transcript.sentences}) > 1
    for speaker, speaker_words in sorted(words_by_speaker.items()):
        entries_by_kind = {
            "words": [word.interval for word in speaker_words],
            "phones": [phone for word in speaker_words for phone in word.phones],
            "confidence": [word.interval._replace(symbol=f"{word.confidence:.2f}") for word in speaker_words],
        }
        for kind, entries in entries_by_kind.items():
            name = f"{speaker} - {kind}" if speaker and has_several_speakers else kind
            tiers[find_unused_name(name, tiers)] = clean_entries(entries)
    write_tiers(paths[0], tiers, duration, files.audio_path, base_path)


def _copy_tiers(transcript: RecordingTranscript) -> dict[str, Sequence[Entry]]:
    """Return the interval tiers of the transcript's file, for output in another format."""
    tiers: dict[str, Sequence[Entry]] = {}
    if transcript.path in transcript.files.annotation_paths:
        file = AnnotationFile(transcript.path, transcript.files.audio_path)
        with prefix_errors(transcript.path):
            for index, name in enumerate(file.names):
                tiers[find_unused_name(name.text, tiers)] = clean_entries(file.load_tier(index)[0].entries)
    return tiers


def write_utterance_table(path: Path, rows: Iterable[UtteranceRow]) -> None:
    """Write `rows` as CSV, worst first, with the byte order mark by which spreadsheets recognise UTF-8."""
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(UtteranceRow._fields)
    ordered = sorted(rows, key=lambda row: (row.score is not None, row.score or 0))
    writer.writerows(map(_format_cell, row) for row in ordered)
    with open_atomic_file(path) as stream:
        stream.write(buffer.getvalue().encode("utf-8-sig", "replace"))


def _format_cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return "'" * value.lstrip(" ").startswith(_FORMULA_PREFIXES) + value[:_MAX_CELL_LENGTH]
    return "" if value is None else f"{value:.3f}"
