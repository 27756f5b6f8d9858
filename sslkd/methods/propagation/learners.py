"""Label propagation (LP), modified adsorption (MAD), measure propagation (MP) and prior-regularised MP (pMP).

These are equations 1 to 4 of Liu and Kirchhoff. Each learner takes a symmetric weight matrix [node, node], labels
[node] and first-pass posteriors [node, class], and returns posteriors [node, class]. It is initialised from the
first pass, so a node that is connected to no label retains its first-pass posteriors.
"""

from collections.abc import Callable
from functools import partial

import numba
import numpy as np
from scipy.sparse import csr_array

from sslkd.data.labels import NO_LABEL
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.methods.propagation.options import LearnerCoefficients

# MP's self-loop weight, which couples a node's distributions p and q.
ALPHA = 1.0
# MAD's beta, which sets the continuation probability of the random walk.
BETA = 2.0
_NODES_PER_BLOCK = 4096
_EPSILON = np.float32(1e-20)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _multiply_csr_dense(
    row_offsets: np.ndarray, column_indices: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> np.ndarray:
    product = np.zeros((len(row_offsets) - 1, values.shape[1]), np.float32)
    for row in range(len(product)):
        row_sum = product[row]
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            weight, neighbour_values = weights[edge], values[column_indices[edge]]
            for column in range(len(row_sum)):
                row_sum[column] += weight * neighbour_values[column]
    return product


def _multiply_blockwise(weights: csr_array, values: np.ndarray, update: Callable[[slice, np.ndarray], None]) -> None:
    """Compute `weights @ values` in parallel, and pass each block of rows to `update` while it is in the CPU cache."""

    def process_block(start: int) -> None:
        row_offsets = weights.indptr[start : start + _NODES_PER_BLOCK + 1]
        product = _multiply_csr_dense(row_offsets, weights.indices, weights.data, values)
        update(slice(start, start + _NODES_PER_BLOCK), product)

    for _ in map_in_threads(process_block, range(0, len(values), _NODES_PER_BLOCK), count_available_cores(), 64):
        pass


def _add_one_hot_labels(rows: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0) -> None:
    labelled = np.flatnonzero(labels != NO_LABEL)
    rows[labelled, labels[labelled]] += weights[labelled] if isinstance(weights, np.ndarray) else weights


def _initialize_distributions(first_pass: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one-hot rows for labelled nodes, and the floored `first_pass` for the others."""
    distributions = np.maximum(first_pass, _EPSILON) * (labels == NO_LABEL)[:, None]
    _add_one_hot_labels(distributions, labels)
    return distributions


def run_label_propagation(
    weights: csr_array, labels: np.ndarray, first_pass: np.ndarray, coefficients: LearnerCoefficients
) -> np.ndarray:
    """Run label propagation: Jacobi iteration towards the harmonic solution, with labelled nodes clamped."""
    degrees = weights.sum(axis=1)
    is_unclamped = (labels == NO_LABEL) & (degrees > _EPSILON)
    row_scales = is_unclamped / np.maximum(degrees, _EPSILON)
    transition_matrix = csr_array(weights * row_scales[:, None], dtype=np.float32)
    transition_matrix.eliminate_zeros()
    posteriors = _initialize_distributions(first_pass, labels)
    next_posteriors = posteriors.copy()

    def update_posteriors(rows: slice, neighbour_sums: np.ndarray) -> None:
        np.copyto(next_posteriors[rows], neighbour_sums, where=is_unclamped[rows, None])

    for _ in range(coefficients.steps):
        _multiply_blockwise(transition_matrix, posteriors, update_posteriors)
        posteriors, next_posteriors = next_posteriors, posteriors
    return posteriors


def compute_adsorption_terms(weights: csr_array, labels: np.ndarray) -> tuple[csr_array, np.ndarray, np.ndarray]:
    """Return Talukdar and Crammer's matrix S [node, node], and the injection and abandonment probabilities [node]."""
    # The transition probabilities are replaced by their entropy terms in place.
    entropy_terms = csr_array(weights * (1 / np.maximum(weights.sum(axis=1), _EPSILON))[:, None])
    entropy_terms.data *= -np.log(np.maximum(entropy_terms.data, _EPSILON))
    entropy = np.maximum(entropy_terms.sum(axis=1), 0)
    continuation = np.log(BETA) / np.log(BETA + np.exp(entropy))
    injection = (labels != NO_LABEL) * (1 - continuation) * np.sqrt(entropy)
    normaliser = np.maximum(continuation + injection, 1)
    continuation, injection = continuation / normaliser, injection / normaliser
    abandonment = np.maximum(1 - continuation - injection, 0)
    directed = csr_array(weights * continuation[:, None], dtype=np.float32)
    return csr_array(directed + directed.T), injection.astype(np.float32), abandonment.astype(np.float32)


def compute_adsorption_scores(
    weights: csr_array, labels: np.ndarray, first_pass: np.ndarray, coefficients: LearnerCoefficients
) -> np.ndarray:
    """Return MAD's scores [node, class]. Updates preserve the total, so the dummy label's score is 1 - the row sum."""
    smoothing_weights, injection, abandonment = compute_adsorption_terms(weights, labels)
    smoothing_weights.data *= np.float32(coefficients.mu)
    diagonal = injection + smoothing_weights.sum(axis=1) + np.float32(coefficients.nu) * abandonment
    inverse_diagonal = 1 / np.maximum(diagonal, _EPSILON)
    scores = _initialize_distributions(first_pass, labels)
    next_scores = np.empty_like(scores)

    def update_scores(rows: slice, neighbour_sums: np.ndarray) -> None:
        _add_one_hot_labels(neighbour_sums, labels[rows], injection[rows])
        np.maximum(neighbour_sums * inverse_diagonal[rows, None], _EPSILON, out=next_scores[rows])

    for _ in range(coefficients.steps):
        _multiply_blockwise(smoothing_weights, scores, update_scores)
        scores, next_scores = next_scores, scores
    return scores


def run_modified_adsorption(
    weights: csr_array, labels: np.ndarray, first_pass: np.ndarray, coefficients: LearnerCoefficients
) -> np.ndarray:
    """Run modified adsorption, and fall back to `first_pass` at nodes where the dummy label scores highest."""
    scores = compute_adsorption_scores(weights, labels, first_pass, coefficients)
    row_sums = scores.sum(axis=1, keepdims=True)
    is_dummy_best = 1 - row_sums > scores.max(axis=1, keepdims=True)
    return np.where(is_dummy_best, first_pass, scores / row_sums)


def run_measure_propagation(
    weights: csr_array, labels: np.ndarray, first_pass: np.ndarray, coefficients: LearnerCoefficients, uses_prior: bool
) -> np.ndarray:
    """Run measure propagation by alternating minimisation over p and q (Subramanya and Bilmes), and return p.

    The prior is `first_pass` if `uses_prior` (pMP), and uniform otherwise (MP).
    """
    mu, nu = np.float32(coefficients.mu), np.float32(coefficients.nu)
    degrees = weights.sum(axis=1) + np.float32(ALPHA)
    p = _initialize_distributions(first_pass, labels)
    log_q = np.empty_like(p)
    q_scale = (1 / ((labels != NO_LABEL) / mu + degrees)).astype(np.float32)[:, None]
    p_scale = (1 / (nu / mu + degrees)).astype(np.float32)[:, None]

    def update_q(rows: slice, sums: np.ndarray) -> None:
        sums += ALPHA * p[rows]
        _add_one_hot_labels(sums, labels[rows], 1 / coefficients.mu)
        np.log(np.maximum(sums * q_scale[rows], _EPSILON), out=log_q[rows])

    def update_p(rows: slice, sums: np.ndarray) -> None:
        sums += ALPHA * log_q[rows]
        if uses_prior:
            sums += nu / mu * np.log(np.maximum(first_pass[rows], _EPSILON))
        # This is a weighted mean of floored logarithms, so its exponential neither overflows nor underflows.
        np.multiply(sums, p_scale[rows], out=sums)
        np.exp(sums, out=sums)
        np.divide(sums, np.einsum("ij->i", sums)[:, None], out=p[rows])

    for _ in range(coefficients.steps):
        _multiply_blockwise(weights, p, update_q)
        _multiply_blockwise(weights, log_q, update_p)
    return p


LEARNERS: dict[str, Callable[[csr_array, np.ndarray, np.ndarray, LearnerCoefficients], np.ndarray]] = {
    "lp": run_label_propagation,
    "mad": run_modified_adsorption,
    "mp": partial(run_measure_propagation, uses_prior=False),
    "pmp": partial(run_measure_propagation, uses_prior=True),
}
