"""Speech that held-out utterances share with training utterances under other ids."""

import hashlib
import math
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from sslkd.data.datadir import DataDir

_MAX_DUPLICATES = 10


class SourceInterval(NamedTuple):
    """A part of a recording, in seconds, or of a stored feature matrix, in rows. Channel -1 is any channel."""

    source: Hashable
    start: float
    end: float
    channel: int = -1

    def shrink(self, tolerance: float) -> "SourceInterval":
        """Remove `tolerance` from each end, down to the midpoint."""
        margin = min(tolerance, (self.end - self.start) / 2)
        return SourceInterval(self.source, self.start + margin, self.end - margin, self.channel)


# An utterance id, and the interval of its audio or features.
Entry = tuple[str, SourceInterval]


def list_source_intervals(directory: DataDir) -> list[Entry]:
    """List the audio and the feats.scp location of each utterance. A source is a path or a command, and an offset."""
    entries = []
    for key, (recording, start, end, channel, _) in directory.segments.items():
        if location := directory.recordings.get(recording):
            entries.append((key, SourceInterval(location[:2], start, end if end >= 0 else math.inf, channel)))
    for key, location in directory.read_script("feats.scp").items() if directory.has_file("feats.scp") else ():
        first, last = (location.rows.start, location.rows.stop - 1) if location.rows else (0, math.inf)
        entries.append((key, SourceInterval(location[:2], first, last)))
    return entries


def find_leaks(held_out: Sequence[Entry], training: Sequence[Entry], tolerance: float) -> dict[str, str]:
    """Map each training utterance that shares speech with a held-out utterance to one such utterance, in O(n log n).

    Two intervals share speech if they overlap by more than `tolerance`, or by more than half of either.
    """
    held_out, training = _identify_sources(held_out, training)
    held_out = _drop_placeholders(held_out, training)
    full_index = _IntervalIndex(held_out)
    shrunk_index = _IntervalIndex((key, interval.shrink(tolerance)) for key, interval in held_out)
    return {
        key: held_out_key
        for key, interval in training
        if (held_out_key := shrunk_index.find_key(interval) or full_index.find_key(interval.shrink(tolerance)))
    }


def _identify_sources(first: Sequence[Entry], second: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Give one source to all paths of a file, and to byte-identical files; drop files whose size the other lacks."""
    get_size, get_real_path = cache(_get_size), cache(os.path.realpath)
    first_sizes, second_sizes = ({get_size(interval.source) for _, interval in entries} for entries in (first, second))
    unshared_sizes = (first_sizes ^ second_sizes) - {None}

    @cache
    def identify_source(source: tuple[str, int]) -> Hashable:
        if get_size(source) is None:
            return get_real_path(source[0]), source[1]
        with open(source[0], "rb") as stream:
            return hashlib.file_digest(stream, "sha1").digest()

    for entries in first, second:
        yield [
            (key, SourceInterval(identify_source(interval.source), *interval[1:]))
            for key, interval in entries
            if get_size(interval.source) not in unshared_sizes
        ]


def _drop_placeholders(held_out: Sequence[Entry], training: Sequence[Entry]) -> list[Entry]:
    """Drop intervals with several held-out ids and over `_MAX_DUPLICATES` ids in all, such as a file of silence."""
    held_out_counts, training_counts = (Counter(interval for _, interval in part) for part in (held_out, training))
    return [
        (key, interval)
        for key, interval in held_out
        if held_out_counts[interval] == 1 or held_out_counts[interval] + training_counts[interval] <= _MAX_DUPLICATES
    ]


def _get_size(source: tuple[str, int]) -> int | None:
    path, offset = source
    return os.path.getsize(path) if not offset and os.path.isfile(path) else None


class _IntervalIndex:
    """For each source and channel: the sorted starts, and the latest end among the intervals up to each start."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        groups = defaultdict(list)
        for key, (source, start, end, channel) in entries:
            groups[source, channel].append((start, end, key))
        self._sources = defaultdict[Hashable, list[tuple[int, list[float], list[tuple[float, str]]]]](list)
        for (source, channel), rows in groups.items():
            rows.sort()
            latest_ends = list(accumulate(((end, key) for _, end, key in rows), max))
            self._sources[source].append((channel, [start for start, _, _ in rows], latest_ends))

    def find_key(self, interval: SourceInterval) -> str | None:
        """Return an utterance that starts before the end of `interval` and ends after its start."""
        for channel, starts, latest_ends in self._sources.get(interval.source, ()):
            is_same_channel = channel == interval.channel or min(channel, interval.channel) < 0
            if is_same_channel and (count := bisect_left(starts, interval.end)):
                end, key = latest_ends[count - 1]
                if end > interval.start:
                    return key
        return None
