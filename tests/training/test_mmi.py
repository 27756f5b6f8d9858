from itertools import pairwise, product

import numpy as np
import pytest
import torch

from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.models.storage import Model
from sslkd.training.criteria.mmi import MmiCriterion, build_transition_matrix, compute_forward_log_normalizers
from sslkd.training.data.corpus import Corpus, Sources
from sslkd.training.data.targets import Targets
from sslkd.training.options import TrainSettings
from tests.support import TINY_TRAIN, make_frames


def test_denominator_equals_brute_force_sum_over_paths():
    random = np.random.default_rng(0)
    scores, bigram = random.normal(size=(5, 2)), np.log(random.dirichlet([1, 1], 2))

    def get_transition_weight(old, new):
        if new[1] == 1:
            return old[0] == new[0]
        return old[1] * np.exp(bigram[old[0], new[0]])

    states = list(product(range(2), range(2)))
    weights = (
        np.exp(sum(scores[frame, phone] for frame, (phone, _) in enumerate(path)))
        * np.prod([get_transition_weight(*pair) for pair in pairwise(path)])
        for path in product(states, repeat=5)
    )
    matrix = torch.tensor(build_transition_matrix(bigram, MinimumDurationTopology(2)))
    actual = compute_forward_log_normalizers(torch.tensor(scores[:, None]), matrix).sum()
    assert actual.item() == pytest.approx(np.log(sum(weights)))


def test_gradient_equals_numerical_gradient(tmp_path):
    make_frames(tmp_path)
    corpus = Corpus(Sources(f"scp:{tmp_path}/feats.scp", f"scp:{tmp_path}/ali.scp"), {})
    loss = MmiCriterion(TrainSettings(mmi=1), corpus, torch.device("cpu")).compute_frame_losses
    labels, weights = torch.tensor([[0, 2]] * 4 + [[1, 3]] * 4), torch.ones(8, 2)
    weights[0] = 0
    logits = torch.randn(8, 2, 4, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: loss(values, Targets(labels, weights)).sum(), logits)
    # Numerator and denominator each put a mass of 1 on a labelled frame, and nothing on another.
    (gradient,) = torch.autograd.grad(loss(logits, Targets(labels, weights)).sum(), logits)
    assert not gradient[0].any() and (gradient[1:].gather(2, labels[1:, :, None]) < 0).all()
    unscaled = MmiCriterion(TrainSettings(mmi=1, prior_scale=0), corpus, torch.device("cpu")).compute_frame_losses
    assert not torch.allclose(unscaled(logits, Targets(labels, weights)), loss(logits, Targets(labels, weights)))


def test_mmi_improves_weak_initial_model(cli, tmp_path):
    make_frames(tmp_path)
    train = ["train", "--role=baseline", "--feats=scp:feats.scp", "--ali=scp:ali.scp", "--dev=.", *TINY_TRAIN]
    mmi = ["--init=seed", "--mmi=1", "--mixup=0", "--epochs=8"]
    cli(*train, "--epochs=3", "seed")
    cli(*train, *mmi, "--learning-rate=1e-9", "unchanged")
    cli(*train, *mmi, "improved")
    seed, unchanged, improved = (Model.read(tmp_path / name).dev_accuracy for name in ("seed", "unchanged", "improved"))
    assert unchanged == pytest.approx(seed, abs=0.1) and improved > seed + 10
    assert "--hidden=16" in cli.expect_error(*train, "--init=seed", "--hidden=8", "mismatched")
