"""A first alignment without a model: Baum-Welch training of one Gaussian for each class, at a third of the frame rate.

Soft alignments and a shared covariance leave EM few local optima, so that a minute of speech is enough.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sslkd.data.labels import NO_LABEL
from sslkd.hmm.forward_backward import compute_state_posteriors
from sslkd.hmm.model import STATES_PER_PHONE
from sslkd.hmm.search import TranscriptGraph, Words, append_garbage_scores, count_min_phones
from sslkd.hmm.topology import StateGraph, UntiedTopology

FRAME_STRIDE = STATES_PER_PHONE
# The leading feature columns. Without a known end, more than a few cepstra would fit wrong alignments too.
_DIMENSION, _PREFIX_DIMENSION = 26, 6
_ITERATIONS, _ACOUSTIC_SCALE, _PREFIX_ACOUSTIC_SCALE = 12, 0.5, 0.35
_PRIOR_FRAMES, _COVARIANCE_RIDGE = 5, 1e-3
# Quantiles of loudness, below which frames start as silence or as consonants.
_SILENCE_QUANTILE, _CONSONANT_QUANTILE = 0.15, 0.6
_SILENCE_LOOP_PROB, _PAUSE_WEIGHT = 0.9, 0.15
# A phone's expected duration, as a fraction of the frames for each phone, which include pauses.
_DURATION_FACTOR, _PREFIX_DURATION_FACTORS = 0.8, (0.6, 0.7, 0.8, 0.95)
# The fraction of a prefix in each iteration, for all candidates and then for the best one. It grows from the start,
# where the position in the text is nearly certain.
_CANDIDATE_SCHEDULE = np.append(np.geomspace(0.075, 0.5, 14), 0.5)
_FINAL_SCHEDULE = np.append(np.geomspace(0.5, 1, 7), 1)
_BIPARTITION_WORDS = 2000


class _Gaussians(NamedTuple):
    means: np.ndarray
    covariance: np.ndarray


class _Utterance(NamedTuple):
    """Standardised `feats`, and a graph whose columns are the trainer's classes at `class_indices`, then garbage."""

    feats: np.ndarray
    graph: StateGraph
    class_indices: np.ndarray


