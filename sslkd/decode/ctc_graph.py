"""The CTC decoder's graph: a prefix tree of the known words' spellings, and two n-gram models as back-off automata."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.ctc_units import SPACE, CtcUnits
from sslkd.decode.ctc_options import CTC_GRAPH_FILE, CTC_VOCABULARY_FILE
from sslkd.errors import UserError
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.atomic import write_lines
from sslkd.lm.ngram import MIN_LOG_PROB, NgramModel, estimate_ngram_model
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import END, SPECIAL_TOKENS, START, UNKNOWN

# The word automaton's labels are these two, and then the spellings in lexicographic order.
END_LABEL, UNKNOWN_LABEL = range(2)
_FIRST_SPELLING_LABEL = 2
ROOT = 0
_MAX_SPELLING_LENGTH = 100

# A unigram state is its own `backoff_state`. A state's arcs end at the next state's `first_arc`.
_STATE_DTYPE = np.dtype([("first_arc", "<i4"), ("backoff_state", "<i4"), ("log_backoff", "<f4"), ("backoff", "<f4")])
# `cumulative_mass` sums, over a state's arcs up to this one, the probability in excess of the backed-off one.
_ARC_DTYPE = np.dtype([("next_state", "<i4"), ("log_prob", "<f4"), ("cumulative_mass", "<f4")])
# The labels from `first_label` to `stop_label` start with a node's prefix, and the first `word_count` equal it.
_NODE_DTYPE = np.dtype(
    [(name, "<i4") for name in ("first_child", "first_label", "stop_label", "word_count")] + [("unigram_mass", "<f4")]
)


class SearchTables(NamedTuple):
    """The arrays of the search. Both automata share `states` and `arcs`. The field names are keys of the .npz file."""

    states: np.ndarray
    arc_labels: np.ndarray
    arcs: np.ndarray
    node_units: np.ndarray
    """The last unit of each node's prefix. Nodes are in breadth-first order."""
    nodes: np.ndarray
    label_words: np.ndarray
    """The word id of each label of the word automaton."""
    unit_count: int
    word_start: int
    spelling_start: int
    is_open: bool
    """Whether the search may spell words that are not in the tree."""


class _Automaton(NamedTuple):
    states: np.ndarray
    arc_labels: np.ndarray
    arcs: np.ndarray
    start_state: int


def _build_automaton(model: NgramModel, label_word_ids: np.ndarray, first_state: int, first_arc: int) -> _Automaton:
    """Return `model` with an arc for each n-gram and each label of its last word, numbered from the two offsets."""
    trie = model.trie
    parents, suffixes, word_ids = trie.parents, trie.compute_suffix_links(), trie.words[1:]
    is_state = (np.bincount(parents, minlength=len(parents)) > 0) | (model.backoffs != 0)
    next_states = np.cumsum(is_state) - 1 + first_state
    for nodes in map(trie.get_order_slice, range(1, trie.order + 1)):
        next_states[nodes] = np.where(is_state[nodes], next_states[nodes], next_states[suffixes[nodes]])

    label_counts = np.bincount(label_word_ids, minlength=len(model.words))
    arc_counts = label_counts[word_ids]
    arc_nodes = np.arange(1, len(parents)).repeat(arc_counts)
    label_offsets = (np.cumsum(label_counts) - label_counts)[word_ids] - (np.cumsum(arc_counts) - arc_counts)
    labels = np.argsort(label_word_ids, kind="stable")[label_offsets.repeat(arc_counts) + np.arange(len(arc_nodes))]
    ranking = np.argsort(parents[arc_nodes] << 32 | labels, kind="stable")
    arc_nodes, labels = arc_nodes[ranking], labels[ranking]

    contexts, arcs = parents[arc_nodes], np.zeros(len(labels), _ARC_DTYPE)
    arcs["next_state"], arcs["log_prob"] = next_states[arc_nodes], model.log_probs[arc_nodes]
    backed_off_probs = np.exp(model.backoffs[contexts] + model.log_probs[suffixes[arc_nodes]])
    totals = np.append(0, np.cumsum(np.maximum(np.exp(model.log_probs[arc_nodes]) - backed_off_probs, 0)))
    arcs["cumulative_mass"] = totals[1:] - totals[contexts.searchsorted(contexts)]

    state_nodes = np.flatnonzero(is_state)
    states = np.zeros(len(state_nodes), _STATE_DTYPE)
    states["first_arc"] = first_arc + contexts.searchsorted(state_nodes)
    states["backoff_state"] = next_states[suffixes[state_nodes]]
    states["log_backoff"] = log_backoffs = np.append(0, model.backoffs[state_nodes[1:]])
    states["backoff"] = np.exp(np.minimum(log_backoffs, 20))
    return _Automaton(states, labels.astype(np.int32), arcs, int(next_states[START + 1]))


