"""Token-passing beam search through the decoding graph, with a lattice arc for each word that ends within the beam."""

import threading
from typing import NamedTuple

import numba
import numpy as np

from sslkd.decode.graph import NO_WORD, Arcs
from sslkd.decode.lattice import Lattice
from sslkd.decode.options import SearchOptions
from sslkd.errors import UserError
from sslkd.hmm.topology import Topology, UnitStates
from sslkd.lm.options import MAX_ORDER

MAX_FRAMES = 120_000
# With max_active, these bound the work for a frame, even if all scores are equal.
_TOKENS_PER_WORD_END, _MAX_ARCS_PER_FRAME = 10, 20
_HISTOGRAM_BINS = 256
_NONE = -1
_compile_kernel = numba.njit(cache=True, nogil=True)
# The numbers of lattice states and of lattice arcs.
_Counts = tuple[int, int]


class _Tokens(NamedTuple):
    """The active phone nodes, in the first `size` rows."""

    costs: np.ndarray
    """[token, HMM state]"""
    links: np.ndarray
    """[token, 1 + HMM state]: the graph node, then the lattice state at which each HMM state's word began."""
    size: int
    cutoff: float
    """The pruning threshold of `costs`."""


class _RawLattice(NamedTuple):
    """The unsorted and unpruned lattice, in the first `counts` rows."""

    states: np.ndarray
    """Rows of (frame, history, best cost)."""
    arcs: np.ndarray
    """Rows of (source, target, word, graph cost, scaled acoustic cost)."""
    counts: _Counts
    first_latest_state: int
    """The first state of the latest frame that has any."""


class Decoder:
    """A word decoder, which threads may share."""

    def __init__(self, arcs: Arcs, topology: Topology, options: SearchOptions) -> None:
        self.arcs, self.options = arcs, options
        self.unit_states = topology.build_unit_states(int(arcs.phones.max()) + 1)
        self._thread_local = threading.local()

    def start_utterance(self) -> "UtteranceSearch":
        """Return a new search, which is independent of this decoder's other searches."""
        return UtteranceSearch(self)

    def decode_utterance(self, log_likelihoods: np.ndarray) -> Lattice:
        """Return the lattice of a complete utterance's `log_likelihoods` [frame, class]."""
        search = self.start_utterance()
        search.advance_frames(log_likelihoods)
        return search.finalize_lattice()

    def get_node_to_row(self) -> np.ndarray:
        """Return this thread's scratch map from a phone node to its token, and from a history to its lattice state."""
        if not hasattr(self._thread_local, "node_to_row"):
            # Every entry is _NONE between calls of the kernels.
            self._thread_local.node_to_row = np.full(len(self.arcs.phones), _NONE, np.int32)
        return self._thread_local.node_to_row


class UtteranceSearch:
    """The search of one utterance. Its lattice does not depend on how the frames are divided into chunks."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._frame_count = decoder, 0
        options, state_count = decoder.options, len(decoder.unit_states.has_self_loop)
        beam = float(options.beam)
        self._tokens = _Tokens(np.empty((0, state_count)), np.empty((0, state_count + 1), np.int32), 0, beam)
        self._lattice = _RawLattice(np.empty((0, 3)), np.empty((0, 5)), (0, 0), 0)
        self._settings = beam, options.max_active, float(options.word_penalty)

    def advance_frames(self, log_likelihoods: np.ndarray) -> None:
        """Search the next chunk of `log_likelihoods` [frame, class]."""
        if self._frame_count + len(log_likelihoods) > MAX_FRAMES:
            raise UserError(f"is longer than the limit of {MAX_FRAMES} frames; split it with a segments file")
        relative_costs = log_likelihoods.max(axis=1, keepdims=True) - log_likelihoods
        costs = (self._decoder.options.acoustic_scale * relative_costs).astype(np.float32)
        self._tokens, self._lattice = self._run_kernel(costs, is_final=False)
        self._frame_count += len(costs)

    def finalize_lattice(self) -> Lattice:
        """Return the pruned lattice of the frames so far, with acoustic costs relative to each frame's best class."""
        options = self._decoder.options
        _, (states, arcs, (state_count, arc_count), _) = self._run_kernel(np.empty((0, 0), np.float32), is_final=True)
        frames, histories = states[:state_count, :2].astype(np.int64).T
        sources, targets, words = arcs[:arc_count, :3].astype(np.int64).T
        graph_costs, scaled_acoustic_costs = arcs[:arc_count, 3:].T
        acoustic_costs = np.maximum(scaled_acoustic_costs / options.acoustic_scale, 0)
        # The order is topological, because backoff arcs lead to lower histories within a frame.
        ranks = np.empty(state_count, np.int64)
        ranks[np.lexsort((-histories, frames))] = np.arange(state_count)
        lattice = Lattice(ranks[sources], ranks[targets], words, graph_costs, acoustic_costs, np.sort(frames))
        max_arcs = _MAX_ARCS_PER_FRAME * (1 + self._frame_count)
        return lattice.sort_arcs().prune_arcs(options, options.lattice_beam, max_arcs)

    def _run_kernel(self, costs: np.ndarray, is_final: bool) -> tuple[_Tokens, _RawLattice]:
        graph = self._decoder.arcs, self._decoder.unit_states, self._decoder.get_node_to_row()
        progress = self._tokens, self._lattice, self._frame_count
        return _run_beam_search(*graph, *progress, costs, is_final, *self._settings)


