"""The training data of CTC: features joined by key with transcripts and their weights."""

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.data.ctc_units import CtcUnits
from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.textfile import Line, parse_keyed_lines, read_lines
from sslkd.scoring.error_rate import read_transcripts
from sslkd.training.data.corpus import Corpus, Sources, Span
from sslkd.training.options import TrainSettings

log = logging.getLogger(__name__)

_MAX_WEIGHT = 100


class Transcripts(NamedTuple):
    """The targets of some utterances, as arrays or tensors."""

    units: Any
    """[sequence, unit], padded with the blank."""
    unit_counts: Any
    """[sequence]"""


def pad_transcripts(sequences: Sequence[np.ndarray]) -> Transcripts:
    """Stack `sequences` of unit indices."""
    unit_counts = np.array([len(sequence) for sequence in sequences])
    units = np.zeros((len(sequences), max(1, unit_counts.max())), np.int64)
    units[np.arange(units.shape[1]) < unit_counts[:, None]] = np.concatenate(sequences)
    return Transcripts(units, unit_counts)


def count_required_steps(units: np.ndarray) -> int:
    """Return the length of the shortest CTC path for `units`, which has a blank between equal neighbours."""
    return len(units) + int((units[1:] == units[:-1]).sum())


def _parse_weight(line: Line) -> float:
    field = line.parse_fields("utterance weight", 2, 2)[1]
    try:
        weight = float(field)
    except ValueError:
        weight = math.nan
    if not 0 <= weight <= _MAX_WEIGHT:
        raise UserError(f"the weight '{field}' is not a number from 0 to {_MAX_WEIGHT}")
    return weight


class TranscriptCorpus(Corpus):
    """Each span is a whole utterance. Its features stay on disk, and its units are in memory."""

    def __init__(
        self,
        sources: Sources,
        units: CtcUnits,
        class_tables: Mapping[str, ClassTable | None],
        settings: TrainSettings | None = None,
    ) -> None:
        """With `settings`, utterances that cannot be trained on are skipped. A dev set has none, and keeps them."""
        self.units, self._settings, self._text_name = units, settings, ", ".join(map(str, sources.text))
        self._texts: dict[str, list[str]] = {}
        for path in reversed(sources.text):
            self._texts |= read_transcripts(str(path))
        self._weights = self._read_weights(sources.weights) if sources.weights else {}
        self.unit_sequences: dict[str, np.ndarray] = {}
        self._skipped_keys: dict[str, list[str]] = {}
        super().__init__(sources, class_tables)
        self._texts.clear()
        for reason, keys in self._skipped_keys.items():
            log.warning("skipped %d utterances (%s), %s", len(keys), format_truncated_list(keys), reason)

    def _read_weights(self, path: Path) -> dict[str, float]:
        weights = parse_keyed_lines(read_lines(path), _parse_weight)
        if weights and weights.keys().isdisjoint(self._texts):
            raise UserError(f"{path} and {self._text_name} have no utterance in common")
        return weights

    def _select_keys(self) -> list[str]:
        keys = [key for key in self.feats.locations if key in self._texts]
        if not keys:
            raise UserError(f"{self.feats.name} and {self._text_name} have no utterance in common")
        if missing := [key for key in self._texts if key not in self.feats]:
            self._skipped_keys[f"which are not in {self.feats.name}"] = missing
        if skipped_count := len(self.feats.locations) - len(keys):
            log.info("%d of %d utterances have no transcript", skipped_count, len(self.feats.locations))
        return keys

    def _index_utterance(self, key: str, classes: ClassTable | None) -> Iterator[Span]:
        frame_count, divisible = self._feats_gatherer.measure_record(key)
        units = self._encode_transcript(key)
        if reason := self._find_skip_reason(key, units, frame_count):
            self._skipped_keys.setdefault(reason, []).append(key)
        else:
            self.unit_sequences[key] = units
            yield Span(key, 0, frame_count, divisible)

    def _encode_transcript(self, key: str) -> np.ndarray:
        return np.array(self.units.encode_words(self.units.tokenize_text(" ".join(self._texts[key]))), np.int32)

    def _find_skip_reason(self, key: str, units: np.ndarray, frame_count: int) -> str | None:
        if not frame_count:
            return "which have no frames"
        if not (settings := self._settings):
            return None
        shift = FrameTiming.from_description(self.feats.description).shift
        if not self.get_weight(key):
            return "whose weight is 0"
        if frame_count * shift > settings.max_seconds:
            return f"which are longer than max-seconds={settings.max_seconds:g}; cut them into sentences"
        if count_required_steps(units) > math.ceil(frame_count / settings.resolve_subsampling(shift)):
            return "whose transcripts have more units than the network has steps; check them, or lower subsampling"
        return None

    def _make_empty_error(self) -> UserError:
        reason, keys = max(self._skipped_keys.items(), key=lambda item: len(item[1]))
        return UserError(f"{self._text_name}: no utterance is usable; skipped {format_truncated_list(keys)}, {reason}")

    def _is_labelled(self, key: str) -> bool:
        return key not in self._weights

    def get_weight(self, key: str) -> float:
        """Return the weight of an utterance's loss, which is 1 for a human transcript."""
        return self._weights.get(key, 1.0)

    def read_transcripts(self, spans: Sequence[Span]) -> Transcripts:
        """Return the units of the utterances `spans`."""
        return pad_transcripts([self.unit_sequences[span.key] for span in spans])

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(super().compute_fingerprint().encode())
        for key, units in self.unit_sequences.items():
            digest.update(repr((key, self._weights.get(key), len(units))).encode() + units.tobytes())
        return digest.hexdigest()
