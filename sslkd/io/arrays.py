"""Named arrays in an .npz file, which is read without pickle."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.errors import UserError, format_error
from sslkd.io.atomic import open_atomic_file
from sslkd.io.description import check_format_version

FORMAT_VERSION = 1


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` atomically to the .npz file at `path`."""
    with open_atomic_file(path) as stream:
        np.savez(stream, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of the .npz file at `path`, by name."""
    try:
        with open(path, "rb") as stream:
            return dict(np.load(stream, allow_pickle=False))
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: damaged ({format_error(error)}); remove it and regenerate it") from None


def write_versioned_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` and a `format_version` entry to `path`."""
    write_arrays(path, {"format_version": FORMAT_VERSION} | arrays)


def read_versioned_arrays(path: Path, *names: str, **defaults: str) -> list[np.ndarray]:
    """Check the format version of `path`, and return its arrays `names`, in that order.

    `defaults` has the values of those names that files from earlier releases lack.
    """
    arrays = {name: np.array(value) for name, value in defaults.items()} | read_arrays(path)
    check_format_version(path, int(arrays.get("format_version", FORMAT_VERSION)), FORMAT_VERSION)
    if missing_names := [name for name in names if name not in arrays]:
        raise UserError(f"{path}: has no '{missing_names[0]}', so it is not the kind of file that this command reads")
    for name, array in arrays.items():
        # Inf is valid: it is the final cost of a graph's non-final states.
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise UserError(f"{path}: '{name}' has NaN values; remove the file and regenerate it")
    return [arrays[name] for name in names]
