"""Tunes the CTC decoder's weights on dev, and fits its confidence model."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from kaldialign import align, edit_distance
from scipy.special import softmax

from sslkd.data.ctc_units import SPACE, UNITS_FILE, CtcUnits
from sslkd.data.lexicon import read_text
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.data.split import shuffle_by_hash
from sslkd.decode.ctc_confidence import DEFAULT_CONFIDENCE_WEIGHTS, compute_confidences
from sslkd.decode.ctc_decoder import CtcDecoder, CtcSearch
from sslkd.decode.ctc_graph import CtcGraph
from sslkd.decode.ctc_options import CTC_DECODER_FILE, CTC_GRAPH_FILE, CTC_VOCABULARY_FILE, CtcSearchOptions
from sslkd.decode.ctc_search import CtcWeights
from sslkd.errors import UserError
from sslkd.io.atomic import register_managed_directory
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.methods.selftrain.classifier import Classifier
from sslkd.scoring.calibration import compute_normalized_cross_entropy
from sslkd.scoring.error_rate import count_character_errors, count_errors

log = logging.getLogger(__name__)

# The standard deviations of the Gaussian prior, in the coordinates of `_to_weights`.
_PRIOR_DEVIATIONS = CtcWeights(0.3, 0.2, 0.8, 1.2, 0.1, 0.3, 0.15)
_MIN_LOG_PRIOR = -3.0
_ROUND_COUNT = 2
_TUNING_OPTIONS = CtcSearchOptions(beam=8, max_active=40)
_MAX_TUNING_WORDS, _MAX_CONFIDENCE_WORDS, _FOLD_COUNT = 1500, 10_000, 5
# The symbol of an insertion or a deletion in an alignment; no word can equal it.
_EPSILON = " "


class _Utterance(NamedTuple):
    reference: list[str]
    posteriors: Posteriors


def _to_weights(point: np.ndarray) -> CtcWeights:
    """Return the weights at `point`, which is in prior standard deviations from the defaults."""
    steps = CtcWeights(*(point * _PRIOR_DEVIATIONS))
    values = CtcWeights(*np.add(CtcWeights(), steps))._asdict()
    # Scales change by factors, and the spelling weight follows the LM weight.
    log_factors = {"temperature": steps.temperature, "lm_weight": steps.lm_weight}
    log_factors["spelling_weight"] = steps.lm_weight + steps.spelling_weight
    values |= {name: getattr(CtcWeights(), name) * np.exp(log_factor) for name, log_factor in log_factors.items()}
    return CtcWeights(**{name: round(float(value), 3) for name, value in values.items()})


def estimate_log_priors(log_posteriors: Iterable[np.ndarray]) -> np.ndarray:
    """Return each letter's mean posterior as a log-ratio to a typical letter's, and 0 for blank and space [unit]."""
    counts = np.sum([np.exp(rows).sum(axis=0, dtype=float) for rows in log_posteriors], axis=0)[SPACE + 1 :] + 1
    log_ratios = np.log(counts) - np.average(np.log(counts), weights=counts)
    return np.append(np.zeros(SPACE + 1), np.maximum(log_ratios, _MIN_LOG_PRIOR)).round(3)


def search_weights(objective: Callable[[CtcWeights], int]) -> CtcWeights:
    """Minimize the error count `objective` by an evolution strategy, which averages its samples.

    Differences within the sampling noise of the count have little effect, so a small dev set stays near the defaults.
    """
    generator, mean = np.random.default_rng(0), np.zeros(len(_PRIOR_DEVIATIONS))
    for round_index in range(_ROUND_COUNT):
        # Orthogonal, antithetic steps cover all directions evenly, and cancel where the errors are equal.
        directions = np.linalg.qr(generator.normal(size=(len(mean), len(mean))))[0] * len(mean) ** 0.5
        points = mean + 0.7**round_index * np.vstack([directions, -directions])
        candidates = map(_to_weights, points)
        error_counts = np.array(list(map_in_threads(objective, candidates, count_available_cores())))
        temperature = max(1.5, 0.35 * error_counts.min() ** 0.5)
        mean = softmax(-error_counts / temperature - (points**2).sum(axis=1) / 8) @ points
    return _to_weights(mean)


def _run_search(decoder: CtcDecoder, utterance: _Utterance) -> CtcSearch:
    search = decoder.start_utterance()
    search.advance_frames(utterance.posteriors.to_dense(decoder.graph.tables.unit_count))
    return search


def _count_word_errors(reference: list[str], words: list[str]) -> int:
    return edit_distance(reference, words)["total"] if reference else len(words)


def _fit_logistic_weights(features: np.ndarray, is_correct: np.ndarray) -> tuple[float, ...]:
    if not len(features):
        return DEFAULT_CONFIDENCE_WEIGHTS
    classifier = Classifier.fit(features, is_correct, 0, [])
    weights = classifier.weights[1:, 0] * classifier.scale
    return float(classifier.weights[0, 0] - weights @ classifier.mean), *weights.tolist()


def _fit_confidence_model(features: np.ndarray, is_correct: np.ndarray) -> tuple[tuple[float, ...], float | None]:
    """Return the logistic weights, and the NCE of cross-validation over contiguous folds."""
    folds, confidences = np.arange(len(features)) * _FOLD_COUNT // max(1, len(features)), np.zeros(len(features))
    for in_fold in (folds == fold for fold in range(_FOLD_COUNT)):
        fold_weights = _fit_logistic_weights(features[~in_fold], is_correct[~in_fold])
        confidences[in_fold] = compute_confidences(features[in_fold], fold_weights)
    return _fit_logistic_weights(features, is_correct), compute_normalized_cross_entropy(confidences, is_correct)


def _sample_keys(references: Mapping[str, Sequence[str]], word_count: int) -> list[str]:
    """Return the sorted keys of a random sample of `references`, which ends when it has `word_count` words."""
    keys = shuffle_by_hash(references, "tuning")
    return sorted(keys[: 1 + np.cumsum([len(references[key]) for key in keys]).searchsorted(word_count)])


def _load_dev_set(dev_directory: Path, reader: PosteriorReader, units: CtcUnits) -> dict[str, _Utterance]:
    path = dev_directory / "text"
    references = {key: units.tokenize_text(" ".join(tokens)) for key, tokens in read_text(path).items()}
    if not any(references.values()):
        raise UserError(f"{path}: has no words; the dev set needs some, to tune on")
    references = {key: words for key, words in references.items() if key in reader.table}
    if not any(references.values()):
        raise UserError(f"{reader.name}: has no posteriors for the transcripts of {path}; dump those of the dev set")
    keys = _sample_keys(references, _MAX_CONFIDENCE_WORDS)
    return {key: _Utterance(references[key], reader.read(key)) for key in keys}


def tune_decoder(graph: CtcGraph, reader: PosteriorReader, dev_directory: Path, model_directory: Path) -> None:
    """Tune on the posteriors of `dev_directory`, and add the complete decoder to `model_directory`."""
    has_units = (model_directory / UNITS_FILE).exists()
    if has_units and CtcUnits.read(model_directory) != graph.units:
        raise UserError(f"{model_directory}: its {UNITS_FILE} differs from the graph's; use it in make-ctc-graph")
    names = [CTC_GRAPH_FILE, CTC_VOCABULARY_FILE, CTC_DECODER_FILE]
    register_managed_directory(model_directory, names if has_units else [*names, UNITS_FILE])
    dev_set = _load_dev_set(dev_directory, reader, graph.units)
    utterances, references = dev_set.values(), {key: item.reference for key, item in dev_set.items()}
    word_count = sum(map(len, references.values()))
    tuning_utterances = [dev_set[key] for key in _sample_keys(references, _MAX_TUNING_WORDS)]
    log_priors = estimate_log_priors(item.posteriors.to_dense(graph.tables.unit_count) for item in utterances)

    def count_tuning_errors(weights: CtcWeights) -> int:
        decoder = CtcDecoder(graph, reader.timing.shift, weights, log_priors, options=_TUNING_OPTIONS)
        hypotheses = (_run_search(decoder, utterance).finalize_text() for utterance in tuning_utterances)
        return sum(map(_count_word_errors, (utterance.reference for utterance in tuning_utterances), hypotheses))

    decoder = CtcDecoder(graph, reader.timing.shift, search_weights(count_tuning_errors), log_priors)
    feature_arrays, is_correct, hypotheses = [], [], {}
    for key, utterance in dev_set.items():
        words, features = _run_search(decoder, utterance).finalize_features()
        pairs = align(utterance.reference, words, _EPSILON)
        feature_arrays.append(features)
        is_correct += [reference == word for reference, word in pairs if word != _EPSILON]
        hypotheses[key] = words
    confidence_weights, nce = _fit_confidence_model(np.vstack(feature_arrays), np.array(is_correct, bool))

    wer = count_errors(references, hypotheses).rate
    cer = count_character_errors(references, hypotheses, graph.units.join_words).rate
    if not has_units:
        graph.units.write(model_directory)
    decoder = dataclasses.replace(decoder, confidence_weights=confidence_weights)
    decoder.write(model_directory, {"dev_wer": wer, "dev_cer": cer, "dev_nce": nce})
    log.info("%s", ", ".join(f"{name} {value:.2f}" for name, value in decoder.weights._asdict().items()))
    log.info(
        "dev: WER %.2f on %d words, cross-validated NCE %s",
        wer,
        word_count,
        "undefined" if nce is None else f"{nce:.3f}",
    )
