"""The nearest-neighbour graph whose nodes are rows of posterior archives: its construction and its file format."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sslkd.data.classes import ClassTable
from sslkd.data.labels import NO_LABEL
from sslkd.data.posteriors import PosteriorReader
from sslkd.errors import UserError, prefix_errors
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.methods.propagation.neighbours import Neighbours, find_divergence_neighbours, find_kernel_neighbours
from sslkd.methods.propagation.options import GraphOptions, LearnerCoefficients

log = logging.getLogger(__name__)

# Limit on node count times class count. The learners allocate a few float32 arrays of this size.
MAX_VALUES = 1 << 30
# Both are part of the stored keys, such as `labelled_indptr`.
_EDGE_TYPES = ("labelled", "unlabelled", "time")
_CSR_COMPONENTS = ("data", "indices", "indptr")


@dataclass
class NeighbourGraph:
    """A sparse graph with one node for each frame or segment."""

    lengths: dict[str, int]
    """Node count of each utterance, in node order."""
    first_pass_posteriors: np.ndarray
    """First-pass posteriors [node, class]."""
    labels: np.ndarray
    """Class index [node], or `NO_LABEL`."""
    edges: list[sparse.csr_array]
    """Directed adjacency matrices [node, node]: unlabelled to labelled, unlabelled to unlabelled, and temporal."""
    description: dict[str, Any]
    """Metadata of the source archive: `classes`, `timing` and `segments`."""

    @property
    def classes(self) -> ClassTable:
        """The class table of the posteriors' columns."""
        return ClassTable(tuple(self.description["classes"]))

    def compute_weights(self, coefficients: LearnerCoefficients) -> sparse.csr_array:
        """Return the weighted sum of the adjacency matrices [node, node], symmetrised by element-wise maximum."""
        factors = [np.float32(getattr(coefficients, f"{edge_type}_weight")) for edge_type in _EDGE_TYPES]
        directed: Any = sum(factor * adjacency for factor, adjacency in zip(factors, self.edges, strict=True))
        return directed.maximum(directed.T).tocsr()

    def get_row_slices(self) -> dict[str, slice]:
        """Map each utterance id to its slice of node indices."""
        ends = np.cumsum(list(self.lengths.values())).tolist()
        return {key: slice(end - length, end) for (key, length), end in zip(self.lengths.items(), ends, strict=True)}

    def write(self, path: Path) -> None:
        """Write the graph to the .npz file `path`."""
        header = np.frombuffer(json.dumps([self.lengths, self.description]).encode(), np.uint8)
        arrays = {"header": header, "first_pass": self.first_pass_posteriors, "labels": self.labels}
        for edge_type, adjacency in zip(_EDGE_TYPES, self.edges, strict=True):
            arrays |= {f"{edge_type}_{component}": getattr(adjacency, component) for component in _CSR_COMPONENTS}
        write_versioned_arrays(path, arrays)

    @classmethod
    def read(cls, path: Path) -> "NeighbourGraph":
        """Read a graph from the .npz file `path`."""
        csr_keys = [f"{edge_type}_{component}" for edge_type in _EDGE_TYPES for component in _CSR_COMPONENTS]
        header, first_pass, labels, *csr_arrays = read_versioned_arrays(
            path, "header", "first_pass", "labels", *csr_keys
        )
        lengths, description = json.loads(header.tobytes())
        shape = (len(labels), len(labels))
        edges = [sparse.csr_array(components, shape) for components in batched(csr_arrays, len(_CSR_COMPONENTS))]
        return cls(lengths, first_pass, labels, edges, description)


def build_graph(
    readers: Sequence[PosteriorReader], alignments: Table, vector_rspecifiers: Sequence[str], options: GraphOptions
) -> NeighbourGraph:
    """Build the k-nearest-neighbour graph over all rows of `readers`, labelled by `alignments`.

    The distance is the Jensen-Shannon divergence of the posteriors, or the cosine distance of the rows of
    `vector_rspecifiers` if there are any.
    """
    first_reader = readers[0]
    classes = first_reader.resolve_classes()
    lengths, posteriors, labels = _read_nodes(readers, alignments, len(classes))
    node_count = len(labels)
    labelled = np.flatnonzero(labels != NO_LABEL)
    unlabelled = np.flatnonzero(labels == NO_LABEL)
    if not len(labelled) or not len(unlabelled):
        raise UserError(
            f"{alignments.name}: labels {len(labelled)} of the {node_count} nodes; "
            "a graph requires both labelled and unlabelled nodes"
        )

    if vector_rspecifiers:
        points, find_neighbours = _read_vectors(vector_rspecifiers, lengths), find_kernel_neighbours
    else:
        points, find_neighbours = posteriors, find_divergence_neighbours
    queries = points[unlabelled]
    neighbours = find_neighbours(points[labelled], queries, options.labelled_neighbours)
    labelled_edges = _build_neighbour_edges(
        node_count, unlabelled, labelled, neighbours, options.labelled_radius, options.bandwidth, options.rescale
    )
    neighbours = find_neighbours(queries, None, options.unlabelled_neighbours)
    unlabelled_edges = _build_neighbour_edges(
        node_count, unlabelled, unlabelled, neighbours, options.unlabelled_radius, options.bandwidth, max_weight=0
    )
    time_edges = _build_time_edges(labels, lengths, enabled=options.time_edges and not first_reader.has_segments)
    edges = [labelled_edges, unlabelled_edges, time_edges]

    edge_count = sum(adjacency.nnz for adjacency in edges)
    log.info("%d nodes, %d of them labelled, and %d edges", node_count, len(labelled), edge_count)
    description = {
        "classes": classes.symbols,
        "timing": first_reader.timing._asdict(),
        "segments": first_reader.has_segments,
    }
    return NeighbourGraph(lengths, posteriors, labels, edges, description)


