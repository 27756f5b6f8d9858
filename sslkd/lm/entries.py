"""Builds a back-off model from n-gram entries that may be unsorted, duplicated, or without their contexts."""

import logging
from typing import NamedTuple

import numpy as np

from sslkd.errors import UserError, format_truncated_list
from sslkd.lm.ngram import LOG_ZERO, MIN_LOG_PROB, NgramModel
from sslkd.lm.text import END, START, UNKNOWN
from sslkd.lm.trie import ABSENT, LOOKUP_BATCH_SIZE, Trie, pack_keys

log = logging.getLogger(__name__)


class NgramEntries(NamedTuple):
    """The n-grams of one order."""

    word_ids: np.ndarray
    """[n-gram, order]"""
    values: np.ndarray
    """[n-gram, 2]: natural-log probabilities and back-off weights."""


def _sort_entries(keys: np.ndarray, values: np.ndarray, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `keys` and their `values`. Of duplicates, the most probable one is kept."""
    indices = np.argsort(keys)
    sorted_keys = keys[indices]
    if duplicate_count := int((is_duplicate := sorted_keys[1:] == sorted_keys[:-1]).sum()):
        log.warning("%s: %d n-gram(s) are duplicates; the most probable of each is kept", source, duplicate_count)
        is_first = np.append(True, ~is_duplicate)
        indices, sorted_keys = np.lexsort((-values[:, 0], keys))[is_first], sorted_keys[is_first]
    return sorted_keys, values[indices]


def _build_unigram_model(words: list[str], entries: NgramEntries, source: str) -> NgramModel:
    word_ids, values = _sort_entries(entries.word_ids[:, 0], entries.values, source)
    log_probs, backoffs = np.full(len(words), -np.inf), np.zeros(len(words))
    log_probs[word_ids], backoffs[word_ids] = values.T
    is_missing, is_nonzero = log_probs == -np.inf, log_probs > MIN_LOG_PROB
    is_missing[[START, END, UNKNOWN]] = False, not is_nonzero[END], False
    is_nonzero[START] = False
    if not is_nonzero.any():
        raise UserError("has no 1-gram with a probability above 0; write it again")
    if is_missing.any():
        missing_words = format_truncated_list([words[word_id] for word_id in np.flatnonzero(is_missing)])
        log.warning("%s: has no 1-gram probability for %s, so that of the rarest word is used", source, missing_words)
    log_probs = np.where(is_nonzero, log_probs, np.where(is_missing, log_probs[is_nonzero].min(), LOG_ZERO))
    trie = Trie.from_vocabulary_size(len(words))
    return NgramModel(words, trie, np.append(LOG_ZERO, log_probs), np.append(0, backoffs))


def _extend_prefixes(trie: Trie, prefix_nodes: np.ndarray, word_ids: np.ndarray) -> np.ndarray:
    """Return the node of each prefix followed by its word, or ABSENT, as int32."""
    nodes = np.empty(len(prefix_nodes), np.int32)
    for start in range(0, len(nodes), LOOKUP_BATCH_SIZE):
        batch = slice(start, start + LOOKUP_BATCH_SIZE)
        nodes[batch] = trie.find_nodes(prefix_nodes[batch], word_ids[batch])
    return nodes


def _compute_backed_off_entries(model: NgramModel, word_ids: np.ndarray, prefix_nodes: np.ndarray) -> np.ndarray:
    """Return values [n-gram, 2] that leave every score unchanged, for n-grams one word longer than `model`'s."""
    order = word_ids.shape[1]
    log_probs = model.score_words(word_ids.ravel().astype(np.int64))[order - 1 :: order] + model.backoffs[prefix_nodes]
    return np.column_stack([log_probs, np.zeros(len(log_probs))]).astype(np.float32)


def build_model(words: list[str], entries: list[NgramEntries], source: str) -> NgramModel:
    """Build the model of `entries`, which has one item for each order and is emptied to release its memory.

    A context that was pruned is restored with its backed-off probability, so the n-grams that extend it are used.
    """
    model = _build_unigram_model(words, entries.pop(0), source)
    # For each remaining order, the node of each n-gram's first `model.trie.order` words.
    prefixes = [section.word_ids[:, 0] + 1 for section in entries]
    while entries:
        column = model.trie.order
        keys = pack_keys(prefixes.pop(0), entries[0].word_ids[:, -1])
        keys, values = _sort_entries(keys, entries.pop(0).values, source)
        while True:
            trie = model.trie.append_order(keys)
            extended = [
                _extend_prefixes(trie, nodes, section.word_ids[:, column])
                for nodes, section in zip(prefixes, entries, strict=True)
            ]
            masks = [nodes == ABSENT for nodes in extended]
            if not any(mask.any() for mask in masks):
                break
            word_ids = np.vstack([part.word_ids[mask, : column + 1] for part, mask in zip(entries, masks, strict=True)])
            parents = np.concatenate([nodes[mask] for nodes, mask in zip(prefixes, masks, strict=True)])
            missing_keys, rows = np.unique(pack_keys(parents, word_ids[:, -1]), return_index=True)
            missing_values = _compute_backed_off_entries(model, word_ids[rows], parents[rows])
            keys, values = _sort_entries(np.append(keys, missing_keys), np.vstack([values, missing_values]), source)
        del keys
        log_probs = np.append(model.log_probs, values[:, 0])
        model, prefixes = NgramModel(words, trie, log_probs, np.append(model.backoffs, values[:, 1])), extended
    model.log_probs[model.log_probs < MIN_LOG_PROB] = LOG_ZERO
    model.backoffs[model.trie.get_order_slice(model.trie.order)] = 0
    return model
