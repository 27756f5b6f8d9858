"""Reading and converting posterior archives."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.data.posteriors import PosteriorReader, log_softmax
from sslkd.io.records import SparseRows
from tests.support import read_table, write_table

LOG_POSTERIORS = log_softmax(3 * np.random.default_rng(0).normal(size=(60, 40)).astype(np.float32))
PRIORS = np.arange(1, 41, dtype=np.float32)


def convert_posteriors(cli, rows, *flags):
    cli("copy-posteriors", *flags, write_table("in", {"u": rows}), "ark:out.ark")
    return read_table("ark:out.ark")["u"]


def test_external_encodings_give_the_same_log_posteriors(cli):
    Path("counts").write_text(f"[ {' '.join(map(str, PRIORS))} ]\n")
    loglikes = LOG_POSTERIORS - np.log(PRIORS / PRIORS.sum())
    for rows, flags in (
        (LOG_POSTERIORS, []),
        (np.exp(LOG_POSTERIORS), []),
        (LOG_POSTERIORS + 7, ["--encoding=logit"]),
        (loglikes, ["--encoding=loglike", "--priors=counts"]),
    ):
        np.testing.assert_allclose(convert_posteriors(cli, rows, *flags), LOG_POSTERIORS, atol=1e-5)
    assert "--encoding" in cli.expect_error("copy-posteriors", "scp:in.scp", "ark:out.ark")
    assert "--priors" in cli.expect_error("copy-posteriors", "--encoding=loglike", "scp:in.scp", "ark:out.ark")


@pytest.mark.parametrize("rows", [LOG_POSTERIORS, np.exp(LOG_POSTERIORS)])
def test_compressed_posteriors_are_renormalised(cli, kaldi, rows):
    kaldi(f"copy-feats --compress {write_table('in', {'u': rows})} ark:compressed.ark")
    actual = np.exp(PosteriorReader("ark:compressed.ark").read("u").log_probs)
    np.testing.assert_allclose(actual.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(actual, np.exp(LOG_POSTERIORS), atol=0.03)


def test_zeros_are_floored(cli):
    for rows in (np.eye(3, dtype=np.float32), np.where(np.eye(3), 0, -np.inf).astype(np.float32)):
        assert convert_posteriors(cli, rows).tolist() == np.where(np.eye(3), 0, -60).tolist()


@pytest.mark.parametrize(("factor", "first_rows"), [(2, [0, 0, 1, 1, 2]), (3, [0, 0, 1, 1, 1])])
def test_subsampled_posteriors_are_upsampled_by_nearest_row(cli, factor, first_rows):
    feats = write_table("feats", {"u": np.zeros((60 * factor - 1, 1), np.float32)})
    actual = convert_posteriors(cli, LOG_POSTERIORS, "--feats", feats)
    assert len(actual) == 60 * factor - 1
    np.testing.assert_allclose(actual[:5], LOG_POSTERIORS[first_rows], atol=1e-5)
    write_table("feats", {"u": np.zeros((75, 1), np.float32)})
    assert "60 rows" in cli.expect_error("copy-posteriors", "--feats", feats, "scp:in.scp", "ark:out.ark")


@pytest.mark.parametrize(("index", "message"), [(-1, "class -1 is negative"), (3, "class 3 is out of range for 3")])
def test_invalid_class_of_a_posterior_is_named(cli, index, message):
    posteriors = write_table(
        "post", {"u": SparseRows(np.array([[2, index]], np.int32), np.full((1, 2), 0.5, np.float32))}
    )
    assert message in cli.expect_error("copy-posteriors", "--num-classes=3", posteriors, "ark:out.ark")
