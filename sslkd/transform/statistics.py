"""Sufficient statistics of full-covariance Gaussians: the weighted sum of [1, x] [1, x]' holds orders 0, 1 and 2."""

from typing import NamedTuple

import numpy as np

# Smaller posteriors are pruned before accumulation.
MIN_POSTERIOR = 0.01
_RIDGE = 1e-4


def accumulate_statistics(frames: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Accumulate statistics [Gaussian, 1 + dimension, 1 + dimension] of `frames` with `weights` [Gaussian, frame]."""
    # Single precision is fast, and is accurate enough once the frames are centred.
    mean = frames.mean(axis=0, dtype=float).astype(np.float32)
    augmented = np.insert(frames - mean, 0, 1, axis=1)
    size = augmented.shape[1]
    centred_sums = np.zeros((len(weights), size, size))
    for gaussian, frame_weights in enumerate(weights):
        frame_indices = np.flatnonzero(frame_weights)
        weighted = augmented.take(frame_indices, axis=0)
        weighted *= np.sqrt(frame_weights[frame_indices])[:, None]
        centred_sums[gaussian] = weighted.T @ weighted
    translation = np.eye(size)
    translation[1:, 0] = mean
    return translation @ centred_sums @ translation.T


def assign_state_labels(labels: np.ndarray, states_per_class: int) -> np.ndarray:
    """Convert class `labels` [frame] to state indices by dividing each segment uniformly. No label stays negative."""
    segment_starts = np.flatnonzero(np.diff(labels, prepend=-2))
    segment_lengths = np.diff(segment_starts, append=len(labels))
    positions = np.arange(len(labels)) - segment_starts.repeat(segment_lengths) + 0.5
    states = (positions * states_per_class / segment_lengths.repeat(segment_lengths)).astype(int)
    return labels * states_per_class + states


class Moments(NamedTuple):
    """Each Gaussian's occupancy, mean and covariance, with the pooled within-class and the total covariance."""

    counts: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    within: np.ndarray
    total: np.ndarray

    @classmethod
    def from_statistics(cls, sums: np.ndarray, shrinkage: float) -> "Moments":
        """Compute the moments from `accumulate_statistics`'s output, with a ridge that makes covariances invertible.

        Each covariance is smoothed with `shrinkage` frames of the within-class covariance. A Gaussian with no frames
        has the global mean.
        """
        counts = sums[:, 0, 0]
        global_moments = sums.sum(axis=0) / counts.sum()
        global_mean = global_moments[0, 1:]
        total_covariance = global_moments[1:, 1:] - np.outer(global_mean, global_mean)
        variances = np.diag(total_covariance)
        ridge = _RIDGE * np.diag(np.maximum(variances, _RIDGE * variances.max() + 1e-10))
        means = np.tile(global_mean, (len(sums), 1))
        np.divide(sums[:, 0, 1:], counts[:, None], out=means, where=counts[:, None] > 0)
        scatters = sums[:, 1:, 1:] - sums[:, 1:, :1] * means[:, None, :]
        within_covariance = scatters.sum(axis=0) / counts.sum()
        shrinkage = max(shrinkage, 1e-3)
        covariances = (scatters + shrinkage * within_covariance) / (counts + shrinkage)[:, None, None]
        return cls(counts, means, covariances + ridge, within_covariance + ridge, total_covariance + ridge)
