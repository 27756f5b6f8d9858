"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about 1.

`torch.optim.Muon` always computes in bf16, which is slow on most CPUs, and takes one matrix at a time.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
# The odd quintic of a Newton-Schulz step, with the steepest slope at 0 that keeps singular values near 1.
_COEFFICIENTS, _STEP_COUNT = (3.4445, -4.7750, 2.0315), 4
# The typical root mean square of an Adam update. With it, both optimizers share a learning rate (Liu et al., 2025).
_UPDATE_RMS = 0.2


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return about U V' for each U S V' in `matrices` [count, row, column], computed in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, dtype).mT
    linear, cubic, quintic = _COEFFICIENTS
    matrices = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)).to(dtype)
    for step in range(_STEP_COUNT):
        gram = matrices @ matrices.mT
        if step == 0:
            # The Gram matrix's norm bounds the largest singular value more tightly, which saves a step.
            bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-20
            matrices, gram = matrices * bound.rsqrt(), gram / bound
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def compute_muon_updates(gradients: Tensor, momenta: Tensor, learning_rate: Tensor, dtype: torch.dtype) -> None:
    """Update `momenta`, and overwrite `gradients` [count, row, column] with the steps to subtract from the weights."""
    momenta.lerp_(gradients, 1 - _MOMENTUM)
    directions = orthogonalize_matrices(gradients.lerp_(momenta, _MOMENTUM), dtype)
    gradients.copy_(directions).mul_(learning_rate * (_UPDATE_RMS * max(gradients.shape[1:]) ** 0.5))
