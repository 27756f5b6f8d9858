"""A phone bigram model with Witten-Bell smoothing."""

from collections.abc import Iterable, Sequence

import numpy as np


def estimate_bigram(sequences: Iterable[Sequence[int]], num_classes: int) -> np.ndarray:
    """Return log P(column | row) [class + 1, class + 1]; the last row is <s>, and the last column is </s>."""
    counts = np.zeros((num_classes + 1, num_classes + 1))
    for sequence in sequences:
        np.add.at(counts, ([num_classes, *sequence], [*sequence, num_classes]), 1)
    unigram = (counts.sum(axis=0) + 1) / (counts.sum() + len(counts))
    successor_counts = np.maximum((counts > 0).sum(axis=1, keepdims=True), 1)
    return np.log((counts + successor_counts * unigram) / (counts.sum(axis=1, keepdims=True) + successor_counts))
