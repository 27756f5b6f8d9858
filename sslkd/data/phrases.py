"""Grouping of timed words into phrases that fit a subtitle, and that a person can correct in one piece."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from sslkd.data.intervals import Interval
from sslkd.data.tokenizer import join_words

# Two subtitle lines, shown for as long as is customary.
_MAX_CHARACTERS, _MAX_SECONDS = 80, 7.0
_MAX_PAUSE_SECONDS = 0.8
# A decoder's word times can omit the onset and the decay of the speech.
_MARGIN_SECONDS = 0.3
# Added to each pause, so that continuous speech is split near its middle.
_PAUSE_OFFSET_SECONDS = 0.05


def group_phrases(words: Sequence[Interval], start: float, end: float) -> list[Interval]:
    """Split the sorted `words` of the segment from `start` to `end` at pauses, and return disjoint phrases."""
    if not words:
        return []
    groups = list(_split_at_pauses(words))
    limits = [start, *((left[-1].end + right[0].start) / 2 for left, right in pairwise(groups)), end]
    return [
        Interval(
            max(group[0].start - _MARGIN_SECONDS, min_start),
            min(group[-1].end + _MARGIN_SECONDS, max_end),
            join_words([word.symbol for word in group]),
        )
        for group, (min_start, max_end) in zip(groups, pairwise(limits), strict=True)
    ]


def _split_at_pauses(words: Sequence[Interval]) -> Iterator[Sequence[Interval]]:
    pauses = {index: words[index].start - words[index - 1].end for index in range(1, len(words))}
    long_pause_indices = [index for index, seconds in pauses.items() if seconds > _MAX_PAUSE_SECONDS]
    character_count = len(join_words([word.symbol for word in words]))
    is_too_long = character_count > _MAX_CHARACTERS or words[-1].end - words[0].start > _MAX_SECONDS
    if not (long_pause_indices or (is_too_long and pauses)):
        yield words
        return
    split_index = max(
        long_pause_indices or pauses,
        key=lambda index: (pauses[index] + _PAUSE_OFFSET_SECONDS) * min(index, len(words) - index) ** 0.5,
    )
    yield from _split_at_pauses(words[:split_index])
    yield from _split_at_pauses(words[split_index:])
