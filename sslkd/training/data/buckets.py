"""The sampler of CTC: whole utterances, in batches of similar lengths and about the same number of frames."""

import math
from functools import lru_cache

import numpy as np

from sslkd.training.data.samplers import EPOCH_STREAM, WINDOW_STREAM, WindowPlan
from sslkd.training.data.transcripts import TranscriptCorpus, count_required_steps
from sslkd.training.options import TrainSettings

# A batch's utterance count is a multiple of this, so that two cores have equal work.
_CPU_MICRO_BATCH_COUNT = 2
# A larger batch has more micro-batches, which bounds each thread's memory and can use more cores.
_MAX_CPU_MICRO_BATCH_STEPS = 2048
# On a GPU, batches grow by at most this factor, while a run keeps at least this many updates.
_MAX_GPU_BATCH_SCALE, _MIN_GPU_UPDATES = 8, 3000
# Without tempo changes, this much noise on the log-lengths varies which utterances share a batch.
_SORT_NOISE = 0.02


class BucketSampler:
    """Each epoch draws every utterance's tempo, sorts by the resulting length, and shuffles the batches.

    The batches' boundaries in the sorted order are fixed, so every epoch has the same number of updates. The loss is
    the weighted sum over utterances, divided by the number of their units.
    """

    has_static_shapes = False
    updates_per_window = 1

    def __init__(
        self, corpus: TranscriptCorpus, settings: TrainSettings, epoch_count: float, rank_count: int, on_gpu: bool
    ) -> None:
        self._corpus, self._settings = corpus, settings
        self._spans = corpus.oversample_labelled(settings.labelled_share)
        self._frame_counts = np.array([span.frame_count for span in self._spans])
        sequences = [corpus.unit_sequences[span.key] for span in self._spans]
        self._unit_counts = np.array([len(units) for units in sequences])
        required_steps = np.array([count_required_steps(units) for units in sequences])
        self._min_frame_counts = np.maximum((required_steps - 1) * settings.subsampling + 1, 1)

        batch_frames = settings.batch_steps * settings.subsampling
        if on_gpu:
            update_count = epoch_count * corpus.frame_count / batch_frames
            batch_frames *= min(max(int(update_count / _MIN_GPU_UPDATES), 1), _MAX_GPU_BATCH_SCALE)
        multiple = math.lcm(rank_count, _CPU_MICRO_BATCH_COUNT)
        cpu_count = multiple * math.ceil(settings.batch_steps / _MAX_CPU_MICRO_BATCH_STEPS / multiple)
        self._micro_batch_count = rank_count if on_gpu else cpu_count
        self._boundaries = _cut_batches(np.sort(self._frame_counts)[::-1], batch_frames, multiple)
        self._batch_count = len(self._boundaries) - 1
        self.updates_per_epoch: float = self._batch_count * corpus.frame_count / int(self._frame_counts.sum())
        self._plan_epoch = lru_cache(maxsize=2)(self._compute_epoch_plan)

    def count_frames(self, update: int) -> int:
        return int(self._frame_counts[self._select_utterances(update)[0]].sum())

    def plan_windows(self, window_index: int, micro_batches: slice) -> list[WindowPlan]:
        indices, lengths = self._select_utterances(window_index)
        # The end of an utterance counts as a unit, so that a batch of empty transcripts has a finite loss.
        unit_count = int(self._unit_counts[indices].sum()) + len(indices)
        parts = np.array_split(np.arange(len(indices)), min(self._micro_batch_count, len(indices)))
        return [
            self._plan_window(indices[part], lengths[part], unit_count, [window_index, int(part[0])])
            for part in parts[micro_batches]
        ]

    def _plan_window(self, indices: np.ndarray, lengths: np.ndarray, unit_count: int, key: list[int]) -> WindowPlan:
        settings, frame_counts = self._settings, self._frame_counts[indices]
        spans = [self._spans[index] for index in indices]
        frames = np.arange(settings.count_input_frames(int(lengths.max())))[:, None]
        resampled = (2 * np.minimum(frames, lengths - 1) + 1) * frame_counts // (2 * lengths)
        frame_indices = np.cumsum(frame_counts) - frame_counts + resampled
        weights = np.array([[[self._corpus.get_weight(span.key) / unit_count for span in spans]]], np.float32)
        random = np.random.default_rng([settings.seed, WINDOW_STREAM, *key])
        return WindowPlan(spans, frame_indices.T[None], weights, lengths[None], random)

    def _compute_epoch_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the utterances from longest to shortest, each one's length at its tempo, and the batches' order."""
        stretch, size = self._settings.stretch, len(self._spans)
        random = np.random.default_rng([self._settings.seed, EPOCH_STREAM, epoch])
        lengths = np.rint(self._frame_counts * np.exp(random.uniform(-stretch, stretch, size))).astype(np.int64)
        lengths = np.maximum(lengths, self._min_frame_counts)
        order = np.argsort(random.uniform(0, _SORT_NOISE, size) - np.log(lengths))
        return order, lengths, random.permutation(self._batch_count)

    def _select_utterances(self, update: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, position = divmod(update, self._batch_count)
        order, lengths, batch_order = self._plan_epoch(epoch)
        indices = order[self._boundaries[batch_order[position]] : self._boundaries[batch_order[position] + 1]]
        return indices, lengths[indices]


def _cut_batches(descending_lengths: np.ndarray, batch_frames: int, multiple: int) -> list[int]:
    """Return the batches' boundaries. A batch's size is the `multiple` that is nearest to `batch_frames` of frames."""
    boundaries = [0]
    while (start := boundaries[-1]) < len(descending_lengths):
        size = multiple * max(1, round(batch_frames / descending_lengths[start] / multiple))
        # A remainder of less than half a batch joins the last one, since its gradient alone would be noisy.
        is_last = len(descending_lengths) - start < 1.5 * size
        boundaries.append(len(descending_lengths) if is_last else start + size)
    return boundaries
