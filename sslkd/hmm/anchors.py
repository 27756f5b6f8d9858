"""Finding a transcript's words in a long recording, where either may lack passages of the other.

A coarse Viterbi search follows the text in overlapping windows. A filler state absorbs speech that is not in the text,
and may be left for any word, so the search also jumps over text that is not in the audio.
"""

from bisect import bisect_left
from typing import NamedTuple

import numba
import numpy as np

from sslkd.hmm.flat_start import FRAME_STRIDE
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm
from sslkd.hmm.search import ClassScorer, Words

# In coarse frames: a window's length, and the part of it that is decided before the next one starts.
WINDOW_FRAMES, DECIDED_FRAMES = 1200, 900
# In states: how far a window searches before the current position, and on both sides once it has lost the text.
_LOOK_BACK_STATES, WIDE_SEARCH_STATES = 100, 30_000
# The text is lost if the filler has this fraction of a window's speech.
_MAX_FILLER_FRACTION = 0.15
# Log-likelihoods, relative to a frame's best class: the floor of all classes, the filler's, and a jump's cost.
_MIN_SCORE, _FILLER_SCORE, _JUMP_COST = -10.0, -2.5, 25.0
_MIN_RUN_WORDS = 3
_FILLER = -1
_SELF_LOOP, _ADVANCE, _SKIP_PAUSE, _JUMP = range(4)


class Anchors(NamedTuple):
    """Increasing `word_indices`, and the frames at which those words start and end."""

    word_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_frame_words(cls, frame_words: np.ndarray) -> "Anchors":
        """Keep the longest increasing subsequence of `frame_words` [coarse frame], in which -1 is no word."""
        bounds = np.flatnonzero(np.diff(frame_words, prepend=-2, append=-2))
        runs = np.flatnonzero(frame_words[bounds[:-1]] >= 0)
        runs = runs[_find_increasing_subsequence(frame_words[bounds[runs]].tolist())]
        word_indices = frame_words[bounds[runs]]
        # Words with consecutive indices have the same difference from their position.
        _, groups, sizes = np.unique(word_indices - np.arange(len(runs)), return_inverse=True, return_counts=True)
        runs = runs[sizes[groups] >= _MIN_RUN_WORDS]
        return cls(frame_words[bounds[runs]], FRAME_STRIDE * bounds[runs], FRAME_STRIDE * bounds[runs + 1])


def _find_increasing_subsequence(values: list[int]) -> list[int]:
    """Return the indices of a longest strictly increasing subsequence of `values`."""
    tails, predecessors = list[int](), []
    for index, value in enumerate(values):
        length = bisect_left(tails, value, key=values.__getitem__)
        predecessors.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [index]
    indices = tails[-1:]
    while indices and predecessors[indices[-1]] >= 0:
        indices.append(predecessors[indices[-1]])
    return indices[::-1]


def find_anchors(model: GmmHmm, feats: np.ndarray, words: Words, silence: int) -> tuple[Anchors, np.ndarray]:
    """Return the words that are found in `feats`, and whether each frame is speech."""
    chains = [[*min(word, key=lambda phones: (min(phones) < 0, len(phones))), silence] for word in words]
    classes = np.concatenate([[silence], *chains])
    state_words = np.concatenate([[-1], *([index] * (len(chain) - 1) + [-1] for index, chain in enumerate(chains))])
    scorer = ClassScorer(model, classes, has_competitors=True)
    columns = np.where(classes < 0, len(scorer.classes), np.searchsorted(scorer.classes, classes)).astype(np.uint32)
    skip_scores = np.where(np.roll(state_words, 1) < 0, 0, -np.inf).astype(np.float32)
    coarse_feats, pause_column = feats[FRAME_STRIDE // 2 :: FRAME_STRIDE], columns[0]
    paths, speech_masks, state, position = [], [], 0, 0
    for start in range(0, len(coarse_feats), DECIDED_FRAMES):
        scores = model.compute_log_likelihoods(coarse_feats[start : start + WINDOW_FRAMES], scorer.states)
        scores = scores.reshape(len(scores), -1, STATES_PER_PHONE).max(axis=2)
        scores = np.fmax(scores - scores.max(axis=1, keepdims=True), _MIN_SCORE)
        is_speech = scores[:, pause_column] < 0
        scores = np.column_stack([scores, np.maximum(scores[:, pause_column], _FILLER_SCORE)])
        for before, after in (_LOOK_BACK_STATES, WINDOW_FRAMES), (WIDE_SEARCH_STATES, WIDE_SEARCH_STATES):
            states = slice(max(position - before, 0), position + after)
            initial_state = state if state == _FILLER else state - states.start
            path = _search_window(scores, columns[states], skip_scores[states], initial_state)
            if (is_speech & (path == _FILLER)).sum() <= _MAX_FILLER_FRACTION * is_speech.sum():
                break
        path = np.where(path == _FILLER, _FILLER, path + states.start)[:DECIDED_FRAMES]
        paths.append(path)
        speech_masks.append(is_speech[:DECIDED_FRAMES])
        state, position = int(path[-1]), int(np.append(position, path[path != _FILLER])[-1])
    # The last state is a pause, so the filler's index gives no word.
    anchors = Anchors.from_frame_words(state_words[np.concatenate(paths)])
    return anchors._replace(ends=np.minimum(anchors.ends, len(feats))), np.resize(
        np.concatenate(speech_masks).repeat(FRAME_STRIDE), len(feats)
    )


@numba.njit(cache=True, nogil=True)
def _search_window(scores: np.ndarray, columns: np.ndarray, skip_scores: np.ndarray, state: int) -> np.ndarray:
    """Return the best states [frame] of a chain, after `state`. The last column of `scores` is the filler's.

    `skip_scores` [state] is 0 where a state may be entered from two states earlier, and otherwise -inf.
    """
    frame_count, state_count = len(scores), len(columns)
    moves, filler_sources = np.empty((frame_count, state_count), np.uint8), np.empty(frame_count, np.int64)
    # State s has the index s + 2, so that the first states have predecessors.
    totals, new_totals = np.full(state_count + 2, -np.inf, np.float32), np.full(state_count + 2, -np.inf, np.float32)
    filler_total = 0.0 if state == _FILLER else -_JUMP_COST
    if state != _FILLER:
        totals[state + 2] = 0
    best_total, best_state = -np.inf, _FILLER
    for frame in range(frame_count):
        jump_total = np.float32(filler_total - _JUMP_COST)
        filler_sources[frame] = best_state if best_total - _JUMP_COST > filler_total else _FILLER
        filler_total = max(filler_total, best_total - _JUMP_COST) + scores[frame, -1]
        for index in range(state_count):
            total, move = totals[index + 2], _SELF_LOOP
            if totals[index + 1] > total:
                total, move = totals[index + 1], _ADVANCE
            if totals[index] + skip_scores[index] > total:
                total, move = totals[index] + skip_scores[index], _SKIP_PAUSE
            if jump_total > total:
                total, move = jump_total, _JUMP
            new_totals[index + 2], moves[frame, index] = total, move
        best_total, best_state = -np.inf, _FILLER
        for index in range(state_count):
            totals[index + 2] = total = new_totals[index + 2] + scores[frame, columns[index]]
            if total > best_total:
                best_total, best_state = total, index
    path, state = np.empty(frame_count, np.int64), best_state if best_total > filler_total else _FILLER
    for frame in range(frame_count - 1, -1, -1):
        path[frame] = state
        if state == _FILLER:
            state = filler_sources[frame]
        else:
            state = _FILLER if moves[frame, state] == _JUMP else max(state - moves[frame, state], 0)
    return path
