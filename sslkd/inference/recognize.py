"""The `recognize` command: output files for recordings, and suggestions of what to label next."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from sslkd.corpora.pairing import get_recording_id, pair_annotation_files, pair_text_files
from sslkd.corpora.recording_annotations import list_annotated_spans
from sslkd.corpora.recording_files import AUDIO_SUFFIXES, RecordingFiles
from sslkd.data.annotations import OUTPUT_TIER_PREFIX, TierQuery
from sslkd.data.tiers import normalize_token
from sslkd.data.timed_transcript import SUFFIXES_BY_FORMAT, TimedTranscript
from sslkd.errors import UserError
from sslkd.inference.audio_files import find_audio_files
from sslkd.inference.recognizer import Recognizer
from sslkd.inference.speech_segments import Span
from sslkd.inference.transcription import ScoredSegment

log = logging.getLogger(__name__)

_MIN_SUGGESTION_SECONDS = 1.0
_WORD_FORMATS = ("txt", "srt")


class RecognitionOptions(NamedTuple):
    """Where and in which formats to write, which tier has the existing labels, and which channel to read."""

    output_directory: Path
    formats: Sequence[str]
    tier_name: str | None
    channel: int


def recognize_recordings(
    recognizer: Recognizer, arguments: Sequence[Path], options: RecognitionOptions
) -> tuple[list[ScoredSegment], list[UserError]]:
    """Write the timed tokens of each recording among the files and directories `arguments`.

    Return the unlabelled segments, lowest confidence first, and the error of each recording that is not written.
    """
    names = find_audio_files(arguments)
    output_paths = {path: _list_output_paths(name, options) for path, name in names.items()}
    if not recognizer.word_decoder and (formats := [name for name in options.formats if name in _WORD_FORMATS]):
        hint = "use a model of --methods ctc or selftrain, or another --format"
        raise UserError(f"{recognizer.model_directory}: gives phones, and --format {formats[0]} needs words; {hint}")
    audio_paths: dict[str, Path] = {}
    for path, name in names.items():
        key = normalize_token(" ".join(name.parts))
        audio_paths[f"{key}_{len(audio_paths)}" if key in audio_paths else key] = path
    suggestions: list[ScoredSegment] = []
    errors = []
    results = recognizer.transcribe_audio(audio_paths, options.channel)
    for files, result in zip(_find_recording_files(audio_paths), results, strict=True):
        try:
            if isinstance(result, UserError):
                raise result
            _write_outputs(result.transcript, output_paths[files.audio_path], files.annotation_paths)
        except UserError as error:
            errors.append(error)
            continue
        suggestions += _select_unlabelled_segments(result.segments, _read_labelled_spans(files, options))
    return sorted(suggestions), errors


def _list_output_paths(name: Path, options: RecognitionOptions) -> list[Path]:
    """Return a path for each format; raise UserError if one exists."""
    suffixes = dict.fromkeys(SUFFIXES_BY_FORMAT[format_name] for format_name in options.formats)
    paths = [options.output_directory / f"{name}{suffix}" for suffix in suffixes]
    for path in filter(Path.exists, paths):
        raise UserError(f"{path}: exists, and is never overwritten; choose another --output")
    return paths


def _write_outputs(transcript: TimedTranscript, output_paths: Sequence[Path], annotation_paths: Sequence[Path]) -> None:
    if transcript.phrases is not None and not transcript.tokens:
        log.warning("%s: no words were recognized", transcript.audio_path)
    for output_path in output_paths:
        suffix = output_path.suffix.lower()
        base_path = next((path for path in annotation_paths if path.suffix.lower() == suffix), None)
        transcript.write(output_path, f"{OUTPUT_TIER_PREFIX} ", base_path)
        log.info("wrote %s", output_path)


def _find_recording_files(audio_paths: Mapping[str, Path]) -> list[RecordingFiles]:
    """Pair all recordings in the directories of `audio_paths`, so that none gets the annotations of another."""
    directories = filter(Path.is_dir, {path.parent for path in audio_paths.values()})
    siblings = [path for directory in directories for path in directory.iterdir()]
    recording_ids = set(map(get_recording_id, audio_paths.values()))
    recordings = list(audio_paths.values())
    recordings += [
        path
        for path in siblings
        if path.suffix.lower() in AUDIO_SUFFIXES and get_recording_id(path) not in recording_ids
    ]
    annotation_paths, text_paths = pair_annotation_files(recordings, siblings), pair_text_files(recordings, siblings)
    return [
        RecordingFiles(key, path, None, annotation_paths[path], text_paths[path]) for key, path in audio_paths.items()
    ]


def _read_labelled_spans(files: RecordingFiles, options: RecognitionOptions) -> list[Span]:
    try:
        return sorted(list_annotated_spans(files, TierQuery(options.tier_name, channel=options.channel)))
    except UserError as error:
        log.warning("the suggestions ignore the labels in %s", error)
        return []


def _select_unlabelled_segments(segments: Sequence[ScoredSegment], labels: list[Span]) -> Iterator[ScoredSegment]:
    """Yield the `segments` of at least _MIN_SUGGESTION_SECONDS that overlap none of the sorted `labels`."""
    max_ends = [0.0, *accumulate((end for _, end in labels), max)]
    for segment in segments:
        earlier_count = bisect_left(labels, segment.end, key=lambda label: label[0])
        if max_ends[earlier_count] <= segment.start and segment.end - segment.start >= _MIN_SUGGESTION_SECONDS:
            yield segment
