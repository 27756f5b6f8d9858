"""Mixtures of diagonal Gaussians."""

from typing import NamedTuple

import numpy as np

_FRAMES_PER_GAUSSIAN, _MIN_FRAMES, _SPLIT_OFFSET, _EM_STEPS = 40, 5, 0.2, 2
_LOG_ZERO = -1e30


class Mixtures(NamedTuple):
    """Arrays [state, component(, dimension)], named as in gmm.npz. Unused components have weight 0, and come last."""

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def compute_natural_parameters(self) -> np.ndarray:
        """Return [component, state, term], whose product with an expanded frame is the weighted log-density."""
        weights, means, variances = (array[:, : (self.weights > 0).sum(axis=1).max()] for array in self)
        constant = -0.5 * (np.log(2 * np.pi * variances) + means**2 / variances).sum(axis=2)
        constant += np.log(weights, out=np.full_like(constant, _LOG_ZERO), where=weights > 0)
        parameters = np.concatenate([constant[..., None], means / variances, -0.5 / variances], axis=2)
        return np.ascontiguousarray(parameters.transpose(1, 0, 2), np.float32)


def expand_quadratic_terms(feats: np.ndarray) -> np.ndarray:
    """Return the terms (1, x, x squared) of `feats`, as [frame, 1 + 2 x dimension]."""
    return np.hstack([np.ones((len(feats), 1), np.float32), feats, feats**2], dtype=np.float32)


def evaluate_mixtures(parameters: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evaluate natural `parameters` on expanded `frames` [frame, term].

    Return log-likelihoods [state, frame], unnormalized responsibilities [component, state, frame] and their sums.
    """
    scores = (parameters.reshape(-1, parameters.shape[2]) @ frames.T).reshape(*parameters.shape[:2], -1)
    maxima = scores.max(axis=0)
    scores -= maxima
    # The floor avoids subnormal floats, which would slow all later arithmetic.
    responsibilities = np.exp(np.maximum(scores, -40, out=scores), out=scores)
    sums = responsibilities.sum(axis=0)
    return maxima + np.log(sums), responsibilities, sums


def reestimate_mixture(
    mixture: Mixtures, frames: np.ndarray, max_components: int, variance_floor: np.ndarray
) -> Mixtures:
    """Split one state's `mixture` towards `max_components`, and run EM on expanded `frames` [frame, term].

    If the likelihood decreases, as it can after a split, return `mixture` unchanged.
    """
    if len(frames) < _MIN_FRAMES:
        return mixture
    fitted = _split_components(mixture, min(max_components, len(frames) // _FRAMES_PER_GAUSSIAN))
    for _ in range(_EM_STEPS):
        _, responsibilities, sums = evaluate_mixtures(fitted.compute_natural_parameters(), frames)
        stats = ((responsibilities / sums)[:, 0] @ frames).astype(float)
        stats = stats[np.argsort(-stats[:, 0], kind="stable")]
        stats = stats[stats[:, 0] >= min(_MIN_FRAMES, stats[0, 0])]
        means, second_moments = np.split(stats[:, 1:] / stats[:, :1], 2, axis=1)
        estimates = stats[:, 0] / stats[:, 0].sum(), means, np.maximum(second_moments - means**2, variance_floor)
        fitted = Mixtures(np.zeros_like(mixture.weights), np.zeros_like(mixture.means), np.ones_like(mixture.means))
        for array, values in zip(fitted, estimates, strict=True):
            array[0, : len(values)] = values
    old_likelihood, new_likelihood = (
        evaluate_mixtures(candidate.compute_natural_parameters(), frames)[0].sum(dtype=float)
        for candidate in (mixture, fitted)
    )
    return fitted if new_likelihood >= old_likelihood else mixture


def _split_components(mixture: Mixtures, component_count: int) -> Mixtures:
    weights, means, variances = (array[0].copy() for array in mixture)
    for component in range((weights > 0).sum(), component_count):
        largest = weights.argmax()
        direction = np.random.default_rng(component).standard_normal(means.shape[1])
        offset = _SPLIT_OFFSET * np.sqrt(variances[largest]) * direction
        weights[[largest, component]], variances[component] = weights[largest] / 2, variances[largest]
        means[component] = means[largest] + offset
        means[largest] -= offset
    return Mixtures(weights[None], means[None], variances[None])
