"""Cross-entropy on labels, T^2 KL on soft targets (Lin et al., equation 3), and their interpolation by lambda."""

from typing import Any

import numpy as np
from torch import Tensor

from sslkd.config import import_subclass
from sslkd.data.posteriors import Posteriors, normalize_priors
from sslkd.inference.batching import infer_posteriors
from sslkd.models.network import Network, NetworkOutput
from sslkd.scoring.frames import FrameCounts
from sslkd.training.data.batches import MicroBatch
from sslkd.training.data.corpus import Corpus
from sslkd.training.data.targets import Targets
from sslkd.training.options import CriterionOptions


class Loss:
    """The per-frame loss, and the base class of custom ones."""

    def __init__(self, settings: CriterionOptions) -> None:
        self.temperature = settings.temperature

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        """Return each frame's loss [time, batch], for logits [time, batch, class]."""
        objective: Any = 0
        log_probs = None
        if targets.labels is not None:
            log_probs = logits.log_softmax(-1)
            objective = log_probs.gather(-1, targets.labels[..., None])[..., 0] * targets.label_weights
        if targets.soft is not None:
            if log_probs is None or self.temperature != 1:
                log_probs = (logits / self.temperature).log_softmax(-1)
            if targets.soft_classes is not None:
                log_probs = log_probs.gather(-1, targets.soft_classes)
            objective = objective + (log_probs * targets.soft).sum(-1) + targets.soft_entropy
        return -objective


class FrameCriterion:
    """The weighted sum of a per-frame loss, averaged over the members of an ensemble."""

    def __init__(self, options: CriterionOptions) -> None:
        self._loss = (import_subclass(options.loss, Loss) if options.loss else Loss)(options)
        self.capturable = getattr(self._loss, "capturable", not options.loss)

    def compute_frame_losses(self, logits: Tensor, targets: Targets) -> Tensor:
        """Return each frame's loss [time, batch], for logits [time, batch, class]."""
        return self._loss(logits, targets)

    def compute_loss(self, output: NetworkOutput, batch: MicroBatch) -> Tensor:
        losses = [
            (self.compute_frame_losses(logits.float(), targets) * weights).sum()
            for logits in output.logits
            for targets, weights in batch.weighted_targets
        ]
        return sum(losses[1:], losses[0]) / len(output.logits)

    def compute_dev_accuracy(self, network: Network, dev: Corpus) -> float:
        assert dev.ali
        counts = FrameCounts(len(dev.classes))
        keys = dict.fromkeys(span.key for span in dev.spans)
        for key, best_classes in infer_posteriors(
            network, ((key, dev.feats[key]) for key in keys), Posteriors.get_best_classes
        ):
            counts.add_utterance(key, best_classes, dev.ali[key])
        return round(counts.accuracy, 4)

    def estimate_priors(self, network: Network, sample: list[np.ndarray]) -> np.ndarray:
        return estimate_mean_posteriors(network, sample)


def estimate_mean_posteriors(network: Network, sample: list[np.ndarray]) -> np.ndarray:
    """Return each class's mean posterior on `sample`. Unlike a label count, it is never zero for a predicted class."""
    totals = infer_posteriors(
        network, (("", feats) for feats in sample), lambda rows: np.exp(rows.log_probs).sum(axis=0)
    )
    return normalize_priors(np.array([total for _, total in totals], np.float64).sum(axis=0))
