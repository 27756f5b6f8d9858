import json
from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.data.intervals import read_ctm, read_phone_tiers
from sslkd.data.labels import FrameTiming, compute_frame_labels
from sslkd.lm.bigram import estimate_bigram
from tests.support import write_table


def test_bigram_is_normalized_and_favours_observed_pairs():
    probs = np.exp(estimate_bigram([[0, 1], [0, 1, 1]], 3))
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert probs.min() > 0 and probs.argmax(axis=1)[[0, 1, 3]].tolist() == [1, 3, 0]


def test_ctm_and_textgrid_round_trip_to_frame_labels(cli):
    labels, classes = np.repeat([1, 0, 2], [4, 7, 5]), ClassTable(("a", 'b"', "é"))
    post = write_table("post", {"u": np.eye(3, dtype=np.float32)[labels]}, {"classes": classes.symbols})
    assert cli("decode-phones", post).out == 'u b" a é\n'
    cli("decode-phones", "--ctm=out.ctm", "--textgrids=grids", post)
    for intervals in (read_ctm(Path("out.ctm"))["u", "1"], read_phone_tiers(Path("grids/u.TextGrid"))[""]):
        assert compute_frame_labels(intervals, 16, FrameTiming(), classes).tolist() == labels.tolist()


@pytest.mark.parametrize("change", [{"lm_weight": np.nan}, {"bigram": [[0, np.nan], [0, 0]]}])
def test_decoder_with_nan_is_refused(cli, change):
    post = write_table("post", {"u": np.ones((5, 1), np.float32)}, {"classes": ["a"]})
    fields = {"format_version": 1, "classes": ["a"], "bigram": [[0, 0], [0, 0]], "lm_weight": 1, "insertion_penalty": 0}
    Path("decoder.json").write_text(json.dumps(fields | change))
    assert "decoder.json: has NaN" in cli.expect_error("decode-phones", "--decoder=decoder.json", post)
