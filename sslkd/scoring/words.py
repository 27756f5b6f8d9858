"""Word error rates of lattices, at scales that are tuned on dev."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path

import numpy as np

from sslkd.data.datadir import DataDir
from sslkd.data.orthography import is_marker, normalize_word, split_compound
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.atomic import register_managed_directory, write_json
from sslkd.io.tables import select_reader_by_coverage
from sslkd.io.textfile import normalize_text
from sslkd.scoring.error_rate import (
    EPSILON,
    ErrorCounts,
    Transcripts,
    align_words,
    count_errors,
    get_word_indices,
    join_morphemes,
    read_transcripts,
)
from sslkd.scoring.score_files import DecodedSet, write_word_scores

# The most plausible values come first, because ties go to the earlier entry.
_ACOUSTIC_SCALES = (0.3, 0.35, 0.25, 0.42, 0.2, 0.5, 0.16, 0.13, 0.1, 0.07, 0.7, 1.0)
_WORD_PENALTIES = (1.0, 0.0, 2.0, -1.0, 3.0, -2.0)
SCALE_GRID = [Scales(*pair) for pair in product(_ACOUSTIC_SCALES, _WORD_PENALTIES)]
_MAX_TUNING_UTTERANCES = 1000
_OPENING_PUNCTUATION = '"(\u00a1\u00ab\u00bf\u201c\u201e'
_CLOSING_PUNCTUATION = '".,;!?)\u00bb\u0964\u060c\u061f\u201c\u201d\u2026\u3001\u3002\uff0c'


def _fold_word(word: str) -> str:
    """Remove letter case and sentence punctuation, which a decoder outputs if the LM's text has it."""
    stripped = word.lstrip(_OPENING_PUNCTUATION).rstrip(_CLOSING_PUNCTUATION) or word
    return normalize_text(stripped.casefold())


def strip_punctuation(tokens: Iterable[str], vocabulary: Container[str]) -> list[str]:
    """Remove punctuation from, or split, each reference token whose spelling the folded `vocabulary` lacks."""
    words = []
    for token in tokens:
        if _fold_word(token) in vocabulary:
            words.append(token)
        elif word := normalize_word(token):
            spellings = ([word], [] if is_marker(word) else split_compound(word))
            known = (parts for parts in spellings if parts and all(_fold_word(part) in vocabulary for part in parts))
            words += next(known, [token])
    return words


class WordSet:
    """A set's references and lattices. Scoring ignores letter case and sentence punctuation."""

    def __init__(self, directory: Path, readers: Sequence[LatticeReader], morpheme_mark: str) -> None:
        self.directory, self._morpheme_mark = DataDir(directory), morpheme_mark
        speakers = self.directory.speakers
        self.reader = select_reader_by_coverage(readers, speakers)
        self.keys = [key for key in speakers if key in self.reader.table]
        if not self.keys:
            examples = format_truncated_list(speakers)
            raise UserError(f"{self.reader.name}: has no lattice of {directory}, such as {examples}")
        transcripts = read_transcripts(str(directory / "text")) if self.directory.has_file("text") else {}
        vocabulary = set(map(_fold_word, self.reader.words))
        self.references = {
            key: self._normalize_tokens(strip_punctuation(words, vocabulary))
            for key, words in transcripts.items()
            if key in speakers
        }

    def _normalize_tokens(self, tokens: Sequence[str]) -> list[str]:
        return list(map(_fold_word, join_morphemes(tokens, self._morpheme_mark) if self._morpheme_mark else tokens))

    def sample_tuning_lattices(self) -> dict[str, Lattice]:
        """Return the lattices of an evenly spaced sample of the transcribed utterances."""
        if not (keys := [key for key in self.keys if self.references.get(key)]):
            raise UserError(f"{self.directory.path / 'text'}: has no transcripts; the dev set needs some, to tune on")
        return {key: self.reader[key] for key in keys[:: 1 + len(keys) // _MAX_TUNING_UTTERANCES]}

    def count_errors(self, hypotheses: Transcripts, keys: Iterable[str]) -> ErrorCounts:
        """Count the errors on the utterances `keys`; a missing hypothesis counts as empty."""
        normalized = {key: self._normalize_tokens(tokens) for key, tokens in hypotheses.items()}
        return count_errors({key: self.references[key] for key in keys}, normalized, "all")

    def score_hypotheses(self, hypotheses: Transcripts) -> DecodedSet:
        """Return `hypotheses` with their error counts on the complete set."""
        errors = self.count_errors(hypotheses, self.references) if any(self.references.values()) else None
        return DecodedSet(self.directory.path, hypotheses, errors)

    def mark_correct_tokens(self, key: str, tokens: Sequence[str]) -> tuple[np.ndarray, float]:
        """Return whether each token belongs to a correct word, with shape [token], and the word accuracy (1 - WER)."""
        pairs = align_words(self.references[key], self._normalize_tokens(tokens))
        is_correct = np.array([reference == word for reference, word in pairs if word != EPSILON], bool)
        accuracy = 1 - (len(pairs) - is_correct.sum()) / max(1, len(self.references[key]))
        return is_correct[get_word_indices(tokens, self._morpheme_mark)], accuracy

    def find_best_words(self, scales: Scales, lattices: Mapping[str, Lattice] | None = None) -> dict[str, list[str]]:
        """Return the best path of each of `lattices` (default: all of the set) at `scales`, as words."""
        entries = lattices.items() if lattices else ((key, self.reader[key]) for key in self.keys)
        get_words = self.reader.get_path_words
        return {key: get_words(lattice, lattice.find_best_paths(scales)[0]) for key, lattice in entries}


def open_word_sets(sets: Mapping[str, Path], rspecifiers: Sequence[str], morpheme_mark: str) -> dict[str, WordSet]:
    """Pair each data directory in `sets` with the lattice archive that covers most of its utterances."""
    readers = list(map(LatticeReader, rspecifiers))
    return {name: WordSet(directory, readers, morpheme_mark) for name, directory in sets.items()}


def score_lattices(sets: Mapping[str, WordSet], output: Path) -> list[str]:
    """Tune the scales on dev, write scales.json, hypotheses and scores to `output`, and return summaries."""
    dev = sets["dev"]
    sample = dev.sample_tuning_lattices()
    scales = min(SCALE_GRID, key=lambda scales: dev.count_errors(dev.find_best_words(scales, sample), sample).errors)
    register_managed_directory(output, ["scales.json"])
    write_json(output / "scales.json", asdict(scales))
    decoded_sets = {
        name: word_set.score_hypotheses(word_set.find_best_words(scales)) for name, word_set in sets.items()
    }
    return write_word_scores(decoded_sets, asdict(scales), output)
