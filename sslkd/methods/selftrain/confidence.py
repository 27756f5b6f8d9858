"""Word and hypothesis confidence models (Ma and Matsoukas), trained and tuned on the dev set."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.data.split import shuffle_by_hash
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales
from sslkd.errors import UserError
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.atomic import register_managed_directory, write_json
from sslkd.io.tables import select_reader_by_coverage
from sslkd.methods.selftrain.classifier import Classifier
from sslkd.methods.selftrain.confidence_ctm import compute_implicit_confidence
from sslkd.methods.selftrain.confidence_features import (
    FEATURE_GROUPS,
    HYPOTHESIS_FEATURE_COUNT,
    WORD_FEATURE_COUNT,
    Hypothesis,
    check_second_lattices,
    compute_episode_log_perplexities,
    iterate_hypotheses,
)
from sslkd.methods.selftrain.options import ConfidenceOptions
from sslkd.scoring.calibration import compute_normalized_cross_entropy, compute_reliability_bins
from sslkd.scoring.words import WordSet

_ACCURACY_THRESHOLDS = (0.7, 0.6, 0.8, 0.5, 0.9)
_FOLD_COUNT = 5
_STORED_ARRAY_NAMES = [f"{level}_{name}" for level in ("word", "hypothesis") for name in Classifier._fields]
_THRESHOLD_NAMES = ("accuracy", "implicit", "explicit")


class ConfidenceScores(NamedTuple):
    """The confidence of each word of a hypothesis, their weighted mean, and the hypothesis classifier's output."""

    words: np.ndarray
    implicit: float
    explicit: float


class ConfidenceModel(NamedTuple):
    """The two classifiers, the lattice scales of their features, and the tuned thresholds."""

    word_classifier: Classifier
    hypothesis_classifier: Classifier
    scales: Scales
    thresholds: dict[str, float]
    """The minimum accuracy of a correct hypothesis, and the minimum implicit and explicit confidence for selection."""

    def score_hypothesis(self, hypothesis: Hypothesis) -> ConfidenceScores:
        """Return the confidences of `hypothesis`, which are between 0 and 1."""
        word_confidences = self.word_classifier.predict_probabilities(hypothesis.word_features)
        implicit = compute_implicit_confidence(hypothesis.durations, word_confidences)
        explicit = self.hypothesis_classifier.predict_probabilities(np.append(implicit, hypothesis.features))
        return ConfidenceScores(word_confidences, implicit, float(explicit))

    @property
    def requires_second_lattices(self) -> bool:
        """Whether the model was trained with --second."""
        return bool(self.word_classifier.scale[0])

    def write(self, path: Path) -> None:
        """Write the model to the .npz file `path`."""
        arrays = dict(zip(_STORED_ARRAY_NAMES, [*self.word_classifier, *self.hypothesis_classifier], strict=True))
        write_versioned_arrays(path, arrays | asdict(self.scales) | self.thresholds)

    @classmethod
    def read(cls, path: Path) -> "ConfidenceModel":
        """Read a model from the .npz file `path`."""
        arrays = read_versioned_arrays(path, *_STORED_ARRAY_NAMES, *asdict(Scales()), *_THRESHOLD_NAMES)
        thresholds = dict(zip(_THRESHOLD_NAMES, map(float, arrays[10:]), strict=True))
        return cls(Classifier(*arrays[:4]), Classifier(*arrays[4:8]), Scales(*map(float, arrays[8:10])), thresholds)


class _Example(NamedTuple):
    key: str
    rank: int
    hypothesis: Hypothesis
    is_correct: np.ndarray
    accuracy: float


