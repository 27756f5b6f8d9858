"""Muon, against the singular value decomposition and PyTorch's optimizers."""

import pytest
import torch

from sslkd.training.muon import orthogonalize_matrices
from sslkd.training.optimizer import Optimizer
from sslkd.training.options import OptimizerOptions


@pytest.mark.parametrize("shape", [(24, 96), (96, 24)])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_singular_vectors_are_kept_and_values_become_about_one(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    actual = orthogonalize_matrices(left * torch.logspace(0, -2, 24) * scale @ right, torch.float32)
    values = left.mT @ actual @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25
    torch.testing.assert_close(values, torch.diag_embed(diagonal), atol=1e-3, rtol=0)


def test_zero_gradient_gives_no_update():
    assert not orthogonalize_matrices(torch.zeros(2, 4, 8), torch.float32).any()


def test_updates_match_pytorch():
    torch.manual_seed(0)
    initial = [torch.randn(shape) for shape in [(5,), (16, 48), (48, 16), (16, 48)]]
    actual, expected = ([tensor.clone() for tensor in initial] for _ in range(2))
    options = OptimizerOptions(optimizer="muon", weight_decay=0.1, max_grad_norm=0)
    tested = Optimizer(actual[:1], options, matrices=actual[1:])
    references = [
        torch.optim.AdamW(expected[:1], 0.01, weight_decay=0.1),
        torch.optim.Muon(expected[1:], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for tensor, reference in zip(actual, expected, strict=True):
            tensor.grad = reference.grad = torch.randn_like(tensor)
        tested.set_hyperparameters(0.01, 0)
        tested.apply_gradient(torch.cat([tensor.grad.ravel() for tensor in tested.parameters]))
        for reference in references:
            reference.step()
    torch.testing.assert_close(actual[0], expected[0])
    for start, tensor, reference in zip(initial, actual, expected, strict=True):
        # The Newton-Schulz iterations differ, and each leaves singular values up to 30% away from 1.
        assert (tensor - reference).norm() < 0.25 * (reference - start).norm()
