"""k-nearest-neighbour search: of posteriors by Jensen-Shannon divergence, and of vectors by cosine distance."""

import math
from typing import Any

import numpy as np

from sslkd.errors import require_extra
from sslkd.io.parallel import count_available_cores, map_in_threads

# Above these numbers of query-point pairs, the search uses an approximate inverted-file (IVF) index.
_MAX_EXACT_DIVERGENCE_PAIRS = 1 << 28
_MAX_EXACT_COSINE_PAIRS = 1 << 31
_IVF_PROBE_COUNT = 12
_IVF_TRAINING_POINTS_PER_LIST = 40
_QUERIES_PER_BLOCK = 1 << 16
_VALUES_PER_RERANK_CHUNK = 1 << 17
_PAIRS_PER_EXACT_BLOCK = 1 << 22

# Indices and distances, both [query, neighbour], by increasing distance. A missing neighbour's distance is infinite.
Neighbours = tuple[np.ndarray, np.ndarray]


def _compute_negative_entropy(probs: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", probs, np.log(probs + np.float32(1e-30)))


def _select_nearest(
    candidates: np.ndarray, distances: np.ndarray, self_indices: np.ndarray | None, neighbour_count: int
) -> Neighbours:
    """Select the nearest of `candidates` [query, candidate], excluding padding (-1) and `self_indices` [query]."""
    is_excluded = candidates < 0
    if self_indices is not None:
        is_excluded |= candidates == self_indices[:, None]
    distances[is_excluded] = np.inf
    order = np.argsort(distances, axis=1, kind="stable")[:, :neighbour_count]
    return np.take_along_axis(candidates, order, 1).astype(np.int32), np.take_along_axis(distances, order, 1).clip(0)


def _build_euclidean_index(points: np.ndarray, exact: bool) -> Any:
    with require_extra("graph"):
        import faiss
    faiss.omp_set_num_threads(count_available_cores())
    index: Any = faiss.IndexFlatL2(points.shape[1])
    if not exact and len(points) > 4 * _IVF_TRAINING_POINTS_PER_LIST**2:
        list_count = round(2 * math.sqrt(len(points)))
        index = faiss.IndexIVFFlat(index, points.shape[1], list_count)
        index.cp.max_points_per_centroid = _IVF_TRAINING_POINTS_PER_LIST
        index.nprobe = _IVF_PROBE_COUNT
        index.train(points)
    index.add(points)
    return index


def sort_by_similarity(probs: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts `probs` [row, class] by the top two classes, so similar rows are adjacent."""
    blocks = np.array_split(probs, 1 + len(probs) // _QUERIES_PER_BLOCK)
    top_classes = np.concatenate([np.argsort(block, axis=1)[:, -2:].astype(np.int32) for block in blocks])
    return np.lexsort((probs.max(axis=1), top_classes[:, 0], top_classes[:, -1]))


def find_divergence_neighbours(points: np.ndarray, queries: np.ndarray | None, neighbour_count: int) -> Neighbours:
    """Find the nearest `points` [point, class] to each of `queries` by Jensen-Shannon divergence, in nats.

    If `queries` is None, each point is a query, and is excluded from its own neighbours. The Hellinger distance
    (Euclidean on square roots) approximates the divergence, so it retrieves candidates, which are reranked exactly.
    """
    exclude_self = queries is None
    query_points = points if queries is None else queries
    exact = len(points) * len(query_points) <= _MAX_EXACT_DIVERGENCE_PAIRS
    index = _build_euclidean_index(np.sqrt(points), exact)
    point_terms = _compute_negative_entropy(points)
    candidate_count = min(2 * neighbour_count + 1, len(points))

    def rerank_candidates(chunk: tuple[np.ndarray, np.ndarray]) -> Neighbours:
        query_indices, candidates = chunk
        query_terms = _compute_negative_entropy(query_points[query_indices])
        mixtures = (points.take(candidates, axis=0) + query_points[query_indices, None]) / 2
        divergences = (point_terms[candidates] + query_terms[:, None]) / 2 - _compute_negative_entropy(mixtures)
        return _select_nearest(candidates, divergences, query_indices if exclude_self else None, neighbour_count)

    # Similar queries probe the same inverted lists, which then stay in the CPU cache.
    order = sort_by_similarity(query_points)
    results: list[Neighbours] = []
    for block in np.array_split(order, 1 + len(order) // _QUERIES_PER_BLOCK):
        _, candidates = index.search(np.sqrt(query_points[block]), candidate_count)
        chunk_count = 1 + candidates.size * points.shape[1] // _VALUES_PER_RERANK_CHUNK
        chunks = zip(np.array_split(block, chunk_count), np.array_split(candidates, chunk_count), strict=True)
        results += map_in_threads(rerank_candidates, chunks, count_available_cores(), 8)
    indices, distances = map(np.concatenate, zip(*results, strict=True))
    inverse_order = np.argsort(order)
    return indices[inverse_order], distances[inverse_order]


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit L2 norm."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-20))


def find_kernel_neighbours(points: np.ndarray, queries: np.ndarray | None, neighbour_count: int) -> Neighbours:
    """Find the nearest `points` [point, dimension] to each of `queries` by cosine distance.

    That is 1 - K_ij / sqrt(K_ii K_jj) for the linear kernel K.
    `queries` may be None, as in `find_divergence_neighbours`.
    """
    exclude_self = queries is None
    points = normalize_rows(points)
    query_points = points if queries is None else normalize_rows(queries)
    candidate_count = min(neighbour_count + 1, len(points))
    pair_count = len(points) * len(query_points)
    if pair_count > _MAX_EXACT_COSINE_PAIRS:
        index = _build_euclidean_index(points, exact=False)
        squared_distances, candidates = index.search(query_points, candidate_count)
        self_indices = np.arange(len(query_points)) if exclude_self else None
        return _select_nearest(candidates, squared_distances / 2, self_indices, neighbour_count)

    def search_block(query_indices: np.ndarray) -> Neighbours:
        all_distances = 1 - query_points[query_indices] @ points.T
        candidates = np.argpartition(all_distances, candidate_count - 1, axis=1)[:, :candidate_count]
        distances = np.take_along_axis(all_distances, candidates, 1)
        return _select_nearest(candidates, distances, query_indices if exclude_self else None, neighbour_count)

    blocks = np.array_split(np.arange(len(query_points)), 1 + pair_count // _PAIRS_PER_EXACT_BLOCK)
    results = map_in_threads(search_block, blocks, count_available_cores())
    indices, distances = map(np.concatenate, zip(*results, strict=True))
    return indices, distances
