"""A user's file at the output path of a step is never lost."""

import shutil
from pathlib import Path

import pytest

from sslkd.workflow.outputs import protect_outputs
from sslkd.workflow.step import Step
from tests.support import read_tree

RUN = ["run", "--data=data", "--exp=exp"]


@pytest.mark.parametrize("name", ["lm/lm.arpa", "ali/classes.txt", "100/lattices/selftrain-seed.dev.ark"])
def test_a_file_that_no_step_can_have_written_is_refused(cli, data, name):
    path = Path("exp", name)
    path.parent.mkdir(parents=True)
    path.write_text("user\n")
    assert f"{name}: was not written by sslkd" in cli.expect_error(*RUN, "--methods=selftrain")
    assert path.read_text() == "user\n" and not Path("exp/feats").exists()


def test_an_unrecorded_output_is_saved_before_it_is_replaced(tmp_path):
    text, arpa, backup_directory = tmp_path / "text", tmp_path / "lm.arpa", tmp_path / "backup"
    steps = [Step(1, "text", [], [], [text]), Step(2, "lm", [], [text], [arpa])]
    text.touch()
    arpa.write_text("run by hand")
    protect_outputs(steps[1:], steps, tmp_path)
    assert list(read_tree(backup_directory).values()) == [b"run by hand"]

    shutil.rmtree(backup_directory)
    steps[1].compute_stamp(tmp_path).write()
    text.write_text("a changed input")
    protect_outputs(steps[1:], steps, tmp_path)
    assert not backup_directory.exists()

    arpa.write_text("edited")
    protect_outputs(steps[1:], steps, tmp_path)
    assert list(read_tree(backup_directory).values()) == [b"edited"]


def test_an_output_that_is_an_earlier_steps_input_is_refused(cli, data):
    flag = f"--set=features.transform={Path.cwd()}/exp/sets/train/feats.scp"
    assert "would replace their inputs" in cli.expect_error(*RUN, flag)
