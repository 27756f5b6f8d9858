"""An n-gram trie stored as sorted keys. Node 0 is the root, node w + 1 is the unigram w, and higher orders follow."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sslkd.errors import UserError
from sslkd.lm.text import START

ABSENT = -1
# A key holds its parent node in the upper 31 bits of an int64.
_MAX_NODES = 2**31 - 1
LOOKUP_BATCH_SIZE = 1 << 18
"""The number of n-grams to pass to `find_nodes` at once, which bounds its temporary arrays."""


def pack_keys(parents: np.ndarray, word_ids: np.ndarray) -> np.ndarray:
    """Pack parent nodes and word ids into int64 keys, which are negative if either part is ABSENT."""
    return parents.astype(np.int64) << 32 | word_ids


def unpack_parents(keys: np.ndarray) -> np.ndarray:
    """Return the parent node of each of the `keys` from `pack_keys`."""
    return keys >> 32


def unpack_word_ids(keys: np.ndarray) -> np.ndarray:
    """Return the word id of each of the `keys` from `pack_keys`."""
    return keys & 0xFFFFFFFF


def _get_previous_nodes(nodes: np.ndarray, stream: np.ndarray) -> np.ndarray:
    """Shift `nodes` [token] by one position, so that no n-gram crosses the start of a sentence."""
    return np.where(stream == START, ABSENT, np.roll(nodes, 1))


class Trie(NamedTuple):
    """A set of n-grams that contains every prefix of its members."""

    keys: np.ndarray
    order_offsets: np.ndarray
    """The n-grams of order n are the nodes in range(order_offsets[n], order_offsets[n + 1])."""

    @classmethod
    def from_vocabulary_size(cls, vocabulary_size: int) -> "Trie":
        """Return a trie of unigrams."""
        return cls(np.arange(-1, vocabulary_size), np.array([0, 1, vocabulary_size + 1]))

    @classmethod
    def count_ngrams(cls, stream: np.ndarray, vocabulary_size: int, order: int) -> tuple["Trie", np.ndarray]:
        """Return the trie of the n-grams of `stream` [token] up to `order`, and their counts [node]."""
        trie, nodes = cls.from_vocabulary_size(vocabulary_size), stream + 1
        counts = [np.bincount(nodes, minlength=vocabulary_size + 1)]
        for _ in range(order - 1):
            keys = pack_keys(_get_previous_nodes(nodes, stream), stream)
            unique_keys, key_indices, key_counts = np.unique(keys[keys >= 0], return_inverse=True, return_counts=True)
            nodes = np.full(len(stream), ABSENT)
            nodes[keys >= 0] = len(trie.keys) + key_indices
            trie = trie.append_order(unique_keys)
            counts.append(key_counts)
        return trie, np.concatenate(counts)

    def append_order(self, keys: np.ndarray) -> "Trie":
        """Return a trie with one more order, whose n-grams are the sorted `keys`."""
        if len(self.keys) + len(keys) > _MAX_NODES:
            raise UserError(f"the text exceeds the limit of {_MAX_NODES:,} distinct n-grams; lower --order")
        return Trie(np.concatenate([self.keys, keys]), np.append(self.order_offsets, len(self.keys) + len(keys)))

    def select_nodes(self, is_kept: np.ndarray) -> "Trie":
        """Return the subtrie of the mask `is_kept` [node], which includes all unigrams and each kept node's parent."""
        new_nodes = np.append(0, np.cumsum(is_kept))
        keys = np.append(-1, pack_keys(new_nodes[self.parents[is_kept][1:]], self.words[is_kept][1:]))
        return Trie(keys, new_nodes[self.order_offsets])

    @property
    def order(self) -> int:
        """The highest n-gram order."""
        return len(self.order_offsets) - 2

    @property
    def parents(self) -> np.ndarray:
        """The node of each n-gram's context, which is the n-gram without its last word."""
        return np.maximum(unpack_parents(self.keys), 0)

    @property
    def words(self) -> np.ndarray:
        """The id of each n-gram's last word."""
        return unpack_word_ids(self.keys)

    def get_order_slice(self, order: int) -> slice:
        """Return the range of the nodes of `order`."""
        return slice(self.order_offsets[order], self.order_offsets[order + 1])

    def find_nodes(self, parents: np.ndarray, word_ids: np.ndarray) -> np.ndarray:
        """Return the child of each of `parents` for the corresponding word id, or ABSENT."""
        keys = pack_keys(parents, word_ids)
        query_indices = np.flatnonzero(keys >= 0)
        # Sorted queries have better cache locality, which outweighs the cost of sorting.
        query_indices = query_indices[np.argsort(keys[query_indices])]
        nodes, keys = np.full(len(keys), ABSENT), keys[query_indices]
        candidates = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        nodes[query_indices] = np.where(self.keys[candidates] == keys, candidates, ABSENT)
        return nodes

    def find_ending_ngrams(self, stream: np.ndarray) -> list[np.ndarray]:
        """Return, for each order from 1, the node of the n-gram that ends at each token of `stream`, or ABSENT."""
        nodes = [np.where(stream < 0, ABSENT, stream + 1)]
        for _ in range(self.order - 1):
            nodes.append(self.find_nodes(_get_previous_nodes(nodes[-1], stream), stream))
        return nodes

    def compute_suffix_links(self) -> np.ndarray:
        """Return the node of each n-gram's longest proper suffix in the trie."""
        suffixes = np.zeros(len(self.keys), np.int64)
        for order_start, order_end in pairwise(self.order_offsets[2:]):
            for start in range(order_start, order_end, LOOKUP_BATCH_SIZE):
                pending = np.arange(start, min(start + LOOKUP_BATCH_SIZE, order_end))
                contexts = unpack_parents(self.keys[pending])
                while len(pending):
                    contexts = suffixes[contexts]
                    suffixes[pending] = links = self.find_nodes(contexts, unpack_word_ids(self.keys[pending]))
                    pending, contexts = pending[links == ABSENT], contexts[links == ABSENT]
        return suffixes
