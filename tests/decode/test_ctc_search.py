"""The CTC search, against brute-force enumeration, and its incremental use."""

from collections import defaultdict
from itertools import groupby, pairwise, product

import numpy as np
import pytest
from scipy.special import log_softmax

from sslkd.data.classes import ClassTable
from sslkd.data.ctc_units import BLANK, SPACE, CtcUnits
from sslkd.decode.ctc_decoder import CtcDecoder
from sslkd.decode.ctc_graph import CtcGraph, estimate_spelling_model
from sslkd.decode.ctc_options import CtcSearchOptions
from sslkd.decode.ctc_search import CtcWeights
from sslkd.errors import UserError
from sslkd.lm.ngram import estimate_ngram_model
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import END, START, UNKNOWN

CLASSES = ClassTable(("<blank>", "<space>", "a", "b"))
LETTERS = CtcUnits(CLASSES)
PHONES = CtcUnits(CLASSES, pronunciations={"a": ["a", "b a"], "ab": ["a b"], "abb": ["a b"], "bab": ["b", "a a"]})
WORDS = list(PHONES.pronunciations)
MODEL = estimate_ngram_model(np.random.default_rng(0).choice(WORDS, (6, 2)).tolist(), NgramOptions(3, 1), True)
WEIGHTS, LOG_PRIORS = CtcWeights(1.3, 0.7, 0.9, -0.8, 0.5, 0.4, 0.5), np.array([0, 0, 0.6, -0.4])
FRAME_COUNT = 6


def make_posteriors(text, units=LETTERS, peak=12.0):
    """A frame for each character of `text`, in which '.' is blank."""
    columns = [{".": BLANK, " ": SPACE}[item] if item in ". " else units.classes.get_column(item) for item in text]
    return log_softmax(peak * np.eye(len(units.classes))[columns], axis=1)


def score_word_sequence(words):
    spelling_model, unit_ids = estimate_spelling_model([LETTERS.spell_word(word) for word in WORDS], len(CLASSES), 3)
    word_ids = [max(MODEL.word_to_id(word), UNKNOWN) for word in words]
    score = WEIGHTS.lm_weight * MODEL.score_words(np.array([START, *word_ids, END])).sum()
    for word in (word for word in words if word not in WORDS):
        log_prob = spelling_model.score_words(np.array([START, *unit_ids[LETTERS.spell_word(word)], END])).sum()
        score += WEIGHTS.spelling_weight * log_prob - WEIGHTS.unknown_penalty
    return score + WEIGHTS.word_bonus * len(words)


@pytest.mark.parametrize("units", [LETTERS, PHONES], ids=["open", "closed"])
def test_search_finds_the_best_of_all_word_sequences(units):
    paths, path_indices = np.array(list(product(range(len(CLASSES)), repeat=FRAME_COUNT))), defaultdict(list)
    for index, path in enumerate(paths.tolist()):
        path_indices[tuple("".join(["", " ", "a", "b"][unit] for unit, _ in groupby(path)).split())].append(index)

    def list_homophones(spelling):
        return [word for word in WORDS if " ".join(spelling) in units.pronunciations[word]]

    hypotheses = [
        (list(words), score_word_sequence(words), indices)
        for spellings, indices in path_indices.items()
        for words in (product(*map(list_homophones, spellings)) if units.has_lexicon else [spellings])
    ]
    decoder = CtcDecoder(
        CtcGraph.build(units, MODEL, 3), 0.02, WEIGHTS, LOG_PRIORS, options=CtcSearchOptions(60, 500, 1)
    )
    biases = -WEIGHTS.prior_weight * LOG_PRIORS - WEIGHTS.blank_penalty * (np.arange(len(CLASSES)) == BLANK)
    results, regrets = set(), []
    for rows in log_softmax(np.random.default_rng(1).normal(0, 3, (40, FRAME_COUNT, len(CLASSES))), axis=2):
        rows[0, 2:] += rows[0].max() + 0.1 - rows[0, 2:].max()  # the greedy path starts with a letter, not a pause
        rows = log_softmax(rows, axis=1)
        path_probs = np.exp((rows / WEIGHTS.temperature + biases)[np.arange(FRAME_COUNT), paths].sum(axis=1))
        scores = np.array([score + np.log(path_probs[indices].sum()) for _, score, indices in hypotheses])
        actual = [word.word for word in decoder.decode_utterance(rows)]
        regrets.append(scores.max() - scores[[words == actual for words, _, _ in hypotheses]].max())
        results.update(actual)
    # Recombination can drop some alignments of a hypothesis that would later have won by a small margin.
    assert np.count_nonzero(regrets) <= 2 and max(regrets) < 0.3
    assert {"ab", "abb"} & results and bool(results - {*WORDS}) != units.has_lexicon


