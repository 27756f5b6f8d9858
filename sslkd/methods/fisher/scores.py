"""Fisher scores (Liu and Kirchhoff, equations 5 and 6): gradients of each segment's Viterbi log-likelihood."""

import numba
import numpy as np

from sslkd.hmm.mixtures import evaluate_mixtures, expand_quadratic_terms
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm, get_state_indices
from sslkd.hmm.search import align_segments
from sslkd.hmm.segments import Segments

# Gaussians with a smaller posterior are skipped in the mean and variance gradients.
_MIN_COMPONENT_POSTERIOR = 1e-4


def count_scores_per_phone(model: GmmHmm) -> int:
    """Return the number of Fisher scores per phone, ordered by state, Gaussian, then weight, means and variances."""
    return STATES_PER_PHONE * model.natural_parameters.shape[0] * model.natural_parameters.shape[2]


def compute_fisher_scores(
    model: GmmHmm, phone: int, segments: Segments, expanded_feats: np.ndarray | None = None
) -> np.ndarray:
    """Compute the Fisher scores [segment, score] of `segments` under the HMM of `phone`.

    `expanded_feats` is `expand_quadratic_terms(segments.feats)`, if precomputed. The gradients are with respect to
    the mixture weights' logits, the means in units of standard deviation, and the log standard deviations.
    """
    states = get_state_indices([phone])
    if expanded_feats is None:
        expanded_feats = expand_quadratic_terms(segments.feats)
    log_likelihoods, component_likelihoods, normalisers = evaluate_mixtures(
        np.ascontiguousarray(model.natural_parameters[:, states]), expanded_feats
    )
    state_path, _ = align_segments(np.ascontiguousarray(log_likelihoods.T), segments.bounds, model.transitions[states])
    frame_indices = np.arange(len(state_path))
    posteriors = component_likelihoods[:, state_path, frame_indices].T / normalisers[state_path, frame_indices, None]
    component_count = len(component_likelihoods)
    weights, means, variances = (array[states, :component_count].astype(np.float32) for array in model.mixtures)
    feats = segments.feats.astype(np.float32, copy=False)
    # Allocated here because NumPy requests huge pages and Numba does not: page faults would dominate the run time.
    gradients = np.zeros(
        (len(segments.labels), STATES_PER_PHONE, component_count, model.natural_parameters.shape[2]), np.float32
    )
    _accumulate_gradients(gradients, feats, segments.bounds, state_path, posteriors, weights, means, variances**-0.5)
    return gradients.reshape(len(gradients), -1)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _accumulate_gradients(
    gradients: np.ndarray,
    feats: np.ndarray,
    segment_offsets: np.ndarray,
    state_path: np.ndarray,
    component_posteriors: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    inverse_stddevs: np.ndarray,
) -> None:
    """Add each frame's gradient to `gradients` [segment, state, component, 1 + 2 * dimension]."""
    component_count, dimension = means.shape[1:]
    for segment in range(len(gradients)):
        for frame in range(segment_offsets[segment], segment_offsets[segment + 1]):
            state, observation = state_path[frame], feats[frame]
            for component in range(component_count):
                posterior = component_posteriors[frame, component]
                gradient = gradients[segment, state, component]
                gradient[0] += posterior - weights[state, component]
                if posterior > _MIN_COMPONENT_POSTERIOR:
                    mean, inverse_stddev = means[state, component], inverse_stddevs[state, component]
                    mean_gradient, variance_gradient = gradient[1:], gradient[1 + dimension :]
                    for column in range(dimension):
                        z_score = (observation[column] - mean[column]) * inverse_stddev[column]
                        mean_gradient[column] += posterior * z_score
                        variance_gradient[column] += posterior * (z_score * z_score - np.float32(1))
