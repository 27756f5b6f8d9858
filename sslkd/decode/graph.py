"""The decoding graph: for each language model history, a lexical prefix tree of the words that follow it.

No two trees share a node, so a search keeps each word's predecessors distinct. A word's label is on its exit arc.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.data.lexicon import Lexicon, get_silence_column
from sslkd.data.orthography import is_symbol
from sslkd.errors import UserError, format_truncated_list
from sslkd.hmm.topology import Topology
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.atomic import create_atomic_directory, write_lines
from sslkd.io.textfile import read_lines
from sslkd.lm.ngram import LOG_ZERO, NgramModel
from sslkd.lm.text import END, START, UNKNOWN

log = logging.getLogger(__name__)

NO_WORD, NO_WORD_SYMBOL = 0, "<eps>"
_SILENCE_COST = 0.7
# Node indices are 32-bit integers.
_MAX_NODES = 2**31 - 1


class Arcs(NamedTuple):
    """The graph as arrays, whose field names are the keys of graph.npz. Costs are negative log probabilities.

    The first nodes are the histories, of which 0 is the empty one. Each later node is a phone.
    """

    start: int
    backoffs: np.ndarray
    """[history]: the history that it backs off to, which has a lower index."""
    backoff_costs: np.ndarray
    final_costs: np.ndarray
    phones: np.ndarray
    first_children: np.ndarray
    """[node + 1]: the offsets of the nodes' children, which are consecutive nodes."""
    least_costs: np.ndarray
    """[node]: the language model look-ahead, which is the minimum cost of the words that pass through the node."""
    first_exits: np.ndarray
    """[node + 1]: the offsets of the nodes' exit arcs, each of which ends a word."""
    exit_words: np.ndarray
    exit_costs: np.ndarray
    exit_histories: np.ndarray


class DecodingGraph(NamedTuple):
    arcs: Arcs
    words: list[str]
    classes: ClassTable

    def write(self, directory: Path) -> None:
        """Write graph.npz, words.txt and classes.txt to `directory`."""
        with create_atomic_directory(directory) as staging:
            write_versioned_arrays(staging / "graph.npz", self.arcs._asdict())
            write_lines(staging / "words.txt", (f"{word} {index}" for index, word in enumerate(self.words)))
            self.classes.write(staging / "classes.txt")

    @classmethod
    def read(cls, directory: Path) -> "DecodingGraph":
        """Read a directory that `write` wrote."""
        start, *arrays = read_versioned_arrays(directory / "graph.npz", *Arcs._fields)
        words = [line.fields[0] for line in read_lines(directory / "words.txt")]
        graph = cls(Arcs(int(start), *arrays), words, ClassTable.read(directory / "classes.txt"))
        if graph.arcs.phones.max() >= len(graph.classes) or graph.arcs.exit_words.max() >= len(words):
            raise UserError(
                f"{directory}: graph.npz does not match words.txt or classes.txt; run make-decoding-graph again"
            )
        return graph

    def format_fst(self, topology: Topology) -> Iterator[str]:
        """Yield the lines of the graph in OpenFst's text format, where an input label is a score column plus 1."""
        arcs = Arcs(self.arcs.start, *(array.tolist() for array in self.arcs[1:]))
        unit_states = topology.build_unit_states(len(self.classes))
        labels, internal_arcs = (unit_states.columns + 1).tolist(), unit_states.list_internal_arcs()
        history_count, state_count = len(arcs.backoffs), len(unit_states.has_self_loop)

        def get_entry_state(phone_node: int) -> int:
            return history_count + (phone_node - history_count) * state_count

        def format_exit_arcs(node: int, source: int, blocked_phone: int | None) -> Iterator[str]:
            lookahead_cost = arcs.least_costs[node]
            for child in range(arcs.first_children[node], arcs.first_children[node + 1]):
                if (phone := arcs.phones[child]) != blocked_phone:
                    cost = arcs.least_costs[child] - lookahead_cost
                    yield f"{source} {get_entry_state(child)} {labels[phone][0]} 0 {cost:.7g}"
            for arc in range(arcs.first_exits[node], arcs.first_exits[node + 1]):
                cost = arcs.exit_costs[arc] - lookahead_cost
                yield f"{source} {arcs.exit_histories[arc]} 0 {arcs.exit_words[arc]} {cost:.7g}"

        # The source of the first line is the start state.
        for history in [arcs.start, *range(arcs.start), *range(arcs.start + 1, history_count)]:
            yield from format_exit_arcs(history, history, None)
            if history:
                yield f"{history} {arcs.backoffs[history]} 0 0 {arcs.backoff_costs[history]:.7g}"
            if arcs.final_costs[history] < np.inf:
                yield f"{history} {arcs.final_costs[history]:.7g}"
        for node in range(history_count, len(arcs.phones)):
            entry_state, phone = get_entry_state(node), arcs.phones[node]
            for state in range(unit_states.first_exit_state, state_count):
                blocked_phone = phone if state < unit_states.first_repeat_state else None
                yield from format_exit_arcs(node, entry_state + state, blocked_phone)
            for source, target in internal_arcs:
                yield f"{entry_state + source} {entry_state + target} {labels[phone][target]} 0"


