"""Feature selection for Fisher scores: a mutual information threshold, then submodular facility location."""

import heapq
import logging
from collections.abc import Sequence

import numba
import numpy as np
from scipy.special import xlogy

from sslkd.errors import UserError
from sslkd.hmm.mixtures import expand_quadratic_terms
from sslkd.hmm.model import GmmHmm
from sslkd.hmm.options import FisherOptions
from sslkd.hmm.segments import Segments
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.methods.fisher.scores import compute_fisher_scores, count_scores_per_phone

log = logging.getLogger(__name__)

_MAX_CANDIDATES_PER_PHONE = 600
_MAX_SIMILARITY_SEGMENTS = 4000


@numba.njit(cache=True, nogil=True, fastmath=True)
def _count_signs_by_class(
    values: np.ndarray, labels: np.ndarray, class_count: int, thresholds: np.ndarray
) -> np.ndarray:
    """Count the values below -`thresholds` and above `thresholds`, as [sign, class, column]."""
    counts = np.zeros((2, class_count, values.shape[1]), np.int32)
    for row in range(len(values)):
        negative_counts, positive_counts = counts[0, labels[row]], counts[1, labels[row]]
        for column in range(values.shape[1]):
            negative_counts[column] += values[row, column] < -thresholds[column]
            positive_counts[column] += values[row, column] > thresholds[column]
    return counts


def compute_mutual_information(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute the mutual information, in nats, of each column of `values` [row, column] with `labels` [row].

    Values are quantised to three bins: negative, positive, and within a quarter of the column's RMS of 0.
    """
    class_counts = np.bincount(labels)
    thresholds = 0.25 * np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    sign_counts = _count_signs_by_class(values, labels, len(class_counts), thresholds)
    zero_counts = class_counts[None, :, None] - sign_counts.sum(axis=0, keepdims=True)
    joint_probs = np.concatenate([sign_counts, zero_counts]) / len(values)
    bin_probs = joint_probs.sum(axis=1)
    class_probs = class_counts / len(values)
    return (
        xlogy(joint_probs, joint_probs).sum(axis=(0, 1))
        - xlogy(bin_probs, bin_probs).sum(axis=0)
        - xlogy(class_probs, class_probs).sum()
    )


def solve_facility_location(blocks: Sequence[np.ndarray], count: int) -> list[tuple[int, int]]:
    """Select `count` rows j by lazy greedy maximisation of sum_i max_j w[j, i], where w is block-diagonal.

    Return (block index, row) pairs, in order of selection.
    """
    coverage = [np.zeros(len(block), block.dtype) for block in blocks]
    # A min-heap of negated upper bounds on the marginal gains.
    heap = [
        (-gain, block_index, row)
        for block_index, block in enumerate(blocks)
        for row, gain in enumerate(block.sum(axis=1).tolist())
    ]
    heapq.heapify(heap)
    selected: list[tuple[int, int]] = []
    while heap and len(selected) < count:
        _, block_index, row = heapq.heappop(heap)
        similarities, block_coverage = blocks[block_index][row], coverage[block_index]
        gain = float(np.maximum(similarities - block_coverage, 0).sum())
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, block_index, row))
        else:
            selected.append((block_index, row))
            np.maximum(block_coverage, similarities, out=block_coverage)
    return selected


def select_scores(model: GmmHmm, segments: Segments, options: FisherOptions) -> np.ndarray:
    """Return the sorted indices of the selected scores in the concatenation of all phones' Fisher scores.

    The similarity of two scores of one phone is their squared correlation, weighted by the mutual information of the
    covered score. Each thread stores one phone's scores at a time.
    """
    expanded_feats = expand_quadratic_terms(segments.feats)

    def find_candidates(phone: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the candidates' columns, their similarity matrix, and the number of scores above the threshold."""
        scores = compute_fisher_scores(model, phone, segments, expanded_feats)
        scores /= segments.lengths[:, None].astype(np.float32)
        information = compute_mutual_information(scores, segments.labels)
        informative_count = int((information > max(options.least_information, 1e-9)).sum())
        columns = np.argsort(-information, kind="stable")[: min(informative_count, _MAX_CANDIDATES_PER_PHONE)]
        sample = scores[:: 1 + len(scores) // _MAX_SIMILARITY_SEGMENTS].take(columns, axis=1)
        sample -= sample.mean(axis=0)
        sample /= np.maximum(np.linalg.norm(sample, axis=0), 1e-20)
        similarities = (sample.T @ sample) ** 2 * information[columns].astype(np.float32)
        return columns, similarities, informative_count

    phone_count = len(model.classes)
    results = map_in_threads(find_candidates, range(phone_count), count_available_cores())
    candidate_columns, similarity_blocks, informative_counts = zip(*results, strict=True)
    if not sum(informative_counts):
        raise UserError(
            f"no Fisher score has mutual information above {options.least_information:g} nats; "
            "lower --least-information"
        )
    scores_per_phone = count_scores_per_phone(model)
    selected = solve_facility_location(similarity_blocks, options.features)
    score_indices = np.sort([phone * scores_per_phone + candidate_columns[phone][row] for phone, row in selected])
    log.info(
        "%d scores, %d above the mutual information threshold, %d selected",
        scores_per_phone * phone_count,
        sum(informative_counts),
        len(score_indices),
    )
    return score_indices
