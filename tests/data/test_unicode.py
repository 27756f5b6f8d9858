"""Symbols are compared in NFC, ids and paths are not normalized, and only ASCII whitespace separates fields."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sslkd.data.classes import ClassTable, ScoreMap, reconcile_class_tables
from sslkd.data.datadir import DataDir
from sslkd.data.validate import find_problems
from sslkd.io.atomic import write_lines
from sslkd.io.textfile import split_fields
from tests.support import read_file_lines

NFC, NFD = "\u00e3", "a\u0303"


@given(st.text(" \t\na\u00e9\u0085\u00a0\u2003\u2028\u3000"), st.sampled_from([-1, 1]))
def test_split_fields_agrees_with_splitting_bytes(text, maxsplit):
    text = text.rstrip(" \t\n")
    assert split_fields(text, maxsplit) == [field.decode() for field in text.encode().split(None, maxsplit)]


def test_ctm_spellings_are_one_class_and_ids_are_unchanged(cli):
    write_lines(Path("data/train/utt2spk"), [f"{NFD} s"])
    write_lines(Path("data/train/wav.scp"), [f"{NFD} {NFD}.wav"])
    write_lines(Path("data/train/phones.ctm"), [f"{NFD} 1 0 1 {NFC}", f"{NFD} 1 1 1 {NFD}", f"{NFD} 1 2 1 b\u00a0c"])
    cli("list-classes", "data", "classes.txt")
    assert read_file_lines("classes.txt") == ["b\u00a0c 0", f"{NFC} 1"]
    assert DataDir(Path("data/train")).recordings[NFD].source == f"{NFD}.wav"


def test_class_tables_in_nfc_and_nfd_agree():
    table = reconcile_class_tables({"model": ClassTable(("b", NFD)), "labels": ClassTable(("b", NFC))})
    assert table.get_columns([NFD, NFC]) == [1, 1] and NFD in table


def test_stored_table_with_both_spellings_keeps_its_columns_and_scores_as_one_class(tmp_path):
    write_lines(tmp_path / "classes.txt", [f"{NFD} 0", "b 1", f"{NFC} 2"])
    table = ClassTable.read(tmp_path / "classes.txt")
    table.write(tmp_path / "copy.txt")
    assert read_file_lines(tmp_path / "copy.txt") == read_file_lines(tmp_path / "classes.txt")
    assert ScoreMap(None, table).group_indices == [0, 1, 0]


def test_score_map_in_nfd_folds_classes_in_nfc(tmp_path):
    write_lines(tmp_path / "score_map.txt", [f"{NFD} a"])
    score_map = ScoreMap(tmp_path / "score_map.txt", ClassTable(("a", NFC)))
    assert score_map.group_indices == [0, 0] and score_map.fold_symbols([NFC, NFD]) == ["a", "a"]


def test_compute_wer_compares_words_in_nfc(cli):
    write_lines(Path("reference"), [f"u {NFC} 10\u00a0000"])
    write_lines(Path("hypothesis"), [f"u {NFD} 10\u00a0000"])
    assert cli("compute-wer", "reference", "hypothesis").out.startswith("%WER 0.00 [ 0 / 2,")


@pytest.mark.parametrize("separator", ["\u00a0", "\u3000", "\u00a0 "])
def test_non_ascii_space_after_an_id_is_reported(cli, separator):
    write_lines(Path("data/utt2spk"), ["u s"])
    write_lines(Path("data/text"), [f"u{separator}one two"])
    assert "non-ASCII space" in cli.expect_error("compute-wer", "data/text", "data/text")
    assert any("text:1" in problem and "non-ASCII space" in problem for problem in find_problems(Path("data")))
