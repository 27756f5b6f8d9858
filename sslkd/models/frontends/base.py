"""The frontend interface, and two of its implementations. Importing this module does not import PyTorch."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from sslkd.data.labels import FrameTiming
from sslkd.models.frontends.states import StateFrontend
from sslkd.models.options import ENCODER_FILES

Utterance = tuple[str, np.ndarray]


class Frontend(Protocol):
    """The stage of a model that precedes its network."""

    input_kind: Literal["features", "waveform"]
    file_names: tuple[str, ...]
    """The files that it adds to a model directory."""

    def compute_inputs(
        self, utterances: Iterable[Utterance], audio_directory: Path, timing: FrameTiming, group_size: int, device: str
    ) -> Iterator[Utterance]:
        """Map each utterance's features [frame, dimension] to network inputs, with the same number of frames.

        The result for an utterance depends only on its group of `group_size` consecutive ones.
        """

    def save_files(self, model_directory: Path) -> None:
        """Write `file_names` to `model_directory`."""


class FeatureFrontend:
    """Stored features, unchanged."""

    input_kind: Literal["features", "waveform"] = "features"
    file_names: tuple[str, ...] = ()

    def compute_inputs(
        self, utterances: Iterable[Utterance], audio_directory: Path, timing: FrameTiming, group_size: int, device: str
    ) -> Iterator[Utterance]:
        """Return `utterances` unchanged."""
        return iter(utterances)

    def save_files(self, model_directory: Path) -> None:
        """Write nothing: this frontend has no files."""


class EncoderFrontend:
    """The states of a frozen pretrained encoder, concatenated with the stored features."""

    input_kind: Literal["features", "waveform"] = "waveform"
    file_names: tuple[str, ...] = ENCODER_FILES

    def __init__(self, directory: Path, layers: list[int]) -> None:
        self._directory, self._layers = directory, layers

    def compute_inputs(
        self, utterances: Iterable[Utterance], audio_directory: Path, timing: FrameTiming, group_size: int, device: str
    ) -> Iterator[Utterance]:
        """Run the encoder on each utterance's audio, and append its features to the states."""
        from sslkd.models.frontends.encoder_frames import compute_encoder_states, concatenate_states_and_features
        from sslkd.models.frontends.pretrained import Encoder

        encoder = Encoder(str(self._directory.absolute()), device)
        encoder.select_layers(self._layers)
        for key, feats, states in compute_encoder_states(encoder, utterances, audio_directory, timing, group_size):
            yield key, concatenate_states_and_features(feats, states)

    def save_files(self, model_directory: Path) -> None:
        """Copy the encoder's checkpoint to `model_directory`."""
        for name in self.file_names:
            shutil.copyfile(self._directory / name, model_directory / name)


def create_frontend(description: dict[str, Any], directory: Path) -> Frontend:
    """Create the frontend that a feature `description` records. `directory` holds its files."""
    if _describes_states(description):
        return StateFrontend(description, directory)
    if "encoder" in description:
        return EncoderFrontend(directory, description["encoder"]["layers"])
    return FeatureFrontend()


def create_training_frontend(description: dict[str, Any], archive_directory: Path) -> Frontend:
    """Create the frontend for training on the archive in `archive_directory` that has this `description`."""
    if not _describes_states(description):
        # store-states writes the encoder's files beside the archive of its states.
        return create_frontend(description, archive_directory)
    frontend = StateFrontend(description, Path(description["encoder"]["directory"]))
    frontend.check_files()
    return frontend


def remove_encoder_path(description: dict[str, Any]) -> dict[str, Any]:
    """Return `description` without the path of its encoder directory, since a model has its own copy of the files."""
    if not _describes_states(description):
        return description
    return description | {
        "encoder": {key: value for key, value in description["encoder"].items() if key != "directory"}
    }


def _describes_states(description: dict[str, Any]) -> bool:
    return description.get("features", {}).get("kind") == "encoder" and "encoder" in description
