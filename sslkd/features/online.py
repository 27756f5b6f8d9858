"""Streaming (online) feature extraction, from audio that arrives in chunks."""

from collections.abc import Iterator
from dataclasses import replace
from io import BufferedIOBase
from typing import BinaryIO, cast

import numpy as np

from sslkd.errors import UserError
from sslkd.features.cmvn import CausalNormalizer
from sslkd.features.context import DELTA_WINDOW, apply_context_pipeline
from sslkd.features.options import PostprocessOptions, SpectrumOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.io.audio import Waveform

_READ_BYTES = 1 << 16


def read_sample_chunks(audio: BinaryIO) -> Iterator[np.ndarray]:
    """Yield the 16-bit little-endian samples of `audio` as soon as they arrive. A read may end inside a sample."""
    buffered = b""
    while chunk := cast(BufferedIOBase, audio).read1(_READ_BYTES):
        buffered += chunk
        samples = np.frombuffer(buffered, "<i2", count=len(buffered) // 2)
        buffered = buffered[samples.nbytes :]
        yield samples


def check_samples(samples: np.ndarray) -> None:
    """Raise UserError unless `samples` is a vector of finite values."""
    if np.ndim(samples) != 1 or not np.isfinite(samples).all():
        raise UserError("expected one channel of finite samples")


class OnlineFeatureExtractor:
    """The streaming feature pipeline: spectral features, causal CMVN, deltas, splicing and an optional transform."""

    def __init__(
        self, spectrum: SpectrumOptions, postprocess: PostprocessOptions, transform: np.ndarray | None = None
    ) -> None:
        if postprocess.cmvn not in ("causal", "none"):
            raise UserError(
                f"streaming requires features.cmvn=causal or none, "
                f"but the model has features.cmvn={postprocess.cmvn}; retrain with features.cmvn=causal"
            )
        if not spectrum.snip_edges or spectrum.subtract_mean or spectrum.window_shift > spectrum.window_size:
            raise UserError("streaming requires snip-edges=true, subtract-mean=false and frame-shift <= frame-length")
        self._spectrum_options = spectrum
        self._postprocess_options = postprocess
        self._transform = transform
        # `accept_samples` dithers each sample once, although the extractor may read it in several calls.
        self._extractor = FeatureExtractor(replace(spectrum, dither=0))
        self._dither_rng = np.random.default_rng(0)
        self._apply_cmvn = (
            CausalNormalizer(postprocess.norm_vars) if postprocess.cmvn == "causal" else lambda feats: feats
        )
        self._context_frames = postprocess.deltas * DELTA_WINDOW + postprocess.splice
        self._sample_buffer = np.zeros(0, np.float32)
        # The first `_emitted_count` frames were already returned, and are the left context of the pending ones.
        self._frame_buffer: list[np.ndarray] = []
        self._emitted_count = 0
        self.sample_rate = round(spectrum.sample_frequency)
        self.frame_shift = spectrum.timing["shift"]
        self.latency = spectrum.timing["first_centre"] + self._context_frames * self.frame_shift

    def accept_samples(self, samples: np.ndarray) -> np.ndarray:
        """Append mono `samples`, and return the new features [frame, dimension] whose right context is complete."""
        check_samples(samples)
        dither = self._spectrum_options.dither * self._dither_rng.standard_normal(len(samples))
        self._sample_buffer = np.concatenate([self._sample_buffer, samples + dither], dtype=np.float32)
        feats = self._extractor(Waveform(self._sample_buffer, self.sample_rate))
        if len(feats):
            self._sample_buffer = self._sample_buffer[len(feats) * self._spectrum_options.window_shift :]
            self._frame_buffer.extend(self._apply_cmvn(feats))
        return self._emit_frames(len(self._frame_buffer) - self._context_frames)

    def flush_frames(self) -> np.ndarray:
        """Return the remaining features [frame, dimension] at the end of the stream."""
        return self._emit_frames(len(self._frame_buffer))

    def _emit_frames(self, end: int) -> np.ndarray:
        """Return the pending features before buffer index `end`, and retain only the left context of later frames."""
        if end <= self._emitted_count:
            return np.zeros((0, 0), np.float32)
        buffered_feats = apply_context_pipeline(
            np.array(self._frame_buffer), self._postprocess_options, self._transform
        )
        feats = buffered_feats[self._emitted_count : end]
        self._emitted_count = min(end, self._context_frames)
        del self._frame_buffer[: end - self._emitted_count]
        return feats
