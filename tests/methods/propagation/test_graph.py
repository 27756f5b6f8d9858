from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sslkd.methods.propagation import neighbours
from sslkd.methods.propagation.graph import NeighbourGraph
from sslkd.methods.propagation.options import LearnerCoefficients
from tests.support import make_frames, read_table, write_table


@pytest.mark.parametrize("max_exact_pairs", [1 << 28, 0])
def test_divergence_search_matches_brute_force(max_exact_pairs, monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_EXACT_DIVERGENCE_PAIRS", max_exact_pairs)
    points = np.random.default_rng(0).dirichlet(np.full(6, 0.3), 7000).astype(np.float32)
    indices, distances = neighbours.find_divergence_neighbours(points, None, 5)
    all_distances = cdist(points[:100], points, "jensenshannon") ** 2
    expected_indices = all_distances.argsort(1)[:, 1:6]
    recall = np.mean([np.isin(actual, expected) for actual, expected in zip(indices, expected_indices, strict=False)])
    assert recall >= 0.98
    np.testing.assert_allclose(distances[:100], np.take_along_axis(all_distances, indices[:100], 1), atol=2e-6)


def test_exact_cosine_search_matches_brute_force():
    points, queries = np.random.default_rng(0).normal(size=(2, 50, 8)).astype(np.float32)
    indices, distances = neighbours.find_kernel_neighbours(points, queries, 4)
    all_distances = cdist(queries, points, "cosine")
    assert (indices == all_distances.argsort(1)[:, :4]).all()
    np.testing.assert_allclose(distances, np.sort(all_distances)[:, :4], atol=1e-6)


def test_approximate_cosine_search_has_high_recall(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_EXACT_COSINE_PAIRS", 0)
    points = np.random.default_rng(0).normal(size=(7000, 6)).astype(np.float32)
    indices, distances = neighbours.find_kernel_neighbours(points, None, 5)
    all_distances = cdist(points[:100], points, "cosine")
    assert (indices[:100] == all_distances.argsort(1)[:, 1:6]).mean() >= 0.98
    np.testing.assert_allclose(distances[:100], np.take_along_axis(all_distances, indices[:100], 1), atol=2e-6)


@pytest.fixture
def labels(cli):
    feats, labels = make_frames(Path())
    logits = {
        key: rows[:, :4] * 3 + np.random.default_rng(0).normal(0, 1, (len(rows), 4)) for key, rows in feats.items()
    }
    write_table("post", {key: rows.astype(np.float32) for key, rows in logits.items()})
    write_table("labelled", dict(list(labels.items())[:6]))
    return labels


MAKE_GRAPH = ["make-graph", "--encoding=logit", "--ali=scp:labelled.scp", "scp:post.scp", "g.npz"]


def test_make_graph_applies_neighbour_count_radius_and_rescale(cli, labels):
    cli(*MAKE_GRAPH, "--labelled-neighbours=3", "--unlabelled-radius=0.0005")
    graph = NeighbourGraph.read(Path("g.npz"))
    labelled_edges, unlabelled_edges, time_edges = (edges.toarray() for edges in graph.edges)
    is_unlabelled = graph.labels < 0
    assert ((labelled_edges[is_unlabelled][:, ~is_unlabelled] > 0).sum(1) == 3).all()
    assert not labelled_edges[:, is_unlabelled].any()
    np.testing.assert_allclose(labelled_edges[is_unlabelled].max(1), 0.1)
    rows, columns = unlabelled_edges.nonzero()
    divergences = cdist(graph.first_pass_posteriors, graph.first_pass_posteriors, "jensenshannon") ** 2
    assert divergences[rows, columns].max() < 0.00051
    assert time_edges.sum() == sum(len(alignment) - 1 for alignment in list(labels.values())[6:])
    assert (graph.compute_weights(LearnerCoefficients()) != graph.compute_weights(LearnerCoefficients()).T).nnz == 0


def test_tuned_pmp_is_more_accurate_than_first_pass(cli, labels):
    cli(*MAKE_GRAPH)
    cli("tune-graph", "g.npz", "scp:ali.scp", "pmp.json")
    cli("propagate", "--config=pmp.json", "g.npz", "ark:out.ark")
    first_pass_accuracy = float(cli("score-frames", "--encoding=logit", "scp:post.scp", "scp:ali.scp").out.split()[1])
    assert float(cli("score-frames", "ark:out.ark", "scp:ali.scp").out.split()[1]) > first_pass_accuracy + 5


@pytest.mark.parametrize("learner", ["lp", "mad", "mp", "pmp"])
def test_learners_accept_duplicate_frames_with_zero_probabilities(cli, labels, learner):
    write_table("post", {key: np.eye(4, dtype=np.float32)[alignment] for key, alignment in labels.items()})
    cli(*MAKE_GRAPH, "--encoding=prob", "--time-edges=false")
    cli("propagate", f"--learner={learner}", "g.npz", "ark:out.ark")
    for key, rows in read_table("ark:out.ark").items():
        assert (rows.argmax(1) == labels[key]).all()


def test_graph_commands_reject_invalid_input(cli, labels):
    assert "both labelled and unlabelled nodes" in cli.expect_error(*MAKE_GRAPH, "--ali=scp:ali.scp")
    assert "earlier table" in cli.expect_error(*MAKE_GRAPH[:-1], "scp:post.scp", "g.npz")
    assert "damaged" in cli.expect_error("propagate", "post.scp", "ark:out.ark")
