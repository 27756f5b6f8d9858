"""Frame labels: conversion from timed labels, and checks against features. -1 means no label."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sslkd.data.classes import ClassTable
from sslkd.errors import UserError

NO_LABEL = -1
LENGTH_TOLERANCE = 2
# Labels may end this long after the last frame, because the audio has a partial frame and aligners round times.
_TAIL_SECONDS = 0.06
_MIN_PHONE_SECONDS = 0.03
_CTM_RESOLUTION_SECONDS = 0.01
_EPSILON_SECONDS = 1e-6
# A phone sequence continues across a gap of at most one phone's duration, such as TIMIT's deleted glottal stop.
_MAX_BRIDGED_GAP_SECONDS = 0.2


class FrameTiming(NamedTuple):
    """The frame shift, and the centre of the first frame's window, in seconds."""

    shift: float = 0.01
    first_centre: float = 0.0125

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "FrameTiming":
        """Return the timing in an archive's `description`, or Kaldi's default."""
        return cls(**description.get("timing", {}))

    @property
    def min_phone_frames(self) -> int:
        """The minimum duration of a phone, in frames."""
        return max(1, round(_MIN_PHONE_SECONDS / self.shift))

    def times_to_frames(self, times: ArrayLike, sample_precision: bool = False) -> np.ndarray:
        """Return the first frame after each boundary in `times` (seconds); the inverse of `frames_to_times`.

        As in Kaldi's CTMs, frame t starts at t x shift. With `sample_precision`, a frame is at its window's centre.
        """
        offset = self.first_centre if sample_precision else self.shift / 2
        return np.maximum(np.ceil(np.subtract(times, offset) / self.shift - 1e-6), 0).astype(int)

    def frames_to_times(self, frames: np.ndarray) -> list[float]:
        """Return each frame's start in seconds, as in Kaldi's ali-to-phones: t x shift, rounded to the millisecond."""
        return (frames * self.shift).round(3).tolist()


def describe_labels(classes: ClassTable, timing: FrameTiming) -> dict[str, Any]:
    """Return the description of an archive whose rows have these `classes` and this `timing`."""
    return {"classes": classes.symbols, "timing": timing._asdict()}


def expand_spans_to_frames(
    starts: np.ndarray, ends: np.ndarray, values: np.ndarray, frame_count: int, fill_value: float
) -> np.ndarray:
    """Give each frame the value of the last span that has started, or `fill_value` if that span has ended.

    `starts` (sorted) and `ends` (exclusive) are frame indices, with shape [span]. The result has shape [frame_count].
    """
    nonempty, frames = np.flatnonzero(ends > starts), np.arange(frame_count)
    spans = np.concatenate(([0], nonempty))[starts[nonempty].searchsorted(frames, "right")]
    return np.where((starts[spans] <= frames) & (frames < ends[spans]), values[spans], fill_value)


def _are_multiples(times: np.ndarray, step: float) -> bool:
    return bool(np.abs(times - np.rint(times / step) * step).max(initial=0) < _EPSILON_SECONDS)


def _has_sample_precision(starts: np.ndarray, shift: float, offset: float) -> bool:
    """Whether `starts` are finer than an aligner's output, which is in whole milliseconds or whole frame shifts."""
    starts = starts[starts > 0]
    return not (_are_multiples(starts + offset, 0.001) or _are_multiples(starts, shift))


def compute_frame_labels(
    timeline: np.ndarray, frame_count: int, timing: FrameTiming, classes: ClassTable, offset: float = 0.0
) -> np.ndarray:
    """Return the class of each frame, with shape [frame_count]. `offset` is the `UtteranceLabels.offset`."""
    duration = 2 * timing.first_centre + frame_count * timing.shift
    if (last_end := timeline["end"][-1]) > duration + _TAIL_SECONDS:
        raise UserError(
            f"its labels run to {last_end:.2f} s, but its {frame_count} frames last "
            f"{frame_count * timing.shift:.2f} s; check that they are for this audio, and in seconds"
        )
    sample_precision = _has_sample_precision(timeline["start"], timing.shift, offset)
    starts, ends = timing.times_to_frames([timeline["start"], timeline["end"]], sample_precision)
    if not sample_precision and abs(math.remainder(timing.shift, _CTM_RESOLUTION_SECONDS)) >= _EPSILON_SECONDS:
        # ali-to-phones rounds a start and a duration separately, so their sum can be a frame short.
        durations = timeline["end"] - timeline["start"]
        if _are_multiples(durations[1:-1], _CTM_RESOLUTION_SECONDS):
            ends = np.maximum(ends, starts + (durations / timing.shift).round().astype(int))
    columns = np.array(classes.get_columns(timeline["symbol"].tolist()), np.int32)
    return expand_spans_to_frames(starts, ends, columns, frame_count, NO_LABEL)


