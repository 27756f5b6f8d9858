"""Pretrained teachers, on tiny random configurations of each architecture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from sslkd.data.labels import FrameTiming
from sslkd.models.frontends.encoder_frames import compute_encoder_states
from sslkd.models.frontends.pretrained import Encoder
from sslkd.models.options import ENCODER_FILES
from tests.support import TINY_RUN, read_results, read_table, write_table

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
WAVEFORM = TRANSFORMER | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
WHISPER |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "init_std": 0.1}
CONFIGS = {
    "whisper": transformers.WhisperConfig(**WHISPER),
    "wav2vec2": transformers.Wav2Vec2Config(**WAVEFORM),
    "xls-r": transformers.Wav2Vec2Config(**WAVEFORM, do_stable_layer_norm=True, feat_extract_norm="layer"),
    "hubert": transformers.HubertConfig(**WAVEFORM),
    "wavlm": transformers.WavLMConfig(**WAVEFORM),
    "conformer": transformers.Wav2Vec2ConformerConfig(**WAVEFORM),
    "w2v-bert": transformers.Wav2Vec2BertConfig(**TRANSFORMER),
}


def save_checkpoint(kind):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(CONFIGS[kind]).eval()
    model.save_pretrained(kind)
    return model


def load_encoder(source):
    return Encoder(source, "cpu")


@pytest.mark.parametrize("kind", CONFIGS)
def test_truncated_and_saved_encoder_matches_the_full_model(cli, kind):
    model, samples = save_checkpoint(kind), np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    encoder = load_encoder(kind)
    encoder.select_layers([2])
    encoder.save(Path("truncated"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained("truncated")
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")[model.main_input_name]
    with torch.no_grad():
        states = (model.encoder if kind == "whisper" else model)(inputs, output_hidden_states=True).hidden_states[2][0]
    assert load_encoder("truncated").layers == [1, 2]
    np.testing.assert_allclose(load_encoder("truncated").encode_windows([samples])[0][:, 1], states, atol=1e-4)


class PassthroughEncoder:
    """Each step's state encodes the sample at its centre as an angle, which survives normalization."""

    sample_rate, hop_length, window_length, first_centre = 16000, 320, 16000 * 8, 0.0
    batch_size, device, window_count = 2, torch.device("meta"), 0

    def encode_windows(self, windows):
        assert max(map(len, windows)) <= self.window_length
        self.window_count += len(windows)
        return [np.sin(samples[:: self.hop_length, None, None] / 20 + np.arange(4) * np.pi / 2) for samples in windows]


