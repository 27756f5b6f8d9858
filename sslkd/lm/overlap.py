"""Finds transcripts in a language model's text, whatever their letter case, punctuation and line breaks."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sslkd.lm.text import START
from sslkd.lm.trie import ABSENT, Trie

# A transcript of at least this many words is matched by each of its n-grams of this order, even across line breaks.
# A shorter one is matched whole, within a line.
MATCH_ORDER = 8
_BATCH_TOKENS = 1 << 20
_APOSTROPHES = "'`\u00b4\u2018\u2019\u02bc"
_NON_SPEECH_TAG = re.compile(r"<[^\s<>]*>|\[[^\s\[\]]*\]")


class _CharacterMap(dict[int, str | None]):
    """For `str.translate`: deletes apostrophes and format characters, and turns other punctuation into spaces."""

    def __missing__(self, code: int) -> str | None:
        category = unicodedata.category(character := chr(code))
        if character in _APOSTROPHES or category == "Cf":
            self[code] = None
        else:
            self[code] = character if category[0] in "LMN" or character == "\n" else " "
        return self[code]


_CHARACTER_MAP = _CharacterMap()


def normalize_lines(text: str) -> list[str]:
    """Return each line of `text` in lower case, without punctuation or tags such as <unk> and [noise]."""
    return _NON_SPEECH_TAG.sub(" ", text).casefold().translate(_CHARACTER_MAP).split("\n")


class TokenizedLines(NamedTuple):
    """Lines of text as one array of word ids."""

    word_ids: np.ndarray
    offsets: np.ndarray
    """Line i is word_ids[offsets[i] : offsets[i + 1]]."""

    @classmethod
    def from_lines(cls, lines: Iterable[str], get_word_id: Callable[[str], int]) -> "TokenizedLines":
        """Tokenize normalized `lines`."""
        word_ids, offsets = array("i"), array("q", [0])
        for line in lines:
            word_ids.extend(map(get_word_id, line.split()))
            offsets.append(len(word_ids))
        return cls(np.frombuffer(word_ids, np.int32), np.frombuffer(offsets, np.int64))

    def find_lines(self, token_indices: np.ndarray) -> np.ndarray:
        """Return the index of the line that holds each token."""
        return np.searchsorted(self.offsets, token_indices, "right") - 1


class Matches(NamedTuple):
    """Occurrences in the text of the transcripts' n-grams of one order."""

    order: int
    nodes: np.ndarray
    ends: np.ndarray
    """The index of each occurrence's last token."""
    is_full_line: np.ndarray


class TranscriptIndex:
    """An index of patterns: each short transcript, and each MATCH_ORDER-gram of the others."""

    def __init__(self, transcripts: TokenizedLines, vocabulary_size: int) -> None:
        """Index `transcripts`, which are non-empty and have only word ids above START."""
        self.lengths = np.diff(transcripts.offsets)
        stream = np.insert(transcripts.word_ids.astype(np.int64), transcripts.offsets[:-1], START)
        self.trie, _ = Trie.count_ngrams(stream, vocabulary_size, MATCH_ORDER)
        transcript_indices = np.cumsum(stream == START) - 1
        positions = np.arange(len(stream)) - np.flatnonzero(stream == START)[transcript_indices]
        orders = np.minimum(self.lengths, MATCH_ORDER)[transcript_indices]
        self._ends = np.flatnonzero(positions >= orders)
        self.pattern_orders, self.pattern_transcripts = orders[self._ends], transcript_indices[self._ends]
        ending_nodes = self.trie.find_ending_ngrams(stream)
        self._unigrams, self._bigrams = ending_nodes[:2]
        self.pattern_nodes = np.choose(self.pattern_orders - 1, [nodes[self._ends] for nodes in ending_nodes])

    def iterate_matches(self, text: TokenizedLines) -> Iterator[Matches]:
        """Yield all occurrences in `text` of the transcripts' n-grams, in batches."""
        for start in range(0, len(text.word_ids), _BATCH_TOKENS):
            context_start = max(0, start - MATCH_ORDER + 1)
            stream = np.append(ABSENT, text.word_ids[context_start : start + _BATCH_TOKENS])
            for order, nodes in enumerate(self.trie.find_ending_ngrams(stream), 1):
                nodes = nodes[1 + start - context_start :]
                ends = start + np.flatnonzero(nodes != ABSENT)
                lines = text.find_lines(ends)
                is_in_line = ends - order + 1 >= text.offsets[lines]
                is_full_line = is_in_line & (text.offsets[lines + 1] - text.offsets[lines] == order)
                is_match = is_in_line | (order == MATCH_ORDER)
                yield Matches(order, nodes[ends - start][is_match], ends[is_match], is_full_line[is_match])

    def count_matches(self, text: TokenizedLines) -> np.ndarray:
        """Return the number of occurrences in `text` of each node of the trie."""
        counts = np.zeros(len(self.trie.keys), np.int64)
        for matches in self.iterate_matches(text):
            np.add.at(counts, matches.nodes, 1)
        return counts

    def estimate_chance_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return each pattern's expected count, under a bigram model of the text without that pattern's matches."""
        match_counts = counts[self.pattern_nodes]
        expected_counts = np.maximum(counts[self._unigrams[self._ends - self.pattern_orders + 1]] - match_counts, 0.0)
        for distance in range(MATCH_ORDER - 1):
            indices = np.flatnonzero(self.pattern_orders > distance + 1)
            ends = self._ends[indices] - distance
            bigram_counts = np.maximum(counts[self._bigrams[ends]] - match_counts[indices], 0)
            context_counts = np.maximum(counts[self._unigrams[ends - 1]] - match_counts[indices], 1)
            expected_counts[indices] *= bigram_counts / context_counts
        return expected_counts

    def count_covered_words(self, is_matched: np.ndarray) -> np.ndarray:
        """Return, for each transcript, the number of its words that lie in a pattern for which `is_matched` is true."""
        ends = self._ends[is_matched]
        new_word_counts = np.minimum(np.diff(ends, prepend=0), self.pattern_orders[is_matched])
        return np.bincount(self.pattern_transcripts[is_matched], new_word_counts, len(self.lengths))
