"""Viterbi training, from frame labels or from a flat start on transcripts."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sslkd.data.classes import MAX_PHONES, ClassTable
from sslkd.data.labels import NO_LABEL
from sslkd.errors import UserError
from sslkd.hmm import chunks
from sslkd.hmm.flat_start import align_flat_start
from sslkd.hmm.mixtures import Mixtures, expand_quadratic_terms, reestimate_mixture
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm, get_state_indices
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.search import TranscriptGraph, Words, align_features, align_segments, count_min_phones
from sslkd.hmm.segments import Segments
from sslkd.io.parallel import count_available_cores, map_in_threads

log = logging.getLogger(__name__)

_VARIANCE_FLOOR, _MIN_TRANSITION_PROB = 0.01, 0.02
# Per frame. Single-precision sums differ by less than this.
_ROUNDING_TOLERANCE = 1e-3
# Per frame. EM does not maximise the garbage model's likelihood, which changes with the states that it mixes.
_GARBAGE_TOLERANCE = 1.0
# The letters of a syllabic or logographic script are many more than phones.
MAX_UNITS = 20_000
_FLAT_START_FRAMES = 60_000
# The models that cut long utterances. The first is trained on at least this many minutes, from the ends of long ones.
_SEED_UTTERANCE_ENDS, _MAX_SEED_ROUNDS, _COVERAGE_TOLERANCE = 6, 6, 0.02
_SEED_OPTIONS = GmmOptions(gaussians=4, iterations=6, max_frames=60_000)

_Utterance = tuple[np.ndarray, Words]
# Each frame's state, and the path's log-likelihood.
_Alignment = tuple[np.ndarray, float]


def _align_uniformly(states: np.ndarray, frame_count: int) -> np.ndarray:
    return states[((np.arange(frame_count) + 0.5) * len(states) / frame_count).astype(int)]


def train_on_labels(segments: Segments, classes: ClassTable, options: GmmOptions) -> tuple[GmmHmm, list[float]]:
    """Return the model and each iteration's log-likelihood per frame, with the boundaries of `segments` fixed."""
    _check_class_count(classes, MAX_PHONES)
    parts = [segments.select_segments(segments.labels == label) for label in np.unique(segments.labels)]

    def realign(model: GmmHmm) -> Iterable[_Alignment]:
        def align_class(part: Segments) -> _Alignment:
            states = get_state_indices(part.labels[:1])
            scores = model.compute_log_likelihoods(part.feats, states)
            path, totals = align_segments(scores, part.bounds, model.transitions[states])
            return states[path], totals.sum()

        return map_in_threads(align_class, parts, count_available_cores())

    ordered = Segments.from_parts(parts)
    initial_states = [
        _align_uniformly(get_state_indices([label]), length)
        for label, length in zip(ordered.labels, ordered.lengths, strict=True)
    ]
    model, history = _run_viterbi_training(
        ordered.feats, np.concatenate(initial_states), realign, classes, options, options.iterations or 12, 0
    )
    return replace(model, segment_counts=np.bincount(segments.labels, minlength=len(classes))), history


