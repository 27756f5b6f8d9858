"""The training data on disk: features joined by key with labels and soft targets."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import MAX_CLASSES, ClassTable, reconcile_class_tables
from sslkd.data.labels import NO_LABEL, FrameTiming, check_lengths, match_label_length
from sslkd.data.options import PosteriorInputOptions
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.io.gather import RowGatherer
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.specifiers import is_input_file
from sslkd.io.tables import Table

log = logging.getLogger(__name__)

# In an utterance without soft targets, a longer run of unlabelled frames is excluded.
_MAX_UNLABELLED_FRAMES = 100
_SAMPLE_SPAN_FRAMES, _MAX_REPEATS = 500, 100
# The labelled subset may be unrepresentative, so prior matching scales no class by more than this factor.
_MAX_PRIOR_SCALE, _PSEUDO_COUNT, _PRIOR_MATCHING_ITERATIONS = 3, 5, 15


class Sources(NamedTuple):
    """The rspecifiers of a training or dev set."""

    feats: str
    ali: str | None = None
    posteriors: str | None = None
    foreign: PosteriorInputOptions = PosteriorInputOptions()
    text: tuple[Path, ...] = ()
    """For CTC. The first file that has an utterance gives its transcript."""
    weights: Path | None = None
    states: str | None = None
    """For a streaming student: its teacher's hidden states."""


class Span(NamedTuple):
    """A range of an utterance's frames."""

    key: str
    start: int
    stop: int
    divisible: bool
    """Whether a part of the record can be read without decoding all of it."""

    @property
    def frame_count(self) -> int:
        return self.stop - self.start


class FrameBlock(NamedTuple):
    """The concatenated frames of some spans."""

    feats: np.ndarray
    labels: np.ndarray | None
    posteriors: Posteriors | None
    has_posteriors: np.ndarray
    """For each frame, whether its row of `posteriors` is a target rather than padding."""


