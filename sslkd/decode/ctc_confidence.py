"""The features and the logistic model of a CTC word's confidence."""

from collections.abc import Sequence

import numpy as np

from sslkd.decode.ctc_history import WORD_END
from sslkd.lm.text import UNKNOWN

_MAX_MARGIN, _MAX_COST = 12.0, 30.0
# The bias, and then a weight for each feature. They apply where dev has no word to fit them on.
DEFAULT_CONFIDENCE_WEIGHTS = (-0.9, 0.1, 0.6, 0.2, 0.0, 0.6, -0.15, 0.0, -0.15, 0.0, -0.3)


def extract_word_features(path: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return the features [word, feature] of the unit and word records `path`, whose margins are `margins`."""
    ends = np.flatnonzero(path["kind"] == WORD_END)
    if not len(ends):
        return np.zeros((0, len(DEFAULT_CONFIDENCE_WEIGHTS) - 1))
    starts, words = np.append(0, ends[:-1] + 1), path[ends]
    word_margins = np.minimum(np.minimum.reduceat(margins[: ends[-1] + 1], starts), _MAX_MARGIN)
    padded_margins, lengths = np.concatenate([[_MAX_MARGIN / 2], word_margins, [_MAX_MARGIN / 2]]), ends - starts
    acoustic_costs, relative_costs, lm_costs = (
        np.clip(-words[name], 0, _MAX_COST) for name in ("acoustic_score", "relative_score", "score")
    )
    # Stored models depend on the order of the features.
    columns = [
        word_margins,
        np.log1p(word_margins),
        np.log1p(np.minimum(padded_margins[:-2], padded_margins[2:])),
        words["value"] == UNKNOWN,
        np.log(lengths),
        lm_costs,
        np.append(lm_costs[1:], lm_costs.mean()),
        np.log1p(acoustic_costs),
        np.sqrt(acoustic_costs / lengths),
        np.sqrt(relative_costs / lengths),
    ]
    return np.column_stack(columns)


def compute_confidences(features: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Return the probability that each word of `features` [word, feature] is correct."""
    return np.exp(-np.logaddexp(0, -(weights[0] + features @ np.array(weights[1:]))))
