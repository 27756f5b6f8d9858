from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import null_space, subspace_angles
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from sslkd.data.classes import ClassTable
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.tables import Table, read_object
from sslkd.transform.gaussians import GaussianClassifier
from sslkd.transform.hlda import compute_hlda_objective, fit_hlda
from sslkd.transform.statistics import Moments, accumulate_statistics
from sslkd.transform.tables import Statistics
from tests.support import make_frames, read_table, write_table

MIXING_MATRIX = np.random.default_rng(5).normal(size=(6, 6))


def generate_frames(frame_count, seed=0):
    """Return frames and labels of three classes that differ in the mean of one source and the variance of another."""
    rng = np.random.default_rng(seed)
    labels, sources = rng.integers(3, size=frame_count), rng.normal(size=(frame_count, 6))
    sources[:, 0] += 2 * labels
    sources[:, 1] *= np.array([0.3, 1, 3])[labels]
    return (sources @ MIXING_MATRIX + 50).astype(np.float32), labels


def accumulate_labelled(frames, labels, class_count=3):
    return accumulate_statistics(frames, np.eye(class_count, dtype=np.float32)[labels].T)


def compute_paper_objective(transform, moments):
    """Compute the paper's objective, with the optimal nuisance dimensions."""
    nuisance = null_space(transform @ moments.total).T
    class_terms = [np.linalg.slogdet(transform @ covariance @ transform.T)[1] for covariance in moments.covariances]
    log_jacobian = np.linalg.slogdet(np.vstack([transform, nuisance]))[1]
    nuisance_term = np.linalg.slogdet(nuisance @ moments.total @ nuisance.T)[1]
    return log_jacobian - nuisance_term / 2 - np.average(class_terms, weights=moments.counts) / 2


@pytest.mark.parametrize("diagonal", [False, True])
def test_hlda_recovers_subspace_that_lda_does_not(diagonal):
    moments = Moments.from_statistics(accumulate_labelled(*generate_frames(6000)), 0)
    expected_subspace = np.linalg.inv(MIXING_MATRIX)[:, :2]
    transforms = [fit_hlda(moments, 2, diagonal, iterations) for iterations in (0, 1, 2, 4, 8, 50)]
    assert subspace_angles(transforms[0].T, expected_subspace).max() > 0.3
    assert subspace_angles(transforms[-1].T, expected_subspace).max() < 0.07
    objectives = [compute_hlda_objective(transform, moments, diagonal)[0] for transform in transforms]
    assert all(later >= earlier - 1e-9 for earlier, later in pairwise(objectives))
    if not diagonal:
        paper_objectives = [compute_paper_objective(transform, moments) for transform in transforms]
        assert np.ptp(np.subtract(objectives, paper_objectives)) < 1e-8


def test_em_increases_log_likelihood_monotonically():
    labelled_frames, labels = generate_frames(40)
    unlabelled_frames, _ = generate_frames(2000, 1)
    all_frames = np.vstack([labelled_frames, unlabelled_frames])
    labelled_sums, unlabelled_sums = accumulate_labelled(labelled_frames, labels), 0
    log_likelihoods = []
    for _ in range(6):
        moments = Moments.from_statistics(labelled_sums + unlabelled_sums, 0)
        transform = fit_hlda(moments, 2, False, 100)
        model = GaussianClassifier.from_moments(ClassTable.from_count(3), 0, transform, moments, False)

        gaussians = map(multivariate_normal, model.means, model.covariances)
        log_joint = np.array([gaussian.logpdf(all_frames @ transform.T) for gaussian in gaussians])
        log_joint += np.log(model.counts / model.counts.sum())[:, None]
        log_marginals = logsumexp(log_joint[:, 40:], axis=0)

        nuisance = null_space(transform @ moments.total).T
        global_mean = np.average(moments.means, 0, moments.counts)
        nuisance_gaussian = multivariate_normal(global_mean @ nuisance.T, nuisance @ moments.total @ nuisance.T)
        log_jacobian = np.linalg.slogdet(np.vstack([transform, nuisance]))[1]
        shared_terms = nuisance_gaussian.logpdf(all_frames @ nuisance.T).sum() + len(all_frames) * log_jacobian
        log_likelihoods.append(log_joint[labels, np.arange(40)].sum() + log_marginals.sum() + shared_terms)

        posteriors = model.compute_posteriors(unlabelled_frames)[:, 0]
        assert posteriors == pytest.approx(np.exp(log_joint[:, 40:] - log_marginals), abs=1e-3)
        unlabelled_sums = accumulate_statistics(unlabelled_frames, posteriors)
    assert all(later > earlier for earlier, later in pairwise(log_likelihoods))