def _collect_examples(
    word_set: WordSet, second_readers: Sequence[LatticeReader], scales: Scales, top_n: int
) -> list[_Example]:
    """Score the `top_n` best hypotheses of each transcribed utterance against its reference."""
    reader, episodes, examples = word_set.reader, word_set.directory.episodes, []
    second_reader = select_reader_by_coverage(second_readers, word_set.keys) if second_readers else None
    check_second_lattices(reader, second_reader)
    log_perplexities = compute_episode_log_perplexities(reader, word_set.keys, episodes, scales)
    for key in filter(word_set.references.__contains__, word_set.keys):
        second_lattice = second_reader[key] if second_reader else None
        hypotheses = iterate_hypotheses(
            reader.words, reader[key], second_lattice, scales, log_perplexities[episodes[key]]
        )
        for rank, hypothesis in enumerate(islice(hypotheses, top_n)):
            examples.append(_Example(key, rank, hypothesis, *word_set.mark_correct_tokens(key, hypothesis.words)))
    return examples


def _assign_folds(examples: list[_Example], speakers: Mapping[str, str]) -> np.ndarray:
    """Return each example's cross-validation fold: by speaker, or by utterance if there are too few speakers."""
    by_speaker = len(set(speakers.values())) >= _FOLD_COUNT
    groups = [speakers[example.key] if by_speaker else example.key for example in examples]
    group_folds = {group: index % _FOLD_COUNT for index, group in enumerate(shuffle_by_hash(groups, "folds"))}
    return np.array([group_folds[group] for group in groups])


def _fit_with_cross_validation(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, options: ConfidenceOptions
) -> tuple[Classifier, np.ndarray]:
    """Return a classifier trained on all rows of `features`, and each row's out-of-fold prediction."""
    unused_columns = [column for name in options.without for column in FEATURE_GROUPS[name]]
    classifier = Classifier.fit(features, labels, options.hidden, unused_columns)
    predictions = classifier.predict_probabilities(features)
    for in_fold in (folds == fold for fold in np.unique(folds) if (folds != fold).any()):
        fold_classifier = Classifier.fit(features[~in_fold], labels[~in_fold], options.hidden, unused_columns)
        predictions[in_fold] = fold_classifier.predict_probabilities(features[in_fold])
    return classifier, predictions


