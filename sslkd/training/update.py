"""One update: sampling, the forward and backward passes, the reduction over ranks, and the optimizer's step."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from sslkd.io.parallel import count_available_cores
from sslkd.models.network import Network
from sslkd.runtime.cuda_graphs import GraphReplayer
from sslkd.runtime.hardware import set_single_threaded
from sslkd.runtime.ranks import Rank
from sslkd.training.criteria.base import Criterion
from sslkd.training.data.batches import BatchSource, MicroBatch
from sslkd.training.data.streams import StreamSource
from sslkd.training.optimizer import MapFunction, Optimizer

Sample = Callable[[], MicroBatch]


class Updater:
    """On a CPU, each micro-batch has a thread. On a GPU, the whole update can be one CUDA graph."""

    def __init__(self, network: Network, criterion: Criterion, optimizer: Optimizer, rank: Rank, bf16: bool) -> None:
        self._network, self._criterion, self._optimizer = network, criterion, optimizer
        self._rank, self._bf16, self._device = rank, bf16, network.mean.device
        self._threads = ThreadPoolExecutor(count_available_cores(), initializer=set_single_threaded)
        self._map_function: MapFunction = self._threads.map if self._device.type == "cpu" else map
        self.loss_sums = torch.zeros(2, dtype=torch.float64, device=self._device)
        """Two accumulators of the updates' losses, which the trainer resets independently."""

    def run_updates(
        self,
        source: BatchSource | StreamSource,
        updates: range,
        schedule: Callable[[int], tuple[float, float]],
        use_graph: bool,
    ) -> Iterator[int]:
        """Run each of `updates`, and yield its index afterwards. `schedule` gives its learning rate and momentum."""
        batches = source.iterate_updates(
            updates, slice(self._rank.global_index, None, self._rank.world_size), use_graph
        )
        replayer = GraphReplayer() if use_graph else None
        with self._threads, closing(batches):  # type: ignore[type-var]
            for update, samples in zip(updates, batches, strict=True):
                self._optimizer.set_hyperparameters(*schedule(update))
                if not (replayer and isinstance(source, BatchSource)):
                    self._run_update(samples)
                elif self._rank.world_size == 1:
                    replayer.run_function(partial(self._run_update, samples), source.static_buffer.version)
                else:
                    # The all-reduce stays outside the graph.
                    compute = partial(self._sum_gradients, samples)
                    self._apply_gradient(replayer.run_function(compute, source.static_buffer.version))
                yield update

    def _run_update(self, samples: Sequence[Sample]) -> Tensor:
        return self._apply_gradient(self._sum_gradients(samples))

    def _apply_gradient(self, gradient_and_loss: Tensor) -> Tensor:
        total = self._rank.reduce_sum(gradient_and_loss)
        self._optimizer.apply_gradient(total[:-1], self._map_function)
        return self.loss_sums.add_(total[-1])

    def _sum_gradients(self, samples: Sequence[Sample]) -> Tensor:
        """The order of summation is fixed, so thread timing cannot change the result."""
        if not samples:  # a batch with fewer utterances than there are ranks
            return torch.zeros(1 + sum(map(Tensor.numel, self._optimizer.parameters)), device=self._device)
        total, *others = self._map_function(self._compute_gradient, samples)
        for other in others:
            total += other
        return total

    def _compute_gradient(self, sample: Sample) -> Tensor:
        """Return one flat tensor: the micro-batch's gradient, followed by its loss."""
        batch = sample()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16, cache_enabled=False):
            output = self._network(batch.feats, batch.lengths, batch.dropout_masks)
        loss = self._criterion.compute_loss(output, batch)
        gradients = torch.autograd.grad(loss, self._optimizer.parameters, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in (*gradients, loss.detach())])
