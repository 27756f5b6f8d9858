"""The documented Python interface for live audio."""

from pathlib import Path

import numpy as np

from sslkd.inference.word_stream import PhraseResult, WordStream

__all__ = ["PhraseResult", "StreamingStudent", "WordStream"]


class StreamingStudent:
    """One stream of one speaker, at `rate` Hz. A frame's posteriors are `latency` seconds behind its centre."""

    def __init__(self, directory: Path | str) -> None:
        from sslkd.inference.recognizer import Recognizer  # imports PyTorch, which WordStream does not need

        recognizer = Recognizer(Path(directory), "cpu")
        self._stream = recognizer.open_stream()
        self.symbols = recognizer.model.classes.symbols
        self.rate, self.latency = self._stream.sample_rate, self._stream.latency

    def feed(self, samples: np.ndarray) -> np.ndarray:
        """Return the log-posteriors [frame, class] of the frames that `samples`, on the 16-bit scale, complete."""
        return self._stream.accept_samples(samples)

    def finish(self) -> np.ndarray:
        """Return the log-posteriors [frame, class] of the remaining frames, at the end of the stream."""
        return self._stream.flush_frames()
