"""A student as an ONNX graph that carries its state from call to call."""

import json
from pathlib import Path

from sslkd.errors import UserError, prefix_errors, require_extra
from sslkd.inference.streamable import check_streamable
from sslkd.io.atomic import open_atomic_file
from sslkd.models.storage import Model

_OPSET_VERSION, _IR_VERSION = 17, 8


def export_onnx(model_directory: Path, onnx_path: Path, use_int8: bool = False) -> None:
    """Write the model's streaming graph, with its classes, look-ahead and feature settings as JSON metadata."""
    with require_extra("export"):
        from onnx import helper

        from sslkd.inference.onnx_causal import build_causal_graph
        from sslkd.inference.onnx_lstm import build_lstm_graph
    model = Model.read(model_directory)
    settings = model.settings
    metadata = {"classes": model.classes.symbols, "look_ahead": settings.look_ahead, "features": model.features}
    with prefix_errors(model_directory):
        check_streamable(model)
        if settings.is_causal_conv:
            graph, audio_format = build_causal_graph(model, use_int8)
            metadata |= audio_format
        elif use_int8:
            raise UserError("--int8 requires model=causal-conv, but the model has model=lstm; omit --int8")
        else:
            graph = build_lstm_graph(model)
    opset = helper.make_opsetid("", _OPSET_VERSION)
    onnx_model = helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
    helper.set_model_props(onnx_model, {name: json.dumps(value) for name, value in metadata.items()})
    with open_atomic_file(onnx_path) as stream:
        stream.write(onnx_model.SerializeToString())
