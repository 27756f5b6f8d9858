"""Cepstral mean and variance normalisation (CMVN), with statistics in Kaldi's [2, dimension + 1] layout."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sslkd.errors import UserError, prefix_errors

Features = Iterable[tuple[str, np.ndarray]]
_CAUSAL_MEMORY_FRAMES = 6000


def accumulate_cmvn_stats(feats: Features, get_group: Callable[[str], str]) -> dict[str, np.ndarray]:
    """Return statistics by `get_group(key)`: row 0 has the sums and the frame count, row 1 the sums of squares."""
    statistics: dict[str, np.ndarray] = {}
    for key, matrix in feats:
        values = matrix.astype(np.float64)
        group_stats = statistics.setdefault(get_group(key), np.zeros((2, values.shape[1] + 1)))
        group_stats[0, :-1] += values.sum(axis=0)
        group_stats[1, :-1] += np.einsum("ij,ij->j", values, values)
        group_stats[0, -1] += len(values)
    return statistics


def normalize_matrix(feats: np.ndarray, statistics: np.ndarray, norm_vars: bool) -> np.ndarray:
    """Apply CMVN to `feats` [frame, dimension], with `statistics` [2, dimension + 1]."""
    if statistics.shape != (2, feats.shape[1] + 1) or statistics[0, -1] < 1:
        shape = " x ".join(map(str, statistics.shape))
        raise UserError(
            f"CMVN statistics of {shape} do not fit {feats.shape[1]}-dimensional features; compute them again"
        )
    mean, mean_square = statistics[:, :-1] / statistics[0, -1]
    return _standardize_features(feats, mean, mean_square, norm_vars)


def _standardize_features(feats: np.ndarray, mean: np.ndarray, mean_square: np.ndarray, norm_vars: bool) -> np.ndarray:
    # The floor leaves a constant column at 0, instead of amplifying its rounding errors.
    scale = np.maximum(mean_square - mean**2, 1e-10 * mean_square + 1e-20) ** -0.5 if norm_vars else 1.0
    return ((feats - mean) * scale).astype(np.float32)


def normalize_utterances(
    feats: Features, get_statistics: Callable[[str], np.ndarray], norm_vars: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Apply CMVN to each utterance of `feats`, with the statistics `get_statistics(key)`."""
    for key, matrix in feats:
        with prefix_errors(f"utterance '{key}'"):
            matrix = normalize_matrix(matrix, get_statistics(key), norm_vars)
        yield key, matrix


class CausalNormalizer:
    """Online CMVN for one speaker, with exponentially decaying statistics of the current and past frames."""

    def __init__(self, norm_vars: bool) -> None:
        self._norm_vars = norm_vars
        self._sums: np.ndarray | None = None

    def __call__(self, feats: np.ndarray) -> np.ndarray:
        """Normalise the speaker's next `feats` [frame, dimension], and update the statistics."""
        from scipy.signal import lfilter

        values, decay = feats.astype(np.float64), 1 - 1 / _CAUSAL_MEMORY_FRAMES
        terms = np.stack([np.ones_like(values), values, values**2], axis=1)
        filter_state = np.zeros_like(terms[:1]) if self._sums is None else self._sums
        sums, self._sums = lfilter([1], [1, -decay], terms, axis=0, zi=filter_state)
        return _standardize_features(values, sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0], self._norm_vars)
