"""Losses, schedules and optimisers, against PyTorch's own."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sslkd.data.posteriors import Posteriors
from sslkd.runtime.transfer import map_tensors
from sslkd.training.criteria.frame import Loss
from sslkd.training.data.targets import compute_targets
from sslkd.training.optimizer import Optimizer
from sslkd.training.options import TrainSettings, get_preset_settings
from sslkd.training.schedule import compute_rate_and_momentum, scale_augmentation


@pytest.mark.parametrize("top_k", [0, 3])
@pytest.mark.parametrize(
    ("temperature", "hard_weight", "sharpness"), [(1, 0, 1), (0.5, 0.3, 1), (4, 1, 2.5), (800, 0.5, 1)]
)
def test_loss_interpolates_cross_entropy_and_kl_divergence(temperature, hard_weight, sharpness, top_k):
    torch.manual_seed(0)
    logits = torch.randn(12, 6, dtype=torch.float64, requires_grad=True)
    teacher = Posteriors((3 * torch.randn(8, 6)).log_softmax(1).numpy())
    teacher = teacher.select_top_k(top_k) if top_k else teacher
    labels = np.array([0, 5, -1, 2, -1, -1, -1, -1, 1, -1, 3, 3], np.int32)
    # Four frames each: with both kinds of target, with posteriors only, and with labels only.
    frames = np.arange(12)
    padded = Posteriors(*map_tensors(torch.from_numpy, teacher.select_frames(frames % 8)))
    padded = padded._replace(classes=padded.classes.long()) if top_k else padded
    settings = TrainSettings(temperature=temperature, hard_weight=hard_weight, sharpness=sharpness)
    targets = compute_targets(torch.from_numpy(labels).long(), padded, torch.from_numpy(frames < 8), settings)
    actual = Loss(settings)(logits, targets).sum()

    dense = torch.from_numpy(teacher.to_dense(6)).double()
    soft = (dense.masked_fill(dense < -50, -torch.inf) * sharpness / temperature).softmax(1)
    divergence = temperature**2 * functional.kl_div(
        (logits[:8] / temperature).log_softmax(1), soft, reduction="none"
    ).sum(1)
    entropy = functional.cross_entropy(logits, torch.from_numpy(labels).long(), ignore_index=-1, reduction="none")
    label_weights = hard_weight * torch.from_numpy(labels[:8] >= 0).double()
    expected = (label_weights * entropy[:8] + (1 - label_weights) * divergence).sum() + entropy[8:].sum()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=5e-6 * temperature**2)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits), rtol=0, atol=2e-4
    )


@pytest.mark.parametrize(
    ("changes", "optimizer", "scheduler"),
    [
        ({}, torch.optim.SGD, lambda o: torch.optim.lr_scheduler.CyclicLR(o, 1e-5, 1e-2, step_size_up=6)),
        ({"schedule": "step"}, torch.optim.SGD, lambda o: torch.optim.lr_scheduler.StepLR(o, 30)),
        ({"schedule": "constant", "optimizer": "adam"}, torch.optim.Adam, None),
        ({"schedule": "constant", "optimizer": "adamw", "max_grad_norm": 0.5}, torch.optim.AdamW, None),
    ],
)
def test_optimizer_and_schedule_match_pytorch(changes, optimizer, scheduler):
    settings = TrainSettings(**vars(get_preset_settings("paper", "student")) | changes)
    torch.manual_seed(0)
    actual = [torch.randn(3, 2), torch.randn(4)]
    expected = [tensor.clone() for tensor in actual]
    tested, reference = Optimizer(actual, settings), optimizer(expected, lr=0.01, weight_decay=5e-4)
    schedule = scheduler and scheduler(reference)
    for update in range(70):
        gradient = torch.randn(10)
        tested.set_hyperparameters(*compute_rate_and_momentum(settings, update, 70, 3))
        tested.apply_gradient(gradient)
        expected[0].grad, expected[1].grad = gradient[:6].view(3, 2), gradient[6:]
        if settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(expected, settings.max_grad_norm)
        reference.step()
        if schedule:
            schedule.step()
    torch.testing.assert_close(actual, expected)


def test_augmentation_is_scaled_only_for_short_runs():
    settings = TrainSettings(noise=0.4, dropout=0.2, augment_passes=40)
    assert scale_augmentation(settings, 41) == settings
    assert scale_augmentation(settings, 10) == TrainSettings(noise=0.1, dropout=0.05, augment_passes=40)
