from pathlib import Path

import numpy as np
import pytest

from sslkd.io.arrays import read_arrays, read_versioned_arrays, write_arrays, write_versioned_arrays
from tests.support import make_frames


@pytest.mark.parametrize("name", ["weights", "means", "variances", "stay"])
def test_gmm_with_nan_is_refused(cli, name):
    make_frames(Path("set"), utterances=4)
    cli("train-gmm", "--iterations=1", "--gaussians=1", "--ali=scp:set/ali.scp", "scp:set/feats.scp", "gmm")
    arrays = read_arrays(Path("gmm/gmm.npz"))
    arrays[name].flat[-1] = np.nan
    write_arrays(Path("gmm/gmm.npz"), arrays)
    error = cli.expect_error("classify-segments", "gmm", "scp:set/feats.scp", "scp:set/ali.scp", "ark:post.ark")
    assert f"gmm/gmm.npz: '{name}' has NaN" in error


def test_infinite_costs_are_read(tmp_path):
    write_versioned_arrays(tmp_path / "graph.npz", {"costs": np.array([1, np.inf])})
    assert read_versioned_arrays(tmp_path / "graph.npz", "costs")[0].tolist() == [1, np.inf]
