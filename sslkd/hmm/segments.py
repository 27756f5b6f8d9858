"""Labelled segments: the runs of an alignment, with their frames concatenated."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable, reconcile_class_tables
from sslkd.data.labels import NO_LABEL, match_label_length
from sslkd.errors import UserError, prefix_errors
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.tables import Table


class Segments(NamedTuple):
    feats: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    embeddings: np.ndarray
    """[segment, dimension]: three frames of the segment, two context frames on each side, and the log duration."""
    is_contiguous: np.ndarray
    """Whether each segment starts where the previous one ends."""

    @property
    def bounds(self) -> np.ndarray:
        """Each segment's first row of `feats`, followed by the row count."""
        return np.append(0, np.cumsum(self.lengths))

    @classmethod
    def from_alignment(cls, feats: np.ndarray, labels: np.ndarray) -> "Segments":
        """Return the runs of equal `labels` [frame], without the unlabelled ones."""
        starts = np.flatnonzero(np.diff(labels, prepend=NO_LABEL - 1))
        lengths = np.diff(starts, append=len(labels))
        frame_indices = starts[:, None] + lengths[:, None] * [0, 0, 1, 3, 5, 6, 6] // 6 + [-4, -1, 0, 0, 0, 0, 3]
        frames = feats[frame_indices.clip(0, len(feats) - 1)].reshape(len(starts), 7 * feats.shape[1])
        embeddings = np.hstack([frames, np.log(lengths)[:, None]], dtype=np.float32)
        is_contiguous = (starts > 0) & (labels[starts - 1] != NO_LABEL)
        segments = cls(feats, lengths, labels[starts], embeddings, is_contiguous)
        return segments.select_segments(segments.labels != NO_LABEL)

    @classmethod
    def from_parts(cls, parts: Iterable["Segments"]) -> "Segments":
        """Concatenate `parts`."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select_segments(self, mask: np.ndarray) -> "Segments":
        """Return the segments for which `mask` [segment] is true."""
        return Segments(self.feats[np.repeat(mask, self.lengths)], *(array[mask] for array in self[1:]))


class SegmentTable:
    """Features and their alignment, joined by key."""

    def __init__(
        self, feats_rspecifier: str, ali_rspecifier: str, class_tables_by_source: dict[str, ClassTable | None]
    ) -> None:
        self.feats, self.ali = Table(feats_rspecifier, MATRIX), Table(ali_rspecifier, INTEGERS)
        self.keys = [key for key in self.ali.locations if key in self.feats]
        if not self.keys:
            raise UserError(f"{self.feats.name} and {self.ali.name} have no utterance in common")
        classes = reconcile_class_tables(
            class_tables_by_source | {self.ali.name: ClassTable.from_description(self.ali.description)}
        )
        self.classes = classes or ClassTable.from_count(1 + max(int(labels.max(initial=0)) for _, labels in self.ali))

    def __getitem__(self, key: str) -> Segments:
        feats = self.feats[key]
        with prefix_errors(f"{self.ali.name}: '{key}'"):
            return Segments.from_alignment(feats, match_label_length(self.ali[key], len(feats), len(self.classes)))

    def sample_segments(self, max_frames: int) -> Segments:
        """Return the segments of an evenly spaced sample of utterances, of about `max_frames` frames."""
        segments = Segments.from_parts(self[key] for key in self.feats.subsample_keys(self.keys, max_frames))
        if not len(segments.labels):
            raise UserError(f"{self.ali.name}: no frame has a label")
        return segments

    def iterate_batches(self, min_frames: int) -> Iterator[list[tuple[str, Segments]]]:
        """Yield the utterances in batches of at least `min_frames` frames, except for the last batch."""
        batch, frame_count = [], 0
        for key in self.keys:
            batch.append((key, self[key]))
            frame_count += len(batch[-1][1].feats)
            if frame_count >= min_frames or key == self.keys[-1]:
                yield batch
                batch, frame_count = [], 0
