"""HMM topologies: the states of each unit (a phone or a letter), and the transitions between them.

The decoders read `UnitStates` as they search, and never expand their graphs. Forced alignment and MMI have small
graphs, which they expand with `UnitStates.build_state_graph`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

START = -1
"""The source of a graph's initial arcs. The target of its final arcs is its number of nodes, or of states."""


class UnitGraph(NamedTuple):
    """A graph with `units` [node], and parallel arrays of arcs."""

    units: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    log_weights: np.ndarray


class StateGraph(NamedTuple):
    """A graph whose states emit `columns` [state]. Arcs are sorted by target, with a state's self-loop first."""

    columns: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    log_weights: np.ndarray


class UnitStates(NamedTuple):
    """The left-to-right chain of states of every unit, in a form that Numba kernels accept.

    A path enters a unit at state 0, and spends at least one frame in each state until it exits.
    """

    columns: np.ndarray
    """[unit, state]: the column of the acoustic scores that the state emits."""
    has_self_loop: np.ndarray
    """[state]"""
    first_exit_state: int
    """A path may exit the unit from this state, and from all later ones."""
    first_repeat_state: int
    """The same, for a path whose next unit is the same unit. It is at least `first_exit_state`."""

    def list_internal_arcs(self) -> list[tuple[int, int]]:
        """Return the (source, target) states of the arcs within one unit, in sorted order."""
        self_loops = [(state, state) for state in np.flatnonzero(self.has_self_loop).tolist()]
        return sorted(self_loops + [(state - 1, state) for state in range(1, len(self.has_self_loop))])

    def build_state_graph(self, graph: UnitGraph) -> StateGraph:
        """Expand each node of `graph` to its states. State s of node n has the index n x states per unit + s."""
        state_count = len(self.has_self_loop)
        entry_states = state_count * np.arange(len(graph.units))[:, None, None]
        internal_sources, internal_targets = (entry_states + self.list_internal_arcs()).reshape(-1, 2).T
        # The padding gives the two ends of the graph units of their own.
        units = np.append(graph.units, [-1, -2])
        is_repeat = units[graph.sources] == units[graph.targets]
        first_exit_states = np.where(is_repeat, self.first_repeat_state, self.first_exit_state)
        # The last state of node START has the index START.
        first_exit_states[graph.sources == START] = state_count - 1
        arcs, exit_states = np.nonzero(np.arange(state_count) >= first_exit_states[:, None])
        sources = np.append(internal_sources, state_count * graph.sources[arcs] + exit_states)
        targets = np.append(internal_targets, state_count * graph.targets[arcs])
        log_weights = np.append(np.zeros(len(internal_sources)), graph.log_weights[arcs])
        order = np.argsort(2 * targets + (sources != targets), kind="stable")
        return StateGraph(self.columns[graph.units].ravel(), sources[order], targets[order], log_weights[order])


class Topology(Protocol):
    """A rule that gives each unit its states."""

    def build_unit_states(self, unit_count: int) -> UnitStates:
        """Return the states of units 0 to `unit_count` - 1."""


@dataclass(frozen=True)
class MinimumDurationTopology:
    """A network's topology: `min_frames` tied states emit the unit's column, and only the last has a self-loop."""

    min_frames: int

    def build_unit_states(self, unit_count: int) -> UnitStates:
        """Return the states of units 0 to `unit_count` - 1."""
        columns = np.arange(unit_count, dtype=np.uint32).repeat(self.min_frames).reshape(unit_count, -1)
        last_state = self.min_frames - 1
        return UnitStates(columns, np.arange(self.min_frames) == last_state, last_state, last_state)


@dataclass(frozen=True)
class UntiedTopology:
    """A GMM-HMM's topology: each of `state_count` states has its own column and a self-loop."""

    state_count: int

    def build_unit_states(self, unit_count: int) -> UnitStates:
        """Return the states of units 0 to `unit_count` - 1."""
        columns = np.arange(unit_count * self.state_count, dtype=np.uint32).reshape(unit_count, -1)
        last_state = self.state_count - 1
        return UnitStates(columns, np.ones(self.state_count, bool), last_state, last_state)
