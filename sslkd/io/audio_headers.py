"""The length that an audio header declares. libsndfile reads a truncated file as a shorter one, with no error."""

import math
import re
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

from sslkd.errors import UserError

# Returns up to `size` bytes at `offset`, as `fetch(size, offset)`.
Fetch = Callable[[int, int], bytes]

_MAX_CHUNK_COUNT = 10_000
_MAX_PADDING_BYTES = 4096
_MAX_TAG_BYTES = 512
# A Xing header with all four fields (frames, bytes, seek table, quality), then the encoder's name.
_LAME_TAG = re.compile(rb"(?:Xing|Info)\0\0\0\x0f.{4}(.{4}).{104}(?:LAME|Lav[cf])", re.DOTALL)
_MAX_OGG_PAGE_BYTES = 65_307
# The RIFF header and a fmt chunk, without their sizes and the byte rate.
_WAV_FORMAT = struct.Struct("<4s4x8s4xHHI4xHH")
# Programs that stream audio cannot know its size, and write a number within 64 KiB of one of these.
_PLACEHOLDER_SIZES = (0x7F000000, 1 << 31, 1 << 32, 1 << 63, 1 << 64)


class SampleData(NamedTuple):
    """The position and the declared size, in bytes, of the samples of an uncompressed container."""

    offset: int
    size: int

    @property
    def has_known_size(self) -> bool:
        """Whether `size` is neither 0 nor a streaming encoder's placeholder."""
        return self.size > 0 and all(abs(self.size - placeholder) > 1 << 16 for placeholder in _PLACEHOLDER_SIZES)


class MpegHeader(NamedTuple):
    """The length information in the first frame of an MPEG stream."""

    has_frame_count: bool
    is_exact: bool
    """It has LAME's sample-exact length, and the file is neither truncated nor a concatenation."""


class _ChunkLayout(NamedTuple):
    first_offset: int
    data_id: bytes
    byte_order: Literal["little", "big"]
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    size_includes_header: bool = False


_WAV_LAYOUT = _ChunkLayout(12, b"data", "little")
_CHUNK_LAYOUTS = {
    b"RIFF": _WAV_LAYOUT,
    b"RF64": _WAV_LAYOUT,
    b"RIFX": _ChunkLayout(12, b"data", "big"),
    b"FORM": _ChunkLayout(12, b"SSND", "big"),
    b"caff": _ChunkLayout(8, b"data", "big", size_bytes=8, alignment=1),
    b"riff": _ChunkLayout(40, b"data", "little", id_bytes=16, size_bytes=8, alignment=8, size_includes_header=True),
}


def find_sample_data(head: bytes, fetch: Fetch) -> SampleData | None:
    """Parse a WAV, RF64, Wave64, AIFF, CAF, AU or SPHERE header. `head` is the file's first 4096 bytes."""
    if layout := _CHUNK_LAYOUTS.get(head[:4]):
        data = _find_data_chunk(head, fetch, layout)
        if data and head.startswith(b"RF64") and head[12:16] == b"ds64":
            return SampleData(data.offset, int.from_bytes(head[28:36], "little"))
        return data
    if head.startswith(b".snd"):
        return SampleData(int.from_bytes(head[4:8], "big"), int.from_bytes(head[8:12], "big"))
    if head.startswith(b"NIST_1A"):
        if b"shorten" in head[:1024]:
            raise UserError("is SPHERE compressed with shorten; read it through 'sph2pipe -f wav FILE |'")
        sizes = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -(?:i|s1) (\d{1,12})", head[:1024])
        if len(sizes) == 3:
            return SampleData(1024, math.prod(map(int, sizes)))
    return None


