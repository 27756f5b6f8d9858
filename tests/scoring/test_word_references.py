"""Punctuation in word references and hypotheses."""

from types import SimpleNamespace

from sslkd.io.atomic import write_lines
from sslkd.scoring.words import WordSet, strip_punctuation


def test_references_lose_only_punctuation_that_the_vocabulary_lacks():
    tokens = ["Tree:", "-", "ma:", "$ams", "unknown"]
    assert strip_punctuation(tokens, {"tree", "ma", "ma:"}) == ["tree", "ma:", "$ams", "unknown"]


def test_compound_is_split_only_if_the_vocabulary_has_all_of_its_parts():
    tokens = ["well-read", "well,read", "well-known", "[well-read]"]
    assert strip_punctuation(tokens, {"well", "read"}) == ["well", "read", "well", "read", "well-known", "[well-read]"]


def test_sentence_punctuation_in_hypotheses_is_not_an_error(tmp_path):
    write_lines(tmp_path / "utt2spk", ["u s"])
    write_lines(tmp_path / "text", ["u the tree, grows $ms"])
    reader = SimpleNamespace(table={"u"}, words=["The", "tree", "grows.", "$ms", "ms"])
    errors = WordSet(tmp_path, [reader], "").count_errors({"u": ["The", "tree", "grows.", "ms"]}, ["u"])
    assert (errors.errors, errors.substitutions) == (1, 1)
