"""Settings that determine a network's architecture, and the files of a model directory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sslkd.config import define_setting
from sslkd.errors import UserError

MODEL_FILES = ("model.json", "weights.npz", "classes.txt", "priors.vec")
ENCODER_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
MODELS = ("lstm", "mlp", "conv", "causal-conv")
# The settings that a baseline shares with its student, and that --init must match.
ARCHITECTURE = (
    "model",
    "stride",
    "context",
    "layers",
    "hidden",
    "bidirectional",
    "look_ahead",
    "subsampling",
    "kernel_size",
)
_DEFAULT_STEP_SECONDS = 0.02


def get_dev_accuracy(training: Mapping[str, Any]) -> float | None:
    """Return the dev accuracy of the kept weights, from the "training" entry of model.json, or None without one."""
    return next(entry for entry in training["history"] if entry["update"] == training["kept_update"]).get(
        "dev_accuracy"
    )


@dataclass(frozen=True)
class ModelOptions:
    model: tuple[str, ...] = define_setting(
        ("lstm",), "lstm, mlp, conv, causal-conv, or a custom module:Class. Several form an ensemble."
    )
    subsampling: int = define_setting(
        1,
        "For CTC: frames that are stacked into one step, which has one output. 0 makes steps of 20 ms.",
        minimum=0,
        maximum=8,
    )
    kernel_size: int = define_setting(5, "Number of steps that a convolution reads.", minimum=1, maximum=63)
    stride: int = define_setting(1, "Number of frames that an LSTM stacks into one step.", minimum=1, maximum=8)
    context: int = define_setting(
        4, "Context frames of an MLP: to the left, and right if bidirectional.", minimum=0, maximum=50
    )
    layers: int = define_setting(3, "Number of layers.", minimum=1, maximum=32)
    hidden: int = define_setting(96, "Units in a layer, in each direction.", minimum=1, maximum=8192)
    bidirectional: bool = define_setting(False, "Use future context as well as past context.")
    look_ahead: int = define_setting(
        5, "Frames, or steps, by which the output is delayed. Dumps remove the delay.", minimum=0, maximum=100
    )
    reconstruction: float = define_setting(
        0.0, "Weight of an MLP's reconstruction loss, which needs no labels: a sparse autoencoder.", minimum=0
    )

    def __post_init__(self) -> None:
        if unknown := [name for name in self.model or [""] if name not in MODELS and ":" not in name]:
            raise UserError(f"unknown model '{unknown[0]}'; expected {', '.join(MODELS)} or module:Class")
        if self.reconstruction and self.model != ("mlp",):
            raise UserError(f"reconstruction={self.reconstruction:g} requires model=mlp")

    @property
    def is_causal_conv(self) -> bool:
        """Whether this is the streaming student, which reads raw log-mel features and trains on streams."""
        return "causal-conv" in self.model

    def resolve_subsampling(self, frame_shift: float) -> int:
        """Return the number of frames in a step, for features with `frame_shift` in seconds."""
        return self.subsampling or min(max(1, round(_DEFAULT_STEP_SECONDS / frame_shift)), 8)

    def count_input_frames(self, frame_count: int) -> int:
        """Return `frame_count` padded to whole steps, plus the look-ahead."""
        return frame_count + -frame_count % self.subsampling + self.look_ahead * self.subsampling
