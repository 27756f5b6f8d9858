"""The binary and text codec for Kaldi table records. Only this module imports kaldiio, for validated records."""

import io
import math
import os
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from kaldiio.matio import read_matrix_or_vector, write_array

from sslkd.errors import UserError
from sslkd.io.streams import ByteReader

T = TypeVar("T")

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1_000_000
MAX_VALUES = 1 << 31
MAX_TEXT_BYTES = 1 << 30
HEADER_BYTES = 22
_UNCOMPRESSED_HEADER_BYTES = 15
_MAX_FAST_READ_BYTES = 1 << 27
# kaldiio's numbers for Kaldi's compression methods
SPEECH_COMPRESSION, TWO_BYTE_COMPRESSION = 1, 3

# Kaldi writes a size byte before each number of an integer vector or a Posterior.
_SIZED_INT32 = np.dtype([("size", "u1"), ("value", "<i4")])
_FLOAT_DTYPES: dict[bytes, np.dtype] = {b"F": np.dtype("<f4"), b"D": np.dtype("<f8")}
_POSTERIOR_TYPES = ("matrix", "Posterior")
_ONE_FRAME_POSTERIOR = re.compile(rb"\[(\s+\d+\s+[^\s\]]+)+\s*\]")


class SparseRows(NamedTuple):
    """A Kaldi Posterior, as class indices and weights [frame, entry]. Rows are padded with weights of 0."""

    classes: np.ndarray
    weights: np.ndarray


class RecordType(NamedTuple, Generic[T]):
    """The expected type of a table's records, and the function that reads one."""

    name: str
    read: Callable[[ByteReader], T]


class Header(NamedTuple):
    """The header of a binary record. `size` and `body_size` are in bytes."""

    type: str
    row_count: int
    column_count: int
    size: int
    body_size: int
    uncompressed_dtype: np.dtype | None = None  # set if the body is raw values in row-major order


@lru_cache(maxsize=8192)
def _parse_uncompressed_header(head: bytes) -> Header | None:
    header = parse_binary_header(head)
    return header if header and header.type == "matrix" and header.uncompressed_dtype is not None else None


def read_uncompressed_matrix(descriptor: int, offset: int, rows: slice | None) -> np.ndarray | None:
    """Read the uncompressed matrix at `offset`, or its `rows`, as a fast path. Return None for any other record."""
    head = os.pread(descriptor, _UNCOMPRESSED_HEADER_BYTES, offset)
    if not head.startswith((b"\0BFM ", b"\0BDM ")) or not (header := _parse_uncompressed_header(head)):
        return None
    _, row_count, column_count, body_offset, size, dtype = header
    if rows:
        start_row, stop_row, _ = rows.indices(row_count)
        row_size = size // max(row_count, 1)
        row_count = stop_row - start_row
        body_offset, size = body_offset + start_row * row_size, row_count * row_size
    # A corrupt header may declare any size, so large records are left to the incremental reader.
    if size > _MAX_FAST_READ_BYTES or len(body := os.pread(descriptor, size, offset + body_offset)) < size:
        return None
    return np.ndarray((row_count, column_count), dtype, body)


