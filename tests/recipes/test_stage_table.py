"""The stage table agrees with the steps that the pipeline plans and the files that it writes."""

import re
import subprocess
from pathlib import Path

import pytest

from sslkd.methods.options import METHODS
from sslkd.recipes.settings import resolve_settings
from sslkd.recipes.stage_table import STAGES
from sslkd.recipes.stages import Pipeline


def test_commands_match_dry_runs(cli, data):
    kaldi = ["--kaldi-ali-dir=ali", "--kaldi-graph-dir=graph"]
    runs = [
        ["demo", "exp"],
        ["run", "--exp=exp", "--timit=timit", "--feature-kind=fbank", "--temperatures=1,2", "--teacher-encoder=name"],
        ["run", "--exp=exp", "--librispeech=librispeech", "--budgets=1,10"],
        ["run", "--exp=exp", "--iban=iban"],
        ["run", "--exp=exp", f"--data={data}", *kaldi, "--teacher-posteriors=ark:post.ark"],
    ]
    actual = {}
    for arguments in runs:
        for line in cli(*arguments, "--dry-run").out.splitlines():
            if heading := re.fullmatch(r"# stage (\d): (.*)", line):
                commands = actual.setdefault((int(heading[1]), heading[2]), set())
            elif (command := line.split()[1]) != "merge-shards":
                commands.add(command)
    assert actual == {(number, stage.title): set(stage.commands) for number, stage in enumerate(STAGES)}


def test_outputs_exist_after_a_run(finished):
    for number, stage in enumerate(STAGES):
        directory = finished.exp if number else Path(finished.data).parent
        patterns = " ".join(stage.outputs).replace("SET", "dev").replace("BUDGET", "50").replace("SYSTEM", "student")
        listing = subprocess.run(["bash", "-c", f"ls -d {patterns}"], cwd=directory, capture_output=True, text=True)
        assert listing.returncode == 0, listing.stderr


@pytest.mark.parametrize("has_frame_labels", [True, False])
def test_no_step_depends_on_a_later_stage(data, tmp_path, has_frame_labels):
    """run.sh runs one stage at a time."""
    for path in [] if has_frame_labels else data.glob("*/phones.ctm"):
        path.unlink()
    settings = resolve_settings({"methods": tuple(METHODS), "budgets": "10", "smooth_teacher": True, "oracle": "true"})
    pipeline = Pipeline(data, tmp_path / "exp", settings)
    steps = pipeline.plan_shared_steps() + pipeline.plan_budget_steps("10", settings.methods)
    steps += pipeline.plan_oracle_steps()
    stage_by_output = {path: step.stage for step in steps for path in step.outputs}
    assert {step.stage for step in steps} == set(range(1, len(STAGES)))
    assert [step.name for step in steps if any(stage_by_output.get(path, 0) > step.stage for path in step.inputs)] == []
