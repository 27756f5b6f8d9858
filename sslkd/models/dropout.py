"""Dropout with masks that the trainer draws from the seed, so that it does not depend on threads or the device."""

from torch import Tensor


def apply_dropout(states: Tensor, masks: Tensor | None, layer_index: int) -> Tensor:
    """Multiply `states` [time, batch, width] by that layer's columns of `masks` [(time,) batch, unit], if any."""
    width = states.shape[2]
    return states if masks is None else states * masks.narrow(-1, layer_index * width, width).to(states.dtype)
