"""The state of an unfinished training run."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sslkd.errors import UserError
from sslkd.io.arrays import read_arrays, write_arrays

log = logging.getLogger(__name__)


@dataclass
class Progress:
    update: int = 0
    frames: int = 0
    first_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    """One entry for each report so far."""
    best_update: int = 0


class Checkpoint:
    def __init__(self, path: Path, identity: str, tensors: dict[str, torch.Tensor]) -> None:
        """`identity` describes the settings and the data. A checkpoint with another identity is ignored."""
        self.path, self._identity, self._tensors = path, identity, tensors

    def save_state(self, progress: Progress) -> None:
        """Write the tensors and `progress` atomically."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._tensors.items()}
        write_arrays(self.path, arrays | {"state": np.array(json.dumps([self._identity, vars(progress)]))})

    def restore_state(self) -> Progress:
        """Load the tensors in place from a matching checkpoint, if there is one, and return its progress."""
        if not self.path.exists():
            return Progress()
        arrays = read_arrays(self.path)
        if "state" not in arrays:
            raise UserError(f"{self.path}: was not written by sslkd; move it, or choose another MODEL_DIR")
        identity, progress = json.loads(str(arrays["state"]))
        if identity != self._identity:
            log.info("starting afresh: the checkpoint is of other settings or data")
            return Progress()
        for name, tensor in self._tensors.items():
            tensor.copy_(torch.from_numpy(arrays[name]))
        log.info("resuming after update %d", progress["update"])
        return Progress(**progress)
