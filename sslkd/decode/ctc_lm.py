"""The CTC decoder's word model: a mixture of transcripts, other text or an ARPA file, and a word list."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.ctc_units import SPACE, CtcUnits
from sslkd.data.lexicon import read_text
from sslkd.decode.ctc_graph import CtcGraph
from sslkd.decode.ctc_options import CtcGraphOptions
from sslkd.errors import UserError
from sslkd.io.atomic import create_atomic_directory
from sslkd.lm.arpa import read_arpa
from sslkd.lm.interpolation import interpolate_models
from sslkd.lm.ngram import LOG_ZERO, NgramModel, estimate_ngram_model
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import SPECIAL_TOKENS, START, UNKNOWN, encode_sentences, read_sentences
from sslkd.lm.trie import ABSENT, Trie

log = logging.getLogger(__name__)

_FOLD_COUNT = 4
_CANDIDATE_WEIGHTS = np.linspace(0.1, 0.9, 17)
_RARE_WORD_WEIGHT = 0.3
_WORD_ORDER, _CHARACTER_ORDER = 3, 5
# Most ARPA files give <unk> a negligible probability, or none.
_ARPA_UNKNOWN_PROB = 0.02
_MIN_WORD_LIST_WEIGHT, _MAX_WORD_LIST_WEIGHT = 0.005, 0.3


class TextSources(NamedTuple):
    """The files of a word model. `transcripts` are Kaldi `text` files."""

    transcripts: Sequence[Path] = ()
    lm_text: Path | None = None
    arpa: Path | None = None
    word_list: Path | None = None


def _tokenize_sentences(units: CtcUnits, sentences: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    return filter(None, map(units.tokenize_text, map(" ".join, sentences)))


def _estimate_model(sentences: Iterable[Sequence[str]], order: int, min_count: int = 1) -> NgramModel:
    return estimate_ngram_model(sentences, NgramOptions(order, min_count), open_vocabulary=True)


def _estimate_transcript_model(transcripts: list[list[str]], order: int) -> NgramModel:
    """Return a model in which <unk> also has the left and right contexts of the words that occur once."""
    counts, unknown = Counter(chain.from_iterable(transcripts)), SPECIAL_TOKENS[UNKNOWN]
    masked = ([word if counts[word] > 1 else unknown for word in words] for words in transcripts)
    models = _estimate_model(transcripts, order), _estimate_model(masked, min(order, 2))
    return interpolate_models(models, (1 - _RARE_WORD_WEIGHT, _RARE_WORD_WEIGHT))


def _select_order(units: CtcUnits) -> int:
    """Return a higher order if most letters belong to a script in which each character is a word."""
    letters = units.classes.symbols[SPACE + 1 :]
    is_character_level = 2 * sum(len(units.tokenize_text(letter * 2)) == 2 for letter in letters) > len(letters)
    return _CHARACTER_ORDER if is_character_level else _WORD_ORDER


def _build_uniform_model(words: Sequence[str]) -> NgramModel:
    vocabulary = list(dict.fromkeys([*SPECIAL_TOKENS, *words]))
    log_probs = np.full(len(vocabulary) + 1, -np.log(len(words)))
    log_probs[: len(SPECIAL_TOKENS) + 1] = LOG_ZERO
    if SPECIAL_TOKENS[UNKNOWN] in words:
        log_probs[UNKNOWN + 1] = -np.log(len(words))
    return NgramModel(vocabulary, Trie.from_vocabulary_size(len(vocabulary)), log_probs, np.zeros(len(log_probs)))


def _normalize_vocabulary(model: NgramModel, units: CtcUnits) -> NgramModel:
    """Give each word its normalized spelling, unless a word has that already or is a more probable variant."""
    words, used_words = list(model.words), set(model.words)
    for word_id in np.argsort(-model.log_probs[model.trie.get_order_slice(1)], kind="stable").tolist():
        tokens = units.tokenize_text(words[word_id])
        if word_id > UNKNOWN and len(tokens) == 1 and tokens[0] not in used_words:
            words[word_id] = tokens[0]
            used_words.add(tokens[0])
    return dataclasses.replace(model, words=words)


def _compute_word_probs(model: NgramModel, sentences: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the probability of each word and sentence end, which is 0 outside the vocabulary."""
    stream = encode_sentences(sentences, model.word_to_id)
    return np.where(stream == ABSENT, 0, np.exp(model.score_words(stream)))[stream != START]


