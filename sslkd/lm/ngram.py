"""A back-off n-gram model of words, and its estimation by modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from sslkd.errors import UserError
from sslkd.lm.counting import count_ngrams
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import END, START, UNKNOWN, encode_sentences, encode_with_vocabulary
from sslkd.lm.trie import ABSENT, Trie, unpack_parents

# ARPA files write a probability of 0 as 10^-99.
LOG_ZERO = -99 * np.log(10)
# Lower values also stand for a probability of 0: CMUCLMTK rescales 10^-99 to values such as 10^-98.9.
MIN_LOG_PROB = -90 * np.log(10)
_SENTENCE_BATCH_SIZE = 20_000
_FALLBACK_DISCOUNTS = (0, 0.5, 1, 1.5)


def make_word_lookup(words: Sequence[str]) -> Callable[[str], int]:
    """Return a function from a word to its index in `words`, or to that of a case-insensitive match, or to ABSENT."""
    exact_ids = {word: word_id for word_id, word in enumerate(words)}
    casefolded_ids = {word.casefold(): word_id for word, word_id in reversed(exact_ids.items())}
    return cache(lambda word: exact_ids[word] if word in exact_ids else casefolded_ids.get(word.casefold(), ABSENT))


class Perplexity(NamedTuple):
    """A text's perplexity. `word_count` includes the out-of-vocabulary words, and `value` excludes them."""

    value: float
    word_count: int
    oov_count: int

    def __str__(self) -> str:
        return f"%PERPLEXITY {self.value:.2f} [ {self.word_count} words, {self.oov_count} unknown and left out ]"


@dataclass(frozen=True)
class NgramModel:
    """A back-off model. `log_probs` and `backoffs` [node] are natural logarithms."""

    words: list[str]
    trie: Trie
    log_probs: np.ndarray
    backoffs: np.ndarray

    @cached_property
    def word_to_id(self) -> Callable[[str], int]:
        """A function from a word to its id, or to ABSENT."""
        return make_word_lookup(self.words)

    @cached_property
    def unknown_log_prob(self) -> float:
        """The log-probability of an out-of-vocabulary word, which is that of the rarest unigram."""
        unigram_log_probs = self.log_probs[self.trie.get_order_slice(1)]
        return float(unigram_log_probs[unigram_log_probs > LOG_ZERO].min())

    def score_words(self, stream: np.ndarray) -> np.ndarray:
        """Return the natural-log probability of each word id of `stream` [token], which is 0 for START."""
        ending_nodes = self.trie.find_ending_ngrams(stream)
        scores = np.where(stream == ABSENT, self.unknown_log_prob, self.log_probs[ending_nodes[0]])
        for lower_order_nodes, nodes in pairwise(ending_nodes):
            contexts = np.roll(lower_order_nodes, 1)
            backed_off_scores = scores + np.where(contexts == ABSENT, 0, self.backoffs[contexts])
            scores = np.where(nodes == ABSENT, backed_off_scores, self.log_probs[nodes])
        return np.where(stream == START, 0, scores)

    def compute_perplexity(self, sentences: Iterable[Sequence[str]], source: str) -> Perplexity:
        """Compute the perplexity over </s> and the words of non-zero probability, as SRILM does."""
        remaining, log_prob, counts = iter(sentences), 0.0, np.zeros(5, int)
        while len(stream := encode_sentences(islice(remaining, _SENTENCE_BATCH_SIZE), self.word_to_id)):
            scores = self.score_words(stream)
            stream[(stream > END) & (scores < MIN_LOG_PROB)] = ABSENT
            log_prob += scores[stream > START].sum()
            counts += np.bincount(np.minimum(stream, UNKNOWN + 1) - ABSENT, minlength=5)
        oov_count, _, sentence_count, unk_token_count, in_vocabulary_count = counts.tolist()
        if not in_vocabulary_count:
            raise UserError(f"{source}: none of its words is in the language model's vocabulary")
        scored_count = unk_token_count + in_vocabulary_count
        perplexity = float(np.exp(-log_prob / (scored_count + sentence_count)))
        return Perplexity(perplexity, scored_count + oov_count, oov_count)


def _estimate_discounts(n: np.ndarray) -> np.ndarray:
    """Return the discounts for counts of 0, 1, 2 and more, where `n[k]` n-grams have count k.

    They are Chen and Goodman's (equation 26), or fixed ones if those are invalid.
    """
    if n[1:5].all():
        discounts = np.array([k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)])
        if (discounts > 0).all():
            return np.append(0, discounts)
    return np.array(_FALLBACK_DISCOUNTS)


def estimate_ngram_model(
    sentences: Iterable[Sequence[str]], options: NgramOptions, open_vocabulary: bool = False
) -> NgramModel:
    """Estimate an interpolated model, moving each pruned n-gram's probability mass to its context's back-off weight.

    With `open_vocabulary`, the unigram <unk> has the Good-Turing probability of all unseen words.
    """
    stream, words = encode_with_vocabulary(sentences)
    trie, counts, context_totals, histograms, singleton_count = count_ngrams(stream, len(words), options)
    del stream
    suffixes = trie.compute_suffix_links()
    probs, backoffs = np.full(len(counts), 1 / (len(words) - 1)), np.ones(len(counts))
    for order, histogram in enumerate(histograms, 1):
        nodes = trie.get_order_slice(order)
        parents, discounts = unpack_parents(trie.keys[nodes]), _estimate_discounts(histogram)
        discounted_probs = (counts[nodes] - discounts[np.minimum(counts[nodes], 3)]) / context_totals[nodes]
        np.subtract.at(backoffs, parents, discounted_probs)
        probs[nodes] = discounted_probs + backoffs[parents] * probs[suffixes[nodes]]
        if open_vocabulary and order == 1:
            unseen_mass = (singleton_count + 1) / (counts[nodes].sum() + 3)
            probs[nodes] *= 1 - unseen_mass
            probs[UNKNOWN + 1] += unseen_mass
    log_probs = np.log(probs, out=probs)
    log_probs[START + 1] = LOG_ZERO
    return NgramModel(words, trie, log_probs, np.log(backoffs, out=backoffs))
