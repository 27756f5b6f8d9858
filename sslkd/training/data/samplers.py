"""Which frames each update trains on. That depends only on the seed and the update's index, so training can resume.

A batch consists of micro-batches, which threads or ranks process independently. A window is the set of frames that is
read from disk at once, for one micro-batch of each of several consecutive updates.
"""

import math
from bisect import bisect_left, bisect_right
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from sslkd.errors import UserError
from sslkd.training.data.corpus import Corpus, Span, split_spans
from sslkd.training.options import TrainSettings

# On a CPU, this many sequences keep the matrix products efficient and their operands in the cache.
_CPU_MICRO_BATCH_SIZE = 16
# A window is read as about this many blocks of consecutive utterances.
_BLOCKS_PER_WINDOW = 48
_MIN_SPAN_FRAMES = 2000
EPOCH_STREAM, WINDOW_STREAM = range(2)


class WindowPlan(NamedTuple):
    spans: list[Span]
    frame_indices: np.ndarray
    """[update, sequence, time + look-ahead], into the concatenated frames of `spans`."""
    weights: np.ndarray
    """[update, time or 1, sequence]: the weight of each frame's loss."""
    lengths: np.ndarray | None
    """[update, sequence], or None where there is no padding."""
    random: np.random.Generator
    """The source of this window's augmentation."""


class Sampler(Protocol):
    updates_per_epoch: float
    updates_per_window: int
    has_static_shapes: bool

    def count_frames(self, update: int) -> int:
        """Return the number of frames in the batch of `update`, over all ranks."""

    def plan_windows(self, window_index: int, micro_batches: slice) -> list[WindowPlan]:
        """Plan the selected micro-batches of the updates from `window_index * updates_per_window`."""


