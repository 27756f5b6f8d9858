"""Forwards the logs of running jobs to standard error, and describes failed jobs."""

import re
import sys
from pathlib import Path
from typing import Any

from sslkd.io.progress import PROGRESS_BAR_MARKER

_MESSAGE_PREFIX = re.compile(r"^sslkd( [\w-]+)?: ")
_ERROR_LINE = re.compile(r"^sslkd(?: [\w-]+)?: error: (.*)")
_TAIL_LINE_COUNT = 10


class LogFollower:
    """Forwards the messages and the progress in one job's log, prefixed with `title`."""

    def __init__(self, title: str, path: Path) -> None:
        self._title, self._path, self._offset = title, path, 0
        self._progress_bar: Any = None

    def forward_new_lines(self) -> None:
        """Forward the complete lines that were appended since the last call."""
        try:
            with open(self._path, "rb") as log:
                log.seek(self._offset)
                complete_lines, newline, _ = log.read().rpartition(b"\n")
        except FileNotFoundError:
            return
        self._offset += len(complete_lines) + len(newline)
        for line in complete_lines.decode(errors="replace").splitlines():
            if PROGRESS_BAR_MARKER in line:
                self._show_progress(f"{self._title}: {line.partition(': ')[2].strip()}")
            elif _MESSAGE_PREFIX.match(line) and not _ERROR_LINE.match(line):
                print_status(f"{self._title}: {_MESSAGE_PREFIX.sub('', line)}")

    def _show_progress(self, line: str) -> None:
        if not sys.stderr.isatty():
            print_status(line)
        elif self._progress_bar is None:
            from tqdm import tqdm

            self._progress_bar = tqdm(desc=line, bar_format="{desc}", leave=False)
        else:
            self._progress_bar.set_description_str(line)

    def close(self) -> None:
        """Remove the progress bar."""
        if self._progress_bar is not None:
            self._progress_bar.close()


def print_status(line: str) -> None:
    """Print `line` to standard error without corrupting progress bars."""
    if sys.stderr.isatty():
        from tqdm import tqdm

        tqdm.write(line, sys.stderr)
    else:
        print(line, file=sys.stderr, flush=True)


def describe_failure(title: str, log_paths: list[Path]) -> str:
    """Return the last error message in the first non-empty log or, if it has none, that log's last lines."""
    for path in log_paths:
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        if errors := [match[1] for line in lines if (match := _ERROR_LINE.match(line))]:
            return f"{errors[-1]} [{title} failed; its log is {path}]"
        if lines:
            return "\n  ".join([f"{title} failed; its log, {path}, ends:", *lines[-_TAIL_LINE_COUNT:]])
    return f"{title} failed, and wrote nothing to {log_paths[0]}; is the disk full?"
