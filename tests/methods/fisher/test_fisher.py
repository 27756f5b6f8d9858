from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import mutual_info_score

from sslkd.hmm.mixtures import Mixtures
from sslkd.hmm.model import get_state_indices
from sslkd.hmm.search import align_segments
from sslkd.hmm.segments import Segments
from sslkd.methods.fisher.scores import compute_fisher_scores
from sslkd.methods.fisher.selection import compute_mutual_information, solve_facility_location
from sslkd.methods.fisher.tables import _compute_context_features
from tests.support import make_random_gmm


def test_fisher_scores_match_numerical_gradient():
    model, states = make_random_gmm(), get_state_indices([1])
    segments = Segments.from_alignment(np.random.default_rng(3).normal(size=(11, 2)), np.repeat([0, 2], [4, 7]))

    def compute_viterbi_scores(perturbation):
        weights, means, variances = (array.copy() for array in model.mixtures)
        weights[states] = softmax(np.log(weights[states]) + perturbation[..., 0], axis=1)
        means[states] += perturbation[..., 1:3] * np.sqrt(variances[states])
        variances[states] *= np.exp(2 * perturbation[..., 3:])
        scores = replace(model, mixtures=Mixtures(weights, means, variances)).compute_log_likelihoods(
            segments.feats, states
        )
        return align_segments(scores, segments.bounds, model.transitions[states])[1]

    steps = 1e-3 * np.eye(30).reshape(30, 3, 2, 5)
    differences = [compute_viterbi_scores(step) - compute_viterbi_scores(-step) for step in steps]
    expected = np.array(differences).T / 2e-3
    np.testing.assert_allclose(compute_fisher_scores(model, 1, segments), expected, atol=0.01)


def test_mutual_information_matches_sklearn():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=500)
    values = (rng.normal(size=(500, 3)) + labels[:, None] * [0, 0.3, 2] - [0, 0, 3]).astype(np.float32)
    bins = np.sign(values) * (np.abs(values) > 0.25 * np.sqrt((values**2).mean(0)))
    assert compute_mutual_information(values, labels) == pytest.approx(
        [mutual_info_score(labels, column) for column in bins.T]
    )


def test_lazy_greedy_selection_matches_naive_greedy():
    blocks, similarities = list(np.random.default_rng(0).random((2, 9, 9))), np.zeros((18, 18))
    similarities[:9, :9], similarities[9:, 9:] = blocks
    selected = []
    for _ in range(5):
        selected.append(max(range(18), key=lambda row: similarities[[*selected, row]].max(0).sum()))
    assert solve_facility_location(blocks, 5) == [divmod(row, 9) for row in selected]


def test_context_features_are_zero_across_utterance_boundaries_and_gaps():
    model, rng = make_random_gmm(), np.random.default_rng(0)
    phone_sequences = [0, 1, -1, 2], [1, 0, 2, 1]
    utterances = [Segments.from_alignment(rng.normal(size=(16, 2)), np.repeat(phones, 4)) for phones in phone_sequences]
    batched = _compute_context_features(model, Segments.from_parts(utterances))
    expected = np.vstack([_compute_context_features(model, segments) for segments in utterances])
    np.testing.assert_allclose(batched, expected, atol=1e-5)
    assert batched[:3, -6:].reshape(3, 2, 3).any(2).tolist() == [[False, True], [True, False], [False, False]]
