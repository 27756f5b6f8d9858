"""The per-frame targets of the loss: labels, soft targets at a temperature, and their weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslkd.data.labels import NO_LABEL
from sslkd.training.options import CriterionOptions


class Targets(NamedTuple):
    """Each frame's targets, with their weights applied. A field is None where no frame has that kind of target."""

    labels: Any = None
    label_weights: Any = None
    soft: Any = None
    """The teacher's posteriors at temperature T, times T^2 and the weight of the frame's soft loss."""
    soft_classes: Any = None
    """The class of each column of `soft`, for top-k posteriors."""
    soft_entropy: Any = None


def compute_targets(
    labels: Tensor | None, posteriors: Any, has_posteriors: Tensor, options: CriterionOptions
) -> Targets:
    """Return the targets for a `FrameBlock`'s fields as tensors. Lambda weights a frame that has both kinds."""
    targets, soft_weights = Targets(), has_posteriors.float() * options.temperature**2
    if labels is not None:
        label_weights = torch.where(has_posteriors, options.hard_weight, 1.0) * (labels != NO_LABEL)
        targets = Targets(labels.clamp(min=0), label_weights)
        soft_weights *= 1 - label_weights
    if posteriors is None:
        return targets
    log_probs = (posteriors.log_probs / (options.temperature / options.sharpness)).log_softmax(1)
    soft = log_probs.exp().mul_(soft_weights[:, None])
    # The clamp keeps the padding of top-k rows from giving 0 x -inf.
    entropy = -log_probs.clamp_(min=-1e30).mul_(soft).sum(1)
    return targets._replace(soft=soft, soft_classes=posteriors.classes, soft_entropy=entropy)
