"""Mixtures of n-gram models, and the probability of <unk>."""

from itertools import product

import numpy as np
import pytest

from sslkd.lm.interpolation import interpolate_models
from sslkd.lm.ngram import estimate_ngram_model
from sslkd.lm.options import NgramOptions


def compute_probability(model, words):
    """Of the last of `words`, after the others."""
    ids = np.array([0, *map(model.word_to_id, words)])
    return float(np.exp(model.score_words(ids)[-1])) if ids[-1] >= 0 else 0


def test_mixture_is_normalized_and_exact_on_observed_ngrams():
    random = np.random.default_rng(0)
    texts = [random.choice(list(letters), (12, 4)).tolist() for letters in ("abcd", "fedc")]
    models = [
        estimate_ngram_model(text, NgramOptions(order, 1), True) for text, order in zip(texts, (2, 3), strict=True)
    ]
    mixture = interpolate_models(models, (0.3, 0.7))
    for context in product("acf", repeat=2):
        assert sum(compute_probability(mixture, [*context, word]) for word in mixture.words[1:]) == pytest.approx(1)
    for words in texts[1]:
        expected = np.dot((0.3, 0.7), [compute_probability(model, words[:3]) for model in models])
        assert compute_probability(mixture, words[:3]) == pytest.approx(expected)


def test_open_vocabulary_predicts_the_rate_of_unseen_words():
    train, held_out = np.random.default_rng(0).zipf(1.3, (2, 200, 10)).astype(str)
    model = estimate_ngram_model(train.tolist(), NgramOptions(2, 1), open_vocabulary=True)
    predicted = np.mean([compute_probability(model, [*words[:5], "<unk>"]) for words in held_out])
    assert predicted == pytest.approx(np.isin(held_out, train, invert=True).mean(), rel=0.25)
