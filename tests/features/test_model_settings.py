"""GMMs and HLDA models refuse features that were computed differently from their training features."""

from pathlib import Path

import pytest

from sslkd.io.arrays import read_arrays, write_arrays
from tests.support import make_frames, write_table

ALIGNMENTS = "scp:set/ali.scp"


@pytest.fixture(autouse=True)
def write_features(cli):
    feats, _ = make_frames(Path("set"), utterances=6)
    write_table("matching", feats, {"features": {"kind": "mfcc", "low_freq": 20}})
    write_table("set/feats", feats, {"features": {"kind": "mfcc", "low_freq": 200}})
    Path("classes.txt").write_text("sil 0\na 1\nb 2\nc 3\n")
    Path("text").write_text("u000 a b\nu001 c a\n")


def assert_settings_are_checked(cli, command):
    cli(*command.format("scp:matching.scp").split())
    error = cli.expect_error(*command.format("scp:set/feats.scp").split())
    assert "set/feats.scp: low_freq is 200, but the model was trained with 20" in error


def train_hlda(cli):
    options = "--splice=1", "--states=1", "--classes=classes.txt", f"--ali={ALIGNMENTS}"
    cli("acc-hlda-stats", *options, "scp:set/feats.scp", "ark:other.ark")
    cli("acc-hlda-stats", *options, "scp:matching.scp", "ark:stats.ark")
    cli("estimate-hlda", "--dimension=3", "--iterations=1", "ark:stats.ark", "hlda")


@pytest.mark.parametrize("labels", [f"--ali={ALIGNMENTS}", "--text=text"])
def test_gmm_refuses_other_features(cli, labels):
    options = "--iterations=1", "--gaussians=1", "--units=phones", "--classes=classes.txt"
    cli("train-gmm", *options, labels, "scp:matching.scp", "gmm")
    assert_settings_are_checked(cli, "align --units=phones gmm {} text ali")
    assert_settings_are_checked(cli, f"classify-segments gmm {{}} {ALIGNMENTS} ark:post.ark")


def test_hlda_refuses_other_features(cli):
    train_hlda(cli)
    assert_settings_are_checked(cli, "classify-frames hlda {} ark:post.ark")
    assert_settings_are_checked(cli, "acc-hlda-stats --hlda=hlda {} ark:unlabelled.ark")
    for option in "--unlabelled=ark:other.ark", "--dev=set":
        assert "low_freq is 200" in cli.expect_error("estimate-hlda", option, "ark:stats.ark", "mixed")


def test_hlda_without_stored_settings_is_read(cli):
    train_hlda(cli)
    arrays = read_arrays(Path("hlda/hlda.npz"))
    del arrays["features"]
    write_arrays(Path("hlda/hlda.npz"), arrays)
    assert "done 6 utterances" in cli("classify-frames", "hlda", "scp:set/feats.scp", "ark:post.ark").err
