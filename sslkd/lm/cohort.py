"""The cohort model: log-linear n-gram weights that discriminate each word of a text from its confusion set."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.lm.ngram import make_word_lookup
from sslkd.lm.options import CohortOptions
from sslkd.lm.text import END, START, UNKNOWN, encode_sentences, encode_with_vocabulary
from sslkd.lm.trie import ABSENT, Trie

log = logging.getLogger(__name__)

_MIN_FEATURE_COUNT, _MAX_ITERATIONS, _BLOCK_TOKENS = 2, 40, 100_000
# The .npz keys of the words, the trie's two arrays, and the other fields of a model.
_STORED_KEYS = ("words", "keys", "orders", "firsts", "members", "weights")


@dataclass(frozen=True)
class CohortModel:
    """A confusion set (cohort) for each word, and a weight for each n-gram of `trie`."""

    words: list[str]
    trie: Trie
    cohort_offsets: np.ndarray
    cohort_word_ids: np.ndarray
    """Word w's cohort, which starts with w, is cohort_word_ids[cohort_offsets[w] : cohort_offsets[w + 1]]."""
    weights: np.ndarray

    @cached_property
    def _word_to_id(self) -> Callable[[str], int]:
        return make_word_lookup(self.words)

    def extract_cohort_features(self, stream: np.ndarray) -> tuple[np.ndarray, np.ndarray, csr_array]:
        """Return the positions in `stream` that have competitors, their first rows, and the features [row, node].

        There is a row for each word of a position's cohort. It counts the n-grams that would cover that word.
        """
        cohort_sizes = np.where(stream < 0, 1, np.diff(self.cohort_offsets)[stream])
        positions = np.flatnonzero(cohort_sizes > 1)
        cohort_sizes = cohort_sizes[positions]
        row_offsets, row_positions = np.cumsum(cohort_sizes) - cohort_sizes, positions.repeat(cohort_sizes)
        row_count = len(row_positions)
        member_indices = np.arange(row_count) - row_offsets.repeat(cohort_sizes)
        row_word_ids = self.cohort_word_ids[self.cohort_offsets[stream[row_positions]] + member_indices]
        contexts = [np.zeros(len(stream), np.int64), *self.trie.find_ending_ngrams(stream)]
        right_word_ids = np.append(np.where(stream == START, ABSENT, stream), ABSENT)
        feature_rows, feature_nodes = [], []
        for left_length in range(self.trie.order):
            nodes = self.trie.find_nodes(contexts[left_length][row_positions - 1], row_word_ids)
            rows = np.arange(row_count)
            for distance in range(1, self.trie.order - left_length + 1):
                nodes, rows = nodes[nodes != ABSENT], rows[nodes != ABSENT]
                feature_rows.append(rows)
                feature_nodes.append(nodes)
                if left_length + distance < self.trie.order:
                    nodes = self.trie.find_nodes(nodes, right_word_ids[row_positions[rows] + distance])
        coordinates = np.concatenate(feature_rows, dtype=np.int32), np.concatenate(feature_nodes, dtype=np.int32)
        features = csr_array((np.ones(len(coordinates[0]), np.float32), coordinates), (row_count, len(self.weights)))
        return positions, row_offsets, features

    def score_sentences(self, sentences: Sequence[Sequence[str]]) -> np.ndarray:
        """Return, for each sentence, the sum of its words' log-probabilities within their cohorts."""
        stream = encode_sentences(sentences, self._word_to_id)
        positions, row_offsets, features = self.extract_cohort_features(stream)
        sentence_indices = np.cumsum(stream == START)[positions] - 1
        log_probs = _compute_cohort_log_softmax(features @ self.weights, row_offsets)
        return np.bincount(sentence_indices, log_probs[row_offsets], len(sentences))

    def write(self, path: Path) -> None:
        """Write the model to the .npz file `path`."""
        word_bytes = np.frombuffer("\n".join(self.words).encode(), np.uint8)
        arrays = word_bytes, *self.trie, self.cohort_offsets, self.cohort_word_ids, self.weights
        write_versioned_arrays(path, dict(zip(_STORED_KEYS, arrays, strict=True)))

    @classmethod
    def read(cls, path: Path) -> "CohortModel":
        """Read a model from the .npz file `path`."""
        word_bytes, keys, order_offsets, *arrays = read_versioned_arrays(path, *_STORED_KEYS)
        return cls(word_bytes.tobytes().decode().split("\n"), Trie(keys, order_offsets), *arrays)


