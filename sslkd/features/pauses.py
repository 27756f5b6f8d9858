"""Energy-based voice activity detection, which segments a long recording at its pauses."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

STEP_SECONDS = 0.01
# Segments are padded by the margin, so only silences longer than two margins and the minimum gap are dropped.
_MARGIN_STEPS, _MIN_GAP_STEPS, _MIN_SEGMENT_STEPS, _MAX_SEGMENT_STEPS = 25, 50, 200, 800
_MAX_SPEECH_MARGIN_DB, _MIN_THRESHOLD_DB = 10, 6


def segment_at_pauses(power: np.ndarray, labelled: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return speech segments (start, end) in seconds, from the `power` of each 10 ms step on the 16-bit scale.

    The `labelled` intervals, in seconds, are always included, in segments separate from unlabelled speech.
    """
    if not len(power):
        return []
    level_db = 10 * np.log10(np.maximum(uniform_filter1d(power.astype(float), 5), 1e-3))
    noise_floor_db, peak_db = np.percentile(level_db, [5, 99.5])
    threshold_db = max(noise_floor_db + min(_MAX_SPEECH_MARGIN_DB, 0.3 * (peak_db - noise_floor_db)), _MIN_THRESHOLD_DB)
    is_labelled = np.zeros(len(power), bool)
    for start, end in labelled:
        is_labelled[int(start / STEP_SECONDS) : int(end / STEP_SECONDS) + 1] = True
    is_labelled = _dilate_mask(is_labelled)
    is_unlabelled_speech = _dilate_mask(level_db >= threshold_db) & ~is_labelled
    # A run this short is the remainder of a labelled run's margin, unless it is the entire recording.
    min_length = _MARGIN_STEPS if is_labelled.any() else 0
    regions = _find_runs(is_labelled)
    regions += [[start, end] for start, end in _find_runs(is_unlabelled_speech) if end - start > min_length]
    smoothed_db = uniform_filter1d(level_db, 15)
    segments = sorted(segment for start, end in regions for segment in _split_long_segment(start, end, smoothed_db))
    return [(start * STEP_SECONDS, end * STEP_SECONDS) for start, end in segments]


def _find_runs(mask: np.ndarray) -> list[list[int]]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    """Extend each run of `mask` by the margin, and fill interior gaps that are shorter than the minimum."""
    mask = maximum_filter1d(mask, 2 * _MARGIN_STEPS + 1)
    for start, end in _find_runs(~mask):
        mask[start:end] = start > 0 and end < len(mask) and end - start < _MIN_GAP_STEPS
    return mask


def _split_long_segment(start: int, end: int, smoothed_db: np.ndarray) -> Iterator[tuple[int, int]]:
    """Split the steps from `start` to `end` at minima of `smoothed_db`, within the segment length limits."""
    while end - start > _MAX_SEGMENT_STEPS:
        search_start = start + _MIN_SEGMENT_STEPS
        search_end = min(start + _MAX_SEGMENT_STEPS, end - _MIN_SEGMENT_STEPS)
        boundary = search_start + int(smoothed_db[search_start:search_end].argmin())
        yield start, boundary
        start = boundary
    yield start, end
