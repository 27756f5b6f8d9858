"""An archive's description: a JSON sidecar file (x.ark.json) with its encoding, classes or feature layout."""

import json
import logging
from pathlib import Path
from typing import Any

from sslkd.errors import UserError
from sslkd.io.checksum import compute_sampled_checksum
from sslkd.io.scope import suspend_read_tracking
from sslkd.io.textfile import read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def get_description_path(archive: Path) -> Path:
    """Return the path of the sidecar file of `archive`, with symlinks resolved."""
    archive = archive.resolve()
    return archive.with_name(archive.name + ".json")


def _compute_content_signature(archive: Path) -> dict[str, int]:
    return {"archive_bytes": archive.stat().st_size, "archive_checksum": compute_sampled_checksum(archive)}


def encode_description(description: dict[str, Any], archive: Path) -> bytes:
    """Serialise `description` with the current size and checksum of `archive`."""
    return json.dumps({"format_version": FORMAT_VERSION, **_compute_content_signature(archive), **description}).encode()


def get_row_description(description: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that describe the rows, which remain valid when the columns change."""
    return {key: description[key] for key in ("timing", "segments") if key in description}


def is_description(path: Path) -> bool:
    """Return whether `path` is a description written by sslkd, rather than a user's file with that name."""
    with suspend_read_tracking():
        return path.is_file() and path.read_bytes().startswith(b'{"format_version"')


def read_description(archive: Path) -> dict[str, Any]:
    """Return the description of `archive`, or an empty one if it is missing or does not match the content."""
    path = get_description_path(archive)
    if not is_description(path):
        return {}
    description = read_json(path)
    check_format_version(path, description.pop("format_version"), FORMAT_VERSION)
    # Descriptions written by version 0.1.0 have the size but no checksum.
    signature = _compute_content_signature(archive)
    if any(description.pop(key, value) != value for key, value in signature.items()):
        log.warning("%s: ignoring it, because another program has rewritten %s", path, archive)
        return {}
    return description


def check_format_version(path: Path, version: object, supported_version: int) -> None:
    """Raise UserError unless `version`, which was read from `path`, equals `supported_version`."""
    if version != supported_version:
        raise UserError(
            f"{path}: has format version {version}, but this sslkd reads version {supported_version}; upgrade sslkd"
        )
