"""Atomic writes of files and directories, which replace neither inputs nor other commands' files."""

import errno
import filecmp
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sslkd.errors import UserError
from sslkd.io.manifest import (
    MANIFEST,
    append_entry,
    check_replaceable,
    create_entry,
    format_entries,
    get_writer,
    list_replaced_files,
    read_manifest,
)
from sslkd.io.scope import check_not_input, get_scope, suspend_read_tracking

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEMPORARY_NAME = re.compile(r"\..+\.\d+\.tmp")
_open_targets: set[Path] = set()


@contextmanager
def annotate_write_errors(output: object, temporary: Path | None = None) -> Iterator[None]:
    """Make errors from the block name `output`, where they name `temporary` or are write errors without a name."""
    try:
        yield
    except OSError as error:
        names = [str(name) for name in (error.filename2, error.filename) if name is not None]
        if name := next((name for name in names if temporary and name.startswith(str(temporary))), None):
            error.filename = name.replace(str(temporary), str(output))
        elif not names and error.errno in _WRITE_ERRNOS:
            error.filename = str(output)
        raise
    except UserError as error:
        if temporary:
            error.args = (str(error).replace(str(temporary), str(output)),)
        raise


def check_output_file(path: Path) -> None:
    """Raise UserError if the running command may not replace the file at `path`.

    A file that the user names is replaced, as in Kaldi, unless it is an input or is in another command's manifest.
    """
    scope, target = get_scope(), path.resolve()
    if not scope.command or not path.is_file() or str(target.parent) in scope.scratch_directories:
        return
    check_not_input(path)
    if path.parent.resolve() in scope.managed_directories:
        check_replaceable(path, read_manifest(path.parent).get(path.name), scope.command)
    elif entry := read_manifest(target.parent).get(target.name):
        check_replaceable(path, entry, scope.command)