@pytest.mark.parametrize(("has_fixed_window", "window_count"), [(True, 9), (False, 12)])
def test_packing_and_overlapping_windows_preserve_frame_times(cli, has_fixed_window, window_count):
    durations = {"a": 1.013, "b": 2.5, "c": 0.4, "long": 29.7, "d": 1.0, "e": 3.3}
    for index, (key, seconds) in enumerate(durations.items()):
        soundfile.write(f"{key}.wav", index + np.arange(int(seconds * 16000)) / 16000, 16000, "FLOAT")
    Path("wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in durations))
    encoder = PassthroughEncoder()
    utterances = [(key, np.zeros((int(seconds * 100) - 2, 1))) for key, seconds in durations.items()]
    encoder.has_fixed_window = has_fixed_window
    for index, (_, feats, states) in enumerate(compute_encoder_states(encoder, utterances, Path(), FrameTiming(), 99)):
        times = 20 * np.arctan2(states[:-1, 0, 0], states[:-1, 0, 1])
        np.testing.assert_allclose(times, index + 0.0125 + np.arange(len(feats) - 1) / 100, atol=1e-4)
    assert encoder.window_count == window_count


def test_pipeline_teacher_learns_from_encoder_states(cli, data):
    """The stored features are noise, so only the encoder's states carry the labels."""
    save_checkpoint("whisper")
    generator = np.random.default_rng(0)
    for directory in (data / name for name in ("train", "dev", "test")):
        frame_counts = {path.stem: soundfile.info(path).frames // 160 - 2 for path in sorted(directory.glob("audio/*"))}
        noise = {key: generator.normal(size=(count, 1)).astype(np.float32) for key, count in frame_counts.items()}
        write_table(directory / "feats", noise)
    outcome = cli("run", "--data=data", "--exp=exp", "--budgets=50", "--teacher-encoder=whisper", *TINY_RUN)
    teacher, baseline = (
        read_results(Path("exp"))[50, name, "test", "frame_accuracy"] for name in ("teacher", "baseline")
    )
    assert "linear probes" in outcome.err and teacher > 45 and baseline < 40
    assert len(read_table("scp:exp/50/encoder/labelled.scp")) == 20
    shutil.rmtree("whisper")
    shutil.rmtree("exp/50/encoder")
    expected, dump_command = read_table("scp:exp/50/post/post.scp"), ["dump-posteriors", "exp/50/teacher"]
    cli(*dump_command, "--shard=2/5", "--audio=data/train", "scp:exp/feats/train/feats.scp", "ark:part.ark")
    assert all((rows == expected[key]).all() for key, rows in read_table("ark:part.ark").items())
    assert "--audio" in cli.expect_error(*dump_command, "scp:exp/feats/dev/feats.scp", "ark:part.ark")


def test_w2v_bert_timing_matches_its_receptive_field(cli):
    save_checkpoint("w2v-bert")
    encoder, extractor = load_encoder("w2v-bert"), transformers.SeamlessM4TFeatureExtractor()
    samples = np.zeros(16000, np.float32)
    centre_index = round(encoder.first_centre * 16000) + 20 * encoder.hop_length
    samples[centre_index] = 1
    energies = extractor(samples, sampling_rate=16000, do_normalize_per_mel_bins=False)["input_features"][0]
    # An impulse at the centre of step 20 is equally far from both of its filterbank frames.
    first_energy, second_energy = energies[20].reshape(2, 80).mean(axis=1)
    assert energies.mean(axis=1).argmax() == 20 and first_energy == pytest.approx(second_energy, abs=0.3)
    for sample_count, step_count in (1, 1), (879, 1), (880, 2), (16000, 49):
        states = encoder.encode_windows([samples[:sample_count]])[0]
        assert len(states) == step_count and np.isfinite(states).all()


@pytest.mark.parametrize(("kind", "shard_count"), [("wavlm", 1), ("whisper", 2), ("w2v-bert", 3)])
def test_pytorch_model_bin_gives_the_same_states_as_safetensors(cli, kind, shard_count):
    weights, samples = (
        save_checkpoint(kind).state_dict(),
        np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32),
    )
    expected = load_encoder(kind).encode_windows([samples])[0]
    Path(kind, "model.safetensors").unlink()
    if shard_count == 1:
        torch.save(weights, f"{kind}/pytorch_model.bin")
    else:
        weight_map = {name: f"pytorch_model-{index % shard_count}.bin" for index, name in enumerate(weights)}
        for shard in set(weight_map.values()):
            torch.save({name: weights[name] for name in weights if weight_map[name] == shard}, f"{kind}/{shard}")
        Path(kind, "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    encoder = load_encoder(kind)
    np.testing.assert_allclose(encoder.encode_windows([samples])[0], expected, atol=1e-5)
    encoder.save(Path("copy"))
    assert {path.name for path in Path("copy").iterdir()} == set(ENCODER_FILES)


class FileCreatingObject:
    def __reduce__(self):
        return open, ("executed", "w")


def test_pickled_objects_and_remote_code_are_refused(cli):
    torch.save(save_checkpoint("hubert").state_dict() | {"extra": FileCreatingObject()}, "hubert/pytorch_model.bin")
    Path("hubert/model.safetensors").unlink()
    assert "weights-only loader rejects" in cli.expect_error("store-states", "hubert", ".", ".", "out")
    Path("hubert/config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    Path("hubert/custom.py").write_text("open('executed', 'w')")
    assert "cannot be loaded" in cli.expect_error("store-states", "hubert", ".", ".", "out")
    assert not Path("executed").exists()
