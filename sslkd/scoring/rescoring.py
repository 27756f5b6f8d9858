"""N-best lists, rescored by an n-gram and a cohort model with weights that are tuned on dev."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sslkd.decode.lattice import Lattice
from sslkd.decode.options import Scales
from sslkd.lm.cohort import CohortModel
from sslkd.lm.ngram import NgramModel
from sslkd.lm.text import START, encode_sentences
from sslkd.scoring.score_files import write_word_scores
from sslkd.scoring.words import SCALE_GRID, WordSet

_COHORT_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1.0)


class _NbestList(NamedTuple):
    hypotheses: list[list[str]]
    costs: np.ndarray
    """Shape [hypothesis, 4]: n-gram cost, acoustic cost, word count and cohort model cost."""


class Rescorer(NamedTuple):
    """Extracts `nbest_size` paths from each lattice at `scales`, and reranks them with the language models."""

    ngram: NgramModel
    cohort: CohortModel | None
    scales: Scales
    nbest_size: int

    def _build_nbest_list(self, word_set: WordSet, lattice: Lattice) -> _NbestList:
        paths = lattice.find_best_paths(self.scales, self.nbest_size)
        hypotheses = [word_set.reader.get_path_words(lattice, path) for path in paths]
        word_ids = encode_sentences(hypotheses, self.ngram.word_to_id)
        costs: list[ArrayLike] = [
            -np.add.reduceat(self.ngram.score_words(word_ids), np.flatnonzero(word_ids == START)),
            [lattice.acoustic_costs[path].sum() for path in paths],
            list(map(len, hypotheses)),
            -self.cohort.score_sentences(hypotheses) if self.cohort else np.zeros(len(paths)),
        ]
        return _NbestList(hypotheses, np.column_stack(costs))

    def _tune_weights(self, dev: WordSet) -> np.ndarray:
        """Return the weights of the columns of `_NbestList.costs` that give the fewest errors on `dev`."""
        candidates = product(_COHORT_WEIGHTS if self.cohort else (0.0,), SCALE_GRID)
        grid = np.array([(1, scales.acoustic_scale, scales.word_penalty, weight) for weight, scales in candidates])
        errors = np.zeros(len(grid))
        for key, lattice in dev.sample_tuning_lattices().items():
            hypotheses, costs = self._build_nbest_list(dev, lattice)
            best_indices, inverse = np.unique((costs @ grid.T).argmin(axis=0), return_inverse=True)
            error_counts = [dev.count_errors({key: hypotheses[index]}, [key]).errors for index in best_indices]
            errors += np.array(error_counts)[inverse]
        return grid[errors.argmin()]

    def score_sets(self, sets: Mapping[str, WordSet], output: Path) -> list[str]:
        """Tune the weights on dev, write the hypotheses and scores of `sets` to `output`, and return summaries."""
        weights = self._tune_weights(sets["dev"])

        def select_best_hypothesis(word_set: WordSet, key: str) -> list[str]:
            hypotheses, costs = self._build_nbest_list(word_set, word_set.reader[key])
            return hypotheses[(costs @ weights).argmin()]

        decoded_sets = {
            name: word_set.score_hypotheses({key: select_best_hypothesis(word_set, key) for key in word_set.keys})
            for name, word_set in sets.items()
        }
        tuned_weights = dict(
            zip(("acoustic_scale", "word_penalty", "cohort_weight"), weights[1:].tolist(), strict=True)
        )
        return write_word_scores(decoded_sets, tuned_weights, output)