class Corpus:
    """An index of the tables, without their contents. Construction checks that they agree."""

    def __init__(
        self, sources: Sources, class_tables: Mapping[str, ClassTable | None], include_unlabelled: bool = False
    ) -> None:
        """`class_tables`, keyed by source, have to agree. `include_unlabelled` keeps frames that have no target."""
        self._include_unlabelled, self._foreign = include_unlabelled, sources.foreign
        self.feats = Table(sources.feats, MATRIX)
        self.ali = Table(sources.ali, INTEGERS) if sources.ali else None
        tables = dict(class_tables)
        if self.ali:
            tables[self.ali.name] = ClassTable.from_description(self.ali.description)
        self.posteriors = PosteriorReader(sources.posteriors, sources.foreign, tables) if sources.posteriors else None
        if self.posteriors:
            self.posteriors.check_frame_level()
        classes = self.posteriors.resolve_classes() if self.posteriors else reconcile_class_tables(tables)
        self._feats_gatherer = RowGatherer(self.feats)
        self._posterior_gatherer = RowGatherer(self.posteriors.table) if self.posteriors else None
        self._trimmed_count, self._label_counts = 0, Counter[int]()
        self._log_prior_correction: np.ndarray | None = None
        spans = (span for key in self._select_keys() for span in self._index_utterance(key, classes))
        self.spans = [span for span in spans if span.frame_count]
        if not self.spans:
            raise self._make_empty_error()
        if self._trimmed_count:
            log.info("%d utterances' tables differed by 1 or 2 frames, and were trimmed", self._trimmed_count)
        self.classes = classes or ClassTable.from_count(max(self._label_counts, default=0) + 1)
        self.frame_count = sum(span.frame_count for span in self.spans)
        self.timing = FrameTiming.from_description(self.feats.description)
        self.dimension = self.feats.read(self.spans[0].key, slice(0, 1)).shape[1]

    def _select_keys(self) -> list[str]:
        target_tables = [table for table in (self.posteriors and self.posteriors.table, self.ali) if table]
        keys = [key for key in self.feats.locations if any(key in table for table in target_tables)]
        if not keys:
            raise UserError(f"{self.feats.name} and {target_tables[0].name} have no utterance in common")
        if self._include_unlabelled:
            keys = list(self.feats.locations)
        if skipped := sorted(self.feats.locations.keys() - keys):
            if self.posteriors and not self.posteriors.table.specifier.permissive:
                hint = "dump them too, or skip them with the p option (scp,p:...)"
                raise UserError(
                    f"{self.posteriors.name}: has no posteriors for {format_truncated_list(skipped)}; {hint}"
                )
            log.info("%d of %d utterances have no targets, and are skipped", len(skipped), len(self.feats.locations))
        # An archive that is truncated between two records is detectable only from another table's keys.
        is_script, source, permissive = self.feats.specifier
        if is_input_file(source) and not is_script and not permissive:
            for table in target_tables:
                if missing := [key for key in table.locations if key not in self.feats]:
                    hint = "if that is intended, read the features with the p option (ark,p:...)"
                    raise UserError(
                        f"{self.feats.name}: lacks {format_truncated_list(missing)} of {table.name}; {hint}"
                    )
        return keys

    def _make_empty_error(self) -> UserError:
        return UserError(f"{self.feats.name}: no frame has a label or a posterior")

    def _is_labelled(self, key: str) -> bool:
        return self.ali is not None and key in self.ali

    def _has_posteriors(self, key: str) -> bool:
        return self.posteriors is not None and key in self.posteriors.table

    def _index_utterance(self, key: str, classes: ClassTable | None) -> Iterator[Span]:
        frame_count, divisible = self._feats_gatherer.measure_record(key)
        usable_count = frame_count
        if self.posteriors and self._posterior_gatherer and self._has_posteriors(key):
            row_count, posteriors_divisible = self._posterior_gatherer.measure_record(key)
            with prefix_errors(f"{self.posteriors.name}: '{key}'"):
                check_lengths(row_count, frame_count, "rows of posteriors")
            self._trimmed_count += row_count != frame_count
            usable_count, divisible = min(row_count, frame_count), divisible and posteriors_divisible
        if self.ali and key in self.ali:
            stored_labels = self.ali[key]
            with prefix_errors(f"{self.ali.name}: '{key}'"):
                labels = match_label_length(stored_labels, frame_count, len(classes) if classes else MAX_CLASSES)
            self._trimmed_count += len(stored_labels) != frame_count
            self._label_counts.update(labels[labels != NO_LABEL].tolist())
            if not (self._include_unlabelled or self._has_posteriors(key)):
                yield from (Span(key, start, stop, divisible) for start, stop in _find_labelled_ranges(labels))
                return
        yield Span(key, 0, usable_count, divisible)

    def read_spans(self, spans: Sequence[Span]) -> FrameBlock:
        """Read and validate the frames of `spans`."""
        frame_counts = [span.frame_count for span in spans]
        has_posteriors = np.repeat([self._has_posteriors(span.key) for span in spans], frame_counts)
        feats = self._read_feats(spans)
        posteriors = self._read_posteriors(spans, has_posteriors)
        return FrameBlock(feats, self._read_labels(spans, len(feats)), posteriors, has_posteriors)

    def _read_feats(self, spans: Sequence[Span]) -> np.ndarray:
        feats = self._feats_gatherer.read_ranges([span[:3] for span in spans], self.dimension)
        if feats is not None and np.isfinite(feats).all():
            return feats
        # Record by record, the table decodes other encodings and names the key of an invalid record.
        matrices = [self.feats.read(span.key, slice(span.start, span.stop)) for span in spans]
        for span, matrix in zip(spans, matrices, strict=True):
            if matrix.shape[1] != self.dimension:
                raise UserError(
                    f"{self.feats.name}: '{span.key}' has {matrix.shape[1]} columns, and others have {self.dimension}"
                )
        return np.concatenate(matrices, dtype=np.float32)

    def _read_labels(self, spans: Sequence[Span], frame_count: int) -> np.ndarray | None:
        if not self.ali:
            return None
        labels, offset = np.full(frame_count, NO_LABEL, np.int64), 0
        for span in spans:
            if span.key in self.ali:
                span_labels = self.ali.read(span.key, slice(span.start, span.stop))
                labels[offset : offset + len(span_labels)] = span_labels
            offset += span.frame_count
        return labels

    def _read_posteriors(self, spans: Sequence[Span], has_posteriors: np.ndarray) -> Posteriors | None:
        reader, ranges = self.posteriors, [span[:3] for span in spans if self._has_posteriors(span.key)]
        if not (reader and self._posterior_gatherer and ranges):
            return None
        posteriors = None
        if (rows := self._posterior_gatherer.read_ranges(ranges, len(self.classes))) is not None:
            with suppress(UserError):  # reported below, with the key of the invalid record
                posteriors = reader.decode_record("", rows)
        if posteriors is None:
            posteriors = _concatenate_posteriors([reader.read(key, slice(start, stop)) for key, start, stop in ranges])
        if self._log_prior_correction is not None:
            posteriors = Posteriors(posteriors.log_probs + self._log_prior_correction)
        if has_posteriors.all():
            return posteriors
        return posteriors.select_frames(np.cumsum(has_posteriors) - 1)

    def match_priors(self, sample: FrameBlock) -> None:
        """Rescale all later reads of each class's posteriors, so that their mean is its frequency in the labels.

        A teacher with few labels favours the frequent classes, and each generation would increase that bias.
        """
        if not sample.posteriors or not self._label_counts or sample.posteriors.classes is not None:
            return
        counts = np.array([self._label_counts[column] + _PSEUDO_COUNT for column in range(len(self.classes))])
        probs = np.exp(sample.posteriors.log_probs[sample.has_posteriors], dtype=float)
        scales = np.ones(len(counts))
        for _ in range(_PRIOR_MATCHING_ITERATIONS):
            unscaled_means = (1 / (probs @ scales)) @ probs / len(probs)
            scales = np.clip(counts / counts.sum() / unscaled_means, 1 / _MAX_PRIOR_SCALE, _MAX_PRIOR_SCALE)
        self._log_prior_correction = np.log(scales).astype(np.float32)

    def oversample_labelled(self, labelled_fraction: float) -> list[Span]:
        """Return the spans, with the labelled ones repeated until they are about `labelled_fraction` of the frames."""
        labelled = [span for span in self.spans if self._is_labelled(span.key)]
        labelled_frames = sum(span.frame_count for span in labelled)
        target_frames = (self.frame_count - labelled_frames) * labelled_fraction / (1 - labelled_fraction)
        return self.spans + labelled * (min(round(target_frames / max(labelled_frames, 1)), _MAX_REPEATS) - 1)

    def sample_spans(self, frame_count: int) -> list[Span]:
        """Return short spans, evenly spaced over the data, with about `frame_count` frames in total."""
        spans = split_spans(self.spans, _SAMPLE_SPAN_FRAMES)
        spans = spans[:: max(1, sum(min(span.frame_count, _SAMPLE_SPAN_FRAMES) for span in spans) // frame_count)]
        max_frames = max(_SAMPLE_SPAN_FRAMES, frame_count // len(spans))
        return [span._replace(stop=min(span.stop, span.start + max_frames)) for span in spans]

    def compute_fingerprint(self) -> str:
        """Return a digest that changes when the data may have changed."""
        reader = self.posteriors
        tables = (self.feats, self.ali, reader and reader.table)
        priors = reader.priors.tolist() if reader and reader.priors is not None else None
        parts = [table and table.compute_fingerprint() for table in tables], self.classes, self._foreign, priors
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def split_spans(spans: Sequence[Span], max_frames: int) -> list[Span]:
    """Cut each divisible span into parts of at most `max_frames`."""
    return [
        span._replace(start=start, stop=min(start + step, span.stop)) if span.frame_count > step else span
        for span in spans
        for step in [max_frames if span.divisible else span.frame_count]
        for start in range(span.start, span.stop, step)
    ]


def _concatenate_posteriors(parts: Sequence[Posteriors]) -> Posteriors:
    """Top-k records may differ in width, so they are padded with -inf."""
    if all(part.classes is None for part in parts):
        return Posteriors(np.concatenate([part.log_probs for part in parts]))
    shape = sum(len(part.log_probs) for part in parts), max(part.log_probs.shape[1] for part in parts)
    log_probs, classes, offset = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64), 0
    for part in parts:
        row_count, width = part.log_probs.shape
        log_probs[offset : offset + row_count, :width] = part.log_probs
        classes[offset : offset + row_count, :width] = np.arange(width) if part.classes is None else part.classes
        offset += row_count
    return Posteriors(log_probs, classes)


def _find_labelled_ranges(labels: np.ndarray) -> Iterator[tuple[int, int]]:
    """Short gaps, and margins on both sides, are kept as context."""
    frames, margin = np.flatnonzero(labels != NO_LABEL), _MAX_UNLABELLED_FRAMES // 2
    if len(frames):
        cuts = np.flatnonzero(np.diff(frames) > _MAX_UNLABELLED_FRAMES)
        for first, last in zip(frames[np.append(0, cuts + 1)], frames[np.append(cuts, -1)], strict=True):
            yield max(0, int(first) - margin), min(len(labels), int(last) + 1 + margin)
