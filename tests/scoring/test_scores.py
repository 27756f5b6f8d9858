"""Frame accuracy and word error rates."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import write_table


def test_frame_accuracy_applies_the_score_map(cli):
    post = write_table(
        "post", {"u": np.eye(4, dtype=np.float32)[[0, 1, 2, 0, 0, 3]]}, {"classes": ["aa", "ao", "b", "q"]}
    )
    Path("ali.txt").write_text("u 1 1 0 3 -1 2\n")
    Path("map.txt").write_text("ao aa\nq\n")
    assert cli("score-frames", post, "ark:ali.txt").out == "%FRAME_ACCURACY 20.00 [ 1 / 5 ]\n"
    assert cli("score-frames", "--score-map=map.txt", post, "ark:ali.txt").out == "%FRAME_ACCURACY 50.00 [ 2 / 4 ]\n"
    for labels, message in (
        ("u 1 1 0 3 0 2\nv 1", "no posteriors for v"),
        ("u 1 1", "subsampling"),
        ("u 0 0 0 0 0 4", "ali-to-pdf"),
    ):
        Path("ali.txt").write_text(labels)
        assert message in cli.expect_error("score-frames", post, "ark:ali.txt")


@pytest.mark.parametrize("mode", ["all", "present"])
def test_compute_wer_output_matches_kaldi(cli, kaldi, mode):
    rng = np.random.default_rng(0)
    for name, count in (("ref", 200), ("hyp", 195)):
        Path(name).write_text(
            "".join(f"u{n:03} {' '.join(rng.choice(list('abcé'), rng.integers(9)))}\n" for n in range(count))
        )
    assert cli("compute-wer", "--text", f"--mode={mode}", "ark:ref", "hyp").out == kaldi(
        f"compute-wer --text --mode={mode} ark:ref ark:hyp"
    )
    assert "no hypothesis for u195" in cli.expect_error("compute-wer", "ref", "hyp")
