"""Micro-batches that resemble live audio: each is one stream of augmented utterances, pauses and noise.

A body with a finite receptive field needs no batch axis, so there is no padding.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from sslkd.data.ctc_units import SPACE
from sslkd.errors import prefix_errors
from sslkd.models.causal_weights import parse_log_mel_options
from sslkd.runtime.transfer import Uploader
from sslkd.training.data.batches import MicroBatch
from sslkd.training.data.corpus import Span
from sslkd.training.data.log_mel import LogMelAugmenter
from sslkd.training.data.samplers import EPOCH_STREAM, WINDOW_STREAM
from sslkd.training.data.teacher_targets import StreamTargets, TeacherTargets
from sslkd.training.data.transcripts import TranscriptCorpus, count_required_steps, pad_transcripts
from sslkd.training.options import TrainSettings

_CPU_MICRO_BATCH_COUNT = 2
_MEAN_PAUSE_SECONDS, _LONG_PAUSE_PROBABILITY, _MAX_PAUSE_SECONDS = 0.25, 0.06, 4.0
_MEAN_NON_SPEECH_SECONDS = 2.5
# oneDNN compiles and caches a convolution for each length, so lengths are multiples of this many steps.
_LENGTH_MULTIPLE = 16


class _Segment(NamedTuple):
    """An utterance and the pause after it, or an interval without speech."""

    feats: np.ndarray
    units: np.ndarray = np.zeros(0, np.int64)
    weight: float = 1.0
    soft: tuple[np.ndarray, np.ndarray] | None = None
    states: tuple[np.ndarray, np.ndarray] | None = None


class StreamSource:
    """The sampler and the batch source of a causal-conv model. An update depends only on the seed and its index."""

    has_static_shapes = False

    def __init__(
        self,
        corpus: TranscriptCorpus,
        teacher: TeacherTargets,
        settings: TrainSettings,
        rank_count: int,
        device: torch.device,
    ) -> None:
        self._corpus, self._teacher, self._settings = corpus, teacher, settings
        with prefix_errors(corpus.feats.name):
            self._augmenter = LogMelAugmenter(settings, parse_log_mel_options(corpus.feats.description))
        self._spans = corpus.oversample_labelled(settings.labelled_share)
        self._frame_counts = np.array([span.frame_count for span in self._spans])
        self._step_seconds = corpus.timing.shift * settings.subsampling
        self._stream_count = max(rank_count, 1 if device.type == "cuda" else _CPU_MICRO_BATCH_COUNT)
        self._group_count = math.ceil(len(self._spans) / self._stream_count)
        batch_count = round(self._frame_counts.sum() / (settings.batch_steps * settings.subsampling))
        self._batch_count = min(max(1, batch_count), self._group_count)
        self.updates_per_epoch = self._batch_count * corpus.frame_count / int(self._frame_counts.sum())
        self._get_batches = lru_cache(maxsize=2)(self._draw_batches)
        self.uploader = Uploader(device)

    def count_frames(self, update: int) -> int:
        """Return the number of stored frames in the batch of `update`, over all ranks."""
        return int(self._frame_counts[self._select_utterances(update)].sum())

    def iterate_updates(
        self, updates: range, micro_batches: slice, use_static_buffer: bool = False
    ) -> Iterator[Sequence[Callable[[], MicroBatch]]]:
        """Yield, for each update, functions that return its selected micro-batches. Reader threads build those."""

        def load_streams(update: int) -> list[MicroBatch]:
            streams = list(enumerate(self._select_utterances(update).T))[micro_batches]
            return [self._build_stream(span_indices, (update, index)) for index, span_indices in streams]

        with closing(self.uploader.prefetch_uploads(load_streams, updates)) as uploads:
            yield from ([partial(MicroBatch._make, stream) for stream in streams] for streams in uploads)

    def _select_utterances(self, update: int) -> np.ndarray:
        """Return indices [utterance, stream] into the spans."""
        epoch, batch_index = divmod(update, self._batch_count)
        return self._get_batches(epoch)[batch_index]

    def _draw_batches(self, epoch: int) -> list[np.ndarray]:
        """Each stream takes one of a group of similar durations, so that no thread or rank waits for another."""
        random = np.random.default_rng([self._settings.seed, EPOCH_STREAM, epoch])
        order = np.argsort(self._frame_counts * random.uniform(0.95, 1.05, len(self._spans)))
        groups = np.resize(order, (self._group_count, self._stream_count))
        return np.array_split(random.permutation(random.permuted(groups, axis=1)), self._batch_count)

    def _build_stream(self, span_indices: np.ndarray, position: tuple[int, int]) -> MicroBatch:
        settings = self._settings
        random = np.random.default_rng([settings.seed, WINDOW_STREAM, *position])
        spans = [self._spans[index] for index in span_indices]
        stored_feats = [self._corpus.read_spans([span]).feats for span in spans]
        segments = []
        for index, (span, feats) in enumerate(zip(spans, stored_feats, strict=True)):
            if (
                random.random()
                < settings.non_speech * len(feats) * self._corpus.timing.shift / _MEAN_NON_SPEECH_SECONDS
            ):
                step_count = math.ceil(random.uniform(0.4, 1.6) * _MEAN_NON_SPEECH_SECONDS / self._step_seconds)
                segments.append(
                    _Segment(self._augmenter.make_non_speech(step_count * settings.subsampling, feats, random))
                )
            segments.append(self._build_segment(span, feats, stored_feats[index - 1], sum(position), random))

        step_counts = np.array([len(segment.feats) // settings.subsampling for segment in segments])
        offsets = np.cumsum(step_counts) - step_counts
        targets = StreamTargets(
            step_counts,
            np.array([segment.weight for segment in segments], np.float32),
            *_concatenate_targets([segment.soft for segment in segments], offsets, step_counts),
            *_concatenate_targets([segment.states for segment in segments], offsets, step_counts),
        )
        feats = np.concatenate([segment.feats for segment in segments], dtype=np.float32)
        # The start of the stream supplies the look-ahead of its end.
        padded_steps = math.ceil((step_counts.sum() + settings.look_ahead) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        inputs = np.resize(feats, (padded_steps * settings.subsampling, 1, feats.shape[1]))
        transcripts = pad_transcripts([segment.units for segment in segments])
        tensor, transcripts, targets = self.uploader.upload_arrays([inputs, transcripts, targets])
        return MicroBatch(tensor, tensor, None, None, [], transcripts, targets)

    def _build_segment(
        self, span: Span, feats: np.ndarray, other_feats: np.ndarray, state_phase: int, random: np.random.Generator
    ) -> _Segment:
        settings, units = self._settings, self._corpus.unit_sequences[span.key]
        max_tempo = len(feats) / max(1, settings.subsampling * count_required_steps(units))
        tempo = min(math.exp(random.uniform(-settings.stretch, settings.stretch)), max_tempo)
        feats = feats[np.minimum((np.arange(math.ceil(len(feats) / tempo)) + 0.5) * tempo, len(feats) - 1).astype(int)]
        is_long = random.random() < _LONG_PAUSE_PROBABILITY
        pause_seconds = random.uniform(0, _MAX_PAUSE_SECONDS) if is_long else random.exponential(_MEAN_PAUSE_SECONDS)
        pause_frames = -len(feats) % settings.subsampling
        pause_frames += (1 + int(pause_seconds / self._step_seconds)) * settings.subsampling
        return _Segment(
            self._augmenter.augment_speech(feats, pause_frames, other_feats, random),
            # In a stream, an utterance's last word needs a boundary like any other.
            np.append(units, SPACE) if len(units) else units,
            self._corpus.get_weight(span.key),
            self._teacher.read_soft_targets(span, tempo),
            self._teacher.read_state_targets(span, tempo, state_phase),
        )


def _concatenate_targets(
    parts: list[tuple[np.ndarray, np.ndarray] | None], offsets: np.ndarray, step_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Join the segments' steps and rows, without those that fall after their segment."""
    steps, rows = [], []
    for part, offset, step_count in zip(parts, offsets, step_counts, strict=True):
        if part:
            row_count = np.searchsorted(part[0], step_count)
            steps.append(offset + part[0][:row_count])
            rows.append(part[1][:row_count])
    return (np.concatenate(steps), np.concatenate(rows, dtype=np.float32)) if steps else (None, None)
