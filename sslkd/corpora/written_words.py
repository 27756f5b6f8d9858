"""A transcript's words as the user spelled them, each with the pronunciations by which it is aligned."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sslkd.data import orthography
from sslkd.data.lexicon import Lexicon
from sslkd.data.pronunciations import Pronunciations
from sslkd.data.tokenizer import join_words, split_token
from sslkd.lm.g2p import G2pModel

_PARENTHESIZED = re.compile(r"(\(\w+\))\W*")
_MAX_LEXICON_WORD_CHARACTERS = 8


class WrittenWord(NamedTuple):
    """A word without the punctuation around it. The garbage model aligns a word that has no `pronunciations`."""

    spelling: str
    pronunciations: Pronunciations


class Pronouncer:
    """Gives words their phones from the lexicon at `lexicon_path`, or else their letters.

    `units` are those of an existing model, which a letter that it lacks is reduced to.
    """

    def __init__(self, lexicon_path: Path | None, units: Collection[str] | None = None) -> None:
        self._lexicon = Lexicon("words" if lexicon_path else "letters", lexicon_path)
        self._units = units
        self._words_by_token: dict[str, list[WrittenWord]] = {}
        self.predicted: dict[str, tuple[str, ...]] = {}
        """The learned pronunciation of each word that the lexicon lacks; empty if there is none."""

    def split_words(self, text: str) -> list[WrittenWord]:
        """Return the words and markers of `text`."""
        words = []
        for token in orthography.group_markers(text.split()):
            if token not in self._words_by_token:
                self._words_by_token[token] = list(self._split_token(token))
            words += self._words_by_token[token]
        return words

    def _split_token(self, token: str) -> Iterator[WrittenWord]:
        if orthography.is_marker(token):
            yield WrittenWord(token.rstrip(".,;:!?").replace("_", " "), [])
        elif parenthesized := _PARENTHESIZED.fullmatch(token):  # speech, or a remark such as (laughs)
            yield WrittenWord(parenthesized[1], [])
        elif not orthography.normalize_word(token):
            yield from (WrittenWord(symbol, []) for symbol in self._lexicon.split_words([token]))
        elif self._lexicon.path and (pronunciations := self._lexicon.get_pronunciations(token)):
            yield WrittenWord(orthography.strip_punctuation(token), pronunciations)
        else:
            for part in self._join_listed_words(split_token(orthography.remove_bracketed_markers(token))):
                if spelling := orthography.strip_punctuation(part):
                    yield WrittenWord(spelling, self._pronounce_word(part))

    def _join_listed_words(self, parts: Sequence[str]) -> Iterator[str]:
        """Join the characters of a script without spaces into the lexicon's words, longest match first."""
        index = 0
        while index < len(parts):
            lengths = range(min(_MAX_LEXICON_WORD_CHARACTERS, len(parts) - index), 1, -1)
            length = next((n for n in lengths if join_words(parts[index : index + n]) in self._lexicon.words), 1)
            yield "".join(parts[index : index + length])
            index += length

    def _pronounce_word(self, word: str) -> Pronunciations:
        if not self._lexicon.path:
            letters = self._reduce_letters(orthography.split_letters(word))
            return [letters] if any(letter[0].isalpha() for letter in letters) else []
        if pronunciations := self._lexicon.get_pronunciations(word):
            return pronunciations
        normalized = orthography.normalize_word(word)
        parts = [self._lexicon.get_pronunciations(part) for part in orthography.split_compound(normalized)]
        if all(parts):
            return [tuple(phone for pronunciations in parts for phone in pronunciations[0])]
        if normalized not in self.predicted:
            is_number = not any(map(str.isalpha, normalized))
            self.predicted[normalized] = () if is_number else tuple(self._g2p_model.predict_phones(normalized))
        return [self.predicted[normalized]] if self.predicted[normalized] else []

    def _reduce_letters(self, letters: tuple[str, ...]) -> tuple[str, ...]:
        if (units := self._units) is None:
            return letters
        reduced = (letter if letter in units else unicodedata.normalize("NFD", letter)[0] for letter in letters)
        return tuple(letter for letter in reduced if letter in units or not orthography.is_symbol(letter))

    @cached_property
    def _g2p_model(self) -> G2pModel:
        return G2pModel.from_lexicon(self._lexicon.words)

    def compute_unit_coverage(self, units: Collection[str]) -> float:
        """Return the fraction of the distinct words so far, garbage aside, that can be spelled with `units`."""
        counts = Counter(
            any(all(unit in units for unit in pronunciation) for pronunciation in word.pronunciations)
            for words in self._words_by_token.values()
            for word in words
            if word.pronunciations
        )
        return counts[True] / counts.total() if counts else 1.0
