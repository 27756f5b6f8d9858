"""A Gaussian classifier on linearly projected, spliced frames, and its model directory."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.data.posteriors import LOG_FLOOR
from sslkd.errors import UserError
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.records import encode_record
from sslkd.transform.options import StatisticsOptions
from sslkd.transform.statistics import Moments

_FRAMES_PER_BLOCK = 512
# Keys of hlda.npz, which are also field names of `Gaussians`.
_STORED_ARRAYS = ("transform", "counts", "means", "covariances")


@dataclass(frozen=True)
class GaussianClassifier:
    """A transform and one Gaussian for each state, whose index is class * states per class + state."""

    classes: ClassTable
    splice: int
    """Context frames on each side."""
    transform: np.ndarray
    """[output dimension, spliced dimension]."""
    counts: np.ndarray
    """Occupancies [Gaussian], in frames."""
    means: np.ndarray
    """[Gaussian, output dimension]."""
    covariances: np.ndarray
    """[Gaussian, output dimension, output dimension]."""
    feature_settings: dict[str, Any] = field(default_factory=dict)
    """The settings of the training features; empty if they are unknown."""

    @classmethod
    def from_moments(
        cls, classes: ClassTable, splice: int, transform: np.ndarray, moments: Moments, diagonal: bool
    ) -> "GaussianClassifier":
        """Build the Gaussians by projecting `moments` with `transform`."""
        covariances = transform @ moments.covariances @ transform.T
        if diagonal:
            covariances *= np.eye(len(transform))
        return cls(classes, splice, transform, moments.counts, moments.means @ transform.T, covariances)

    @property
    def options(self) -> StatisticsOptions:
        """The splice width and the number of states per class that the model was estimated with."""
        return StatisticsOptions(self.splice, len(self.counts) // len(self.classes))

    @cached_property
    def _global_mean(self) -> np.ndarray:
        return np.average(self.means, axis=0, weights=self.counts)

    @cached_property
    def _quadratic_coefficients(self) -> np.ndarray:
        """Coefficients [Gaussian, term] of the scores in the upper triangle of [1, z] [1, z]', for centred z."""
        precisions = np.linalg.inv(self.covariances)
        dimension = self.means.shape[1]
        identities = np.broadcast_to(np.eye(dimension), precisions.shape)
        # Each maps [1, z] to the frame's deviation from one Gaussian's mean.
        affine_maps = np.concatenate([(self._global_mean - self.means)[..., None], identities], 2)
        quadratic_forms = -0.5 * affine_maps.transpose(0, 2, 1) @ precisions @ affine_maps
        quadratic_forms[:, 0, 0] += np.log(np.maximum(self.counts, 1e-3)) + np.linalg.slogdet(precisions)[1] / 2
        # An off-diagonal term occurs twice in a symmetric form.
        multiplicities = 2 - np.eye(dimension + 1)
        rows, columns = np.triu_indices(dimension + 1)
        return np.ascontiguousarray((quadratic_forms * multiplicities)[:, rows, columns], np.float32)

    def compute_log_densities(self, frames: np.ndarray) -> np.ndarray:
        """Compute log-likelihood plus log prior [Gaussian, frame] of spliced `frames`, up to a constant."""
        if frames.shape[1] != self.transform.shape[1]:
            raise UserError(
                f"has dimension {frames.shape[1]} after splicing, but the transform expects {self.transform.shape[1]}"
            )
        centred = self.transform.astype(np.float32) @ frames.T - self._global_mean.astype(np.float32)[:, None]
        augmented = np.insert(centred, 0, 1, axis=0)
        scores = np.empty((len(self.counts), len(frames)), np.float32)
        quadratic_terms = np.empty((self._quadratic_coefficients.shape[1], _FRAMES_PER_BLOCK), np.float32)
        for start in range(0, len(frames), _FRAMES_PER_BLOCK):
            block = np.ascontiguousarray(augmented[:, start : start + _FRAMES_PER_BLOCK])
            terms = quadratic_terms[:, : block.shape[1]]
            offset = 0
            for row, values in enumerate(block):
                term_count = len(block) - row
                np.multiply(values, block[row:], out=terms[offset : offset + term_count])
                offset += term_count
            scores[:, start : start + _FRAMES_PER_BLOCK] = self._quadratic_coefficients @ terms
        return scores

    def compute_posteriors(self, frames: np.ndarray, class_posteriors: np.ndarray | None = None) -> np.ndarray:
        """Compute the state posteriors [class, state, frame] of spliced `frames`.

        With `class_posteriors` [class, frame], the Gaussians only distribute each class's posterior among its states.
        """
        scores = self.compute_log_densities(frames).reshape(len(self.classes), -1, len(frames))
        softmax_axes = (0, 1) if class_posteriors is None else 1
        posteriors = np.exp(np.maximum(scores - scores.max(axis=softmax_axes, keepdims=True), LOG_FLOOR))
        posteriors /= posteriors.sum(axis=softmax_axes, keepdims=True)
        return posteriors if class_posteriors is None else posteriors * class_posteriors[:, None]

    def write(self, directory: Path) -> None:
        """Write hlda.npz, the Kaldi matrix final.mat and classes.txt to `directory`, atomically."""
        with create_atomic_directory(directory) as staging:
            arrays = {name: getattr(self, name) for name in ("splice", *_STORED_ARRAYS)}
            write_versioned_arrays(staging / "hlda.npz", arrays | {"features": json.dumps(self.feature_settings)})
            (staging / "final.mat").write_bytes(encode_record(self.transform.astype(np.float32)))
            self.classes.write(staging / "classes.txt")

    @classmethod
    def read(cls, directory: Path) -> "GaussianClassifier":
        """Read the model in `directory`."""
        keys = "splice", "features", *_STORED_ARRAYS
        arrays = read_versioned_arrays(directory / "hlda.npz", *keys, features="{}")
        splice, settings, transform, counts, means, covariances = arrays
        classes = ClassTable.read(directory / "classes.txt")
        model = cls(classes, int(splice), transform, counts, means, covariances, json.loads(str(settings)))
        if len(model.counts) % len(model.classes):
            raise UserError(f"{directory}: classes.txt and hlda.npz differ in their number of classes")
        return model
