"""A recording's transcript, independent of its file format: each speaker's timed sentences."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

from sslkd.data.tiers import ROUNDING_SECONDS, Entry
from sslkd.io.textfile import normalize_text

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ufeff\ufffe\uffff]")
# Labels of a pause that are not words of a language, as 'pau' and 'silence' can be.
_PAUSE_LABELS = ("", "sil", "sp", "h#", "#", "_", "<sil>", "<p:>", "<eps>")
# The words of a tier are joined into sentences across shorter gaps, up to this duration.
_MAX_WORD_GAP_SECONDS, _MAX_JOINED_SECONDS = 0.3, 15.0


class Sentence(NamedTuple):
    """Text as the user wrote it, with its start and end in seconds. The end is infinite if the file has no times."""

    start: float
    end: float
    text: str
    tier_speaker: str = ""
    """The speaker as the sentence's tier names it, if it does."""
    speaker: str = ""
    """The speaker's id among all recordings, once that is resolved."""


def clean_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Return the non-empty `entries` sorted and disjoint, from time 0 on, each text as one line in NFC.

    An entry is trimmed where it overlaps the previous one, and is joined to it if most of it does.
    """
    cleaned: list[Entry] = []
    for start, end, raw_text in sorted(entries):
        start, text = max(start, 0.0), " ".join(normalize_text(_CONTROL_CHARACTERS.sub(" ", raw_text)).split())
        if not text or end <= start:
            continue
        previous_end = cleaned[-1][1] if cleaned else 0.0
        if cleaned and previous_end > (start + end) / 2:
            cleaned[-1] = (cleaned[-1][0], max(end, previous_end), f"{cleaned[-1][2]} {text}")
        else:
            cleaned.append((max(start, previous_end), end, text))
    return cleaned


def remove_pauses(entries: Iterable[Entry]) -> list[Entry]:
    """Return `clean_entries` of those `entries` that are not labels of a pause."""
    return clean_entries(entry for entry in entries if entry[2].strip().lower() not in _PAUSE_LABELS)


def build_sentences(entries: Iterable[Entry], speaker: str = "") -> list[Sentence]:
    """Return one speaker's `entries` as sentences. If most entries are one word, adjacent ones are joined."""
    entries = remove_pauses(entries)
    has_words = bool(entries) and median_low(text.count(" ") for _, _, text in entries) == 0
    sentences: list[Sentence] = []
    for start, end, text in entries:
        is_adjacent = has_words and sentences and start - sentences[-1].end < _MAX_WORD_GAP_SECONDS
        if is_adjacent and end - sentences[-1].start <= _MAX_JOINED_SECONDS:
            sentences[-1] = sentences[-1]._replace(end=end, text=f"{sentences[-1].text} {text}")
        else:
            sentences.append(Sentence(start, end, text, speaker))
    return sentences


def select_uncovered(candidates: Iterable[Sentence], sentences: Sequence[Sentence]) -> list[Sentence]:
    """Return the `candidates` that overlap none of `sentences` by more than a rounding error."""
    ordered = sorted(sentences)
    max_ends = [0.0, *accumulate((sentence.end for sentence in ordered), max)]
    starts = [sentence.start + ROUNDING_SECONDS for sentence in ordered]
    return [entry for entry in candidates if max_ends[bisect_left(starts, entry.end)] <= entry.start + ROUNDING_SECONDS]
