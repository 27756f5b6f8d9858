"""The M-step: estimation of a transform and its Gaussians from labelled and weighted unlabelled statistics."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable, reconcile_class_tables
from sslkd.data.labels import NO_LABEL
from sslkd.errors import UserError
from sslkd.features.provenance import check_feature_settings
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.records import INTEGERS
from sslkd.io.tables import Table
from sslkd.transform.gaussians import GaussianClassifier
from sslkd.transform.hlda import fit_hlda
from sslkd.transform.options import EstimateOptions
from sslkd.transform.statistics import Moments
from sslkd.transform.tables import SplicedTable, Statistics

log = logging.getLogger(__name__)

# The first value of each grid is the default when there is no dev set.
_SHRINKAGE_GRID = (100.0, 10.0, 30.0, 300.0, 1000.0, 10000.0)
# Total weight of the unlabelled frames, as a multiple of the labelled frame count.
_WEIGHT_RATIO_GRID = (1.0, 0.1, 0.3, 3.0, 10.0, 100.0)
_MAX_TUNING_FRAMES = 100_000


class _Hyperparameters(NamedTuple):
    shrinkage: float
    unlabelled_weight: float


def _build_dev_scorer(dev_directory: Path, statistics: Statistics) -> Callable[[GaussianClassifier], float]:
    """Return a function that computes a model's frame accuracy, in per cent, on a subsample of the dev set."""
    feats = SplicedTable(f"scp:{dev_directory / 'feats.scp'}", statistics.options.splice)
    check_feature_settings(statistics.feature_settings, feats.settings, feats.name)
    alignments = Table(f"scp:{dev_directory / 'ali.scp'}", INTEGERS)
    reconcile_class_tables(
        {alignments.name: ClassTable.from_description(alignments.description), "the statistics": statistics.classes}
    )
    keys = [key for key in alignments.locations if key in feats.table and feats.table.probe_rows(key)[0]]
    if not keys:
        raise UserError(f"{feats.name} and {alignments.name} have no utterance in common")
    stride = 1 + sum(feats.table.probe_rows(key)[0] for key in keys) // _MAX_TUNING_FRAMES
    utterances = (feats.read_labelled_frames(alignments, key, statistics.classes) for key in keys)
    subsampled = [(frames[::stride], labels[::stride]) for frames, labels in utterances]
    frames, labels = map(np.concatenate, zip(*subsampled, strict=True))
    is_labelled = labels != NO_LABEL
    frames, labels = frames[is_labelled], labels[is_labelled]
    blocks = np.array_split(frames, 1 + len(frames) // 4096)

    def compute_accuracy(model: GaussianClassifier) -> float:
        predictions = np.hstack([model.compute_posteriors(block).sum(axis=1).argmax(axis=0) for block in blocks])
        return 100 * (predictions == labels).mean()

    return compute_accuracy


def estimate_transform(
    labelled: Statistics,
    unlabelled: Statistics | None,
    options: EstimateOptions,
    dev_directory: Path | None,
    fixed_transform: np.ndarray | None = None,
) -> GaussianClassifier:
    """Estimate LDA or HLDA and its Gaussians, or only the Gaussians if there is a `fixed_transform`.

    A negative `options.shrinkage` or `options.weight` is tuned on `dev_directory`, or takes its default without one.
    """
    diagonal = options.covariance == "diagonal"
    input_dimension = labelled.sums.shape[1] - 1
    if fixed_transform is not None and fixed_transform.shape[1] != input_dimension:
        raise UserError(
            f"the transform has input dimension {fixed_transform.shape[1]}, "
            f"but the statistics have dimension {input_dimension}"
        )

    @cache
    def fit_model(trial: _Hyperparameters) -> GaussianClassifier:
        sums = labelled.sums + (trial.unlabelled_weight * unlabelled.sums if unlabelled else 0)
        moments = Moments.from_statistics(sums, trial.shrinkage)
        transform = fixed_transform
        if transform is None:
            transform = fit_hlda(moments, options.dimension, diagonal, options.iterations)
        model = GaussianClassifier.from_moments(labelled.classes, labelled.options.splice, transform, moments, diagonal)
        return replace(model, feature_settings=labelled.feature_settings)

    shrinkages = _SHRINKAGE_GRID if options.shrinkage < 0 else (options.shrinkage,)
    weights = [max(0.0, options.weight)]
    if unlabelled and options.weight < 0:
        count_ratio = labelled.sums[:, 0, 0].sum() / unlabelled.sums[:, 0, 0].sum()
        weights = list(dict.fromkeys(min(1.0, weight_ratio * count_ratio) for weight_ratio in _WEIGHT_RATIO_GRID))
    best = _Hyperparameters(shrinkages[0], weights[0])
    if not dev_directory:
        return fit_model(best)
    score_model = _build_dev_scorer(dev_directory, labelled)

    @cache
    def compute_accuracy(trial: _Hyperparameters) -> float:
        return score_model(fit_model(trial))

    def select_best(trials: list[_Hyperparameters]) -> _Hyperparameters:
        if len(trials) == 1:
            return trials[0]
        accuracies = list(map_in_threads(compute_accuracy, trials, count_available_cores()))
        return trials[np.argmax(accuracies)]

    best = select_best([best._replace(unlabelled_weight=weight) for weight in weights])
    best = select_best([best._replace(shrinkage=shrinkage) for shrinkage in shrinkages])
    log.info("shrinkage %g and weight %.3g have a dev accuracy of %.2f%%", *best, compute_accuracy(best))
    return fit_model(best)