def train_on_transcripts(
    utterances: Sequence[_Utterance], classes: ClassTable, silence: int, options: GmmOptions
) -> tuple[GmmHmm, list[float]]:
    """Return the model and each iteration's log-likelihood per frame. Garbage frames train no state.

    Small models cut long utterances into chunks, and each is trained on the chunks that the previous one found.
    """
    _check_class_count(classes, MAX_UNITS)
    short = [(feats, words) for feats, words in utterances if len(feats) <= chunks.MAX_SHORT_FRAMES]
    long = [(feats, words) for feats, words in utterances if len(feats) > chunks.MAX_SHORT_FRAMES and words]
    if not long:
        return _train_on_short_utterances(short, classes, silence, options)

    def split_long_utterances(split: Callable[..., list[chunks.Chunk]], tasks: Sequence[tuple]) -> list[_Utterance]:
        results = map_in_threads(lambda task: split(*task), tasks, count_available_cores())
        return [
            (feats[frames], words[indices])
            for (feats, words, *_), result in zip(tasks, results, strict=True)
            for frames, indices in result
            if frames.stop - frames.start <= chunks.MAX_SHORT_FRAMES
        ]

    end_count = max(0, _SEED_UTTERANCE_ENDS - sum(len(feats) for feats, _ in short) // chunks.MAX_SHORT_FRAMES)
    ends = [(*utterance, silence, is_last) for is_last in (False, True) for utterance in long][:end_count]
    found = split_long_utterances(chunks.split_utterance_end, ends)
    if not short and not found:
        raise UserError("no transcript matches the first or last minute of its recording; cut one into sentences")
    seed_options = replace(_SEED_OPTIONS, gaussians=min(options.gaussians, _SEED_OPTIONS.gaussians))
    tasks, coverage = [(*utterance, silence) for utterance in long], 0.0
    for _ in range(_MAX_SEED_ROUNDS):
        model, _ = _train_on_short_utterances(short + found, classes, silence, seed_options)
        found = split_long_utterances(partial(chunks.split_utterance, model), tasks) or found
        old_coverage, coverage = coverage, sum(len(feats) for feats, _ in found) / sum(len(feats) for feats, _ in long)
        log.info("found the text of %.0f%% of the frames in long utterances", 100 * coverage)
        if coverage > 1 - _COVERAGE_TOLERANCE or 0.5 < coverage < old_coverage + _COVERAGE_TOLERANCE:
            break
    return _train_on_short_utterances(short + found, classes, silence, options)


def sample_utterances(frame_counts: Sequence[int], max_frames: int) -> list[int]:
    """Return the indices of evenly spaced utterances, with about `max_frames` frames in all."""
    count = math.ceil(len(frame_counts) * min(1, max_frames / max(1, sum(frame_counts))))
    return [index * len(frame_counts) // count for index in range(count)]


def _train_on_short_utterances(
    utterances: Sequence[_Utterance], classes: ClassTable, silence: int, options: GmmOptions
) -> tuple[GmmHmm, list[float]]:
    usable = [pair for pair in utterances if len(pair[0]) >= STATES_PER_PHONE * max(1, count_min_phones(pair[1]))]
    if not usable:
        raise UserError("no utterance has 3 frames for each phone of its transcript")
    usable = [usable[index] for index in sample_utterances([len(feats) for feats, _ in usable], options.max_frames)]
    initial_states = [np.full(len(feats), NO_LABEL) for feats, _ in usable]
    indices = sample_utterances([len(feats) for feats, _ in usable], _FLAT_START_FRAMES)
    for index, states in zip(indices, align_flat_start([usable[index] for index in indices], silence), strict=True):
        initial_states[index] = states
    pairs = [(feats, TranscriptGraph.from_pronunciations(words, silence)) for feats, words in usable]

    def realign(model: GmmHmm) -> Iterable[_Alignment]:
        results = map_in_threads(lambda pair: align_features(model, *pair), pairs, count_available_cores(), 32)
        return filter(None, results)

    feats, iterations = np.concatenate([feats for feats, _ in usable]), options.iterations or 16
    tolerance = _GARBAGE_TOLERANCE if any(graph.has_garbage for _, graph in pairs) else _ROUNDING_TOLERANCE
    # The warm-up has single Gaussians, as mixtures would overfit the flat start.
    return _run_viterbi_training(
        feats, np.concatenate(initial_states), realign, classes, options, iterations, iterations // 3, tolerance
    )


def _check_class_count(classes: ClassTable, limit: int) -> None:
    if len(classes) > limit:
        raise UserError(f"{len(classes)} classes are not phones; a GMM-HMM's limit is {limit}")


def _run_viterbi_training(
    feats: np.ndarray,
    states: np.ndarray,
    realign: Callable[[GmmHmm], Iterable[_Alignment]],
    classes: ClassTable,
    options: GmmOptions,
    iterations: int,
    warmup_iterations: int,
    tolerance: float = _ROUNDING_TOLERANCE,
) -> tuple[GmmHmm, list[float]]:
    shape = STATES_PER_PHONE * len(classes), options.gaussians, 1
    variance = np.maximum(feats.var(axis=0, dtype=float), 1e-6)
    weights = np.tile(np.eye(options.gaussians)[0], (shape[0], 1))
    mixtures = Mixtures(weights, np.tile(feats.mean(axis=0, dtype=float), shape), np.tile(variance, shape))
    model, history = GmmHmm(classes, mixtures, np.full(shape[0], 0.5), np.zeros(len(classes))), list[float]()
    growth_iterations = max(1, 0.7 * (iterations - warmup_iterations))
    for iteration in range(iterations):
        growth = np.clip((iteration - warmup_iterations) / growth_iterations, 0, 1)
        model = _reestimate_model(model, feats, states, round(options.gaussians**growth), _VARIANCE_FLOOR * variance)
        paths, totals = zip(*realign(model), strict=True)
        states, likelihood = np.concatenate(paths), float(sum(totals)) / len(feats)
        if history and likelihood < history[-1] - tolerance:
            raise UserError(
                f"the likelihood fell in round {iteration + 1}; normalise the features, as finish-feats does"
            )
        history.append(likelihood)
    gaussian_count = (model.mixtures.weights > 0).sum()
    log.info("%d Gaussians; log-likelihood by round: %s", gaussian_count, " ".join(f"{value:.3f}" for value in history))
    return model, history


def _reestimate_model(
    model: GmmHmm, feats: np.ndarray, states: np.ndarray, max_components: int, variance_floor: np.ndarray
) -> GmmHmm:
    is_labelled = states != NO_LABEL
    counts = np.bincount(states[is_labelled], minlength=len(model.self_loop_probs))
    labelled_frames = np.argsort(states, kind="stable")[len(states) - counts.sum() :]
    state_frames = np.split(labelled_frames, np.cumsum(counts)[:-1])

    def reestimate_state(state: int) -> Mixtures:
        mixture = Mixtures(*(array[state : state + 1] for array in model.mixtures))
        return reestimate_mixture(
            mixture, expand_quadratic_terms(feats[state_frames[state]]), max_components, variance_floor
        )

    fitted = zip(*map_in_threads(reestimate_state, range(len(counts)), count_available_cores(), 8), strict=True)
    visits = np.bincount(states[is_labelled & (np.diff(states, append=-1) != 0)], minlength=len(counts))
    loop_probs = np.clip(1 - visits / np.maximum(counts, 1), _MIN_TRANSITION_PROB, 1 - _MIN_TRANSITION_PROB)
    loop_probs = np.where(counts > 0, loop_probs, model.self_loop_probs)
    mixtures = Mixtures(*map(np.concatenate, fitted))
    return GmmHmm(model.classes, mixtures, loop_probs, visits[::STATES_PER_PHONE])
