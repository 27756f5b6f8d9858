"""The geometry and the stored weights of a causal-conv model. Importing this module does not import PyTorch."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sslkd.errors import UserError
from sslkd.features.options import FbankOptions, PostprocessOptions, parse_stored_options
from sslkd.models.options import ModelOptions

# The steps over which magnitudes are averaged: 2.4 s, at 30 ms a step.
NORMALIZATION_STEPS = 80
# Added to a magnitude's ratio to the recent mean. It hides detail that is more than 34 dB below that mean.
RATIO_FLOOR = 0.02
# Keeps the sums of magnitudes positive and finite in float32, whatever the features.
MAX_LOG_ENERGY = 80.0
LAYER_NORM_EPSILON = 1e-5
# The ratio of the width of a block's MLP to that of its input.
MLP_EXPANSION = 2


class Affine(NamedTuple):
    """The parameters of a linear layer, whose weight is [output, input], or of a layer normalisation."""

    weight: np.ndarray
    bias: np.ndarray


class BlockWeights(NamedTuple):
    kernel: np.ndarray
    """[width, tap], oldest tap first."""
    left_context: int
    norm: Affine
    expand: Affine
    project: Affine


class CausalWeights(NamedTuple):
    input: Affine
    blocks: list[BlockWeights]
    norm: Affine
    output: Affine

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], settings: ModelOptions, bin_count: int) -> "CausalWeights":
        """Arrange the `arrays` of weights.npz by layer, and check their shapes."""
        width, mlp_width = settings.hidden, MLP_EXPANSION * settings.hidden

        def get_array(name: str, *shape: int) -> np.ndarray:
            if name not in arrays or arrays[name].shape != shape:
                raise UserError("weights.npz does not match the settings in model.json")
            return np.ascontiguousarray(arrays[name], np.float32)

        def get_affine(name: str, *shape: int) -> Affine:
            return Affine(get_array(f"{name}.weight", *shape), get_array(f"{name}.bias", shape[0]))

        def get_block(name: str, left_context: int) -> BlockWeights:
            return BlockWeights(
                get_array(f"{name}.kernel", width, 1, settings.kernel_size, 1)[:, 0, :, 0],
                left_context,
                get_affine(f"{name}.norm", width),
                get_affine(f"{name}.expand", mlp_width, width),
                get_affine(f"{name}.project", width, mlp_width),
            )

        left_contexts = list_left_contexts(settings)
        return cls(
            get_affine("bodies.0.input", width, 2 * settings.subsampling * bin_count),
            [get_block(f"bodies.0.blocks.{index}", context) for index, context in enumerate(left_contexts)],
            get_affine("bodies.0.norm", width),
            get_affine("output", len(arrays["output.bias"]), width),
        )


def list_left_contexts(settings: ModelOptions) -> list[int]:
    """Return the number of past steps in each block's kernel. The blocks share the look-ahead evenly."""
    right_context, remainder = divmod(settings.look_ahead, settings.layers)
    left_contexts = [settings.kernel_size - 1 - right_context - (index < remainder) for index in range(settings.layers)]
    if settings.bidirectional or left_contexts[0] < 0:
        max_look_ahead = settings.layers * (settings.kernel_size - 1)
        raise UserError(f"model=causal-conv requires bidirectional=false, and a look-ahead of at most {max_look_ahead}")
    return left_contexts


def parse_log_mel_options(description: dict[str, Any]) -> FbankOptions:
    """Return the options in a feature `description`, without dither, or raise UserError unless it is raw log-mel."""
    stored = description.get("features", {})
    required = {"kind": "fbank", "cmvn": "none", "deltas": 0, "splice": 0, "transform": "", "snip_edges": True}
    required |= {"use_log_fbank": True, "use_power": True, "use_energy": False, "subtract_mean": False}
    # compute-fbank records no post-processing.
    actual = {"kind": "given", **vars(PostprocessOptions(cmvn="none", deltas=0))} | stored
    if name := next((name for name in required if actual.get(name) != required[name]), None):
        raise UserError(
            f"model=causal-conv requires raw log-mel features, with {name}={required[name]}, "
            f"but these have {name}={actual.get(name)}; use the output of compute-fbank"
        )
    options = parse_stored_options(description | {"features": actual})[0]
    assert isinstance(options, FbankOptions)
    return replace(options, dither=0.0)
