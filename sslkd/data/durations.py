"""The durations of utterances, and subsets of a given total duration."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from sslkd.data.datadir import DataDir
from sslkd.data.labels import FrameTiming
from sslkd.errors import prefix_errors
from sslkd.io.audio import open_recording
from sslkd.io.parallel import count_available_cores, map_in_batches
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.io.textfile import parse_seconds, read_values

_MAX_SAMPLE_SECONDS, _MAX_SAMPLE_SIZE = 0.2, 100


def _measure_recording(directory: DataDir, name: str) -> float:
    with (
        prefix_errors(f"{directory.path / 'wav.scp'}: '{name}'"),
        open_recording(directory.recordings[name]) as recording,
    ):
        return recording.duration_seconds


def measure_durations(directory: DataDir) -> dict[str, float]:
    """Return each utterance's duration in seconds, from its segment or else from its recording."""
    segments, measure = directory.segments, partial(_measure_recording, directory)
    names = list(dict.fromkeys(segment.recording for segment in segments.values() if segment.end < 0))
    ends = dict(zip(names, map_in_batches(measure, names, count_available_cores()), strict=True))
    return {key: (ends[name] if end < 0 else end) - start for key, (name, start, end, *_) in segments.items()}


def estimate_total_seconds(directory: DataDir) -> float | None:
    """Return about how long the utterances of `directory` last, from a sample, or None if only commands could tell.

    It runs no command of an scp file, which could take any time.
    """
    segments = directory.segments
    feats = None if segments else Table(f"scp:{directory.path / 'feats.scp'}", MATRIX)

    def measure_utterance(key: str) -> float | None:
        if not feats and segments[key].end >= 0:
            return segments[key].end - segments[key].start
        location = feats.locations[key] if feats else directory.recordings[segments[key].recording]
        if not (location.is_file and os.path.isfile(location.source)):
            return None
        if feats:
            return feats.probe_rows(key)[0] * FrameTiming.from_description(feats.description).shift
        return _measure_recording(directory, segments[key].recording) - segments[key].start

    keys, durations = list(feats.locations if feats else segments), []
    deadline = time.monotonic() + _MAX_SAMPLE_SECONDS
    for key in random.Random(0).sample(keys, min(len(keys), _MAX_SAMPLE_SIZE)):
        if (seconds := measure_utterance(key)) is not None:
            durations.append(seconds)
        if time.monotonic() > deadline:
            break
    return len(keys) * sum(durations) / len(durations) if durations else None


def read_durations(directory: Path) -> dict[str, float]:
    """Return the seconds of each utterance of a set from stage 3, from utt2dur or else from feats.scp."""
    if (path := directory / "utt2dur").exists():
        with prefix_errors(path):
            return {key: parse_seconds(value) for key, value in read_values(path).items()}
    if not read_values(directory / "utt2spk"):
        return {}
    table = Table(f"scp:{directory / 'feats.scp'}", MATRIX)
    shift = FrameTiming.from_description(table.description).shift
    return {key: table.probe_rows(key)[0] * shift for key in table.locations}


def format_durations(durations: Mapping[str, float]) -> dict[str, str]:
    """Return the values of utt2dur for `durations`, which are in seconds."""
    return {key: str(round(seconds, 7)) for key, seconds in durations.items()}


def limit_duration(keys: Sequence[str], durations: Mapping[str, float], max_seconds: float) -> Sequence[str]:
    """Return the longest prefix of `keys` that lasts at most `max_seconds`, but at least one key."""
    return keys[: max(1, sum(total <= max_seconds for total in accumulate(durations[key] for key in keys)))]
