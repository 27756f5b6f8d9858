"""Forced alignment by Viterbi search: of a transcript, and of one phone in each of a list of segments."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from sslkd.data.labels import NO_LABEL
from sslkd.hmm.best_path import PathSearch
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm, get_state_indices
from sslkd.hmm.topology import START, StateGraph, Topology, UnitGraph, UntiedTopology

# The garbage model mixes the transcript's classes with this many of the most frequent ones.
_COMPETITOR_CLASSES = 64
_GARBAGE_TRANSITIONS = np.log([0.75, 0.25])

Words = Sequence[Sequence[Sequence[int]]]
"""Classes [word, pronunciation, phone], where class -1 is garbage."""


class TranscriptGraph(NamedTuple):
    """A transcript's `classes` [node] in topological order, with silence first, and arcs as in `UnitGraph`."""

    classes: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    word_indices: np.ndarray
    """[node]: the word that the node belongs to, or -1 for an optional silence."""

    @classmethod
    def from_pronunciations(cls, words: Words, silence: int) -> "TranscriptGraph":
        """Build the graph of `words`, with optional class `silence` before and after each word."""
        classes, predecessors, word_predecessors = [silence], [[START]], [START, 0]
        silence_nodes = [0]
        for pronunciations in words:
            word_ends = []
            for phones in pronunciations:
                for index, phone in enumerate(phones):
                    predecessors.append([len(classes) - 1] if index else word_predecessors)
                    classes.append(phone)
                word_ends.append(len(classes) - 1)
            predecessors.append(word_ends)
            silence_nodes.append(len(classes))
            classes.append(silence)
            word_predecessors = [*word_ends, len(classes) - 1]
        predecessors.append(word_predecessors if words else [0])
        arcs = [(source, target) for target, sources in enumerate(predecessors) for source in sources]
        word_indices = np.searchsorted(silence_nodes, np.arange(len(classes))) - 1
        word_indices[silence_nodes] = -1
        sources, targets = np.array(arcs).T
        return cls(np.array(classes), sources, targets, word_indices)

    @property
    def has_garbage(self) -> bool:
        """Whether the transcript has an unknown word."""
        return bool((self.classes == NO_LABEL).any())

    def build_state_graph(self, topology: Topology, scored_classes: np.ndarray) -> StateGraph:
        """Expand the graph, for scores of the sorted `scored_classes` that are followed by one garbage column."""
        garbage_unit = len(scored_classes)
        units = np.where(self.classes == NO_LABEL, garbage_unit, np.searchsorted(scored_classes, self.classes))
        unit_states = topology.build_unit_states(garbage_unit + 1)
        unit_states.columns[garbage_unit] = unit_states.columns[garbage_unit, 0]
        return unit_states.build_state_graph(UnitGraph(units, self.sources, self.targets, np.zeros(len(self.sources))))


def count_min_phones(words: Words) -> int:
    """Return the number of phones in the shortest pronunciations of `words`."""
    return sum(min(map(len, word)) for word in words)


class ClassScorer:
    """The states of `model` for a transcript's `classes` [node], with silence first, as columns of scores.

    With garbage in `classes`, or with `has_competitors`, the model's most frequent classes are scored too.
    """

    def __init__(self, model: GmmHmm, classes: np.ndarray, has_competitors: bool = False) -> None:
        self._model, self._has_garbage = model, bool((classes == NO_LABEL).any())
        competitor_count = _COMPETITOR_CLASSES * (self._has_garbage or has_competitors)
        competitors = np.argsort(-model.segment_counts, kind="stable")[:competitor_count]
        self.classes = np.union1d(classes[classes != NO_LABEL], competitors)
        self.states = get_state_indices(self.classes)
        self.is_speech = np.repeat(self.classes != classes[0], STATES_PER_PHONE)
        self.transitions = np.vstack([model.transitions[self.states], _GARBAGE_TRANSITIONS])

    def build_state_graph(self, graph: TranscriptGraph) -> StateGraph:
        """Expand `graph`, with the model's transition probabilities."""
        columns, sources, targets, _ = graph.build_state_graph(UntiedTopology(STATES_PER_PHONE), self.classes)
        log_weights = self.transitions[columns[sources], (sources != targets).astype(int)]
        return StateGraph(columns, sources, targets, np.where(sources == START, 0, log_weights))

    def score_frames(self, feats: np.ndarray) -> np.ndarray:
        """Return log-likelihoods [frame, column]: those of `states`, and then garbage's if the transcript has any."""
        scores = self._model.compute_log_likelihoods(feats, self.states)
        return append_garbage_scores(scores, self.is_speech) if self._has_garbage else scores


