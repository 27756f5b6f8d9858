"""Reading text files: UTF-8 with or without a BOM, with any line ending, tabs and blank lines."""

import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from sslkd.errors import ErrorHandler, UserError, raise_error

T = TypeVar("T")

MAX_LINE_CHARACTERS = 1 << 26
MAX_SECONDS = 1e7
_BLOCK_CHARACTERS = 1 << 16
# The ASCII characters at which `str.split` splits.
ASCII_WHITESPACE = " \t\n\r\v\f\x1c\x1d\x1e\x1f"
_SEPARATOR = re.compile(f"[{ASCII_WHITESPACE}]+")
_NON_ASCII_WHITESPACE = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")


def split_fields(text: str, maxsplit: int = -1) -> list[str]:
    """Split `text` at ASCII whitespace only, as Kaldi does: U+00A0 is part of a field."""
    if text.isascii() or not _NON_ASCII_WHITESPACE.search(text):
        return text.split(None, maxsplit)
    return _SEPARATOR.split(text.strip(ASCII_WHITESPACE), maxsplit=max(maxsplit, 0))


def normalize_text(text: str) -> str:
    """Return the NFC form, in which classes and words are compared. Ids and paths must not be normalized."""
    return unicodedata.normalize("NFC", text)


def split_tokens(text: str) -> list[str]:
    """Split `text` at ASCII whitespace into words or phones in NFC."""
    return split_fields(normalize_text(text))


class Line(NamedTuple):
    """A stripped, non-blank line, with its source and its line number, counted from 1."""

    source: str
    number: int
    text: str

    @property
    def location(self) -> str:
        """'source:number', for error messages."""
        return f"{self.source}:{self.number}"

    @property
    def fields(self) -> list[str]:
        """The whitespace-separated fields."""
        return split_fields(self.text)

    @property
    def value(self) -> str:
        """The text after the first field."""
        parts = split_fields(self.text, 1)
        return parts[1] if len(parts) > 1 else ""

    def parse_fields(self, line_format: str, min_count: int, max_count: int) -> list[str]:
        """Return the fields, or raise UserError that quotes `line_format` unless their count is in the range."""
        fields = self.fields
        if not min_count <= len(fields) <= max_count:
            raise UserError(f"expected '{line_format}', found '{self.text[:80]}'")
        return fields


class Block(NamedTuple):
    """Consecutive complete lines, and the line number of the first."""

    source: str
    number: int
    text: str

    def iterate_lines(self) -> Iterator[Line]:
        """Iterate over the non-blank lines, stripped."""
        stripped = map(str.strip, self.text.split("\n"), repeat(ASCII_WHITESPACE))
        source, numbered = self.source, enumerate(stripped, self.number)
        return map(Line._make, [(source, number, text) for number, text in numbered if text])

    def split(self, pattern: re.Pattern[str]) -> Iterator[tuple[bool, "Block"]]:
        """Yield (is_match, block) for each part of `pattern.split`. `pattern` has one group, within a line."""
        line_number = self.number
        for index, part in enumerate(pattern.split(self.text)):
            yield bool(index % 2), Block(self.source, line_number, part)
            line_number += part.count("\n")


def stream_blocks(stream: IO[bytes], source: str) -> Iterator[Block]:
    """Decode `stream` into blocks of complete lines. `source` is its name in error messages."""
    text_stream, line_number = io.TextIOWrapper(stream, encoding="utf-8-sig"), 1
    try:
        while head := text_stream.read(_BLOCK_CHARACTERS):
            block = head + (tail := text_stream.readline(MAX_LINE_CHARACTERS))
            if len(tail) == MAX_LINE_CHARACTERS or "\0" in block:
                raise UnicodeError
            yield Block(source, line_number, block)
            line_number += block.count("\n")
    except UnicodeError:
        raise UserError(f"{source}: not lines of UTF-8 text; save it as UTF-8") from None
    finally:
        if not stream.closed:
            text_stream.detach()  # otherwise it would close the caller's stream


def stream_lines(stream: IO[bytes], source: str) -> Iterator[Line]:
    """Iterate over the non-blank lines of `stream`. `source` is its name in error messages."""
    return chain.from_iterable(map(Block.iterate_lines, stream_blocks(stream, source)))


def read_blocks(path: Path) -> Iterator[Block]:
    """Yield the text file at `path` as blocks of complete lines."""
    with open(path, "rb") as stream:
        yield from stream_blocks(stream, str(path))


def read_lines(path: Path) -> Iterator[Line]:
    """Iterate over the non-blank lines of the text file at `path`."""
    return chain.from_iterable(map(Block.iterate_lines, read_blocks(path)))


def parse_keyed_lines(
    lines: Iterator[Line], parse: Callable[[Line], T], on_error: ErrorHandler = raise_error
) -> dict[str, T]:
    """Map each line's first field to `parse(line)`. Invalid lines and duplicate keys are passed to `on_error`."""
    parsed: dict[str, T] = {}
    for line in lines:
        key = split_fields(line.text, 1)[0]
        try:
            if key in parsed:
                raise UserError(f"duplicate key '{key}'; remove one of its lines")
            parsed[key] = parse(line)
        except UserError as error:
            on_error(UserError(f"{line.location}: {error}"))
    return parsed


def read_values(path: Path, on_error: ErrorHandler = raise_error) -> dict[str, str]:
    """Read `key value` lines, in which the value is the rest of the line."""
    return parse_keyed_lines(read_lines(path), lambda line: line.value, on_error)


def read_pairs(path: Path, line_format: str, on_error: ErrorHandler = raise_error) -> dict[str, str]:
    """Read lines of exactly two fields as a mapping. `line_format` describes them in error messages."""
    return parse_keyed_lines(read_lines(path), lambda line: line.parse_fields(line_format, 2, 2)[1], on_error)


def parse_seconds(field: str) -> float:
    """Parse `field` as a time in seconds, of magnitude below `MAX_SECONDS`."""
    try:  # suppress() would dominate the run time on a CTM of millions of lines
        if abs(value := float(field)) < MAX_SECONDS:
            return value
    except ValueError:
        pass
    raise UserError(f"'{field}' is not a time in seconds, such as 1.25")


def read_json(path: Path) -> Any:
    """Read the JSON file at `path`, or raise UserError if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: damaged ({error}); write it again") from None


def read_kaldi_config(path: Path) -> dict[str, str]:
    """Read a Kaldi option file such as conf/mfcc.conf, with one --name=value per line and # comments."""
    options = {}
    for line in read_lines(path):
        text = line.text.partition("#")[0].strip()
        if not text:
            continue
        if not text.startswith("--"):
            raise UserError(f"{line.location}: expected '--name=value', found '{text[:80]}'")
        name, *value = text[2:].replace("=", " ", 1).split(maxsplit=1) or [""]
        options[name] = value[0] if value else "true"
    return options
