"""Words from live audio: an incremental beam search, with a phrase ended at each pause. It does not import PyTorch."""

import json
import math
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sslkd.data.ctc_units import BLANK, SPACE, CtcUnits
from sslkd.decode.ctc_decoder import CtcDecoder, DecodedWord
from sslkd.errors import prefix_errors
from sslkd.inference.causal_runner import CausalRunner
from sslkd.inference.streamable import check_word_streamable
from sslkd.models.storage import Model

_PAUSE_SECONDS = 0.6
# A phrase longer than the first limit ends at its next word boundary. At the second, it ends regardless.
_LONG_PHRASE_SECONDS, _MAX_PHRASE_SECONDS = 20.0, 30.0
_LOG_CERTAIN = math.log(0.9)


class PhraseResult(NamedTuple):
    """The current phrase's text. A final result ends the phrase, and has its words, timed from the stream's start."""

    final: bool
    text: str
    words: Sequence[DecodedWord] = ()

    def format_json(self) -> str:
        """Return the result as one line of JSON."""
        entry: dict[str, object] = {"final": self.final, "text": self.text}
        if self.final:
            entry["words"] = [
                {"word": word, "start": round(start, 3), "end": round(end, 3), "confidence": round(confidence, 3)}
                for word, start, end, confidence in self.words
            ]
        return json.dumps(entry, ensure_ascii=False)


class PhraseSearch:
    """The search over blocks of log-posteriors [step, unit], which restarts for each phrase."""

    def __init__(self, model_directory: Path, step_seconds: float) -> None:
        self._decoder, self._units = CtcDecoder.read(model_directory), CtcUnits.read(model_directory)
        self._step_seconds, self._first_step = step_seconds, 0
        self._search, self._partial_text = self._decoder.start_utterance(), ""
        # The compiled kernels load now, so that they do not delay the first audio.
        search, unit_count = self._decoder.start_utterance(), len(self._units.classes)
        search.advance_frames(np.full((2, unit_count), -math.log(unit_count), np.float32))
        search.get_partial_words()
        search.finalize_words()

    def advance_blocks(self, blocks: Iterable[np.ndarray]) -> list[PhraseResult]:
        """Return a result for each block that changes the current phrase's text, or ends the phrase."""
        results = []
        for log_posteriors in blocks:
            self._search.advance_frames(log_posteriors)
            if self._is_endpoint(log_posteriors[-1]):
                results += self.finalize_phrase()
            elif (text := self._units.join_words(self._search.get_partial_words())) != self._partial_text:
                self._partial_text = text
                results.append(PhraseResult(False, text))
        return results

    def finalize_phrase(self) -> list[PhraseResult]:
        """End the phrase, and return its final result, unless it has no words and no partial text to retract."""
        offset = self._first_step * self._step_seconds
        words = [
            word._replace(start=word.start + offset, end=word.end + offset) for word in self._search.finalize_words()
        ]
        has_result = words or self._partial_text
        self._first_step += self._search.frame_count
        self._search, self._partial_text = self._decoder.start_utterance(), ""
        return [PhraseResult(True, self._units.join_words(word.word for word in words), words)] if has_result else []

    def _is_endpoint(self, last_row: np.ndarray) -> bool:
        search = self._search
        # The best hypothesis can lag behind a word's first letter, so the last step has to be blank too.
        if search.trailing_blank_frames * self._step_seconds >= _PAUSE_SECONDS and last_row[BLANK] > _LOG_CERTAIN:
            return True
        max_seconds = _LONG_PHRASE_SECONDS if last_row[SPACE] > _LOG_CERTAIN else _MAX_PHRASE_SECONDS
        return search.frame_count * self._step_seconds >= max_seconds


class WordStream:
    """One stream of mono audio at `rate` Hz. `latency` is the model's algorithmic latency, in seconds."""

    def __init__(self, directory: Path | str) -> None:
        model = Model.read(Path(directory))
        with prefix_errors(directory):
            check_word_streamable(model)
            self._runner = CausalRunner(model)
        self._search = PhraseSearch(Path(directory), self._runner.step_seconds)
        self.rate, self.latency = self._runner.sample_rate, self._runner.latency

    def feed(self, samples: np.ndarray) -> list[PhraseResult]:
        """Return the partial and final results that `samples`, on the 16-bit scale, bring about."""
        return self._search.advance_blocks(self._runner.accept_samples(samples))

    def finish(self) -> list[PhraseResult]:
        """Return the remaining results, at the end of the stream."""
        return self._search.advance_blocks(self._runner.flush_blocks()) + self._search.finalize_phrase()


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Deliver SIGINT after the block, so that it cannot leave the stream's state inconsistent."""
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)


def stream_words(stream: WordStream, chunks: Iterable[np.ndarray], output: BinaryIO) -> int:
    """Write each result as a JSON line as soon as it is known, and return the number of samples in `chunks`."""

    def write_results(results: list[PhraseResult]) -> None:
        if results:
            output.write("".join(f"{result.format_json()}\n" for result in results).encode())
            output.flush()

    sample_count = 0
    try:
        for samples in chunks:
            with _defer_interrupt():
                write_results(stream.feed(samples))
            sample_count += len(samples)
    except KeyboardInterrupt:
        write_results(stream.finish())
        raise
    write_results(stream.finish())
    return sample_count
