"""The feature commands record their processing steps in the description, as finish-feats does."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.errors import UserError
from sslkd.features.context import get_stored_transform
from sslkd.features.options import parse_stored_options
from sslkd.features.provenance import find_mismatch
from sslkd.io.records import MATRIX, encode_record
from sslkd.io.tables import Table
from tests.support import make_set, read_table, write_table

CMVN = ["apply-cmvn", "--utt2spk=data/utt2spk", "--norm-vars", "ark:cmvn.ark"]
DELTAS = ["add-deltas"]
SPLICE = ["splice-feats", "--left-context=1", "--right-context=1"]
TRANSFORM = ["transform-feats", "final.mat"]


@pytest.fixture
def run_steps(cli):
    """Return a function that computes MFCCs, applies commands to them, and returns the last table."""
    make_set(Path("data"), ["s"], 2, 0)
    Path("final.mat").write_bytes(encode_record(np.random.default_rng(0).random((5, 39), np.float32)))

    def run(steps, *mfcc_flags):
        cli("compute-mfcc", *mfcc_flags, "scp:data/wav.scp", "ark:0.ark")
        cli("compute-cmvn-stats", "--utt2spk=data/utt2spk", "ark:0.ark", "ark:cmvn.ark")
        for index, step in enumerate(steps):
            cli(*step, f"ark:{index}.ark", f"ark:{index + 1}.ark")
        return Table(f"ark:{len(steps)}.ark", MATRIX)

    return run


def finish_features(cli, source, *flags):
    cli("finish-feats", f"--computed=ark:{source}", *flags, "data", "finished")
    return Table("scp:finished/feats.scp", MATRIX).description


@pytest.mark.parametrize(
    ("steps", "flags"),
    [
        ([CMVN, DELTAS], []),
        ([CMVN, ["copy-feats"], DELTAS, SPLICE], ["--splice=1"]),
        ([CMVN, SPLICE, TRANSFORM], ["--transform=final.mat"]),
    ],
)
def test_equal_features_have_equal_settings(cli, run_steps, steps, flags):
    table = run_steps(steps, "--frame-shift=20")
    expected = finish_features(cli, "0.ark", *flags)
    np.testing.assert_allclose(table["s-00"], read_table("scp:finished/feats.scp")["s-00"], atol=1e-4)
    assert find_mismatch(expected, table.description) is None
    assert table.description["timing"] == expected["timing"]
    assert parse_stored_options(table.description) == parse_stored_options(expected)
    np.testing.assert_equal(get_stored_transform(table.description), get_stored_transform(expected))


@pytest.mark.parametrize(
    ("steps", "mfcc_flags", "name"),
    [
        ([CMVN, DELTAS], ["--num-mel-bins=40"], "num_mel_bins"),
        ([], [], "cmvn"),
        ([DELTAS], [], "cmvn"),
        ([[*CMVN, "--norm-vars=false"], DELTAS], [], "norm_vars"),
        ([CMVN, SPLICE], [], "deltas"),
        ([CMVN, DELTAS, ["splice-feats", "--left-context=0"]], [], "extra_steps"),
        ([CMVN, [*DELTAS, "--delta-window=3"]], [], "deltas"),
    ],
)
def test_different_features_have_different_settings(cli, run_steps, steps, mfcc_flags, name):
    run_steps([])
    expected = finish_features(cli, "0.ark")
    assert find_mismatch(expected, run_steps(steps, *mfcc_flags).description)[0] == name


def test_finish_feats_extends_the_recorded_steps(cli, run_steps):
    run_steps([CMVN])
    expected = finish_features(cli, "0.ark")
    assert finish_features(cli, "1.ark", "--cmvn=none")["features"] == expected["features"]


def test_steps_in_another_order_cannot_be_applied_to_new_audio(run_steps):
    with pytest.raises(UserError, match="cannot be computed for new audio"):
        parse_stored_options(run_steps([SPLICE, DELTAS]).description)


def test_transformed_posteriors_lose_their_classes(cli):
    description = {"encoding": "log", "classes": ["a", "b"], "timing": {"shift": 0.02}}
    cli("add-deltas", write_table("post", {"a": np.zeros((3, 2), np.float32)}, description), "ark:out.ark")
    assert Table("ark:out.ark", MATRIX).description == {"timing": {"shift": 0.02}}
