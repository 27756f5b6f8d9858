"""Custom models that use PyTorch features which the built-in ones do not."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.models.storage import Model
from tests.support import TINY_TRAIN, make_frames, read_table

SOURCE = """
from torch import nn

class Body(nn.Module):
    def __init__(self, settings, dimension):
        super().__init__()
        self.width = settings.hidden
        self.frozen = nn.Linear(dimension, dimension).requires_grad_(False)
        nn.init.eye_(self.frozen.weight)
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.Linear(dimension, self.width), nn.Dropout(0.8))

    def forward(self, values, lengths, masks):
        assert values.sum().item() == values.sum().item()  # a host synchronisation
        return self.layers(self.frozen(values))
"""


def test_dropout_frozen_and_unused_parameters(cli, monkeypatch, tmp_path):
    make_frames(Path())
    Path("custom_body.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    tables = ["--feats=scp:feats.scp", "--ali=scp:ali.scp", "--dev=."]
    cli("train", "--role=teacher", "--model=custom_body:Body", *TINY_TRAIN, *tables, "model")
    cli("dump-posteriors", "model", "scp:feats.scp", "ark:post.ark")
    accuracy = float(cli("score-frames", "ark:post.ark", "scp:ali.scp").out.split()[1])
    model = Model.read(Path("model"))
    assert model.dev_accuracy == pytest.approx(accuracy, abs=0.01) and accuracy > 90
    mean_posteriors = np.exp(np.concatenate(list(read_table("ark:post.ark").values()))).mean(axis=0)
    np.testing.assert_allclose(model.priors, mean_posteriors, atol=1e-4)
    np.testing.assert_array_equal(model.weights["bodies.0.frozen.weight"], np.eye(6))
