"""Cutting a long utterance into chunks of audio and text, which are then aligned, or trained on, like short ones."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sslkd.hmm.anchors import Anchors, find_anchors
from sslkd.hmm.flat_start import align_prefix
from sslkd.hmm.model import GmmHmm
from sslkd.hmm.search import Words, count_min_phones

# Longer utterances are cut into chunks of about CHUNK_FRAMES or fewer.
MAX_SHORT_FRAMES, CHUNK_FRAMES = 6000, 1500
# The words between two anchors are forced onto the audio between them, unless it has more frames than the limit, or its
# speech and their expected duration differ by more than the ratio and the slack allow.
_MAX_GAP_FRAMES, _MAX_GAP_RATIO, _GAP_SLACK_FRAMES = 30_000, 2, 100
_MARGIN_FRAMES, _MAX_FRAMES_PER_PHONE = 15, 15


class Chunk(NamedTuple):
    frames: slice
    words: slice


def group_intervals(starts: np.ndarray, ends: np.ndarray, max_length: float) -> list[int]:
    """Return the index bounds of groups of consecutive intervals, cut at the longest pauses within `max_length`."""
    bounds, pauses = [0], np.append(0, starts[1:] - ends[:-1])
    while bounds[-1] < len(starts) - 1 and ends[-1] - starts[bounds[-1]] > max_length:
        first, last = np.searchsorted(ends, starts[bounds[-1]] + np.array([max_length / 3, max_length]), "right")
        first, last = np.clip([first, last], bounds[-1] + 1, len(starts) - 1)
        bounds.append(int(first + pauses[first : last + 1].argmax()))
    return [*bounds, len(starts)]


def split_utterance(model: GmmHmm, feats: np.ndarray, words: Words, silence: int) -> list[Chunk]:
    """Return the chunks of an utterance, in order. Passages that the text or the audio lacks are in none."""
    if len(feats) <= MAX_SHORT_FRAMES:
        return [Chunk(slice(0, len(feats)), slice(0, len(words)))]
    (word_indices, starts, ends), is_speech = find_anchors(model, feats, words, silence)
    speech_counts = np.append(0, np.cumsum(is_speech))
    phone_counts = np.cumsum([0, *(count_min_phones([word]) for word in words)])
    if len(word_indices):
        frames_per_phone = (speech_counts[ends] - speech_counts[starts]).sum() / np.diff(phone_counts)[
            word_indices
        ].sum()
    else:
        frames_per_phone = min(speech_counts[-1] / max(1, phone_counts[-1]), _MAX_FRAMES_PER_PHONE)
    # Rows are (start frame, end frame, first word, end word), for each anchor and for the gap before it.
    rows, previous_end, next_word = list[tuple[int, int, int, int]](), 0, 0
    passages = [rows]
    for word, start, end in [*zip(word_indices, starts, ends, strict=True), (len(words), len(feats), None)]:
        actual = speech_counts[start] - speech_counts[previous_end]
        expected = frames_per_phone * (phone_counts[word] - phone_counts[next_word])
        is_consistent = max(actual, expected) <= _MAX_GAP_RATIO * min(actual, expected) + _GAP_SLACK_FRAMES
        if not is_consistent or start - previous_end > _MAX_GAP_FRAMES:
            passages.append(rows := [])
        elif word > next_word or not rows or end is None:
            rows.append((previous_end, start, next_word, word))
        if end is not None:
            rows.append((start, end, word, word + 1))
            previous_end, next_word = end, word + 1
    tables = [np.array(rows) for rows in passages if rows]
    return _add_margins([chunk for table in tables for chunk in _split_passage(table)], len(feats))


def _split_passage(rows: np.ndarray) -> Iterator[Chunk]:
    """Cut `rows` [interval, (start frame, end frame, first word, end word)] in the middle of pauses."""
    starts, ends, first_words, end_words = rows.T
    cuts = [int(starts[0]), *((ends[:-1] + starts[1:]) // 2).tolist(), int(ends[-1])]
    for first, end in pairwise(group_intervals(starts, ends, CHUNK_FRAMES)):
        yield Chunk(slice(cuts[first], cuts[end]), slice(int(first_words[first]), int(end_words[end - 1])))


def _add_margins(chunks: list[Chunk], frame_count: int) -> list[Chunk]:
    """Extend `chunks` a little into the frames that belong to none, since an anchor's boundaries are coarse."""
    bounds = np.array([0, *(bound for frames, _ in chunks for bound in (frames.start, frames.stop)), frame_count])
    margins = np.minimum((bounds[1::2] - bounds[::2]) // 2, _MARGIN_FRAMES).tolist()
    return [
        Chunk(slice(frames.start - before, frames.stop + after), words)
        for (frames, words), (before, after) in zip(chunks, pairwise(margins), strict=True)
    ]


def split_utterance_end(feats: np.ndarray, words: Words, silence: int, is_last: bool) -> list[Chunk]:
    """Return chunks of the first minute of a long utterance, or of the last one, without a model."""
    if is_last:
        feats, words = feats[::-1], [[phones[::-1] for phones in word] for word in words[::-1]]
    frame_words = align_prefix(feats[:MAX_SHORT_FRAMES], words, silence, len(feats) / count_min_phones(words))
    word_indices, starts, ends = Anchors.from_frame_words(frame_words)
    # The last word may be incomplete.
    rows = np.column_stack([starts, ends, word_indices, word_indices + 1])[:-1]
    if is_last:
        rows = np.repeat([len(feats), len(words)], 2) - rows[::-1, [1, 0, 3, 2]]
    return list(_split_passage(rows)) if len(rows) else []
