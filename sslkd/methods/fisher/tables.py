"""Tables with a row for each segment of an alignment: HMM posteriors, and Fisher vectors."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from sslkd.data.labels import FrameTiming
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorFormat, Posteriors, log_softmax, normalize_priors
from sslkd.errors import UserError, prefix_errors
from sslkd.features.tables import write_features
from sslkd.hmm.mixtures import expand_quadratic_terms
from sslkd.hmm.model import GmmHmm, get_state_indices
from sslkd.hmm.options import FisherOptions
from sslkd.hmm.search import align_segments
from sslkd.hmm.segments import Segments, SegmentTable
from sslkd.io.arrays import read_versioned_arrays, write_versioned_arrays
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.methods.fisher.scores import compute_fisher_scores, count_scores_per_phone
from sslkd.methods.fisher.selection import select_scores
from sslkd.methods.propagation.neighbours import normalize_rows
from sslkd.transform.lda import fit_lda

log = logging.getLogger(__name__)

_FRAMES_PER_BATCH = 2000
_SELECTION_SAMPLE_FRAMES = 120_000
_LDA_RIDGE = 0.05
_LOG_PRIOR_SCALE = 4


def _map_segments(
    table: SegmentTable, compute_rows: Callable[[Segments], np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Apply `compute_rows` to batches in parallel, and yield the rows of each utterance that has segments."""

    def process_batch(batch: list[tuple[str, Segments]]) -> list[tuple[str, np.ndarray]]:
        nonempty = [(key, segments) for key, segments in batch if len(segments.labels)]
        with prefix_errors(table.feats.name):
            rows = compute_rows(Segments.from_parts(segments for _, segments in nonempty)) if nonempty else np.zeros(0)
        utterance_ends = np.cumsum([len(segments.labels) for _, segments in nonempty], dtype=int)
        matrices = np.split(rows, utterance_ends)
        return [(key, matrix) for (key, _), matrix in zip(nonempty, matrices, strict=False)]

    for results in map_in_threads(process_batch, table.iterate_batches(_FRAMES_PER_BATCH), count_available_cores()):
        yield from results


def _compute_log_posteriors(model: GmmHmm, segments: Segments) -> np.ndarray:
    """Compute log posteriors [segment, phone] from Viterbi scores and scaled log priors, normalised by duration."""
    log_likelihoods = model.compute_log_likelihoods(segments.feats)
    segment_offsets = segments.bounds
    states_by_phone = get_state_indices(np.arange(len(model.classes))).reshape(len(model.classes), -1)
    viterbi_scores = [
        align_segments(log_likelihoods.take(states, axis=1), segment_offsets, model.transitions[states])[1]
        for states in states_by_phone
    ]
    joint_scores = np.column_stack(viterbi_scores) + _LOG_PRIOR_SCALE * np.log(normalize_priors(model.segment_counts))
    return log_softmax(joint_scores / segments.lengths[:, None]).astype(np.float32)


def _compute_context_features(model: GmmHmm, segments: Segments) -> np.ndarray:
    """Concatenate each segment's fixed-length embedding with the square-root posteriors of the adjacent segments."""
    sqrt_posteriors = np.exp(_compute_log_posteriors(model, segments) / 2)
    has_predecessor = segments.is_contiguous[:, None]
    left_context = np.roll(sqrt_posteriors, 1, axis=0) * has_predecessor
    right_context = np.roll(sqrt_posteriors * has_predecessor, -1, axis=0)
    return np.hstack([segments.embeddings, left_context, right_context])


def write_segment_posteriors(model: GmmHmm, table: SegmentTable, wspecifier: str) -> None:
    """Write the HMM log posteriors [segment, phone] of each utterance in `table` to `wspecifier`."""
    priors = normalize_priors(model.segment_counts)
    timing = FrameTiming.from_description(table.feats.description)
    output_format = PosteriorFormat(ArchiveOptions(), model.classes, priors, timing, True)
    with output_format.open_writer(wspecifier) as write:
        for key, log_posteriors in _map_segments(table, partial(_compute_log_posteriors, model)):
            write(key, output_format.encode_record(Posteriors(log_posteriors)))
    log.info("done %d utterances", len(table.keys))


def _compute_selected_scores(model: GmmHmm, score_indices: np.ndarray, segments: Segments) -> np.ndarray:
    """Compute the Fisher scores [segment, score] at `score_indices`, normalised by duration.

    Power normalisation (a signed square root) keeps a few large scores from dominating the kernel.
    """
    phones, columns = np.divmod(score_indices, count_scores_per_phone(model))
    expanded_feats = expand_quadratic_terms(segments.feats)
    scores_by_phone = [
        compute_fisher_scores(model, phone, segments, expanded_feats).take(columns[phones == phone], axis=1)
        for phone in np.unique(phones)
    ]
    scores = np.hstack(scores_by_phone) / segments.lengths[:, None].astype(np.float32)
    return np.copysign(np.sqrt(np.abs(scores)), scores)


def write_selection(model: GmmHmm, table: SegmentTable, options: FisherOptions, path: Path) -> None:
    """Select Fisher scores on a sample of `table`, and write their indices and the LDA projections to `path`."""
    segments = table.sample_segments(_SELECTION_SAMPLE_FRAMES)
    score_indices = select_scores(model, segments, options)
    arrays = {
        "places": score_indices,
        "width": count_scores_per_phone(model) * len(model.classes),
        "project": options.project,
    }
    # The GMM was trained on these segments, so a single LDA on both feature sets would overweight its scores.
    for name, compute_rows in (
        ("score_map", partial(_compute_selected_scores, model, score_indices)),
        ("context_map", partial(_compute_context_features, model)),
    ):
        arrays[name] = fit_lda(compute_rows(segments), segments.labels, _LDA_RIDGE) if options.project else np.zeros(0)
    write_versioned_arrays(path, arrays)


def write_fisher_vectors(model: GmmHmm, selection_path: Path, table: SegmentTable, wspecifier: str) -> None:
    """Write the Fisher vectors [segment, dimension] of each utterance in `table` to `wspecifier`."""
    score_indices, score_count, use_lda, *projections = read_versioned_arrays(
        selection_path, "places", "width", "project", "score_map", "context_map"
    )
    if score_count != count_scores_per_phone(model) * len(model.classes):
        raise UserError(f"{selection_path}: was computed for another GMM; run select-fisher again")

    def compute_vectors(segments: Segments) -> np.ndarray:
        scores = _compute_selected_scores(model, score_indices, segments)
        if not use_lda:
            return scores
        feature_sets = zip((scores, _compute_context_features(model, segments)), projections, strict=True)
        return np.hstack([normalize_rows(features @ affine[:-1] + affine[-1]) for features, affine in feature_sets])

    write_features(_map_segments(table, compute_vectors), wspecifier)