def _find_data_chunk(head: bytes, fetch: Fetch, layout: _ChunkLayout) -> SampleData | None:
    offset, header_size = layout.first_offset, layout.id_bytes + layout.size_bytes
    for _ in range(_MAX_CHUNK_COUNT):
        end = offset + header_size
        header = head[offset:end] if end <= len(head) else fetch(header_size, min(offset, 1 << 62))
        if len(header) < header_size:
            break
        size = int.from_bytes(header[layout.id_bytes :], layout.byte_order)
        size = max(size - header_size, 0) if layout.size_includes_header else size
        if header.startswith(layout.data_id):
            return SampleData(end, size)
        offset = end + size + -size % layout.alignment
    return None


def parse_pcm16_format(head: bytes) -> tuple[int, int] | None:
    """Return the sample rate and channel count of a WAV whose first chunk declares 16-bit PCM, or else None."""
    if len(head) < _WAV_FORMAT.size:
        return None
    riff, wave, format_tag, channel_count, sample_rate, frame_bytes, sample_bits = _WAV_FORMAT.unpack_from(head)
    is_pcm16 = (riff, wave, format_tag, frame_bytes, sample_bits) == (b"RIFF", b"WAVEfmt ", 1, 2 * channel_count, 16)
    return (sample_rate, channel_count) if is_pcm16 and channel_count and 1000 <= sample_rate <= 10**6 else None


def has_undeclared_samples(head: bytes, fetch: Fetch, data: SampleData, file_size: int, is_piped: bool) -> bool:
    """Return whether the samples of a WAV continue past its declared size, as when a recorder was interrupted."""
    end = data.offset + data.size
    if not head.startswith((b"RIFF", b"RF64")) or end + 8 >= file_size:
        return False
    is_within_riff = int.from_bytes(head[4:8], "little") + 8 > end + 1
    if data.size and not is_piped and (is_within_riff or file_size - end <= _MAX_PADDING_BYTES):
        return False
    # Only a chunk or a tag may follow the samples, after an optional pad byte.
    return not data.size or not re.match(rb"\0?(?:[A-Za-z0-9 _]{4}|ID3|TAG)", fetch(5, end))


def set_wav_size(content: bytes, data: SampleData) -> bytes:
    """Return a WAV or RF64 file whose header declares all the bytes from `data.offset` on as samples."""
    header, size = bytearray(content[: data.offset]), len(content) - data.offset
    fields = ((20, 8, len(content) - 8), (28, 8, size))
    if content.startswith(b"RIFF"):
        fields = ((4, 4, len(content) - 8), (data.offset - 4, 4, size))
    for offset, width, value in fields:
        header[offset : offset + width] = value.to_bytes(width, "little")
    return b"".join([header, memoryview(content)[data.offset :]])


def read_mpeg_header(head: bytes, fetch: Fetch, file_size: int) -> MpegHeader | None:
    """Parse the first frame of an MP3 or AAC stream, after an ID3v2 tag, whose size has 7 bits per byte."""
    frame, offset = head[:200], 0
    if head.startswith(b"ID3"):
        offset = 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(head[6:10])))
        frame = fetch(200, offset)
    if not re.match(rb"\xff[\xe2-\xfd]", frame):
        return None
    lame_tag = _LAME_TAG.search(frame)
    is_exact = lame_tag is not None and 0 <= file_size - offset - int.from_bytes(lame_tag[1], "big") <= _MAX_TAG_BYTES
    return MpegHeader(bool(re.search(rb"(?:Xing|Info)\0\0\0|VBRI", frame)), is_exact)


def read_last_ogg_page(fetch: Fetch, file_size: int) -> bytes:
    """Return an Ogg file's last page. It is an error unless that is complete and ends a stream (RFC 3533)."""
    tail = fetch(_MAX_OGG_PAGE_BYTES, max(file_size - _MAX_OGG_PAGE_BYTES, 0))
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise create_truncation_error()
    return page


def is_chained_ogg(head: bytes, last_page: bytes) -> bool:
    """Return whether an Ogg file's last page has another stream serial number than its first."""
    return last_page[14:18] != head[14:18]


def create_truncation_error() -> UserError:
    """Return the error for audio that is shorter than its header declares."""
    return UserError("the audio is truncated: it is shorter than its header declares; copy it again")
