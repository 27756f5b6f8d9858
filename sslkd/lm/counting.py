"""The counts of Kneser-Ney smoothing, in memory that does not grow with the n-grams that are pruned.

An n-gram's counts, and those of all others with its context, come from the occurrences of its first word. So the
vocabulary is cut into ranges, and each range's n-grams are counted and pruned before the next.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sslkd.lm.options import NgramOptions
from sslkd.lm.text import END, START
from sslkd.lm.trie import Trie, pack_keys, unpack_parents, unpack_word_ids

_RANGE_COUNT = 24
_MAX_HISTOGRAM_COUNT = 5


class NgramCounts(NamedTuple):
    """The n-grams that are kept, and the statistics of all that were seen."""

    trie: Trie
    counts: np.ndarray
    """[node]: the number of distinct preceding words. At the highest order and after <s>, that of occurrences."""
    context_totals: np.ndarray
    """[node]: the sum of `counts` over the n-grams with the same context, pruned or not."""
    histograms: np.ndarray
    """[order - 1, count]: the number of n-grams with each count, pruned or not. The last column has all higher ones."""
    singleton_count: int
    """The number of words that occur once."""


class _OrderCounts(NamedTuple):
    """The kept n-grams of one order and one range. A key's parent is an index among those of the order below."""

    keys: np.ndarray
    counts: np.ndarray
    context_totals: np.ndarray
    histogram: np.ndarray


def _count_predecessors(nodes: np.ndarray, previous_words: np.ndarray, node_count: int) -> np.ndarray:
    pairs = np.sort(pack_keys(nodes, previous_words))
    return np.bincount(unpack_parents(pairs[np.diff(pairs, prepend=-1) > 0]), minlength=node_count)


def _count_range(stream: np.ndarray, word_ids: range, options: NgramOptions) -> Iterator[_OrderCounts]:
    """Yield, for each order, the n-grams of `stream` [token] whose first word is in `word_ids`."""
    positions = np.flatnonzero((stream >= word_ids.start) & (stream < word_ids.stop))
    keys, nodes = np.array(word_ids), stream[positions] - word_ids.start
    kept_indices = np.zeros(1, np.int64)
    for order in range(1, options.order + 1):
        if order > 1:
            is_continued = stream[positions + order - 2] != END
            positions = positions[is_continued]
            keys, nodes = np.unique(pack_keys(nodes[is_continued], stream[positions + order - 1]), return_inverse=True)
        counts = np.bincount(nodes, minlength=len(keys))
        is_kept = counts >= (options.min_count if order > 2 else 0)
        if order < options.order:
            # Each occurrence at the start of a sentence counts as another predecessor.
            previous_words = np.where(stream[positions] == START, np.arange(len(positions)), stream[positions - 1])
            counts = _count_predecessors(nodes, previous_words, len(keys))
        if order == 1:
            counts[keys == START] = 0
        parents = unpack_parents(keys)
        yield _OrderCounts(
            pack_keys(kept_indices[parents[is_kept]], unpack_word_ids(keys[is_kept])),
            counts[is_kept].astype(np.int32),
            np.bincount(parents, counts)[parents[is_kept]].astype(np.int32),
            np.bincount(np.minimum(counts, _MAX_HISTOGRAM_COUNT), minlength=_MAX_HISTOGRAM_COUNT + 1),
        )
        kept_indices = np.cumsum(is_kept) - 1


def count_ngrams(stream: np.ndarray, vocabulary_size: int, options: NgramOptions) -> NgramCounts:
    """Count the n-grams of `stream` [token], and prune those of order 3 or more that are below `options.min_count`."""
    word_counts = np.zeros(vocabulary_size, np.int64)
    np.add.at(word_counts, stream, 1)
    range_ends = np.searchsorted(word_counts.cumsum(), np.linspace(0, len(stream), _RANGE_COUNT + 1)[1:-1]) + 1
    bounds = np.unique([0, *range_ends, vocabulary_size])
    ranges = [list(_count_range(stream, range(*pair), options)) for pair in pairwise(bounds)]
    orders = list(zip(*ranges, strict=True))
    trie = Trie.from_vocabulary_size(vocabulary_size)
    for lower_parts, parts in pairwise(orders):
        offsets = np.cumsum([trie.order_offsets[-2], *(len(part.keys) for part in lower_parts[:-1])])
        for part, offset in zip(parts, offsets, strict=True):
            part.keys[:] = pack_keys(unpack_parents(part.keys) + offset, unpack_word_ids(part.keys))
        trie = trie.append_order(np.concatenate([part.keys for part in parts]))
    root = np.zeros(1, np.int32)
    counts = np.concatenate([root, *(part.counts for parts in orders for part in parts)])
    context_totals = np.concatenate([root, *(part.context_totals for parts in orders for part in parts)])
    unigrams = trie.get_order_slice(1)
    context_totals[unigrams] = counts[unigrams].sum()
    histograms = np.array([[part.histogram for part in parts] for parts in orders]).sum(axis=1)
    return NgramCounts(trie, counts, context_totals, histograms, int((word_counts == 1).sum()))
