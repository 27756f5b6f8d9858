"""train and dump-posteriors, as single commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from sslkd.data.posteriors import PosteriorReader, log_softmax
from sslkd.io.records import POSTERIORS, SparseRows
from sslkd.models.storage import Model
from sslkd.training.data.corpus import Corpus, Sources
from tests.support import TINY_TRAIN, make_frames, read_table, start_sslkd, wait_until, write_table

LABELS = ["--feats=scp:feats.scp", "--ali=scp:ali.scp"]
TEACHER = ["train", "--role=teacher", *TINY_TRAIN, *LABELS]
TWO_MICRO_BATCHES = [*TEACHER, "--batch-size=32", "--device=cpu"]
STUDENT = ["train", "--role=student", *TINY_TRAIN, "--feats=scp:feats.scp"]


@pytest.fixture(autouse=True)
def frames(cli):
    return make_frames(Path())


@pytest.fixture
def posteriors(frames):
    return {key: log_softmax(5 * np.eye(4, dtype=np.float32)[labels]) for key, labels in frames[1].items()}


def score_model(cli, model):
    cli("dump-posteriors", model, "scp:feats.scp", "ark:scored.ark")
    return float(cli("score-frames", "ark:scored.ark", "scp:ali.scp").out.split()[1])


def read_weights(model):
    return np.concatenate([array.ravel() for array in Model.read(Path(model)).weights.values()])


def test_student_learns_from_posteriors_without_labels(cli):
    cli(*TEACHER, "teacher")
    assert "MB of disk" in cli("dump-posteriors", "teacher", "scp:feats.scp", "ark,scp:post.ark,post.scp").err
    rows = np.concatenate(list(read_table("scp:post.scp").values()))
    np.testing.assert_allclose(np.exp(rows).sum(axis=1), 1, atol=1e-5)
    cli(*STUDENT, "--posteriors=scp:sort -r post.scp |", "student")
    assert score_model(cli, "teacher") > 93 and score_model(cli, "student") > 90


def test_tables_may_be_pipes_and_probabilities(cli, posteriors):
    write_table("post", {key: np.exp(rows) for key, rows in posteriors.items()})
    cli(*STUDENT, "--feats=ark:cat feats.ark |", "--posteriors=ark:cat post.ark |", "piped")
    cli(*STUDENT, "--posteriors=scp:post.scp", "plain")
    assert (read_weights("piped") == read_weights("plain")).all() and score_model(cli, "plain") > 90


def test_weights_depend_on_seed_but_not_on_thread_count(cli, monkeypatch):
    cli(*TWO_MICRO_BATCHES, "first")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cli(*TWO_MICRO_BATCHES, "again")
    cli(*TWO_MICRO_BATCHES, "--seed=1", "other")
    assert (read_weights("first") == read_weights("again")).all() and (
        read_weights("first") != read_weights("other")
    ).any()


def test_epochs_set_number_of_trained_frames(cli, frames):
    cli(*TEACHER, "--epochs=7", "model")
    total = sum(map(len, frames[1].values()))
    assert 0 <= Model.read(Path("model")).training["frames"] - 7 * total < 16 * 24


def test_paper_preset_keeps_best_epoch(cli):
    cli(
        "train",
        "--role=teacher",
        "--preset=paper",
        "--hidden=16",
        "--layers=1",
        "--epochs=12",
        "--batch-size=6",
        *LABELS,
        "--dev=.",
        "model",
    )
    model = Model.read(Path("model"))
    scores = [entry["dev_accuracy"] for entry in model.training["history"]]
    assert len(scores) == 12 and model.dev_accuracy == max(scores) > 80
    assert score_model(cli, "model") == pytest.approx(max(scores), abs=0.01)


def test_thousands_of_classes_stay_sparse_on_disk(cli, frames, kaldi):
    write_table("ali", {key: labels * 900 for key, labels in frames[1].items()})
    cli(*TEACHER, "--num-classes=3000", "--epochs=40", "teacher")
    cli("dump-posteriors", "teacher", "scp:feats.scp", "ark,scp:post.ark,post.scp")
    assert all(
        isinstance(r, SparseRows) and r.classes.shape[1] == 20 for r in read_table("scp:post.scp", POSTERIORS).values()
    )
    kaldi("copy-post scp:post.scp ark:foreign.ark")
    assert "--num-classes" in cli.expect_error(*STUDENT, "--posteriors=ark:foreign.ark", "student")
    cli(*STUDENT, "--posteriors=ark:foreign.ark", "--num-classes=3000", "--epochs=60", "student")
    assert score_model(cli, "student") > 80


def test_student_trains_on_kaldi_ali_to_post_output(cli, kaldi):
    cli(*STUDENT, "--posteriors=ark:ali-to-post scp:ali.scp ark:- |", "--num-classes=4", "student")
    assert score_model(cli, "student") > 90


def test_output_encodings_decode_to_same_posteriors(cli):
    cli(*TEACHER, "teacher")
    outputs = {}
    for flag in ("--top-k=0", "--top-k=2", "--compress", "--output=loglikes"):
        cli("dump-posteriors", flag, "teacher", "ark:feats.ark", "ark:out.ark")
        outputs[flag] = np.concatenate([rows.to_dense(4) for _, rows in PosteriorReader("ark:out.ark")])
    dense, priors = outputs["--top-k=0"], Model.read(Path("teacher")).priors
    np.testing.assert_allclose(outputs["--compress"], dense, atol=1e-3)
    np.testing.assert_allclose(outputs["--output=loglikes"], dense, atol=1e-4)
    assert (outputs["--top-k=2"].argmax(1) == dense.argmax(1)).all() and (
        (outputs["--top-k=2"] > -50).sum(1) == 2
    ).all()
    np.testing.assert_allclose(
        np.concatenate(list(read_table("ark:out.ark").values())), dense - np.log(priors), atol=1e-5
    )
    np.testing.assert_allclose(priors, np.exp(dense).mean(axis=0), atol=0.01)


@pytest.mark.parametrize("jobs", [3, 30])
def test_concatenated_shards_equal_single_dump(cli, jobs):
    cli(*TEACHER, "teacher")
    make_frames(Path("more"), utterances=80)
    cli("dump-posteriors", "teacher", "scp:more/feats.scp", "ark:whole.ark")
    for job in range(1, jobs + 1):
        cli("dump-posteriors", f"--shard={job}/{jobs}", "teacher", "scp:more/feats.scp", f"ark:{job}.ark")
    assert b"".join(Path(f"{job}.ark").read_bytes() for job in range(1, jobs + 1)) == Path("whole.ark").read_bytes()


def test_small_length_differences_are_trimmed_and_counted(cli, frames):
    labels = frames[1]
    write_table("ali", labels | {"u000": labels["u000"][:-2], "u001": np.append(labels["u001"], np.int32(0))})
    assert "2 utterances" in cli(*TEACHER, "model").err


def test_invalid_input_keeps_existing_model(cli, frames, posteriors):
    cli(*TEACHER, "model")
    before, (feats, labels) = read_weights("model"), frames
    Path("classes.txt").write_text("a 0\nb 1\nc 2\nd 3\n")
    described = write_table("named", posteriors, {"classes": list("abdc")})
    cases = {
        "subsampling": [*TEACHER, "--ali", write_table("short", labels | {"u003": labels["u003"][::3]})],
        "ali-to-pdf": [*TEACHER, "--num-classes=3"],
        "in common": [*TEACHER, "--ali", write_table("other", {"x": labels["u000"]})],
        "NaN": [*TEACHER, "--feats", write_table("nan", feats | {"u005": feats["u005"] * np.nan})],
        "columns": [*TEACHER, "--feats", write_table("narrow", feats | {"u005": feats["u005"][:, :3]})],
        "lacks u023": [*TEACHER, "--feats", write_table("few", dict(list(feats.items())[:-1])).replace("scp", "ark")],
        "column 2 is 'c' against 'd'": [*STUDENT, "--posteriors", described, "--classes=classes.txt"],
        "4 columns": [*STUDENT, "--posteriors", write_table("post", posteriors), "--num-classes=5"],
        "no posteriors for u023": [*STUDENT, "--posteriors=scp:head -n 23 post.scp |"],
        "sums to": [
            *STUDENT,
            "--posteriors",
            write_table("logits", {key: rows + 1 for key, rows in posteriors.items()}),
        ],
        "needs --posteriors": STUDENT,
        "diverged": [*TEACHER, "--learning-rate=1e4"],
    }
    for message, arguments in cases.items():
        assert message in cli.expect_error(*arguments, "model")
    assert (read_weights("model") == before).all()
    assert " 6; " in cli.expect_error("dump-posteriors", "model", "scp:narrow.scp", "ark:out.ark")


def test_damaged_and_newer_models_are_refused(cli):
    cli(*TEACHER, "model")
    header = json.loads(Path("model/model.json").read_text())
    arrays = dict(np.load("model/weights.npz"))
    np.savez("model/weights.npz", **arrays | {"scale": arrays["scale"] * np.inf})
    assert "'scale' in weights.npz has NaN or Inf" in cli.expect_error("info", "model")
    np.savez("model/weights.npz", mean=np.array([{}]))
    assert "damaged" in cli.expect_error("info", "model")
    Path("model/model.json").write_text(json.dumps(header | {"format_version": 3}))
    assert "upgrade" in cli.expect_error("info", "model")


def test_divergence_keeps_the_last_good_checkpoint(cli):
    message = cli.expect_error(*TEACHER, "--learning-rate=300", "--epochs=400", "--checkpoint-seconds=0", "model")
    assert "model.partial/checkpoint.npz" in message and not Path("model").exists()
    assert np.isfinite(np.load("model.partial/checkpoint.npz")["output.weight"]).all()


@pytest.mark.parametrize(
    "flags", [[], ["--ranks=2", "--device=cpu"], ["--chunk=0", "--mixup=0", "--stretch=0", "--keep-best", "--dev=."]]
)
def test_killed_run_resumes_to_same_weights(cli, flags):
    command = [*TEACHER, "--epochs=40", "--checkpoint-seconds=0.02", *flags]
    cli(*command, "undisturbed")
    process = start_sslkd(*command, "model", start_new_session=True)
    wait_until(Path("model.partial/checkpoint.npz").exists)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    shutil.copytree("model.partial", "changed.partial")
    assert "resuming" in cli(*command, "model").err
    assert (read_weights("model") == read_weights("undisturbed")).all()
    assert "afresh" in cli(*TEACHER, "changed").err


def test_two_ranks_match_one_process(cli):
    cli(*TWO_MICRO_BATCHES, "one")
    cli(*TWO_MICRO_BATCHES, "--ranks=2", "two")
    assert (read_weights("one") == read_weights("two")).all()


def test_srun_ranks_match_one_process(cli):
    cli(*TWO_MICRO_BATCHES, "one")
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "GLOO_SOCKET_IFNAME": "lo"}
    tasks = [os.environ | step | {"SLURM_PROCID": task, "SLURM_LOCALID": task} for task in "01"]
    processes = [start_sslkd(*TWO_MICRO_BATCHES, "--srun", "two", env=env) for env in tasks]
    assert [process.communicate() and process.returncode for process in processes] == [0, 0]
    assert (read_weights("one") == read_weights("two")).all()


def test_torchrun_ranks_match_one_process(cli):
    """In a network namespace of its own, since torchrun listens on every address."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    cli(*TWO_MICRO_BATCHES, "one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*isolated, *torchrun, "-m", "sslkd", *TWO_MICRO_BATCHES, "two"], check=True)
    assert (read_weights("one") == read_weights("two")).all()


