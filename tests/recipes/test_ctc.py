"""--methods ctc: whole runs on tones, and the dependencies between its steps."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from sslkd.recipes.settings import resolve_settings
from sslkd.recipes.stages import Pipeline
from sslkd.workflow.step import collect_dependencies
from tests.models.frontends.test_encoders import save_checkpoint
from tests.support import read_results

NETWORK = {"hidden": 32, "layers": 2, "epochs": 20, "batch_steps": 250, "learning_rate": 0.02}
RUN = ["run", "--data=data", "--exp=exp", "--methods=ctc", *(f"--set=train.{k}={v}" for k, v in NETWORK.items())]


@pytest.fixture
def transcripts(data):
    for path in [data / "lexicon.txt", *data.glob("*/phones.ctm")]:
        path.unlink()
    return data


def plan_steps(data, **values):
    settings = resolve_settings({"methods": "ctc", "teacher_encoder": "name", "budgets": "3m,10m"} | values)
    pipeline = Pipeline(data, data.parent / "exp", settings)
    steps = pipeline.plan_shared_steps()
    steps += [step for budget in settings.budgets for step in pipeline.plan_budget_steps(budget, settings.methods)]
    assert len({step.name for step in steps}) == len(set(map(repr, steps)))
    return {step.name: step for step in steps}


def test_run_without_an_encoder_stops_early_and_resumes(cli, transcripts):
    shutil.rmtree(transcripts / "test")
    (transcripts / "lm_text.txt").unlink()
    arguments = [*RUN, "--budgets=50", "--set=ctc.student=false", "--set=ctc_round.epochs=2"]
    assert f"recognize --format txt {Path('exp/50/ctc-teacher').absolute()} " in cli(*arguments).out
    assert read_results(Path("exp"))[50, "ctc-teacher", "dev", "wer"] == 0
    assert Path("exp/50/ctc-teacher-round-1/wer.json").exists() and not Path("exp/50/ctc-teacher-round-3").exists()
    assert not any(Path("exp", name).exists() for name in ("mfcc", "ali", "50/ctc-student"))
    assert "running" not in cli(*arguments, "--stage=5").err


def test_script_with_an_encoder_gives_complete_models(cli, transcripts):
    """The commands run in this process, which is faster than a process for each."""
    save_checkpoint("whisper")
    values = ["ctc.rounds=1", "ctc_encoder.layers=2", "ctc_encoder.tuned_layers=1", "ctc_student.look_ahead=3"]
    values += [f"ctc_{name}.epochs=2" for name in ("seed", "round", "baseline", "student")]
    flags = ["--budgets=0.2m", "--teacher-encoder=whisper", *(f"--set={value}" for value in values)]
    for line in cli(*RUN, *flags, "--dry-run").out.splitlines():
        if "sslkd" in (words := shlex.split(line, comments=True)):
            cli(*words[words.index("sslkd") + 1 :])
    systems = {"ctc-seed", "ctc-teacher", "ctc-baseline", "ctc-student"}
    assert {key[1:] for key in read_results(Path("exp"))} >= {(name, "test", "cer") for name in systems}
    decoders = {path.parent.name: json.loads(path.read_text()) for path in Path().glob("exp/*/*/ctc_decoder.json")}
    dev_errors = {name: decoder["dev_wer"] + decoder["dev_cer"] for name, decoder in decoders.items()}
    assert dev_errors["ctc-teacher"] == min(dev_errors["ctc-seed"], dev_errors["ctc-teacher-round-1"])

    Path("exp/0.2m/ctc-teacher").rename("model")
    for directory in ("exp", "whisper"):
        shutil.rmtree(directory)
    assert str(Path.cwd()) not in Path("model/model.json").read_text()
    cli("recognize", "--format=txt", "--output=out", "model", "data/test/audio/te0-00.wav")
    assert set(Path("out/te0-00.txt").read_text()) <= set("abcd \n")


def test_training_reads_no_other_transcripts_and_no_test_audio(transcripts):
    steps = plan_steps(transcripts)
    exp = transcripts.parent / "exp"
    for step in collect_dependencies([steps["10m.ctc-student.tune"]], list(steps.values())):
        if step.stage > 3 and step.name != "10m.lm.text":
            texts = {path.parent for path in step.inputs if path.name == "text" and "rounds" not in path.parts}
            assert texts <= {exp / name for name in ("sets/dev", "3m/labelled", "10m/labelled", "10m/states/labelled")}
            assert not any("test" in path.relative_to(transcripts.parent).parts for path in step.inputs)
    assert steps["10m.lm.text"].outputs[0] in steps["10m.ctc-graph"].inputs
    assert [name for name in steps if name.endswith("states.audio")] == ["3m.states.audio"]


@pytest.mark.parametrize(
    ("values", "expected_names"),
    [
        ({"ctc_selection": {"min_confidence": 0.8}}, {f"ctc-teacher-round-{n}.selection" for n in range(1, 5)}),
        ({"ctc_student": {"epochs": 3}}, {"ctc-student"}),
        ({"ctc": {"rounds": 2}}, {"ctc-teacher"}),
    ],
)
def test_a_setting_changes_only_its_own_steps(transcripts, values, expected_names):
    default_steps = plan_steps(transcripts, budgets="100")
    changed_names = {
        name for name, step in plan_steps(transcripts, budgets="100", **values).items() if step != default_steps[name]
    }
    assert changed_names == {f"100.{name}" for name in expected_names}


def test_missing_transcripts_and_mixed_budgets_are_refused(cli, transcripts):
    assert "give minutes or percentages" in cli.expect_error(*RUN, "--budgets=10,10m")
    (transcripts / "train/text").unlink()
    assert "train/text: is missing; --methods ctc needs" in cli.expect_error(*RUN)


def test_a_default_run_on_transcripts_names_the_method(cli, transcripts):
    arguments = ["run", "--data=data", "--exp=exp", "--stop-stage=0"]
    assert "--methods ctc gives words" in cli(*arguments).err
    assert "--methods ctc" not in cli(*arguments, "--methods=distill").err