def _read_nodes(
    readers: Sequence[PosteriorReader], alignments: Table, class_count: int
) -> tuple[dict[str, int], np.ndarray, np.ndarray]:
    """Return the node count of each utterance, the posteriors [node, class] and the labels [node]."""
    node_count = sum(reader.table.probe_rows(key)[0] for reader in readers for key in reader.table.locations)
    if node_count * class_count > MAX_VALUES:
        raise UserError(
            f"{node_count} nodes times {class_count} classes exceed the limit of {MAX_VALUES} values; use less audio"
        )
    lengths: dict[str, int] = {}
    posteriors = np.empty((node_count, class_count), np.float32)
    labels = np.full(node_count, NO_LABEL, np.int32)
    offset = 0
    for reader in readers:
        for key, log_posteriors in reader:
            if key in lengths:
                raise UserError(f"{reader.name}: utterance '{key}' is also in an earlier table; remove the duplicate")
            rows = np.exp(log_posteriors.to_dense(class_count))
            lengths[key] = len(rows)
            node_slice = slice(offset, offset + len(rows))
            posteriors[node_slice] = rows
            if key in alignments:
                labels[node_slice] = reader.read_row_labels(alignments, key, len(rows))
            offset += len(rows)
    return lengths, posteriors, labels


def _read_vectors(rspecifiers: Sequence[str], lengths: dict[str, int]) -> np.ndarray:
    """Return the vectors [node, dimension], taking each utterance from the first table that contains it."""
    tables = [Table(rspecifier, MATRIX) for rspecifier in rspecifiers]
    matrices = []
    for key, length in lengths.items():
        table = next((table for table in tables if key in table), tables[0])
        matrices.append(table[key])
        shape, dimension = matrices[-1].shape, matrices[0].shape[1]
        with prefix_errors(f"{table.name}: '{key}'"):
            if shape != (length, dimension):
                raise UserError(
                    f"expected {length} rows (one for each posterior row) of dimension {dimension}, got shape {shape}"
                )
    return np.concatenate(matrices, dtype=np.float32)


def _build_neighbour_edges(
    node_count: int,
    source_nodes: np.ndarray,
    target_nodes: np.ndarray,
    neighbours: Neighbours,
    radius: float,
    bandwidth: float,
    max_weight: float,
) -> sparse.csr_array:
    """Return the adjacency matrix [node, node] with weights exp(-distance / `bandwidth`) within `radius`.

    A nonzero `max_weight` scales each row to that maximum. A `radius` of 0 is unlimited, and a `bandwidth` of 0 is
    the mean distance.
    """
    indices, distances = neighbours
    in_radius = distances <= (radius or np.finfo(np.float32).max)
    if not in_radius.any():
        return sparse.csr_array((node_count, node_count), dtype=np.float32)
    bandwidth = bandwidth or max(float(distances[in_radius].mean()), 1e-6)
    # Scaling in the log domain keeps an outlier's weights from all underflowing to 0.
    min_distances = np.where(in_radius[:, :1], distances[:, :1], 0) if max_weight else 0
    log_weights = (min_distances - distances)[in_radius] / bandwidth
    weights = (np.exp(log_weights) * (max_weight or 1)).astype(np.float32)
    edge_counts = np.zeros(node_count + 1, np.int32)
    edge_counts[source_nodes + 1] = in_radius.sum(axis=1)
    row_offsets = np.cumsum(edge_counts, dtype=np.int32 if in_radius.size < 1 << 31 else np.int64)
    column_indices = target_nodes.astype(np.int32)[indices[in_radius]]
    return sparse.csr_array((weights, column_indices, row_offsets), (node_count, node_count))


def _build_time_edges(labels: np.ndarray, lengths: dict[str, int], enabled: bool) -> sparse.csr_array:
    """Return the adjacency matrix [node, node] that connects each frame to the next one of its utterance."""
    node_count = len(labels)
    # No label propagates along an edge between two labelled frames, so those are omitted.
    is_connected = ((labels[:-1] == NO_LABEL) | (labels[1:] == NO_LABEL)) & enabled
    utterance_ends = np.cumsum(list(lengths.values()))
    boundaries = utterance_ends[(utterance_ends > 0) & (utterance_ends < node_count)]
    is_connected[boundaries - 1] = False
    return sparse.diags_array(is_connected.astype(np.float32), offsets=1, shape=(node_count, node_count)).tocsr()
