"""Fingerprints for change detection: small files by content hash, archives and audio by size and mtime."""

import glob
import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from sslkd.errors import UserError
from sslkd.io.specifiers import is_input_file, parse_location, strip_table_prefix
from sslkd.io.textfile import read_lines

_MAX_HASHED_BYTES = 1 << 26


def fingerprint_path(path: Path) -> str:
    """Return the fingerprint of a directory tree, or of a file. That of an scp covers the files that it lists."""
    if path.is_dir():
        return fingerprint_sources(map(str, walk_files(path)))
    if not path.is_file() or path.suffix == ".ark" or path.stat().st_size > _MAX_HASHED_BYTES:
        fingerprint = _get_file_signature(str(path))
    else:
        fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
    return fingerprint + fingerprint_sources(_list_scp_sources(path)) if path.suffix == ".scp" else fingerprint


def fingerprint_sources(sources: Iterable[str]) -> str:
    """Return one fingerprint for `sources`: files, and the files that are arguments of commands ('... |')."""
    digest = hashlib.sha256()
    for source in dict.fromkeys(sources):
        signatures = [_get_file_signature(source)] if is_input_file(source) else _list_command_signatures(source)
        digest.update(repr((source, *signatures)).encode())
    return digest.hexdigest()


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following symlinks but not cycles, except hidden ones."""
    visited_paths = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(file_names) if not name.startswith("."))


def _get_file_signature(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}"


def _list_scp_sources(path: Path) -> Iterator[str]:
    # Errors in the file are reported by its reader.
    with suppress(UserError, OSError):
        for line in read_lines(path):
            yield parse_location(line.value).source


def _list_command_signatures(command: str) -> Iterator[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError, UserError):
        for previous_word, word in pairwise(chain([""], lexer)):
            # Skip redirection targets and devices, whose mtime changes at every run.
            if previous_word.endswith(">") or word.startswith(("/dev/", "/proc/")):
                continue
            name = strip_table_prefix(re.sub(r"^--[\w-]+=", "", word))
            if len(name) > 1 and name.endswith("|") and name != command:
                yield from _list_command_signatures(name)
            elif name.endswith(".scp"):
                yield fingerprint_path(Path(name))
            elif name:
                paths = [name] if os.path.exists(name) else sorted(glob.glob(parse_location(name).source))
                yield from (_get_file_signature(path) for path in paths if os.path.isfile(path))
