from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from sslkd.features.context import apply_context_pipeline
from sslkd.features.options import PostprocessOptions
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.transform import fmllr
from sslkd.transform.statistics import Moments, accumulate_statistics
from tests.support import read_table, write_table

MEANS = np.array([[2.0, 0], [0, 2], [-2, 0], [1, -2]])
DESCRIPTION = {"features": {"kind": "mfcc", "deltas": 1}, "layout": {"deltas": 1, "splice": 0, "cepstra": 2}}


def append_deltas(statics):
    return apply_context_pipeline(statics.astype(np.float32), PostprocessOptions(deltas=1), None)


def test_transform_maximizes_the_likelihood(monkeypatch):
    monkeypatch.setattr(fmllr, "_PRIOR_FRAMES", 0)
    monkeypatch.setattr(fmllr, "_MIN_FRAMES", 0)
    random, labels = np.random.default_rng(0), np.arange(400) % 4
    frames = random.normal(size=(4, 4))[labels] + random.normal(size=(400, 4)) * random.uniform(0.2, 1, (4, 4))[labels]
    speaker_frames = frames @ (np.eye(4) + 0.2 * random.normal(size=(4, 4))) + 0.5
    sums, speaker_sums = (accumulate_statistics(rows, np.eye(4)[labels].T) for rows in (frames, speaker_frames))
    moments = Moments.from_statistics(sums, fmllr._SHRINKAGE_FRAMES)
    gaussians = list(map(multivariate_normal, moments.means, moments.covariances))

    def compute_loss(values):
        offset, matrix = values.reshape(2, 3)[:, 0], values.reshape(2, 3)[:, 1:]
        adapted = np.hstack([speaker_frames[:, :2] @ matrix.T + offset, speaker_frames[:, 2:] @ matrix.T])
        log_likelihood = sum(
            gaussian.logpdf(adapted[labels == label]).sum() for label, gaussian in enumerate(gaussians)
        )
        return -log_likelihood / len(labels) - 2 * np.log(abs(np.linalg.det(matrix)))

    expected = minimize(compute_loss, np.eye(2, 3, 1).ravel()).x.reshape(2, 3)
    np.testing.assert_allclose(fmllr.FmllrEstimator(sums, 2).estimate_transform(speaker_sums), expected, atol=5e-3)


@pytest.fixture
def feats(cli):
    """Six speakers have the same utterances, each under its own affine map. A seventh has four seconds."""
    random = np.random.default_rng(0)
    labels = np.repeat(random.integers(4, size=(3, 200)), 8, axis=1)
    statics = MEANS[labels] + random.normal(0, 0.4, (*labels.shape, 2))
    maps = [(np.eye(2) + random.normal(0, 0.2, (2, 2)), random.normal(0, 0.5, 2)) for _ in range(6)]
    feats = {
        f"u{index}-{speaker}": append_deltas(rows @ matrix + offset)
        for index, rows in enumerate(statics)
        for speaker, (matrix, offset) in enumerate(maps)
    }
    feats["u0-6"] = append_deltas(statics[0])[:400]
    posteriors = {key: np.eye(4, dtype=np.float32)[labels[int(key[1])]][: len(rows)] for key, rows in feats.items()}
    write_table("feats", feats, DESCRIPTION)
    write_table("post", posteriors)
    Path("utt2spk").write_text("".join(f"{key} {key[-1]}\n" for key in feats))
    return feats


ADAPT = ["adapt-feats", "--utt2spk=utt2spk", "scp:post.scp", "scp:feats.scp", "ark,scp:out.ark,out.scp"]


def test_adaptation_removes_the_differences_between_speakers(cli, feats):
    cli(*ADAPT)
    actual = read_table("scp:out.scp")
    assert list(actual) == list(feats) and Table("scp:out.scp", MATRIX).description["layout"] == DESCRIPTION["layout"]
    before, after = (np.std([table[f"u1-{speaker}"] for speaker in range(6)], axis=0) for table in (feats, actual))
    assert after.mean() < 0.1 * before.mean()
    np.testing.assert_allclose(actual["u1-0"], append_deltas(actual["u1-0"][:, :2]), atol=1e-4)
    np.testing.assert_array_equal(actual["u0-6"], feats["u0-6"])


def test_unusable_inputs_are_named(cli, feats):
    write_table("feats", feats | {"u0-0": feats["u0-0"][:50]}, DESCRIPTION)
    assert "'u0-0'" in cli.expect_error(*ADAPT)
    write_table("feats", feats, {"layout": {"splice": 2}})
    assert "spliced" in cli.expect_error(*ADAPT)
    write_table("feats", {key: np.tile(rows, 11) for key, rows in feats.items()})
    assert "44 static coefficients" in cli.expect_error(*ADAPT)
    Path("utt2spk").write_text("u0-0 0\n")
    assert "no speaker for 'u0-1'" in cli.expect_error(*ADAPT)