def test_hlda_handles_rare_classes_and_singular_covariances():
    frames, labels = generate_frames(300)
    frames = np.column_stack([frames, frames[:, 0], np.ones(300, np.float32)])
    labels[0] = 3
    moments = Moments.from_statistics(accumulate_labelled(frames, labels, 5), 0)
    model = GaussianClassifier.from_moments(
        ClassTable.from_count(5), 0, fit_hlda(moments, 3, False, 20), moments, False
    )
    assert (model.compute_posteriors(frames)[:, 0].argmax(axis=0) == labels).mean() > 0.75


@pytest.fixture
def labelled_statistics(cli, tmp_path):
    make_frames(tmp_path)
    flags = ["--num-classes=4", "--splice=1", "--states=1", "--ali=scp:ali.scp"]
    cli("acc-hlda-stats", *flags, "scp:feats.scp", "ark:labelled.ark")


def test_lda_estimation_and_application_match_kaldi(cli, kaldi, labelled_statistics):
    cli("estimate-hlda", "--iterations=0", "--dimension=3", "ark:labelled.ark", "lda")
    spliced = "'ark:splice-feats --left-context=1 --right-context=1 scp:feats.scp ark:- |'"
    Path("topo").write_text(
        "<Topology> <TopologyEntry> <ForPhones> 1 2 3 4 </ForPhones> <State> 0 <PdfClass> 0 <Transition> 0 0.5 "
        "<Transition> 1 0.5 </State> <State> 1 </State> </TopologyEntry> </Topology>\n"
    )
    write_table("ids", {key: 2 * labels + 1 for key, labels in read_table("scp:ali.scp", INTEGERS).items()})
    kaldi(f"gmm-init-mono topo 18 0.mdl tree && ali-to-post scp:ids.scp ark:- | acc-lda 0.mdl {spliced} ark:- acc")
    kaldi(f"est-lda --dim=3 kaldi.mat acc && transform-feats lda/final.mat {spliced} ark:kaldi.ark")
    assert subspace_angles(*(read_object(path, MATRIX).T for path in ("lda/final.mat", "kaldi.mat"))).max() < 0.01
    Path("utt2spk").write_text("".join(f"{key} s\n" for key in read_table("scp:feats.scp")))
    cli("finish-feats", "--cmvn=none", "--transform=lda/final.mat", ".", "front")
    cli("transform-feats", "lda/final.mat", spliced.strip("'"), "ark:actual.ark")
    for key, expected in Table("ark:kaldi.ark", MATRIX):
        for rspecifier in ("ark:actual.ark", "scp:front/feats.scp"):
            assert Table(rspecifier, MATRIX)[key] == pytest.approx(expected, abs=1e-4)
    assert "check the splice" in cli.expect_error("transform-feats", "lda/final.mat", "scp:feats.scp", "ark:-")


def test_shard_statistics_sum_to_total_and_zero_weight_equals_supervised(cli, labelled_statistics):
    cli("estimate-hlda", "--dimension=4", "ark:labelled.ark", "hlda")
    for job in ("1/1", "1/2", "2/2"):
        cli("acc-hlda-stats", "--hlda=hlda", f"--shard={job}", "scp:feats.scp", f"ark:{job.replace('/', '-')}.ark")
    unsharded = Statistics.read(["ark:1-1.ark"]).sums
    sharded = Statistics.read(["ark:1-2.ark", "ark:2-2.ark"]).sums
    assert sharded == pytest.approx(unsharded, abs=0.01)
    cli("estimate-hlda", "--dimension=4", "--weight=0", "--unlabelled=ark:1-1.ark", "ark:labelled.ark", "zero-weight")
    assert Path("zero-weight/final.mat").read_bytes() == Path("hlda/final.mat").read_bytes()
