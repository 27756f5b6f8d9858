"""Detection of tiers that hold words or sentences where phones are expected."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median_low

from sslkd.data.annotations import Labels, is_silence
from sslkd.data.tiers import PHONE_TIER_NAMES, split_tier_name
from sslkd.data.units import count_segments
from sslkd.errors import UserError, format_truncated_list

_WORD_TIER = re.compile(
    r"(words?|wrd|mots?|ort|ortho\w*|ort-\w+|sentences?|utterances?|phrases?|translations?)[-_]?\d*"
)
_NON_SPEECH = re.compile(r"<.*>|\[.*\]|\(.*\)|\{.*\}|spn|nsn|noise", re.IGNORECASE)
# Kaldi's word positions, X-SAMPA's diacritics, and the second half of an affricate that has a tie bar.
_PHONE_MODIFIER = re.compile("_[A-Za-z](?![A-Za-z])|[\u035c\u0361].")
# Most symbols of IPA, ARPAbet, TIMIT, SAMPA and Pinyin have one or two letters, and most words have more.
_MIN_WORD_LETTER_COUNT = 3
_MIN_SENTENCE_LETTER_COUNT = 8
# The number of distinct symbols from which one file is assessed by itself.
_MIN_FILE_SYMBOL_COUNT = 10
# A set of long class names, such as 'vowel' and 'fricative', is small and each of them recurs.
_MAX_CLASS_NAME_COUNT, _MIN_MEAN_OCCURRENCE_COUNT = 30, 5
# A tier that is not declared as phones holds words if its labels have several letters and last longer than phones do.
_MAX_MEDIAN_PHONE_SECONDS = 0.15
# Jamo and Bopomofo are wide characters, but not syllables.
_WIDE_PHONE_NAME = re.compile("HANGUL (?!SYLLABLE)|BOPOMOFO")


def check_phone_labels(labels_by_file: Mapping[Path, Labels], is_explicit: bool) -> None:
    """Raise UserError if `find_word_tiers` finds a file."""
    for path in find_word_tiers(labels_by_file, is_explicit):
        labels = labels_by_file[path]
        examples = format_truncated_list([f"'{symbol[:40]}'" for symbol in _count_speech_symbols(labels)], 3)
        raise UserError(
            f"{path}: the tier '{labels.tier_name}' holds words or sentences ({examples}), not one phone per interval; "
            "rename it, or give a tier of phones as --tier"
        )


def find_word_tiers(labels_by_file: Mapping[Path, Labels], is_explicit: bool) -> Iterator[Path]:
    """Yield each file whose tier, by itself or with all the tiers of its name, holds words or sentences.

    `is_explicit` says that --tier named the tier. A file may be yielded twice.
    """
    counts_by_kind: dict[str, Counter[str]] = defaultdict(Counter)
    durations_by_kind: dict[str, list[float]] = defaultdict(list)
    paths_by_kind: dict[str, list[Path]] = defaultdict(list)
    for path, labels in labels_by_file.items():
        if counts := _count_speech_symbols(labels):
            kind, _ = split_tier_name(labels.tier_name)
            counts_by_kind[kind].update(counts)
            durations_by_kind[kind] += [end - start for start, end, symbol in labels.intervals if symbol in counts]
            paths_by_kind[kind].append(path)
            is_assessable = len(counts) >= _MIN_FILE_SYMBOL_COUNT and not _may_be_class_names(counts, kind, is_explicit)
            if _has_sentences(counts) or (is_assessable and _has_long_symbols(counts)):
                yield path
    for kind, counts in counts_by_kind.items():
        is_word_tier = _WORD_TIER.fullmatch(kind) and (not is_explicit or max(map(_count_letters, counts)) > 1)
        is_closed_set = counts.total() >= _MIN_MEAN_OCCURRENCE_COUNT * len(counts)
        has_class_names = is_closed_set and _may_be_class_names(counts, kind, is_explicit)
        is_declared = is_explicit or kind in PHONE_TIER_NAMES
        has_long_intervals = not is_declared and median_low(durations_by_kind[kind]) > _MAX_MEDIAN_PHONE_SECONDS
        has_short_words = has_long_intervals and median_low(map(_count_sounds, counts)) > 1
        if is_word_tier or has_short_words or (_has_long_symbols(counts) and not has_class_names):
            yield from paths_by_kind[kind]


def _count_speech_symbols(labels: Labels) -> Counter[str]:
    counts = Counter(interval.symbol for interval in labels.intervals)
    for symbol in [symbol for symbol in counts if is_silence(symbol) or _NON_SPEECH.fullmatch(symbol)]:
        del counts[symbol]
    return counts


def _may_be_class_names(counts: Counter[str], kind: str, is_explicit: bool) -> bool:
    is_declared = kind in PHONE_TIER_NAMES or (is_explicit and not _WORD_TIER.fullmatch(kind))
    return is_declared and len(counts) <= _MAX_CLASS_NAME_COUNT


def _count_letters(symbol: str) -> int:
    """Marks and modifier letters do not count. A Han, kana or Hangul character is a syllable, and counts as a word."""
    base = _PHONE_MODIFIER.sub("", symbol)
    letters = [character for character in base if unicodedata.category(character) in ("Ll", "Lu", "Lo")]
    return sum(_MIN_WORD_LETTER_COUNT if _is_syllable(letter) else 1 for letter in letters)


def _count_sounds(symbol: str) -> int:
    """The spacing marks of Indic scripts are vowels, which `count_segments` omits."""
    return count_segments(symbol) + sum(unicodedata.category(character) == "Mc" for character in symbol)


def _is_syllable(letter: str) -> bool:
    return unicodedata.east_asian_width(letter) == "W" and not _WIDE_PHONE_NAME.match(unicodedata.name(letter, ""))


def _has_long_symbols(counts: Counter[str]) -> bool:
    return median_low(map(_count_letters, counts)) >= _MIN_WORD_LETTER_COUNT


def _has_sentences(counts: Counter[str]) -> bool:
    """A symbol has '_' where its label had whitespace. A phonetic transcription has many short fields."""
    sentences = [
        symbol
        for symbol in counts
        if symbol.count("_") >= 3 or ("_" in symbol and _count_letters(symbol) >= _MIN_SENTENCE_LETTER_COUNT)
    ]
    return 3 * sum(counts[symbol] for symbol in sentences) >= counts.total()
