"""Batched, multi-threaded inference: a network's posteriors for a sequence of utterances."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from sslkd.data.posteriors import LOG_FLOOR, Posteriors
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.models.network import Network
from sslkd.runtime.hardware import set_single_threaded

T = TypeVar("T")
Utterance = tuple[str, np.ndarray]

GROUP_SIZE = 256
_MAX_BUFFERED_VALUES = 1 << 24
_MAX_BATCH_UTTERANCES = {"cpu": 24, "cuda": 256}
_MAX_BATCH_FRAMES = {"cpu": 8192, "cuda": 1 << 18}  # including padding
_MAX_INPUT_VALUES = {"cpu": 1 << 21, "cuda": 1 << 27}  # wide inputs, such as an encoder's states, get fewer frames
_MAX_LOGIT_VALUES = {"cpu": 1 << 20, "cuda": 1 << 24}


class _Batch(NamedTuple):
    """Utterances of similar length from one buffer, longest first, with their indices in that buffer."""

    indices: list[int]
    utterances: list[Utterance]
    is_last_of_buffer: bool


def _fill_buffers(utterances: Iterable[Utterance], group_size: int, values_per_frame: int) -> Iterator[list[Utterance]]:
    """Yield runs of consecutive utterances, each up to the end of its group or to _MAX_BUFFERED_VALUES.

    No buffer spans two groups, so jobs that each process whole groups compute bit-identical results.
    """
    buffer, value_count = [], 0
    for utterance_count, utterance in enumerate(utterances, 1):
        buffer.append(utterance)
        value_count += len(utterance[1]) * values_per_frame
        if value_count >= _MAX_BUFFERED_VALUES or utterance_count % group_size == 0:
            yield buffer
            buffer, value_count = [], 0
    if buffer:
        yield buffer


def _make_batches(buffers: Iterable[list[Utterance]], device_type: str, dimension: int) -> Iterator[_Batch]:
    max_frames = min(_MAX_BATCH_FRAMES[device_type], _MAX_INPUT_VALUES[device_type] // dimension)
    for buffer in buffers:
        lengths = [len(feats) for _, feats in buffer]
        pending = sorted(range(len(buffer)), key=lengths.__getitem__, reverse=True)
        while pending:
            fitting_count = max_frames // max(1, lengths[pending[0]])
            batch_size = min(_MAX_BATCH_UTTERANCES[device_type], max(1, fitting_count))
            indices, pending = pending[:batch_size], pending[batch_size:]
            yield _Batch(indices, [buffer[index] for index in indices], not pending)


def _compute_batch_posteriors(network: Network, utterances: list[Utterance], top_k: int) -> list[Posteriors]:
    device, batch_size = network.mean.device, len(utterances)
    lengths = [len(feats) for _, feats in utterances]
    padded = np.zeros((network.count_input_frames(max(1, *lengths)), batch_size, len(network.mean)), np.float32)
    for column, (_, feats) in enumerate(utterances):
        if len(feats):
            padded[: len(feats), column], padded[len(feats) :, column] = feats, feats[-1]
    states = network.encode(torch.from_numpy(padded).to(device), torch.tensor(lengths, device=device)).flatten(0, 1)
    lengths = [network.count_steps(length) for length in lengths]
    # Gather the frames utterance by utterance, without padding, so that one copy moves the batch to the host.
    frame_indices = np.concatenate([np.arange(length) * batch_size + column for column, length in enumerate(lengths)])
    # Slices bound the memory for the logits of a long recording with thousands of classes.
    slice_size = max(1, _MAX_LOGIT_VALUES[device.type] // network.output.out_features)
    index_slices = torch.from_numpy(frame_indices).to(device).split(slice_size)
    logit_slices = (network.output(states.index_select(0, indices)) for indices in index_slices)
    if top_k:
        top_logits, classes = map(torch.cat, zip(*(logits.topk(top_k) for logits in logit_slices), strict=True))
        posteriors = Posteriors(top_logits.log_softmax(1).cpu().numpy(), classes.int().cpu().numpy())
    else:
        log_probs = torch.cat([logits.log_softmax(1).clamp_(min=float(LOG_FLOOR)) for logits in logit_slices])
        posteriors = Posteriors(log_probs.cpu().numpy())
    return [posteriors.select_frames(slice(*bounds)) for bounds in pairwise([0, *accumulate(lengths)])]


def infer_posteriors(
    network: Network,
    utterances: Iterable[Utterance],
    postprocess: Callable[[Posteriors], T],
    top_k: int = 0,
    group_size: int = GROUP_SIZE,
) -> Iterator[tuple[str, T]]:
    """Yield each utterance's key and `postprocess(posteriors)`, in input order and without the look-ahead delay.

    Features are [frame, dimension], and posteriors have a row for each of the network's steps.
    `top_k` 0 keeps all classes. `postprocess` runs on the worker threads.
    """
    device_type, num_classes = network.mean.device.type, network.output.out_features
    top_k = min(top_k, num_classes)

    @torch.inference_mode()
    def run_batch(batch: _Batch) -> tuple[dict[int, tuple[str, T]], bool]:
        keys = [key for key, _ in batch.utterances]
        results = zip(keys, map(postprocess, _compute_batch_posteriors(network, batch.utterances, top_k)), strict=True)
        return dict(zip(batch.indices, results, strict=True)), batch.is_last_of_buffer

    values_per_frame = len(network.mean) + (2 * top_k or num_classes)
    batches = _make_batches(_fill_buffers(utterances, group_size, values_per_frame), device_type, len(network.mean))
    thread_count = count_available_cores() if device_type == "cpu" else 1
    results_by_index: dict[int, tuple[str, T]] = {}
    outputs = map_in_threads(run_batch, batches, thread_count, prefetch=16, initializer=set_single_threaded)
    for batch_results, is_last_of_buffer in outputs:
        results_by_index |= batch_results
        if is_last_of_buffer:
            yield from (results_by_index.pop(index) for index in range(len(results_by_index)))
