"""The CTC word decoder: posteriors in, and words with times and calibrated confidences out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.decode.ctc_confidence import DEFAULT_CONFIDENCE_WEIGHTS, compute_confidences, extract_word_features
from sslkd.decode.ctc_graph import CtcGraph
from sslkd.decode.ctc_history import UNIT, WORD_END, compute_margins, trace_path
from sslkd.decode.ctc_options import CTC_DECODER_FILE, CtcSearchOptions
from sslkd.decode.ctc_search import BeamSearch, CtcWeights
from sslkd.errors import UserError
from sslkd.io.atomic import write_json
from sslkd.io.description import check_format_version
from sslkd.io.textfile import read_json
from sslkd.lm.text import UNKNOWN

_FORMAT_VERSION = 1
# A word extends this far before its first letter's spike, and after its last one, in seconds.
_LEAD_SECONDS, _TAIL_SECONDS = 0.04, 0.1
# A shorter gap between two words' spikes is not a pause.
_MIN_PAUSE_SECONDS = 0.25


class DecodedWord(NamedTuple):
    """A word, its start and end in seconds, and the probability that it is correct."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class CtcDecoder:
    """A graph with its tuned parameters, which threads may share. `frame_shift` is in seconds."""

    graph: CtcGraph
    frame_shift: float
    weights: CtcWeights = CtcWeights()
    log_priors: np.ndarray | None = None
    """[unit], relative to a typical letter's. None is uniform."""
    confidence_weights: Sequence[float] = DEFAULT_CONFIDENCE_WEIGHTS
    options: CtcSearchOptions = CtcSearchOptions()

    @classmethod
    def read(cls, model_directory: Path, options: CtcSearchOptions | None = None) -> "CtcDecoder":
        """Read the files that tune-ctc added to `model_directory`."""
        if not (path := model_directory / CTC_DECODER_FILE).is_file():
            raise UserError(f"{model_directory}: has no {CTC_DECODER_FILE}; add a word decoder with tune-ctc")
        stored, graph = read_json(path), CtcGraph.read(model_directory)
        try:
            check_format_version(path, stored["format_version"], _FORMAT_VERSION)
            weights, frame_shift = CtcWeights(**stored["weights"]), stored["frame_shift"]
            confidence_weights = tuple(stored["confidence_weights"])
            log_priors = np.array(stored["log_priors"] or np.zeros(graph.tables.unit_count), float)
            is_valid = all(abs(value) < 1e6 for value in (*weights, frame_shift, *confidence_weights, *log_priors))
            is_valid &= min(weights.temperature, weights.lm_weight, frame_shift) > 1e-6
            is_valid &= log_priors.shape == (graph.tables.unit_count,)
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid or len(confidence_weights) != len(DEFAULT_CONFIDENCE_WEIGHTS):
            raise UserError(f"{path}: has a missing or invalid value; write it again with tune-ctc")
        return cls(graph, frame_shift, weights, log_priors, confidence_weights, options or CtcSearchOptions())

    def write(self, model_directory: Path, dev_scores: dict[str, Any]) -> None:
        """Write the graph, the parameters and `dev_scores` to `model_directory`."""
        self.graph.write(model_directory)
        stored = {"format_version": _FORMAT_VERSION, "frame_shift": self.frame_shift, "weights": self.weights._asdict()}
        stored["log_priors"] = None if self.log_priors is None else self.log_priors.tolist()
        stored |= {"confidence_weights": list(self.confidence_weights), **dev_scores}
        write_json(model_directory / CTC_DECODER_FILE, stored)

    def start_utterance(self) -> "CtcSearch":
        """Return a new incremental search, which is independent of this decoder's other searches."""
        return CtcSearch(self)

    def decode_utterance(self, log_posteriors: np.ndarray) -> list[DecodedWord]:
        """Return the words of a complete utterance's `log_posteriors` [frame, unit]."""
        search = self.start_utterance()
        search.advance_frames(log_posteriors)
        return search.finalize_words()


def _extend_spikes(starts: np.ndarray, ends: np.ndarray, duration: float) -> tuple[list[float], list[float]]:
    """Return sorted, disjoint word extents within `duration`, from the times of the words' first and last spikes."""
    gaps = starts[1:] - ends[:-1]
    starts, ends = np.maximum(starts - _LEAD_SECONDS, 0), np.minimum(ends + _TAIL_SECONDS, duration)
    starts[1:] += np.maximum(_LEAD_SECONDS - gaps, 0)
    ends[:-1] = np.where(gaps < _MIN_PAUSE_SECONDS, starts[1:], ends[:-1])
    return starts.round(3).tolist(), ends.round(3).tolist()


class CtcSearch(BeamSearch):
    """An incremental search. Its words do not depend on how the frames are divided into chunks."""

    def __init__(self, decoder: CtcDecoder) -> None:
        tables, log_priors = decoder.graph.tables, decoder.log_priors
        log_priors = np.zeros(tables.unit_count) if log_priors is None else log_priors
        super().__init__(tables, decoder.weights, log_priors, decoder.options)
        self._decoder = decoder

    def _iterate_words(self, path: np.ndarray, includes_unfinished: bool) -> Iterator[str]:
        graph, spelling = self._decoder.graph, []
        for kind, value in zip(path["kind"].tolist(), path["value"].tolist(), strict=True):
            if kind == UNIT:
                spelling.append(value)
            elif kind == WORD_END:
                yield graph.units.compose_word(spelling) if value == UNKNOWN else graph.words[value]
                spelling = []
        if spelling and includes_unfinished:
            yield graph.units.compose_word(spelling)

    def get_partial_words(self) -> list[str]:
        """Return the best hypothesis so far. With letters as units, that includes its unfinished word."""
        path = self.records.take(trace_path(self.records, self.best_record, True))
        return list(self._iterate_words(path, self._decoder.graph.tables.is_open))

    def finalize_text(self) -> list[str]:
        """Return the final words alone, which is faster than `finalize_words`."""
        records, final_indices, _ = self.list_final_hypotheses()
        return list(self._iterate_words(records.take(trace_path(records, int(final_indices[0]), True)), False))

    def _finalize_path(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        path, margins = compute_margins(*self.list_final_hypotheses())
        return list(self._iterate_words(path, False)), path, extract_word_features(path, margins)

    def finalize_features(self) -> tuple[list[str], np.ndarray]:
        """Return the final words, and the confidence model's features [word, feature]."""
        words, _, features = self._finalize_path()
        return words, features

    def finalize_words(self) -> list[DecodedWord]:
        """Return the words of the frames so far as a complete sentence. The search can continue afterwards."""
        words, path, features = self._finalize_path()
        shift, word_ends = self._decoder.frame_shift, np.flatnonzero(path["kind"] == WORD_END)
        first_frames, last_frames = path["frame"][np.append(0, word_ends + 1)[:-1]], path["frame"][word_ends]
        starts, ends = _extend_spikes(first_frames * shift, (last_frames + 1) * shift, self.frame_count * shift)
        confidences = compute_confidences(features, self._decoder.confidence_weights)
        return list(map(DecodedWord, words, starts, ends, confidences.tolist()))