def test_error_in_rank_is_one_line(cli):
    assert "ali-to-pdf" in cli.expect_error(*TWO_MICRO_BATCHES, "--ranks=2", "--num-classes=2", "model")


def test_more_ranks_than_gpus_are_refused(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "a GPU each" in cli.expect_error(*TEACHER, "--device=auto", "--ranks=2", "model")


def test_prior_matching_corrects_biased_teacher(frames, posteriors):
    write_table(
        "post", {key: log_softmax(rows / 3 + [0.8, 0, 0, 0]).astype(np.float32) for key, rows in posteriors.items()}
    )
    corpus = Corpus(Sources("scp:feats.scp", "scp:ali.scp", "scp:post.scp"), {})
    corpus.match_priors(corpus.read_spans(corpus.spans))
    matched = np.exp(log_softmax(corpus.read_spans(corpus.spans).posteriors.log_probs))
    np.testing.assert_allclose(matched.mean(0), np.eye(4)[np.concatenate(list(frames[1].values()))].mean(0), atol=0.003)


def test_autoencoder_trains_on_unlabelled_frames(cli, frames):
    write_table("few", dict(list(frames[1].items())[:6]))
    flags = ["--model=mlp", "--reconstruction=1", "--labelled-share=0.5", "--ali=scp:few.scp"]
    cli(*TEACHER, *flags, "model")
    assert Model.read(Path("model")).training["data_frames"] == sum(map(len, frames[1].values()))
    assert score_model(cli, "model") > 90


def test_tensorboard_shows_only_the_latest_training(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for seed in (1, 2):
        cli(*TEACHER, "--dev=.", f"--seed={seed}", "--tensorboard=curves", "model")
    events, history = EventAccumulator("curves").Reload(), Model.read(Path("model")).training["history"]
    actual = [(event.step, pytest.approx(event.value)) for event in events.Scalars("dev_accuracy")]
    assert actual == [(entry["update"], entry["dev_accuracy"]) for entry in history]
    for name in ("loss", "learning_rate"):
        assert events.Scalars(name)[-1].value < events.Scalars(name)[1].value
