"""Word lattices: beam pruning, arc posteriors, and N-best paths with distinct word sequences."""

import heapq
from typing import NamedTuple

import numba
import numpy as np

from sslkd.decode.graph import NO_WORD
from sslkd.decode.options import Scales

_COST_TOLERANCE = 1e-6


class Lattice(NamedTuple):
    """A topologically sorted lattice, as parallel arrays of arcs that are sorted by source state.

    State 0 is the start state, and the last state is the only final one. Costs are negative log probabilities.
    """

    sources: np.ndarray
    targets: np.ndarray
    words: np.ndarray
    graph_costs: np.ndarray
    acoustic_costs: np.ndarray
    times: np.ndarray
    """The time of each state, in frames."""

    def _select_arcs(self, arcs: np.ndarray) -> "Lattice":
        return Lattice(*(np.take(column, arcs) for column in self[:-1]), self.times)  # type: ignore[call-arg]

    def sort_arcs(self) -> "Lattice":
        """Return a copy whose arcs are sorted by source state."""
        return self._select_arcs(np.argsort(self.sources, kind="stable"))

    def compute_costs(self, scales: Scales) -> np.ndarray:
        """Return the total costs [arc]: graph cost, scaled acoustic cost and word insertion penalty."""
        scaled_acoustic_costs = scales.acoustic_scale * self.acoustic_costs
        return self.graph_costs + scaled_acoustic_costs + scales.word_penalty * (self.words != NO_WORD)

    def _compute_extra_costs(self, costs: np.ndarray, log_semiring: bool) -> np.ndarray:
        """Return the cost of the paths through each arc minus that of all paths, in the log or tropical semiring."""
        forward, backward = _run_forward_backward(self.sources, self.targets, costs, len(self.times), log_semiring)
        return forward[self.sources] + costs + backward[self.targets] - backward[0]

    def compute_posteriors(self, scales: Scales, temperature: float = 1) -> np.ndarray:
        """Compute the posteriors [arc] by the forward-backward algorithm, with costs divided by `temperature`."""
        return np.exp(-self._compute_extra_costs(self.compute_costs(scales) / temperature, log_semiring=True))

    def prune_arcs(self, scales: Scales, beam: float, max_arcs: int) -> "Lattice":
        """Return the arcs within `beam` of the best path, tightening it to `max_arcs` arcs. Ties can leave more."""
        extra_costs = self._compute_extra_costs(self.compute_costs(scales), log_semiring=False)
        if (extra_costs <= beam).sum() > max_arcs:
            beam = np.partition(extra_costs, max_arcs)[max_arcs]
        lattice = self._select_arcs(np.flatnonzero(extra_costs <= beam + _COST_TOLERANCE))
        old_states, new_states = np.unique([lattice.sources, lattice.targets], return_inverse=True)
        sources, targets = new_states.reshape(2, -1)
        return lattice._replace(sources=sources, targets=targets, times=self.times[old_states])

    def find_best_paths(self, scales: Scales, count: int = 1) -> list[np.ndarray]:
        """Return the arc indices of up to `count` best paths with distinct word sequences, by increasing cost."""
        costs = self.compute_costs(scales)
        _, backward_costs = _run_forward_backward(self.sources, self.targets, costs, len(self.times), False)
        arc_offsets = np.searchsorted(self.sources, np.arange(len(self.times) + 1))
        return _find_nbest_paths(arc_offsets, self.targets, self.words, costs, backward_costs, count)

    def select_word_arcs(self, arcs: np.ndarray) -> np.ndarray:
        """Return the elements of `arcs` whose word is not epsilon."""
        return arcs[self.words[arcs] != NO_WORD]

    def get_frame_spans(self, arcs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end times of `arcs`, in frames."""
        return self.times[self.sources[arcs]], self.times[self.targets[arcs]]


@numba.njit(cache=True, nogil=True)
def _run_forward_backward(
    sources: np.ndarray, targets: np.ndarray, costs: np.ndarray, state_count: int, log_semiring: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the forward and backward costs [state]: of all paths if `log_semiring`, and otherwise of the best."""
    forward, backward = np.full(state_count, np.inf), np.full(state_count, np.inf)
    forward[0] = backward[-1] = 0
    for arc in range(len(costs)):
        current, candidate = forward[targets[arc]], forward[sources[arc]] + costs[arc]
        forward[targets[arc]] = -np.logaddexp(-current, -candidate) if log_semiring else min(current, candidate)
    for arc in range(len(costs) - 1, -1, -1):
        current, candidate = backward[sources[arc]], backward[targets[arc]] + costs[arc]
        backward[sources[arc]] = -np.logaddexp(-current, -candidate) if log_semiring else min(current, candidate)
    return forward, backward


@numba.njit(cache=True, nogil=True)
def _find_nbest_paths(
    arc_offsets: np.ndarray,
    targets: np.ndarray,
    words: np.ndarray,
    costs: np.ndarray,
    backward_costs: np.ndarray,
    path_count: int,
) -> list[np.ndarray]:
    """Run A* search over (state, word history) pairs, expanding each state with at most `path_count` histories."""
    # A trie of word histories, which maps (history, next word) to a history id.
    history_ids = {(0, 0): 0}
    closed_set = {(0, 0)}
    expansion_counts = np.zeros(len(backward_costs), np.int64)
    # Each search node is (parent node, arc, history id).
    nodes = [(0, 0, 0)]
    # The empty comprehension declares the element type to Numba.
    paths = [np.zeros(0, np.int64) for _ in range(0)]
    # Each entry is (cost above the best path, -arc, parent node), so ties favour the arc nearest the final state.
    heap = [(costs[arc] + backward_costs[targets[arc]] - backward_costs[0], -arc, 0) for arc in range(arc_offsets[1])]
    heapq.heapify(heap)
    while heap and len(paths) < path_count:
        extra_cost, negated_arc, parent = heapq.heappop(heap)
        arc = -negated_arc
        state, word, history = targets[arc], words[arc], nodes[parent][2]
        if word != NO_WORD:
            history = history_ids.setdefault((history, word), len(history_ids))
        if expansion_counts[state] == path_count or (state, history) in closed_set:
            continue
        closed_set.add((state, history))
        expansion_counts[state] += 1
        nodes.append((parent, arc, history))
        node = len(nodes) - 1
        for next_arc in range(arc_offsets[state], arc_offsets[state + 1]):
            target = targets[next_arc]
            if expansion_counts[target] < path_count and backward_costs[target] < np.inf:
                reduced_cost = costs[next_arc] + backward_costs[target] - backward_costs[state]
                heapq.heappush(heap, (extra_cost + reduced_cost, -next_arc, node))
        if state == len(backward_costs) - 1:
            reversed_path = []
            while node:
                node, arc, _ = nodes[node]
                reversed_path.append(arc)
            paths.append(np.array(reversed_path[::-1]))
    return paths
