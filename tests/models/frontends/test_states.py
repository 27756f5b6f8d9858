"""make-encoder, encode-audio and the fine-tuned layers, against transformers on tiny random models."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from sslkd.inference.batching import infer_posteriors
from sslkd.io.arrays import read_arrays
from sslkd.models.frontends import layer_probe, state_archives, transformer, whisper
from sslkd.models.frontends.int8 import Int8Linear, is_int8_supported
from sslkd.models.frontends.states import StateFrontend
from sslkd.models.frontends.transformer import LayerShape, TopLayers, optimize_for_inference
from sslkd.models.network import Network
from sslkd.models.storage import Model
from tests.models.frontends.test_encoders import save_checkpoint
from tests.support import read_table

SAMPLES = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
TEXTS = {"a": "ab", "b": "ba b", "c": "abab", "d": "b a"}


@pytest.fixture
def audio(cli):
    """A data directory with a tone of 0.2 s for each character. Return the samples by key."""
    Path("audio").mkdir()
    waveforms = {}
    for key, text in TEXTS.items():
        frequencies = np.repeat([{"a": 500, "b": 2000, " ": 0}[character] for character in text], 3200)
        soundfile.write(f"audio/{key}.wav", np.sin(2 * np.pi * frequencies.cumsum() / 16000) / 4, 16000)
        waveforms[key] = soundfile.read(f"audio/{key}.wav", dtype="float32")[0]
    for name, line_format in ("wav.scp", "{0} audio/{0}.wav\n"), ("text", "{} {}\n"), ("utt2spk", "{} speaker\n"):
        Path("audio", name).write_text("".join(line_format.format(*pair) for pair in TEXTS.items()))
    return waveforms


def make_frontend(cli, kind, *flags):
    cli("make-encoder", *flags, kind, "encoder")
    return StateFrontend.read(Path("encoder"))


def compute_states(frontend, samples):
    return torch.from_numpy(next(frontend.compute_states([("key", samples)], "cpu"))[1])


def compute_reference_states(model, kind):
    """Return the output [step, unit] of each layer of the transformers model, for SAMPLES."""
    extractors = {"whisper": "WhisperFeatureExtractor", "w2v-bert": "SeamlessM4TFeatureExtractor"}
    extractor = getattr(transformers, extractors.get(kind, "Wav2Vec2FeatureExtractor"))()
    inputs, outputs = extractor(SAMPLES, sampling_rate=16000, return_tensors="pt")[model.main_input_name], []
    for layer in model.encoder.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].flatten(0, -2)[:25]))
    with torch.no_grad():
        (model.encoder if kind == "whisper" else model)(inputs)
    return outputs


def join_normalized(states):
    return torch.cat([torch.layer_norm(layer_states, [16]) for layer_states in states], dim=1)


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2", "xls-r"])
def test_frozen_and_top_layers_match_transformers(cli, kind):
    model = save_checkpoint(kind).requires_grad_(False)
    for parameter in model.encoder.layers.parameters():  # biases and layer norms are initialized to constants
        parameter += torch.randn_like(parameter) / 10
    model.save_pretrained(kind)
    if kind == "whisper":  # the top layers do not see the window's padding
        model.encoder.layers[1].register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :25], *inputs[1:]))
    expected = compute_reference_states(model, kind)
    frontend = make_frontend(cli, kind, "--layers=1", "--tuned-layers=2", "--windowing=packed", "--cpu-precision=fp32")
    states, top_layers = compute_states(frontend, SAMPLES), frontend.create_top_layers()
    frontend.load_pretrained_weights(top_layers)
    torch.testing.assert_close(states, expected[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(top_layers(states[:, None])[:, 0], join_normalized(expected), atol=1e-4, rtol=0)


def test_encoder_that_cannot_be_fine_tuned_is_frozen(cli):
    expected = compute_reference_states(save_checkpoint("w2v-bert"), "w2v-bert")
    frontend = make_frontend(cli, "w2v-bert", "--layers=2", "--tuned-layers=1")
    assert frontend.create_top_layers() is None
    torch.testing.assert_close(compute_states(frontend, SAMPLES), join_normalized(expected[1:2]), atol=1e-4, rtol=0)


def test_only_windows_under_half_full_are_padded(cli):
    save_checkpoint("whisper")
    encoder = make_frontend(cli, "whisper", "--layers=1", "--cpu-precision=fp32").load_encoder("cpu")
    windows = [np.resize(SAMPLES, seconds * 16000) for seconds in (14, 16)]
    assert [len(states) for states in encoder.encode_windows(windows)] == [1500, 800]


def test_padded_bf16_batches_match_single_windows(cli):
    save_checkpoint("whisper")
    frontend = make_frontend(cli, "whisper", "--layers=1,3", "--windowing=utterance", "--cpu-precision=fp32")
    encoder, windows = frontend.load_encoder("cpu"), [SAMPLES[:count] for count in (0, 1000, 8000)]
    expected = [encoder.encode_windows([window])[0] for window in windows]
    assert [states.shape for states in expected] == [(1, 2, 16), (4, 2, 16), (25, 2, 16)]
    for encoder.uses_bf16, tolerance in (False, 1e-5), (True, 0.05):
        actual = encoder.encode_windows(windows)
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=tolerance)


@pytest.mark.parametrize("method_name", ["forward", "forward_batch"])
def test_padding_does_not_change_the_top_layers_output(monkeypatch, method_name):
    monkeypatch.setattr(transformer, "_BLOCK_STEPS", 8)
    monkeypatch.setattr(transformer, "_CONTEXT_STEPS", 2)
    torch.manual_seed(0)
    top_layers, values, lengths = TopLayers(LayerShape(8, 2, 8, True), 2), torch.randn(20, 4, 8), [20, 9, 3, 0]
    outputs = getattr(top_layers, method_name)(values, torch.tensor(lengths))
    assert outputs.isfinite().all()
    for column, length in enumerate(lengths[:-1]):
        expected = top_layers(values[:length, column, None])[:, 0]
        torch.testing.assert_close(outputs[:, column], expected[torch.arange(20).clamp(max=length - 1)])


@pytest.mark.skipif(not is_int8_supported(), reason="needs an x86 CPU")
def test_int8_products_are_accurate_at_any_row_scale_and_do_not_saturate():
    torch.manual_seed(0)
    linear, rows = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(5, 64) * torch.logspace(-2, 2, 5)[:, None]
    linear.weight[0], rows[0], rows[1] = 0.1, 1, 0
    errors = (Int8Linear(linear)(rows) - linear(rows)).norm(dim=1) / linear(rows).norm(dim=1)
    assert 0 < errors.max() < 0.02


@pytest.mark.skipif(not is_int8_supported(), reason="needs an x86 CPU")
@pytest.mark.parametrize("has_bf16", [False, True])
def test_int8_states_are_close_to_fp32_states(cli, monkeypatch, has_bf16):
    save_checkpoint("whisper")
    monkeypatch.setattr(transformer, "uses_bf16", lambda *_: has_bf16)
    monkeypatch.setattr(whisper, "is_bf16_supported", lambda _: has_bf16)
    expected, actual = (
        compute_states(make_frontend(cli, "whisper", "--layers=3", "--tuned-layers=0", flag), SAMPLES)
        for flag in ("--cpu-precision=fp32", "--cpu-precision=int8")
    )
    assert 0 < (actual - expected).norm() / expected.norm() < 0.02


def test_speed_copies_shards_and_disk_budget(cli, audio, monkeypatch):
    monkeypatch.setattr(state_archives, "_MIN_GROUP_SIZE", 2)
    save_checkpoint("whisper")
    make_frontend(cli, "whisper", "--layers=1")
    cli("encode-audio", "--speeds=0.8,1", "encoder", "audio", "states")
    expected = read_table("scp:states/feats.scp")
    assert (len(expected), expected["a"].shape, len(expected["sp0.8-a"])) == (8, (20, 16), 25)
    for name, line in ("text", "sp0.8-b ba b"), ("utt2uniq", "sp0.8-b b"), ("utt2spk", "sp0.8-b sp0.8-speaker"):
        assert line in Path("states", name).read_text().splitlines()
    cli("encode-audio", "--speeds=0.8,1", "--shard=2/2", "encoder", "audio", "ark:part.ark")
    shard = read_table("ark:part.ark")
    assert list(shard) == list(expected)[4:] and all((shard[key] == expected[key]).all() for key in shard)
    cli("encode-audio", "--disk-budget-gb=4e-6", "encoder", "audio", "compressed")
    assert Path("compressed/feats.ark").stat().st_size < 4000
    np.testing.assert_allclose(read_table("scp:compressed/feats.scp")["c"], expected["c"], atol=0.02)
    assert "--disk-budget-gb" in cli.expect_error("encode-audio", "--disk-budget-gb=1e-6", "encoder", "audio", "out")
    assert "0.5 to 2" in cli.expect_error("encode-audio", "--speeds=90", "encoder", "audio", "out")
    assert "make-encoder" in cli.expect_error("encode-audio", "whisper", "audio", "out")
    assert "between 1 and 1" in cli.expect_error("make-encoder", "--layers=2", "--tuned-layers=2", "whisper", "out")


def test_probe_selects_the_layer_that_has_the_signal(cli, audio, monkeypatch):
    """Layer 2 adds a large constant, which leaves next to nothing of its input after layer normalization."""
    model = save_checkpoint("whisper")
    model.encoder.layers[1].fc2.bias.data[0] = 1e7
    model.save_pretrained("whisper")
    monkeypatch.setattr(layer_probe, "_UPDATE_COUNT", 20)
    cli("make-units", "audio/text", "units")
    frontend = make_frontend(cli, "whisper", "--units=units", "--labelled=audio", "--dev=audio", "--tuned-layers=0")
    assert frontend.description["features"]["layers"] == [1, 3]
    losses = layer_probe.compute_layer_losses(
        Path("units"),
        Path("audio"),
        Path("audio"),
        make_frontend(cli, "whisper", "--layers=1,2,3", "--tuned-layers=0").load_encoder("cpu"),
    )
    assert losses[0] < min(losses[1:]) / 2


def test_fine_tuned_model_is_complete_and_needs_no_transformers(cli, audio, monkeypatch):
    save_checkpoint("whisper")
    make_frontend(cli, "whisper", "--layers=1", "--tuned-layers=2")
    cli("encode-audio", "encoder", "audio", "states")
    cli("make-units", "audio/text", "units")
    train = ["train", "--criterion=ctc", "--role=teacher", "--units=units", "--text=audio/text", "--hidden=8"]
    train += ["--feats=scp:states/feats.scp", "--epochs=3"]
    cli(*train, "model")
    name, model = "layers.1.expand.weight", Model.read(Path("model"))
    assert 0 < abs(model.weights[f"top_layers.{name}"] - read_arrays(Path("encoder/top_layers.npz"))[name]).max() < 0.01
    make_frontend(cli, "whisper", "--layers=2", "--tuned-layers=1")
    assert "is not the encoder" in cli.expect_error(*train, "other_model")
    cli("encode-audio", "encoder", "audio", "other_states")
    assert "layers is [2]" in cli.expect_error("dump-posteriors", "model", "scp:other_states/feats.scp", "ark:post.ark")
    shutil.rmtree("encoder")
    shutil.rmtree("whisper")
    monkeypatch.setitem(sys.modules, "transformers", None)
    cli("dump-posteriors", "model", "scp:states/feats.scp", "ark:post.ark")
    expected, network = read_table("ark:post.ark"), Network.from_model(model)
    optimize_for_inference(network)
    assert isinstance(network.top_layers.layers[0].expand, Int8Linear) == is_int8_supported()
    states = model.frontend.compute_states(audio.items(), "cpu")
    actual = dict(infer_posteriors(network, states, lambda posteriors: posteriors.log_probs))
    np.testing.assert_allclose(
        *(np.concatenate([table[key] for key in TEXTS]) for table in (actual, expected)), atol=1e-5
    )
