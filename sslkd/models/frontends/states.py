"""The frontend of a network whose inputs are an encoder's states. Importing this module does not import PyTorch."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError
from sslkd.io.arrays import read_arrays
from sslkd.io.checksum import compute_sampled_checksum
from sslkd.io.description import check_format_version
from sslkd.io.textfile import read_json
from sslkd.models.options import ENCODER_FILES

if TYPE_CHECKING:
    from sslkd.models.frontends.transformer import TopLayers
    from sslkd.models.frontends.windows import WindowEncoder

Utterance = tuple[str, np.ndarray]

FORMAT_VERSION = 1
DESCRIPTION_FILE, WHISPER_FILE, TOP_LAYERS_FILE = "encoder.json", "encoder.npz", "top_layers.npz"


class StateFrontend:
    """The frozen layers of an encoder, whose states are read from `encode-audio`'s archives or computed from audio."""

    input_kind: Literal["features", "waveform"] = "waveform"

    def __init__(self, description: dict[str, Any], directory: Path) -> None:
        """`directory` is an encoder directory or a model directory, and `description` is that of the states."""
        self.description, self._directory = description, directory
        self._features, self._details = description["features"], description["encoder"]
        self._is_whisper = self._details["runtime"] == "whisper"
        self.file_names: tuple[str, ...] = (WHISPER_FILE,) if self._is_whisper else ENCODER_FILES
        self.sample_rate: int = self._details["sample_rate"]
        self.dimension: int = self._details["dimension"]
        self.tuned_layer_count: int = self._details["tuned_layers"]
        self.timing = FrameTiming.from_description(description)

    @classmethod
    def read(cls, encoder_directory: Path) -> "StateFrontend":
        """Read the output of make-encoder. The description records where it is, for the trainer."""
        path = encoder_directory / DESCRIPTION_FILE
        if not path.is_file():
            raise UserError(f"{encoder_directory}: has no {DESCRIPTION_FILE}; create it with 'sslkd make-encoder'")
        description = read_json(path)
        try:
            check_format_version(path, description.pop("format_version"), FORMAT_VERSION)
            description["encoder"]["directory"] = str(encoder_directory.resolve())
            return cls(description, encoder_directory)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path}: is damaged ({error} is missing); run 'sslkd make-encoder' again") from None

    def compute_inputs(
        self, utterances: Iterable[Utterance], audio_directory: Path, timing: FrameTiming, group_size: int, device: str
    ) -> Iterator[Utterance]:
        """Return `utterances`, which are stored states, unchanged."""
        return iter(utterances)

    def compute_states(self, waveforms: Iterable[Utterance], device: str, group_size: int = 0) -> Iterator[Utterance]:
        """Map each (key, float32 samples between -1 and 1 at `sample_rate`) to (key, states [step, dimension]).

        The encoder is loaded once for each call, so pass all the utterances in one lazy iterable.
        """
        from sslkd.models.frontends.windows import encode_waveforms

        results = encode_waveforms(self.load_encoder(device), waveforms, self._features["normalized"], group_size)
        return ((key, states.reshape(len(states), self.dimension)) for key, states in results)

    def create_top_layers(self) -> "TopLayers | None":
        """Return the fine-tuned layers with arbitrary weights, or None if the whole encoder is frozen."""
        from sslkd.models.frontends.transformer import LayerShape, TopLayers

        if not self.tuned_layer_count:
            return None
        uses_int8 = self._details["cpu_precision"] == "int8"
        return TopLayers(LayerShape(**self._details["shape"]), self.tuned_layer_count, uses_int8)

    def load_pretrained_weights(self, top_layers: "TopLayers") -> None:
        """Copy the pretrained weights from the encoder directory into `top_layers`."""
        import torch

        self.check_files()
        arrays = read_arrays(self._directory / TOP_LAYERS_FILE)
        try:
            top_layers.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        except RuntimeError:
            problem = f"does not have the {self.tuned_layer_count} layers that the states were stored for"
            raise UserError(f"{self._directory / TOP_LAYERS_FILE}: {problem}; run 'sslkd encode-audio' again") from None

    def check_files(self) -> None:
        """Raise UserError unless the frozen weights are the ones that the description records."""
        path = self._directory / self.file_names[-1]
        if not path.is_file() or compute_sampled_checksum(path) != self._features["checksum"]:
            problem = f"is missing, or is not the encoder ({self._features['name']}) that computed the states"
            raise UserError(f"{path}: {problem}; restore it, or run make-encoder, encode-audio and train again")

    def save_files(self, model_directory: Path) -> None:
        """Copy the frozen layers to `model_directory`. The fine-tuned layers are among the network's weights."""
        self.check_files()
        for name in self.file_names:
            shutil.copyfile(self._directory / name, model_directory / name)

    def load_encoder(self, device: str) -> "WindowEncoder":
        """Load the frozen layers onto the device with the name `device`."""
        from sslkd.models.frontends.pretrained import Encoder
        from sslkd.models.frontends.transformer import LayerShape
        from sslkd.models.frontends.whisper import WhisperEncoder, WhisperLayers
        from sslkd.runtime.hardware import configure_cpu, select_device

        self.check_files()
        layers = self._features["layers"]
        if not self._is_whisper:
            encoder = Encoder(str(self._directory.absolute()), device)
            encoder.select_layers(layers)
            return encoder
        configure_cpu()
        arrays = read_arrays(self._directory / WHISPER_FILE)
        module = WhisperLayers(arrays, LayerShape(**self._details["shape"]), max(layers))
        windowing, cpu_precision = self._features["windowing"], self._details["cpu_precision"]
        return WhisperEncoder(module, layers, windowing, cpu_precision, select_device(device))
