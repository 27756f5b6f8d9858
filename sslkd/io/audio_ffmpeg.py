"""Decoding with FFmpeg's libraries (PyAV), for the formats that libsndfile reads partly or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO

import av
import numpy as np
from av.container import InputContainer

from sslkd.errors import UserError, format_error
from sslkd.io.audio_headers import create_truncation_error

# Playlists and other formats that refer to further files or URLs are not among these.
_OPTIONS = {"format_whitelist": "mp3,aac,mov,matroska,asf,ogg,flac,wav"}
_MAX_MEMORY_BYTES = 1 << 27
_MAX_MISSING_SECONDS = 0.15
# MPEG streams may contain tags and damaged frames, at which a decoder resynchronizes.
_MAX_INVALID_PACKET_FRACTION, _MAX_INVALID_PACKET_COUNT = 0.01, 4


class FfmpegDecoder:
    """The first audio stream of a file. Seeking in these formats is inexact, so random access decodes it all once."""

    is_high_resolution = False

    def __init__(self, stream: IO[bytes], has_frame_count: bool, block_frames: int, max_seconds: float) -> None:
        """`has_frame_count` says that an MP3 has a Xing or VBRI header, so that its duration is not an estimate."""
        self._stream, self._block_frames, self._max_seconds = stream, block_frames, max_seconds
        self._samples = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        with self._open_container() as container:
            audio, formats = container.streams.audio[0], container.format.name.split(",")
            self.sample_rate = audio.codec_context.sample_rate
            self.channel_count = audio.codec_context.layout.nb_channels
            self._is_mpeg = formats[0] in ("mp3", "aac", "wav")
            self._declared_seconds = 0.0
            if audio.duration and audio.time_base and (has_frame_count or formats[0] in ("mov", "flac")):
                self._declared_seconds = float(audio.duration * audio.time_base)
            elif formats[0] == "matroska" and len(container.streams) == 1 and container.duration:
                self._declared_seconds = (container.duration - (container.start_time or 0)) / av.time_base
        if not (self.sample_rate and self.channel_count):
            raise UserError("not readable as audio (no decodable frame); replace it")

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        self._stream.seek(0)
        options = _OPTIONS | ({"ignore_length": "1"} if self._stream.read(4) == b"RIFF" else {})
        self._stream.seek(0)
        try:
            with av.open(self._stream, "r", container_options=options) as container:
                if not container.streams.audio or not container.streams.audio[0].codec_context:
                    raise UserError("has no audio stream that FFmpeg decodes; replace it")
                yield container
        except av.FFmpegError as error:
            raise UserError(f"not readable as audio ({error.strerror or format_error(error)}); replace it") from None

    def _decode_frames(self) -> Iterator[np.ndarray]:
        """Yield [channel, frame] arrays. An invalid packet between valid ones becomes silence, to keep the timeline."""
        converter = av.AudioResampler(format="fltp")
        packet_count = invalid_count = pending_count = frame_size = 0
        with self._open_container() as container:
            for packet in container.demux(container.streams.audio[0]):
                packet_count += 1
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    if not self._is_mpeg:
                        raise
                    pending_count += 1
                    continue
                for frame in frames:
                    if (frame.sample_rate, frame.layout.nb_channels) != (self.sample_rate, self.channel_count):
                        raise UserError("its sample rate or channel count changes; convert it to WAV or FLAC")
                    if pending_count:
                        yield np.zeros((self.channel_count, pending_count * frame_size), np.float32)
                    invalid_count, pending_count, frame_size = invalid_count + pending_count, 0, frame.samples
                    yield from (converted.to_ndarray() for converted in converter.resample(frame))
        if invalid_count > max(_MAX_INVALID_PACKET_COUNT, _MAX_INVALID_PACKET_FRACTION * packet_count):
            raise UserError(f"is damaged: {invalid_count} of {packet_count} packets are invalid; copy it again")

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yield all samples as float32 [frame, channel] blocks, with full scale at 1."""
        parts, frame_count, yielded_count = [], 0, 0
        for part in self._decode_frames():
            parts.append(part)
            frame_count += part.shape[1]
            if frame_count > self._max_seconds * self.sample_rate:
                raise UserError(f"is longer than the limit of {self._max_seconds / 3600:g} hours; split it")
            if frame_count - yielded_count >= self._block_frames:
                yield np.concatenate(parts, axis=1).T
                parts, yielded_count = [], frame_count
        if frame_count / self.sample_rate < self._declared_seconds - _MAX_MISSING_SECONDS:
            raise create_truncation_error()
        if parts:
            yield np.concatenate(parts, axis=1).T

    @cached_property
    def frame_count(self) -> int:
        """The number of samples per channel. The first access decodes the stream into a temporary file."""
        self._samples.seek(0)
        try:
            byte_count = sum(self._samples.write(block.tobytes()) for block in self.read_blocks())
        except OSError as error:
            raise UserError(
                f"decoding it into {tempfile.gettempdir()} failed ({format_error(error)}); set TMPDIR"
            ) from None
        return byte_count // (4 * self.channel_count)

    def read_frames(self, start_frame: int, frame_count: int) -> np.ndarray:
        """Return up to `frame_count` frames from `start_frame`, as float32 [frame, channel]."""
        self._samples.seek(min(start_frame, self.frame_count) * 4 * self.channel_count)
        content = self._samples.read(frame_count * 4 * self.channel_count)
        return np.frombuffer(content, np.float32).reshape(-1, self.channel_count)

    def close(self) -> None:
        """Release the file and the decoded samples."""
        self._samples.close()
        self._stream.close()
