"""The ONNX graph of an LSTM student, from features to log-posteriors."""

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from sslkd.models.storage import Model

# PyTorch orders the gates input, forget, cell, output; ONNX orders them input, output, forget, cell.
_ONNX_GATE_ORDER = [0, 3, 1, 2]


def build_lstm_graph(model: Model) -> GraphProto:
    """Return a graph from `feats` [time, batch, dimension] and `h`, `c` [layer, batch, unit] to log-posteriors."""
    make_node = helper.make_node
    weights, layers, hidden_size = model.weights, range(model.settings.layers), model.settings.hidden
    constants = {name: weights[name] for name in ("mean", "scale", "output.bias")}
    constants |= {"output.weight": weights["output.weight"].T, "direction": np.array([1], np.int64)}
    nodes = [make_node("Sub", ["feats", "mean"], ["centred"]), make_node("Mul", ["centred", "scale"], ["x0"])]
    nodes += [make_node("Split", [state], [f"{state}{layer}" for layer in layers], axis=0) for state in "hc"]
    for layer in layers:
        input_weights, recurrent_weights, *biases = (
            _reorder_gates(weights[f"bodies.0.forwards.{layer}.{name}_l0"])
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        constants |= {f"w{layer}": input_weights, f"r{layer}": recurrent_weights, f"b{layer}": np.hstack(biases)}
        lstm_inputs = [f"x{layer}", f"w{layer}", f"r{layer}", f"b{layer}", "", f"h{layer}", f"c{layer}"]
        lstm_outputs = [f"y{layer}", f"next_h{layer}", f"next_c{layer}"]
        nodes.append(make_node("LSTM", lstm_inputs, lstm_outputs, hidden_size=hidden_size))
        nodes.append(make_node("Squeeze", [f"y{layer}", "direction"], [f"x{layer + 1}"]))
    for state in ("next_h", "next_c"):
        nodes.append(make_node("Concat", [f"{state}{layer}" for layer in layers], [state], axis=0))
    nodes += [
        make_node("MatMul", [f"x{len(layers)}", "output.weight"], ["product"]),
        make_node("Add", ["product", "output.bias"], ["logits"]),
        make_node("LogSoftmax", ["logits"], ["log_posteriors"], axis=2),
    ]

    def make_ports(name: str, width: int, state_prefix: str) -> list:
        shapes: dict[str, list] = {name: ["time", "batch", width]}
        shapes |= {state_prefix + state: [len(layers), "batch", hidden_size] for state in "hc"}
        return [helper.make_tensor_value_info(port, TensorProto.FLOAT, shape) for port, shape in shapes.items()]

    inputs = make_ports("feats", model.dimension, "")
    outputs = make_ports("log_posteriors", len(model.classes), "next_")
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_graph(nodes, "student", inputs, outputs, initializers)


def _reorder_gates(parameter: np.ndarray) -> np.ndarray:
    """Convert a PyTorch LSTM parameter [4 * unit, ...] to ONNX's [direction, 4 * unit, ...]."""
    return np.concatenate(np.array(np.split(parameter, 4))[_ONNX_GATE_ORDER])[None]
