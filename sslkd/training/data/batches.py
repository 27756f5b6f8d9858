"""The batch source: windows stream from disk to the device, where micro-batches are gathered and augmented."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslkd.runtime.transfer import StaticBuffer, Uploader, map_tensors
from sslkd.training.data.augment import AugmentationDraws, Augmenter, gather_rows
from sslkd.training.data.corpus import Corpus
from sslkd.training.data.samplers import Sampler, WindowPlan
from sslkd.training.data.targets import Targets, compute_targets
from sslkd.training.data.teacher_targets import StreamTargets
from sslkd.training.data.transcripts import TranscriptCorpus, Transcripts
from sslkd.training.options import CriterionOptions


class MicroBatch(NamedTuple):
    feats: Tensor
    """[time + look-ahead, sequence, dimension]"""
    noiseless_feats: Tensor
    lengths: Tensor | None
    dropout_masks: Tensor | None
    weighted_targets: list[tuple[Targets, Tensor]]
    """Targets [time, sequence, ...] and the weights of their losses. Mixup gives two pairs."""
    transcripts: Transcripts | None = None
    """For CTC. Then the weights are [1, sequence], and `Targets` is empty."""
    stream_targets: StreamTargets | None = None
    """For one sequence that is a stream of the `transcripts`."""


class _Selection(NamedTuple):
    """What a micro-batch takes from its window. A window stacks those of its updates."""

    frame_indices: Any
    weights: Any
    lengths: Any
    draws: AugmentationDraws


class _Window(NamedTuple):
    feats: Tensor
    targets: Targets
    selections: _Selection
    transcripts: Transcripts | None


class BatchSource:
    """One rank's micro-batches. Memory is bounded by a few windows, whatever the size of the corpus."""

    def __init__(
        self,
        corpus: Corpus,
        sampler: Sampler,
        augmenter: Augmenter,
        options: CriterionOptions,
        look_ahead: int,
        device: torch.device,
    ) -> None:
        self._corpus, self._sampler, self._augmenter = corpus, sampler, augmenter
        self._options, self._look_ahead = options, look_ahead
        self._update_in_window = torch.zeros(1, dtype=torch.int64, device=device)
        self.uploader = Uploader(device)
        self.static_buffer = StaticBuffer()

    def iterate_updates(
        self, updates: range, micro_batches: slice, use_static_buffer: bool = False
    ) -> Iterator[list[Callable[[], MicroBatch]]]:
        """Yield, for each update, functions that sample its micro-batches without host synchronisation.

        They are valid until the next update. With `use_static_buffer`, they read the same addresses in every update
        while `static_buffer.version` is unchanged, so that a CUDA graph can replay them.
        """
        if not updates:
            return
        size = self._sampler.updates_per_window
        window_indices = range(updates[0] // size, updates[-1] // size + 1)
        load = partial(self._load_windows, micro_batches=micro_batches)
        with closing(self.uploader.prefetch_uploads(load, window_indices)) as uploads:
            for window_index in window_indices:
                windows = next(uploads)
                if use_static_buffer:
                    windows = self.static_buffer.store_tensors(windows)
                samplers: list[Callable[[], MicroBatch]] = [partial(self._sample, window) for window in windows]
                first = window_index * size
                for update in range(max(first, updates.start), min(first + size, updates.stop)):
                    self._update_in_window.fill_(update - first)
                    yield samplers
                # Released before the next window is awaited, as the reader then starts on another.
                samplers.clear()
                del windows

    def _load_windows(self, window_index: int, micro_batches: slice) -> list[_Window]:
        return [self._load_window(plan) for plan in self._sampler.plan_windows(window_index, micro_batches)]

    def _load_window(self, plan: WindowPlan) -> _Window:
        draws = self._augmenter.draw_values(plan.frame_indices.shape, plan.random)
        selections = _Selection(plan.frame_indices, plan.weights, plan.lengths, draws)
        block = self.uploader.upload_arrays(self._corpus.read_spans(plan.spans))
        targets = compute_targets(block.labels, block.posteriors, block.has_posteriors, self._options)
        transcripts = None
        if isinstance(self._corpus, TranscriptCorpus):
            transcripts = self.uploader.upload_arrays(self._corpus.read_transcripts(plan.spans))
        return _Window(block.feats, targets, self.uploader.upload_arrays(selections), transcripts)

    def _sample(self, window: _Window) -> MicroBatch:
        frame_indices, weights, lengths, draws = map_tensors(
            lambda stacked: stacked.index_select(0, self._update_in_window)[0], window.selections
        )
        feats, noiseless_feats = self._augmenter.augment_feats(gather_rows(window.feats, frame_indices), draws)
        target_indices = frame_indices.T[: len(feats) - self._look_ahead].contiguous()
        weighted_indices = [(target_indices, weights)]
        if draws.mixup_weights is not None:
            own_weights = weights * draws.mixup_weights
            weighted_indices = [(target_indices, own_weights), (target_indices.roll(1, 1), weights - own_weights)]
        weighted_targets = [
            (map_tensors(partial(gather_rows, indices=indices), window.targets), weight)
            for indices, weight in weighted_indices
        ]
        dropout_masks = self._augmenter.gather_dropout_masks(draws)
        return MicroBatch(feats, noiseless_feats, lengths, dropout_masks, weighted_targets, window.transcripts)
