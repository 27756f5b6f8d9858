"""The four graph learners, compared with direct linear solves and numerical minimisation."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import rel_entr, softmax

from sslkd.methods.propagation.learners import ALPHA, LEARNERS, compute_adsorption_scores
from sslkd.methods.propagation.options import LearnerCoefficients

NODE_COUNT, CLASS_COUNT = 12, 3
COEFFICIENTS = LearnerCoefficients(mu=0.7, nu=0.3, steps=600)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    upper = np.triu(rng.random((NODE_COUNT, NODE_COUNT)) * (rng.random((NODE_COUNT, NODE_COUNT)) < 0.5), 1).astype(
        np.float32
    )
    labels = np.array([0, 1, 2, 1] + [-1] * (NODE_COUNT - 4))
    return upper + upper.T, labels, rng.dirichlet(np.ones(CLASS_COUNT), NODE_COUNT).astype(np.float32)


def encode_one_hot(labels):
    return np.eye(CLASS_COUNT)[labels] * (labels >= 0)[:, None]


def test_lp_converges_to_harmonic_solution(problem):
    weights, labels, first_pass = problem
    laplacian = np.diag(weights.sum(1)) - weights
    expected = np.linalg.solve(laplacian[4:, 4:], weights[4:, :4] @ encode_one_hot(labels)[:4])
    actual = LEARNERS["lp"](csr_array(weights), labels, first_pass, COEFFICIENTS)
    np.testing.assert_allclose(actual, np.vstack([encode_one_hot(labels)[:4], expected]), atol=1e-5)


def test_mad_solves_its_linear_system(problem):
    weights, labels, first_pass = problem
    transition_matrix = weights / weights.sum(1, keepdims=True)
    entropy = -rel_entr(transition_matrix, 1).sum(1)
    c = np.log(2) / np.log(2 + np.exp(entropy))
    d = (1 - c) * np.sqrt(entropy) * (labels >= 0)
    continuation, injection = np.array([c, d]) / np.maximum(c + d, 1)
    abandonment = 1 - continuation - injection
    smoothing = continuation[:, None] * weights + continuation * weights.T
    system = np.diag(injection + COEFFICIENTS.nu * abandonment) + COEFFICIENTS.mu * (
        np.diag(smoothing.sum(1)) - smoothing
    )
    expected = np.linalg.solve(
        system, np.column_stack([injection[:, None] * encode_one_hot(labels), COEFFICIENTS.nu * abandonment])
    )
    scores = compute_adsorption_scores(csr_array(weights), labels, first_pass, COEFFICIENTS)
    np.testing.assert_allclose(np.column_stack([scores, 1 - scores.sum(1)]), expected, atol=1e-5)
    is_dummy_best = expected.argmax(1) == CLASS_COUNT
    actual = LEARNERS["mad"](csr_array(weights), labels, first_pass, COEFFICIENTS)
    assert is_dummy_best.any() and ((actual == first_pass).all(1) == is_dummy_best).all()


@pytest.mark.parametrize("learner", ["mp", "pmp"])
def test_measure_propagation_minimises_its_objective(problem, learner):
    weights, labels, first_pass = problem
    prior = first_pass if learner == "pmp" else 1 / CLASS_COUNT
    weights_with_self_loops = weights + ALPHA * np.eye(NODE_COUNT)

    def compute_objective(logits):
        p, q = softmax(logits.reshape(2, NODE_COUNT, CLASS_COUNT), axis=2)
        smoothness = (weights_with_self_loops * rel_entr(p[:, None], q).sum(2)).sum()
        label_loss = rel_entr(encode_one_hot(labels), q).sum()
        return label_loss + COEFFICIENTS.mu * smoothness + COEFFICIENTS.nu * rel_entr(p, prior).sum()

    optimal_logits = minimize(compute_objective, np.zeros(2 * NODE_COUNT * CLASS_COUNT), method="BFGS").x
    actual = LEARNERS[learner](csr_array(weights), labels, first_pass, COEFFICIENTS)
    np.testing.assert_allclose(
        actual, softmax(optimal_logits.reshape(2, NODE_COUNT, CLASS_COUNT), axis=2)[0], atol=1e-3
    )


@pytest.mark.parametrize("learner", LEARNERS)
def test_learners_handle_isolated_nodes_zero_probabilities_and_unlabelled_class(problem, learner):
    weights, labels, first_pass = problem
    isolated_nodes = [0, -1]
    weights[isolated_nodes] = weights[:, isolated_nodes] = 0
    labels[2] = 0
    first_pass[-4:] = [0, 0, 1]
    actual = LEARNERS[learner](csr_array(weights), labels, first_pass, LearnerCoefficients())
    np.testing.assert_allclose(actual.sum(1), 1, atol=1e-5)
    assert actual.min() >= 0
    assert actual[-1].argmax() == 2
    assert actual[0].argmax() in (0, first_pass[0].argmax())
