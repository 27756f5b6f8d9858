"""Heteroscedastic LDA (Karakos et al., section II)."""

import numpy as np
from scipy.optimize import minimize

from sslkd.transform.lda import compute_discriminants
from sslkd.transform.statistics import Moments


def compute_hlda_objective(transform: np.ndarray, moments: Moments, diagonal: bool) -> tuple[float, np.ndarray]:
    """Return the log-likelihood per frame, up to a constant, and its gradient for `transform` [output, input].

    The optimal nuisance dimensions are uncorrelated with the retained ones, so the paper's terms for them reduce to
    the log-determinant of the projected total covariance.
    """
    priors = moments.counts / moments.counts.sum()
    left_total = transform @ moments.total
    left_covariances = transform @ moments.covariances
    if diagonal:
        variances = (left_covariances * transform).sum(axis=2)
        log_determinants = np.log(variances).sum(axis=1)
        class_gradients = left_covariances / variances[..., None]
    else:
        projected_covariances = left_covariances @ transform.T
        log_determinants = np.linalg.slogdet(projected_covariances)[1]
        class_gradients = np.linalg.inv(projected_covariances) @ left_covariances
    projected_total = left_total @ transform.T
    log_likelihood = (np.linalg.slogdet(projected_total)[1] - priors @ log_determinants) / 2
    gradient = np.linalg.solve(projected_total, left_total) - np.tensordot(priors, class_gradients, 1)
    return log_likelihood, gradient


def fit_hlda(moments: Moments, dimension: int, diagonal: bool, iterations: int) -> np.ndarray:
    """Estimate the transform [`dimension`, input] by L-BFGS from LDA, scaled to unit within-class variance.

    No iteration decreases the objective, and 0 `iterations` return LDA.
    """
    lda_basis = compute_discriminants(moments.total, moments.within).T
    if not iterations:
        return lda_basis[:dimension]
    # Preconditioning: in the LDA basis, all directions have similar curvature.
    whitened = moments._replace(
        total=lda_basis @ moments.total @ lda_basis.T, covariances=lda_basis @ moments.covariances @ lda_basis.T
    )
    initial = np.eye(len(lda_basis))[:dimension]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = compute_hlda_objective(parameters.reshape(initial.shape), whitened, diagonal)
        return -log_likelihood, -gradient.ravel()

    solution = minimize(compute_loss, initial.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": iterations})
    transform = solution.x.reshape(initial.shape) @ lda_basis
    if diagonal:
        within_variances = (transform @ moments.within * transform).sum(axis=1, keepdims=True)
        return transform / np.sqrt(within_variances)
    # The full-covariance objective determines only the subspace, so LDA chooses a basis of it.
    projected_total = transform @ moments.total @ transform.T
    projected_within = transform @ moments.within @ transform.T
    return compute_discriminants(projected_total, projected_within).T @ transform
