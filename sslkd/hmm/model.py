"""A monophone GMM-HMM, and its directory. State s of class c has the index 3c + s."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.errors import UserError
from sslkd.features.provenance import check_feature_settings
from sslkd.hmm.mixtures import Mixtures, evaluate_mixtures, expand_quadratic_terms
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.tables import Table

STATES_PER_PHONE = 3
# Frames x states in one block, which then fits in the CPU's cache.
_BLOCK_SIZE = 256 * 120


@dataclass(frozen=True)
class GmmHmm:
    classes: ClassTable
    mixtures: Mixtures
    self_loop_probs: np.ndarray
    """Each state's probability of its self-loop."""
    segment_counts: np.ndarray
    """How often each class occurred in training."""
    feature_settings: dict[str, Any] = field(default_factory=dict)
    """The settings of the training features; empty if they are unknown."""

    @cached_property
    def natural_parameters(self) -> np.ndarray:
        """The cached result of `Mixtures.compute_natural_parameters`."""
        return self.mixtures.compute_natural_parameters()

    @cached_property
    def transitions(self) -> np.ndarray:
        """[state, 2]: the log-probabilities of the self-loop and of the forward transition."""
        return np.log(np.column_stack([self.self_loop_probs, 1 - self.self_loop_probs]))

    def check_dimension(self, feats: np.ndarray) -> None:
        """Raise `UserError` unless `feats` [frame, dimension] has the model's dimension."""
        if feats.shape[1] != (dimension := self.mixtures.means.shape[2]):
            raise UserError(f"the features have {feats.shape[1]} columns, but the GMM expects {dimension}")

    def check_settings(self, feats: Table[np.ndarray]) -> None:
        """Raise `UserError` if `feats` were computed with other settings than the training features."""
        check_feature_settings(self.feature_settings, feats.description.get("features", {}), feats.name)

    def compute_log_likelihoods(self, feats: np.ndarray, states: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the log-likelihoods [frame, state] of `feats` under `states`."""
        self.check_dimension(feats)
        parameters = np.ascontiguousarray(self.natural_parameters[:, states])
        frames = expand_quadratic_terms(feats)
        blocks = np.array_split(frames, 1 + len(frames) * parameters.shape[1] // _BLOCK_SIZE)
        return np.ascontiguousarray(np.concatenate([evaluate_mixtures(parameters, block)[0].T for block in blocks]))

    def write(self, directory: Path) -> None:
        """Write gmm.npz and classes.txt to `directory`."""
        with create_atomic_directory(directory) as staging:
            arrays = self.mixtures._asdict() | {"stay": self.self_loop_probs, "segments": self.segment_counts}
            write_versioned_arrays(staging / "gmm.npz", arrays | {"features": json.dumps(self.feature_settings)})
            self.classes.write(staging / "classes.txt")

    @classmethod
    def read(cls, directory: Path) -> "GmmHmm":
        """Read a directory that `write` wrote."""
        keys = *Mixtures._fields, "stay", "segments", "features"
        arrays = read_versioned_arrays(directory / "gmm.npz", *keys, features="{}")
        *mixtures, self_loop_probs, segment_counts, settings = arrays
        classes = ClassTable.read(directory / "classes.txt")
        if len(self_loop_probs) != STATES_PER_PHONE * len(classes):
            raise UserError(f"{directory}: classes.txt and gmm.npz differ in their number of classes")
        return cls(classes, Mixtures(*mixtures), self_loop_probs, segment_counts, json.loads(str(settings)))


def get_state_indices(classes: np.ndarray | list[int]) -> np.ndarray:
    """Return the states of each of `classes`, concatenated."""
    return (STATES_PER_PHONE * np.asarray(classes)[:, None] + np.arange(STATES_PER_PHONE)).ravel()
