"""The streaming student's batches, augmentation and distillation losses."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sslkd.data.ctc_units import BLANK, SPACE, CtcUnits
from sslkd.features.compute import describe_features
from sslkd.features.options import FbankOptions, MfccOptions
from sslkd.models.storage import Model
from sslkd.training.criteria.ctc_distill import compute_regression_loss
from sslkd.training.data.corpus import Sources
from sslkd.training.data.log_mel import LogMelAugmenter
from sslkd.training.data.streams import StreamSource
from sslkd.training.data.teacher_targets import TeacherTargets, pool_spikes
from sslkd.training.data.transcripts import TranscriptCorpus
from sslkd.training.options import TrainSettings, get_preset_settings
from tests.support import read_table, write_table

PLAIN = TrainSettings(criterion="ctc", model=("causal-conv",), subsampling=3, batch_steps=150)
TRAIN = ["train", "--criterion=ctc", "--role=student", "--units=units", "--text=text", "--feats=scp:feats.scp"]
TINY = ["--hidden=8", "--layers=2", "--epochs=2", "--batch-steps=150"]


@pytest.fixture
def sources(cli):
    """Each utterance is the word 'a': six loud frames, with a spike in the teacher's posteriors and states."""
    random, feats, posteriors, states = np.random.default_rng(0), {}, {}, {}
    for index in range(9):
        key, is_spike = f"u{index}", np.arange(30 + 5 * index) == random.integers(5, 25)
        is_loud = np.convolve(is_spike, np.ones(3), "same").repeat(2)
        feats[key] = (random.normal(5, 0.1, (len(is_loud), 23)) + 12 * is_loud[:, None]).astype(np.float32)
        posteriors[key] = np.log(np.eye(3, dtype=np.float32)[2 * is_spike] + 1e-6)
        states[key] = np.column_stack([is_spike, random.normal(size=len(is_spike))]).astype(np.float32)
    Path("text").write_text("".join(f"{key} a\n" for key in feats))
    cli("make-units", "text", "units")
    timing = {"timing": {"shift": 0.02, "first_centre": 0.01}}
    return Sources(
        write_table("feats", feats, describe_features(FbankOptions())),
        posteriors=write_table("post", posteriors, timing | {"encoding": "log"}),
        states=write_table("states", states, timing),
        text=(Path("text"),),
    )


def list_batches(sources, settings, update_count):
    units = CtcUnits.read(Path("units"))
    corpus = TranscriptCorpus(sources._replace(posteriors=None), units, {"units": units.classes}, settings)
    source = StreamSource(corpus, TeacherTargets(sources, corpus, settings), settings, 1, torch.device("cpu"))
    return [sample() for samples in source.iterate_updates(range(update_count), slice(None)) for sample in samples]


@pytest.mark.parametrize("delay_steps", [0, 3])
def test_targets_follow_the_stretched_audio(sources, delay_steps):
    settings = replace(PLAIN, stretch=0.3, non_speech=0.5, soft_weight=1, state_weight=1, soft_delay=0.03 * delay_steps)
    empty_count = 0
    for batch in list_batches(sources, settings, 6):
        targets, (units, unit_counts) = batch.stream_targets, batch.transcripts
        ends = targets.step_counts.cumsum(0)
        levels = batch.feats[: 3 * ends[-1], 0].mean(1).view(-1, 3).amax(1).split(targets.step_counts.tolist())
        is_loud = torch.cat([level > level.max() - 2 for level in levels])
        spike_steps = targets.soft_steps[targets.soft[:, 2] > 0.9] - delay_steps
        assert torch.bucketize(spike_steps, ends, right=True).tolist() == unit_counts.nonzero()[:, 0].tolist()
        assert is_loud[spike_steps].all() and is_loud[targets.state_steps[targets.states[:, 0] > 0.3]].all()
        assert (units[unit_counts > 0] == torch.tensor([2, SPACE])).all()
        empty_count += (unit_counts == 0).sum()
    assert empty_count


def test_pooling_preserves_a_spike_beside_a_blank():
    steps, pooled = pool_spikes(np.array([[1, 0, 0], [0.1, 0, 0.9], [1, 0, 0]]), np.array([4, 4, 6]))
    assert steps.tolist() == [4, 6] and BLANK == 0
    np.testing.assert_allclose(pooled, [[0.1, 0, 0.9], [1, 0, 0]])


