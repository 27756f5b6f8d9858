"""Phone boundaries with sub-frame precision, and how well each phone fits its frames."""

import numpy as np

from sslkd.data.labels import NO_LABEL
from sslkd.hmm.best_path import PathSearch
from sslkd.hmm.chunks import Chunk, split_utterance
from sslkd.hmm.forward_backward import compute_state_posteriors
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm
from sslkd.hmm.search import ClassScorer, TranscriptGraph, Words
from sslkd.hmm.topology import START, StateGraph
from sslkd.io.parallel import count_available_cores, map_in_threads

# Frames overlap, and share their deltas, so unscaled likelihoods would make the posteriors overconfident.
_ACOUSTIC_SCALE = 0.1
# The posteriors are computed for this many states around the best path.
_BAND_WIDTH = 19

PHONE_DTYPE = np.dtype(
    [
        ("label", int),
        ("word_index", int),
        ("start", float),
        ("end", float),
        ("log_ratio", float),
        ("speech_frames", int),
    ]
)
"""A phone, garbage (label -1) or pause (word index -1), with its bounds in frames.

`log_ratio` is the log-likelihood of its frames minus that of each frame's best state. `speech_frames` counts the frames
in which either is not silence.
"""


def align_phones(
    model: GmmHmm, feats: np.ndarray, words: Words, silence: int, has_competitors: bool = False
) -> np.ndarray:
    """Return the phones of an utterance of any length, in PHONE_DTYPE; none if it cannot be aligned.

    The log ratios are against the transcript's own classes, unless `has_competitors` adds the most frequent ones.
    """

    def align_chunk(chunk: Chunk) -> np.ndarray:
        graph = TranscriptGraph.from_pronunciations(words[chunk.words], silence)
        phones = _align_graph(ClassScorer(model, graph.classes, has_competitors), feats[chunk.frames], graph)
        phones["word_index"][phones["word_index"] >= 0] += chunk.words.start
        phones["start"] += chunk.frames.start
        phones["end"] += chunk.frames.start
        return phones

    chunks = split_utterance(model, feats, words, silence)
    if len(chunks) == 1:
        return align_chunk(chunks[0])
    return np.concatenate([np.zeros(0, PHONE_DTYPE), *map_in_threads(align_chunk, chunks, count_available_cores(), 8)])


def _align_graph(scorer: ClassScorer, feats: np.ndarray, graph: TranscriptGraph) -> np.ndarray:
    state_graph, scores = scorer.build_state_graph(graph), scorer.score_frames(feats)
    if not (result := PathSearch(scores.__getitem__, len(scores), state_graph).find_best_path()):
        return np.zeros(0, PHONE_DTYPE)
    states, first_frames, path = np.unique(result[0], return_index=True, return_inverse=True)
    columns, nodes = state_graph.columns[states], states[::STATES_PER_PHONE] // STATES_PER_PHONE
    durations = _compute_expected_durations(scores, columns, scorer.transitions[columns], path)
    bounds = np.append(0, np.cumsum(durations))[::STATES_PER_PHONE]
    phones, frames = np.zeros(len(nodes), PHONE_DTYPE), np.arange(len(scores))
    phones["label"], phones["word_index"] = graph.classes[nodes], graph.word_indices[nodes]
    phones["start"], phones["end"] = bounds[:-1], np.append(bounds[1:-1], len(scores))
    best_columns, path_columns = scores.argmax(axis=1), columns[path]
    is_speech = np.append(scorer.is_speech, True)
    log_ratios = scores[frames, path_columns] - scores[frames, best_columns]
    for name, values in ("log_ratio", log_ratios), ("speech_frames", is_speech[best_columns] | is_speech[path_columns]):
        phones[name] = np.add.reduceat(values, first_frames[::STATES_PER_PHONE], dtype=float)
    return phones


def _compute_expected_durations(
    scores: np.ndarray, columns: np.ndarray, transitions: np.ndarray, path: np.ndarray
) -> np.ndarray:
    """Return the posterior mean of each state's frame count, for a chain of `columns` whose best states are `path`."""
    states, band_width = np.arange(len(columns)), min(_BAND_WIDTH, len(columns))
    sources = np.append(START, states.repeat(2))
    targets = np.append(0, np.column_stack([states, states + 1]))
    chain = StateGraph(columns, sources, targets, np.append(0, transitions))
    first_states = np.clip(path - band_width // 2, 0, len(columns) - band_width)
    if not (result := compute_state_posteriors(_ACOUSTIC_SCALE * scores, chain, first_states, band_width)):
        return np.bincount(path)
    return np.bincount((first_states[:, None] + np.arange(band_width)).ravel(), result[0].ravel())


def count_skipped_frames(phones: np.ndarray, frame_count: int) -> int:
    """Return how many of an utterance's frames are in none of its `phones`."""
    return round(frame_count - float((phones["end"] - phones["start"]).sum()))


def label_frames(phones: np.ndarray, frame_count: int) -> np.ndarray:
    """Return the label [frame] of the phone that contains each frame's centre, or -1."""
    centres = np.arange(frame_count) + 0.5
    indices = np.searchsorted(phones["start"], centres, "right") - 1
    is_covered = (indices >= 0) & (centres < phones["end"][indices])
    return np.where(is_covered, phones["label"][indices], NO_LABEL).astype(np.int32)
