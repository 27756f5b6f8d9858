"""Streaming and ONNX inference against a posterior dump."""

import io
import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import soundfile

from sslkd.features.cmvn import CausalNormalizer
from sslkd.inference.recognizer import Recognizer
from sslkd.inference.streaming import stream_posteriors
from sslkd.nnet.streaming import StreamingStudent
from tests.support import ROOT, SSLKD, TINY_TRAIN, make_set, read_table


@pytest.fixture
def offline_results(cli):
    """The first utterance's samples, features and posteriors, for a model with causal normalisation."""
    make_set(Path("set").absolute(), ["s"], 3, 0)
    cli("compute-mfcc", "--dither=0", "scp:set/wav.scp", "ark,scp:raw.ark,raw.scp")
    cli("finish-feats", "--cmvn=causal", "--computed=scp:raw.scp", "set", "feats")
    Path("classes.txt").write_text("a 0\nb 1\nc 2\nd 3\nsil 4\n")
    cli("make-ali", "classes.txt", "set", "scp:feats/feats.scp", "ali")
    tables = ["--feats=scp:feats/feats.scp", "--ali=scp:ali/ali.scp"]
    cli("train", "--role=baseline", *TINY_TRAIN, "--layers=2", *tables, "model")
    cli("dump-posteriors", "model", "scp:feats/feats.scp", "ark:post.ark")
    samples = soundfile.read("set/audio/s-00.wav", dtype="int16")[0]
    return samples, read_table("scp:feats/feats.scp")["s-00"], read_table("ark:post.ark")["s-00"]


def stream_in_chunks(samples, chunk_size):
    student = StreamingStudent("model")
    return [
        *(student.feed(samples[start:][:chunk_size]) for start in range(0, len(samples), chunk_size)),
        student.finish(),
    ]


def test_posteriors_do_not_depend_on_chunk_size(offline_results):
    samples, _, posteriors = offline_results
    expected = np.concatenate(stream_in_chunks(samples, 10**6))
    for chunk_size in (7, 160, 1111):
        np.testing.assert_allclose(np.concatenate(stream_in_chunks(samples, chunk_size)), expected, atol=1e-3)
    # Live audio is dithered, and the table was not.
    np.testing.assert_allclose(np.exp(expected), np.exp(posteriors), atol=0.03)
    process = subprocess.run([*SSLKD, "stream-posteriors", "model"], input=samples.tobytes(), capture_output=True)
    np.testing.assert_allclose(np.loadtxt(process.stdout.splitlines()), expected, atol=1e-3)


def test_reported_latency_matches_first_output(offline_results):
    chunk_count = next(
        number for number, rows in enumerate(stream_in_chunks(offline_results[0][:3000], 8), 1) if len(rows)
    )
    assert chunk_count * 8 / 16000 - 0.0125 == pytest.approx(StreamingStudent("model").latency) == 0.1025


def test_onnx_chunks_match_the_dump(cli, offline_results):
    _, feats, posteriors = offline_results
    cli("export-onnx", "model", "model.onnx")
    session, rows = onnxruntime.InferenceSession("model.onnx"), []
    h = c = np.zeros((2, 1, 16), np.float32)
    for chunk in np.array_split(feats[:, None], 7):
        log_probs, h, c = session.run(None, {"feats": chunk, "h": h, "c": c})
        rows.append(log_probs[:, 0])
    np.testing.assert_allclose(np.concatenate(rows)[5:], posteriors[:-5], atol=1e-4)


def test_causal_normalisation_uses_only_past_frames():
    feats = np.random.default_rng(0).normal(3, 2, (50, 2))
    weights = (1 - 1 / 6000) ** np.arange(30)[::-1]
    mean = np.average(feats[:30], 0, weights)
    expected = (feats[29] - mean) / np.sqrt(np.average((feats[:30] - mean) ** 2, 0, weights))
    np.testing.assert_allclose(CausalNormalizer(True)(feats)[29], expected, rtol=1e-5)


def test_samples_split_between_reads_are_reassembled(offline_results):
    samples = offline_results[0][:4000]
    audio, output = io.BytesIO(samples.tobytes()), io.BytesIO()
    odd_sized_reader = SimpleNamespace(read1=lambda size: audio.read(333))
    frame_count = stream_posteriors(Recognizer(Path("model"), "cpu").open_stream(), odd_sized_reader, output)
    expected = np.concatenate(stream_in_chunks(samples, len(samples)))
    assert frame_count == len(expected)
    np.testing.assert_allclose(np.loadtxt(output.getvalue().splitlines()), expected, atol=1e-3)


@pytest.mark.parametrize("arguments", [["stream-posteriors", "model"], ["export-onnx", "model", "model.onnx"]])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"bidirectional": True}, "has bidirectional=true; use the student, or retrain with bidirectional=false"),
        ({"model": ["lstm", "mlp"], "stride": 2}, "retrain with model=lstm stride=1"),
    ],
)
def test_streaming_error_names_the_settings(cli, arguments, settings, expected):
    shutil.copytree(ROOT / "tests/stored/1/model", "model")
    header = json.loads(Path("model/model.json").read_text())
    header["settings"] |= {"model": ["lstm"], "bidirectional": False, "stride": 1} | settings
    Path("model/model.json").write_text(json.dumps(header))
    assert cli.expect_error(*arguments).endswith(expected)


def test_speaker_cmvn_cannot_stream(cli, finished):
    assert "features.cmvn=causal" in cli.expect_error("stream-posteriors", finished.exp / "50/student")
