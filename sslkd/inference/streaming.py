"""Posteriors for live audio. Chunks of any size give the same result."""

from typing import BinaryIO, cast

import numpy as np
import torch

from sslkd.data.posteriors import LOG_FLOOR
from sslkd.features.online import OnlineFeatureExtractor, read_sample_chunks
from sslkd.models.bodies import StreamingBody
from sslkd.models.network import Network


class PosteriorStream:
    """The state of one speaker's stream. Samples are mono, on the 16-bit scale, at `sample_rate` Hz."""

    def __init__(self, extractor: OnlineFeatureExtractor, network: Network) -> None:
        self._extractor, self._network = extractor, network
        self._body = cast(StreamingBody, network.bodies[0])
        self._state = self._body.create_state(1)
        self._steps_to_skip = network.look_ahead
        self._last_frame = self._pending_frames = np.zeros((0, len(network.mean)), np.float32)
        self.sample_rate = extractor.sample_rate
        future_frames = (network.look_ahead + 1) * network.subsampling - 1
        self.latency = extractor.latency + future_frames * extractor.frame_shift
        """Seconds of audio after a frame's centre that its posteriors depend on."""

    def accept_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return the log-posteriors [frame, class] of the frames that `samples` complete."""
        return self._forward_chunk(self._extractor.accept_samples(samples))

    def flush_frames(self) -> np.ndarray:
        """Return the log-posteriors [frame, class] of the remaining frames, at the end of the stream."""
        log_probs = self._forward_chunk(self._extractor.flush_frames())
        subsampling = self._network.subsampling
        padding_frames = -len(self._pending_frames) % subsampling + self._network.look_ahead * subsampling
        padding = self._last_frame.repeat(padding_frames, axis=0)
        return np.concatenate([log_probs, self._forward_chunk(padding)])

    @torch.inference_mode()
    def _forward_chunk(self, feats: np.ndarray) -> np.ndarray:
        network = self._network
        if len(feats):
            self._last_frame, self._pending_frames = feats[-1:], np.concatenate([self._pending_frames, feats])
        frame_count = len(self._pending_frames) // network.subsampling * network.subsampling
        if not frame_count:
            return np.zeros((0, network.output.out_features), np.float32)
        feats, self._pending_frames = self._pending_frames[:frame_count], self._pending_frames[frame_count:]
        inputs = network.stack_frames(network.standardize_feats(torch.from_numpy(feats))[:, None])
        outputs, self._state = self._body.forward_chunk(inputs, self._state)
        logits = network.output(outputs[self._steps_to_skip :, 0])
        self._steps_to_skip = max(0, self._steps_to_skip - len(inputs))
        return logits.log_softmax(1).clamp_(min=float(LOG_FLOOR)).numpy()


def stream_posteriors(stream: PosteriorStream, audio: BinaryIO, output: BinaryIO) -> int:
    """Read raw 16-bit `audio`, write each frame's line as soon as it is known, and return the number of frames."""

    def write_frames(log_probs: np.ndarray) -> int:
        line_format = b" ".join([b"%.4f"] * log_probs.shape[1]) + b"\n"
        output.write((line_format * len(log_probs)) % tuple(log_probs.ravel().tolist()))
        output.flush()
        return len(log_probs)

    frame_count = sum(write_frames(stream.accept_samples(samples)) for samples in read_sample_chunks(audio))
    return frame_count + write_frames(stream.flush_frames())