def check_lengths(length: int, frame_count: int, item_name: str, reference_name: str = "features") -> None:
    """Raise UserError if `length` differs from `frame_count` by more than LENGTH_TOLERANCE."""
    if abs(length - frame_count) > LENGTH_TOLERANCE:
        raise UserError(
            f"{length} {item_name} against {frame_count} frames of {reference_name}; "
            "check that both are of the same audio, and that neither uses frame subsampling"
        )


def match_label_length(
    labels: np.ndarray, frame_count: int, num_classes: int, reference_name: str = "features"
) -> np.ndarray:
    """Check `labels`, and return them trimmed or padded with NO_LABEL to `frame_count`."""
    check_lengths(len(labels), frame_count, "labels", reference_name)
    if labels.max(initial=0) >= num_classes:
        raise UserError(
            f"label {labels.max()} is out of range for {num_classes} classes; "
            "if these are transition ids, convert them with ali-to-pdf"
        )
    if labels.min(initial=0) < NO_LABEL:
        raise UserError(f"label {labels.min()} is negative; only -1, for no label, is allowed")
    if len(labels) >= frame_count:
        return labels[:frame_count]
    return np.pad(labels, (0, frame_count - len(labels)), constant_values=NO_LABEL)


def collapse_label_runs(labels: np.ndarray) -> np.ndarray:
    """Return one label for each run of equal `labels`, except runs of NO_LABEL."""
    runs = labels[np.diff(labels, prepend=NO_LABEL - 1) != 0]
    return runs[runs != NO_LABEL]


def find_labelled_spans(labels: np.ndarray) -> np.ndarray:
    """Return the first and the end frame of each maximal span of labelled frames, with shape [span, 2]."""
    return np.flatnonzero(np.diff(labels != NO_LABEL, prepend=False, append=False)).reshape(-1, 2)


def split_runs_at_gaps(labels: np.ndarray, timing: FrameTiming) -> list[list[int]]:
    """Return the collapsed runs of each part of `labels` between long gaps, for counting phone n-grams."""
    if not len(spans := find_labelled_spans(labels)):
        return []
    is_long = (spans[1:, 0] - spans[:-1, 1]) * timing.shift > _MAX_BRIDGED_GAP_SECONDS
    return [collapse_label_runs(part).tolist() for part in np.split(labels, spans[1:, 0][is_long])]


def split_phones_at_gaps(phones: list[int], labels: np.ndarray, timing: FrameTiming) -> list[list[int]]:
    """Split `phones`, which may have repeats and phones without a frame, where `labels` has long gaps."""
    split_indices, index = [0], 0
    if len(parts := split_runs_at_gaps(labels, timing)) < 2:
        return [phones]
    try:
        for part in parts:
            for position, label in enumerate(part):
                index = phones.index(label, index) + 1
                if position == 0 and part is not parts[0]:
                    split_indices.append(index - 1)
    except ValueError:  # `labels` is not an alignment of `phones`
        return [phones]
    return [phones[start:end] for start, end in pairwise([*split_indices, len(phones)])]


def match_labels_to_rows(labels: np.ndarray, row_count: int, num_classes: int, has_segments: bool) -> np.ndarray:
    """Return one label for each row of posteriors; with `has_segments`, a row is a run of equal labels."""
    if has_segments and len(labels := collapse_label_runs(labels)) != row_count:
        hint = "give the alignment that defined the segments"
        raise UserError(f"has {len(labels)} segments, against {row_count} rows of posteriors; {hint}")
    return match_label_length(labels, row_count, num_classes, "posteriors")
