"""Running text as normalised words, for transcripts, language model text and scoring alike."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, groupby, pairwise

from sslkd.data import orthography
from sslkd.data.orthography import APOSTROPHE, APOSTROPHES, LENGTH_MARKS
from sslkd.io.textfile import normalize_text

# Letters and marks of scripts without spaces: Thai, Lao, Burmese, Khmer, kana and Han.
_MARKS = (
    "\u0e30-\u0e3a\u0e45\u0e47-\u0e4e\u0eb0-\u0ebc\u0ec8-\u0ece\u102b-\u103e\u1056-\u1059\u105e-\u1060\u1082-\u108d"
    "\u17b4-\u17d3\u17dd\u3099\u309a"
)
_LETTERS = (
    "\u0e01-\u0e2f\u0e40-\u0e46\u0e81-\u0eaf\u0ebd-\u0ec6\u0edc-\u0edf\u1000-\u102a\u103f\u104c-\u108f\u1780-\u17b3"
    "\u17d7\u3005-\u3007\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
# One character as a reader sees it: a letter with its leading vowel, its subscript consonants and its marks.
_CHARACTER = re.compile(f"([\u0e40-\u0e44\u0ec0-\u0ec4]?[{_LETTERS}](?:[\u1039\u17d2][{_LETTERS}]|[{_MARKS}])*)")
# Persian and Indic spelling distinguishes words by the zero-width non-joiner and joiner.
_JOINERS = "\u200c\u200d"
_HYPHEN_TABLE = str.maketrans("\u2010\u2011", "--")
_WORD_PUNCTUATION = APOSTROPHES + LENGTH_MARKS + "-_@!?\u05f3\u05f4"
_SEPARATOR = re.compile("-{2,}|\u200b")
_NUMBER = re.compile(r"\W*(\d+(?:[.,/]\d+)+)\W*")
_MAX_CACHED_TOKENS = 1 << 18


@dataclass(frozen=True)
class Tokenizer:
    """The conventions of an orthography that the normal form of its words depends on."""

    apostrophe: str = APOSTROPHE
    """The form that every apostrophe gets."""
    length_marks: str = ""
    """The marks that are letters at the end of a word too."""
    has_dotless_i: bool = False
    """Whether the lower case of I is U+0131, as in Turkish."""

    @classmethod
    def from_transcripts(cls, transcripts: Iterable[str]) -> "Tokenizer":
        """Infer the conventions from the text of `transcripts`."""
        text = normalize_text("\n".join(transcripts))
        letter = r"[^\W\d_]"
        apostrophes = Counter(re.findall(f"(?<={letter})[{APOSTROPHES}]", text))
        internal_counts = Counter(re.findall(f"(?<={letter}|[\u0300-\u036f])[{LENGTH_MARKS}](?={letter})", text))
        length_marks = "".join(mark for mark in LENGTH_MARKS if 10 * internal_counts[mark] > text.count(mark))
        apostrophe = max(apostrophes, key=apostrophes.__getitem__, default=APOSTROPHE)
        return cls(apostrophe, length_marks, 20 * text.count("\u0131") > text.count("i"))

    def tokenize_text(self, text: str) -> list[str]:
        """Return the words of `text` in NFC and lower case, without punctuation and markers such as [laughs]."""
        tokens = orthography.remove_bracketed_markers(text).split()
        return list(chain.from_iterable(map(self._split_token_cached, tokens)))

    @cached_property
    def _split_token_cached(self) -> Callable[[str], list[str]]:
        return lru_cache(_MAX_CACHED_TOKENS)(self._split_token)

    def __reduce__(self) -> tuple[type, tuple[str, str, bool]]:
        """Omit the cache, which cannot be pickled."""
        return Tokenizer, (self.apostrophe, self.length_marks, self.has_dotless_i)

    def _split_token(self, token: str) -> list[str]:
        token = normalize_text(token).replace("\u0130", "i")
        token = token.replace("I", "\u0131") if self.has_dotless_i else token
        if token.isascii() and token.isalnum():
            return [token.lower()]
        return [] if orthography.is_marker(token) else list(filter(None, map(self._normalize_word, split_token(token))))

    def _normalize_word(self, word: str) -> str:
        normalized = orthography.normalize_word(word, _JOINERS).replace(APOSTROPHE, self.apostrophe)
        final = word.rstrip("!?")[-1:]
        return normalized + final if normalized and final in self.length_marks else normalized


def split_token(token: str) -> list[str]:
    """Split `token` at punctuation that cannot be part of a word, and around characters of scripts without spaces."""
    words = []
    for index, run in enumerate(_CHARACTER.split(token.translate(_HYPHEN_TABLE))):
        if index % 2:
            words.append(run)
        elif number := _NUMBER.fullmatch(run):
            words.append(number[1])
        else:
            parts = groupby(_SEPARATOR.sub(",", run), _is_word_separator)
            words += ["".join(part) for is_separator, part in parts if not is_separator]
    return words


def _is_word_separator(character: str) -> bool:
    return unicodedata.category(character)[0] in "PZ" and character not in _WORD_PUNCTUATION


def join_words(words: Iterable[str]) -> str:
    """Join `words` with spaces, except between two characters of scripts without spaces."""
    pairs = pairwise(["", *words])
    return "".join(
        word if not previous or (_CHARACTER.match(previous) and _CHARACTER.match(word)) else f" {word}"
        for previous, word in pairs
    )
