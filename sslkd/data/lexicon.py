"""Transcripts as units: words expanded by a lexicon, phone strings, or letters."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from sslkd.data import orthography
from sslkd.data.classes import ClassTable
from sslkd.data.intervals import SILENCE
from sslkd.data.labels import NO_LABEL
from sslkd.data.listing import drop_untranscribed, parse_transcript
from sslkd.data.orthography import APOSTROPHE, LENGTH_MARKS, MODIFIER_APOSTROPHE, normalize_word
from sslkd.data.pronunciations import Pronunciations, read_lexicon
from sslkd.data.units import detect_units
from sslkd.errors import UserError, prefix_errors
from sslkd.io.textfile import parse_keyed_lines, read_lines

log = logging.getLogger(__name__)

# The pronunciation of a word that the garbage model aligns.
GARBAGE = [NO_LABEL]

# Either speech or an annotation: (again), (laughs).
_PARENTHESIZED = re.compile(r"\([^()]+\)\W*")
_OUTER_PUNCTUATION = re.compile(r"^\W+|\W+$")
# Read aloud, or standing for unintelligible speech, unlike other tokens without letters.
_SPOKEN_SYMBOL = re.compile(r"[&%+=@*$\u00a3\u20ac]|\?\?")


def read_text(path: Path) -> dict[str, list[str]]:
    """Return each transcribed utterance's tokens in NFC."""
    return drop_untranscribed(path, parse_keyed_lines(read_lines(path), parse_transcript))


class Lexicon:
    """The pronunciations of words, for `units` 'words' (from the file `path`), 'phones' or 'letters'."""

    def __init__(self, units: str, path: Path | None) -> None:
        if (units == "words") != bool(path):
            raise UserError("the units 'words' need a lexicon, and 'phones' and 'letters' take none")
        self.units, self.path = units, path
        self.words = read_lexicon(path) if path else {}

    @classmethod
    def from_corpus(cls, data: Path, units: str) -> "Lexicon":
        """Return the lexicon of `data`; for `units` 'auto' without DATA/lexicon.txt, DATA/train/text decides."""
        path, text = data / "lexicon.txt", data / "train/text"
        if units == "auto" and path.exists():
            units = "words"
        elif units == "auto":
            token_counts = Counter(token for tokens in read_text(text).values() for token in tokens)
            with prefix_errors(text):
                units = detect_units(token_counts)
            log.info("there is no %s, so the transcripts are read as %s", path, units)
        return cls(units, path if units == "words" else None)

    def get_pronunciations(self, word: str) -> Pronunciations:
        """Return the pronunciations of the closest spelling of `word`; none for an unknown word or punctuation."""
        if self.units == "phones":
            return [(word,)]
        if self.units == "letters":
            letters = () if _PARENTHESIZED.fullmatch(word) else orthography.split_letters(word)
            return [letters] if letters else []
        if matches := self.words.get(word) or self._caseless_index.get(_fold_case(word)):
            return matches
        normalized, stripped = normalize_word(word).casefold(), _OUTER_PUNCTUATION.sub("", word)
        if stripped in self.words and stripped.casefold() == normalized:
            return self.words[stripped]
        spellings = dict.fromkeys([normalized, normalized.strip("'!")] if normalized else [])
        for spelling in spellings:
            if matches := self._caseless_index.get(_fold_case(spelling)) or self._normalized_index.get(spelling):
                return matches
        return []

    def get_pronunciation_columns(self, word: str, classes: ClassTable) -> list[list[int]]:
        """Return the pronunciations of `word` whose units are all in `classes`, as columns."""
        pronunciations = self.get_pronunciations(word)
        if self.units == "letters":
            pronunciations = [_adapt_letters(word, letters, classes) for letters in pronunciations]
        usable = (phones for phones in pronunciations if phones and all(phone in classes for phone in phones))
        return [list(map(classes.get_column, phones)) for phones in usable]

    def split_words(self, tokens: Sequence[str]) -> list[str]:
        """Return the spoken words of a transcript: no punctuation, and the parts of compounds that are not listed."""
        if self.units == "phones":
            return list(tokens)
        words = []
        for token in orthography.group_markers(tokens):
            if token in self.words or token.isalnum():
                words.append(token)
            elif not (normalized := normalize_word(token)):
                words += [token] if _SPOKEN_SYMBOL.search(token) else []
            elif self.units == "letters" or orthography.is_marker(token) or self.get_pronunciations(token):
                words.append(token)
            else:
                parts = orthography.split_compound(normalized)
                words += parts if any(map(self.get_pronunciations, parts)) else [token]
        return words

    def collect_symbols(self, text_paths: Sequence[Path]) -> set[str]:
        """Return the units that the transcripts in `text_paths` use, and one for silence."""
        transcripts = (tokens for path in text_paths if path.exists() for tokens in read_text(path).values())
        words = {word for tokens in transcripts for word in self.split_words(tokens)}
        symbols = {phone for word in words for phones in self.get_pronunciations(word) for phone in phones}
        return symbols | {find_silence_symbol(symbols) or SILENCE}

    @cached_property
    def _caseless_index(self) -> dict[str, Pronunciations]:
        return self._build_index(self.words, _fold_case)

    @cached_property
    def _normalized_index(self) -> dict[str, Pronunciations]:
        """Entries that have punctuation, such as 'mr.'."""
        punctuated = (word for word in self.words if not word.isalnum())
        return self._build_index(punctuated, lambda word: normalize_word(word).casefold())

    def _build_index(self, words: Iterable[str], get_key: Callable[[str], str]) -> dict[str, Pronunciations]:
        index: dict[str, Pronunciations] = defaultdict(list)
        for word in words:
            pronunciations = index[get_key(word)]
            pronunciations += [phones for phones in self.words[word] if phones not in pronunciations]
        return index


