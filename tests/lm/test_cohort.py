"""The cohort model, on a text with one pair of homophones."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from sslkd.lm.cohort import CohortModel, compute_loss_and_gradient, train_cohort_model
from sslkd.lm.options import CohortOptions
from sslkd.lm.text import encode_sentences

# "night" and "knight" have equal unigram counts.
TEXT = [line.split() for line in ["a dark night fell", "a bold knight rode", "night fell", "the knight rode"] * 20]
COHORTS = {"night": ["knight", "unseen"], "knight": ["night"]}


def test_homophones_are_resolved_by_context_but_not_by_unigrams(tmp_path):
    train_cohort_model(TEXT, COHORTS, CohortOptions()).write(tmp_path / "model.npz")
    model = CohortModel.read(tmp_path / "model.npz")
    for correct, incorrect in [("a dark night fell", "a dark knight fell"), ("the knight rode", "the night rode")]:
        probs = np.exp(model.score_sentences([correct.split(), incorrect.split()]))
        assert probs[0] > 0.8 and probs.sum() == pytest.approx(1)
    unigram_model = train_cohort_model(TEXT, COHORTS, CohortOptions(order=1))
    log_probs = unigram_model.score_sentences([["dark", "night"], ["zebra"], []])
    assert np.exp(log_probs) == pytest.approx([0.5, 1, 1], abs=1e-3)


def test_gradient_matches_finite_differences():
    model = train_cohort_model(TEXT, COHORTS, CohortOptions())
    _, row_offsets, features = model.extract_cohort_features(encode_sentences(TEXT[:4], model.words.index))
    weights = np.random.default_rng(0).normal(size=len(model.weights))
    expected = approx_fprime(weights, lambda values: compute_loss_and_gradient(values, row_offsets, features)[0])
    assert compute_loss_and_gradient(weights, row_offsets, features)[1] == pytest.approx(expected, abs=1e-5)
    # The word, two bigrams and three trigrams cover "night" in the first sentence.
    assert features[[0]].sum() == 6
