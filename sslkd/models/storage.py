"""Model directories. Weights are NumPy arrays without pickle, so that loading a model never runs code."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.config import update_settings
from sslkd.data.classes import ClassTable
from sslkd.data.ctc_units import UNITS_FILE, CtcUnits
from sslkd.data.labels import FrameTiming
from sslkd.data.posteriors import read_priors
from sslkd.errors import UserError, prefix_errors
from sslkd.io.arrays import read_arrays, write_arrays
from sslkd.io.atomic import create_atomic_directory, open_atomic_file, write_json
from sslkd.io.description import check_format_version
from sslkd.io.manifest import append_entry, read_manifest
from sslkd.io.records import encode_record
from sslkd.io.textfile import read_json
from sslkd.models.frontends.base import Frontend, create_frontend
from sslkd.models.options import MODEL_FILES, ModelOptions, get_dev_accuracy

log = logging.getLogger(__name__)

# A release that reads only version 1 would take a CTC model's outputs for frame-level posteriors.
_FORMAT_VERSIONS = {"frame": 1, "ctc": 2}
# Settings that the first models of version 1 do not store.
_OPTIONAL_SETTINGS = ("subsampling", "kernel_size")


@dataclass
class Model:
    """The contents of a model directory."""

    role: str
    settings: ModelOptions
    """It also has an attribute for each training setting, which a custom model may read."""
    classes: ClassTable
    weights: dict[str, np.ndarray]
    priors: np.ndarray
    features: dict[str, Any]
    """The description of the features that it was trained on; empty if they had none."""
    training: dict[str, Any]
    frontend: Frontend
    units: CtcUnits | None = None
    """None for a frame-level model."""

    @property
    def topology(self) -> str:
        """'ctc', or 'frame' for a model that classifies each frame."""
        return "ctc" if self.units else "frame"

    @property
    def dimension(self) -> int:
        """The network's input dimension."""
        return len(self.weights["mean"])

    @property
    def dev_accuracy(self) -> float | None:
        """The stored weights' dev frame accuracy, or 100 minus their unit error rate; None without dev labels."""
        return get_dev_accuracy(self.training)

    def compute_output_timing(self, feature_timing: FrameTiming) -> FrameTiming:
        """Return the timing of the network's output rows, each of which is at the centre of its step's frames."""
        shift, frame_count = feature_timing.shift, self.settings.subsampling
        if frame_count == 1:
            return feature_timing
        first_centre = feature_timing.first_centre + shift * (frame_count - 1) / 2
        return FrameTiming(round(shift * frame_count, 9), round(first_centre, 9))

    def write(self, directory: Path) -> None:
        """Write the model's files to `directory`."""
        write_arrays(directory / "weights.npz", self.weights)
        self.frontend.save_files(directory)
        self.classes.write(directory / "classes.txt")
        if self.units:
            self.units.write(directory)
        with open_atomic_file(directory / "priors.vec") as stream:
            stream.write(encode_record(self.priors, text=True))
        header = {"format_version": _FORMAT_VERSIONS[self.topology], "topology": self.topology, "role": self.role}
        header["settings"] = vars(self.settings)
        write_json(directory / "model.json", header | {"features": self.features, "training": self.training})

    @classmethod
    def read(cls, directory: Path) -> "Model":
        """Read and validate the model in `directory`."""
        path = directory / "model.json"
        if not path.is_file():
            raise UserError(f"{directory}: is not a model directory (it has no model.json); train one first")
        header = read_json(path)
        try:
            if header["format_version"] != _FORMAT_VERSIONS["frame"]:
                check_format_version(path, header["format_version"], _FORMAT_VERSIONS["ctc"])
            units = CtcUnits.read(directory) if header.get("topology") == "ctc" else None
            with prefix_errors(path):
                settings = _restore_settings(header["settings"])
            weights, classes = read_arrays(directory / "weights.npz"), ClassTable.read(directory / "classes.txt")
            priors = read_priors(str(directory / "priors.vec"))
            if not len(classes) == len(priors) == len(weights["output.bias"]):
                raise UserError(f"{directory}: classes.txt, priors.vec and weights.npz have different class counts")
            for name, array in weights.items():
                if not np.isfinite(array).all():
                    raise UserError(f"{directory}: '{name}' in weights.npz has NaN or Inf values; train it again")
            features, frontend = header["features"], create_frontend(header["features"], directory)
            return cls(
                header["role"], settings, classes, weights, priors, features, header["training"], frontend, units
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{directory}: the model is damaged ({error} is missing); train it again") from None


def list_model_files(frontend: Frontend, units: CtcUnits | None) -> tuple[str, ...]:
    """Return the names of the files of a model with this `frontend` and these `units`."""
    return MODEL_FILES + frontend.file_names + ((UNITS_FILE,) if units else ())


def _restore_settings(stored: dict[str, Any]) -> ModelOptions:
    """Validate the architecture settings in `stored`, and attach the training settings as extra attributes."""
    stored = {name: getattr(ModelOptions, name) for name in _OPTIONAL_SETTINGS} | stored
    options = update_settings(ModelOptions(), {field.name: stored[field.name] for field in fields(ModelOptions)})
    vars(options).update(stored | vars(options))
    return options


def copy_best_model(candidates: Sequence[Path], output: Path, or_first: bool = False) -> None:
    """Copy the candidate with the best dev accuracy to `output`; if one has none and `or_first`, copy the first."""
    scores = {path: Model.read(path).dev_accuracy for path in candidates}
    if (unscored := [path for path in scores if scores[path] is None]) and not or_first:
        raise UserError(f"{unscored[0]}: has no dev accuracy to select by; train it with labelled dev data")
    best = candidates[0] if unscored else max(scores, key=lambda path: scores[path] or 0)
    model = Model.read(best)
    decoder_entries = {
        name: entry
        for name, entry in read_manifest(best).items()
        if entry.writer == "tune-ctc" and (best / name).exists()
    }
    with create_atomic_directory(output) as staging:
        for name in (*list_model_files(model.frontend, model.units), *decoder_entries):
            shutil.copyfile(best / name, staging / name)
    # The copies remain tune-ctc's files, so that it can replace them.
    for name, entry in decoder_entries.items():
        append_entry(output, name, entry)
    log.info("selected %s%s", best, "" if unscored else f", with a dev accuracy of {scores[best]:.2f}%")