def _build_prefix_tree(spellings: Sequence[Sequence[int]], probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the units and the nodes of the tree of the sorted `spellings`, whose unigram probabilities are `probs`."""
    lengths, all_units = np.array(list(map(len, spellings))), np.concatenate(spellings)
    offsets, indices = np.cumsum(lengths) - lengths, np.arange(len(spellings))
    spelling_nodes = np.full(len(spellings), ROOT)
    levels, node_count = [np.array([[-1], [SPACE], [0], [len(spellings)]])], 1
    for depth in range(lengths.max()):
        indices = indices[lengths[indices] > depth]
        keys = spelling_nodes[indices] << 32 | all_units[offsets[indices] + depth]
        keys, positions, children, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        levels.append(np.array([*np.divmod(keys, 1 << 32), indices[positions], indices[positions] + counts]))
        spelling_nodes[indices], node_count = node_count + children, node_count + len(keys)
    parents, node_units, starts, stops = np.hstack(levels)
    nodes, totals = np.zeros(node_count + 1, _NODE_DTYPE), np.append(0, np.cumsum(probs))
    nodes["first_child"] = parents.searchsorted(np.arange(node_count + 1))
    nodes["word_count"] = np.bincount(spelling_nodes, minlength=node_count + 1)
    nodes["first_label"][:-1], nodes["stop_label"][:-1] = starts + _FIRST_SPELLING_LABEL, stops + _FIRST_SPELLING_LABEL
    nodes["unigram_mass"][:-1] = totals[stops] - totals[starts]
    return node_units.astype(np.int32), nodes


def estimate_spelling_model(
    spellings: Sequence[Sequence[int]], unit_count: int, order: int
) -> tuple[NgramModel, np.ndarray]:
    """Return an n-gram model of the units of `spellings`, and each unit's id in it. SPACE ends a word."""
    sentences = (list(map(str, spelling)) for spelling in spellings)
    model = estimate_ngram_model(sentences, NgramOptions(order, min_count=1))
    unit_ids = np.array([max(model.word_to_id(str(unit)), UNKNOWN) for unit in range(unit_count)])
    unit_ids[SPACE] = END
    return model, unit_ids


def read_vocabulary(directory: Path) -> list[str]:
    """Return the known words of the graph in `directory`, indexed by id, with <s>, </s> and <unk> first."""
    return (directory / CTC_VOCABULARY_FILE).read_text(encoding="utf-8").split("\n")[:-1]


@dataclass(frozen=True)
class CtcGraph:
    """The search tables, and the `units` and `words` that their indices stand for."""

    units: CtcUnits
    words: list[str]
    tables: SearchTables

    @classmethod
    def build(cls, units: CtcUnits, model: NgramModel, spelling_order: int) -> "CtcGraph":
        """Return the graph of those words of `model` that `units` can spell."""
        entries, unigram_log_probs = [], model.log_probs[model.trie.get_order_slice(1)]
        for word_id in np.flatnonzero(unigram_log_probs > MIN_LOG_PROB).tolist():
            if word_id > UNKNOWN and len(tokens := units.tokenize_text(model.words[word_id])) == 1:
                alternatives = (spelling for spelling in units.list_spellings(tokens[0]) if spelling)
                entries += [(item, tokens[0], word_id) for item in alternatives if len(item) <= _MAX_SPELLING_LENGTH]
        if not entries:
            raise UserError("the units spell none of the language model's words; check its language and script")
        spellings, entry_words, word_ids = zip(*sorted(entries), strict=True)
        output_ids = {word: index for index, word in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *entry_words]))}
        label_words = np.array([END, UNKNOWN, *map(output_ids.__getitem__, entry_words)], np.int32)

        words = _build_automaton(model, np.array([END, UNKNOWN, *word_ids]), 0, 0)
        unit_count = len(units.classes)
        spelling_model, unit_ids = estimate_spelling_model(spellings, unit_count, spelling_order)
        letters = _build_automaton(spelling_model, unit_ids, len(words.states), len(words.arcs))
        sentinel = np.array([(len(words.arcs) + len(letters.arcs), 0, 0, 0)], _STATE_DTYPE)
        tables = SearchTables(
            np.concatenate([words.states, letters.states, sentinel]),
            np.append(words.arc_labels, letters.arc_labels),
            np.append(words.arcs, letters.arcs),
            *_build_prefix_tree(spellings, np.exp(unigram_log_probs[list(word_ids)])),
            label_words=label_words,
            unit_count=unit_count,
            word_start=words.start_state,
            spelling_start=letters.start_state,
            is_open=not units.has_lexicon,
        )
        return cls(units, list(output_ids), tables)

    def write(self, directory: Path) -> None:
        """Write the tables and the words to `directory`, which gets its units separately."""
        write_lines(directory / CTC_VOCABULARY_FILE, self.words)
        write_versioned_arrays(directory / CTC_GRAPH_FILE, self.tables._asdict())

    @classmethod
    def read(cls, directory: Path) -> "CtcGraph":
        """Read the graph and the units in `directory`."""
        if not (path := directory / CTC_GRAPH_FILE).is_file():
            raise UserError(f"{directory}: has no {CTC_GRAPH_FILE}; create it with make-ctc-graph and tune-ctc")
        arrays = read_versioned_arrays(path, *SearchTables._fields)
        tables = SearchTables._make(array if array.ndim else array.item() for array in arrays)
        graph = cls(CtcUnits.read(directory), read_vocabulary(directory), tables)
        if (len(graph.words), len(graph.units.classes)) != (tables.label_words.max() + 1, tables.unit_count):
            raise UserError(f"{path}: does not match the words or the units of {directory}; create it again")
        return graph