def parse_binary_header(head: bytes) -> Header | None:
    """Parse and validate the header in `head`, a record's first bytes. Return None unless the record is binary."""
    if head[:2] != b"\0B":
        return None
    try:
        if head[3:6] == b"M \4" and head[10:11] == b"\4" and (dtype := _FLOAT_DTYPES.get(head[2:3])):
            row_count, column_count = struct.unpack_from("<ixi", head, 6)
            header = Header("matrix", row_count, column_count, 15, row_count * column_count * dtype.itemsize, dtype)
        elif head[3:6] == b"V \4" and (dtype := _FLOAT_DTYPES.get(head[2:3])):
            (row_count,) = struct.unpack_from("<i", head, 6)
            header = Header("vector", row_count, 1, 10, row_count * dtype.itemsize, dtype)
        elif head[2:5] == b"CM ":
            row_count, column_count = struct.unpack_from("<ii", head, 13)
            header = Header("matrix", row_count, column_count, 21, (row_count + 8) * column_count)
        elif head[2:6] in (b"CM2 ", b"CM3 "):
            row_count, column_count = struct.unpack_from("<ii", head, 14)
            header = Header(
                "matrix", row_count, column_count, 22, row_count * column_count * (2 if head[4:5] == b"2" else 1)
            )
        elif head[2:3] == b"\4":
            (row_count,) = struct.unpack_from("<i", head, 3)
            header = Header("integer vector", row_count, 1, 7, row_count * _SIZED_INT32.itemsize)
        elif len(head) < 15:
            raise struct.error
        else:
            raise UserError(f"unknown record type {head[2:8]!r}; matrices, vectors and Posteriors can be read")
    except struct.error:
        raise UserError("the record is truncated in its header; write the table again") from None
    _check_size(header.row_count, header.column_count)
    return header


def _check_size(row_count: int, column_count: int) -> None:
    if not (0 <= row_count <= MAX_ROWS and 0 <= column_count <= MAX_COLUMNS and row_count * column_count <= MAX_VALUES):
        raise UserError(
            f"the header declares {row_count} x {column_count} values; the limits are {MAX_ROWS} rows, "
            f"{MAX_COLUMNS} columns and {MAX_VALUES} values"
        )


def _read_record(reader: ByteReader, *expected_types: str) -> Any:
    """Read the next record, which must have one of `expected_types`. Ambiguous text gets the first that matches."""
    head = reader.peek(HEADER_BYTES)
    header = parse_binary_header(head)
    if header is None:
        return _read_text(reader, head, expected_types)
    actual_type, record_size = header.type, header.size + header.body_size
    # The two types have the same header, but a Posterior has another size byte where an integer vector would end.
    if actual_type == "integer vector" and reader.peek(record_size + 1)[record_size:] == b"\4":
        actual_type = "Posterior"
    is_empty_posterior = actual_type == "integer vector" and header.row_count == 0 and "Posterior" in expected_types
    if actual_type not in expected_types and not is_empty_posterior:
        raise _make_type_error(actual_type, expected_types)
    if actual_type in ("matrix", "vector"):
        record = reader.read(record_size)
        if header.uncompressed_dtype is None:
            with np.errstate(all="ignore"):
                return np.ascontiguousarray(read_matrix_or_vector(io.BytesIO(record)), np.float32)
        values = np.frombuffer(record[header.size :], header.uncompressed_dtype)
        return values.reshape(header.row_count, header.column_count) if actual_type == "matrix" else values
    reader.skip(header.size)
    if actual_type in expected_types and actual_type == "integer vector":
        return _decode_sized_integers(reader.read(header.body_size))
    return _read_binary_posterior(reader, header.row_count)


def _make_type_error(actual_type: str, expected_types: tuple[str, ...]) -> UserError:
    return UserError(f"found a record of type '{actual_type}' where '{' or '.join(expected_types)}' is expected")


def _decode_sized_integers(data: bytes) -> np.ndarray:
    elements = np.frombuffer(data, _SIZED_INT32)
    if (elements["size"] != 4).any():
        raise UserError("the record is damaged: an element's size byte is not 4")
    return elements["value"].copy()


