"""The speech in an audio file of any length: one pass finds its segments, and another reads their samples."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from scipy.ndimage import uniform_filter1d

from sslkd.errors import prefix_errors
from sslkd.features.pauses import STEP_SECONDS, segment_at_pauses
from sslkd.io.audio import Recording, open_recording
from sslkd.io.specifiers import Location

# Start and end, in seconds.
Span = tuple[float, float]

_MIN_STEPS, _MAX_JOINED_STEPS, _EXTENSION_STEPS = 10, 1600, 100
# A pause is this far below the mean power of the adjacent speech, and a cut needs this many steps of it on each side.
_MIN_PAUSE_DEPTH_DB, _PAUSE_HALF_STEPS = 22, 8
# Speech varies by more than this from syllable to syllable, in one of the two powers, and stationary noise does not.
_MIN_LEVEL_RANGES_DB, _SYLLABLE_STEPS = (7.0, 4.0), 10
# The steps at each end of a segment that may be silence, and the fewest others that show whether it is stationary.
_EDGE_STEPS, _MIN_STATIONARY_STEPS = 35, 20
# Below this peak, dither would mask the speech.
_MIN_PEAK = 2.0**-7


class SpeechRecording(NamedTuple):
    """An audio file, its duration in seconds, and its sorted segments of speech."""

    path: Path
    channel: int
    sample_rate: int
    """The rate, in Hz, that it is resampled to."""
    duration: float = 0.0
    spans: Sequence[Span] = ()
    gain: float = 1.0

    @classmethod
    def scan(cls, path: Path, channel: int, sample_rate: int) -> "SpeechRecording":
        """Decode the file `path`, and segment it at pauses. A file of 0 bytes has no speech."""
        if os.path.isfile(path) and not os.path.getsize(path):
            return cls(path, channel, sample_rate)
        samples_per_step = round(sample_rate * STEP_SECONDS)
        sample_count, peak, remainder, powers = 0, 0.0, np.zeros(0, np.float32), []
        with prefix_errors(path), open_recording(Location(str(path))) as recording:
            for block in _iterate_resampled_blocks(recording, channel, sample_rate):
                sample_count, peak = sample_count + len(block), max(peak, float(np.abs(block).max(initial=0)))
                remainder = np.concatenate([remainder, block])
                steps, remainder = np.split(remainder, [len(remainder) - len(remainder) % samples_per_step])
                powers.append(compute_step_powers(steps.reshape(-1, samples_per_step)))
            gain = 0.9 / peak if recording.is_high_resolution and (peak > 1 or 0 < peak < _MIN_PEAK) else 1.0
        spans = find_speech_spans(np.concatenate(powers).astype(float) * (32768 * gain) ** 2)
        return cls(path, channel, sample_rate, sample_count / sample_rate, spans, gain)

    def iterate_segments(self) -> Iterator[np.ndarray]:
        """Decode the file again, and yield the float32 samples of each span, with full scale at 1."""
        if not self.spans:
            return
        with prefix_errors(self.path), open_recording(Location(str(self.path))) as recording:
            blocks = _iterate_resampled_blocks(recording, self.channel, self.sample_rate)
            buffer, buffer_start = np.zeros(0, np.float32), 0
            for start, end in (np.array(self.spans) * self.sample_rate).round().astype(int).tolist():
                while buffer_start + len(buffer) < end and (block := next(blocks, None)) is not None:
                    dropped_count = min(start - buffer_start, len(buffer))
                    buffer, buffer_start = np.concatenate([buffer[dropped_count:], block]), buffer_start + dropped_count
                yield buffer[start - buffer_start : end - buffer_start] * np.float32(self.gain)


def _iterate_resampled_blocks(recording: Recording, channel: int, sample_rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(recording.sample_rate, sample_rate, 1)
    return (resampler.resample_chunk(block, last=not len(block)) for block in recording.iterate_blocks(channel))


def compute_step_powers(steps: np.ndarray) -> np.ndarray:
    """Return [step, 2]: the power of `steps` [step, sample], and that of their first difference."""
    differences = np.diff(steps)
    return np.column_stack([steps.var(axis=1), np.einsum("ij,ij->i", differences, differences) / steps.shape[1]])


def find_speech_spans(powers: np.ndarray) -> list[Span]:
    """Return segments to decode, from the `powers` [step, 2] of the steps of STEP_SECONDS on the 16-bit scale.

    They are those of training without stationary noise, extended over masked speech, and joined where a cut may be
    inside a word.
    """
    power = powers[:, 0]
    bounds = [[round(seconds / STEP_SECONDS) for seconds in span] for span in segment_at_pauses(power, [])]
    bounds = [
        [start, end] for start, end in bounds if end - start >= _MIN_STEPS and not _is_stationary(powers[start:end])
    ]
    joined: list[list[int]] = []
    for start, end in _extend_into_noise(bounds, power):
        is_joinable = joined and joined[-1][1] == start and end - joined[-1][0] <= _MAX_JOINED_STEPS
        if is_joinable and not _is_pause(
            power[max(start - _PAUSE_HALF_STEPS, 0) : start + _PAUSE_HALF_STEPS], power[joined[-1][0] : end]
        ):
            start = joined.pop()[0]
        joined.append([start, end])
    return [(start * STEP_SECONDS, end * STEP_SECONDS) for start, end in joined]


def _is_stationary(powers: np.ndarray) -> bool:
    """Return whether both columns of `powers` [step, 2] are constant, apart from quieter edges."""
    levels_db = 10 * np.log10(np.maximum(uniform_filter1d(powers, _SYLLABLE_STEPS, axis=0), 1e-3))
    interior_db = levels_db[_EDGE_STEPS:-_EDGE_STEPS]
    if len(interior_db) < _MIN_STATIONARY_STEPS:
        return False
    return bool((levels_db.max(axis=0) - interior_db.min(axis=0) < _MIN_LEVEL_RANGES_DB).all())


def _is_pause(power: np.ndarray, speech_power: np.ndarray) -> bool:
    return power.mean() * 10 ** (_MIN_PAUSE_DEPTH_DB / 10) < speech_power.mean()


def _extend_into_noise(bounds: list[list[int]], power: np.ndarray) -> Iterator[tuple[int, int]]:
    """Extend each of `bounds` into an adjacent gap that is loud enough to mask weak speech, at most to its middle."""
    limits = [0, *((left[1] + right[0]) // 2 for left, right in pairwise(bounds)), len(power)]
    for (start, end), (min_start, max_end) in zip(bounds, pairwise(limits), strict=False):
        early_start, late_end = max(start - _EXTENSION_STEPS, min_start), min(end + _EXTENSION_STEPS, max_end)
        yield (
            start if early_start == start or _is_pause(power[early_start:start], power[start:end]) else early_start,
            end if late_end == end or _is_pause(power[end:late_end], power[start:end]) else late_end,
        )
