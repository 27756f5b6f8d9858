"""Preparing a corpus keeps the user's files in DATA, and the user's edits."""

from pathlib import Path

import pytest

from sslkd.io.manifest import MANIFEST
from tests.corpora.test_timit import get_standard_path, make_tree
from tests.support import read_file_lines, read_tree

TIMIT = ["prepare-timit", "--allow-partial", "timit", "data"]
LIBRISPEECH = ["prepare-librispeech", "librispeech", "data"]


@pytest.fixture(autouse=True)
def write_corpora(cli, tmp_path):
    make_tree(tmp_path / "timit", get_standard_path, speakers={"train": ["mxaa7"]})
    (chapter := Path("librispeech/train-clean-5/1/2")).mkdir(parents=True)
    (chapter / "1-2-0000.flac").touch()
    (chapter / "1-2.trans.txt").write_text("1-2-0000 AB\n")
    Path("librispeech/librispeech-lexicon.txt").write_text("AB A1 B\n")
    Path("data").mkdir()


@pytest.mark.parametrize("is_edit", [False, True])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        (TIMIT, "classes.txt"),
        (TIMIT, "score_map.txt"),
        (TIMIT, "corpus.txt"),
        (LIBRISPEECH, "lexicon.txt"),
        (LIBRISPEECH, "train/text"),
    ],
)
def test_user_file_is_kept(cli, command, name, is_edit):
    if is_edit:
        cli(*command)
    (path := Path("data", name)).parent.mkdir(exist_ok=True)
    path.write_text("user 0\n")
    assert f"data/{name}: was {'edited' if is_edit else 'not written'}" in cli.expect_error(*command)
    assert read_file_lines(path) == ["user 0"]


def test_own_lexicon_is_updated(cli):
    cli(*LIBRISPEECH)
    Path("librispeech/librispeech-lexicon.txt").write_text("AB A1 P\n")
    cli(*LIBRISPEECH)
    assert read_file_lines("data/lexicon.txt") == ["AB A P"]


@pytest.mark.parametrize("command", [TIMIT, LIBRISPEECH])
def test_rerun_over_files_that_no_manifest_lists(cli, command):
    cli(*command)
    expected = read_tree("data/train")
    Path("data", MANIFEST).unlink()
    cli(*command)
    assert read_tree("data/train") == expected
