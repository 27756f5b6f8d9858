"""The built-in network bodies. Each maps [time, batch, dimension] to [time, batch, width].

The names of their submodules are the keys of weights.npz.
"""

from functools import partial
from itertools import batched
from typing import Protocol

import torch
from torch import Tensor, nn

from sslkd.models.causal_conv import CausalConv
from sslkd.models.convolution import DilatedConvolutions
from sslkd.models.dropout import apply_dropout
from sslkd.models.options import ModelOptions
from sslkd.runtime.cuda_graphs import run_branches

# Longer inputs go through an LSTM layer in slices, which bounds its workspace memory.
_SLICE_FRAMES = 4096


class StreamingBody(Protocol):
    """A causal body that carries its state from one chunk to the next."""

    def create_state(self, batch_size: int) -> tuple[Tensor, ...]:
        """Return the state at the start of a stream."""

    def forward_chunk(self, inputs: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Map `inputs` [time, batch, dimension] to outputs [time, batch, width] and the next state."""


class Lstm(nn.Module):
    """A stacked LSTM. Each direction is a separate nn.LSTM on a padded batch: packed sequences are slow on a CPU."""

    capturable = True

    def __init__(self, settings: ModelOptions, dimension: int) -> None:
        super().__init__()
        self.stride, layer_width = settings.stride, settings.hidden * (1 + settings.bidirectional)
        self.width = layer_width if self.stride == 1 else settings.hidden
        self.dropped_units = settings.layers * layer_width
        input_sizes = [dimension * self.stride] + [layer_width] * (settings.layers - 1)
        self.forwards = nn.ModuleList(nn.LSTM(size, settings.hidden) for size in input_sizes)
        self.backwards = nn.ModuleList(nn.LSTM(size, settings.hidden) for size in input_sizes if settings.bidirectional)
        if self.stride > 1:
            self.expand = nn.Linear(layer_width, self.stride * self.width)

    def forward(self, values: Tensor, lengths: Tensor | None, masks: Tensor | None) -> Tensor:
        """Run the layers on stacks of `stride` frames, with `lengths` [batch] and dropout `masks` [batch, unit]."""
        if (stride := self.stride) == 1:
            return self._run_layers(values, lengths, masks)
        frame_count = len(values)
        values = torch.cat([values, values[-1:].expand(-frame_count % stride, -1, -1)])
        values = values.unflatten(0, (-1, stride)).transpose(1, 2).flatten(2)
        states = self._run_layers(values, None if lengths is None else (lengths + stride - 1) // stride, masks)
        return self.expand(states).relu().unflatten(2, (stride, -1)).transpose(1, 2).flatten(0, 1)[:frame_count]

    def create_state(self, batch_size: int) -> tuple[Tensor, ...]:
        """Return each layer's initial hidden and cell state, for a unidirectional LSTM with a stride of 1."""
        return (next(self.parameters()).new_zeros(1, batch_size, self.width),) * (2 * len(self.forwards))

    def forward_chunk(self, inputs: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Continue each layer from `state`, and return the last layer's outputs and the next state."""
        next_state: tuple[Tensor, ...] = ()
        for lstm, layer_state in zip(self.forwards, batched(state, 2), strict=True):
            inputs, layer_state = lstm(inputs, layer_state)
            next_state += layer_state
        return inputs, next_state

    def _run_layers(self, values: Tensor, lengths: Tensor | None, masks: Tensor | None) -> Tensor:
        reversal = _make_reversal_indices(len(values), lengths) if self.backwards and lengths is not None else None
        for layer_index, lstm in enumerate(self.forwards):
            if self.backwards:
                directions = partial(_run_lstm, lstm), partial(_run_reversed, self.backwards[layer_index], reversal)
                states = torch.cat(run_branches(directions, values), dim=2)
            else:
                states = _run_lstm(lstm, values)
            values = apply_dropout(states, masks, layer_index)
        return values


class Mlp(nn.Module):
    """A multilayer perceptron on spliced frames. `decoder` reconstructs its input, for an autoencoder loss."""

    capturable = True

    def __init__(self, settings: ModelOptions, dimension: int) -> None:
        super().__init__()
        self.left_context, self.right_context = settings.context, settings.context * settings.bidirectional
        self.width, self.dropped_units = settings.hidden, settings.layers * settings.hidden
        input_sizes = [dimension * (self.left_context + 1 + self.right_context)] + [self.width] * (settings.layers - 1)
        self.layers = nn.ModuleList(nn.Linear(size, self.width) for size in input_sizes)
        self.decoder = nn.Linear(self.width, input_sizes[0]) if settings.reconstruction else None

    def splice_frames(self, values: Tensor) -> Tensor:
        """Concatenate each frame of `values` [time, batch, dimension] with its context, repeating the edge frames."""
        left, right = self.left_context, self.right_context
        padded = torch.cat([values[:1].expand(left, -1, -1), values, values[-1:].expand(right, -1, -1)])
        return torch.cat([padded[offset:][: len(values)] for offset in range(left + 1 + right)], dim=2)

    def forward(self, values: Tensor, lengths: Tensor | None, masks: Tensor | None) -> Tensor:
        """Splice `values` and apply the ReLU layers, with dropout `masks` [batch, unit]."""
        values = self.splice_frames(values)
        for layer_index, layer in enumerate(self.layers):
            values = apply_dropout(layer(values).relu_(), masks, layer_index)
        return values


def _run_lstm(lstm: nn.Module, values: Tensor) -> Tensor:
    if values.is_cuda and torch.is_autocast_enabled("cuda"):
        # Autocast runs cuDNN's LSTM in fp16 even if bf16 is requested, and unscaled gradients underflow in fp16.
        with torch.autocast("cuda", enabled=False):
            return _run_lstm(lstm, values.float())
    if len(values) <= _SLICE_FRAMES:
        return lstm(values)[0]
    state, output_slices = None, []
    for input_slice in values.split(_SLICE_FRAMES):
        outputs, state = lstm(input_slice, state)
        output_slices.append(outputs)
    return torch.cat(output_slices)


def _run_reversed(lstm: nn.Module, reversal: Tensor | None, values: Tensor) -> Tensor:
    return _reverse_time(_run_lstm(lstm, _reverse_time(values, reversal)), reversal)


def _make_reversal_indices(frame_count: int, lengths: Tensor) -> Tensor:
    """Return flat indices [time * batch] that reverse each sequence within its length, and leave its padding last."""
    steps = torch.arange(frame_count, device=lengths.device)[:, None]
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return (sources * len(lengths) + torch.arange(len(lengths), device=lengths.device)).flatten()


def _reverse_time(values: Tensor, reversal: Tensor | None) -> Tensor:
    return values.flip(0) if reversal is None else values.flatten(0, 1).index_select(0, reversal).view_as(values)


BODIES: dict[str, type[nn.Module]] = {"lstm": Lstm, "mlp": Mlp, "conv": DilatedConvolutions, "causal-conv": CausalConv}
