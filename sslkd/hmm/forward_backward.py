"""State posteriors by the forward-backward algorithm, in a band of a state graph."""

import numba
import numpy as np

from sslkd.hmm.topology import StateGraph

# Smaller scaled probabilities are flushed to zero, since subnormal floats would slow all later arithmetic.
_MIN_PROBABILITY = 1e-150
# No frame rules a state out: its log score is at most this far below the frame's best.
_MAX_SCORE_RANGE = 30.0


def compute_state_posteriors(
    scores: np.ndarray, graph: StateGraph, first_states: np.ndarray, band_width: int
) -> tuple[np.ndarray, float] | None:
    """Return posteriors [frame, state] for log `scores` [frame, column], and the log total; None if there is no path.

    Frame f has only the `band_width` states from `first_states[f]`, and the posteriors are those states'.
    """
    state_count = len(graph.columns)
    if not len(scores) or first_states.min() < 0 or first_states.max() + band_width > state_count:
        return None
    maxima = scores.max(axis=1, keepdims=True)
    likelihoods = np.exp(np.maximum(scores - maxima, -_MAX_SCORE_RANGE), dtype=float)
    arc_offsets = np.searchsorted(graph.targets, np.arange(state_count + 2)).astype(np.uint32)
    arcs = arc_offsets, (graph.sources + 1).astype(np.uint32), np.exp(graph.log_weights)
    posteriors = np.zeros((len(scores), band_width))
    log_total = _run_forward_backward(likelihoods, graph.columns, *arcs, first_states, posteriors)
    return (posteriors, log_total + float(maxima.sum(dtype=float))) if np.isfinite(log_total) else None


@numba.njit(cache=True, nogil=True)
def _run_forward_backward(
    likelihoods: np.ndarray,
    columns: np.ndarray,
    arc_offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    first_states: np.ndarray,
    posteriors: np.ndarray,
) -> float:
    """Fill `posteriors` and return the log total. In `sources`, `values` and `sums`, index 0 stands for START."""
    frame_count, band_width = posteriors.shape
    values, sums, log_total = np.zeros(len(columns) + 1), np.zeros(len(columns) + 1), 0.0
    values[0] = 1
    for frame in range(frame_count):
        first_state, normalizer = first_states[frame], 0.0
        for index in range(band_width):
            state, total = first_state + index, 0.0
            for arc in range(arc_offsets[state], arc_offsets[state + 1]):
                total += values[sources[arc]] * weights[arc]
            posteriors[frame, index] = total * likelihoods[frame, columns[state]]
            normalizer += posteriors[frame, index]
        if not normalizer > 0:
            return -np.inf
        log_total += np.log(normalizer)
        values[0] = 0
        for index in range(band_width):
            values[first_states[max(frame - 1, 0)] + index + 1] = 0
        for index in range(band_width):
            value = posteriors[frame, index] / normalizer
            values[first_state + index + 1] = posteriors[frame, index] = value if value > _MIN_PROBABILITY else 0.0
    for arc in range(arc_offsets[-2], arc_offsets[-1]):
        sums[sources[arc]] += weights[arc]
    for frame in range(frame_count - 1, -1, -1):
        first_state, normalizer = first_states[frame], 0.0
        for index in range(band_width):
            normalizer += posteriors[frame, index] * sums[first_state + index + 1]
        if not normalizer > 0:
            return -np.inf
        if frame == frame_count - 1:
            log_total += np.log(normalizer)
        for index in range(band_width):
            backward = sums[first_state + index + 1] / normalizer if posteriors[frame, index] > 0 else 0.0
            backward = backward if backward > _MIN_PROBABILITY else 0.0
            posteriors[frame, index] *= backward
            values[index] = backward * likelihoods[frame, columns[first_state + index]]
        for index in range(band_width):
            sums[first_states[max(frame - 1, 0)] + index + 1] = 0
        for index in range(band_width):
            for arc in range(arc_offsets[first_state + index], arc_offsets[first_state + index + 1]):
                sums[sources[arc]] += values[index] * weights[arc]
    return log_total
