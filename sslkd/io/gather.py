"""Reading row ranges of many matrices into one array, with one system call for each run of adjacent records."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sslkd.errors import prefix_errors
from sslkd.io.records import HEADER_BYTES, parse_binary_header
from sslkd.io.streams import PositionalFile
from sslkd.io.tables import Table

_MAX_GAP_BYTES = 4096
_MAX_BUFFERS = 1000  # below IOV_MAX, which is 1024 on Linux and macOS
_FLOAT32_MAGIC, _FLOAT32_HEADER_BYTES = b"\0BFM ", 15


class _VectoredRead(NamedTuple):
    path: str
    offset: int
    buffers: list[memoryview]


class RowGatherer:
    """Bulk access to the uncompressed float32 matrices of a table. The table itself reads every other record."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._open_file = lru_cache(maxsize=128)(_open_regular_file)
        self._column_counts: dict[str, int] = {}

    def measure_record(self, key: str) -> tuple[int, bool]:
        """Return a record's row count and whether rows can be read separately, and index it for `read_ranges`."""
        location = self._table.locations[key]
        if location.is_file and not (location.rows or location.columns) and (file := self._open_file(location.source)):
            head = file.fetch(HEADER_BYTES, location.offset)
            if head.startswith(_FLOAT32_MAGIC) and len(head) == HEADER_BYTES:
                with prefix_errors(f"{self._table.name}: key '{key}'"):
                    header = parse_binary_header(head)
                if header:
                    self._column_counts[key] = header.column_count
                    return header.row_count, True
        return self._table.probe_rows(key)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]], column_count: int) -> np.ndarray | None:
        """Return the rows of each (key, start, stop), concatenated and unvalidated.

        Return None if a record is truncated, or was not measured as a float32 matrix of `column_count` columns.
        """
        if any(self._column_counts.get(key) != column_count for key, _, _ in ranges):
            return None
        row_bytes = 4 * column_count
        output = np.empty(sum(stop - start for _, start, stop in ranges) * row_bytes, np.uint8)
        unfilled, gap_buffer = output.data, memoryview(bytearray(_MAX_GAP_BYTES))
        reads: list[_VectoredRead] = []
        previous_end = 0
        for key, start, stop in ranges:
            location = self._table.locations[key]
            offset, size = location.offset + _FLOAT32_HEADER_BYTES + start * row_bytes, (stop - start) * row_bytes
            gap = offset - previous_end
            is_adjacent = reads and reads[-1].path == location.source and 0 <= gap <= _MAX_GAP_BYTES
            if is_adjacent and len(reads[-1].buffers) < _MAX_BUFFERS:
                reads[-1].buffers.extend((gap_buffer[:gap], unfilled[:size]))
            else:
                reads.append(_VectoredRead(location.source, offset, [unfilled[:size]]))
            unfilled, previous_end = unfilled[size:], offset + size
        for path, offset, buffers in reads:
            file = self._open_file(path)
            if not file or os.preadv(file.descriptor, buffers, offset) < sum(map(len, buffers)):
                return None
        return output.view("<f4").reshape(-1, column_count)


def _open_regular_file(path: str) -> PositionalFile | None:
    return PositionalFile(os.open(path, os.O_RDONLY)) if os.path.isfile(path) else None
