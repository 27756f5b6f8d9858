"""Ends self-training at the previous model when a round selects no hypothesis."""

import logging
from pathlib import Path

from sslkd.errors import UserError
from sslkd.io.textfile import read_values
from sslkd.models.storage import copy_best_model

log = logging.getLogger(__name__)


def copy_fallback_if_empty(selection_directory: Path, fallback_model: Path | None, model_directory: Path) -> bool:
    """Copy `fallback_model` to `model_directory` if the selection is empty, and return whether it was."""
    if read_values(selection_directory / "text"):
        return False
    if not fallback_model:
        raise UserError(f"{selection_directory}: has no selected hypothesis; give --init or --fallback")
    log.warning("no hypothesis was selected, so self-training stops at the previous model, %s", fallback_model)
    copy_best_model([fallback_model], model_directory, or_first=True)
    return True
