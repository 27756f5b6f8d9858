"""Linear discriminant analysis."""

import numpy as np
from scipy.linalg import eigh


def compute_discriminants(covariance: np.ndarray, within_covariance: np.ndarray) -> np.ndarray:
    """Return the generalised eigenvectors as columns of unit within-class variance, by decreasing eigenvalue.

    `covariance` is the total or the between-class covariance.
    """
    _, eigenvectors = eigh(covariance, within_covariance)
    return eigenvectors[:, ::-1]


def fit_lda(features: np.ndarray, labels: np.ndarray, ridge: float) -> np.ndarray:
    """Estimate an affine LDA transform [input + 1, output] from `features` [row, input]; its last row is the bias.

    Outputs have zero mean and unit within-class variance, and the most discriminative is first. `ridge` is added to
    the within-class covariance of the standardised features, which may be singular.
    """
    mean = features.mean(axis=0, dtype=float)
    stddev = np.maximum(features.std(axis=0, dtype=float), 1e-6)
    standardised = (features - mean) / stddev
    classes, class_counts = np.unique(labels, return_counts=True)
    class_means = np.array([standardised[labels == label].mean(axis=0) for label in classes])
    between_covariance = class_means.T * class_counts @ class_means / len(features)
    total_covariance = standardised.T @ standardised / len(features)
    within_covariance = total_covariance - between_covariance + ridge * np.eye(len(mean))
    output_dimension = max(1, len(classes) - 1)
    projection = compute_discriminants(between_covariance, within_covariance)[:, :output_dimension] / stddev[:, None]
    return np.vstack([projection, -mean @ projection]).astype(np.float32)
