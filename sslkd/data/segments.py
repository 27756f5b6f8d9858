"""Kaldi's `segments` file: the interval of a recording that each utterance covers."""

from pathlib import Path
from typing import NamedTuple

from sslkd.errors import ErrorHandler, UserError, raise_error
from sslkd.io.textfile import Line, parse_keyed_lines, parse_seconds, read_lines


class Segment(NamedTuple):
    """An interval of a recording in seconds. An `end` of -1 is its end, and a `channel` of -1 is unspecified."""

    recording: str
    start: float = 0.0
    end: float = -1.0
    channel: int = -1
    source_line: str = ""


def parse_channel(field: str) -> int:
    """Return the zero-based channel index in `field`."""
    if not (field.isascii() and field.isdigit() and len(field) < 5):
        raise UserError(f"'{field}' is not a channel number (0 is the first)")
    return int(field)


def read_segments(path: Path, on_error: ErrorHandler = raise_error) -> dict[str, Segment]:
    """Return the segment of each utterance."""

    def parse_segment(line: Line) -> Segment:
        fields = line.parse_fields("utterance recording start end [channel]", 4, 5)
        start, end = parse_seconds(fields[2]), parse_seconds(fields[3])
        if start < 0 or (end <= start and end != -1):
            raise UserError(f"the segment runs from {fields[2]} to {fields[3]}; expected 0 <= start < end, or end -1")
        return Segment(fields[1], start, end, parse_channel(fields[4]) if len(fields) > 4 else -1, line.location)

    return parse_keyed_lines(read_lines(path), parse_segment, on_error)
