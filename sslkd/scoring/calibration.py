"""Measures of how well confidences predict that a word is correct."""

import numpy as np

_RELIABILITY_BIN_COUNT = 10


def compute_normalized_cross_entropy(confidences: np.ndarray, is_correct: np.ndarray) -> float | None:
    """Return NIST's normalized cross-entropy (NCE), or None if `is_correct` is constant, which leaves it undefined."""
    if not 0 < is_correct.sum() < len(is_correct):
        return None
    log_likelihood, prior_log_likelihood = (
        np.log(np.maximum(np.where(is_correct, probs, 1 - probs), 1e-12)).sum()
        for probs in (confidences, is_correct.mean())
    )
    return float(1 - log_likelihood / prior_log_likelihood)


def compute_reliability_bins(confidences: np.ndarray, is_correct: np.ndarray) -> list[list[float]]:
    """Return the mean confidence, the accuracy and the word count of each non-empty bin of `confidences`."""
    bins = np.minimum(confidences * _RELIABILITY_BIN_COUNT, _RELIABILITY_BIN_COUNT - 1).astype(int)
    bin_masks = (bins == index for index in np.unique(bins))
    return [[confidences[mask].mean(), is_correct[mask].mean(), int(mask.sum())] for mask in bin_masks]
