"""The output units of a CTC model, and the mapping between words and unit indices."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from sslkd.data.classes import ClassTable
from sslkd.data.pronunciations import Pronunciations, read_lexicon
from sslkd.data.tokenizer import Tokenizer, join_words
from sslkd.errors import UserError
from sslkd.io.atomic import write_json
from sslkd.io.textfile import normalize_text, read_json

BLANK, SPACE = 0, 1
SPECIAL_SYMBOLS = ("<blank>", "<space>")
UNITS_FILE = "units.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class CtcUnits:
    """The blank, the word boundary, and then letters, or phones if there are `pronunciations`.

    Letters are code points in NFD: a tone mark is a unit of its own, and so combines with any vowel.
    """

    classes: ClassTable
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    pronunciations: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """For each normalised word, its pronunciations, each as phones joined by spaces."""

    @classmethod
    def from_transcripts(cls, transcripts: Iterable[str], lexicon_path: Path | None = None) -> "CtcUnits":
        """Return the letters of the lines `transcripts`, or the phones of the lexicon at `lexicon_path`."""
        lines = list(transcripts)
        tokenizer = Tokenizer.from_transcripts(lines)
        if not (words := {word for line in lines for word in tokenizer.tokenize_text(line)}):
            raise UserError("no transcript has a word")
        pronunciations = _normalize_lexicon(read_lexicon(lexicon_path), tokenizer) if lexicon_path else {}
        if lexicon_path and words.isdisjoint(pronunciations):
            raise UserError(f"{lexicon_path} has none of the transcripts' words; correct or remove it")
        phones = {phone for entries in pronunciations.values() for entry in entries for phone in entry.split(" ")}
        symbols = phones or set(unicodedata.normalize("NFD", "".join(words)))
        return cls(ClassTable((*SPECIAL_SYMBOLS, *sorted(symbols - {*SPECIAL_SYMBOLS}))), tokenizer, pronunciations)

    @classmethod
    def read(cls, directory: Path) -> "CtcUnits":
        """Read the units from `directory`, such as a model directory or the output of make-units."""
        if not (path := directory / UNITS_FILE).is_file():
            raise UserError(f"{directory}: has no {UNITS_FILE}; give a CTC model, or the output of make-units")
        stored = read_json(path)
        try:
            if stored["version"] > _FORMAT_VERSION:
                raise UserError(f"{path}: has format version {stored['version']}; upgrade sslkd")
            return cls(ClassTable(tuple(stored["symbols"])), Tokenizer(**stored["tokenizer"]), stored["pronunciations"])
        except (KeyError, TypeError):
            raise UserError(f"{path}: damaged; write it again") from None

    def write(self, directory: Path) -> None:
        """Write the file UNITS_FILE in `directory`."""
        stored = {"version": _FORMAT_VERSION, "symbols": self.classes.symbols, "tokenizer": asdict(self.tokenizer)}
        write_json(directory / UNITS_FILE, stored | {"pronunciations": self.pronunciations})

    @property
    def has_lexicon(self) -> bool:
        """Whether the units are phones."""
        return bool(self.pronunciations)

    def tokenize_text(self, line: str) -> list[str]:
        """Return the normalised words of `line`. In a script without spaces, each character is a word."""
        return self.tokenizer.tokenize_text(line)

    def join_words(self, words: Iterable[str]) -> str:
        """Return `words` as running text."""
        return join_words(words)

    def list_spellings(self, word: str) -> list[list[int]]:
        """Return each sequence of unit indices that spells the normalised `word`; with letters, at most one."""
        if self.has_lexicon:
            return [self.classes.get_columns(entry.split(" ")) for entry in self.pronunciations.get(word, ())]
        indices = self._find_letter_indices(word)
        return [indices] if indices and BLANK not in indices else []

    def spell_word(self, word: str) -> list[int] | None:
        """Return the first of `list_spellings`, or None if there is none."""
        return next(iter(self.list_spellings(word)), None)

    def compose_word(self, indices: Iterable[int]) -> str:
        """Return the word, in NFC, that the letters `indices` spell. Phones are joined by '_'."""
        return normalize_text(("_" if self.has_lexicon else "").join(self.classes.symbols[index] for index in indices))

    def encode_words(self, words: Iterable[str]) -> list[int]:
        """Return the unit indices of `words`, with SPACE between words. Whatever has no unit is omitted."""
        indices: list[int] = []
        for word in words:
            if self.has_lexicon:
                spelling = self.spell_word(word)
            else:
                spelling = [index for index in self._find_letter_indices(word) if index != BLANK]
            indices += [SPACE, *spelling] if spelling else []
        return indices[1:]

    def _find_letter_indices(self, word: str) -> list[int]:
        """A letter that is not a unit gets BLANK."""
        return [self._letter_indices.get(letter, BLANK) for letter in unicodedata.normalize("NFD", word)]

    @cached_property
    def _letter_indices(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.classes.symbols)}


def _normalize_lexicon(lexicon: Mapping[str, Pronunciations], tokenizer: Tokenizer) -> dict[str, list[str]]:
    """Merge the entries of each normalised word, and omit those that are not one word."""
    merged: dict[str, list[str]] = {}
    for spelling, pronunciations in lexicon.items():
        if len(words := tokenizer.tokenize_text(spelling)) == 1:
            merged[words[0]] = list(dict.fromkeys([*merged.get(words[0], ()), *map(" ".join, pronunciations)]))
    return merged