class ChunkSampler:
    """Chunks of one length, without padding. The loss is the mean over frames.

    Each epoch shuffles blocks of consecutive utterances. The concatenated epochs are cut into windows, which are
    assigned to the micro-batches in turn.
    """

    has_static_shapes = True

    def __init__(self, corpus: Corpus, settings: TrainSettings, micro_batch_count: int) -> None:
        self._settings, self._micro_batch_count = settings, micro_batch_count
        self._micro_batch_size = settings.batch_size // micro_batch_count
        self._batch_frames = settings.batch_size * settings.chunk
        self.updates_per_epoch = corpus.frame_count / self._batch_frames
        buffer_frames = settings.buffer_mb * 1e6 / _estimate_frame_bytes(corpus)
        windows_per_epoch = math.ceil(corpus.frame_count / max(buffer_frames, self._batch_frames))
        self.updates_per_window = math.ceil(self.updates_per_epoch / windows_per_epoch)
        self._window_frames = self.updates_per_window * self._micro_batch_size * settings.chunk
        block_frames = max(self._window_frames // _BLOCKS_PER_WINDOW, settings.chunk)
        spans = corpus.oversample_labelled(settings.labelled_share)
        self._spans = split_spans(spans, max(block_frames, _MIN_SPAN_FRAMES))
        span_offsets = np.cumsum([0] + [span.frame_count for span in self._spans])
        self._span_offsets: list[int] = span_offsets.tolist()
        self._epoch_frames = self._span_offsets[-1]
        first_spans = np.unique(span_offsets[:-1] // block_frames, return_index=True)[1]
        self._block_offsets = np.append(span_offsets[first_spans], self._epoch_frames)
        self._shuffle_blocks = lru_cache(maxsize=4)(self._compute_block_order)

    def count_frames(self, update: int) -> int:
        return self._batch_frames

    def plan_windows(self, window_index: int, micro_batches: slice) -> list[WindowPlan]:
        first = window_index * self._micro_batch_count
        return [self._plan_window(first + index) for index in range(self._micro_batch_count)[micro_batches]]

    def _plan_window(self, position: int) -> WindowPlan:
        settings, shape = self._settings, (self.updates_per_window, self._micro_batch_size, 1)
        random = np.random.default_rng([settings.seed, WINDOW_STREAM, position])
        starts = random.permutation(np.arange(0, self._window_frames, settings.chunk)).reshape(shape)
        tempos = np.exp(random.uniform(-settings.stretch, settings.stretch, shape))
        steps = (np.arange(settings.chunk + settings.look_ahead) * tempos + 0.5).astype(np.int64)
        weights = np.full((self.updates_per_window, 1, self._micro_batch_size), 1 / self._batch_frames, np.float32)
        return WindowPlan(self._list_spans(position), (starts + steps) % self._window_frames, weights, None, random)

    def _compute_block_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the blocks' order in `epoch`, and the frame at which each of them then ends."""
        random = np.random.default_rng([self._settings.seed, EPOCH_STREAM, epoch])
        order = random.permutation(len(self._block_offsets) - 1)
        return order, np.cumsum(np.diff(self._block_offsets)[order])

    def _list_spans(self, position: int) -> list[Span]:
        spans: list[Span] = []
        cursor, window_end = position * self._window_frames, (position + 1) * self._window_frames
        while cursor < window_end:
            epoch, epoch_frame = divmod(cursor, self._epoch_frames)
            order, block_ends = self._shuffle_blocks(epoch)
            rank = np.searchsorted(block_ends, epoch_frame, "right")
            remaining = int(block_ends[rank]) - epoch_frame
            start = int(self._block_offsets[order[rank] + 1]) - remaining
            frame_count = min(remaining, window_end - cursor)
            spans += self._slice_spans(start, start + frame_count)
            cursor += frame_count
        return spans

    def _slice_spans(self, start: int, stop: int) -> list[Span]:
        """Return the spans that hold the frames from `start` to `stop` of the unshuffled epoch."""
        offsets = self._span_offsets
        first, end = bisect_right(offsets, start) - 1, bisect_left(offsets, stop)
        spans = self._spans[first:end]
        spans[0] = spans[0]._replace(start=spans[0].start + start - offsets[first])
        spans[-1] = spans[-1]._replace(stop=spans[-1].stop + stop - offsets[end])
        return spans


class UtteranceSampler:
    """Whole utterances, as in the paper. The loss is summed over frames and divided by the number of utterances."""

    has_static_shapes = False
    updates_per_window = 1

    def __init__(self, corpus: Corpus, settings: TrainSettings, max_micro_batch_size: int) -> None:
        self._spans, self._settings, self._max_micro_batch_size = corpus.spans, settings, max_micro_batch_size
        self.updates_per_epoch: float = math.ceil(len(corpus.spans) / settings.batch_size)
        self._shuffle_spans = lru_cache(maxsize=2)(self._compute_span_order)

    def count_frames(self, update: int) -> int:
        return sum(span.frame_count for span in self._select_spans(update))

    def plan_windows(self, window_index: int, micro_batches: slice) -> list[WindowPlan]:
        spans = self._select_spans(window_index)
        size = math.ceil(len(spans) / math.ceil(len(spans) / self._max_micro_batch_size))
        plans = []
        for first in range(0, len(spans), size)[micro_batches]:
            selected = spans[first : first + size]
            lengths = np.array([span.frame_count for span in selected])
            steps = np.arange(lengths[0] + self._settings.look_ahead)[:, None]
            frame_indices = np.cumsum(lengths) - lengths + np.minimum(steps, lengths - 1)
            weights = (steps[: lengths[0]] < lengths) / np.float32(len(spans))
            random = np.random.default_rng([self._settings.seed, WINDOW_STREAM, window_index, first])
            plans.append(WindowPlan(selected, frame_indices.T[None], weights[None], lengths[None], random))
        return plans

    def _compute_span_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._settings.seed, EPOCH_STREAM, epoch]).permutation(len(self._spans))

    def _select_spans(self, update: int) -> list[Span]:
        epoch, batch_index = divmod(update, int(self.updates_per_epoch))
        size = self._settings.batch_size
        indices = self._shuffle_spans(epoch)[batch_index * size :][:size]
        # Micro-batches of similar lengths need little padding, and the gradient is the same.
        return sorted((self._spans[index] for index in indices), key=lambda span: -span.frame_count)


def create_sampler(corpus: Corpus, settings: TrainSettings, rank_count: int, on_gpu: bool) -> Sampler:
    """Create the sampler for `settings`. It does not depend on the number of cores, so neither do the weights."""
    batch_size = settings.batch_size
    if batch_size % rank_count:
        raise UserError(f"the batch size, {batch_size}, has to be a multiple of the {rank_count} ranks")
    target_size = batch_size // rank_count if on_gpu else min(_CPU_MICRO_BATCH_SIZE, batch_size // rank_count)
    if not settings.chunk:
        return UtteranceSampler(corpus, settings, target_size)
    counts = [count for count in range(rank_count, batch_size + 1, rank_count) if batch_size % count == 0]
    return ChunkSampler(
        corpus, settings, min(counts, key=lambda count: abs(math.log(batch_size / count / target_size)))
    )


def _estimate_frame_bytes(corpus: Corpus) -> int:
    first = corpus.spans[0]
    posteriors = corpus.read_spans([first._replace(stop=first.start + 1)]).posteriors
    value_bytes = 4 if posteriors is None or posteriors.classes is None else 12
    return 4 * corpus.dimension + (posteriors.log_probs.shape[1] * value_bytes if posteriors else 0) + 16
