"""Training on an empty selection."""

from pathlib import Path

from tests.support import ROOT


def test_an_empty_selection_copies_the_fallback_model(cli):
    previous_model = ROOT / "tests/stored/1/model"
    Path("selection").mkdir()
    Path("selection/text").touch()
    arguments = ["train", "--role=student", "--feats=scp:missing.scp", "--selection=selection", "model"]
    assert "give --init or --fallback" in cli.expect_error(*arguments)
    cli(*arguments, "--init=missing", f"--fallback={previous_model}")
    assert Path("model/model.json").read_bytes() == (previous_model / "model.json").read_bytes()
