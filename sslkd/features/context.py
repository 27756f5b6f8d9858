"""Deltas, splicing and transforms, with the edge frames repeated as in Kaldi."""

from typing import Any

import numpy as np

from sslkd.errors import UserError
from sslkd.features.options import PostprocessOptions
from sslkd.io.records import MATRIX
from sslkd.io.tables import read_object

DELTA_WINDOW = 2


def _pad_edges(feats: np.ndarray, left: int, right: int) -> np.ndarray:
    return feats[np.clip(np.arange(-left, len(feats) + right), 0, len(feats) - 1)]


def add_deltas(feats: np.ndarray, order: int = 2, window: int = DELTA_WINDOW) -> np.ndarray:
    """Append deltas up to `order`, over `window` frames on each side, to `feats` [frame, dimension]."""
    if not len(feats) or not order:
        return feats
    scale = np.float32(1 / (2 * sum(step * step for step in range(1, window + 1))))
    # Kaldi applies each order as one filter on the original frames, so the edges are padded only once.
    current = _pad_edges(feats, order * window, order * window)
    blocks = [feats]
    for delta_order in range(1, order + 1):
        length = len(current) - 2 * window
        slopes = (n * (current[window + n :][:length] - current[window - n :][:length]) for n in range(1, window + 1))
        current = scale * sum(slopes)  # type: ignore[assignment]
        blocks.append(current[(order - delta_order) * window :][: len(feats)])
    return np.hstack(blocks)


def splice_frames(feats: np.ndarray, left: int, right: int) -> np.ndarray:
    """Concatenate each frame of `feats` [frame, dimension] with `left` previous and `right` following frames."""
    if not len(feats) or not left + right:
        return feats
    padded = _pad_edges(feats, left, right)
    return np.hstack([padded[offset : offset + len(feats)] for offset in range(left + right + 1)])


def apply_transform(feats: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply `matrix` [output, input] to `feats`. As in transform-feats, an extra last column is an offset."""
    if not len(feats):
        return feats
    if matrix.shape[1] - (dimension := feats.shape[1]) not in (0, 1):
        raise UserError(
            f"the transform has {matrix.shape[1]} columns, but the feature dimension is {dimension}; check the splice"
        )
    return feats @ matrix[:, :dimension].T + matrix[:, dimension:].sum(axis=1)


def apply_context_pipeline(feats: np.ndarray, options: PostprocessOptions, transform: np.ndarray | None) -> np.ndarray:
    """Apply the steps that follow CMVN: deltas, splicing and the optional `transform`."""
    feats = splice_frames(add_deltas(feats, options.deltas), options.splice, options.splice)
    return feats if transform is None else apply_transform(feats, transform)


def read_transform(source: str) -> np.ndarray:
    """Read the Kaldi matrix in `source` as float32."""
    return read_object(source, MATRIX).astype(np.float32)


def get_stored_transform(description: dict[str, Any]) -> np.ndarray | None:
    """Return the transform matrix in the layout of `description`, or None."""
    rows = description.get("layout", {}).get("transform")
    return np.array(rows, np.float32) if rows else None
