"""The running command and the files that it reads, so that no output replaces an input."""

import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sslkd.errors import UserError
from sslkd.io.specifiers import is_input_file, parse_location
from sslkd.io.textfile import read_lines

_QUOTED_TEXT = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_SHELL_WORD = re.compile(r"""[^\s|&;<>()'"]+""")
# The optional prefixes of a path in a shell word: --option= and a table type such as scp:.
_WORD_PREFIX = re.compile(r"^(--[\w-]+=)?([a-z,]+:)?")


@dataclass
class CommandScope:
    """The state of one command. `command` is empty outside commands and in the process that schedules jobs."""

    command: str = ""
    is_pipeline: bool = False
    sources: dict[str, bool] = field(default_factory=dict)
    """The inputs (paths, '-' or 'command |') that are not indexed yet, and whether each is an scp."""
    indexed_sources: set[tuple[str, bool]] = field(default_factory=set)
    input_paths: dict[tuple[int, int], str] = field(default_factory=dict)
    """The indexed inputs, by device and inode."""
    scratch_directories: set[str] = field(default_factory=set)
    """Real paths of the directories that hold the command's intermediate files, which it may read and replace."""
    managed_directories: set[Path] = field(default_factory=set)
    """Real paths of the directories in which the command, not the user, names the output files."""


_scopes = [CommandScope()]
_thread_state = threading.local()
_index_lock = threading.Lock()


def get_scope() -> CommandScope:
    """Return the scope of the running command."""
    return _scopes[-1]


@contextmanager
def enter_scope(scope: CommandScope) -> Iterator[None]:
    """Record in `scope` each file that the block opens for reading."""
    if scope.command:
        _install_audit_hook()
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()


def call_in_scope(scope: CommandScope, function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` in a spawned process, which does not inherit its parent's scope."""
    with enter_scope(scope):
        function(*arguments)


@cache
def _install_audit_hook() -> None:
    # The 'open' event covers every reader, those of libraries too, with no call in any of them.
    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        file, _, flags = arguments
        if not isinstance(file, int) and flags & os.O_ACCMODE == os.O_RDONLY:
            register_input(os.fsdecode(file))

    sys.addaudithook(record_open)


@contextmanager
def suspend_read_tracking() -> Iterator[None]:
    """Do not count as inputs the files that this thread reads in the block, such as an output that it updates."""
    previous = getattr(_thread_state, "is_untracked", False)
    _thread_state.is_untracked = True
    try:
        yield
    finally:
        _thread_state.is_untracked = previous


def register_input(source: str, is_script: bool = False) -> None:
    """Mark a path, '-' or 'command |' as an input; with `is_script`, also the files that it lists."""
    scope = _scopes[-1]
    if scope.command and not getattr(_thread_state, "is_untracked", False):
        if is_script:
            scope.sources[source] = True
        else:
            scope.sources.setdefault(source, source.endswith(".scp"))


def check_not_input(path: Path) -> None:
    """Raise UserError if `path` is the same file as an input of the running command."""
    scope = get_scope()
    if not path.is_file():
        return
    # Inputs are indexed only now, so a command whose outputs are all new makes no system call for them.
    with _index_lock, suspend_read_tracking():
        while scope.sources:
            _index_source(scope, *scope.sources.popitem())
    status = path.stat()
    source = scope.input_paths.get((status.st_dev, status.st_ino))
    if source and os.path.exists(source) and path.samefile(source):
        alias_note = "" if source == str(path) else f" ({source})"
        raise UserError(f"{path}: is an input of this command{alias_note}; choose another output path")


def _index_source(scope: CommandScope, source: str, is_script: bool) -> None:
    if (source, is_script) in scope.indexed_sources:
        return
    scope.indexed_sources.add((source, is_script))
    if source.endswith(".pyc"):  # importing a library opens thousands
        return
    if source.endswith("|"):
        for word, is_scp in _list_command_paths(source):
            _index_source(scope, word, is_scp)
        return
    path = source if is_input_file(source) else "/dev/stdin"
    # A source that is missing or malformed is reported by its reader.
    with suppress(OSError, ValueError, UserError):
        status = os.stat(path)
        scope.input_paths[status.st_dev, status.st_ino] = path
        is_readable_script = is_script and source != "-" and os.path.isfile(path)
        if is_readable_script and os.path.dirname(os.path.realpath(path)) not in scope.scratch_directories:
            for listed_source in {parse_location(line.value).source for line in read_lines(Path(path)) if line.value}:
                _index_source(scope, listed_source, False)


def _list_command_paths(command: str) -> Iterable[tuple[str, bool]]:
    """Yield each word of a shell command that may be a path, and whether it is an scp."""
    for word in [*_SHELL_WORD.findall(command), *map("".join, _QUOTED_TEXT.findall(command))]:
        path = _WORD_PREFIX.sub("", word)
        if path != "-":
            for match in glob.glob(path) if "*" in path else [path]:
                yield match, "scp:" in word or match.endswith(".scp")
