"""The phone error rate and the phone bigram on partly labelled utterances."""

import json
from pathlib import Path

import numpy as np
import pytest

from sslkd.data.labels import FrameTiming, split_phones_at_gaps
from sslkd.io.atomic import write_lines
from sslkd.scoring.phones import select_scored_phones
from tests.support import write_table

CLASSES = ["a", "b", "c", "d"]


def parse_labels(text):
    return np.array([CLASSES.index(symbol) if symbol != "-" else -1 for symbol in text], np.int32)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("aaaabbbb", "aaacbbbb", "acb"),
        ("aaaa--------bbbb", "aaaaccccddddbbbb", "ab"),
        ("aaaa--------bbbb", "aaacccccdddddbbb", "ab"),
        ("aaaa--------bbbb", "aaaaaaaaaaaabbbb", "ab"),
        ("aaaa--------aaaa", "aaaaaaaaaaaaaaaa", "aa"),
        ("aaaaaaaa----", "aaaaccccdddd", "ac"),
        ("----aaaa----", "cccccccccccc", "c"),
    ],
)
def test_select_scored_phones(reference, hypothesis, expected):
    bounds = np.flatnonzero(np.diff(parse_labels(hypothesis), prepend=-1, append=-1))
    symbols = [hypothesis[frame] for frame in bounds[:-1]]
    assert "".join(select_scored_phones(symbols, bounds, parse_labels(reference))) == expected


def test_phones_are_split_at_long_gaps_only():
    labels = parse_labels("aaaa" + "-" * 8 + "bbbb" + "-" * 30 + "cccc")
    assert split_phones_at_gaps([0, 0, 1, 3, 2, 2], labels, FrameTiming()) == [[0, 0, 1, 3], [2, 2]]


def test_evaluate_neither_scores_nor_counts_bigrams_across_gaps(cli):
    hypothesis, reference = ("".join(symbol * 15 for symbol in text) for text in ("abdcdcadbd", "ab---ca---"))
    write_table("dev/feats", {"u": np.zeros((len(hypothesis), 1), np.float32)})
    write_table("dev/ali", {"u": parse_labels(reference)}, {"classes": CLASSES})
    write_lines(Path("dev/utt2spk"), ["u s"])
    write_lines(Path("dev/phones.text"), ["u a b c a"])
    log_posteriors = np.log(np.eye(4, dtype=np.float32)[parse_labels(hypothesis)] + np.float32(1e-20))
    posteriors = write_table("post", {"u": log_posteriors}, {"encoding": "log", "classes": CLASSES})
    cli("evaluate", "--posteriors", posteriors, "--dev=dev", "--train-phones=dev/phones.text", "system")
    assert [row["value"] for row in json.loads(Path("system/scores.json").read_text())] == [100, 0]
    after_b = json.loads(Path("system/decoder.json").read_text())["bigram"][1]
    assert after_b[2] == pytest.approx(after_b[1])  # b c is as unseen as b b
