"""The streaming CTC student, trained on tones: live words, and its NumPy and ONNX forms against PyTorch."""

import gc
import io
import json
import re
import runpy
import signal
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import soundfile

from sslkd.cli.main import execute_command
from sslkd.data.ctc_units import BLANK, SPACE, CtcUnits
from sslkd.errors import UserError
from sslkd.features.online import read_sample_chunks
from sslkd.inference.causal_runner import CausalRunner
from sslkd.inference.word_stream import PhraseSearch, stream_words
from sslkd.models.storage import Model
from sslkd.nnet.streaming import StreamingStudent, WordStream
from tests.support import LEXICON, ROOT, SAMPLE_RATE, SSLKD, read_table, synthesize_tones

PHRASES = [["ab", "cad", "dc"], ["bac", "db"]]


def synthesize_words(words, random):
    phones = ["sil", *(phone for word in words for phone in [*word, "sil"])]
    return synthesize_tones(phones, 160 * random.integers(8, 13, len(phones)), random)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("student"), np.random.default_rng(0)
    texts = {f"u{index:02}": random.choice(list(LEXICON), random.integers(2, 7)) for index in range(40)}
    for key, words in texts.items():
        soundfile.write(directory / f"{key}.wav", synthesize_words(words, random), SAMPLE_RATE)
    (directory / "wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in texts))
    (directory / "text").write_text("".join(f"{key} {' '.join(words)}\n" for key, words in texts.items()))
    (directory / "utt2spk").write_text("".join(f"{key} speaker\n" for key in texts))
    network = "--hidden=32 --layers=2 --look-ahead=3 --epochs=20 --batch-steps=250 --learning-rate=0.02"
    augmentation = "--warp=0 --babble=0 --time-mask=0 --channel-mask=0 --non-speech=0.3 --augment-passes=20"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        for command in [
            "compute-fbank --dither=0 scp:wav.scp ark,scp:raw.ark,raw.scp",
            "finish-feats --cmvn=none --deltas=0 --computed=scp:raw.scp . fbank",
            "make-units text units",
            f"train --criterion=ctc --role=baseline {network} {augmentation} --units=units --text=text "
            "--feats=scp:fbank/feats.scp model",
            "dump-posteriors model scp:fbank/feats.scp ark:post.ark",
            "make-ctc-graph --transcripts=text units graph",
            "tune-ctc --dev=. graph ark:post.ark model",
        ]:
            assert execute_command(command.split()) == 0
    return directory / "model"


@pytest.fixture(scope="module")
def samples():
    random = np.random.default_rng(1)
    pause = synthesize_tones(["sil"], [SAMPLE_RATE], random)
    return np.concatenate([synthesize_words(PHRASES[0], random), pause, synthesize_words(PHRASES[1], random)])


def feed_chunks(model, samples, chunk_size):
    stream = WordStream(model)
    chunks = (samples[start : start + chunk_size] for start in range(0, len(samples), chunk_size))
    return [result for chunk in chunks for result in stream.feed(chunk)] + stream.finish()


def compute_live_posteriors(model, samples):
    runner = CausalRunner(Model.read(model))
    return np.concatenate(runner.accept_samples(samples) + runner.flush_blocks())


def test_phrases_end_at_pauses_for_any_chunk_size(model, samples):
    results = feed_chunks(model, samples, len(samples))
    first, second = (result for result in results if result.final)
    assert [first.text.split(), second.text.split()] == PHRASES
    assert not results[0].final and len(results) > 5
    assert first.words[-1].end + 0.8 < second.words[0].start < second.words[-1].end <= len(samples) / SAMPLE_RATE
    for chunk_size in (7, 960, 1111):
        assert feed_chunks(model, samples, chunk_size) == results


def test_live_posteriors_match_the_dump(model):
    for key, expected in list(read_table(f"ark:{model.parent}/post.ark").items())[:6]:
        samples = soundfile.read(model.parent / f"{key}.wav", dtype="int16")[0]
        np.testing.assert_allclose(compute_live_posteriors(model, samples), expected, atol=1e-3)
        student = StreamingStudent(model)
        rows = [*map(student.feed, np.array_split(samples, 23)), student.finish()]
        # This class dithers the audio.
        np.testing.assert_allclose(np.exp(np.concatenate(rows)), np.exp(expected), atol=0.05)


def test_posteriors_depend_on_neither_gain_nor_distant_audio(model, samples):
    context = np.tile(samples, 2)
    expected = compute_live_posteriors(model, context)[-20:]
    np.testing.assert_allclose(compute_live_posteriors(model, context / 300)[-20:], expected, atol=1e-3)
    prefix = np.random.default_rng(0).normal(0, 20000, 9600)
    np.testing.assert_allclose(compute_live_posteriors(model, np.append(prefix, context))[-20:], expected, atol=1e-3)


def test_reported_latency_bounds_the_delay_of_each_step(model, samples):
    runner, delays = CausalRunner(Model.read(model)), []
    for end in range(80, 8000, 80):
        for _ in range(sum(map(len, runner.accept_samples(samples[end - 80 : end])))):
            delays.append(end / SAMPLE_RATE - len(delays) * runner.step_seconds)
    assert max(delays) == pytest.approx(runner.latency)


@pytest.mark.parametrize("deviation", [0, 3, 3000])
def test_silence_and_noise_give_no_words(model, deviation):
    noise = np.random.default_rng(0).normal(0, deviation, 5 * SAMPLE_RATE)
    assert not [word for result in feed_chunks(model, noise, 1600) for word in result.words]


def test_memory_does_not_grow_with_the_stream(model, samples):
    stream, sizes = WordStream(model), []
    stream.feed(samples)
    tracemalloc.start()
    for _ in range(6):
        stream.feed(samples)
        # The interpreter's attribute cache keeps up to 4,096 of the names that Numba's dispatcher creates.
        sys._clear_internal_caches()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 10_000


def test_speech_without_pauses_is_cut_between_words(model):
    units, search = CtcUnits.read(model), PhraseSearch(model, 0.03)
    path = [*units.spell_word("cad"), BLANK, BLANK, BLANK, SPACE] * 150
    rows = np.log(np.eye(len(units.classes), dtype=np.float32)[path] + 1e-6)
    results = search.advance_blocks(rows[:, None]) + search.finalize_phrase()
    first, second = (result for result in results if result.final)
    assert 19.8 < first.words[-1].end < 20.3
    assert f"{first.text} {second.text}".split() == ["cad"] * 150


def test_samples_split_between_reads_give_the_same_lines(model, samples):
    audio, output = io.BytesIO(samples.tobytes() + b"\0"), io.BytesIO()
    stream_words(WordStream(model), read_sample_chunks(SimpleNamespace(read1=lambda _: audio.read(333))), output)
    expected = [result.format_json() for result in feed_chunks(model, samples, len(samples))]
    assert output.getvalue().decode().splitlines() == expected


def test_command_prints_live_results_and_ends_the_phrase_on_interrupt(model, samples):
    command = [sys.executable, "-X", "importtime", *SSLKD[1:], "stream-words", model]
    # A shell's background job ignores SIGINT, and its children inherit that.
    reset_signal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        open(model.parent / "log", "w+") as log,
        subprocess.Popen(command, **pipes, stderr=log, preexec_fn=reset_signal) as process,
    ):
        process.stdin.write(samples[:SAMPLE_RATE].tobytes())
        process.stdin.flush()
        assert json.loads(process.stdout.readline()).keys() == {"final", "text"}
        process.send_signal(signal.SIGINT)
        last = json.loads(process.stdout.readlines()[-1])
        assert process.wait() == 130
    assert last["final"] and list(last["words"][0]) == ["word", "start", "end", "confidence"]
    assert not re.search(r"Traceback|\| +(torch|transformers)$", Path(log.name).read_text(), re.MULTILINE)


