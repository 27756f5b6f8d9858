"""Column-wise parsing of text files with millions of lines, one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from sslkd.errors import ErrorHandler, UserError, raise_error
from sslkd.io.textfile import MAX_SECONDS, Block, parse_seconds, split_fields

T = TypeVar("T")


class Columns:
    """The whitespace-separated fields of a text's non-blank lines, indexed by column."""

    def __init__(self, text: str) -> None:
        split: Callable[[str], list[str]] = str.split if text.isascii() else split_fields
        self.field_counts = np.fromiter(filter(None, map(len, map(split, text.split("\n")))), int)
        self.fields = np.array(split(text), object)
        self.line_offsets = np.cumsum(self.field_counts) - self.field_counts
        self._text = text

    def __len__(self) -> int:
        return len(self.field_counts)

    def __getitem__(self, column: int) -> np.ndarray:
        return self.fields[self.line_offsets + column]

    def parse_seconds(self, column: int) -> np.ndarray:
        """Parse the field `column` of every line as a time in seconds."""
        fields = self[column].tolist()
        with suppress(ValueError):
            seconds = np.fromiter(map(float, fields), float)
            if (np.abs(seconds) < MAX_SECONDS).all():
                return seconds
        return np.fromiter(map(parse_seconds, fields), float)  # raises the error that quotes the invalid field

    def check_field_count(self, line_format: str, min_count: int, max_count: int) -> "Columns":
        """Return `self`, or raise UserError unless every line has `min_count` to `max_count` fields."""
        if ((self.field_counts < min_count) | (self.field_counts > max_count)).any():
            raise self.make_format_error(f"'{line_format}'")
        return self

    def make_format_error(self, expected: str) -> UserError:
        """Return an error that quotes the text and describes the `expected` format."""
        return UserError(f"expected {expected}, found '{self._text[:80]}'")


def parse_blocks(
    blocks: Iterable[Block], parse: Callable[[Columns], T], on_error: ErrorHandler = raise_error
) -> Iterator[T]:
    """Yield the result of `parse` for each block.

    A block that raises UserError is parsed again line by line, so that `on_error` receives the line number.
    """
    for block in blocks:
        try:
            yield parse(Columns(block.text))
        except UserError:
            for line in block.iterate_lines():
                try:
                    yield parse(Columns(line.text))
                except UserError as error:
                    on_error(UserError(f"{line.location}: {error}"))
