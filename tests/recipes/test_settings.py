from pathlib import Path

import pytest

from sslkd.recipes.settings import resolve_settings


def test_sections_override_train_and_the_baseline_inherits_the_student_architecture():
    settings = resolve_settings(
        {"seed": "3", "train": {"epochs": "2"}, "Student": {"Look-Ahead": "0", "hidden": "64", "epochs": "9"}}
    )
    assert (settings.baseline.look_ahead, settings.baseline.hidden, settings.teacher.hidden) == (0, 64, 96)
    assert [network.epochs for network in (settings.baseline, settings.teacher, settings.student)] == [2, 2, 9]
    assert settings.teacher.seed == 3 and settings.teacher.bidirectional


def test_the_train_section_keeps_method_specific_keys():
    settings = resolve_settings({"preset": "paper", "train": {"model": "lstm", "chunk": "0", "epochs": "2"}})
    assert (settings.sssae.model, settings.sssae.chunk, settings.sssae.epochs) == (("mlp",), 64, 2)


def test_flags_override_yaml(cli, data):
    Path("c.yaml").write_text(
        "budgets: [010, 2.50]\r\npreset: Paper\r\nstudent:\r\n  learning-rate: 1e-3\r\n  hidden: 7\r\nteacher:\r\n",
        "utf-8-sig",
    )
    Path("mfcc.conf").write_text("--use-energy=false\n")
    script = cli(
        "run",
        "--data=data",
        "--exp=e",
        "--config=c.yaml",
        "--set",
        "student.hidden=9",
        "--mfcc_config",
        "mfcc.conf",
        "--dry-run",
        "true",
    ).out
    assert "--role=student --preset=paper --hidden=9 --learning-rate=0.001" in script
    assert "e/010/teacher" in script and "e/2.50/teacher" in script and "compute-mfcc --use-energy=false" in script


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("studnet:\n  hidden: 3", "unknown setting 'studnet'; did you mean 'student'?"),
        ("student:\n  hiden: 3", "student: unknown setting 'hiden'; did you mean 'hidden'?"),
        ("student:\n  hidden: 3.5", "not an integer"),
        ("student:\n  dropout: nan", "outside the range"),
        ("student: 3", "expected 'name: value'"),
        ("student:\n\thidden: 3", "not tabs"),
        ("seed: 1\nseed: 2", "c.yaml:2"),
        ("seed: !!python/object/apply:os.getcwd []", "single value"),
        ("budgets: 10,10.0", "each once"),
        ("--use-energy=false", "name: value"),
    ],
)
def test_config_errors_name_the_file(cli, text, message):
    Path("c.yaml").write_text(text)
    assert message in (line := cli.expect_error("run", "--exp=e", "--config=c.yaml")) and "c.yaml" in line


def test_a_repeated_list_flag_accumulates(cli, data):
    script = cli("run", "--data=data", "--exp=e", "--temperatures=1,2", "--temperatures=4", "--dry-run").out
    assert all(f"student-T{temperature}" in script for temperature in (1, 2, 4))


@pytest.mark.parametrize("flag", ["--teacher-encoder", "--teacher-posteriors"])
def test_a_teacher_that_no_method_uses_is_refused(cli, data, flag):
    command = ["run", "--data=data", "--exp=e", "--dry-run", f"{flag}=ark:teacher"]
    assert f"{flag} is used only by distill" in cli.expect_error(*command, "--methods=selftrain,hlda")
    assert "ark:teacher" in cli(*command, "--methods=selftrain,distill").out


def test_unused_settings_are_reported(cli, data):
    command = ["run", "--data=data", "--exp=e", "--dry-run", "--lambdas=0"]
    assert cli(*command).err == ""
    stderr = cli(*command, "--methods=hlda", "--encoder-layers=2").err
    assert "--lambdas has no effect" in stderr and "--encoder-layers has no effect without --teacher-encoder" in stderr


def test_every_student_gets_the_labels(cli, data):
    script = cli(
        "run", "--data=data", "--exp=e", "--methods=distill,selftrain", "--set=train.hard_weight=0", "--dry-run"
    )
    commands = [line for line in script.out.splitlines() if "--role=student" in line]
    assert len(commands) > 2 and all("--ali=" in command for command in commands)