class TranscriptEncoder:
    """Converts transcripts to the columns of `classes`, and counts the words that have no pronunciation."""

    def __init__(self, lexicon: Lexicon, classes: ClassTable) -> None:
        self._lexicon, self._classes = lexicon, classes
        self._cache: dict[str, list[list[int]]] = {}
        self.word_count = 0
        self.unknown_counts = Counter[str]()

    def encode_transcript(self, tokens: Sequence[str]) -> list[list[list[int]]]:
        """Return each word's pronunciations, GARBAGE for an unknown word; an empty list if no word is known."""
        encoded: list[list[list[int]]] = []
        for word in self._lexicon.split_words(tokens):
            if word not in self._cache:
                self._cache[word] = self._encode_word(word)
            alternatives = self._cache[word]
            if not orthography.is_marker(word):
                self.word_count += 1
                if alternatives == [GARBAGE]:
                    self.unknown_counts[word] += 1
            if alternatives != [GARBAGE] or encoded[-1:] != [[GARBAGE]]:
                encoded.append(alternatives)
        return [] if encoded == [[GARBAGE]] else encoded

    def _encode_word(self, word: str) -> list[list[int]]:
        alternatives = self._lexicon.get_pronunciation_columns(word, self._classes)
        may_be_marker = self._lexicon.units == "words" and _PARENTHESIZED.fullmatch(word)
        return [*alternatives, GARBAGE] if may_be_marker or not alternatives else alternatives


def _fold_case(word: str) -> str:
    """Return `word` without letter case; the dot that folding leaves on Turkish's capital U+0130 is removed."""
    return word.casefold().replace("i\u0307", "i")


def _adapt_letters(word: str, letters: Sequence[str], classes: ClassTable) -> tuple[str, ...]:
    """Return `letters` without the symbols that `classes` lacks, and with a final length mark that it has."""
    if (final := word.rstrip('.,;!?"\u201d\u00bb)')[-1:]) and final in LENGTH_MARKS:
        letters = [*letters, final]
    if APOSTROPHE not in classes and MODIFIER_APOSTROPHE in classes:
        letters = [MODIFIER_APOSTROPHE if letter == APOSTROPHE else letter for letter in letters]
    return tuple(letter for letter in letters if letter in classes or not orthography.is_symbol(letter))


def get_silence_column(classes: ClassTable) -> int:
    """Return the column of the silence class; raise UserError if there is none."""
    if not (silence := find_silence_symbol(classes.symbols)):
        raise UserError("there is no class 'sil', for pauses; add it to the class table")
    return classes.get_column(silence)


def find_silence_symbol(symbols: Sequence[str] | set[str]) -> str | None:
    """Return 'sil' in the letter case in which `symbols` has it, or None."""
    return min((symbol for symbol in symbols if symbol.lower() == SILENCE), default=None)
