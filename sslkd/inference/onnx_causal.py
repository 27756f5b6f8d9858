"""The ONNX graph of a causal-conv model, from samples to log-posteriors, with one flat state vector."""

import math
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from sslkd.features.options import FbankOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.models.causal_weights import (
    LAYER_NORM_EPSILON,
    NORMALIZATION_STEPS,
    RATIO_FLOOR,
    Affine,
    BlockWeights,
    CausalWeights,
    parse_log_mel_options,
)
from sslkd.models.storage import Model

_END = np.iinfo(np.int64).max
# Without VNNI, x86 sums pairs of uint8 x int8 products in 16 bits, which larger weights would saturate.
_MAX_QUANTIZED_WEIGHT = 63


class _GraphBuilder:
    """Nodes over tensors whose first axis is time. An operand is a tensor's name, or a constant."""

    def __init__(self, use_int8: bool) -> None:
        self._use_int8 = use_int8
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.next_states: list[str] = []
        self.state_size = 0

    def add_node(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        output = output or f"{operator}_{len(self.nodes)}"
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self.initializers)}"
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def slice_axis(self, values: str, start: int, stop: int, axis: int = 0) -> str:
        return self.add_node("Slice", values, [start], [stop], [axis])

    def prepend_history(self, values: str, shape: tuple[int, ...]) -> str:
        """Prepend the last `shape[0]` rows of the earlier calls, which are the next part of the state."""
        if not shape[0]:
            return values
        start, self.state_size = self.state_size, self.state_size + math.prod(shape)
        history = self.add_node("Reshape", self.slice_axis("state", start, self.state_size), shape)
        extended = self.add_node("Concat", history, values, axis=0)
        self.next_states.append(self.add_node("Reshape", self.slice_axis(extended, -shape[0], _END), [-1]))
        return extended

    def convolve_depthwise(self, values: str, kernel: np.ndarray) -> str:
        """Filter each column of `values` [time, width] with its row of `kernel` [width, tap]."""
        channels = self.add_node("Unsqueeze", self.add_node("Transpose", values), [0])
        filtered = self.add_node("Conv", channels, kernel[:, None], group=len(kernel))
        return self.add_node("Transpose", self.add_node("Squeeze", filtered, [0]))

    def normalize_layer(self, values: str, norm: Affine) -> str:
        return self.add_node("LayerNormalization", values, *norm, epsilon=LAYER_NORM_EPSILON)

    def apply_linear(self, values: str, layer: Affine) -> str:
        if not self._use_int8:
            return self.add_node("Gemm", values, *layer, transB=1)
        weight_scales = np.maximum(np.abs(layer.weight).max(axis=1), 1e-12) / _MAX_QUANTIZED_WEIGHT
        weight = np.rint(layer.weight.T / weight_scales).astype(np.int8)
        quantized, scale, zero_point = outputs = [f"{values}_{name}" for name in ("uint8", "scale", "zero_point")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [values], outputs))
        product = self.add_node("MatMulInteger", quantized, weight, zero_point)
        product = self.add_node("Cast", product, to=TensorProto.FLOAT)
        product = self.add_node("Mul", product, self.add_node("Mul", scale, weight_scales))
        return self.add_node("Add", product, layer.bias)


def _add_mel_magnitudes(graph: _GraphBuilder, options: FbankOptions) -> str:
    """Return the square roots of the mel energies [frame, bin] of `samples`."""
    add_node = graph.add_node
    fourier_map, mel_filterbank = FeatureExtractor(options).compute_linear_maps()
    samples = graph.prepend_history("samples", (options.window_size - options.window_shift,))
    filters = np.concatenate([fourier_map.real.T, fourier_map.imag.T])[:, None]
    parts = add_node("Conv", add_node("Unsqueeze", samples, [0, 1]), filters, strides=[options.window_shift])
    parts = add_node("Transpose", add_node("Squeeze", parts, [0]))
    energies = add_node("MatMul", add_node("Mul", parts, parts), np.concatenate([mel_filterbank] * 2))
    return add_node("Sqrt", add_node("Max", energies, np.finfo(np.float32).eps))


def _add_normalization(graph: _GraphBuilder, magnitudes: str, subsampling: int, bin_count: int) -> str:
    add_node = graph.add_node
    magnitudes = add_node("Reshape", magnitudes, [-1, subsampling, bin_count])
    step_means = add_node("Pad", add_node("ReduceMean", magnitudes, axes=[1], keepdims=0), [0, 0, 0, 1], 1.0)
    extended = graph.prepend_history(step_means, (NORMALIZATION_STEPS - 1, bin_count + 1))
    sums = add_node("Unsqueeze", graph.convolve_depthwise(extended, np.ones((bin_count + 1, NORMALIZATION_STEPS))), [1])
    bin_means = add_node("Div", graph.slice_axis(sums, 0, -1, axis=2), graph.slice_axis(sums, -1, _END, axis=2))
    ratios = [add_node("Div", magnitudes, mean) for mean in (bin_means, add_node("ReduceMean", bin_means, axes=[2]))]
    return add_node("Flatten", add_node("Log", add_node("Add", add_node("Concat", *ratios, axis=2), RATIO_FLOOR)))


def _add_block(graph: _GraphBuilder, values: str, block: BlockWeights) -> str:
    width, kernel_size = block.kernel.shape
    extended = graph.prepend_history(values, (kernel_size - 1, width))
    mixed = graph.normalize_layer(graph.convolve_depthwise(extended, block.kernel), block.norm)
    hidden = graph.apply_linear(mixed, block.expand)
    update = graph.apply_linear(graph.add_node("Mul", hidden, graph.add_node("Sigmoid", hidden)), block.project)
    residual = graph.slice_axis(extended, block.left_context, (block.left_context + 1 - kernel_size) or _END)
    return graph.add_node("Add", residual, update)


def build_causal_graph(model: Model, use_int8: bool) -> tuple[GraphProto, dict[str, int]]:
    """Return a graph from `samples` and `state` to `log_posteriors` and `next_state`, and the format of `samples`."""
    options, subsampling = parse_log_mel_options(model.features), model.settings.subsampling
    weights = CausalWeights.from_arrays(model.weights, model.settings, options.num_mel_bins)
    graph = _GraphBuilder(use_int8)
    values = _add_normalization(graph, _add_mel_magnitudes(graph, options), subsampling, options.num_mel_bins)
    values = graph.apply_linear(values, weights.input)
    for block in weights.blocks:
        values = _add_block(graph, values, block)
    logits = graph.apply_linear(graph.normalize_layer(values, weights.norm), weights.output)
    graph.add_node("LogSoftmax", logits, output="log_posteriors")
    graph.add_node("Concat", *graph.next_states, output="next_state", axis=0)
    shapes: dict[str, list] = {"samples": ["sample"], "state": [graph.state_size]}
    shapes |= {"log_posteriors": ["step", len(model.classes)], "next_state": [graph.state_size]}
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    audio_format = {"sample_rate": round(options.sample_frequency), "step_samples": subsampling * options.window_shift}
    return helper.make_graph(graph.nodes, "student", ports[:2], ports[2:], graph.initializers), audio_format
