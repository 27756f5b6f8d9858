"""CTM files with word confidences, and the implicit confidence of a hypothesis."""

import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sslkd.errors import UserError, prefix_errors
from sslkd.io.textfile import parse_seconds, read_lines


def read_confidence_ctm(ctm: Path) -> dict[str, list[tuple[float, float, float, str]]]:
    """Map each utterance to its (start seconds, end seconds, confidence, word) entries, in time order."""
    entries = defaultdict(list)
    for line in read_lines(ctm):
        with prefix_errors(line.location):
            key, _, *times, word, score = line.parse_fields("utterance channel start duration word confidence", 6, 6)
            start, duration, confidence = map(parse_seconds, (*times, score))
            if not 0 <= confidence <= 1:
                raise UserError(f"the confidence {score} is not between 0 and 1")
        entries[key].append((start, start + duration, confidence, unicodedata.normalize("NFC", word)))
    return {key: sorted(words) for key, words in entries.items()}


def compute_implicit_confidence(durations: ArrayLike, word_confidences: ArrayLike) -> float:
    """Return the duration-weighted mean of `word_confidences` (Ma and Matsoukas, equation 1)."""
    return float(np.average(np.asarray(word_confidences), weights=np.asarray(durations)))