def _build_vocabulary(model: NgramModel, lexicon: Lexicon, classes: ClassTable) -> dict[str, list[list[int]]]:
    """Return the pronunciations of the pronounceable words: the language model's, then the rest of the lexicon's."""
    lm_words = model.words[UNKNOWN + 1 :]
    words = lm_words + [word for word in lexicon.words if model.word_to_id(word) < 0 and word != NO_WORD_SYMBOL]
    vocabulary = {word: columns for word in words if (columns := lexicon.get_pronunciation_columns(word, classes))}
    units = (phone for word in words for phones in lexicon.get_pronunciations(word) for phone in phones)
    # With letter units, punctuation symbols that are not classes are skipped.
    required_units = (unit for unit in units if lexicon.units != "letters" or not is_symbol(unit))
    missing_unit_counts = Counter(unit for unit in required_units if unit not in classes)
    missing_units = format_truncated_list([unit for unit, _ in missing_unit_counts.most_common()])
    used_columns = {column for pronunciations in vocabulary.values() for phones in pronunciations for column in phones}
    if len(missing_unit_counts) > len(used_columns):
        source = lexicon.path or "the text"
        raise UserError(f"{source}: its units, such as {missing_units}, are not the model's classes")
    lm_word_count = sum(word in vocabulary for word in lm_words)
    if not lm_word_count:
        examples = format_truncated_list(lm_words)
        raise UserError(f"{lexicon.path}: has none of the language model's words, such as {examples}")
    if missing_unit_counts:
        log.warning("skipped the pronunciations with %s, which the class table lacks", missing_units)
    other_count = len(vocabulary) - lm_word_count
    log.info("%d of the model's %d words can be pronounced, and %d more", lm_word_count, len(lm_words), other_count)
    return vocabulary


