"""Stamps and the report across runs, with a mock scheduler that writes each step's outputs without running it."""

import dataclasses
import json
import shutil
import uuid
from pathlib import Path

import pytest

from sslkd.cli.main import sslkd
from sslkd.methods.options import METHODS
from sslkd.report.runs import build_differences_table
from sslkd.training import options as training_options
from sslkd.workflow import step as step_module
from sslkd.workflow.scheduler import Scheduler

# The outputs that `run` itself reads.
JSON_OUTPUTS = {"results.json": "[]", "ctc_decoder.json": '{"dev_wer": 0}'}
JSON_OUTPUTS["model.json"] = '{"training": {"kept_update": 1, "history": [{"update": 1}]}}'


@dataclasses.dataclass
class RunResult:
    executed_steps: set
    reported_systems: set
    report_command: list
    stderr: str


@pytest.fixture
def run_pipeline(cli, data, monkeypatch):
    executed_steps, report_command = set(), []

    def run_mock_steps(scheduler, steps):
        for step in steps:
            if step.name == "report":
                report_command[:] = map(str, step.command)
            if not (stamp := step.compute_stamp(Path.cwd() / "exp")).is_valid():
                executed_steps.add(step.name)
                for path in step.outputs:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(JSON_OUTPUTS.get(path.name, f"key {uuid.uuid4()}"))
                stamp.write()

    def run_with_flags(*flags):
        executed_steps.clear()
        stderr = cli("run", "--data=data", "--exp=exp", "--budgets=50", *flags).err
        score_files = [Path(word) for word in report_command if word.endswith(".json")]
        systems = {str(path.parent.relative_to(Path.cwd() / "exp")) for path in score_files}
        return RunResult(set(executed_steps), systems, list(report_command), stderr)

    monkeypatch.setattr(Scheduler, "run", run_mock_steps)
    return run_with_flags


def test_other_methods_budgets_and_settings_keep_earlier_results(run_pipeline):
    expected = set()
    for flags in (
        ["--methods=distill", "--budgets=10,100", "--temperatures=1,2", "--repeats=2", "--teacher-encoder=name"],
        ["--methods=cohort-lm", "--nj=3"],
        ["--methods=selftrain", "--set=selftrain.audio=80"],
        ["--methods=graph,segments", "--set=mlp.hidden=7"],
        ["--methods=hlda", "--budgets=25"],
    ):
        result = run_pipeline(*flags)
        assert result.reported_systems > expected and "out of date" not in result.stderr
        expected = result.reported_systems
    assert {"10/seed-1/student-T2", "100/oracle", "50/cohort-lm", "80/selftrain-seed", "50/pmp"} < expected
    assert "--supervised=80" in result.report_command
    assert ["mlp.hidden", "2000", "7", "2000", "2000"] in build_differences_table(Path("exp")).body


def test_one_call_for_each_stage_equals_one_call(cli, run_pipeline):
    flags = [f"--methods={','.join(METHODS)}", "--budgets=50,100", "--smooth-teacher", "--set=selftrain.rounds=1"]
    expected = run_pipeline(*flags)
    expected_records = Path("exp/runs.json").read_text()
    shutil.rmtree("exp")
    results = [run_pipeline(*flags, f"--stage={stage}", f"--stop-stage={stage}") for stage in range(8)]
    assert sorted(name for result in results for name in result.executed_steps) == sorted(expected.executed_steps)
    assert results[-1].report_command == expected.report_command
    assert Path("exp/runs.json").read_text() == expected_records
    assert run_pipeline(*flags).executed_steps == set()


def test_a_dry_run_reports_earlier_results_too(cli, run_pipeline):
    run_pipeline()
    command = ["run", "--data=data", "--exp=exp", "--methods=cohort-lm", "--dry-run"]
    assert "50/student/scores.json" in cli(*command).out
    assert "50/student/scores.json" not in cli(*command, "--set=features.deltas=1").out