def _find_best_threshold(confidences: np.ndarray, utilities: np.ndarray) -> tuple[float, float]:
    """Return the maximum total utility of the hypotheses above a confidence threshold, and that threshold.

    At least half are selected: even a weak seed model gains more from poor hypotheses than from very few.
    """
    ranking = np.argsort(-confidences, kind="stable")
    totals, sorted_confidences = np.cumsum(utilities[ranking]), np.append(confidences[ranking], -confidences.min())
    last_index = len(totals) - 1 - int(totals[(len(totals) - 1) // 2 :][::-1].argmax())
    return float(totals[last_index]), float(sorted_confidences[last_index : last_index + 2].mean())


def _fit_confidence_model(
    examples: list[_Example], folds: np.ndarray, scales: Scales, options: ConfidenceOptions
) -> tuple[ConfidenceModel, list[ConfidenceScores]]:
    """Return the model, and the out-of-fold confidences of the examples of rank 0."""
    hypotheses = [example.hypothesis for example in examples]
    word_counts = [len(example.is_correct) for example in examples]
    word_features = np.vstack([hypothesis.word_features for hypothesis in hypotheses])
    labels = np.concatenate([example.is_correct for example in examples])
    word_classifier, predictions = _fit_with_cross_validation(word_features, labels, folds.repeat(word_counts), options)
    word_confidences = np.split(predictions, np.cumsum(word_counts)[:-1])
    durations = [hypothesis.durations for hypothesis in hypotheses]
    implicit = np.array(list(map(compute_implicit_confidence, durations, word_confidences)))

    features = np.column_stack([implicit, [hypothesis.features for hypothesis in hypotheses]])
    accuracies = np.array([example.accuracy for example in examples])
    fits = {
        threshold: _fit_with_cross_validation(features, accuracies >= threshold, folds, options)
        for threshold in _ACCURACY_THRESHOLDS
    }
    # The utility of selecting a hypothesis is its number of correct words minus its number of incorrect ones.
    one_best = np.flatnonzero([example.rank == 0 for example in examples])
    utilities = np.array([2 * examples[index].is_correct.sum() - word_counts[index] for index in one_best])
    accuracy = max(fits, key=lambda threshold: _find_best_threshold(fits[threshold][1][one_best], utilities)[0])
    hypothesis_classifier, explicit = fits[accuracy]
    min_confidences = (_find_best_threshold(values[one_best], utilities)[1] for values in (implicit, explicit))
    thresholds = dict(zip(_THRESHOLD_NAMES, [accuracy, *min_confidences], strict=True))
    scores = [ConfidenceScores(word_confidences[index], implicit[index], explicit[index]) for index in one_best]
    return ConfidenceModel(word_classifier, hypothesis_classifier, scales, thresholds), scores


def _create_constant_model(scales: Scales) -> ConfidenceModel:
    classifiers = map(Classifier.create_constant, (WORD_FEATURE_COUNT, 1 + HYPOTHESIS_FEATURE_COUNT))
    return ConfidenceModel(next(classifiers), next(classifiers), scales, dict.fromkeys(_THRESHOLD_NAMES, 1.0))


def fit_word_confidence(dev: WordSet, scales: Scales) -> ConfidenceModel:
    """Return a model whose features come from one utterance's lattice alone, for recognising new audio."""
    if not (examples := _collect_examples(dev, (), scales, 1)):
        return _create_constant_model(scales)
    single_fold = np.zeros(len(examples), int)
    return _fit_confidence_model(examples, single_fold, scales, ConfidenceOptions(without=("perplexity",)))[0]


def _compute_metrics(
    set_name: str, examples: list[_Example], scores: list[ConfidenceScores], min_accuracy: float
) -> list[dict[str, Any]]:
    """Return the set's row of nce.json, or no row if the word NCE is undefined."""
    word_arrays, implicit, explicit = zip(*scores, strict=True)
    confidences, is_correct = np.concatenate(word_arrays), np.concatenate([example.is_correct for example in examples])
    if (word_nce := compute_normalized_cross_entropy(confidences, is_correct)) is None:
        return []
    is_accurate = np.array([example.accuracy >= min_accuracy for example in examples])
    details = {
        "implicit_nce": compute_normalized_cross_entropy(np.array(implicit), is_accurate),
        "explicit_nce": compute_normalized_cross_entropy(np.array(explicit), is_accurate),
        "reliability": compute_reliability_bins(confidences, is_correct),
    }
    return [{"set": set_name, "metric": "nce", "value": word_nce, **details}]


def _write_outputs(model: ConfidenceModel, rows: list[dict[str, Any]], output_directory: Path) -> None:
    register_managed_directory(output_directory, ["confidence.npz", "nce.json"])
    model.write(output_directory / "confidence.npz")
    write_json(output_directory / "nce.json", rows)


def train_confidence(
    sets: Mapping[str, WordSet],
    second_readers: Sequence[LatticeReader],
    scales: Scales,
    options: ConfidenceOptions,
    output_directory: Path,
) -> list[str]:
    """Train on `sets["dev"]`, write confidence.npz and nce.json, and return summary lines for the log."""
    dev = sets["dev"]
    if dev.references.keys().isdisjoint(dev.keys):
        raise UserError(f"{dev.reader.name}: has no lattice for the transcripts of {dev.directory.path}")
    if not (examples := _collect_examples(dev, second_readers, scales, options.top_n)):
        _write_outputs(_create_constant_model(scales), [], output_directory)
        return [f"no hypothesis for {dev.directory.path} has words, so this confidence model selects nothing"]
    model, scores = _fit_confidence_model(examples, _assign_folds(examples, dev.directory.speakers), scales, options)
    min_accuracy = model.thresholds["accuracy"]
    rows = _compute_metrics("dev", [example for example in examples if example.rank == 0], scores, min_accuracy)
    if "test" in sets and (examples := _collect_examples(sets["test"], second_readers, scales, 1)):
        scores = [model.score_hypothesis(example.hypothesis) for example in examples]
        rows += _compute_metrics("test", examples, scores, min_accuracy)
    _write_outputs(model, rows, output_directory)
    threshold_text = ", ".join(f"{name} {value:.2f}" for name, value in model.thresholds.items())
    return [f"thresholds: {threshold_text}", *(f"{row['set']}: NCE {row['value']:.3f} on words" for row in rows)]