class _Trainer:
    """Baum-Welch training on utterances, given as features and graphs. An open-ended one may end at any node."""

    def __init__(
        self, utterances: Sequence[tuple[np.ndarray, TranscriptGraph]], phone_frames: float, is_open_ended: bool
    ) -> None:
        parts = [_average_frames(feats) for feats, _ in utterances]
        feats = np.concatenate(parts)
        mean, stddev = feats.mean(axis=0), np.maximum(feats.std(axis=0), 1e-6)
        classes = np.concatenate([graph.classes for _, graph in utterances])
        self.classes, self._is_open_ended = np.unique(classes[classes != NO_LABEL]), is_open_ended
        self._is_speech = self.classes != classes[0]
        self._loop_prob = np.clip(1 - FRAME_STRIDE / phone_frames, 0.2, _SILENCE_LOOP_PROB)
        self._utterances = [
            self._prepare_utterance((part - mean) / stddev, graph)
            for part, (_, graph) in zip(parts, utterances, strict=True)
        ]

    def _prepare_utterance(self, feats: np.ndarray, graph: TranscriptGraph) -> _Utterance:
        classes = np.unique(graph.classes[graph.classes != NO_LABEL])
        columns, sources, targets, _ = graph.build_state_graph(UntiedTopology(1), classes)
        if self._is_open_ended:
            is_inner, states = targets < len(columns), np.arange(len(columns))
            sources = np.append(sources[is_inner], states)
            targets = np.append(targets[is_inner], np.full_like(states, len(columns)))
        is_pause = graph.word_indices < 0
        # The padding is for the two ends of the graph.
        loop_probs = np.append(np.where(is_pause | (graph.classes == NO_LABEL), _SILENCE_LOOP_PROB, self._loop_prob), 0)
        entry_weights = np.append(np.where(is_pause, _PAUSE_WEIGHT, 1), 1)
        weights = np.where(sources == targets, loop_probs[sources], (1 - loop_probs[sources]) * entry_weights[targets])
        state_graph = StateGraph(columns, sources, targets, np.log(weights))
        return _Utterance(feats, state_graph, np.searchsorted(self.classes, classes))

    def initialize_gaussians(self, is_vowel: np.ndarray | None = None) -> _Gaussians:
        """Return the means of quiet and of other frames; with `is_vowel` [class], of quiet, moderate and loud ones."""
        feats = np.concatenate([utterance.feats for utterance in self._utterances])
        # The first column is usually the energy. The edges of short utterances tell what silence is in any features.
        edges = np.concatenate([utterance.feats[[0, -1]] for utterance in self._utterances])
        loudness = feats[:, 0] if self._is_open_ended else -feats @ edges.mean(axis=0)
        quiet_limit, loud_limit = np.quantile(loudness, [_SILENCE_QUANTILE, _CONSONANT_QUANTILE])
        is_quiet, is_loud = loudness <= quiet_limit, loudness > loud_limit
        masks = is_quiet, ~is_quiet & ~is_loud, is_loud, ~is_quiet
        quiet_mean, moderate_mean, loud_mean, speech_mean = (feats[mask].sum(0) / max(1, mask.sum()) for mask in masks)
        speech_means = speech_mean if is_vowel is None else np.where(is_vowel[:, None], loud_mean, moderate_mean)
        return _Gaussians(np.where(self._is_speech[:, None], speech_means, quiet_mean), np.eye(feats.shape[1]))

    def train(self, gaussians: _Gaussians, schedule: np.ndarray) -> tuple[float, _Gaussians, list[np.ndarray | None]]:
        """Run an iteration on each fraction of the frames in `schedule`.

        Return the log-likelihood, the Gaussians, and each utterance's nodes [averaged frame] or None if it has no path.
        """
        (means, covariance), identity = gaussians, np.eye(len(gaussians.covariance))
        scale = _PREFIX_ACOUSTIC_SCALE if self._is_open_ended else _ACOUSTIC_SCALE
        for fraction in schedule:
            precision, log_determinant = np.linalg.inv(covariance), np.linalg.slogdet(covariance)[1]
            weights = means @ precision
            biases = -0.5 * (weights * means).sum(axis=1)
            counts, sums, scatter = np.zeros(len(means)), np.zeros_like(means), np.zeros_like(identity)
            likelihood, paths = 0.0, list[np.ndarray | None]()
            for feats, graph, indices in self._utterances:
                feats = feats[: math.ceil(fraction * len(feats))]
                scores = append_garbage_scores(feats @ weights[indices].T + biases[indices], self._is_speech[indices])
                state_count = math.ceil(min(1, 1.2 * fraction) * len(graph.columns))
                result = compute_state_posteriors(scale * scores, graph, np.zeros(len(feats), int), state_count)
                paths.append(np.maximum.accumulate(result[0].argmax(axis=1)) if result else None)
                if not result:
                    continue
                occupancies = result[0] @ (graph.columns[:state_count, None] == np.arange(len(indices))).astype(float)
                counts[indices] += occupancies.sum(axis=0)
                sums[indices] += occupancies.T @ feats
                scatter += feats.T * occupancies.sum(axis=1) @ feats
                shared_term = (feats @ precision * feats).sum() + len(feats) * log_determinant
                likelihood += result[1] / scale - 0.5 * shared_term
            means = sums / (counts[:, None] + _PRIOR_FRAMES)
            covariance = (scatter - means.T * counts @ means) / max(1, counts.sum()) + _COVARIANCE_RIDGE * identity
        return likelihood, _Gaussians(means, covariance), paths


