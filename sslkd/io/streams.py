"""Byte streams from and to files, standard streams and shell commands. A non-zero exit status is an error."""

import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sslkd.errors import UserError
from sslkd.io.atomic import annotate_write_errors, open_atomic_file
from sslkd.io.scope import register_input
from sslkd.io.specifiers import is_input_file, is_output_file
from sslkd.io.textfile import Line, read_lines, stream_lines

_MAX_FETCH_BYTES = 1 << 24


class ByteReader:
    """A buffered reader with look-ahead. Its memory use is bounded by the actual data, not by the requested size."""

    def __init__(self, fetch: Callable[[int, int], bytes], offset: int = 0) -> None:
        """`fetch(size, offset)` returns up to `size` bytes, and none at the end of the stream."""
        self._fetch = fetch
        self._buffer = b""
        self._start = 0
        self.offset = offset

    @classmethod
    def from_stream(cls, stream: IO[bytes]) -> "ByteReader":
        """Create a reader that consumes `stream` sequentially."""
        return cls(lambda size, _: stream.read(size))

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the stream, without consuming them."""
        buffered = len(self._buffer) - self._start
        if buffered < size:
            chunks = [self._buffer[self._start :]] if buffered else []
            while buffered < size and (
                chunk := self._fetch(min(size - buffered, _MAX_FETCH_BYTES), self.offset + buffered)
            ):
                chunks.append(chunk)
                buffered += len(chunk)
            self._buffer, self._start = b"".join(chunks), 0
        return self._buffer[self._start : self._start + size]

    def skip(self, size: int) -> None:
        """Consume `size` bytes that `peek` has already returned."""
        self._start += size
        self.offset += size

    def read(self, size: int) -> bytes:
        """Consume and return exactly `size` bytes, or raise UserError."""
        data = self.peek(size)
        if len(data) < size:
            raise UserError(f"the record is truncated ({size - len(data)} bytes are missing); write the table again")
        self.skip(size)
        return data

    def peek_through(self, delimiter: bytes, max_bytes: int) -> bytes:
        """Peek at the bytes up to and including the next `delimiter`, or up to the end of the stream."""
        size = 256
        while (index := (data := self.peek(size)).find(delimiter)) < 0 and len(data) == size:
            if size >= max_bytes:
                raise UserError(f"a text record is longer than the limit of {max_bytes} bytes; use a binary table")
            size *= 4
        return data if index < 0 else data[: index + 1]


class PositionalFile:
    """A file descriptor that is read with pread, so that threads and forked processes can share it."""

    descriptor = -1

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def fetch(self, size: int, offset: int) -> bytes:
        """Return up to `size` bytes at `offset`."""
        return os.pread(self.descriptor, size, offset)


def _build_shell_command(command: str) -> list[str]:
    return ["bash", "-o", "pipefail", "-c", command]


def _check_exit_status(command: str, status: int) -> None:
    # The left side of `... | head` normally exits on SIGPIPE.
    if status not in (0, 128 + signal.SIGPIPE):
        raise UserError(f"the command '{command}' failed with status {status}")


@contextmanager
def open_input(source: str) -> Iterator[IO[bytes]]:
    """Yield a binary stream for `source`: a path, '-' or 'command |'."""
    register_input(source)
    if is_input_file(source):
        with open(source, "rb") as stream:
            yield stream
    elif source == "-":
        yield sys.stdin.buffer
    else:
        command = source[:-1].strip()
        with subprocess.Popen(_build_shell_command(command), stdout=subprocess.PIPE) as process:
            assert process.stdout
            try:
                yield process.stdout
            except UserError:
                # If the output is truncated, report the command's exit status as the cause.
                if not process.stdout.read(1):
                    _check_exit_status(command, process.wait())
                raise
            while process.stdout.read(1 << 20):
                pass
        _check_exit_status(command, process.returncode)


def read_input_lines(source: str) -> Iterator[Line]:
    """Iterate over the non-blank lines of `source`: a path, '-' or 'command |'."""
    if is_input_file(source):
        return read_lines(Path(source))
    with open_input(source) as stream:
        return stream_lines(io.BytesIO(stream.read()), source)


@contextmanager
def open_output(target: str) -> Iterator[IO[bytes]]:
    """Yield a binary stream for `target`: a path, which is written atomically, '-' or '| command'."""
    if is_output_file(target):
        with open_atomic_file(Path(target)) as stream:
            yield stream
    elif not target.startswith("|"):
        with annotate_write_errors("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
    else:
        command = target[1:].strip()
        process = subprocess.Popen(_build_shell_command(command), stdin=subprocess.PIPE)
        assert process.stdin
        try:
            yield process.stdin
            process.stdin.close()
        except BrokenPipeError:
            raise UserError(f"the command '{command}' stopped reading, with status {process.wait()}") from None
        finally:
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        _check_exit_status(command, process.returncode)
