"""The interface between the trainer and a training objective."""

from typing import Protocol

import numpy as np
from torch import Tensor

from sslkd.models.network import Network, NetworkOutput
from sslkd.training.data.batches import MicroBatch
from sslkd.training.data.corpus import Corpus


class Criterion(Protocol):
    capturable: bool
    """Whether `compute_loss` can be replayed as a CUDA graph: it neither synchronises nor has state in Python."""

    def compute_loss(self, output: NetworkOutput, batch: MicroBatch) -> Tensor:
        """Return the micro-batch's scalar contribution to the batch's loss."""

    def compute_dev_accuracy(self, network: Network, dev: Corpus) -> float:
        """Return the percentage by which checkpoints and models are selected."""

    def estimate_priors(self, network: Network, sample: list[np.ndarray]) -> np.ndarray:
        """Return the class priors for decoding, given a `sample` of training features [time, dimension]."""
