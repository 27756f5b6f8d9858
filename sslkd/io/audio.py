"""Audio from files, commands and archives, on Kaldi's 16-bit scale. Every command reads audio through this module."""

import io
import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import soundfile

from sslkd.errors import UserError, format_error
from sslkd.io import audio_headers as headers
from sslkd.io.records import WAVE
from sslkd.io.specifiers import Location
from sslkd.io.streams import ByteReader, PositionalFile, open_input

log = logging.getLogger(__name__)

# A 16 kHz 16-bit WAV of this duration is just below the format's limit of 4 GiB.
MAX_HOURS = 36
# As Kaldi's extract-segments: an end time may exceed the recording's duration by this much, to allow for rounding.
MAX_OVERSHOOT_SECONDS = 0.5
_BLOCK_FRAMES = 1 << 18
# `_Pcm16Decoder` briefly holds two copies of the samples, so larger files are left to libsndfile.
_MAX_PCM16_BYTES = 1 << 27
# Some encoders count the header or a last partial block in the size of the samples.
_MAX_MISSING_BYTES = 1024
# A command that decodes or time-scales audio writes an estimate of the size, which it cannot correct in a pipe.
_MAX_MISSING_FRACTION = 0.1
# libsndfile's frame count of a FLAC stream whose STREAMINFO has none.
_UNKNOWN_FRAME_COUNT = (1 << 63) - 1
# MP4, Matroska, ASF; and Ogg and FLAC, of which libsndfile lacks some codecs and sample sizes.
_FFMPEG_SIGNATURE = re.compile(
    rb"....(?:ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|0&\xb2u|OggS.{24}\x7fFLAC|fLaC|ID3", re.DOTALL
)


class Waveform(NamedTuple):
    """Mono samples on the 16-bit scale, and their sample rate in Hz."""

    samples: np.ndarray
    sample_rate: int


class _Decoder(Protocol):
    """A source of samples [frame, channel]: int16, or float32 with full scale at 1."""

    sample_rate: int
    channel_count: int
    is_high_resolution: bool

    @property
    def frame_count(self) -> int: ...
    def read_frames(self, start_frame: int, frame_count: int) -> np.ndarray: ...
    def read_blocks(self) -> Iterator[np.ndarray]: ...
    def close(self) -> None: ...


class _Pcm16Decoder:
    """The fast path for complete 16-bit WAV files, which libsndfile takes longer to open than to read."""

    is_high_resolution = False

    def __init__(self, fetch: headers.Fetch, data: headers.SampleData, sample_rate: int, channel_count: int) -> None:
        self._fetch, self._offset, self._frame_bytes = fetch, data.offset, 2 * channel_count
        self.sample_rate, self.channel_count = sample_rate, channel_count
        self.frame_count = data.size // self._frame_bytes

    def read_frames(self, start_frame: int, frame_count: int) -> np.ndarray:
        """Return up to `frame_count` frames from `start_frame`, as int16."""
        size = min(frame_count, self.frame_count - start_frame) * self._frame_bytes
        content = self._fetch(size, self._offset + start_frame * self._frame_bytes)
        if len(content) < size:
            raise headers.create_truncation_error()
        return np.frombuffer(bytearray(content), "<i2").reshape(-1, self.channel_count)

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yield all samples as float32 blocks."""
        for start_frame in range(0, self.frame_count, _BLOCK_FRAMES):
            yield self.read_frames(start_frame, _BLOCK_FRAMES) / np.float32(32768)

    def close(self) -> None:
        """Release the file, which `fetch` keeps open."""
        del self._fetch


class _SndfileDecoder(soundfile.SoundFile):
    def __init__(self, file: str | io.BytesIO) -> None:
        super().__init__(file)
        self.sample_rate, self.channel_count = self.samplerate, self.channels
        self._subtype, self._position = self.subtype, 0
        self.is_mpeg = self._subtype.startswith("MPEG")
        self.is_high_resolution = self._subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")

    def seekable(self) -> bool:
        """Stop `read` from seeking after each call, which fails at the end of a FLAC stream of unknown length."""
        return False

    @cached_property
    def frame_count(self) -> int:
        """The number of samples per channel. If the header has none, this decodes the file."""
        return self.frames if self.frames != _UNKNOWN_FRAME_COUNT else sum(map(len, self.read_blocks()))

    def _read_at(self, start_frame: int, frame_count: int, dtype: str) -> np.ndarray:
        try:
            if start_frame != self._position:
                # An MP3 frame depends on the bit reservoir of earlier frames, so decoding starts a second early.
                preroll = min(start_frame, self.sample_rate) if self.is_mpeg else 0
                self.seek(start_frame - preroll)
                self.read(preroll, dtype)
            samples = self.read(frame_count, dtype, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise UserError(f"the audio is damaged or truncated ({error.error_string}); copy it again") from None
        self._position = start_frame + len(samples)
        return samples

    def read_frames(self, start_frame: int, frame_count: int) -> np.ndarray:
        """Return up to `frame_count` frames from `start_frame`, as int16 if the file is 16-bit PCM."""
        return self._read_at(start_frame, frame_count, "int16" if self._subtype == "PCM_16" else "float32")

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yield all samples as float32 blocks."""
        is_length_known, position = self.frames != _UNKNOWN_FRAME_COUNT, 0
        while len(block := self._read_at(position, min(_BLOCK_FRAMES, self.frames - position), "float32")):
            position += len(block)
            _check_duration((self.frames if is_length_known else position) / self.sample_rate, "split it")
            yield block
        if is_length_known and position < self.frames:
            raise headers.create_truncation_error()