def _compute_cohort_log_softmax(scores: np.ndarray, row_offsets: np.ndarray) -> np.ndarray:
    if not len(row_offsets):
        return scores
    cohort_sizes = np.diff(row_offsets, append=len(scores))
    scores = scores - np.maximum.reduceat(scores, row_offsets).repeat(cohort_sizes)
    return scores - np.log(np.add.reduceat(np.exp(scores), row_offsets)).repeat(cohort_sizes)


def compute_loss_and_gradient(
    weights: np.ndarray, row_offsets: np.ndarray, features: csr_array
) -> tuple[float, np.ndarray]:
    """Return the negative log-likelihood of each cohort's first row, and its gradient with respect to `weights`."""
    log_probs = _compute_cohort_log_softmax(features @ weights, row_offsets)
    residuals = np.exp(log_probs)
    residuals[row_offsets] -= 1
    return -log_probs[row_offsets].sum(dtype=float), residuals @ features


def _split_sentence_blocks(stream: np.ndarray) -> Iterator[np.ndarray]:
    sentence_ends = np.flatnonzero(stream == END) + 1
    return filter(len, np.split(stream, sentence_ends[np.diff(sentence_ends // _BLOCK_TOKENS, prepend=0) > 0]))


def _encode_cohorts(words: list[str], cohorts: Mapping[str, Sequence[str]], max_competitors: int) -> list[list[int]]:
    """Return, for each of `words`, its id followed by the distinct ids of its in-vocabulary competitors."""
    get_word_id, id_lists = make_word_lookup(words), [[word_id] for word_id in range(len(words))]
    for word, competitors in cohorts.items():
        if (word_id := get_word_id(word)) > UNKNOWN:
            member_ids = dict.fromkeys(map(get_word_id, [word, *competitors]))
            id_lists[word_id] = [member_id for member_id in member_ids if member_id > UNKNOWN][: max_competitors + 1]
    return id_lists


def train_cohort_model(
    sentences: Iterable[Sequence[str]], cohorts: Mapping[str, Sequence[str]], options: CohortOptions
) -> CohortModel:
    """Fit L2-regularized weights on `sentences` by L-BFGS, where `cohorts` maps a word to its competitors."""
    stream, words = encode_with_vocabulary(sentences)
    id_lists, thread_count = _encode_cohorts(words, cohorts, options.size), count_available_cores()
    trie, counts = Trie.count_ngrams(stream, len(words), options.order)
    trie = trie.select_nodes((counts >= _MIN_FEATURE_COUNT) | (np.arange(len(counts)) <= len(words)))
    weights = np.zeros(len(trie.keys), np.float32)
    model = CohortModel(words, trie, np.cumsum([0, *map(len, id_lists)]), np.concatenate(id_lists), weights)
    extracted = map_in_threads(model.extract_cohort_features, _split_sentence_blocks(stream), thread_count)
    blocks = [(row_offsets, features) for _, row_offsets, features in extracted]
    if not (example_count := sum(len(row_offsets) for row_offsets, _ in blocks)):
        log.warning("no word of the text has a competitor, so all weights of the cohort model are 0")
        return model
    # Without a diagonal preconditioner, frequent n-grams have far larger gradients than rare ones.
    feature_counts = sum(features.sum(axis=0) for _, features in blocks)
    preconditioner = 1 / np.sqrt(options.regularisation + feature_counts / options.size)

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights[:] = float64_weights = parameters * preconditioner
        results = map_in_threads(lambda block: compute_loss_and_gradient(weights, *block), blocks, thread_count)
        losses, gradients = zip(*results, strict=True)
        penalty_gradient = options.regularisation * float64_weights
        loss = sum(losses) + penalty_gradient @ float64_weights / 2
        return loss, (sum(gradients) + penalty_gradient) * preconditioner

    initial = np.zeros(len(weights))
    result = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS})
    weights[:] = result.x * preconditioner
    mean_loss = result.fun / example_count
    log.info("trained %d weights on %d words with competitors; mean loss %.3f", len(weights), example_count, mean_loss)
    return model