def align_features(model: GmmHmm, feats: np.ndarray, graph: TranscriptGraph) -> tuple[np.ndarray, float] | None:
    """Return each frame's state (-1 for garbage) and the path's log-likelihood; None if `feats` has too few frames."""
    scorer = ClassScorer(model, graph.classes)
    state_graph = scorer.build_state_graph(graph)
    result = PathSearch(lambda frames: scorer.score_frames(feats[frames]), len(feats), state_graph).find_best_path()
    return (np.append(scorer.states, NO_LABEL)[state_graph.columns[result[0]]], result[1]) if result else None


def align_scores(scores: np.ndarray, graph: TranscriptGraph, topology: Topology) -> np.ndarray | None:
    """Return each frame's class (-1 for garbage), for log `scores` [frame, class]; None if there are too few frames."""
    classes = np.arange(scores.shape[1])
    if graph.has_garbage:
        scores = append_garbage_scores(scores, classes != graph.classes[0])
    state_graph = graph.build_state_graph(topology, classes)
    result = PathSearch(scores.__getitem__, len(scores), state_graph).find_best_path()
    return np.append(classes, NO_LABEL)[state_graph.columns[result[0]]].astype(np.int32) if result else None


def append_garbage_scores(scores: np.ndarray, is_speech: np.ndarray) -> np.ndarray:
    """Return `scores` [frame, column] with one more column: the log of the mean likelihood of the speech columns."""
    speech_scores = scores[:, is_speech] if is_speech.any() else scores
    maxima = speech_scores.max(axis=1, keepdims=True)
    mean_likelihoods = np.exp(np.maximum(speech_scores - maxima, -40)).mean(axis=1, keepdims=True)
    return np.hstack([scores, maxima + np.log(mean_likelihoods)])


@numba.njit(cache=True, nogil=True)
def align_segments(scores: np.ndarray, bounds: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's state and each segment's log-likelihood, for one phone's `scores` [frame, state].

    Segment i is frames `bounds[i]` to `bounds[i + 1]`. A segment of fewer than three frames skips states.
    """
    path, totals = np.ones(len(scores), np.int64), np.zeros(len(bounds) - 1)
    has_advanced, state_totals = np.zeros((len(scores), STATES_PER_PHONE), np.bool_), np.zeros(STATES_PER_PHONE)
    for segment in range(len(totals)):
        start, end = bounds[segment], bounds[segment + 1]
        if end - start < STATES_PER_PHONE:
            if end - start == 2:
                path[start], path[start + 1] = 0, 2
            for frame in range(start, end):
                totals[segment] += scores[frame, path[frame]] + transitions[path[frame], 1]
            continue
        state_totals[:] = -np.inf
        state_totals[0] = scores[start, 0]
        for frame in range(start + 1, end):
            for state in range(STATES_PER_PHONE - 1, -1, -1):
                loop_total = state_totals[state] + transitions[state, 0]
                forward_total = state_totals[state - 1] + transitions[state - 1, 1] if state else -np.inf
                has_advanced[frame, state] = forward_total > loop_total
                state_totals[state] = max(loop_total, forward_total) + scores[frame, state]
        totals[segment], state = state_totals[-1] + transitions[-1, 1], STATES_PER_PHONE - 1
        for frame in range(end - 1, start - 1, -1):
            path[frame] = state
            state -= has_advanced[frame, state]
    return path, totals
