"""Checksums of file content, which stay valid when a file is copied."""

import os
import zlib
from pathlib import Path

from sslkd.io.scope import suspend_read_tracking

_BLOCK_BYTES, _SAMPLED_BLOCK_COUNT = 4096, 64


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of the entire file."""
    checksum = 0
    with suspend_read_tracking(), open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def compute_sampled_checksum(path: Path) -> int:
    """Return the CRC-32 of 64 evenly spaced blocks of 4 KiB, which cover all of a file of up to 256 KiB."""
    checksum = 0
    with suspend_read_tracking(), open(path, "rb", buffering=0) as stream:
        last_offset = max(0, os.fstat(stream.fileno()).st_size - _BLOCK_BYTES)
        offsets = {last_offset * index // (_SAMPLED_BLOCK_COUNT - 1) for index in range(_SAMPLED_BLOCK_COUNT)}
        for offset in sorted(offsets):
            checksum = zlib.crc32(os.pread(stream.fileno(), _BLOCK_BYTES, offset), checksum)
    return checksum
