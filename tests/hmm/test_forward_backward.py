"""State posteriors against brute force, and the searches on scores that are not finite."""

from itertools import pairwise, product

import numpy as np
import pytest

from sslkd.hmm import best_path
from sslkd.hmm.forward_backward import compute_state_posteriors
from sslkd.hmm.search import TranscriptGraph, align_scores
from sslkd.hmm.topology import START, MinimumDurationTopology, UntiedTopology


def build_graph(random):
    graph = TranscriptGraph.from_pronunciations([[[1], [2, 1]]], 0).build_state_graph(UntiedTopology(1), np.arange(3))
    return graph._replace(log_weights=random.normal(size=len(graph.sources)))


@pytest.mark.parametrize(("first_states", "band_width"), [(np.zeros(5, int), 5), (np.array([0, 0, 1, 1, 2]), 3)])
def test_posteriors_equal_brute_force(first_states, band_width):
    random = np.random.default_rng(0)
    graph, scores, expected = build_graph(random), random.normal(size=(5, 3)), np.zeros((5, band_width))
    arcs = dict(zip(zip(graph.sources, graph.targets, strict=True), graph.log_weights, strict=True))
    for indices in product(range(band_width), repeat=5):
        states = np.array(indices) + first_states
        log_weight = sum(arcs.get(arc, -np.inf) for arc in pairwise([START, *states, 5]))
        expected[range(5), indices] += np.exp(log_weight + scores[range(5), graph.columns[states]].sum())
    posteriors, log_total = compute_state_posteriors(scores, graph, first_states, band_width)
    assert log_total == pytest.approx(np.log(expected[0].sum()))
    np.testing.assert_allclose(posteriors, expected / expected[0].sum())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("max_drift", [None, -1, np.inf])
def test_frame_without_finite_scores_gives_no_path(monkeypatch, value, max_drift):
    if max_drift:
        for name, limit in {"MAX_BACKPOINTERS": 0, "WINDOW_FRAMES": 10, "MAX_WINDOW_DRIFT": max_drift}.items():
            monkeypatch.setattr(best_path, name, limit)
    random, graph = np.random.default_rng(0), TranscriptGraph.from_pronunciations([[[1, 2]]] * 6, 0)
    for frame in (0, 17, 39):
        scores = random.normal(size=(40, 3)).astype(np.float32)
        scores[frame] = value
        assert align_scores(scores, graph, MinimumDurationTopology(2)) is None
        assert compute_state_posteriors(scores, build_graph(random), np.zeros(40, int), 5) is None