def build_graph(model: NgramModel, lexicon: Lexicon, classes: ClassTable) -> DecodingGraph:
    """Compose `model` with `lexicon` and optional silence. Words that only `lexicon` has get the cost of <unk>."""
    vocabulary = _build_vocabulary(model, lexicon, classes)
    lm_ids = np.array([model.word_to_id(word) for word in vocabulary])
    lm_id_to_label = np.zeros(len(model.words), np.int64)
    lm_id_to_label[lm_ids[lm_ids >= 0]] = 1 + np.flatnonzero(lm_ids >= 0)
    trie, suffixes = model.trie, model.trie.compute_suffix_links()
    parents, words = trie.parents[1:], trie.words[1:]
    is_history = np.bincount(parents, minlength=len(trie.keys)) > 0
    # An n-gram with no continuation backs off to its longest suffix that has one.
    histories, backoff_costs = np.cumsum(is_history) - 1, np.zeros(len(trie.keys))
    for ngrams in map(trie.get_order_slice, range(1, trie.order + 1)):
        histories[ngrams] = np.where(is_history[ngrams], histories[ngrams], histories[suffixes[ngrams]])
        suffix_costs = backoff_costs[suffixes[ngrams]] - model.backoffs[ngrams]
        backoff_costs[ngrams] = np.where(is_history[ngrams], 0, suffix_costs)
    history_count, is_sentence_end = int(is_history.sum()), words == END
    final_costs = np.full(history_count, np.inf, np.float32)
    final_costs[histories[parents[is_sentence_end]]] = -model.log_probs[1:][is_sentence_end]
    # Word arcs, as parallel arrays of source history, word label, cost and target history.
    ngram_arcs = histories[parents], lm_id_to_label[words], (backoff_costs - model.log_probs)[1:], histories[1:]
    is_usable = (lm_id_to_label[words] > 0) & (model.log_probs[1:] > LOG_ZERO)
    unknown_word_arcs = np.broadcast_arrays(0, 1 + np.flatnonzero(lm_ids < 0), -model.unknown_log_prob, 0)
    silence_arcs = np.broadcast_arrays(np.arange(history_count), NO_WORD, _SILENCE_COST, np.arange(history_count))
    arc_fields = zip([field[is_usable] for field in ngram_arcs], unknown_word_arcs, silence_arcs, strict=True)
    sources, labels, costs, targets = map(np.concatenate, arc_fields)
    pronunciations = [[[get_silence_column(classes)]], *vocabulary.values()]
    phones, first_children, least_costs, first_exits, exit_arcs = _build_prefix_trees(
        history_count, sources, labels, costs.astype(np.float32), pronunciations
    )
    arcs = Arcs(
        int(histories[START + 1]),
        histories[suffixes[is_history]].astype(np.int32),
        (backoff_costs[suffixes] - model.backoffs)[is_history].astype(np.float32),
        final_costs,
        phones,
        first_children,
        least_costs,
        first_exits,
        labels[exit_arcs].astype(np.int32),
        costs[exit_arcs].astype(np.float32),
        targets[exit_arcs].astype(np.int32),
    )
    log.info("the graph has %d histories and %d phones", history_count, len(arcs.phones) - history_count)
    return DecodingGraph(arcs, [NO_WORD_SYMBOL, *vocabulary], classes)


def _build_prefix_trees(
    root_count: int, sources: np.ndarray, words: np.ndarray, costs: np.ndarray, pronunciations: list[list[list[int]]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Build the trees breadth first. Return the four arrays of `Arcs` that describe nodes, and each exit's word arc."""
    sequences = [phones for word in pronunciations for phones in word]
    phones, phone_offsets = np.concatenate(sequences), np.cumsum([0, *map(len, sequences)])
    sequence_offsets = np.cumsum([0, *map(len, pronunciations)])
    # There is one path for each pronunciation of each word arc.
    path_counts = np.diff(sequence_offsets)[words]
    path_arcs = np.repeat(np.arange(len(words)), path_counts)
    active_paths = np.arange(len(path_arcs))
    path_sequences = np.repeat(sequence_offsets[words + 1] - np.cumsum(path_counts), path_counts) + active_paths
    path_nodes, depth, node_count = sources[path_arcs], 0, root_count
    node_keys, min_costs = [], [np.zeros(root_count, np.float32)]
    while len(active_paths):
        next_phones = phones[phone_offsets[path_sequences[active_paths]] + depth]
        keys, key_indices = np.unique(path_nodes[active_paths] << 32 | next_phones, return_inverse=True)
        node_keys.append(keys)
        min_costs.append(np.full(len(keys), np.inf, np.float32))
        np.minimum.at(min_costs[-1], key_indices, costs[path_arcs[active_paths]])
        path_nodes[active_paths] = node_count + key_indices
        node_count, depth = node_count + len(keys), depth + 1
        if node_count > _MAX_NODES:
            raise UserError(f"the graph has more than the limit of {_MAX_NODES:,} nodes; prune the language model")
        active_paths = active_paths[np.diff(phone_offsets)[path_sequences[active_paths]] > depth]
    parents, node_phones = np.divmod(np.concatenate(node_keys), 1 << 32)

    def compute_offsets(nodes: np.ndarray) -> np.ndarray:
        return np.append(0, np.cumsum(np.bincount(nodes, minlength=node_count))).astype(np.int32)

    return (
        np.pad(node_phones, (root_count, 0)).astype(np.int32),
        root_count + compute_offsets(parents),
        np.concatenate(min_costs),
        compute_offsets(path_nodes),
        path_arcs[np.argsort(path_nodes, kind="stable")],
    )
