"""The errors that validate-data-dir reports."""

import re
import shutil
from itertools import product

import pytest

from sslkd.data.validate import find_problems
from tests.support import read_file_lines


def append_text(path, text):
    with open(path, "a") as file:
        file.write(text)


def test_all_problems_are_listed_at_once(cli, data):
    assert find_problems(data) == []
    train = data / "train"
    (train / "audio/tr0-00.wav").unlink()
    (train / "audio/tr0-01.wav").write_text("not audio")
    append_text(train / "utt2spk", "tr0-02 again\nsilent tr9\ntoo many fields\n")
    append_text(train / "phones.ctm", "tr0-03 1 x 0.1 a\nunlisted 1 0 0.1 a\n")
    append_text(train / "text", "tr0-04 twice\n")
    messages = "\n".join(find_problems(train))
    expected = [
        "tr0-00.wav",
        "tr0-01.wav",
        "duplicate key 'tr0-02'",
        "lacks silent",
        "utt2spk:43",
        "'x'",
        "unlisted",
        "text:41",
    ]
    assert [part for part in expected if part not in messages] == []
    assert "the first of 8 problems" in cli.expect_error("validate-data-dir", train)


@pytest.mark.parametrize("duplicate_kind", ["id", "path", "copy", "segment"])
def test_test_speech_in_training_is_refused(cli, data, duplicate_kind):
    key, audio = read_file_lines(data / "test/wav.scp")[0].split()
    unlabelled = data / "unlabelled"
    unlabelled.mkdir()
    name = key if duplicate_kind == "id" else "renamed"
    train_audio = read_file_lines(data / "train/wav.scp")[0].split()[1]
    source = {"id": train_audio, "copy": shutil.copy(audio, unlabelled)}.get(duplicate_kind, audio)
    (unlabelled / "wav.scp").write_text(f"{name} {source}\n")
    (unlabelled / "utt2spk").write_text(f"{name} someone\n")
    if duplicate_kind == "segment":
        (unlabelled / "segments").write_text("renamed renamed 0.1 0.7\n")
    assert key in (message := cli.expect_error("run", "--data", data, "--exp", "exp")) and "unlabelled" in message


def test_leaks_are_listed_in_set_order(data):
    shutil.copytree(data / "train", data / "unlabelled")
    for held_out in "dev", "test":
        shutil.copytree(data / "train", data / held_out, dirs_exist_ok=True)
    pairs = [tuple(re.findall(rf"{re.escape(str(data))}/(\w+)", problem)) for problem in find_problems(data)]
    assert pairs == [*product(("dev", "test"), ("train", "unlabelled")), ("unlabelled", "train")]
