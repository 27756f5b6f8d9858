"""Writing Kaldi tables atomically, so that a failure leaves the previous table intact."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.errors import UserError
from sslkd.io.atomic import check_output_file, open_atomic_file
from sslkd.io.description import encode_description, get_description_path, is_description
from sslkd.io.records import SparseRows, encode_record
from sslkd.io.specifiers import is_output_file, parse_wspecifier
from sslkd.io.streams import open_output

RecordWriter = Callable[[str, np.ndarray | SparseRows], None]


@contextmanager
def open_table_writer(
    wspecifier: str,
    description: dict[str, Any] | None = None,
    compression: int | None = None,
    allow_empty: bool = False,
) -> Iterator[RecordWriter]:
    """Yield `write(key, value)`. `description` is read when the block ends, so the block may add to it."""
    specifier = parse_wspecifier(wspecifier)
    path = Path(specifier.archive)
    has_sidecar = is_output_file(specifier.archive) and (path.is_file() or not path.exists())
    if has_sidecar and description:
        _check_sidecar(path)
    offset = 0

    def write(key: str, value: np.ndarray | SparseRows) -> None:
        nonlocal offset
        encoded_key, record = f"{key} ".encode(), encode_record(value, specifier.text, compression)
        archive.write(encoded_key)
        archive.write(record)
        if script:
            script.write(f"{key} {specifier.archive}:{offset + len(encoded_key)}\n".encode())
        offset += len(encoded_key) + len(record)

    # Files are renamed in the reverse of this order: the archive first, the scp last.
    with ExitStack() as outputs:
        script = outputs.enter_context(open_output(specifier.script)) if specifier.script else None
        after_archive = outputs.enter_context(ExitStack())
        archive = outputs.enter_context(open_output(specifier.archive))
        yield write
        if not offset and not allow_empty:
            raise UserError(f"{specifier.archive}: there was nothing to write")
        # Flush first, so that a full disk is detected before any old file is removed.
        archive.flush()
        if script:
            script.flush()
        # Inputs are opened lazily, so only now are all of them known.
        for target in filter(is_output_file, filter(None, [specifier.archive, specifier.script])):
            check_output_file(Path(target))
        if has_sidecar:
            if description:
                sidecar = after_archive.enter_context(open_atomic_file(get_description_path(path)))
                sidecar.write(encode_description(description, Path(archive.name)))
                sidecar.flush()
            if is_description(get_description_path(path)):
                get_description_path(path).unlink()
        # Old offsets into the new archive would read other utterances with no error.
        if specifier.script and is_output_file(specifier.script) and Path(specifier.script).is_file():
            Path(specifier.script).resolve().unlink()


def _check_sidecar(archive: Path) -> None:
    """Raise UserError if the description path of `archive` is taken by a file that sslkd did not write."""
    if (path := get_description_path(archive)).exists() and not is_description(path):
        raise UserError(f"{path}: was not written by sslkd; remove it, or choose another name for {archive}")
