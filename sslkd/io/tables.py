"""Reading Kaldi tables, sequentially or by key."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from sslkd.errors import ErrorHandler, UserError, format_error, format_truncated_list, prefix_errors, raise_error
from sslkd.io.atomic import annotate_write_errors
from sslkd.io.description import get_row_description, read_description
from sslkd.io.fingerprint import fingerprint_sources
from sslkd.io.records import (
    HEADER_BYTES,
    MATRIX,
    POSTERIORS,
    RecordType,
    SparseRows,
    check_finite,
    parse_binary_header,
    read_uncompressed_matrix,
)
from sslkd.io.scope import register_input
from sslkd.io.specifiers import Location, is_input_file, parse_location, parse_rspecifier
from sslkd.io.streams import ByteReader, PositionalFile, open_input, read_input_lines
from sslkd.io.textfile import parse_keyed_lines

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_KEY_BYTES = 1024
# Kaldi's subsegment scripts round up, so its reader lets a row range exceed the row count by this much.
_MAX_ROW_OVERSHOOT = 3
_KEY = re.compile(rb"([^\s\0]+)([ \t]|(?=[\r\n])|\Z)")


def read_scp(source: str, on_error: ErrorHandler = raise_error) -> dict[str, Location]:
    """Return an scp's locations by key, and register their files as inputs."""
    locations = parse_keyed_lines(read_input_lines(source), lambda line: parse_location(line.value), on_error)
    if os.path.isfile(source):
        register_input(source, is_script=True)
    else:  # a pipe cannot be read again
        for location in locations.values():
            register_input(location.source)
    return locations


def read_object(source: str, record_type: RecordType[T]) -> T:
    """Read a file that contains one record and no key, such as global CMVN statistics."""
    with prefix_errors(source), open_input(source) as stream:
        return record_type.read(ByteReader.from_stream(stream))


def count_rows(value: Any) -> int:
    """Return the number of rows of an array or a `SparseRows`."""
    return len(value.classes if isinstance(value, SparseRows) else value)


