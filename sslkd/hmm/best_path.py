"""Viterbi search through a left-to-right state graph, with bounded memory for long utterances."""

from collections.abc import Callable
from functools import cached_property

import numba
import numpy as np

from sslkd.errors import UserError
from sslkd.hmm.topology import START, StateGraph

# A search in one window stores a backpointer for each frame and each state.
MAX_BACKPOINTERS = 1 << 26
WINDOW_FRAMES = 4000
# In states: the median distance between two windows' paths where they overlap, above which neither is reliable.
MAX_WINDOW_DRIFT = 30
# Frames x states, for about two hours of speech.
_MAX_CHECKPOINTED_CELLS = 1 << 38

# Each frame's state, and the path's score without its final arc.
_Path = tuple[np.ndarray, float]


class _NoPathError(Exception):
    """No path has a finite score."""


class PathSearch:
    """The search of one utterance, whose scores [frame, column] `score_frames` computes for a slice of frames."""

    def __init__(self, score_frames: Callable[[slice], np.ndarray], frame_count: int, graph: StateGraph) -> None:
        self._score_frames, self._frame_count, self._graph = score_frames, frame_count, graph
        self._state_count = len(graph.columns)
        self._arc_offsets = np.searchsorted(graph.targets, np.arange(self._state_count + 1)).astype(np.uint32)
        final_arcs = slice(self._arc_offsets[-1], None)
        self._final_scores = np.full(self._state_count, -np.inf)
        self._final_scores[graph.sources[final_arcs]] = graph.log_weights[final_arcs]

    @cached_property
    def _remaining_frames(self) -> np.ndarray:
        return _count_remaining_frames(self._graph)

    @cached_property
    def _progress(self) -> np.ndarray:
        """A non-decreasing key, by which the states within reach of a state are a prefix of all states."""
        return -np.maximum.accumulate(self._remaining_frames[: self._state_count][::-1])[::-1]

    def find_best_path(self) -> tuple[np.ndarray, float] | None:
        """Return the best path's state for each frame, and its score; None if no path has a finite score."""
        frame_count = self._frame_count
        try:
            if frame_count <= WINDOW_FRAMES or frame_count * self._state_count <= MAX_BACKPOINTERS:
                states, total = self._search_one_window()
            elif frame_count < self._remaining_frames[START]:
                return None
            else:
                states, total = self._search_windows() or self._search_with_checkpoints()
        except _NoPathError:
            return None
        return states, float(total + self._final_scores[states[-1]])

    def _search_one_window(self) -> _Path:
        totals, end_states = np.full(self._state_count + 1, -np.inf), np.full(self._frame_count, self._state_count)
        totals[0] = 0
        path, path_scores, _ = self._search_window(slice(None), 0, end_states, totals, self._final_scores)
        return path, path_scores.sum()

    def _search_windows(self) -> _Path | None:
        """Search overlapping windows, in linear time; return None if two of them disagree.

        Each window starts in the state that the previous one decided, and may end in any state that can still finish.
        """
        frame_count = self._frame_count
        paths, undecided_path, total, state, start = [], np.zeros(0, int), 0.0, START, 0
        while start < frame_count:
            end = min(start + WINDOW_FRAMES, frame_count)
            end_states = self._find_end_states(state, np.arange(end - start))
            states = slice(max(state, 0), end_states[-1])
            totals = np.full(1 + states.stop - states.start, -np.inf)
            totals[state - states.start + 1] = 0
            can_finish = self._remaining_frames[states] <= frame_count - end
            end_scores = self._final_scores[states] if end == frame_count else np.where(can_finish, 0, -np.inf)
            path, path_scores, _ = self._search_window(slice(start, end), states.start, end_states, totals, end_scores)
            if start and np.median(abs(path[: len(undecided_path)] - undecided_path)) > MAX_WINDOW_DRIFT:
                return None
            decided_count = len(path) if end == frame_count else len(path) // 2
            paths.append(path[:decided_count])
            total += np.cumsum(path_scores)[decided_count - 1]
            undecided_path, state, start = path[decided_count:], int(path[decided_count - 1]), start + decided_count
        return np.concatenate(paths), total

    def _search_with_checkpoints(self) -> _Path:
        """Search exactly, in quadratic time: store each window's initial totals, then trace each window back.

        With a weak model, a window's best path may stall in one state, which only the utterance's end rules out.
        """
        if self._frame_count * self._state_count > _MAX_CHECKPOINTED_CELLS:
            raise UserError("the alignment is unstable, and too long to search exactly; split it with a segments file")
        totals, checkpoints = np.append(0, np.full(self._state_count, -np.inf)), []
        for start in range(0, self._frame_count, WINDOW_FRAMES):
            frames = slice(start, min(start + WINDOW_FRAMES, self._frame_count))
            checkpoints.append((frames, totals))
            first_state = self._find_first_state(self._frame_count - start) if start else 0
            end_states = self._find_end_states(START, np.arange(frames.start, frames.stop))
            window_totals = np.append(totals[0], totals[first_state + 1 :])
            window = self._score_frames(frames), self._graph, self._arc_offsets, first_state, end_states
            window_totals = _run_forward(*window, window_totals, np.empty((1, len(totals)), np.uint32))
            totals = np.append(np.full(first_state, -np.inf), window_totals)
        state = int(np.argmax(totals[1:] + self._final_scores))
        paths, total = [], float(totals[state + 1])
        if not np.isfinite(total + self._final_scores[state]):
            raise _NoPathError
        for frames, totals in reversed(checkpoints):
            frame_count = frames.stop - frames.start
            first_state = self._find_first_state(self._remaining_frames[state] + frame_count) if frames.start else 0
            window_totals = np.append(totals[0], totals[first_state + 1 : state + 2])
            end_scores = np.append(np.full(state - first_state, -np.inf), 0)
            end_states = np.full(frame_count, state + 1)
            path, _, state = self._search_window(frames, first_state, end_states, window_totals, end_scores)
            paths.append(path)
        return np.concatenate(paths[::-1]), total

    def _find_first_state(self, remaining_frames: int) -> int:
        """Return the first state from which `remaining_frames` frames can reach the end."""
        return int(np.argmax(self._remaining_frames <= remaining_frames))

    def _find_end_states(self, state: int, frame_offsets: np.ndarray) -> np.ndarray:
        """Return exclusive upper bounds of the states that are reachable `frame_offsets` + 1 frames after `state`."""
        return np.searchsorted(self._progress, frame_offsets + 1 - self._remaining_frames[state], "right")

    def _search_window(
        self, frames: slice, first_state: int, end_states: np.ndarray, totals: np.ndarray, end_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        scores = self._score_frames(frames)
        backpointers = np.empty((len(scores), len(end_scores)), np.uint32)
        totals = _run_forward(scores, self._graph, self._arc_offsets, first_state, end_states, totals, backpointers)
        end_totals = totals[1:] + end_scores
        if not np.isfinite(end_totals.max()):
            raise _NoPathError
        return _trace_back(scores, self._graph, backpointers, first_state, first_state + int(end_totals.argmax()))


@numba.njit(cache=True, nogil=True)
def _count_remaining_frames(graph: StateGraph) -> np.ndarray:
    """Return the minimum number of frames after each state. The last two entries are for the end, and for START."""
    state_count = len(graph.columns)
    counts = np.full(state_count + 2, state_count)
    counts[state_count] = -1
    for arc in range(len(graph.sources) - 1, -1, -1):
        counts[graph.sources[arc]] = min(counts[graph.sources[arc]], counts[graph.targets[arc]] + 1)
    return counts


@numba.njit(cache=True, nogil=True)
def _run_forward(
    scores: np.ndarray,
    graph: StateGraph,
    arc_offsets: np.ndarray,
    first_state: int,
    end_states: np.ndarray,
    totals: np.ndarray,
    backpointers: np.ndarray,
) -> np.ndarray:
    """Return the best `totals` after `scores`, and fill the ring buffer `backpointers` [frame, state] with arcs.

    Frame f searches the states from `first_state` to `end_states[f]`. Entry 0 of `totals` stands for START and for all
    earlier states, and entry 1 for `first_state`.
    """
    columns, sources, _, log_weights = graph
    window_columns, window_offsets = columns[first_state:], arc_offsets[first_state:]
    old_totals, new_totals = totals.copy(), np.full(len(totals), -np.inf)
    for frame in range(len(scores)):
        row = frame % len(backpointers)
        for index in range(end_states[frame] - first_state):
            best_total, best_arc = -np.inf, window_offsets[index]
            for arc in range(window_offsets[index], window_offsets[index + 1]):
                total = old_totals[max(sources[arc] - first_state + 1, 0)] + log_weights[arc]
                if total > best_total:
                    best_total, best_arc = total, arc
            new_totals[index + 1] = best_total + scores[frame, window_columns[index]]
            backpointers[row, index] = best_arc
        old_totals, new_totals = new_totals, old_totals
        new_totals[0] = -np.inf
    return old_totals


@numba.njit(cache=True, nogil=True)
def _trace_back(
    scores: np.ndarray, graph: StateGraph, backpointers: np.ndarray, first_state: int, state: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the states [frame] that end in `state`, their scores [frame], and the state before the first frame.

    The total of `state` must be finite. Then so is each total on its path, whose backpointer was therefore written.
    """
    path, path_scores = np.empty(len(scores), np.int64), np.empty(len(scores))
    for frame in range(len(scores) - 1, -1, -1):
        arc = backpointers[frame, state - first_state]
        path[frame], path_scores[frame] = state, scores[frame, graph.columns[state]] + graph.log_weights[arc]
        state = graph.sources[arc]
    return path, path_scores, state
