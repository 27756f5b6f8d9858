"""Kneser-Ney estimation, perplexity, and invalid input."""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from sslkd.lm.arpa import read_arpa, write_arpa
from sslkd.lm.ngram import estimate_ngram_model
from sslkd.lm.options import NgramOptions
from sslkd.lm.text import START, encode_sentences

ARPA = "\\data\\\nngram 1=4\nngram 2=2\n\n\\1-grams:\n-99 <s> -0.5\n-0.6 </s>\n-0.4 a -0.2\n-0.7 ü\n\n"
ARPA += "\\2-grams:\n-0.1 <s> a\n-0.3 a ü\n\n\\end\\\n"


def generate_sentences(count=300):
    generator = np.random.default_rng(0)
    return [[f"w{min(rank, 40)}" for rank in generator.zipf(1.4, generator.integers(1, 8))] for _ in range(count)]


def make_reference_kneser_ney(sentences, order):
    """Return a function from an n-gram to its probability, by a direct implementation of Chen and Goodman."""
    raw_counts = Counter(
        tokens[start : start + length]
        for tokens in (("<s>", *words, "</s>") for words in sentences)
        for length in range(1, order + 1)
        for start in range(len(tokens) - length + 1)
    )
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts)
    counts = {
        ngram: count if len(ngram) == order or ngram[0] == "<s>" else continuation_counts[ngram]
        for ngram, count in raw_counts.items()
    }
    del counts[("<s>",)]

    def compute_probability(ngram):
        if not ngram:
            return 1 / (sum(len(other) == 1 for other in counts) + 1)
        n = Counter(count for other, count in counts.items() if len(other) == len(ngram))
        discounts = [0, 0.5, 1, 1.5]
        if all(n[k] for k in range(1, 5)):
            estimates = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
            discounts = [0, *estimates] if min(estimates) > 0 else discounts
        if not (sibling_counts := [count for other, count in counts.items() if other[:-1] == ngram[:-1]]):
            return compute_probability(ngram[1:])
        count, total_discount = counts.get(ngram, 0), sum(discounts[min(count, 3)] for count in sibling_counts)
        discounted_count = count - discounts[min(count, 3)]
        return (discounted_count + total_discount * compute_probability(ngram[1:])) / sum(sibling_counts)

    return compute_probability


@pytest.mark.parametrize("order", [1, 2, 4])
def test_probabilities_match_reference_kneser_ney(order):
    sentences = generate_sentences(120)
    model = estimate_ngram_model(sentences, NgramOptions(order, 1))
    compute_probability = make_reference_kneser_ney(sentences, order)
    for words in (sentences[3], ["w2", "w1", "w1", "w40", "w3"]):
        tokens = ("<s>", *words, "</s>")
        expected = [compute_probability(tokens[max(0, end - order) : end]) for end in range(2, len(tokens) + 1)]
        assert np.exp(model.score_words(encode_sentences([words], model.word_to_id))[1:]) == pytest.approx(expected)


def test_pruned_model_is_normalized_after_an_arpa_round_trip(tmp_path):
    original = estimate_ngram_model(generate_sentences(), NgramOptions())
    write_arpa(original, tmp_path / "lm.arpa.gz")
    model = read_arpa(tmp_path / "lm.arpa.gz")
    assert model.log_probs[1:] == pytest.approx(original.log_probs[1:], abs=1e-5) and model.trie.order == 4
    for history in ([], ["w1"], ["w1", "w1", "w1"], ["w40", "w7"]):
        prefix = [START, *map(model.word_to_id, history)]
        log_probs = [model.score_words(np.array([*prefix, word_id]))[-1] for word_id in range(1, len(model.words))]
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-4)


def test_perplexity_ignores_bom_crlf_tabs_case_and_unicode_form(cli):
    Path("lm.arpa").write_text("\ufeffmade by hand\r\n" + ARPA.replace(" ", "\t").replace("\n", "\r\n"))
    Path("text").write_text("A u\u0308\n\n<s> ü zebra </s>\n")
    expected = 10 ** ((0.1 + 0.3 + 0.6 + 0.5 + 0.7 + 0.6) / 5)
    output = cli("compute-perplexity", "lm.arpa", "text").out
    assert output.startswith(f"%PERPLEXITY {expected:.2f} [ 4 words, 1 unknown")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", "not an ARPA file"),
        ("\\end\\\n", "", "may be truncated"),
        ("2=2", "2=99999999999", "exceeds the limits"),
        ("-0.3 a ü", "nan a ü", "lm.arpa:13: expected"),
        ("-0.3 a ü", "-0.3 a ü inf", "lm.arpa:13: expected"),
        ("2=2", "2=2\nngram 3=1", "expected '\\3-grams:'"),
        ("2=2", "2=two", "lm.arpa:3: expected 'ngram"),
        ("\\data\\", "iARPA\n\n\\data\\", "compile-lm"),
        ("\n-0.", "\n0.", "base-10 logarithms"),
    ],
)
def test_invalid_arpa_files_are_refused(cli, old, new, message):
    Path("lm.arpa").write_text(ARPA.replace(old, new))
    assert message in cli.expect_error("compute-perplexity", "lm.arpa", "lm.arpa")


def test_empty_and_truncated_text_is_refused(cli):
    Path("empty").write_text("\n")
    Path("cut.gz").write_bytes(gzip.compress(b"a b\n" * 99)[:-9])
    assert "no words" in cli.expect_error("train-lm", "empty", "lm")
    assert "truncated or invalid gzip" in cli.expect_error("train-lm", "cut.gz", "lm")
