from collections import Counter

import numpy as np
import pytest
import torch

from sslkd.models.network import Network
from sslkd.runtime.transfer import map_tensors
from sslkd.training.data.augment import Augmenter, compute_warp_maps
from sslkd.training.data.batches import BatchSource
from sslkd.training.data.corpus import Corpus, Sources
from sslkd.training.data.samplers import create_sampler
from sslkd.training.options import TrainSettings
from tests.support import write_table

CPU = torch.device("cpu")


def create_corpus(directory, lengths, is_labelled=lambda frames: True):
    """Each frame's only feature is its index in the corpus, and its label is that index modulo 7."""
    indices = {f"u{n:02}": part for n, part in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))}
    labels = {key: np.where(is_labelled(part), part % 7, -1).astype(np.int32) for key, part in indices.items()}
    feats = write_table(directory / "feats", {key: part[:, None].astype(np.float32) for key, part in indices.items()})
    return Corpus(Sources(feats, write_table(directory / "ali", labels)), {})


def sample_updates(corpus, updates, use_static_buffer=False, **values):
    settings = TrainSettings(**values)
    augmenter = Augmenter(settings, {}, np.ones(1), Network(settings, 1, 2), settings.seed)
    source = BatchSource(
        corpus, create_sampler(corpus, settings, 1, False), augmenter, settings, settings.look_ahead, CPU
    )
    batches = source.iterate_updates(updates, slice(None), use_static_buffer)
    return [[sample() for sample in samples] for samples in batches]


@pytest.mark.parametrize("lengths", [[160] * 24, [3000, 7, 833], [3840]])
def test_each_epoch_covers_every_frame_once_through_a_small_buffer(tmp_path, lengths):
    corpus, values = create_corpus(tmp_path, lengths), {"chunk": 10, "buffer_mb": 0.02}
    counts = Counter()
    for micro_batches in sample_updates(corpus, range(24), **values):
        for batch in micro_batches:
            frames = batch.feats[:-5, :, 0].long()
            assert (frames % 7 == batch.weighted_targets[0][0].labels).all()
            counts.update(frames.flatten().tolist())
    assert counts == dict.fromkeys(range(3840), 2)
    plans = create_sampler(corpus, TrainSettings(**values), 1, False).plan_windows(0, slice(None))
    assert sum(span.frame_count for plan in plans for span in plan.spans) <= 1000


@pytest.mark.parametrize("use_static_buffer", [False, True])
def test_batch_depends_only_on_seed_and_update_index(tmp_path, use_static_buffer):
    corpus = create_corpus(tmp_path, [160] * 24)
    values = {"chunk": 10, "buffer_mb": 0.02, "noise": 1, "mixup": 1, "stretch": 0.2}
    expected = sample_updates(corpus, range(18), **values)[7:]
    actual = sample_updates(corpus, range(7, 18), use_static_buffer, **values)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_mixup_weights_targets_as_it_weights_features(tmp_path):
    ((batch,),) = sample_updates(create_corpus(tmp_path, [7]), range(1), chunk=4, batch_size=8, look_ahead=0, mixup=1)
    (first, first_weights), (second, second_weights) = batch.weighted_targets
    assert (first.labels != second.labels).any() and first_weights.std() > 0
    frame_count = 4 * 8
    mixed_labels = (first.labels * first_weights + second.labels * second_weights) * frame_count
    torch.testing.assert_close(batch.feats[..., 0], mixed_labels)


def test_long_unlabelled_intervals_are_excluded(tmp_path):
    corpus = create_corpus(tmp_path, [20000], lambda frames: frames // 500 == 7)
    assert [(span.start, span.stop) for span in corpus.spans] == [(3450, 4050)]


def test_utterance_batches_weight_each_frame_by_utterance_count(tmp_path):
    updates = sample_updates(create_corpus(tmp_path, range(5, 30)), range(2), chunk=0, batch_size=20, look_ahead=2)
    frames = []
    for micro_batches, utterance_count in zip(updates, [20, 5], strict=True):
        for batch in micro_batches:
            ((_, weights),) = batch.weighted_targets
            assert set(weights.numpy().ravel()) <= {0, np.float32(1 / utterance_count)}
            frames += batch.feats[:-2, :, 0][weights > 0].tolist()
    assert sorted(frames) == list(range(sum(range(5, 30))))


def test_distortion_keeps_deltas_consistent_with_cepstra():
    cepstra = torch.randn(2, 9, 3, generator=torch.manual_seed(0))
    feats = torch.cat([cepstra[:, 1:], cepstra.diff(dim=1)], dim=2)

    def augment_feats(layout):
        settings, deviation = TrainSettings(distortion=0.3, offset=1), np.arange(1, 7, dtype=np.float32)
        augmenter = Augmenter(settings, layout, deviation, Network(settings, len(deviation), 2), 0)
        draws = augmenter.draw_values((1, 2, 8), np.random.default_rng(0))
        return augmenter.augment_feats(feats, map_tensors(lambda array: torch.from_numpy(array[0]), draws))[0]

    distorted = augment_feats({"cepstra": 3, "deltas": 1})
    assert (distorted - feats.transpose(0, 1)).abs().mean() > 0.2
    torch.testing.assert_close(distorted[..., :3].diff(dim=0), distorted[1:, :, 3:])
    assert augment_feats({}).equal(feats.transpose(0, 1))


def test_warp_shifts_spectral_peak():
    axis = (np.arange(400) + 0.5) / 400
    basis, deviation = np.cos(np.pi * np.outer(np.arange(20), axis)), 1 / (1 + np.arange(20))
    cepstra = basis @ np.exp(-(((axis - 0.5) / 0.1) ** 2)) / deviation
    identity, warp = compute_warp_maps(20, np.array([[0, 0], [0.05, 0]]))
    np.testing.assert_allclose(identity, np.eye(20), atol=1e-5)
    assert axis[((cepstra @ warp * deviation) @ basis).argmax()] == pytest.approx(0.45, abs=0.005)