@contextmanager
def reserve_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # /dev/null, a named pipe
        with annotate_write_errors(path):
            yield path
        return
    target, is_managed = path.resolve(), path.parent.resolve() in get_scope().managed_directories
    if target in _open_targets:
        raise UserError(f"{path}: is given for two outputs; choose another path for one")
    if not is_managed:
        check_output_file(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    _open_targets.add(target)
    try:
        with annotate_write_errors(path, temporary):
            yield temporary
            try:
                check_output_file(path)
            except UserError:
                with suspend_read_tracking():
                    if is_managed and filecmp.cmp(temporary, target, shallow=False):
                        return
                raise
            if is_managed:
                append_entry(path.parent, path.name, create_entry(temporary, get_writer()))
            temporary.replace(target)
    finally:
        _open_targets.discard(target)
        temporary.unlink(missing_ok=True)


class _OutputFile(io.FileIO):
    """A file whose write errors name it, also when the command has several outputs open."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = self.name
            raise


@contextmanager
def open_atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces the file at `path` if the block succeeds."""
    with reserve_atomic_path(path) as temporary, io.BufferedWriter(_OutputFile(str(temporary), "w"), 1 << 20) as stream:
        yield stream


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` atomically to `path` as UTF-8, each followed by a newline."""
    with open_atomic_file(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


def write_values(path: Path, values: Mapping[str, str]) -> None:
    """Write a `key value` line for each item of `values`, sorted by key."""
    write_lines(path, (f"{key} {values[key]}" for key in sorted(values)))


def write_transcripts(path: Path, transcripts: Mapping[str, Iterable[str]]) -> None:
    """Write a `key token...` line for each item of `transcripts`, sorted by key."""
    write_lines(path, (" ".join([key, *transcripts[key]]) for key in sorted(transcripts)))


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically to `path` as indented JSON."""
    write_lines(path, [json.dumps(value, indent=1, ensure_ascii=False)])


def _locate_staging(output_directory: Path, sibling_template: str, child_name: str) -> Path:
    output_directory = Path(os.path.abspath(output_directory))
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"{output_directory}: is a file, but the output is a directory; choose another output path")
    is_parent_read_only = output_directory.is_dir() and not os.access(output_directory.parent, os.W_OK)
    # A rename cannot cross file systems, so a symlink or a mount point gets its staging directory as a child.
    is_staged_inside = output_directory.is_symlink() or output_directory.is_mount() or is_parent_read_only
    staging = (
        output_directory / child_name
        if is_staged_inside
        else output_directory.with_name(sibling_template.format(output_directory.name))
    )
    get_scope().scratch_directories.add(os.path.realpath(staging))
    return staging


def get_staging_directory(output_directory: Path) -> Path:
    """Return the directory for the shards or checkpoint of `output_directory`. It may also contain a user's files."""
    return _locate_staging(output_directory, "{}.partial", ".partial")


def check_output_directory(output_directory: Path, names: Iterable[str]) -> None:
    """Raise UserError if the running command could not publish `names` in `output_directory`."""
    list_replaced_files(output_directory, names, get_writer())


@contextmanager
def create_atomic_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, and publish its files as `output_directory` if the block succeeds."""
    # The name is fixed, so that the next run removes what a killed process left.
    staging = _locate_staging(output_directory, ".{}.sslkd-staging", ".sslkd-staging")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with annotate_write_errors(output_directory, staging):
            staging.mkdir(parents=True)
            yield staging
            _publish_files(staging, output_directory, {path.name for path in staging.iterdir()}, get_writer())
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish_directory(output_directory: Path, names: set[str], writer: str) -> None:
    """Move `names` from the staging directory to `output_directory`, in place of `writer`'s earlier files."""
    staging = get_staging_directory(output_directory)
    with annotate_write_errors(output_directory, staging):
        _publish_files(staging, output_directory, names, writer)


def _publish_files(staging: Path, output_directory: Path, names: set[str], writer: str) -> None:
    names = {name for name in names - {MANIFEST} if not _TEMPORARY_NAME.fullmatch(name)}
    replaced_names = list_replaced_files(output_directory, names, writer)
    remove_temporary_files(staging)
    for name in names:
        if name.endswith(".scp"):
            _rewrite_scp_paths(staging / name, staging, Path(os.path.abspath(output_directory)))
    entries = {name: entry for name, entry in read_manifest(output_directory).items() if name not in replaced_names}
    # Write the manifest first, so that a full disk is detected before any old file is removed.
    manifest = staging / f"{MANIFEST}.{os.getpid()}.tmp"
    manifest.write_bytes(format_entries(entries | {name: create_entry(staging / name, writer) for name in names}))
    _remove_files(output_directory, replaced_names)
    if not output_directory.is_dir() and len(os.listdir(staging)) == len(names) + 1:
        manifest.replace(staging / MANIFEST)
        staging.replace(output_directory)
        return
    output_directory.mkdir(exist_ok=True)
    manifest.replace(output_directory / MANIFEST)
    for name in sorted(names, key=_is_index):
        (staging / name).replace(output_directory / name)
    with suppress(OSError):
        staging.rmdir()


def _rewrite_scp_paths(scp_path: Path, staging: Path, output_directory: Path) -> None:
    """Replace `staging` with `output_directory` in the scp's paths, whether they are absolute or relative."""
    with suspend_read_tracking():
        text = scp_path.read_bytes()
    for path_prefix in set(re.findall(rb"(?m)^\S+ (.*%s)/" % re.escape(os.fsencode(staging.name)), text)):
        if Path(os.fsdecode(path_prefix)).resolve() == staging.resolve():
            text = text.replace(b" %s/" % path_prefix, os.fsencode(f" {output_directory}/"))
    with open_atomic_file(scp_path) as stream:
        stream.write(text)


def remove_managed_files(directory: Path) -> None:
    """Remove the files that the running command wrote to `directory` before, and the directory if it is then empty."""
    if directory.is_dir():
        _remove_files(directory, list_replaced_files(directory, (), get_writer()))


def _remove_files(directory: Path, names: Iterable[str]) -> None:
    if not directory.is_dir():
        return
    for name in sorted(names, key=_is_index, reverse=True):
        (directory / name).unlink(missing_ok=True)
    if set(os.listdir(directory)) <= {MANIFEST}:
        (directory / MANIFEST).unlink(missing_ok=True)
        if not directory.samefile("."):
            with suppress(OSError):
                directory.rmdir()


def register_managed_directory(directory: Path, names: Iterable[str] = ()) -> None:
    """Declare that the running command names the files that it writes to `directory`, and check `names` at once.

    Each such file is recorded in the manifest, and replaces only the same command's file or one of equal content.
    """
    get_scope().managed_directories.add(directory.resolve())
    for name in names:
        check_output_file(directory / name)


def register_files_by_signature(directory: Path, prefixes: Mapping[str, tuple[bytes, ...]]) -> None:
    """Register the files that version 0.1.0 left out of the manifest, identifying them by their first bytes."""
    entries = read_manifest(directory)
    for name, expected_prefixes in prefixes.items():
        with suspend_read_tracking():
            path = directory / name
            if name not in entries and path.is_file() and path.read_bytes().startswith(expected_prefixes):
                append_entry(directory, name, create_entry(path, get_writer()))
    register_managed_directory(directory, prefixes)


def remove_temporary_files(directory: Path) -> None:
    """Remove shard stamps, rank stores and the incomplete files of killed processes from `directory`."""
    for path in directory.glob(".*.tmp"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _is_index(name: str) -> bool:
    """Return whether readers start from the file `name`. Such files are removed first and published last."""
    return name.endswith(".scp") or name == "model.json"
