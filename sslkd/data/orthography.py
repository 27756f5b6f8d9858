"""Written words: their normal form, their letters, and markers of non-speech such as [laughs]."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby

from sslkd.io.textfile import normalize_text, split_fields

APOSTROPHE, MODIFIER_APOSTROPHE = "'", "\u02bc"
# At the end of a word these are punctuation, unless the orthography also has them inside words.
LENGTH_MARKS = ":\u00b7"
APOSTROPHES = "'\u2018\u2019`\u00b4\u2032\uff07" + MODIFIER_APOSTROPHE

_APOSTROPHE_TABLE = str.maketrans(dict.fromkeys(APOSTROPHES, APOSTROPHE))
# Letters in practical orthographies: glottal stop, schwa, geresh; clicks; length, tone and central vowels.
_FINAL_SYMBOLS = "'@\u05f3"
_INITIAL_SYMBOLS = _FINAL_SYMBOLS + "!|\u2260"
_INTERNAL_SYMBOLS = _INITIAL_SYMBOLS + LENGTH_MARKS + "?~+"
_BRACKETED = r"\[[^\[\]]*\]|<[^<>]*>|\{[^{}]*\}|\(\([^()]*\)\)"
_MARKER = re.compile(rf"{_BRACKETED}|\+\+\w+\+\+|\*\w+\*|%[^\W\d]+|!(?i:sil)")
_BRACKETED_MARKER = re.compile(_BRACKETED)
_SEPARATE_MARKER = re.compile(rf"(?<!\w)({_BRACKETED})(?!\w)")


def is_marker(token: str) -> bool:
    """Return whether `token` annotates non-speech or unintelligible speech, as [laughs] and <unk> do."""
    return bool(_MARKER.fullmatch(token.rstrip(".,;:!?")))


def group_markers(tokens: Iterable[str]) -> list[str]:
    """Return `tokens` with each bracketed marker, such as [door slams], as one token without adjacent punctuation."""
    parts = _SEPARATE_MARKER.split(" ".join(tokens))
    return [
        token
        for index, part in enumerate(parts)
        for token in (["_".join(part.split())] if index % 2 else split_fields(part))
    ]


def remove_bracketed_markers(text: str) -> str:
    """Return `text` without markers such as [door slams], also where they touch a word."""
    return _BRACKETED_MARKER.sub("", text)


def normalize_word(word: str, joiners: str = "") -> str:
    """Return `word` in NFC and lower case, with one form of apostrophe and no punctuation at its ends.

    The result is empty for punctuation alone. A marker keeps its brackets.
    Invisible formatting characters are removed, except `joiners`.
    """
    word = normalize_text(word.lower()).translate(_APOSTROPHE_TABLE)
    if word.isalnum():
        return word
    if is_marker(word):
        return word.rstrip(".,;:!?")
    stripped = strip_punctuation(word)
    return "".join(
        character for character in stripped if unicodedata.category(character) != "Cf" or character in joiners
    )


def strip_punctuation(spelling: str) -> str:
    """Return `spelling` without the punctuation at its ends, and otherwise unchanged."""
    word = spelling.translate(_APOSTROPHE_TABLE)
    indices = [index for index, character in enumerate(word) if _is_letter(character)]
    if not indices:
        return ""
    start, end = indices[0], indices[-1] + 1
    prefix, suffix = word[:start], word[end:]
    is_quoted = APOSTROPHE in prefix and APOSTROPHE in suffix
    if prefix and prefix[-1] in _INITIAL_SYMBOLS and not (is_quoted and prefix[-1] == APOSTROPHE):
        start -= 1
    if suffix and suffix[0] in _FINAL_SYMBOLS and not (is_quoted and suffix[0] == APOSTROPHE):
        end += 1
    return spelling[start:end]


def split_compound(word: str) -> list[str]:
    """Return the parts of the normalised `word` between hyphens and other punctuation."""
    runs = groupby(word, lambda character: _is_letter(character) or character in _INTERNAL_SYMBOLS)
    return ["".join(characters) for is_part, characters in runs if is_part]


def split_letters(word: str) -> tuple[str, ...]:
    """Return the letter units of `word`, each with its non-spacing marks; a marker has none."""
    letters: list[str] = []
    unmarked = "" if is_marker(word) else remove_bracketed_markers(word)
    for character in "".join(split_compound(normalize_word(unmarked))):
        if letters and unicodedata.category(character) == "Mn":
            letters[-1] += character
        else:
            letters.append(character)
    return tuple(letters)


def is_symbol(letter: str) -> bool:
    """Return whether the unit `letter` is an apostrophe, a tone letter or the like, not a letter, mark or digit."""
    return unicodedata.category(letter[0])[0] in "PS"


def _is_letter(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sk"