def _select_transcript_weight(transcripts: list[list[str]], other_model: NgramModel, order: int) -> float:
    """Return the weight of the transcripts' model that maximizes their cross-validated likelihood."""
    if len(transcripts) < _FOLD_COUNT:
        return float(_CANDIDATE_WEIGHTS[0])
    # Folds are contiguous, because neighboring sentences share a topic that new speech does not.
    bounds = [len(transcripts) * fold // _FOLD_COUNT for fold in range(_FOLD_COUNT + 1)]
    held_out_probs = [
        _compute_word_probs(_estimate_model(transcripts[:start] + transcripts[stop:], order), transcripts[start:stop])
        for start, stop in pairwise(bounds)
    ]
    probs = np.array([np.concatenate(held_out_probs), _compute_word_probs(other_model, transcripts)])
    weights = np.column_stack([_CANDIDATE_WEIGHTS, 1 - _CANDIDATE_WEIGHTS])
    return float(_CANDIDATE_WEIGHTS[np.log(weights @ probs[:, probs.any(axis=0)]).sum(axis=1).argmax()])


def build_word_model(units: CtcUnits, sources: TextSources, order: int, min_count: int = 1) -> NgramModel:
    """Return the mixture of the models of `sources`, in which <unk> stands for all other words."""
    components: list[tuple[NgramModel, float]] = []

    def add_component(model: NgramModel, weight: float) -> None:
        components[:] = [(other_model, other_weight * (1 - weight)) for other_model, other_weight in components]
        components.append((model, weight if components else 1))

    if sources.arpa:
        add_component(_normalize_vocabulary(read_arpa(sources.arpa), units), 1)
    if sources.lm_text:
        sentences = _tokenize_sentences(units, read_sentences(sources.lm_text))
        if not (first_sentence := next(sentences, None)):
            raise UserError(f"{sources.lm_text}: has only punctuation and markers; expected sentences")
        add_component(_estimate_model(chain([first_sentence], sentences), order, min_count), 0.5)
    elif sources.arpa:
        add_component(_build_uniform_model([SPECIAL_TOKENS[UNKNOWN]]), _ARPA_UNKNOWN_PROB)
    lines = (tokens for path in sources.transcripts for tokens in read_text(path).values())
    if transcripts := list(_tokenize_sentences(units, lines)):
        weight = _select_transcript_weight(transcripts, components[0][0], order) if components else 1
        log.info("the %d transcripts have interpolation weight %.2f", len(transcripts), weight)
        add_component(_estimate_transcript_model(transcripts, order), weight)

    listed_words = list(units.pronunciations)
    if sources.word_list:
        listed_words += chain.from_iterable(_tokenize_sentences(units, read_sentences(sources.word_list)))
    known_words = {word for model, _ in components for word in model.words}
    if new_words := [word for word in dict.fromkeys(listed_words) if word not in known_words]:
        unknown_prob = sum(weight * np.exp(model.log_probs[UNKNOWN + 1]) for model, weight in components)
        weight = np.clip(unknown_prob / 2, _MIN_WORD_LIST_WEIGHT, _MAX_WORD_LIST_WEIGHT)
        add_component(_build_uniform_model(new_words), float(weight))
    if not components:
        raise UserError("there are no words for a language model; give --transcripts, --lm-text, --arpa or --word-list")
    return interpolate_models(*zip(*components, strict=True)) if len(components) > 1 else components[0][0]


def make_ctc_graph(units: CtcUnits, sources: TextSources, options: CtcGraphOptions, output_directory: Path) -> None:
    """Write the graph of `sources`, and a copy of `units`, to `output_directory`."""
    model = build_word_model(units, sources, options.order or _select_order(units), options.min_count)
    graph = CtcGraph.build(units, model, options.spelling_order)
    with create_atomic_directory(output_directory) as staging:
        units.write(staging)
        graph.write(staging)
    word_count, spelled_count = (len(words) - len(SPECIAL_TOKENS) for words in (model.words, graph.words))
    log.info("%d n-grams; the units spell %d of the %d words", len(model.log_probs) - 1, spelled_count, word_count)
