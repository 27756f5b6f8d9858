"""Grapheme-to-phoneme conversion by a joint n-gram model (Bisani and Ney, 2008).

A graphone pairs one letter with a run of phones, which may be empty.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sslkd.data.orthography import is_marker, normalize_word
from sslkd.data.pronunciations import Pronunciations
from sslkd.lm.ngram import estimate_ngram_model
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import END, START

_Entry = tuple[str, Sequence[str]]

_ORDER, _BEAM_SIZE, _EM_ITERATION_COUNT = 6, 6, 5
_MAX_ENTRY_COUNT, _MAX_WORD_LENGTH, _MAX_RUN_LENGTH = 30_000, 60, 5
# The initial weight of a graphone that does not have exactly one phone.
_UNEVEN_WEIGHT = 0.1
# A graphone is a candidate if it has this fraction of its letter's occurrences.
_MIN_GRAPHONE_FRACTION = 0.001


class G2pModel:
    """Pronunciations for words that a lexicon lacks."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        """Train on (normalised word, phones) pairs."""
        usable = [(unicodedata.normalize("NFD", word), phones) for word, phones in entries]
        usable = [entry for entry in usable if entry[0] and max(map(len, entry)) <= _MAX_WORD_LENGTH]
        sentences = list(_align_entries(usable[:: len(usable) // _MAX_ENTRY_COUNT + 1])) if usable else []
        self._candidates: dict[str, list[int]] = defaultdict(list)
        if sentences:
            self._model = estimate_ngram_model(sentences, NgramOptions(_ORDER, min_count=1))
            counts = Counter(graphone for sentence in sentences for graphone in sentence)
            letter_counts = Counter(graphone[0] for sentence in sentences for graphone in sentence)
            for graphone, count in counts.items():
                if count >= _MIN_GRAPHONE_FRACTION * letter_counts[graphone[0]]:
                    self._candidates[graphone[0]].append(self._model.word_to_id(graphone))

    @classmethod
    def from_lexicon(cls, lexicon: Mapping[str, Pronunciations]) -> "G2pModel":
        """Train on the first pronunciation of each word of `lexicon`."""
        return cls((normalize_word(word), entries[0]) for word, entries in lexicon.items() if not is_marker(word))

    def predict_phones(self, word: str) -> list[str]:
        """Return the most probable phones of the normalised `word`; none if it has an unknown letter or digit."""
        letters = unicodedata.normalize("NFD", word)
        if len(letters) > _MAX_WORD_LENGTH or any(one.isalnum() and one not in self._candidates for one in letters):
            return []
        if not (steps := [self._candidates[letter] for letter in letters if letter in self._candidates]):
            return []
        paths, scores = np.full((1, _ORDER - 1), START), np.zeros(1)
        for candidates in [*steps, [END]]:
            paths = np.column_stack([paths.repeat(len(candidates), axis=0), np.tile(candidates, len(paths))])
            log_probs = self._model.score_words(paths[:, -_ORDER:].ravel())[_ORDER - 1 :: _ORDER]
            scores = scores.repeat(len(candidates)) + log_probs
            best_indices = np.argsort(-scores)[:_BEAM_SIZE]
            paths, scores = paths[best_indices], scores[best_indices]
        return [phone for index in paths[0, _ORDER - 1 : -1] for phone in self._model.words[index].split(" ")[1:]]


def _align_entries(entries: Sequence[_Entry]) -> Iterator[list[str]]:
    """Yield each entry as graphones, 'letter phone...', by expectation maximisation of their probabilities."""
    ratio = np.percentile([len(phones) / len(letters) for letters, phones in entries], 90)
    max_run_length = min(max(2, math.ceil(ratio)), _MAX_RUN_LENGTH)
    groups = defaultdict(list)
    for letters, phones in entries:
        if len(phones) <= max_run_length * len(letters):
            groups[len(letters), len(phones)].append((letters, phones))
    if not groups:
        return
    run_ids: dict[tuple[str, ...], int] = {}
    key_lattices = [_build_lattice(group, max_run_length, run_ids) for group in groups.values()]
    keys = np.unique(np.concatenate([arcs.ravel() for lattice in key_lattices for arcs in lattice]))
    lattices = [[np.searchsorted(keys, arcs) for arcs in lattice] for lattice in key_lattices]
    letter_codes = keys >> 32
    weights = np.where(np.array(list(map(len, run_ids)))[keys & 0xFFFFFFFF] == 1, 1, _UNEVEN_WEIGHT)
    for _ in range(_EM_ITERATION_COUNT):
        counts = np.sum([_count_graphones(lattice, weights) for lattice in lattices], axis=0) + 1e-4
        weights = counts / np.bincount(letter_codes, counts)[letter_codes]
    for group, lattice in zip(groups.values(), lattices, strict=True):
        for (letters, phones), ends in zip(group, _find_best_paths(lattice, weights).tolist(), strict=True):
            runs = zip(letters, [0, *ends], ends, strict=False)
            yield [" ".join([letter, *phones[start:end]]) for letter, start, end in runs]


def _build_lattice(
    entries: Sequence[_Entry], max_run_length: int, run_ids: dict[tuple[str, ...], int]
) -> list[np.ndarray]:
    """Return graphone keys [run length][letter index, entry, phone index] for `entries` of equal lengths."""
    letter_codes = np.array([list(map(ord, letters)) for letters, _ in entries], np.int64).T
    lattice, phone_count = [], len(entries[0][1])
    for length in range(min(max_run_length, phone_count) + 1):
        starts = range(phone_count - length + 1)
        runs = (tuple(phones[start : start + length]) for _, phones in entries for start in starts)
        ids = np.array([run_ids.setdefault(run, len(run_ids)) for run in runs]).reshape(len(entries), -1)
        lattice.append(letter_codes[:, :, None] << 32 | ids)
    return lattice


def _sweep_lattice(arc_weights: Sequence[np.ndarray], combine: np.ufunc) -> np.ndarray:
    """Return the `combine` of the weights of all paths to each node [letter count, entry, phone count]."""
    letter_count, entry_count, node_count = arc_weights[0].shape
    totals = np.zeros((letter_count + 1, entry_count, node_count))
    totals[0, :, 0] = 1
    for index in range(letter_count):
        for length, weights in enumerate(arc_weights):
            targets = totals[index + 1, :, length:]
            combine(targets, totals[index, :, : node_count - length] * weights[index], out=targets)
    return totals


def _count_graphones(lattice: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return each graphone's expected count, by the forward-backward algorithm."""
    arc_weights = [weights[arcs] for arcs in lattice]
    forward = _sweep_lattice(arc_weights, np.add)
    backward = _sweep_lattice([values[::-1, :, ::-1] for values in arc_weights], np.add)[::-1, :, ::-1]
    backward /= np.maximum(forward[-1, :, -1:], np.finfo(float).tiny)
    counts = np.zeros(len(weights))
    for length, (arcs, values) in enumerate(zip(lattice, arc_weights, strict=True)):
        posteriors = forward[:-1, :, : arcs.shape[2]] * values * backward[1:, :, length:]
        counts += np.bincount(arcs.ravel(), posteriors.ravel(), len(weights))
    return counts


def _find_best_paths(lattice: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return the number of phones up to and including each letter [entry, letter], on the Viterbi path."""
    arc_weights = [weights[arcs] for arcs in lattice]
    best = _sweep_lattice(arc_weights, np.maximum)
    letter_count, entry_count, node_count = arc_weights[0].shape
    ends, rows = np.full((entry_count, letter_count), node_count - 1), np.arange(entry_count)
    for index in range(letter_count - 1, 0, -1):
        scores = []
        for length, values in enumerate(arc_weights):
            starts = np.maximum(ends[:, index] - length, 0)
            scores.append(best[index, rows, starts] * values[index, rows, starts] * (ends[:, index] >= length))
        ends[:, index - 1] = ends[:, index] - np.argmax(scores, axis=0)
    return ends