@pytest.fixture(scope="module")
def decoder():
    return CtcDecoder(CtcGraph.build(LETTERS, MODEL, 3), 0.02, options=CtcSearchOptions(max_active=20))


def test_result_does_not_depend_on_chunks_or_on_intermediate_results(decoder):
    random = np.random.default_rng(0)
    rows = log_softmax(random.normal(0, 4, (3000, len(CLASSES))), axis=1)
    search = decoder.start_utterance()
    initial_records = search.records
    for chunk in np.split(rows, np.sort(random.integers(0, len(rows), 30))):
        search.advance_frames(chunk)
        search.finalize_words()
    assert search.records is not initial_records
    words = search.finalize_words()
    assert len(words) > 100 and words == decoder.decode_utterance(rows)
    assert all(left.start < left.end <= right.start for left, right in pairwise(words))


def test_words_extend_to_their_neighbors_but_not_through_pauses(decoder):
    search = decoder.start_utterance()
    search.advance_frames(make_posteriors(f".....a.b. ..b.a.b.{'.' * 40} bb.b", peak=30))
    assert (search.get_partial_words(), search.trailing_blank_frames) == (["ab", "bab", "bb"], 0)
    search.advance_frames(make_posteriors(".. ", peak=30))
    assert search.trailing_blank_frames == 3
    assert [word[:3] for word in search.finalize_words()] == [("ab", 0.06, 0.2), ("bab", 0.2, 0.44), ("bb", 1.14, 1.32)]


def test_only_the_ambiguous_word_has_a_low_confidence(decoder):
    rows = make_posteriors("a.b. b.a.b. a.b. a.b.", peak=25)
    clear = [word.confidence for word in decoder.decode_utterance(rows)]
    rows[7] = np.log([0.3, 1e-9, 0.4, 0.3])
    ambiguous = [word.confidence for word in decoder.decode_utterance(rows)]
    assert np.argmax(np.subtract(clear, ambiguous)) == 1 and clear[1] > ambiguous[1] + 0.05


def test_long_uncertain_silence_has_no_words_and_constant_memory(decoder):
    search = decoder.start_utterance()
    initial_size = len(search.records)
    silence = np.log(np.tile([0.94, 0.02, 0.02, 0.02], (15_000, 1)))
    search.advance_frames(silence)
    assert search.finalize_words() == [] and search.trailing_blank_frames == len(silence)
    search.advance_frames(np.vstack([make_posteriors(" a.b. a.b. " + "." * 20, peak=30), silence]))
    assert search.finalize_text() == ["ab", "ab"] and len(search.records) < 1.2 * initial_size


def test_invalid_posteriors_stay_in_bounds(decoder):
    rows = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 0, -1], (200, len(CLASSES)))
    assert all(0 <= word.confidence <= 1 for word in decoder.decode_utterance(rows))
    assert decoder.decode_utterance(np.zeros((0, 0))) == []
    with pytest.raises(UserError, match="4 units"):
        decoder.decode_utterance(rows[:, :3])
