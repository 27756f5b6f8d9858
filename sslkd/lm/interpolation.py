"""Static linear interpolation of back-off n-gram models, as by SRILM's -mix-lm."""

from collections.abc import Sequence

import numpy as np

from sslkd.lm.ngram import LOG_ZERO, NgramModel
from sslkd.lm.trie import Trie, pack_keys

# Keeps a back-off weight finite where rounding leaves a context with no probability mass.
_MIN_MASS = 1e-9


def _merge_tries(models: Sequence[NgramModel], words: list[str]) -> tuple[Trie, list[np.ndarray]]:
    """Return the union of the n-grams of `models` over `words`, and each model's map [node] into it."""
    word_ids = {word: word_id for word_id, word in enumerate(words)}
    trie = Trie.from_vocabulary_size(len(words))
    node_maps = [np.array([0, *(word_ids[word] + 1 for word in model.words)]) for model in models]
    for order in range(2, max(model.trie.order for model in models) + 1):
        key_arrays = []
        for model, node_map in zip(models, node_maps, strict=True):
            keys = model.trie.keys[model.trie.get_order_slice(order) if order <= model.trie.order else slice(0)]
            key_arrays.append(pack_keys(node_map[keys >> 32], node_map[(keys & 0xFFFFFFFF) + 1] - 1))
        unique_keys, key_indices = np.unique(np.concatenate(key_arrays), return_inverse=True)
        new_nodes = np.split(len(trie.keys) + key_indices, np.cumsum(list(map(len, key_arrays)))[:-1])
        node_maps = list(map(np.append, node_maps, new_nodes))
        trie = trie.append_order(unique_keys)
    return trie, node_maps


def interpolate_models(models: Sequence[NgramModel], weights: Sequence[float]) -> NgramModel:
    """Return the mixture of `models`, in which a word has probability 0 under a model whose vocabulary lacks it.

    The n-grams of any of the models have their exact mixed probabilities, and back-off weights normalize the rest.
    """
    words = list(dict.fromkeys(word for model in models for word in model.words))
    trie, node_maps = _merge_tries(models, words)
    parents, suffixes, node_count = trie.parents, trie.compute_suffix_links(), len(trie.keys)
    mixed_probs = np.zeros(node_count)
    for model, weight, node_map in zip(models, weights, node_maps, strict=True):
        probs, backoffs = np.zeros(node_count), np.ones(node_count)
        probs[node_map], backoffs[node_map] = np.exp(model.log_probs), np.exp(model.backoffs)
        for nodes in map(trie.get_order_slice, range(2, trie.order + 1)):
            probs[nodes] = np.where(probs[nodes] > 0, probs[nodes], backoffs[parents[nodes]] * probs[suffixes[nodes]])
        mixed_probs += weight * probs
    nodes = slice(trie.order_offsets[2], None)
    remaining_mass, remaining_lower_mass = (
        np.maximum(1 - np.bincount(parents[nodes], probs, node_count), _MIN_MASS)
        for probs in (mixed_probs[nodes], mixed_probs[suffixes[nodes]])
    )
    log_probs = np.log(np.maximum(mixed_probs, np.exp(LOG_ZERO)))
    return NgramModel(words, trie, log_probs, np.log(remaining_mass / remaining_lower_mass))
