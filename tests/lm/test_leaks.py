"""Held-out transcripts in a language model's text."""

import gzip
import random
import textwrap
from pathlib import Path

import pytest

from sslkd.lm import overlap
from tests.support import read_file_lines


def generate_sentences(count, seed, min_length=5, max_length=20):
    generator = random.Random(seed)
    vocabulary = [f"w\u00e9{index}" for index in range(500)] + ["don't"]
    weights = [1 / rank for rank in range(len(vocabulary), 0, -1)]
    lengths = [generator.randint(min_length, max_length) for _ in range(count)]
    return [" ".join(generator.choices(vocabulary, weights, k=length)) for length in lengths]


CLEAN_TEXT, DEV_TEXT = generate_sentences(300, 0), generate_sentences(20, 1)


def write_set(name, transcripts):
    Path(name).mkdir()
    Path(name, "text").write_text("".join(f"u{index} {text}\n" for index, text in enumerate(transcripts)))


def filter_text(cli, text, *flags, dev_text=DEV_TEXT):
    write_set("dev", dev_text)
    Path("lm_text.txt").write_text("".join(f"{line}\n" for line in text))
    messages = cli("filter-lm-text", "--exclude=dev", *flags, "lm_text.txt", "filtered.txt").err
    return read_file_lines("filtered.txt"), messages


@pytest.mark.parametrize(
    "leaked_lines",
    [
        DEV_TEXT,
        DEV_TEXT * 3,
        DEV_TEXT[:5],
        [line.upper().replace("\u00c9", "E\u0301") for line in DEV_TEXT],
        [
            f'<s> "{line.replace(" ", ", ", 1).replace(" ", "\u2014")}!" </s>'.replace("'", "\u2019")
            for line in DEV_TEXT
        ],
        [f"u{index} he said {line} [noise] and left" for index, line in enumerate(DEV_TEXT)],
        [" ".join(DEV_TEXT)],
        textwrap.wrap(" ".join(line for line in DEV_TEXT if line.count(" ") > 7), 30),
    ],
    ids=["copy", "repeated", "part", "case", "punctuation", "substring", "paragraph", "wrapped"],
)
def test_leaked_lines_are_removed(cli, monkeypatch, leaked_lines):
    monkeypatch.setattr(overlap, "_BATCH_TOKENS", 97)
    kept_lines, messages = filter_text(cli, [*CLEAN_TEXT[:100], "", *leaked_lines, *CLEAN_TEXT[100:]])
    assert kept_lines == [*CLEAN_TEXT[:100], "", *CLEAN_TEXT[100:]]
    assert "lm_text.txt: holds" in messages and f"{len(leaked_lines)} of its lines" in messages


def test_short_transcripts_are_removed(cli):
    dev_text = generate_sentences(30, 2, 4, 6)
    assert filter_text(cli, CLEAN_TEXT + dev_text, dev_text=dev_text)[0] == CLEAN_TEXT


def test_chance_matches_are_kept(cli):
    common_lines = ["yes", "thank you", "how are you", "I don't know"]
    text = CLEAN_TEXT + common_lines * 5
    assert filter_text(cli, text, dev_text=DEV_TEXT + common_lines * 2) == (text, "")


def test_only_one_copy_of_a_common_phrase_is_removed(cli):
    text = [*CLEAN_TEXT, "yes", "yes", "oh yes"]
    assert filter_text(cli, ["yes", *DEV_TEXT, *text], dev_text=[*DEV_TEXT, "Yes."])[0] == text


def test_closed_grammar_is_not_reported_as_a_leak(cli):
    text = [" ".join(f"{number:03}") for number in range(1000)]
    assert filter_text(cli, text, dev_text=text[::37]) == (text, "")


def test_only_transcripts_in_the_budget_are_kept(cli):
    write_set("train", CLEAN_TEXT[:100])
    write_set("labelled", CLEAN_TEXT[:10])
    kept_lines, messages = filter_text(cli, CLEAN_TEXT, "--train=train", "--labelled=labelled")
    assert kept_lines == CLEAN_TEXT[:10] + CLEAN_TEXT[100:]
    assert "90 of the 90 transcripts of train outside the budget" in messages


def test_text_of_only_transcripts_is_refused(cli):
    write_set("dev", DEV_TEXT)
    Path("lm_text.txt.gz").write_bytes(gzip.compress("\r\n".join(DEV_TEXT).encode()))
    assert "lm_text.txt.gz: every line" in cli.expect_error("filter-lm-text", "--exclude=dev", "lm_text.txt.gz", "out")
    message = cli.expect_error("filter-lm-text", "--exclude=missing", "lm_text.txt.gz", "out")
    assert "missing: is not a directory" in message
