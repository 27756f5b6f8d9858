"""Networks: parity with PyTorch's LSTM, batch invariance and causality."""

import numpy as np
import pytest
import torch

from sslkd.inference import batching
from sslkd.models import bodies
from sslkd.models.network import Network
from sslkd.training.options import TrainSettings

ENSEMBLE = {"model": ("lstm", "mlp", "lstm"), "stride": 2, "bidirectional": True, "look_ahead": 0}


def create_network(**settings):
    torch.manual_seed(0)
    return Network(TrainSettings(hidden=8, **settings), 5, 7)


def test_padded_batch_matches_torch_bidirectional_lstm():
    network, reference = create_network(bidirectional=True, look_ahead=0), torch.nn.LSTM(5, 8, 3, bidirectional=True)
    for suffix, layers in (("", network.bodies[0].forwards), ("_reverse", network.bodies[0].backwards)):
        for layer_index, layer in enumerate(layers):
            for name, value in layer.state_dict().items():
                reference.state_dict()[f"{name[:-1]}{layer_index}{suffix}"].copy_(value)
    feats, lengths = torch.randn(20, 3, 5), torch.tensor([20, 1, 13])
    (logits,), _ = network(feats, lengths)
    for batch_index, length in enumerate(lengths):
        torch.testing.assert_close(
            logits[:length, batch_index], network.output(reference(feats[:length, batch_index])[0])
        )


def compute_posteriors(model, utterances, **options):
    return dict(batching.infer_posteriors(model, utterances.items(), lambda rows: rows.to_dense(7), **options))


@pytest.mark.parametrize("settings", [{}, {"bidirectional": True}, {"bidirectional": True, "look_ahead": 0}, ENSEMBLE])
def test_posteriors_are_invariant_to_batching_and_slicing(settings, monkeypatch):
    generator = np.random.default_rng(0)
    utterances = {f"u{index}": generator.normal(size=(index * 7 % 40, 5)).astype(np.float32) for index in range(40)}
    model = create_network(**settings)
    unbatched = compute_posteriors(model, utterances, group_size=1)
    monkeypatch.setattr(bodies, "_SLICE_FRAMES", 9)
    monkeypatch.setattr(batching, "_MAX_BUFFERED_VALUES", 3000)
    batched = compute_posteriors(model, utterances)
    assert list(batched) == list(utterances)
    for key, feats in utterances.items():
        assert batched[key].shape == (len(feats), 7)
        np.testing.assert_allclose(batched[key], unbatched[key], atol=1e-5)


@pytest.mark.parametrize("look_ahead", [0, 5])
def test_output_depends_on_exactly_look_ahead_future_frames(look_ahead):
    feats = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
    perturbed = feats.copy()
    perturbed[20] += 9
    posteriors = compute_posteriors(create_network(look_ahead=look_ahead), {"a": feats, "b": perturbed}, group_size=1)
    assert np.flatnonzero((posteriors["a"] != posteriors["b"]).any(axis=1))[0] == 20 - look_ahead