def test_the_same_method_and_budget_replaces_its_variants(run_pipeline):
    run_pipeline("--temperatures=1,2", "--repeats=2")
    assert run_pipeline("--set=student.hidden=7").reported_systems == {"50/baseline", "50/teacher", "50/student"}
    assert not build_differences_table(Path("exp")).body


@pytest.mark.parametrize(
    ("first_flags", "second_flags", "stale_system"),
    [
        (["--methods=cohort-lm"], ["--methods=selftrain", "--set=recogniser.hidden=7"], "50/cohort-lm"),
        (["--methods=cohort-lm"], ["--methods=selftrain", "--budgets=50.0"], "50/selftrain-seed"),
        (["--methods=distill,selftrain"], ["--methods=selftrain", "--set=round.hidden=7"], "50/student"),
        (["--methods=selftrain"], ["--methods=selftrain", "--budgets=5", "--set=selftrain.audio=80"], "50/selftrain"),
        ([], ["--methods=hlda", "--seed=1"], "50/student"),
        ([], ["--budgets=25", "--set=features.deltas=1"], "50/student"),
        (["--budgets=50,100"], ["--budgets=25", "--set=student.hidden=7"], "100/oracle"),
        (["--budgets=50,100"], ["--methods=hlda", "--set=features.deltas=1"], "100/oracle"),
    ],
)
def test_results_that_a_later_run_invalidates_are_left_out(run_pipeline, first_flags, second_flags, stale_system):
    assert stale_system in run_pipeline(*first_flags).reported_systems
    result = run_pipeline(*second_flags)
    assert stale_system not in result.reported_systems and "out of date" in result.stderr


@pytest.mark.parametrize("path", ["data/train/phones.ctm", "exp/50/teacher-1/weights.npz"])
def test_results_whose_inputs_were_edited_are_left_out(run_pipeline, path):
    run_pipeline()
    Path(path).write_text(Path(path).read_text() + "\n")
    assert "50/student" not in run_pipeline("--budgets=25").reported_systems


def test_the_real_report_lists_settings_that_differ(cli, finished):
    (record,) = json.loads((finished.exp / "runs.json").read_text())
    other_record = record | {"budget": "10", "settings": record["settings"] | {"seed": 5}}
    Path("exp").mkdir()
    Path("exp/sets").symlink_to(finished.exp / "sets")
    Path("exp/runs.json").write_text(json.dumps([record, other_record]))
    cli("report", "exp", finished.exp / "50/student/scores.json")
    assert (
        "| distill 50% | distill 10% |\n| --- | --- | --- |\n| seed | 0 | 5 |\n\n" in Path("exp/report.md").read_text()
    )


def test_editing_a_preset_reruns_its_steps(run_pipeline, monkeypatch):
    run_pipeline()
    assert run_pipeline().executed_steps == set()
    edited_preset = dataclasses.replace(training_options.get_preset_settings("default", "baseline"), dropout=0.11)
    monkeypatch.setitem(training_options._DEFAULT, "baseline", edited_preset)
    assert run_pipeline().executed_steps == {"50.baseline", "50.baseline.evaluate", "report"}


@pytest.mark.parametrize(
    ("command_name", "flag", "attribute", "step_name"),
    [
        ("train-lm", "--order", "field_default", "50.lm"),
        ("train", "--checkpoint-seconds", "default", "50.selftrain-seed"),
    ],
)
def test_editing_a_default_reruns_its_steps(run_pipeline, monkeypatch, command_name, flag, attribute, step_name):
    run_pipeline("--methods=cohort-lm")
    (option,) = (option for option in sslkd.commands[command_name].params if flag in option.opts)
    monkeypatch.setattr(option, attribute, 2)
    executed_steps = run_pipeline("--methods=cohort-lm").executed_steps
    assert step_name in executed_steps and "50.split" not in executed_steps


def test_another_version_reruns_every_step(run_pipeline, monkeypatch):
    expected = run_pipeline().executed_steps
    run_pipeline("--budgets=25")
    monkeypatch.setattr(step_module, "__version__", "999")
    result = run_pipeline()
    assert result.executed_steps == expected and "25/student" not in result.reported_systems