class Table(Generic[T]):
    """A Kaldi table. Iteration streams the records; random access indexes an archive, spooling a pipe to disk."""

    def __init__(self, rspecifier: str, record_type: RecordType[T]) -> None:
        self.specifier = parse_rspecifier(rspecifier)
        self.name = self.specifier.source
        register_input(self.name, self.specifier.is_script)
        self.record_type = record_type
        self._spool: PositionalFile | None = None
        self._get_file = lru_cache(maxsize=128)(self._open_file)
        self._expects_matrices = record_type in (MATRIX, POSTERIORS)

    @cached_property
    def locations(self) -> dict[str, Location]:
        """The location of each record, by key, in table order."""
        locations = read_scp(self.name) if self.specifier.is_script else self._index_archive()
        if self.specifier.is_script and self.specifier.permissive:
            unreadable_keys = [key for key, location in locations.items() if not self._is_readable(key, location)]
            log.warning("%s: skipped %d of %d entries", self.name, len(unreadable_keys), len(locations))
            for key in unreadable_keys:
                del locations[key]
        if not locations:
            raise self._make_empty_error()
        return locations

    @cached_property
    def archive_paths(self) -> list[str]:
        """The paths of the files that contain the records."""
        if not self.specifier.is_script:
            return [self.name] if is_input_file(self.name) else []
        return list(dict.fromkeys(location.source for location in self.locations.values() if location.is_file))

    @cached_property
    def description(self) -> dict[str, Any]:
        """The description that all the table's archives share; empty if one of them has none."""
        descriptions = {
            path: description for path in self.archive_paths if (description := read_description(Path(path)))
        }
        first_path, first_description = next(iter(descriptions.items()), ("", {}))
        for path, description in descriptions.items():
            if description != first_description:
                raise UserError(f"{self.name}: {first_path} and {path} have different classes or settings")
        if len(descriptions) < len(self.archive_paths):
            return {}
        if self.specifier.is_script and any(location.columns for location in self.locations.values()):
            return get_row_description(first_description)
        return first_description

    def compute_fingerprint(self) -> str:
        """Return a digest that changes whenever the records may have changed."""
        digest = hashlib.sha256(repr(self.locations).encode())
        offset = 0
        while self._spool and (block := self._spool.fetch(1 << 20, offset)):
            digest.update(block)
            offset += len(block)
        if not self._spool:
            digest.update(fingerprint_sources(location.source for location in self.locations.values()).encode())
        return digest.hexdigest()

    def __contains__(self, key: str) -> bool:
        return key in self.locations

    def __getitem__(self, key: str) -> T:
        return self.read(key)

    def __iter__(self) -> Iterator[tuple[str, T]]:
        if self.specifier.is_script or "locations" in self.__dict__:
            return zip(self.locations, map(self.read, self.locations), strict=True)
        return self._stream_records()

    def _stream_records(self) -> Iterator[tuple[str, T]]:
        with open_input(self.name) as stream:
            for key, _, value in self._scan_archive(ByteReader.from_stream(stream)):
                yield key, value

    def read(self, key: str, rows: slice | None = None) -> T:
        """Return the record `key`, or only its `rows`."""
        location = self.locations.get(key)
        if location is None:
            raise UserError(f"{self.name}: has no entry for '{key}'")
        source, offset, row_range, column_range = location
        try:
            if self._expects_matrices and not (row_range or column_range) and (file := self._get_file(source)):
                matrix: Any = read_uncompressed_matrix(file.descriptor, offset, rows)
                if matrix is not None:
                    return cast(T, check_finite(matrix) if self.record_type is MATRIX else matrix)
            value: Any = self._load_record(location)
        except (UserError, OSError) as error:
            raise self._make_read_error(key, location, error) from None
        if rows:
            value = SparseRows(*(part[rows] for part in value)) if isinstance(value, SparseRows) else value[rows]
        return value

    def probe_rows(self, key: str) -> tuple[int, bool]:
        """Return the row count of `key` and whether rows can be read separately, from its header if possible."""
        location = self.locations[key]
        try:
            file = None if location.rows or location.columns else self._get_file(location.source)
            header = parse_binary_header(file.fetch(HEADER_BYTES, location.offset)) if file else None
        except (UserError, OSError) as error:
            raise self._make_read_error(key, location, error) from None
        return (header.row_count, header.uncompressed_dtype is not None) if header else (count_rows(self[key]), False)

    def subsample_keys(self, keys: Iterable[str], max_rows: int) -> list[str]:
        """Return every nth of `keys`, so that their records have at most about `max_rows` rows in total."""
        keys = list(keys)
        return keys[:: 1 + sum(self.probe_rows(key)[0] for key in keys) // max_rows]

    def _open_file(self, source: str) -> PositionalFile | None:
        """Open `source` for random access. Return None for a command or standard input."""
        return self._spool or (PositionalFile(os.open(source, os.O_RDONLY)) if is_input_file(source) else None)

    def _load_record(self, location: Location) -> T:
        if file := self._get_file(location.source):
            value = self.record_type.read(ByteReader(file.fetch, location.offset))
        else:
            with open_input(location.source) as stream:
                value = self.record_type.read(ByteReader.from_stream(stream))
        return _apply_range(value, location) if location.rows or location.columns else value

    def _is_readable(self, key: str, location: Location) -> bool:
        try:
            self._load_record(location)
        except (UserError, OSError) as error:
            log.warning("%s: skipping '%s': %s", self.name, key, format_error(error))
            return False
        return True

    def _make_read_error(self, key: str, location: Location, error: Exception) -> UserError:
        if os.path.isfile(location.source) and location.offset >= (size := os.path.getsize(location.source)):
            offsets = {name: entry.offset for name, entry in self.locations.items() if entry.source == location.source}
            key_list = format_truncated_list([name for name, offset in offsets.items() if offset >= size])
            return UserError(f"{self.name}: {location.source} ends at byte {size}, without {key_list}; write it again")
        position = f" ({location.source}, offset {location.offset})" if isinstance(error, UserError) else ""
        return UserError(f"{self.name}: key '{key}'{position if location.is_file else ''}: {format_error(error)}")

    def _index_archive(self) -> dict[str, Location]:
        if not os.path.isfile(self.name):
            with (
                annotate_write_errors(f"{tempfile.gettempdir()} ($TMPDIR)"),
                tempfile.TemporaryFile() as spool,
                open_input(self.name) as stream,
            ):
                shutil.copyfileobj(stream, spool)
                self._spool = PositionalFile(os.dup(spool.fileno()))
        file = self._get_file(self.name)
        assert file
        reader = ByteReader(file.fetch)
        return {key: Location(self.name, offset) for key, offset, _ in self._scan_archive(reader)}

    def _scan_archive(self, reader: ByteReader) -> Iterator[tuple[str, int, T]]:
        seen_keys: set[str] = set()
        if reader.peek(len(BOM_UTF8)) == BOM_UTF8:
            reader.skip(len(BOM_UTF8))
        while True:
            key, offset = None, reader.offset
            try:
                if (key := _read_key(reader)) is None:
                    break
                offset = reader.offset
                value = self.record_type.read(reader)
            except UserError as error:
                message = f"{self.name}: {f'key {key!r} at ' if key else ''}offset {offset}: {error}"
                if not self.specifier.permissive:
                    raise UserError(message) from None
                log.warning("%s; skipped the rest of the archive", message)
                break
            if key in seen_keys:
                raise UserError(f"{self.name}: duplicate key '{key}' at offset {offset}; remove one")
            seen_keys.add(key)
            yield key, offset, value
        if not seen_keys:
            raise self._make_empty_error()

    def _make_empty_error(self) -> UserError:
        return UserError(f"{self.name}: the table is empty")


class _Reader(Protocol):
    table: Table


R = TypeVar("R", bound=_Reader)


def select_reader_by_coverage(readers: Iterable[R], keys: Collection[str]) -> R:
    """Return the reader whose table contains the largest number of `keys`."""
    return max(readers, key=lambda reader: sum(key in reader.table for key in keys))


def _read_key(reader: ByteReader) -> str | None:
    while (head := reader.peek(MAX_KEY_BYTES + 1))[:1].isspace():
        reader.skip(len(head) - len(head.lstrip()))
    if not head:
        return None
    match = _KEY.match(head)
    try:
        if not match or len(match[1]) > MAX_KEY_BYTES:
            raise UnicodeError
        reader.skip(match.end())
        return match[1].decode()
    except UnicodeError:
        raise UserError(f"expected a key of at most {MAX_KEY_BYTES} bytes of UTF-8; is this an archive?") from None


def _apply_range(value: Any, location: Location) -> Any:
    if not isinstance(value, np.ndarray) or (location.columns and value.ndim < 2):
        raise UserError("this type of record cannot be read with that range")
    rows, columns = location.rows or slice(0, len(value)), location.columns
    if (
        rows.start >= len(value)
        or rows.stop > len(value) + _MAX_ROW_OVERSHOOT
        or (columns and columns.stop > value.shape[1])
    ):
        raise UserError(f"the range is outside the record's {' x '.join(map(str, value.shape))} values")
    if rows.stop > len(value):
        log.warning("%s: the range ends at row %d, but there are %d rows", location.source, rows.stop - 1, len(value))
    return value[rows, columns] if columns else value[rows]
