"""ARPA files as other toolkits write them, against the back-off recursion and Kaldi's arpa2fst."""

import gzip
import math
import random
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from sslkd.lm.arpa import read_arpa
from sslkd.lm.text import encode_sentences, read_sentences

ARPA = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-99 <s> -0.5
-0.7 </s>
-0.65 <unk>
-0.4 a -0.2
-0.7 \u00e9 -0.1

\\2-grams:
-0.1 <s> a
-0.3 a \u00e9
0 \u00e9 </s>

\\end\\
"""
SENTENCES = [["a", "\u00e9"], ["\u00e9", "<unk>", "oov", "a", "a"]]


def compute_scores(path, sentences):
    model = read_arpa(path)
    log_probs = [model.score_words(encode_sentences([words], model.word_to_id)).sum() for words in sentences]
    return np.array(log_probs) / math.log(10)


def generate_entries(order, seed):
    """Return random entries, of which many lack their context or their suffix."""
    generator = random.Random(seed)
    ngrams = {(word,) for word in ("<s>", "</s>", *"abc")}
    for _ in range(12):
        words = ("<s>", *generator.choices("abc", k=order), "</s>")
        spans = product(range(len(words)), range(2, order + 1))
        ngrams |= {words[start : start + length] for start, length in spans if generator.random() < 0.4}
    return {
        ngram: (round(generator.uniform(-2, 0), 3), round(generator.uniform(-1, 0.3), 3)) for ngram in sorted(ngrams)
    }


def write_entries(path, entries):
    orders = range(1, max(map(len, entries)) + 1)
    lines = ["\\data\\", *(f"ngram {order}={sum(len(ngram) == order for ngram in entries)}" for order in orders)]
    for order in orders:
        lines += ["", f"\\{order}-grams:"]
        for ngram, (log_prob, backoff) in reversed(entries.items()):
            if len(ngram) == order:
                lines.append(f"{log_prob}\t{' '.join(ngram)}" + (f"\t{backoff}" if order < orders[-1] else ""))
    path.write_text("\n".join([*lines, "", "\\end\\", ""]))


def compute_backoff_score(entries, ngram):
    if ngram in entries:
        return entries[ngram][0]
    return entries.get(ngram[:-1], (0, 0))[1] + compute_backoff_score(entries, ngram[1:])


@pytest.mark.parametrize("order", [2, 3, 5, 9])
def test_pruned_contexts_follow_the_backoff_recursion(tmp_path, order):
    entries = generate_entries(order, seed=order)
    write_entries(tmp_path / "lm.arpa", entries)
    sentences = [[word for word in ngram if word in "abc"] for ngram in entries]
    expected = [
        sum(compute_backoff_score(entries, padded[max(0, end - order) : end]) for end in range(2, len(padded) + 1))
        for padded in (("<s>", *words, "</s>") for words in sentences)
    ]
    assert compute_scores(tmp_path / "lm.arpa", sentences) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "replacements",
    [
        {"\\data\\": "Data mark: \\data\\\nngram 1=nr\n\\1-grams:\np_1 wd_1 bo_wt_1\n\\end\\\n\n\\data\\"},
        {"ngram 1=5": "# a comment\nngram  1=         5"},
        {"2=3": "2=4"},
        {"2=3": "2=2"},
        {"\n\n": "\n"},
        {"\\end\\\n": "\\end\\"},
        {"\\end\\\n": "\\end\\\ntrailing text\n"},
        {"<s>": "<S>", "</s>": "</S>", "<unk>": "<UNK>", "grams": "GRAMS"},
        {"-99": "-inf"},
        {"-99": "-98.9366"},
        {"-99": "-5.2"},
        {"-99": "0"},
        {"\n0 ": "\n3e-07 "},
        {"\n0 ": "\n0.02 "},
        {"-0.7 </s>\n": ""},
        {"-0.7 </s>": "-99.999 </s> 0.0000"},
        {"-0.1 <s> a": "-0.1 <s> a -0.9"},
        {"-0.1 <s> a": "-1 <s> <s>\n-1 </s> <s>\n-0.1 <s> a"},
        {"-0.1 <s> a": "-0.8 <s> a\n-0.1 <s> a\n-0.9 <s> a"},
        {"-0.4 a": "-0.9 e\u0301 -3\n-2 <UNK>\n-0.4 a"},
        {"2=3": "2=3\nngram 3=0"},
        {"2=3": "2=3\nngram 3=0", "\\end": "\\3-grams:\n\n\\end"},
    ],
)
def test_variants_give_the_same_scores(tmp_path, replacements):
    text = ARPA
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "lm.arpa.gz").write_bytes(gzip.compress(text.encode()))
    expected = [-0.1 - 0.3, -1.2 - 0.75 - 0.7 - 0.4 - 0.6 - 0.9]
    assert compute_scores(tmp_path / "lm.arpa.gz", SENTENCES) == pytest.approx(expected)


def test_missing_unigrams_get_the_lowest_probability(tmp_path, caplog):
    (tmp_path / "lm.arpa").write_text(ARPA.replace("-0.3 a", "-0.05 a b\n-0.3 a").replace("-99 <s> -0.5\n", ""))
    assert compute_scores(tmp_path / "lm.arpa", [["a", "b"], ["b"]]) == pytest.approx([-0.85, -1.4])
    assert "no 1-gram probability for b," in caplog.text and "has 4 2-grams, but its header declares 3" in caplog.text


def test_only_ascii_whitespace_separates_words(tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA.replace("\u00e9", "1\u00a00").replace(" a", " \u3000"))
    (tmp_path / "text").write_text("<S> \u3000 1\u00a00 </S>\n")
    assert compute_scores(tmp_path / "lm.arpa", read_sentences(tmp_path / "text")) == pytest.approx([-0.4])


def test_scores_agree_with_arpa2fst(cli, kaldi):
    entries = generate_entries(3, seed=0)
    entries = {ngram: values for ngram, values in entries.items() if len(ngram) < 3 or ngram[:-1] in entries}
    write_entries(Path("lm.arpa"), entries | {("<s>", "<s>"): (-0.1, -0.2)})
    text = kaldi("arpa2fst --write-symbol-table=words.txt --keep-symbols lm.arpa - | fstprint")
    rows = [line.split() for line in text.splitlines()]
    arcs = {(row[0], row[2]): (row[1], float(row[4]) if row[4:] else 0) for row in rows if len(row) > 2}

    def compute_path_score(words):
        state, cost = rows[0][0], 0
        for word in ("<s>", *words, "</s>"):
            while True:
                label = word if (state, word) in arcs else "<eps>"
                state, arc_cost = arcs[state, label]
                cost += arc_cost
                if label == word:
                    break
        return -cost / math.log(10)

    sentences = list(product("abc", repeat=4))
    expected = list(map(compute_path_score, sentences))
    assert compute_scores(Path("lm.arpa"), sentences) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("entry", ["", "-inf <unk>\n"])
def test_perplexity_excludes_words_of_probability_zero(cli, entry):
    Path("lm.arpa").write_text(ARPA.replace("-0.65 <unk>\n", entry))
    Path("text").write_text("a <UNK>\n")
    assert f"{10 ** ((0.1 + 0.7) / 2):.2f} [ 2 words, 1 unknown" in cli("compute-perplexity", "lm.arpa", "text").out
