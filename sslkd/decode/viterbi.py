"""Viterbi search for the best unit sequence under a bigram."""

from collections.abc import Callable
from functools import cache

import numpy as np

from sslkd.hmm.topology import UnitStates

ViterbiSearch = Callable[[np.ndarray, np.ndarray, UnitStates], tuple[np.ndarray, np.ndarray]]


@cache
def compile_viterbi_search() -> ViterbiSearch:
    """Return `find_best_path` compiled by Numba, which loads in the time that it takes to interpret a short input."""
    import numba

    return numba.njit(cache=True, nogil=True)(find_best_path)


def find_best_path(scores: np.ndarray, transitions: np.ndarray, states: UnitStates) -> tuple[np.ndarray, np.ndarray]:
    """Return the best path's units and their start frames, for log `scores` [frame, column] that allow a path.

    `transitions` [source unit, target unit] has the start as its last row and the end as its last column.
    """
    columns, has_self_loop, first_exit_state, first_repeat_state = states
    frame_count, (unit_count, state_count) = len(scores), columns.shape
    # Each state's best score, and the frame at which that path entered the unit. Row 0 holds the paths that enter a
    # unit in the next frame, and row s + 1 holds state s.
    totals = np.full((state_count + 1, unit_count), -np.inf)
    start_frames = np.zeros((state_count + 1, unit_count), np.int32)
    entry_totals = totals[0]
    for unit in range(unit_count):
        entry_totals[unit] = transitions[unit_count, unit]
    # An exit is a pair of an exit state and a unit, and `exit_index` is its index in these flat views.
    exit_totals = totals[first_exit_state + 1 :].ravel()
    exit_start_frames = start_frames[first_exit_state + 1 :].ravel()
    exit_count = len(exit_totals)
    exit_transitions, max_transitions = np.empty((exit_count, unit_count + 1)), np.empty(exit_count)
    for exit_index in range(exit_count):
        unit = exit_index % unit_count
        for target in range(unit_count + 1):
            exit_transitions[exit_index, target] = transitions[unit, target]
        max_transitions[exit_index] = transitions[unit].max()
        if first_exit_state + exit_index // unit_count < first_repeat_state:
            exit_transitions[exit_index, unit] = -np.inf
    min_transition = transitions.min()
    start_frame_history = np.empty((frame_count, exit_count), np.int32)
    backpointers = np.zeros((frame_count + 1, unit_count), np.int32)
    for frame in range(frame_count):
        for state in range(state_count - 1, -1, -1):
            can_loop = has_self_loop[state]
            for unit in range(unit_count):
                score = scores[frame, columns[unit, state]]
                total, start_frame = totals[state, unit] + score, start_frames[state, unit]
                if can_loop:
                    loop_total, loop_start_frame = totals[state + 1, unit] + score, start_frames[state + 1, unit]
                    if loop_total >= total:
                        total, start_frame = loop_total, loop_start_frame
                totals[state + 1, unit], start_frames[state + 1, unit] = total, start_frame
        best_total = -np.inf
        for unit in range(unit_count):
            entry_totals[unit], start_frames[0, unit] = -np.inf, frame + 1
            best_total = max(best_total, totals[state_count, unit])
        # This pruning is exact: the best unit enters every unit with at least this score.
        pruning_threshold = best_total + min_transition
        for exit_index in range(exit_count):
            start_frame_history[frame, exit_index], exit_total = exit_start_frames[exit_index], exit_totals[exit_index]
            if exit_total + max_transitions[exit_index] >= pruning_threshold:
                for unit in range(unit_count):
                    total = exit_total + exit_transitions[exit_index, unit]
                    if total > entry_totals[unit]:
                        entry_totals[unit], backpointers[frame + 1, unit] = total, exit_index
    path_units, path_start_frames = np.empty(frame_count, np.int32), np.empty(frame_count, np.int32)
    exit_index = int(np.argmax(exit_totals + exit_transitions[:, unit_count]))
    frame = position = frame_count
    while frame > 0:
        position -= 1
        frame, unit = start_frame_history[frame - 1, exit_index], exit_index % unit_count
        path_units[position], path_start_frames[position] = unit, frame
        exit_index = backpointers[frame, unit]
    return path_units[position:], path_start_frames[position:]
