"""A network: fixed input standardization, one body or an ensemble of several, and a linear output layer."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sslkd.config import format_value, import_subclass, to_flag_name
from sslkd.errors import UserError
from sslkd.models.bodies import BODIES
from sslkd.models.frontends.base import Frontend
from sslkd.models.frontends.states import StateFrontend
from sslkd.models.options import ARCHITECTURE, ModelOptions
from sslkd.models.storage import Model
from sslkd.runtime.cuda_graphs import run_branches


class NetworkOutput(NamedTuple):
    """One entry for each body. An ensemble's bodies are trained independently, so that their errors differ."""

    logits: list[Tensor]
    """[time, batch, class]"""
    states: list[Tensor]
    """[time, batch, width]"""


class Network(nn.Module):
    """An acoustic model, from features to class logits. Its buffer and submodule names are the keys of weights.npz."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self, settings: ModelOptions, dimension: int, num_classes: int, frontend: Frontend | None = None
    ) -> None:
        super().__init__()
        self.look_ahead, self.subsampling = settings.look_ahead, settings.subsampling
        self.count_input_frames = settings.count_input_frames
        self.register_buffer("mean", torch.zeros(dimension))
        self.register_buffer("scale", torch.ones(dimension))
        self.top_layers = frontend.create_top_layers() if isinstance(frontend, StateFrontend) else None
        """An encoder's fine-tuned layers, which take the place of the standardization."""
        dimension = self.top_layers.width if self.top_layers else dimension
        bodies = [
            (BODIES.get(name) or import_subclass(name, nn.Module))(settings, dimension * self.subsampling)
            for name in settings.model
        ]
        for name, body in zip(settings.model, bodies, strict=True):
            if not isinstance(getattr(body, "width", None), int):
                raise UserError(f"{name}: must set self.width to its output dimension per frame, as an int")
        self.bodies = nn.ModuleList(bodies)
        self._widths: list[Any] = [body.width for body in bodies]
        self.dropped_units = [getattr(body, "dropped_units", 0) for body in bodies]
        self.has_frame_dropout = all(getattr(body, "has_frame_dropout", False) for body in bodies)
        """Whether dropout masks are [step, batch, units], rather than [batch, units]."""
        self.output = nn.Linear(sum(self._widths), num_classes)

    @classmethod
    def from_model(cls, model: Model) -> "Network":
        """Create a network in evaluation mode, with the settings and weights of `model`."""
        network = cls(model.settings, model.dimension, len(model.classes), model.frontend)
        network._load_weights(model)
        return network.eval()

    def initialize_weights(self, model: Model, settings: ModelOptions) -> None:
        """Copy the weights of `model`, which must match the architecture in `settings` and the input dimension."""
        if mismatches := [name for name in ARCHITECTURE if getattr(settings, name) != getattr(model.settings, name)]:
            flags = (f"{to_flag_name(name)}={format_value(getattr(model.settings, name))}" for name in mismatches)
            raise UserError(f"has a different architecture; specify {' '.join(flags)}")
        if model.dimension != len(self.mean):
            raise UserError(f"expects feature dimension {model.dimension}, but the features have {len(self.mean)}")
        self._load_weights(model)

    def _load_weights(self, model: Model) -> None:
        try:
            self.load_state_dict({name: torch.from_numpy(array) for name, array in model.weights.items()})
        except RuntimeError:
            raise UserError("weights.npz does not match the settings in model.json") from None

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can replay the forward pass. A custom body must declare `capturable`."""
        return not self.top_layers and all(getattr(body, "capturable", False) for body in self.bodies)

    def forward(self, feats: Tensor, lengths: Tensor | None = None, masks: Tensor | None = None) -> NetworkOutput:
        """Run each body on `feats` [count_input_frames(time), batch, dimension], with `lengths` in frames."""
        states = self._compute_states(feats, lengths, masks)
        weights = self.output.weight.split(self._widths, dim=1)
        logits = [nn.functional.linear(*pair, self.output.bias) for pair in zip(states, weights, strict=True)]
        return NetworkOutput(logits, states)

    def encode(self, feats: Tensor, lengths: Tensor) -> Tensor:
        """Return the states [time, batch, width] that `output` maps to the mean of the bodies' logits."""
        states = self._compute_states(feats, lengths, None)
        return states[0] if len(states) == 1 else torch.cat(states, dim=2).div_(len(states))

    def standardize_feats(self, feats: Tensor) -> Tensor:
        """Apply the fixed mean and scale of the training data to `feats` [..., dimension]."""
        return (feats - self.mean) * self.scale

    def stack_frames(self, values: Tensor) -> Tensor:
        """Reshape `values` [step x subsampling, batch, dimension] to [step, batch, subsampling x dimension]."""
        if self.subsampling == 1:
            return values
        return values.unflatten(0, (-1, self.subsampling)).transpose(1, 2).flatten(2)

    def count_steps[Count: (int, Tensor)](self, frame_count: Count) -> Count:
        """Return the number of output rows for `frame_count` input frames."""
        return frame_count if self.subsampling == 1 else (frame_count + self.subsampling - 1) // self.subsampling

    def _compute_states(self, feats: Tensor, lengths: Tensor | None, masks: Tensor | None) -> list[Tensor]:
        """Past its length, each sequence of `feats` is padded with its last frame."""
        values = self.stack_frames(
            self.top_layers(feats, lengths) if self.top_layers else self.standardize_feats(feats)
        )
        lengths = None if lengths is None else self.count_steps(lengths) + self.look_ahead
        body_masks = [None] * len(self.bodies) if masks is None else masks.split(self.dropped_units, dim=-1)
        branches = [partial(_run_body, *pair, lengths) for pair in zip(self.bodies, body_masks, strict=True)]
        return [states[self.look_ahead :] for states in run_branches(branches, values)]


def _run_body(body: nn.Module, masks: Tensor | None, lengths: Tensor | None, values: Tensor) -> Tensor:
    return body(values, lengths, masks)