def test_onnx_chunks_match_live_posteriors(cli, model, samples):
    samples = samples[: len(samples) // 480 * 480].astype(np.float32)
    # The graph's initial state has 240 samples of zeros.
    expected = compute_live_posteriors(model, np.append(np.zeros(240), samples))[:-3]
    cli("export-onnx", model, "model.onnx")
    session, rows = onnxruntime.InferenceSession("model.onnx"), []
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    for chunk in np.split(samples, [480, 1440, 9600]):
        log_posteriors, state = session.run(None, {"samples": chunk, "state": state})
        rows.append(log_posteriors)
    np.testing.assert_allclose(np.exp(np.concatenate(rows)[3:]), np.exp(expected), atol=1e-3)


def test_documented_onnx_example_recognizes_a_file(cli, model, samples, monkeypatch, capfd):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/streaming.md").read_text(), re.DOTALL)
    Path("example.py").write_text(next(block for block in blocks if "import onnxruntime" in block))
    soundfile.write("new.wav", samples, SAMPLE_RATE)
    for path, flags in {"float.onnx": [], "int8.onnx": ["--int8"]}.items():
        cli("export-onnx", *flags, model, path)
        monkeypatch.setattr(sys, "argv", ["example.py", path, "new.wav"])
        runpy.run_path("example.py")
        assert capfd.readouterr().out.split() == PHRASES[0] + PHRASES[1]
    assert Path("int8.onnx").stat().st_size < Path("float.onnx").stat().st_size - 25_000


def test_weights_of_another_shape_are_refused(model):
    stored = Model.read(model)
    stored.weights["bodies.0.blocks.1.expand.weight"] = np.zeros((64, 5), np.float32)
    with pytest.raises(UserError, match="does not match the settings"):
        CausalRunner(stored)


def test_frame_level_model_cannot_stream_words(cli):
    assert "requires criterion=ctc" in cli.expect_error("stream-words", ROOT / "tests/stored/1/model")
