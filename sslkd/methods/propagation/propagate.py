"""Running a graph learner, tuning its coefficients on the dev set, and writing its posteriors."""

import logging
from dataclasses import asdict, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from sslkd.config import format_flags
from sslkd.data.classes import ClassTable, ScoreMap, reconcile_class_tables
from sslkd.data.labels import NO_LABEL, FrameTiming, match_labels_to_rows
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import LOG_FLOOR, PRIOR_FLOOR, PosteriorFormat, Posteriors
from sslkd.errors import UserError, prefix_errors
from sslkd.io.atomic import write_json
from sslkd.io.tables import Table
from sslkd.methods.propagation.graph import NeighbourGraph
from sslkd.methods.propagation.learners import LEARNERS
from sslkd.methods.propagation.neighbours import sort_by_similarity
from sslkd.methods.propagation.options import LearnerCoefficients
from sslkd.scoring.frames import FrameCounts

log = logging.getLogger(__name__)

_SEARCH_FACTOR = 4
_MAX_STEPS_PER_DIRECTION = 4


def run_learner(graph: NeighbourGraph, learner: str, coefficients: LearnerCoefficients) -> np.ndarray:
    """Run `learner`, a key of `LEARNERS`, on `graph`, and return the posteriors [node, class]."""
    # The learners are memory-bound. Storing neighbours contiguously halves their memory stalls.
    order = sort_by_similarity(graph.first_pass_posteriors)
    weights = graph.compute_weights(coefficients)[order][:, order]
    posteriors = LEARNERS[learner](weights, graph.labels[order], graph.first_pass_posteriors[order], coefficients)
    return posteriors[np.argsort(order)]


def _read_reference_labels(graph: NeighbourGraph, alignments: Table) -> np.ndarray:
    """Return the class index [node] that `alignments` assigns to each node, or `NO_LABEL`."""
    classes = graph.classes
    reconcile_class_tables({"the graph": classes, alignments.name: ClassTable.from_description(alignments.description)})
    references = np.full(len(graph.labels), NO_LABEL)
    has_segments = graph.description["segments"]
    for key, rows in graph.get_row_slices().items():
        if key in alignments:
            with prefix_errors(f"{alignments.name}: '{key}'"):
                references[rows] = match_labels_to_rows(
                    alignments[key], rows.stop - rows.start, len(classes), has_segments
                )
    return references


def _list_tuned_coefficients(graph: NeighbourGraph, learner: str) -> list[str]:
    """Return the names of the coefficients that affect `learner`, in search order."""
    has_time_edges = graph.edges[2].nnz > 0
    edge_scales = ["labelled_weight", *(["time_weight"] if has_time_edges else []), "unlabelled_weight"]
    return edge_scales if learner == "lp" else ["nu", *edge_scales, "mu", "nu"]


def tune_coefficients(
    graph: NeighbourGraph,
    learner: str,
    initial: LearnerCoefficients,
    dev_alignments: Table,
    score_map: Path | None,
    output_path: Path,
) -> None:
    """Maximise dev accuracy by coordinate search from `initial`, and write the best coefficients as JSON."""
    classes = graph.classes
    references = _read_reference_labels(graph, dev_alignments)

    # Most labelled nodes are isolated, and are pruned for speed.
    degrees = graph.compute_weights(LearnerCoefficients()).sum(axis=1)
    active_nodes = np.flatnonzero((graph.labels == NO_LABEL) | (degrees > 0))
    active_nodes = active_nodes[sort_by_similarity(graph.first_pass_posteriors[active_nodes])]
    edges = [adjacency[active_nodes][:, active_nodes].sorted_indices() for adjacency in graph.edges]
    graph = replace(
        graph,
        first_pass_posteriors=graph.first_pass_posteriors[active_nodes],
        labels=graph.labels[active_nodes],
        edges=edges,
    )
    references = references[active_nodes]

    dev_nodes = np.flatnonzero((references != NO_LABEL) & (graph.labels == NO_LABEL))
    if not len(dev_nodes):
        raise UserError(f"{dev_alignments.name}: labels none of the graph's unlabelled nodes")
    class_groups = ScoreMap(score_map, classes).group_indices
    get_weights = lru_cache(maxsize=1)(graph.compute_weights)

    @cache
    def compute_accuracy(coefficients: LearnerCoefficients) -> float:
        # Trials that differ only in mu or nu reuse the cached weight matrix.
        weights = get_weights(replace(coefficients, mu=initial.mu, nu=initial.nu))
        posteriors = LEARNERS[learner](weights, graph.labels, graph.first_pass_posteriors, coefficients)
        counts = FrameCounts(len(classes), class_groups)
        counts.add_utterance("", posteriors.argmax(axis=1)[dev_nodes], references[dev_nodes])
        return counts.accuracy

    best = initial
    for name in _list_tuned_coefficients(graph, learner):
        for factor in (_SEARCH_FACTOR, 1 / _SEARCH_FACTOR):
            for _ in range(_MAX_STEPS_PER_DIRECTION):
                candidate = replace(best, **{name: getattr(best, name) * factor})
                if compute_accuracy(candidate) <= compute_accuracy(best):
                    break
                best = candidate
    flags = " ".join(format_flags(best, initial)) or "no change"
    trial_count = compute_accuracy.cache_info().currsize
    log.info("dev accuracy %.2f%% after %d trials, with %s", compute_accuracy(best), trial_count, flags)
    write_json(output_path, asdict(best))


def write_posteriors(graph: NeighbourGraph, posteriors: np.ndarray, wspecifier: str) -> None:
    """Write `posteriors` [node, class] to `wspecifier` as one matrix of log posteriors for each utterance."""
    timing = FrameTiming.from_description(graph.description)
    priors = np.maximum(posteriors.mean(axis=0, dtype=float), PRIOR_FLOOR)
    output_format = PosteriorFormat(ArchiveOptions(), graph.classes, priors, timing, graph.description["segments"])
    with output_format.open_writer(wspecifier) as write:
        for key, rows in graph.get_row_slices().items():
            log_posteriors = np.log(np.maximum(posteriors[rows], np.exp(LOG_FLOOR)))
            write(key, output_format.encode_record(Posteriors(log_posteriors)))
    log.info("done %d utterances", len(graph.lengths))
