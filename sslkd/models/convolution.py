"""The `conv` body: a projection, and residual dilated convolutions over time."""

import torch
from torch import Tensor, nn

from sslkd.models.dropout import apply_dropout
from sslkd.models.options import ModelOptions

_DILATIONS = (1, 2, 4)


class DilatedConvolutions(nn.Module):
    """Each layer adds dropout(GELU(convolution(layer norm))) to its input. It is causal unless bidirectional."""

    capturable = has_frame_dropout = True

    def __init__(self, settings: ModelOptions, dimension: int) -> None:
        super().__init__()
        self.width, self._kernel_size = settings.hidden, settings.kernel_size
        self._future_taps = settings.kernel_size // 2 * settings.bidirectional
        self.dropped_units = settings.layers * self.width + dimension
        self.projection = nn.Linear(dimension, self.width)
        self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(settings.layers))
        # As matrix products of shifted copies, convolutions need no transposition and no kernel for each input shape.
        self.layers = nn.ModuleList(nn.Linear(self._kernel_size * self.width, self.width) for _ in self.norms)
        self.final_norm = nn.LayerNorm(self.width)

    def forward(self, values: Tensor, lengths: Tensor | None, masks: Tensor | None) -> Tensor:
        """Map `values` [time, batch, dimension] to [time, batch, width]. `masks` are [time, batch, unit] or None."""
        steps = torch.arange(len(values), device=values.device)
        is_valid = None if lengths is None else (steps[:, None] < lengths)[..., None]
        # The last columns of the masks are for the input.
        states = self.projection(values if masks is None else values * masks[..., -values.shape[2] :])
        for layer_index, (norm, layer) in enumerate(zip(self.norms, self.layers, strict=True)):
            # Padding is zero in every layer, like the steps outside the tensor, so it cannot change a result.
            inputs = norm(states) if is_valid is None else norm(states) * is_valid
            outputs = layer(self._splice_taps(inputs, _DILATIONS[layer_index % len(_DILATIONS)]))
            states = states + apply_dropout(nn.functional.gelu(outputs), masks, layer_index)
        return self.final_norm(states)

    def _splice_taps(self, inputs: Tensor, dilation: int) -> Tensor:
        past_taps = self._kernel_size - 1 - self._future_taps
        padded = nn.functional.pad(inputs, (0, 0, 0, 0, past_taps * dilation, self._future_taps * dilation))
        return torch.cat([padded.narrow(0, tap * dilation, len(inputs)) for tap in range(self._kernel_size)], dim=2)
