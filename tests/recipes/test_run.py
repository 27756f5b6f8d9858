import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sslkd.io.records import INTEGERS
from tests.support import TINY_RUN, make_set, read_file_lines, read_keys, read_results, read_table, write_table


def run_pipeline(cli, *flags, fails=False):
    return (cli.expect_error if fails else cli)("run", "--data=data", "--exp=exp", "--budgets=50", *TINY_RUN, *flags)


def parse_executed_steps(output):
    return set(re.findall(r"stage \d, (\S+): running", output.err))


def test_results_match_the_stored_posteriors(finished):
    scores, labels = read_results(finished.exp), read_table(f"scp:{finished.exp}/ali/test/ali.scp", INTEGERS)
    assert len(scores) == len(json.loads((finished.exp / "results.json").read_text())) == 12
    for system in ("baseline", "teacher", "student"):
        posteriors = read_table(f"scp:{finished.exp}/50/{system}/test.post.scp")
        is_correct = np.concatenate([(posteriors[key].argmax(1) == ali)[ali >= 0] for key, ali in labels.items()])
        assert (
            scores[50, system, "test", "frame_accuracy"] == pytest.approx(100 * is_correct.mean())
            and is_correct.mean() > 0.8
        )
        assert scores[50, system, "test", "per"] < 20 and system in finished.out


def test_info_describes_each_kind_of_output(cli, finished):
    exp = finished.exp
    expected = {
        exp / "50/student": "role: student",
        exp / "feats/dev/feats.scp": "dimension: 39",
        f"scp:{exp}/50/post/post.scp": "encoding: log",
        exp / "ali/dev/ali.ark": "type: integer vector",
        finished.data / "dev/wav.scp": "sample rate: 16000",
        finished.data: "train labelled utterances: 40",
        exp / "50/unlabelled": "labelled utterances: 0",
    }
    for target, line in expected.items():
        assert line in cli("info", target).out.splitlines()


def test_a_change_reruns_exactly_what_depends_on_it(cli, data):
    initial_mtimes = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    run_pipeline(cli)
    assert initial_mtimes == {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    output = run_pipeline(cli, "--nj=3")
    assert parse_executed_steps(output) == set() and "plan:" not in output.err

    student_steps = {"50.student", "50.student.evaluate"}
    output = run_pipeline(cli, "--set=student.temperature=2")
    assert parse_executed_steps(output) - {"report"} == student_steps
    assert set(re.findall(r"plan: .*\((.*)\)", output.err)) == student_steps
    overrides = ["--set=student.temperature=2", "--set=teacher.hidden=12"]
    assert "run from --stage 4" in run_pipeline(cli, *overrides, "--stage=6", fails=True)
    assert parse_executed_steps(run_pipeline(cli, *overrides)) - {"report"} == student_steps | {
        "50.teacher",
        "50.post",
        "50.teacher.evaluate",
    }

    Path("exp/50/post/post.1.ark").write_bytes(b"")
    assert "run from --stage 5" in run_pipeline(cli, *overrides, "--stage=6", fails=True)
    assert parse_executed_steps(run_pipeline(cli, *overrides, "--stop-stage=6")) == {"50.post", "50.student"}

    shutil.copy(data / "test/audio/te0-00.wav", "old.wav")
    (data / "test/audio/te0-00.wav").write_bytes(Path("old.wav").read_bytes()[:-2] + b"\1\1")
    assert parse_executed_steps(run_pipeline(cli, *overrides, "--stop-stage=6")) == {
        "validate",
        "mfcc.test",
        "feats.test",
        "ali.test",
        "sets",
    }


def test_a_stage_with_missing_inputs_is_refused(cli, data):
    assert "run stage 1 first" in run_pipeline(cli, "--stage=4", fails=True)
    assert (
        "no such directory" in cli.expect_error("run", "--data=nowhere", "--exp=other") and not Path("other").exists()
    )


def test_the_dry_run_is_a_script_with_the_same_result(cli, data, finished):
    script = run_pipeline(cli, "--dry-run", "--nj=2", "--stop-stage=6").out
    assert not Path("exp").exists()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], check=True, env=os.environ | {"PATH": path})
    run_pipeline(cli, "--stage=7")
    assert read_results(Path("exp")) == read_results(finished.exp)
    Path("exp/50/teacher/weights.npz").touch()
    assert "run from --stage 5" in run_pipeline(cli, "--stage=6", fails=True)


