"""Options that many commands share."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(("names", "expected_hidden"), [("ab", 22), ("ba", 11), ("aba", 11)])
def test_later_config_files_override_earlier_ones(cli, names, expected_hidden):
    Path("a").write_text("student: {hidden: 11, layers: 7}")
    Path("b").write_text("student: {hidden: 22}\nseed: 5")
    script = cli("demo", "exp", "--dry-run", "--stage=0", *(f"--config={name}" for name in names), "--seed=6").out
    (training,) = (line for line in script.splitlines() if "--role=student" in line)
    assert {f"--hidden={expected_hidden}", "--layers=7", "--seed=6"} <= set(training.split())


def test_an_empty_config_file_is_not_named_in_errors(cli):
    Path("empty.yaml").write_text("# seed: 1")
    Path("my.yaml").write_text("seed: x")
    message = cli.expect_error("demo", "exp", "--config=empty.yaml", "--config=my.yaml")
    assert "error: my.yaml: seed" in message
