"""Graph learners beside scikit-learn: python benchmarks/graphs.py LABELLED_ALI_SCP POST_SCP...

Give real posteriors: the speed of a neighbour search depends on how peaked they are.
"""

import shlex
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import SSLKD, print_table, time_command
from scipy.sparse import csr_matrix
from scipy.special import entr
from sklearn.neighbors import KDTree
from sklearn.semi_supervised import LabelPropagation

from sslkd.methods.propagation.graph import NeighbourGraph
from sslkd.methods.propagation.learners import LEARNERS
from sslkd.methods.propagation.neighbours import find_divergence_neighbours
from sslkd.methods.propagation.options import LearnerCoefficients

POINT_COUNT, QUERY_COUNT, STEP_COUNT = 200_000, 1000, 10


def time_call(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def benchmark_neighbour_search(probs):
    points = probs[:: max(1, len(probs) // POINT_COUNT)][:POINT_COUNT].copy()
    sslkd_seconds, (neighbour_indices, _) = time_call(lambda: find_divergence_neighbours(points, None, 10))
    build_seconds, tree = time_call(lambda: KDTree(np.sqrt(points)))
    query_indices = np.arange(0, len(points), max(1, len(points) // QUERY_COUNT))
    peer_seconds = build_seconds + time_call(lambda: tree.query(np.sqrt(points[query_indices]), 21))[0] * len(
        points
    ) / len(query_indices)
    entropies, recalls = entr(points).sum(axis=1), []
    for query in query_indices[::5]:
        divergences = entr((points + points[query]) / 2).sum(axis=1) - entropies / 2
        divergences[query] = np.inf
        recalls.append(np.isin(neighbour_indices[query], np.argpartition(divergences, 10)[:10]).mean())
    peer = f"kd-tree: {peer_seconds:.0f} s, from {len(query_indices)} queries"
    return [
        f"10 neighbours of {len(points)} frames, recall {np.mean(recalls):.3f}",
        f"{sslkd_seconds:.1f} s",
        peer,
        f"{peer_seconds / sslkd_seconds:.1f}x",
    ]


def benchmark_label_propagation(graph):
    coefficients = LearnerCoefficients(steps=STEP_COUNT)
    weights = graph.compute_weights(coefficients)
    sslkd_seconds, _ = time_call(
        lambda: LEARNERS["lp"](weights, graph.labels, graph.first_pass_posteriors, coefficients)
    )
    peer, affinities = (
        LabelPropagation(lambda *_: affinities, max_iter=STEP_COUNT, tol=0),
        csr_matrix(weights, dtype=float),
    )
    with warnings.catch_warnings(action="ignore"):
        peer_seconds, _ = time_call(lambda: peer.fit(np.zeros((len(graph.labels), 1)), graph.labels))
    return [
        f"{STEP_COUNT} LP iterations",
        f"{sslkd_seconds:.1f} s",
        f"`LabelPropagation`: {peer_seconds:.1f} s",
        f"{peer_seconds / sslkd_seconds:.1f}x",
    ]


def generate_rows(ali, *posteriors):
    with tempfile.TemporaryDirectory() as scratch:
        tables = shlex.join([f"--ali=scp:{ali}", *(f"scp:{path}" for path in posteriors)])
        for name, command in (
            ("make-graph", f"{tables} {scratch}/g.npz"),
            ("propagate --steps 50", f"{scratch}/g.npz ark:{scratch}/post.ark"),
        ):
            timing = time_command(f"{SSLKD} {name} {command}")
            yield [f"`{name}`", f"{timing.seconds:.1f} s, {timing.megabytes:.0f} MB", "", ""]
        graph = NeighbourGraph.read(Path(scratch, "g.npz"))
    yield benchmark_neighbour_search(graph.first_pass_posteriors)
    yield benchmark_label_propagation(graph)
    yield [f"({len(graph.labels)} nodes)", "", "", ""]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    print_table(["Work", "Ours", "scikit-learn", "Ratio"], generate_rows(*sys.argv[1:]))