def test_labels_outside_the_budget_do_not_affect_the_student(cli, data, finished):
    labelled_keys, rotation = set(read_keys(finished.exp / "50/labelled/ali.scp")), str.maketrans("abcd", "bcda")
    corrupted_lines = [
        line if line.split()[0] in labelled_keys else line[:-1] + line[-1].translate(rotation)
        for line in read_file_lines(data / "train/phones.ctm")
    ]
    (data / "train/phones.ctm").write_text("\n".join(corrupted_lines))
    run_pipeline(cli)
    for name in ("weights.npz", "priors.vec", "decoder.json"):
        assert Path("exp/50/student", name).read_bytes() == (finished.exp / "50/student" / name).read_bytes()


def test_partly_labelled_data_without_dev_or_test(cli, data):
    """Some training utterances have labels, and DATA/unlabelled has more audio."""
    shutil.rmtree(data / "dev")
    shutil.rmtree(data / "test")
    make_set(data / "unlabelled", ["un0", "un1"], 10, 4)
    (data / "unlabelled/phones.ctm").unlink()
    (data / "train/phones.ctm").write_text(
        "\n".join(line for line in read_file_lines(data / "train/phones.ctm") if line[5] in "01")
    )
    cli("run", "--data=data", "--exp=exp", *TINY_RUN, "--set=train.epochs=50")
    assert (len(read_file_lines("exp/100/labelled/ali.scp")), len(read_file_lines("exp/100/post/post.scp"))) == (14, 55)
    assert read_results(Path("exp"))[100, "student", "dev", "frame_accuracy"] > 80


def test_the_best_temperature_is_selected_and_a_second_budget_is_added(cli, data):
    run_pipeline(cli, "--temperatures=1,30")
    rows = [
        row
        for row in json.loads(Path("exp/results.json").read_text())
        if (row["set"], row["metric"]) == ("dev", "frame_accuracy")
    ]
    students = {row.get("variant"): row["value"] for row in rows if row["system"] == "student"}
    assert students.keys() == {None, "T1", "T30"} and students[None] == max(students["T1"], students["T30"])
    run_pipeline(cli, "--temperatures=1,30", "--budgets=12.50")
    assert Path("exp/12.50/student").is_dir() and {key[0] for key in read_results(Path("exp"))} == {12.5, 50}


def test_external_teacher_posteriors_replace_teacher_training(cli, data, finished):
    """Log-likelihoods at a third of the frame rate, from a command."""
    priors = np.array([1, 2, 3, 4, 5]) / 15
    labels = {
        key: ali
        for name in ("train", "dev", "test")
        for key, ali in read_table(f"scp:{finished.exp}/ali/{name}/ali.scp", INTEGERS).items()
    }
    write_table(
        "external",
        {
            key: (np.log(0.9 * np.eye(5)[ali[::3]] + 0.02) - np.log(priors)).astype(np.float32)
            for key, ali in labels.items()
        },
    )
    Path("priors").write_text("[ 1 2 3 4 5 ]\n")
    Path("classes").write_text("a 1\nb 0\nc 2\nd 3\nsil 4\n")
    flags = ["--teacher-posteriors=ark:cat external.ark |", "--teacher-encoding=loglike", "--teacher-priors=priors"]
    assert "class tables" in run_pipeline(cli, *flags, "--teacher-classes=classes", fails=True)
    assert "50.teacher" not in parse_executed_steps(run_pipeline(cli, *flags))
    scores = read_results(Path("exp"))
    assert scores[50, "teacher", "test", "frame_accuracy"] > 90 and scores[50, "student", "test", "frame_accuracy"] > 80
    Path("external.ark").touch()
    assert parse_executed_steps(run_pipeline(cli, *flags, "--stop-stage=5")) == {"post"}


def test_run_ends_with_the_student_and_the_unused_lexicon(finished):
    assert f"sslkd dump-posteriors {finished.exp / '50/student'} " in finished.out
    assert "--methods distill,selftrain" in finished.out


def test_each_network_has_a_tensorboard_directory(cli, data):
    script = run_pipeline(cli, "--dry-run", "--tensorboard=true").out
    for system in ("baseline", "teacher", "student"):
        assert f"--tensorboard={Path('exp/tensorboard/50', system).absolute()} " in script