def test_regression_gradient_matches_finite_differences():
    generator = torch.Generator().manual_seed(0)
    states, noise = torch.randn(2, 200, 3, dtype=torch.float64, generator=generator)
    assert compute_regression_loss(states, states @ noise[:3]) < 20 < 180 < compute_regression_loss(states, noise)
    assert torch.autograd.gradcheck(compute_regression_loss, (states[:12].clone().requires_grad_(), noise[:12]))


def augment_tone(**settings):
    """Return log-mel [draw, frame, bin] for a tone in bin 11 of frames 50 to 59, relative to its largest value."""
    feats = np.zeros((100, 23), np.float32)
    feats[50:60, 11] = 30
    augmenter, random = LogMelAugmenter(replace(PLAIN, **settings), FbankOptions()), np.random.default_rng(0)
    draws = np.array([augmenter.augment_speech(feats, 0, np.zeros_like(feats), random) for _ in range(30)])
    return draws - draws.max(axis=(1, 2), keepdims=True)


@pytest.mark.parametrize(("name", "min_snr", "max_snr"), [("background_noise", 8, 35), ("babble", 13, 30)])
def test_noise_is_added_at_the_stated_ratios(name, min_snr, max_snr):
    energies = np.exp(augment_tone(**{name: 1}).astype(float))
    speech = energies[:, 50:60, 11].sum(axis=1)
    snrs = 10 * np.log10(speech / (energies.sum(axis=(1, 2)) - speech))
    assert min_snr - 0.5 < snrs.min() < snrs.max() - 8 and np.median(snrs) < max_snr


def test_reverberation_decays_after_a_sound_and_never_precedes_it():
    draws = augment_tone(reverberation=1)[:, :, 11]
    assert draws[:, :50].max() < -25 and draws[:, 60].min() > -8
    reverberation_seconds = 0.1 * np.log(1e6) / (draws[:, 60:65] - draws[:, 70:75]).mean(axis=1)
    assert 0.3 < np.median(reverberation_seconds) < 0.65


def test_warp_moves_a_tone_to_neighbouring_bins():
    assert set(augment_tone(warp=0.06)[:, 55].argmax(axis=1)) == {10, 11, 12}


def test_each_objective_changes_the_weights_and_training_is_reproducible(cli, sources):
    def train_weights(*flags):
        cli(*TRAIN, *TINY, *flags, "model")
        return Model.read(Path("model")).weights["bodies.0.input.weight"]

    both = [f"--posteriors={sources.posteriors}", f"--states={sources.states}"]
    text_only = train_weights()
    np.testing.assert_array_equal(train_weights(*both, "--soft-weight=0", "--state-weight=0"), text_only)
    for flag in both:
        assert not np.allclose(train_weights(flag), text_only)


def test_unsuitable_inputs_are_refused(cli, sources):
    states = write_table("short", {"u0": np.ones((5, 2), np.float32)})
    assert "'u0' lasts 0.05 s, and its features 0.60 s" in cli.expect_error(
        *TRAIN, *TINY, f"--states={states}", "model"
    )
    assert "causal-conv" in cli.expect_error(*TRAIN, "--model=conv", f"--states={states}", "model")
    write_table("feats", {"u0": np.ones((50, 13), np.float32)}, describe_features(MfccOptions()))
    assert "with kind=fbank, but these have kind=mfcc" in cli.expect_error(*TRAIN, *TINY, "model")


def test_default_student_fits_the_size_and_latency_limits():
    from sslkd.inference.causal_runner import BLOCK_STEPS
    from sslkd.models.network import Network

    settings = get_preset_settings("default", "student", "ctc")
    assert sum(parameter.numel() for parameter in Network(settings, 64, 200).parameters()) <= 5e6
    assert (settings.look_ahead + BLOCK_STEPS) * settings.subsampling * 10 + 15 <= 320


def test_wide_states_are_sampled_and_every_column_is_used(sources):
    rows = {key: len(matrix) for key, matrix in read_table(sources.states).items()}
    # After the mean is removed, a column's slope over time identifies it.
    states = {key: np.outer(np.arange(count), 1 + np.arange(768)).astype(np.float32) for key, count in rows.items()}
    wide = write_table("wide", states, {"timing": {"shift": 0.02, "first_centre": 0.01}})
    columns = set()
    for batch in list_batches(sources._replace(states=wide), replace(PLAIN, state_weight=1), 3):
        first_row = batch.stream_targets.states[0]
        assert len(first_row) == 256
        columns |= set((3 * first_row / (first_row[1] - first_row[0])).round().tolist())
    assert columns == set(range(1, 769))
