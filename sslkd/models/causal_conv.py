"""A causal convolutional body on raw log-mel features, for live recognition.

Its receptive field is finite, normalisation included, so an output is the same however long the stream has run.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslkd.models.causal_weights import (
    LAYER_NORM_EPSILON,
    MAX_LOG_ENERGY,
    MLP_EXPANSION,
    NORMALIZATION_STEPS,
    RATIO_FLOOR,
    list_left_contexts,
)
from sslkd.models.options import ModelOptions


class ConvolutionBlock(nn.Module):
    """A residual block: a depthwise convolution over time, layer normalisation, and a pointwise MLP."""

    def __init__(self, width: int, kernel_size: int, left_context: int) -> None:
        super().__init__()
        self.left_context, self.history_steps = left_context, kernel_size - 1
        kernel = 0.5 * torch.randn(width, 1, kernel_size, 1) / kernel_size**0.5
        kernel[:, :, left_context] += 0.5
        self.kernel = nn.Parameter(kernel)
        self.norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.expand, self.project = nn.Linear(width, MLP_EXPANSION * width), nn.Linear(MLP_EXPANSION * width, width)

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` [history_steps + time, batch, width] to [time, batch, width]."""
        # As a channels-last image of height `time`, the input takes oneDNN's depthwise kernel without a copy.
        image = values[None].permute(0, 3, 1, 2)
        # In the default layout, a GPU takes PyTorch's kernel, and not one that cuDNN plans again for each length.
        image = image.contiguous() if image.is_cuda else image
        mixed = functional.conv2d(image, self.kernel, groups=len(self.kernel))[0].permute(1, 2, 0)
        update = self.project(functional.silu(self.expand(self.norm(mixed))))
        return values[self.left_context :][: len(update)] + update


class CausalConv(nn.Module):
    """Gain-invariant normalisation, a linear layer, and convolution blocks. A step is a stack of log-mel frames."""

    def __init__(self, settings: ModelOptions, dimension: int) -> None:
        super().__init__()
        self.width, self._bin_count = settings.hidden, dimension // settings.subsampling
        self.input = nn.Linear(2 * dimension, self.width)
        self.blocks = nn.ModuleList(
            ConvolutionBlock(self.width, settings.kernel_size, context) for context in list_left_contexts(settings)
        )
        self.norm = nn.LayerNorm(self.width, LAYER_NORM_EPSILON)
        self._state_shapes = [(NORMALIZATION_STEPS - 1, self._bin_count + 1)]
        self._state_shapes += [(settings.kernel_size - 1, self.width)] * settings.layers

    def forward(self, values: Tensor, lengths: Tensor | None, masks: Tensor | None) -> Tensor:
        """Map `values` [step, batch, frame * bin] to [step, batch, width], from the start of a stream."""
        return self.forward_chunk(values, self.create_state(values.shape[1]))[0]

    def create_state(self, batch_size: int) -> tuple[Tensor, ...]:
        """Return zeros for the history of the normalisation, and for that of each block."""
        return tuple(self.input.weight.new_zeros(steps, batch_size, width) for steps, width in self._state_shapes)

    def forward_chunk(self, inputs: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Continue from `state` over `inputs` [step, batch, frame * bin], and return the outputs and the next state."""
        normalized, magnitude_history = self._normalize_frames(inputs, state[0])
        values, next_state = self.input(normalized), [magnitude_history]
        for block, history in zip(self.blocks, state[1:], strict=True):
            extended = torch.cat([history, values])
            values = block(extended)
            next_state.append(extended[len(values) :])
        return self.norm(values), tuple(next_state)

    def _normalize_frames(self, inputs: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Divide each magnitude by its bin's recent mean, which removes the channel, and by the mean of all bins.

        A mean of magnitudes, unlike one of logarithms, follows an onset at once and falls little in a pause.
        """
        magnitudes = (0.5 * inputs.clamp(-MAX_LOG_ENERGY, MAX_LOG_ENERGY)).exp().unflatten(2, (-1, self._bin_count))
        # The appended column counts the steps in the window, which are fewer at the start of a stream.
        extended = torch.cat([history, functional.pad(magnitudes.mean(2), (0, 1), value=1)])
        sums = extended.unfold(0, NORMALIZATION_STEPS, 1).sum(3)[:, :, None]
        bin_means = sums[..., :-1] / sums[..., -1:]
        ratios = torch.cat([magnitudes / bin_means, magnitudes / bin_means.mean(3, keepdim=True)], dim=3)
        return (ratios + RATIO_FLOOR).log().flatten(2), extended[len(sums) :]