def _average_frames(feats: np.ndarray) -> np.ndarray:
    count = len(feats) // FRAME_STRIDE
    return feats[: count * FRAME_STRIDE].reshape(count, FRAME_STRIDE, feats.shape[1]).mean(axis=1, dtype=float)


def align_flat_start(utterances: Sequence[tuple[np.ndarray, Words]], silence: int) -> list[np.ndarray]:
    """Return each utterance's states [frame], with -1 for garbage. Each phone is split evenly among its states."""
    phone_count = sum(count_min_phones(words) for _, words in utterances)
    frames_per_phone = sum(len(feats) for feats, _ in utterances) / max(1, phone_count)
    pairs = [
        (feats[:, :_DIMENSION], TranscriptGraph.from_pronunciations(words, silence)) for feats, words in utterances
    ]
    trainer, alignments = _Trainer(pairs, _DURATION_FACTOR * frames_per_phone, False), []
    *_, paths = trainer.train(trainer.initialize_gaussians(), np.ones(_ITERATIONS))
    for (feats, graph), nodes in zip(pairs, paths, strict=True):
        states = np.full(len(feats), NO_LABEL)
        if nodes is not None:
            nodes = nodes.repeat(FRAME_STRIDE)
            starts, ends = np.searchsorted(nodes, nodes), np.searchsorted(nodes, nodes, "right")
            offsets = STATES_PER_PHONE * (np.arange(len(nodes)) - starts) // (ends - starts)
            states[: len(nodes)] = np.maximum(STATES_PER_PHONE * graph.classes[nodes] + offsets, NO_LABEL)
        alignments.append(states)
    return alignments


def align_prefix(feats: np.ndarray, words: Words, silence: int, frames_per_phone: float) -> np.ndarray:
    """Return word indices [averaged frame], with -1 in pauses, for `feats` that contain only a prefix of `words`.

    EM starts from several speaking rates and initial means, and the most likely result is kept.
    """
    sample_graph = TranscriptGraph.from_pronunciations(words[:_BIPARTITION_WORDS], silence)
    phone_counts = np.cumsum([count_min_phones([word]) for word in words[:_BIPARTITION_WORDS]])
    max_phones = len(feats) / max(min(_PREFIX_DURATION_FACTORS) * frames_per_phone, FRAME_STRIDE)
    graph = TranscriptGraph.from_pronunciations(words[: 1 + int(np.searchsorted(phone_counts, max_phones))], silence)
    vowels, candidates = _guess_vowels(sample_graph), []
    for factor in _PREFIX_DURATION_FACTORS:
        trainer = _Trainer([(feats[:, :_PREFIX_DIMENSION], graph)], factor * frames_per_phone, True)
        for is_vowel in None, np.isin(trainer.classes, vowels):
            candidates.append((*trainer.train(trainer.initialize_gaussians(is_vowel), _CANDIDATE_SCHEDULE), trainer))
    _, gaussians, _, trainer = max(candidates, key=lambda candidate: candidate[0])
    *_, (nodes,) = trainer.train(gaussians, _FINAL_SCHEDULE)
    return np.full(len(feats) // FRAME_STRIDE, -1) if nodes is None else graph.word_indices[nodes]


def _guess_vowels(graph: TranscriptGraph) -> np.ndarray:
    """Split the classes into two sets that tend to alternate, by spectral clustering, and return the smaller one."""
    classes, indices = np.unique(graph.classes, return_inverse=True)
    is_phone = (graph.word_indices >= 0) & (graph.classes != NO_LABEL)
    nodes = np.flatnonzero(is_phone[:-1] & is_phone[1:])
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (indices[nodes], indices[nodes + 1]), 1)
    counts += counts.T
    np.fill_diagonal(counts, 0)
    degrees = counts.sum(axis=1) + 1
    is_positive = np.linalg.eigh(counts / np.sqrt(np.outer(degrees, degrees)))[1][:, 0] > 0
    return min(classes[is_positive], classes[~is_positive], key=len)