class Recording:
    """An open audio file."""

    def __init__(self, decoder: _Decoder) -> None:
        self._decoder = decoder
        self.sample_rate, self.channel_count = decoder.sample_rate, decoder.channel_count
        # Samples of more than 16 bits can lie far below or above the range of 16-bit audio.
        self.is_high_resolution = decoder.is_high_resolution

    @property
    def duration_seconds(self) -> float:
        """The exact duration. If the header has none, this decodes the file."""
        return self._decoder.frame_count / self.sample_rate

    def read(self, channel: int = -1, start: float = 0.0, end: float = -1.0) -> Waveform:
        """Read one `channel` (-1 requires mono) from `start` to `end`, in seconds (-1 is the end of the recording)."""
        decoder, sample_rate = self._decoder, self.sample_rate
        if channel >= decoder.channel_count or (channel < 0 and decoder.channel_count > 1):
            raise UserError(f"has {decoder.channel_count} channel(s); choose one with --channel (0 is the first)")
        frame_count = decoder.frame_count
        start_frame = int(start * sample_rate + 0.5)
        end_frame = frame_count if end < 0 else int(end * sample_rate + 0.5)
        if start_frame >= max(frame_count, 1) or end_frame > frame_count + MAX_OVERSHOOT_SECONDS * sample_rate:
            raise UserError(f"the segment {start:g} to {end:g} s is outside its {self.duration_seconds:g} s of audio")
        read_count = min(end_frame, frame_count) - start_frame
        _check_duration(read_count / sample_rate, "split it with a segments file")
        samples = decoder.read_frames(start_frame, read_count)[:, max(channel, 0)]
        if len(samples) < read_count:
            raise headers.create_truncation_error()
        if samples.dtype != np.int16:
            samples = _check_finite(samples) * np.float32(32768)
        return Waveform(samples, sample_rate)

    def iterate_blocks(self, channel: int = -1) -> Iterator[np.ndarray]:
        """Yield blocks of one `channel` (-1 is the mean of all), with full scale at 1. The last block is empty."""
        channel_count = self._decoder.channel_count
        if channel >= channel_count:
            raise UserError(f"has no channel {channel}, only {channel_count} (0 is the first)")
        weights = np.eye(channel_count)[channel] if channel >= 0 else np.full(channel_count, 1 / channel_count)
        for block in self._decoder.read_blocks():
            yield _check_finite(block @ weights.astype(np.float32))
        yield np.zeros(0, np.float32)


def _check_duration(seconds: float, remedy: str) -> None:
    if seconds > MAX_HOURS * 3600:
        raise UserError(f"is damaged, or longer than the limit of {MAX_HOURS} hours; {remedy}")


