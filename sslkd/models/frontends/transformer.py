"""The Transformer layer of Whisper and wav2vec 2.0, and the trainable stack of an encoder's top layers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslkd.runtime.hardware import uses_bf16

# Attention is limited to blocks of 30 s with 2 s of context, so that time grows linearly with the length.
_BLOCK_STEPS, _CONTEXT_STEPS = 1500, 100


class LayerShape(NamedTuple):
    """The architecture of a layer. The field names are stored keys."""

    width: int
    head_count: int
    inner_width: int
    norm_first: bool


class TransformerLayer(nn.Module):
    """Self-attention and a GELU feed-forward network. The names of its submodules are stored keys."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self._shape, self._uses_bf16_attention = shape, False
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)
        self.query_key_value: nn.Module = nn.Linear(shape.width, 3 * shape.width)
        self.attention_output: nn.Module = nn.Linear(shape.width, shape.width)
        self.expand: nn.Module = nn.Linear(shape.width, shape.inner_width)
        self.contract: nn.Module = nn.Linear(shape.inner_width, shape.width)

    def forward(self, values: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """Transform `values` [batch, time, width]. `key_mask` [batch, 1, 1, time] is false for padding."""
        if self._shape.norm_first:
            values = values + self._apply_attention(self.attention_norm(values), key_mask)
            return values + self._apply_feed_forward(self.feed_forward_norm(values))
        values = self.attention_norm(values + self._apply_attention(values, key_mask))
        return self.feed_forward_norm(values + self._apply_feed_forward(values))

    def quantize_weights(self) -> None:
        """On an x86 CPU, switch to inference with 8-bit linear layers, and with bf16 attention if it has that."""
        from sslkd.models.frontends.int8 import Int8Linear, is_int8_supported  # Numba is slow to import

        for name, child in list(self.named_children()):
            if isinstance(child, nn.Linear) and child.weight.is_cpu and is_int8_supported():
                setattr(self, name, Int8Linear(child))
                self._uses_bf16_attention = uses_bf16("auto", child.weight.device)

    def _apply_attention(self, values: Tensor, key_mask: Tensor | None) -> Tensor:
        projections = self.query_key_value(values).unflatten(2, (3, self._shape.head_count, -1))
        projections = projections.bfloat16() if self._uses_bf16_attention else projections
        queries, keys, head_values = projections.permute(2, 0, 3, 1, 4)
        contexts = functional.scaled_dot_product_attention(queries, keys, head_values, key_mask)
        return self.attention_output(contexts.transpose(1, 2).flatten(2))

    def _apply_feed_forward(self, values: Tensor) -> Tensor:
        return self.contract(functional.gelu(self.expand(values)))


def make_key_mask(lengths: Tensor, step_count: int) -> Tensor:
    """Return the `key_mask` for sequences of `lengths` [batch]. An empty sequence attends to its first step."""
    return (torch.arange(step_count, device=lengths.device) < lengths.clamp(min=1)[:, None])[:, None, None]


class TopLayers(nn.Module):
    """An encoder's fine-tuned layers. The output joins their input and each layer's states, all layer-normalized."""

    def __init__(self, shape: LayerShape, layer_count: int, uses_int8: bool = False) -> None:
        super().__init__()
        self.width, self.uses_int8 = (1 + layer_count) * shape.width, uses_int8
        self.layers = nn.ModuleList(TransformerLayer(shape) for _ in range(layer_count))

    def forward(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map the unscaled stored states `values` [time, batch, dimension] to [time, batch, width].

        Past its entry in `lengths` [batch], a sequence's input is ignored, and its output repeats the last step.
        """
        if lengths is None or not values.is_cpu:
            return self.forward_batch(values, lengths)
        # One sequence has enough rows for a CPU's matrix products, and needs neither padding nor a key mask.
        parts = []
        for column, length in enumerate(lengths.clamp(min=1).tolist()):
            states = self.forward_batch(values[:length, column, None], None)[:, 0]
            parts += [states, states[-1:].expand(len(values) - len(states), -1)]
        return torch.cat(parts).unflatten(0, (len(lengths), -1)).transpose(0, 1)

    def forward_batch(self, values: Tensor, lengths: Tensor | None) -> Tensor:
        """As `forward`, but run all sequences together, with their padding masked."""
        blocks = []
        for block_start in range(0, len(values), _BLOCK_STEPS):
            start = max(0, block_start - _CONTEXT_STEPS)
            states = [values[start : block_start + _BLOCK_STEPS + _CONTEXT_STEPS].transpose(0, 1)]
            key_mask = None if lengths is None else make_key_mask(lengths - start, states[0].shape[1])
            for layer in self.layers:
                states.append(layer(states[-1], key_mask))
            block = torch.cat([functional.layer_norm(state, state.shape[2:]) for state in states], dim=2)
            blocks.append(block.transpose(0, 1)[block_start - start :][:_BLOCK_STEPS])
        outputs = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
        if lengths is None:
            return outputs
        # Masks instead of an index keep the backward pass deterministic on a GPU.
        distances = (torch.arange(len(values), device=lengths.device)[:, None] - lengths.clamp(min=1) + 1)[..., None]
        return torch.where(distances > 0, (outputs * (distances == 0)).sum(0), outputs)


def optimize_for_inference(network: nn.Module) -> None:
    """Quantize the fine-tuned layers in `network`, if their encoder's `cpu_precision` is int8. Call it after `to`."""
    for top_layers in [module for module in network.modules() if isinstance(module, TopLayers) and module.uses_int8]:
        quantize_layers(top_layers)


def quantize_layers(module: nn.Module) -> None:
    """Call `quantize_weights` on each Transformer layer in `module`."""
    for layer in [child for child in module.modules() if isinstance(child, TransformerLayer)]:
        layer.quantize_weights()
