"""The parameter update. It uses PyTorch's functional Adam, since the optimizer classes take a second to import."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from sslkd.training.muon import compute_muon_updates
from sslkd.training.options import OptimizerOptions

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Optimizer:
    """The learning rate and the momentum are device tensors, so that a CUDA graph can replay `apply_gradient`."""

    def __init__(
        self,
        parameters: list[Tensor],
        options: OptimizerOptions,
        pretrained: Sequence[Tensor] = (),
        matrices: Sequence[Tensor] = (),
        bf16: bool = False,
    ) -> None:
        """`pretrained` and `matrices` are further parameters.

        The rate of `pretrained` is scaled by `options.pretrained_rate_scale`. Muon updates `matrices`, in bf16 if set.
        """
        matrices = sorted(matrices, key=lambda matrix: matrix.shape)
        groups = [parameters, pretrained, *(list(group) for _, group in groupby(matrices, Tensor.size))]
        slices = [slice(*bounds) for bounds in pairwise(accumulate(map(len, groups), initial=0))]
        self._groups = [(slices[0], 1.0), (slices[1], options.pretrained_rate_scale)][: 1 + bool(pretrained)]
        self._matrix_groups, self._matrix_dtype = slices[2:], torch.bfloat16 if bf16 else torch.float32
        self.parameters, self._options = [*parameters, *pretrained, *matrices], options
        self._sizes, device = [parameter.numel() for parameter in self.parameters], parameters[0].device
        self.state = {
            "first_moment": torch.zeros(sum(self._sizes), device=device),
            "second_moment": torch.zeros(sum(self._sizes), device=device),
            "steps": torch.zeros(len(self.parameters), device=device),
        }
        self._first_moments = self._split_flat(self.state["first_moment"])
        self._second_moments = self._split_flat(self.state["second_moment"])
        self._steps = list(self.state["steps"].unbind())
        self._gradient = torch.zeros(sum(self._sizes), device=device)
        self._gradients = self._split_flat(self._gradient)
        self._learning_rate, self._momentum = torch.zeros((), device=device), torch.zeros((), device=device)

    def _split_flat(self, flat: Tensor) -> list[Tensor]:
        return [part.view_as(like) for part, like in zip(flat.split(self._sizes), self.parameters, strict=True)]

    def set_hyperparameters(self, learning_rate: float, momentum: float) -> None:
        """Set the values for the next update. Only SGD uses `momentum`."""
        self._learning_rate.fill_(learning_rate)
        if self._options.optimizer == "sgd":
            self._momentum.fill_(momentum)

    @torch.no_grad()
    def apply_gradient(self, gradient: Tensor, map_function: MapFunction = map) -> None:
        """Clip the flat `gradient` of all parameters and update them, without host synchronisation.

        `map_function` may run the matrices of different shapes on different threads.
        """
        options = self._options
        scale = (options.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1) if options.max_grad_norm else 1
        torch.mul(gradient, scale, out=self._gradient)
        if options.optimizer == "sgd":
            torch._foreach_add_(self._gradients, self.parameters, alpha=options.weight_decay)
            velocity = self.state["first_moment"].mul_(self._momentum).add_(self._gradient)
            torch.mul(velocity, self._learning_rate, out=self._gradient)
            for group, rate_scale in self._groups:
                torch._foreach_sub_(self.parameters[group], self._gradients[group], alpha=rate_scale)
            return
        for group, rate_scale in self._groups:
            self._apply_adam(group, self._learning_rate if rate_scale == 1 else self._learning_rate * rate_scale)
        list(map_function(self._apply_muon, self._matrix_groups))

    @torch.no_grad()
    def _apply_muon(self, group: slice) -> None:
        """The matrices of `group` have one shape and are adjacent in the flat tensors, so they form a batch."""
        matrices = self.parameters[group]
        values = slice(sum(self._sizes[: group.start]), sum(self._sizes[: group.stop]))
        gradients, momenta = (
            flat[values].view(-1, *matrices[0].shape) for flat in (self._gradient, self.state["first_moment"])
        )
        compute_muon_updates(gradients, momenta, self._learning_rate, self._matrix_dtype)
        torch._foreach_mul_(matrices, 1 - self._learning_rate * self._options.weight_decay)
        torch._foreach_sub_(matrices, self._gradients[group])

    def _apply_adam(self, group: slice, learning_rate: Tensor) -> None:
        options = self._options
        adam(
            self.parameters[group],
            self._gradients[group],
            self._first_moments[group],
            self._second_moments[group],
            [],
            self._steps[group],
            fused=True,
            lr=learning_rate,
            weight_decay=options.weight_decay,
            decoupled_weight_decay=options.optimizer != "adam",
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
