"""Pipeline runs with repeats, variants, custom models and graph learners."""

import json
from pathlib import Path

from sslkd.models.storage import Model
from tests.support import ROOT, TINY_RUN, read_keys, read_results


def test_repeats_generations_and_the_oracle(cli, data):
    flags = ["--budgets=25", "--draw=speaker", "--repeats=2", "--oracle=true", "--generations=2"]
    output = cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags, "--set=teacher.model=lstm,mlp")
    rows = json.loads(Path("exp/results.json").read_text())
    assert {row.get("variant") for row in rows} == {None, "seed-1"} and "seeds" in output.out
    assert read_results(Path("exp"))[100, "oracle", "test", "frame_accuracy"] > 80
    first_seed_keys, second_seed_keys = (read_keys(f"exp/25/{prefix}labelled/utt2spk") for prefix in ("", "seed-1/"))
    assert first_seed_keys != second_seed_keys and len({key[:3] for key in first_seed_keys}) == 2
    teacher_accuracies = [Model.read(Path(f"exp/25/teacher{suffix}")).dev_accuracy for suffix in ("", "-1", "-2")]
    assert (
        teacher_accuracies[0] == max(teacher_accuracies[1:])
        and Model.read(Path("exp/25/seed-1/student")).settings.seed == 1
    )


def test_teachers_read_adapted_features_and_the_student_does_not(cli, data):
    def plan_commands(*flags):
        script = cli("run", "--data=data", "--exp=exp", "--budgets=10", *flags, "--dry-run").out.splitlines()
        return {line.rpartition("exp/10/")[2]: line for line in script}

    commands = plan_commands()
    adapted_outputs = {name for name, line in commands.items() if "adapted/feats.scp" in line}
    assert {"teacher-1", "teacher-2", "teacher-3"} < adapted_outputs and any(
        "post.partial" in n for n in adapted_outputs
    )
    assert adapted_outputs.isdisjoint({"student", "baseline", "first-pass"})
    assert "--init" not in commands["teacher-2"] and "10/teacher-2 " in commands["teacher-3"].partition("--init")[2]
    for flag in ("--adapt-speakers=false", "--generations=1", "--set=features.splice=2", "--feature-kind=fbank"):
        assert "first-pass" not in plan_commands(flag)
    assert "first-pass" in plan_commands("--generations=1", "--adapt-speakers=true")


def test_each_student_variant_changes_one_setting(cli, data):
    flags = ["--budgets=10,100", "--temperatures=paper", "--lambdas=0.5", "--schedules=adam", "--smooth-teacher"]
    script = cli("run", "--data=data", "--exp=exp", *flags, "--dry-run").out.splitlines()
    training_commands = {line.rpartition("exp/")[2]: line for line in script if line.startswith("sslkd train")}
    assert (
        sum(name.startswith("10/student") for name in training_commands) == 16 and "100/oracle" not in training_commands
    )
    assert (
        "--temperature=800" in training_commands["10/student-T800"]
        and "--hard-weight=0.5" in training_commands["10/student-L0.5"]
    )
    assert (
        "--optimizer=adam" in training_commands["10/student-adam"]
        and "pmp.train.scp" in training_commands["10/student-pmp"]
    )


def test_a_custom_model_and_loss_are_trained(cli, finished, monkeypatch):
    exp, config = finished.exp, f"--config={ROOT}/egs/own_model/own.yaml"
    assert "PYTHONPATH" in cli.expect_error("run", f"--data={finished.data}", "--exp=exp", config)
    monkeypatch.syspath_prepend(ROOT / "egs/own_model")
    script = cli("run", f"--data={finished.data}", f"--exp={exp}", "--budgets=50", config, *TINY_RUN, "--dry-run").out
    (command,) = (line.split() for line in script.splitlines() if "--role=student" in line)
    cli(*command[1:-1], "own")
    model = Model.read(Path("own"))
    assert "bodies.0.gru.weight_ih_l0" in model.weights and model.settings.loss == "own:FocalLoss"
    assert model.dev_accuracy > 80 and script.count("--model=own:Gru") == 2


def test_graph_learners_on_frames_and_segments(cli, data):
    flags = ["--budgets=50", "--methods=graph,segments", "--set=gmm.gaussians=2", "--set=fisher.features=40"]
    assert "transductive" in cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags).out
    scores, learners = read_results(Path("exp")), ["lp", "mp", "mad", "pmp"]
    for system in ("mlp", "sssae", *learners):
        assert scores[50, system, "test", "frame_accuracy"] > 85 and Path("exp/50", system, "test.post.scp").exists()
    for system in ("hmm", *(f"segment-{name}" for name in learners)):
        assert scores[50, system, "test", "segment_accuracy"] > 90
    cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags, "--methods=segments")
    assert read_results(Path("exp")) == scores and "dimension: 39" in cli("info", "exp/50/segments/gmm").out