def _check_finite(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise UserError("has NaN or Inf samples; replace it")
    return samples


@contextmanager
def open_recording(source: Location | bytes) -> Iterator[Recording]:
    """Open `source`, which is a wav.scp entry or the bytes of a WAV record in an archive."""
    try:
        decoder = _open_source(source)
    except soundfile.LibsndfileError as error:
        raise UserError(f"not readable as audio ({error.error_string}); replace it, or decode it in a pipe") from None
    except OSError as error:
        raise UserError(error.strerror or format_error(error)) from None
    with closing(decoder):
        yield Recording(decoder)


def is_audio(location: Location) -> bool:
    """Return whether `location` can be opened as audio."""
    try:
        with open_recording(location):
            return True
    except UserError:
        return False


def _open_source(source: Location | bytes) -> _Decoder:
    if isinstance(source, bytes):
        return _open_bytes(source)
    if not source.is_file:
        with open_input(source.source) as stream:
            content = stream.read()
        return _open_bytes(content, source.source)
    file = PositionalFile(os.open(source.source, os.O_RDONLY))
    if source.offset:
        return _open_bytes(WAVE.read(ByteReader(file.fetch, source.offset)))
    return _open_decoder(source.source, file.fetch, os.fstat(file.descriptor).st_size)


def _open_bytes(content: bytes, command: str | None = None) -> _Decoder:
    return _open_decoder(
        io.BytesIO(content), lambda size, offset: content[offset : offset + size], len(content), command
    )


def _open_decoder(file: str | io.BytesIO, fetch: headers.Fetch, size: int, command: str | None = None) -> _Decoder:
    """Check the declared length, and select the library from the content."""
    head = fetch(4096, 0)
    if data := headers.find_sample_data(head, fetch):
        _check_size(data, size, command)
        if head.startswith(b"RIFF") and size >= 1 << 32:  # its 32-bit sizes have overflowed
            return _open_ffmpeg(file)
        if headers.has_undeclared_samples(head, fetch, data, size, is_piped=bool(command)):
            file = io.BytesIO(headers.set_wav_size(ByteReader(fetch).read(size), data))
        elif 0 < data.size <= min(size - data.offset, _MAX_PCM16_BYTES) and (pcm := headers.parse_pcm16_format(head)):
            return _Pcm16Decoder(fetch, data, *pcm)
    mpeg = headers.read_mpeg_header(head, fetch, size)
    is_chained = head.startswith(b"OggS") and headers.is_chained_ogg(head, headers.read_last_ogg_page(fetch, size))
    # libsndfile stops at an MP3's estimated length, and at the end of the first stream of a chained Ogg file.
    if (mpeg and not mpeg.is_exact) or is_chained:
        return _open_ffmpeg(file, bool(mpeg and mpeg.has_frame_count))
    try:
        decoder = _SndfileDecoder(file)
    except soundfile.LibsndfileError:
        if not (mpeg or _FFMPEG_SIGNATURE.match(head)):
            raise
        return _open_ffmpeg(file)
    if decoder.is_mpeg and not mpeg:  # in a WAV container, or after padding
        decoder.close()
        return _open_ffmpeg(file)
    return decoder


def _check_size(data: headers.SampleData, file_size: int, command: str | None) -> None:
    missing_bytes = data.offset + data.size - file_size
    if missing_bytes > min(_MAX_MISSING_BYTES, _MAX_MISSING_FRACTION * data.size) and data.has_known_size:
        if not command or missing_bytes > _MAX_MISSING_FRACTION * data.size:
            raise headers.create_truncation_error()
        log.warning("'%s' wrote %d bytes fewer than the %d in its header", command, missing_bytes, data.size)


def _open_ffmpeg(file: str | io.BytesIO, has_frame_count: bool = False) -> _Decoder:
    try:
        from sslkd.io.audio_ffmpeg import FfmpegDecoder
    except ImportError:
        raise UserError("its format needs PyAV; run 'pip install av', or convert it to WAV or FLAC") from None
    stream = open(file, "rb") if isinstance(file, str) else file  # noqa: SIM115
    try:
        return FfmpegDecoder(stream, has_frame_count, _BLOCK_FRAMES, MAX_HOURS * 3600)
    except BaseException:
        stream.close()
        raise
