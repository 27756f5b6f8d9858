"""Mixtures and searches against SciPy and brute force, and training on synthetic data."""

from itertools import chain, combinations, product

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

from sslkd.data.classes import ClassTable
from sslkd.hmm.model import get_state_indices
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.search import TranscriptGraph, align_features, align_segments
from sslkd.hmm.segments import Segments
from sslkd.hmm.training import train_on_labels, train_on_transcripts
from tests.support import make_random_gmm


def test_log_likelihoods_equal_scipy():
    model, feats = make_random_gmm(), np.random.default_rng(1).normal(size=(5, 2))
    weights, means, variances = model.mixtures
    densities = norm.logpdf(feats[:, None, None], means, np.sqrt(variances)).sum(3)
    np.testing.assert_allclose(model.compute_log_likelihoods(feats), logsumexp(densities, 2, weights), rtol=1e-5)


def enumerate_paths(model, scores, phones):
    states = get_state_indices(phones)
    for boundaries in combinations(range(1, len(scores)), len(states) - 1):
        lengths = np.diff([0, *boundaries, len(scores)])
        path, (loop_scores, forward_scores) = np.repeat(states, lengths), model.transitions[states].T
        yield (
            scores[np.arange(len(path)), path].sum() + (lengths - 1) @ loop_scores + forward_scores.sum(),
            path.tolist(),
        )


@pytest.mark.parametrize("seed", range(6))
def test_alignment_equals_brute_force(seed):
    model, feats = make_random_gmm(seed), np.random.default_rng(seed).normal(size=(12, 2))
    words, optional_silence = [[[1], [2, 1]], [[2]]], [[], [0]]
    choices = product(optional_silence, words[0], optional_silence, words[1], optional_silence)
    sequences = [list(chain(*parts)) for parts in choices]
    total, path = max(
        result
        for phones in sequences
        for result in enumerate_paths(model, model.compute_log_likelihoods(feats), phones)
    )
    states, likelihood = align_features(model, feats, TranscriptGraph.from_pronunciations(words, 0))
    assert states.tolist() == path and likelihood == pytest.approx(total, rel=1e-5)
    assert align_features(model, feats[:5], TranscriptGraph.from_pronunciations(words, 0)) is None


def test_segment_alignment_equals_brute_force():
    model, bounds = make_random_gmm(), np.array([0, 7, 8, 10, 13, 22])
    scores = model.compute_log_likelihoods(np.random.default_rng(0).normal(size=(22, 2)), get_state_indices([0]))
    path, totals = align_segments(scores, bounds, model.transitions[:3])
    assert path[7:10].tolist() == [1, 0, 2]
    for segment in (0, 3, 4):
        frames = slice(*bounds[segment : segment + 2])
        total, best = max(enumerate_paths(model, scores[frames], [0]))
        assert path[frames].tolist() == best and totals[segment] == pytest.approx(total)


def test_training_recovers_true_alignment_with_nondecreasing_likelihood():
    random, classes = np.random.default_rng(0), ClassTable(("sil", "a", "b", "c", "unseen"))
    utterances, references = [], []
    for _ in range(60):
        phones = random.permutation([1, 2, 3])
        references.append(np.repeat([0, *phones, 0], random.integers(5, 14, 5)))
        feats = 3 * np.eye(5)[references[-1]] + random.normal(size=(len(references[-1]), 5)) * [1, 1, 1, 1, 0]
        utterances.append((feats.astype(np.float32), [[[phone]] for phone in phones]))
    segments = Segments.from_parts(
        Segments.from_alignment(feats, reference) for (feats, _), reference in zip(utterances, references, strict=True)
    )
    options = GmmOptions(gaussians=4)
    for model, history in (
        train_on_transcripts(utterances, classes, 0, options),
        train_on_labels(segments, classes, options),
    ):
        assert np.diff(history).min() > -1e-5 and history[-1] > history[0]
        assert (model.mixtures.weights > 0).sum(1).max() == 4
        result = [
            align_features(model, feats, TranscriptGraph.from_pronunciations(words, 0))[0] // 3
            for feats, words in utterances
        ]
        assert (np.concatenate(result) == np.concatenate(references)).mean() > 0.93
