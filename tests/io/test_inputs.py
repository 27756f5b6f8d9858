"""No output replaces an input, through any path alias or link."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, make_set, read_table, read_tree, write_table

FEATS = {key: np.full((3, 2), index, np.float32) for index, key in enumerate("abc")}


@pytest.fixture
def feats(cli):
    rspecifier = write_table("x", FEATS, {"note": 1})
    Path("subdirectory").mkdir()
    Path("symlink.ark").symlink_to("x.ark")
    os.link("x.ark", "hardlink.ark")
    shutil.copyfile("x.scp", "listing")
    return rspecifier


def assert_refused(cli, *arguments):
    before = read_tree(".")
    assert "is an input of this command" in cli.expect_error(*arguments)
    assert read_tree(".") == before


@pytest.mark.parametrize("output", ["x.ark", "subdirectory/../x.ark", "symlink.ark", "hardlink.ark"])
@pytest.mark.parametrize(
    "rspecifier",
    [
        "ark:x.ark",
        "scp:x.scp",
        "scp:listing",
        "scp:tail -n 1 listing |",
        "ark:cat 'x.ark' |",
        "ark:cat x.a* |",
    ],
)
def test_input_archive_is_not_replaced(cli, feats, rspecifier, output):
    assert_refused(cli, "add-deltas", rspecifier, f"ark:{output}")


@pytest.mark.parametrize("wspecifier", ["ark,scp:y.ark,x.scp", "ark,scp:y.ark,x.ark", "ark:x.ark.json"])
def test_input_script_and_description_are_not_replaced(cli, feats, wspecifier):
    assert_refused(cli, "copy-feats", feats, wspecifier)


def test_global_statistics_do_not_replace_features(cli, feats):
    assert_refused(cli, "compute-cmvn-stats", feats, "x.ark")


@pytest.mark.parametrize("template", ["{}", "cat {} |"])
def test_audio_of_another_shard_is_not_replaced(cli, template):
    make_set(Path("data"), ["s"], 2, 0)
    paths = sorted(Path("data/audio").iterdir())
    Path("wav.scp").write_text("".join(f"{path.stem} {template.format(path)}\n" for path in paths))
    assert_refused(cli, "compute-mfcc", "--shard=1/2", "scp:wav.scp", f"ark:{paths[1]}")


def test_file_inside_an_input_directory_is_not_replaced(cli):
    shutil.copytree(ROOT / "tests/stored/1", ".", dirs_exist_ok=True)
    assert_refused(cli, "classify-frames", "hlda", "ark:feats.ark", "ark:hlda/hlda.npz")


def test_text_input_is_not_replaced(cli):
    Path("text").write_text("a b\nb a\n")
    assert_refused(cli, "train-lm", "text", "./text")


def test_output_directory_is_not_replaced_when_it_contains_an_input(cli, feats):
    Path("utt2spk").write_text("a s\nb s\nc s\n")
    cli("finish-feats", f"--computed={feats}", ".", "feats")
    shutil.copyfile("feats/feats.scp", "copy.scp")
    assert_refused(cli, "finish-feats", "--computed=scp:copy.scp", ".", "feats")


def test_inputs_of_an_earlier_command_can_be_replaced(cli, feats):
    cli("add-deltas", feats, "ark:y.ark")
    cli("copy-feats", "ark:y.ark", "ark,scp:x.ark,x.scp")
    assert read_table(feats)["a"].shape == (3, 6)


def test_one_path_for_two_outputs_is_refused(cli, feats):
    assert "two outputs" in cli.expect_error("copy-feats", feats, "ark,scp:y.ark,./y.ark")
