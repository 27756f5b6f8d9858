"""Feature-space MLLR (Gales, 1998): the affine map under which a speaker's frames are likeliest in shared Gaussians.

A frame is several blocks: the static coefficients, and each order of their deltas. Deltas are linear in the statics,
so all blocks take one matrix, and only the statics take the offset. Statistics are as in `statistics.py`.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize

from sslkd.transform.statistics import Moments

_SHRINKAGE_FRAMES = 200
# A speaker with under _MIN_FRAMES keeps the identity, as in Kaldi. _PRIOR_FRAMES pull the others towards it.
_MIN_FRAMES, _PRIOR_FRAMES = 500, 200
# A frequent class, such as silence, counts for at most this multiple of the mean class.
_MAX_RELATIVE_COUNT = 1.5


def expand_transform(transform: np.ndarray, block_count: int) -> np.ndarray:
    """Return the square map of [1, frame] for `transform` [static, 1 + static], whose first column is the offset."""
    expanded = np.pad(np.kron(np.eye(block_count), transform[:, 1:]), (1, 0))
    expanded[: 1 + len(transform), 0] = 1, *transform[:, 0]
    return expanded


class FmllrEstimator:
    """One full-covariance Gaussian for each class, to which speakers are adapted."""

    def __init__(self, sums: np.ndarray, block_count: int) -> None:
        """`sums` are all speakers' statistics [class, 1 + dimension, 1 + dimension]."""
        moments = Moments.from_statistics(sums, _SHRINKAGE_FRAMES)
        counts, size = moments.counts, moments.means.shape[1] // block_count
        self._block_count, self._size = block_count, size
        self._class_weights = np.minimum(1, _MAX_RELATIVE_COUNT * counts[counts > 0].mean() / np.maximum(counts, 1e-9))
        precisions = np.linalg.inv(moments.covariances)
        self._weighted_means = (precisions @ moments.means[..., None]).reshape(-1, block_count, size)
        self._precisions = precisions.reshape(-1, block_count, size, block_count, size)
        # Frames that are drawn from the Gaussians themselves, for which the identity is the best transform.
        augmented_means = np.insert(moments.means, 0, 1, axis=1)
        prior_sums = augmented_means[:, :, None] * augmented_means[:, None]
        prior_sums[:, 1:, 1:] += moments.covariances
        self._prior_terms = self._compute_terms(prior_sums * (_PRIOR_FRAMES * counts / counts.sum())[:, None, None])

    def _compute_terms(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return n, k and K of the log-likelihood n log|det A| + k'w - w'Kw / 2, where w is [offset, A] flattened."""
        classes, size = np.flatnonzero(sums[:, 0, 0]), self._size
        sums = sums[classes] * self._class_weights[classes, None, None]
        # For each block, the indices of its inputs. The deltas' offset reads an appended row and column of zeros.
        indices = np.arange(1 + size) + size * np.arange(self._block_count)[:, None]
        indices[1:, 0] = -1
        block_sums = np.pad(sums, ((0, 0), (0, 1), (0, 1)))[:, indices[..., None, None], indices]
        linear = np.einsum("cbi,cbk->ik", self._weighted_means[classes], block_sums[..., 0, 0])
        quadratic = np.einsum("caibj,cakbl->ikjl", self._precisions[classes], block_sums, optimize=True)
        return self._block_count * sums[:, 0, 0].sum(), linear.ravel(), quadratic.reshape(linear.size, -1)

    def estimate_transform(self, sums: np.ndarray) -> np.ndarray:
        """Return the transform [static, 1 + static] for one speaker's statistics."""
        identity = np.eye(self._size, 1 + self._size, 1)
        if sums[:, 0, 0].sum() < _MIN_FRAMES:
            return identity
        pairs = zip(self._compute_terms(sums), self._prior_terms, strict=True)
        count, linear, quadratic = (own + prior for own, prior in pairs)
        # In the coordinates of this factor, the quadratic term is a sphere, and L-BFGS needs few steps.
        factor = cholesky(quadratic / count)
        target = solve_triangular(factor, linear / count, trans="T")

        def unflatten(point: np.ndarray) -> np.ndarray:
            return solve_triangular(factor, point, check_finite=False).reshape(self._size, -1)

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            matrix = unflatten(point)[:, 1:]
            determinant_gradient = np.insert(np.linalg.inv(matrix).T, 0, 0, axis=1).ravel()
            gradient = point - target - solve_triangular(factor, determinant_gradient, trans="T", check_finite=False)
            return np.square(point - target).sum() / 2 - np.linalg.slogdet(matrix).logabsdet, gradient

        start = factor @ identity.ravel()
        return unflatten(minimize(compute_objective, start, jac=True, method="L-BFGS-B", tol=1e-6).x)
