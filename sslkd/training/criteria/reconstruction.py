"""The sparse autoencoder's objective (Dhaka and Salvi): another criterion plus a reconstruction loss on every frame."""

from typing import Any

import torch
from torch import Tensor

from sslkd.models.network import Network, NetworkOutput
from sslkd.training.criteria.base import Criterion
from sslkd.training.data.batches import MicroBatch

_SPARSITY_WEIGHT = 0.1


class ReconstructionCriterion:
    def __init__(self, supervised: Criterion, network: Network, weight: float) -> None:
        """`network` has one body, an MLP with a decoder."""
        self._supervised, self._network, self._weight = supervised, network, weight
        self.capturable = supervised.capturable
        self.compute_dev_accuracy, self.estimate_priors = supervised.compute_dev_accuracy, supervised.estimate_priors

    def compute_loss(self, output: NetworkOutput, batch: MicroBatch) -> Tensor:
        """Add the squared error of each frame's noiseless input window, and an L1 penalty on the hidden units."""
        mlp: Any = self._network.bodies[0]
        (states,) = output.states
        windows = mlp.splice_frames(self._network.standardize_feats(batch.noiseless_feats))[-len(states) :]
        use_bf16 = states.dtype == torch.bfloat16
        with torch.autocast(states.device.type, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
            reconstruction = mlp.decoder(states)
        losses = (reconstruction.float() - windows).square().mean(2) + _SPARSITY_WEIGHT * states.mean(2)
        weights = sum(weights for _, weights in batch.weighted_targets)
        return self._supervised.compute_loss(output, batch) + self._weight * (losses * weights).sum()