@_compile_kernel
def _run_beam_search(
    arcs: Arcs,
    unit_states: UnitStates,
    node_to_row: np.ndarray,
    tokens: _Tokens,
    lattice: _RawLattice,
    first_frame: int,
    costs: np.ndarray,
    is_final: bool,
    beam: float,
    max_active: int,
    word_penalty: float,
) -> tuple[_Tokens, _RawLattice]:
    """Search `costs` [frame, column]; if `is_final`, then end the last words and add the lattice's final state."""
    token_costs, token_links, token_count, cutoff = tokens
    states, lattice_arcs, counts, first_latest_state = lattice
    max_word_ends, end_frame = max(1, max_active // _TOKENS_PER_WORD_END), first_frame + len(costs)
    for frame in range(first_frame, end_frame + is_final):
        phone_ends, word_ends = _collect_exits(
            arcs, unit_states, token_costs[:token_count], token_links, cutoff, word_penalty
        )
        word_cutoff = _compute_cutoff(word_ends[:, 0], cutoff if frame < end_frame else np.inf, max_word_ends)
        word_ends = word_ends[word_ends[:, 0] < word_cutoff]
        # Each word can add a state and an arc for every order that its history backs off to.
        first_state, max_new_rows = counts[0], (MAX_ORDER + 1) * (len(word_ends) + 1)
        states = _ensure_capacity(states, counts[0] + max_new_rows)
        lattice_arcs = _ensure_capacity(lattice_arcs, counts[1] + max_new_rows)
        if not frame:
            counts = _relax_history(arcs, node_to_row, states, lattice_arcs, counts, arcs.start, 0.0)
        for row in range(min(len(word_ends), 2 * max_word_ends)):
            cost, exit_arc, source = word_ends[row, 0], int(word_ends[row, 1]), int(word_ends[row, 2])
            word, history = arcs.exit_words[exit_arc], arcs.exit_histories[exit_arc]
            counts = _relax_history(arcs, node_to_row, states, lattice_arcs, counts, history, cost)
            graph_cost = arcs.exit_costs[exit_arc]
            acoustic_cost = cost - states[source, 2] - graph_cost - word_penalty * (word != NO_WORD)
            counts = _add_arc(lattice_arcs, counts, source, node_to_row[history], word, graph_cost, acoustic_cost)
        for state in range(first_state, counts[0]):
            node_to_row[int(states[state, 1])] = _NONE
            states[state, 0], first_latest_state = frame, first_state
        if frame == end_frame:
            break
        frame_costs = costs[frame - first_frame]
        token_count, best_cost = _advance_tokens(
            arcs, unit_states, node_to_row, token_costs[:token_count], token_links, frame_costs, cutoff, 2 * max_active
        )
        parents = _prepend_word_starts(phone_ends, states, first_state, counts[0], cutoff)
        nodes = parents[:, 1].astype(np.int64)
        capacity = token_count + (arcs.first_children[nodes + 1] - arcs.first_children[nodes]).sum()
        token_costs, token_links = _ensure_capacity(token_costs, capacity), _ensure_capacity(token_links, capacity)
        entry_costs = frame_costs[unit_states.columns[:, 0]]
        token_count, best_cost = _enter_children(
            arcs, node_to_row, token_costs, token_links, token_count, parents, entry_costs, best_cost, beam
        )
        cutoff = best_cost + beam
        if token_count > max_active:
            cutoff = _compute_cutoff(_compute_row_minima(token_costs[:token_count]), cutoff, max_active)
    for token in range(token_count):
        node_to_row[token_links[token, 0]] = _NONE
    if is_final:
        # If no word ends in the last frame, the latest words that did end are final.
        final_state = counts[0]
        states = _ensure_capacity(states, final_state + 1)
        lattice_arcs = _ensure_capacity(lattice_arcs, counts[1] + final_state - first_latest_state)
        states[final_state, 0], states[final_state, 1] = end_frame, _NONE
        counts = final_state + 1, counts[1]
        for state in range(first_latest_state, final_state):
            final_cost = arcs.final_costs[int(states[state, 1])]
            if final_cost < np.inf:
                counts = _add_arc(lattice_arcs, counts, state, final_state, NO_WORD, final_cost, 0.0)
    tokens = _Tokens(token_costs, token_links, token_count, cutoff)
    return tokens, _RawLattice(states, lattice_arcs, counts, first_latest_state)


@_compile_kernel
def _collect_exits(
    arcs: Arcs,
    unit_states: UnitStates,
    token_costs: np.ndarray,
    token_links: np.ndarray,
    cutoff: float,
    word_penalty: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the phones and the words that can end now.

    A phone's row is (cost without look-ahead, node, lattice state, the phone that may not follow or _NONE), and a
    word's is (cost, exit arc, lattice state). A word that starts with the previous word's last phone is not blocked.
    """
    exit_states = range(unit_states.first_exit_state, token_costs.shape[1])
    phone_ends, phone_count, word_count = np.empty((len(token_costs) * len(exit_states), 4)), 0, 0
    for state in exit_states:
        for token in range(len(token_costs)):
            if token_costs[token, state] < cutoff:
                node = token_links[token, 0]
                phone_ends[phone_count, 0] = token_costs[token, state] - arcs.least_costs[node]
                phone_ends[phone_count, 1], phone_ends[phone_count, 2] = node, token_links[token, state + 1]
                phone_ends[phone_count, 3] = arcs.phones[node] if state < unit_states.first_repeat_state else _NONE
                phone_count += 1
                word_count += arcs.first_exits[node + 1] - arcs.first_exits[node]
    word_ends, word_count = np.empty((word_count, 3)), 0
    for row in range(phone_count):
        node = int(phone_ends[row, 1])
        for exit_arc in range(arcs.first_exits[node], arcs.first_exits[node + 1]):
            penalty = word_penalty * (arcs.exit_words[exit_arc] != NO_WORD)
            word_ends[word_count, 0] = phone_ends[row, 0] + arcs.exit_costs[exit_arc] + penalty
            word_ends[word_count, 1], word_ends[word_count, 2] = exit_arc, phone_ends[row, 2]
            word_count += 1
    return phone_ends[:phone_count], word_ends


@_compile_kernel
def _prepend_word_starts(
    phone_ends: np.ndarray, states: np.ndarray, first_state: int, end_state: int, cutoff: float
) -> np.ndarray:
    """Return `phone_ends` after a row of the same form for each of these lattice states that is below `cutoff`."""
    word_starts, count = np.empty((end_state - first_state, 4)), 0
    for state in range(first_state, end_state):
        if states[state, 2] < cutoff:
            word_starts[count, 0], word_starts[count, 1] = states[state, 2], states[state, 1]
            word_starts[count, 2], word_starts[count, 3] = state, _NONE
            count += 1
    return np.concatenate((word_starts[:count], phone_ends))


@_compile_kernel
def _add_arc(
    arcs: np.ndarray, counts: _Counts, source: int, target: int, word: int, graph_cost: float, acoustic_cost: float
) -> _Counts:
    row = counts[1]
    arcs[row, 0], arcs[row, 1], arcs[row, 2] = source, target, word
    arcs[row, 3], arcs[row, 4] = graph_cost, acoustic_cost
    return counts[0], row + 1


@_compile_kernel
def _relax_history(
    arcs: Arcs,
    node_to_row: np.ndarray,
    states: np.ndarray,
    lattice_arcs: np.ndarray,
    counts: _Counts,
    history: int,
    cost: float,
) -> _Counts:
    """Create or improve this frame's lattice states for `history`, and for the histories that it backs off to."""
    backoff_source, backoff_cost = _NONE, 0.0
    while True:
        is_new = node_to_row[history] == _NONE
        if is_new:
            node_to_row[history], counts = counts[0], (counts[0] + 1, counts[1])
        state = node_to_row[history]
        if backoff_source != _NONE:
            counts = _add_arc(lattice_arcs, counts, backoff_source, state, NO_WORD, backoff_cost, 0.0)
        if not is_new and cost >= states[state, 2]:
            break
        states[state, 1], states[state, 2] = history, cost
        if history == 0:
            break
        backoff_source, backoff_cost = state if is_new else _NONE, arcs.backoff_costs[history]
        history, cost = arcs.backoffs[history], cost + backoff_cost
    return counts


@_compile_kernel
def _advance_tokens(
    arcs: Arcs,
    unit_states: UnitStates,
    node_to_row: np.ndarray,
    token_costs: np.ndarray,
    token_links: np.ndarray,
    frame_costs: np.ndarray,
    cutoff: float,
    max_tokens: int,
) -> tuple[int, float]:
    """Advance the tokens by one frame within their phones, and prune them. Return their number and the best cost."""
    columns, has_self_loop = unit_states.columns, unit_states.has_self_loop
    token_count, best_cost = 0, np.inf
    for token in range(len(token_costs)):
        node, min_old_cost, min_new_cost = np.uint32(token_links[token, 0]), np.inf, np.inf
        phone = np.uint32(arcs.phones[node])
        forward_cost, forward_link = np.inf, np.int32(_NONE)
        for state in range(len(has_self_loop)):
            cost, link = forward_cost, forward_link
            forward_cost, forward_link = token_costs[token, state], token_links[token, state + 1]
            if has_self_loop[state] and forward_cost <= cost:
                cost, link = forward_cost, forward_link
            new_cost = cost + frame_costs[columns[phone, state]]
            token_costs[token_count, state], token_links[token_count, state + 1] = new_cost, link
            min_old_cost, min_new_cost = min(min_old_cost, cost), min(min_new_cost, new_cost)
        if min_old_cost < cutoff and (token_count < max_tokens or min_new_cost < best_cost):
            node_to_row[node], token_links[token_count, 0] = token_count, node
            best_cost, token_count = min(best_cost, min_new_cost), token_count + 1
        else:
            node_to_row[node] = _NONE
    return token_count, best_cost


@_compile_kernel
def _enter_children(
    arcs: Arcs,
    node_to_row: np.ndarray,
    token_costs: np.ndarray,
    token_links: np.ndarray,
    token_count: int,
    parents: np.ndarray,
    entry_costs: np.ndarray,
    best_cost: float,
    beam: float,
) -> tuple[int, float]:
    """Enter the children of `parents`, which have the rows of phone ends. Return the token count and the best cost."""
    for row in range(len(parents)):
        parent_cost, parent, blocked_phone = parents[row, 0], int(parents[row, 1]), int(parents[row, 3])
        for node in range(np.uint32(arcs.first_children[parent]), np.uint32(arcs.first_children[parent + 1])):
            phone = np.uint32(arcs.phones[node])
            cost = parent_cost + arcs.least_costs[node] + entry_costs[phone]
            if cost < best_cost + beam and phone != blocked_phone:
                if node_to_row[node] == _NONE:
                    node_to_row[node], token_links[token_count, 0] = token_count, node
                    for state in range(token_costs.shape[1]):
                        token_costs[token_count, state] = np.inf
                    token_count += 1
                token = node_to_row[node]
                if cost < token_costs[token, 0]:
                    token_costs[token, 0], token_links[token, 1] = cost, int(parents[row, 2])
                    best_cost = min(best_cost, cost)
    return token_count, best_cost


@_compile_kernel
def _compute_row_minima(costs: np.ndarray) -> np.ndarray:
    minima = np.full(len(costs), np.inf)
    for row in range(len(costs)):
        for column in range(costs.shape[1]):
            minima[row] = min(minima[row], costs[row, column])
    return minima


@_compile_kernel
def _compute_cutoff(costs: np.ndarray, max_cutoff: float, max_count: int) -> float:
    """Return a histogram pruning threshold that keeps at most `max_count` costs, or else all of the first bin."""
    if len(costs) <= max_count or not costs.min() < max_cutoff:
        return max_cutoff
    min_cost = costs.min()
    bin_width = (min(max_cutoff, costs.max()) - min_cost) / _HISTOGRAM_BINS + 1e-6
    counts = np.zeros(_HISTOGRAM_BINS + 1, np.int64)
    for cost in costs:
        position = (cost - min_cost) / bin_width
        # The comparison is false for NaN, which infinite costs give.
        counts[int(position) if position < _HISTOGRAM_BINS else _HISTOGRAM_BINS] += 1
    for bin_index in range(1, _HISTOGRAM_BINS + 1):
        counts[bin_index] += counts[bin_index - 1]
        if counts[bin_index] > max_count:
            return min(max_cutoff, min_cost + bin_index * bin_width)
    return max_cutoff


@_compile_kernel
def _ensure_capacity(table: np.ndarray, row_count: int) -> np.ndarray:
    if row_count <= len(table):
        return table
    return np.concatenate((table, np.empty((row_count, table.shape[1]), table.dtype)))