def _read_binary_posterior(reader: ByteReader, frame_count: int) -> SparseRows:
    def peek_values(count: int) -> np.ndarray:
        data = reader.peek(count * _SIZED_INT32.itemsize)
        return np.frombuffer(data, _SIZED_INT32, len(data) // _SIZED_INT32.itemsize)["value"]

    first_pair_count = int(peek_values(1)[0]) if frame_count and len(peek_values(1)) else 0
    _check_size(frame_count, first_pair_count)
    stride = 1 + 2 * first_pair_count
    values = peek_values(frame_count * stride)
    if len(values) == frame_count * stride and (values[::stride] == first_pair_count).all():
        rows = _decode_sized_integers(reader.read(len(values) * _SIZED_INT32.itemsize)).reshape(frame_count, stride)
        return SparseRows(rows[:, 1::2], rows[:, 2::2].view("<f4"))
    frame_offsets, position = [], 0
    for _ in range(frame_count):
        if position >= len(values) and position >= len(values := peek_values(2 * position + 1)):
            position += 1  # so that the read below reports the truncation
            break
        frame_offsets.append(position)
        count = int(values[position])
        _check_size(frame_count, count)
        position += 1 + 2 * count
    values = _decode_sized_integers(reader.read(position * _SIZED_INT32.itemsize))
    pairs = np.delete(values, frame_offsets)
    return _pad_sparse_rows(values[frame_offsets], pairs[0::2], pairs[1::2].view("<f4"))


def _pad_sparse_rows(counts: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> SparseRows:
    width = int(counts.max(initial=0))
    _check_size(len(counts), width)
    is_used = np.arange(width) < counts[:, None]
    rows = SparseRows(np.zeros(is_used.shape, np.int32), np.zeros(is_used.shape, np.float32))
    rows.classes[is_used], rows.weights[is_used] = classes, weights
    return rows


def _read_text(reader: ByteReader, head: bytes, expected_types: tuple[str, ...]) -> Any:
    if head.startswith((b"PKL", b"NPY", b"AUDIO")):
        raise UserError("refusing a kaldiio PKL, NPY or AUDIO record, which can run code; write a Kaldi matrix")
    if head.startswith(b"RIFF"):
        raise _make_type_error("wave", expected_types)
    if not head:
        raise UserError("the record is truncated: the table ends after the key")
    text = reader.peek_through(b"\n", MAX_TEXT_BYTES)
    line = text.strip()
    candidate_types: tuple[str, ...]
    if not line.startswith(b"["):
        candidate_types = ("integer vector",) if line else ("integer vector", "Posterior")
    elif b"]" not in line:
        candidate_types, text = ("matrix",), reader.peek_through(b"]", MAX_TEXT_BYTES)
    elif line.count(b"[") > 1 or (expected_types == _POSTERIOR_TYPES and _ONE_FRAME_POSTERIOR.fullmatch(line)):
        candidate_types = ("Posterior",)
    else:
        candidate_types = ("vector", "integer vector", "matrix")
    if b"\0" in text:
        raise UserError("neither a Kaldi binary record nor text; check the offset, or write the table again")
    actual_type = next((name for name in expected_types if name in candidate_types), None)
    if actual_type is None:
        raise _make_type_error(candidate_types[0], expected_types)
    if line.startswith(b"[") and not text.rstrip().endswith(b"]"):
        raise UserError("the record is truncated: it has no closing ']'")
    reader.skip(len(text))
    try:
        with np.errstate(over="ignore"):
            return _parse_text(text.strip(), actual_type)
    except (ValueError, OverflowError) as error:
        raise UserError(f"not a valid text {actual_type}: {error}") from None


def _parse_text(text: bytes, record_type: str) -> Any:
    if record_type == "Posterior":
        frames = [frame.replace(b"[", b" ").split() for frame in text.split(b"]")[:-1]]
        if any(len(frame) % 2 for frame in frames):
            raise ValueError("each frame needs pairs of a class and a weight")
        pairs = [number for frame in frames for number in frame]
        counts = np.array([len(frame) // 2 for frame in frames], np.int32)
        return _pad_sparse_rows(counts, np.array(pairs[0::2], np.int32), np.array(pairs[1::2], np.float32))
    text = text.removeprefix(b"[").removesuffix(b"]")
    if record_type != "matrix":
        return np.array(text.split(), np.float32 if record_type == "vector" else np.int32)
    rows = [row for line in text.splitlines() if (row := line.split())]
    if len({len(row) for row in rows}) > 1:
        raise ValueError("its rows differ in length")
    return np.array(rows, np.float64) if rows else np.zeros((0, 0), np.float32)


def check_finite(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix`, or raise UserError if it contains NaN or Inf."""
    # A finite dot product is the fastest test. It can overflow on finite values, so a failure needs the exact test.
    if not math.isfinite(np.vdot(matrix, matrix)) and not np.isfinite(matrix).all():
        row = np.argwhere(~np.isfinite(matrix))[0][0]
        raise UserError(f"NaN or Inf in row {row}; compute this entry again or remove it")
    return matrix


def _read_wave(reader: ByteReader) -> bytes:
    head = reader.peek(8)
    if len(head) < 8 or head[:4] != b"RIFF":
        raise UserError("not a WAV record; give a wav.scp as scp:FILE")
    return reader.read(8 + int.from_bytes(head[4:], "little"))


def _read_any(reader: ByteReader) -> Any:
    if reader.peek(4) == b"RIFF":
        return _read_wave(reader)
    return _read_record(reader, "vector", "integer vector", "matrix", "Posterior")


MATRIX: RecordType[np.ndarray] = RecordType("matrix", lambda reader: check_finite(_read_record(reader, "matrix")))
VECTOR: RecordType[np.ndarray] = RecordType("vector", lambda reader: check_finite(_read_record(reader, "vector")))
INTEGERS: RecordType[np.ndarray] = RecordType("integer vector", lambda reader: _read_record(reader, "integer vector"))
# Log-posteriors may contain -inf, so their reader validates them instead.
POSTERIORS: RecordType[np.ndarray | SparseRows] = RecordType(
    "posteriors", lambda reader: _read_record(reader, *_POSTERIOR_TYPES)
)
WAVE: RecordType[bytes] = RecordType("wave", _read_wave)
ANY: RecordType[Any] = RecordType("any", _read_any)


def encode_record(value: np.ndarray | SparseRows, text: bool = False, compression: int | None = None) -> bytes:
    """Serialise `value` as a binary or `text` record. `compression` is kaldiio's method number, for matrices."""
    if text:
        return _format_text_record(value).encode()
    if isinstance(value, SparseRows):
        is_used = value.weights != 0
        numbers = np.empty((len(is_used), 1 + 2 * is_used.shape[1]), "<i4")
        numbers[:, 0], numbers[:, 1::2] = is_used.sum(axis=1), value.classes
        numbers[:, 2::2] = value.weights.astype("<f4").view("<i4")
        is_written = np.column_stack([np.ones(len(is_used), bool), is_used.repeat(2, axis=1)])
        return _encode_sized_integers(len(is_used), numbers[is_written])
    if value.dtype.kind == "i":
        return _encode_sized_integers(len(value), value)
    if value.ndim == 2 and not value.size:
        value, compression = np.zeros((0, 0), np.float32), None  # the only empty matrix that Kaldi reads
    stream = io.BytesIO()
    write_array(stream, value, compression_method=compression)
    return stream.getvalue()


def _encode_sized_integers(count: int, numbers: np.ndarray) -> bytes:
    elements = np.empty(1 + len(numbers), _SIZED_INT32)
    elements["size"], elements["value"][0], elements["value"][1:] = 4, count, numbers
    return b"\0B" + elements.tobytes()


def _format_text_record(value: np.ndarray | SparseRows) -> str:
    if isinstance(value, SparseRows):
        frames = zip(value.classes.tolist(), value.weights.tolist(), strict=True)
        pairs = (
            "".join(f"{index} {weight:.9g} " for index, weight in zip(*frame, strict=True) if weight)
            for frame in frames
        )
        return "".join(f"[ {frame}] " for frame in pairs) + "\n"
    if value.dtype.kind == "i":
        return " ".join(map(str, value.tolist())) + "\n"
    number_format = "%.9g " if value.dtype == np.float32 else "%.17g "
    row_format = number_format * value.shape[-1]
    body = " " + row_format if value.ndim == 1 else ("\n  " + row_format) * len(value) or " "
    return f" [{body % tuple(value.ravel().tolist())}]\n"
