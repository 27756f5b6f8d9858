"""Training and dumping on a GPU, against the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

from sslkd.models.storage import Model
from tests.models.frontends.test_encoders import save_checkpoint
from tests.models.frontends.test_states import audio  # noqa: F401
from tests.support import TINY_TRAIN, make_frames, read_table, start_sslkd, wait_until
from tests.training.ctc_support import TINY_CTC, make_transcribed_frames
from tests.training.test_streams import TRAIN as STREAM_TRAIN
from tests.training.test_streams import sources  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TRAIN = ["train", *TINY_TRAIN, "--feats=scp:feats.scp", "--ali=scp:ali.scp"]
TEACHER = [*TRAIN, "--role=teacher"]
UTTERANCES = ["--chunk=0", "--stretch=0", "--mixup=0"]


@pytest.fixture(autouse=True)
def frames(cli):
    return make_frames(Path())


def read_weights(model):
    return np.concatenate([array.ravel() for array in Model.read(Path(model)).weights.values()])


@pytest.mark.parametrize("flags", [[], ["--cuda-graphs"], ["--precision=bf16"], UTTERANCES])
def test_cuda_training_learns_and_is_deterministic(cli, flags):
    for name in ("first", "again"):
        cli(*TEACHER, "--device=cuda", *flags, name)
    assert (read_weights("first") == read_weights("again")).all()
    cli("dump-posteriors", "first", "scp:feats.scp", "ark:scored.ark")
    assert float(cli("score-frames", "ark:scored.ark", "scp:ali.scp").out.split()[1]) > 93


@pytest.mark.parametrize("graphs", ["true", "false"])
@pytest.mark.parametrize(
    "flags",
    [
        ["--role=teacher", "--model=lstm,mlp"],
        ["--role=baseline", "--mmi=0.5"],
        ["--role=baseline", "--optimizer=muon"],
        ["--role=baseline", "--optimizer=sgd", "--schedule=cyclic"],
        ["--role=teacher", "--model=mlp", "--reconstruction=1"],
        ["--role=student", "--posteriors=scp:dense.scp", "--hard-weight=0.5"],
        ["--role=student", "--posteriors=scp:sparse.scp", "--hard-weight=0.5"],
    ],
)
def test_cuda_weights_match_cpu(cli, flags, graphs):
    cli(*TEACHER, "--device=cpu", "--epochs=2", "teacher")
    for name, top_k in (("dense", 0), ("sparse", 2)):
        cli("dump-posteriors", f"--top-k={top_k}", "teacher", "scp:feats.scp", f"ark,scp:{name}.ark,{name}.scp")
    for device in ("cpu", "cuda"):
        cli(
            *TRAIN,
            *flags,
            "--epochs=3",
            "--buffer-mb=0.04",
            "--precision=fp32",
            f"--cuda-graphs={graphs}",
            f"--device={device}",
            device,
        )
    np.testing.assert_allclose(read_weights("cuda"), read_weights("cpu"), atol=2e-3)


def test_graph_replay_equals_eager_updates(cli):
    assert "CUDA graph" in cli(*TEACHER, "--device=cuda", "--buffer-mb=0.04", "--cuda-graphs=true", "replayed").err
    assert "CUDA graph" not in cli(*TEACHER, "--device=cuda", "--buffer-mb=0.04", "--cuda-graphs=false", "eager").err
    assert (read_weights("replayed") == read_weights("eager")).all()


def test_killed_cuda_run_resumes_to_same_weights(cli):
    command = [*TEACHER, "--device=cuda", "--cuda-graphs=true", "--epochs=1000", "--checkpoint-seconds=0.05"]
    cli(*command, "uninterrupted")
    process = start_sslkd(*command, "model")
    wait_until(Path("model.partial/checkpoint.npz").exists)
    process.kill()
    process.communicate()
    assert "resuming" in cli(*command, "model").err
    assert (read_weights("model") == read_weights("uninterrupted")).all()


def test_cuda_posteriors_match_cpu(cli):
    cli(*TEACHER, "--model=lstm,mlp", "teacher")
    for device in ("cpu", "cuda"):
        cli("dump-posteriors", f"--device={device}", "teacher", "scp:feats.scp", f"ark:{device}.ark")
    expected, actual = read_table("ark:cpu.ark"), read_table("ark:cuda.ark")
    assert list(actual) == list(expected)
    np.testing.assert_allclose(np.vstack(list(actual.values())), np.vstack(list(expected.values())), atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--precision=bf16"], ["--model=lstm"]])
def test_cuda_ctc_training_learns_and_is_deterministic(cli, flags):
    make_transcribed_frames(Path("ctc"))
    for name in ("first", "again"):
        cli(*TINY_CTC, "--dev=ctc", "--device=cuda", *flags, name)
    assert (read_weights("first") == read_weights("again")).all()
    assert Model.read(Path("first")).dev_accuracy > 90


def test_cuda_ctc_weights_and_posteriors_match_cpu(cli):
    make_transcribed_frames(Path("ctc"))
    # Masks are drawn for each micro-batch, and a GPU has fewer of those.
    flags = ["--epochs=2", "--precision=fp32", "--dropout=0", "--time-mask=0", "--channel-mask=0"]
    for device in ("cpu", "cuda"):
        cli(*TINY_CTC, *flags, f"--device={device}", device)
        cli("dump-posteriors", f"--device={device}", "cpu", "scp:ctc/feats.scp", f"ark:{device}.ark")
    np.testing.assert_allclose(read_weights("cuda"), read_weights("cpu"), atol=2e-3)
    expected, actual = (np.vstack(list(read_table(f"ark:{device}.ark").values())) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_cuda_streaming_student_learns_and_is_deterministic(cli, sources):  # noqa: F811
    tables = [f"--posteriors={sources.posteriors}", f"--states={sources.states}"]
    for name in ("first", "again"):
        cli(
            *STREAM_TRAIN,
            "--hidden=16",
            "--layers=2",
            "--epochs=20",
            "--batch-steps=150",
            *tables,
            "--device=cuda",
            name,
        )
    assert (read_weights("first") == read_weights("again")).all()
    history = Model.read(Path("first")).training["history"]
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_cuda_encoder_states_match_cpu(cli, audio, kind):  # noqa: F811
    save_checkpoint(kind)
    cli("make-encoder", "--layers=2", "--cpu-precision=fp32", kind, "encoder")
    for device in ("cpu", "cuda"):
        cli("encode-audio", f"--device={device}", "encoder", "audio", f"ark:{device}.ark")
    expected, actual = (np.vstack(list(read_table(f"ark:{device}.ark").values())) for device in ("cpu", "cuda"))
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
