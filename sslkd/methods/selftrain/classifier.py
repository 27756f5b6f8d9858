"""A binary classifier for confidence estimation: a logistic GLM, optionally in parallel with a tanh hidden layer."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

# L2 penalties are strong because a dev set has few hypotheses, and their features are correlated.
_WEIGHT_PENALTY, _BIAS_PENALTY = 4.0, 0.05


class Classifier(NamedTuple):
    """Input standardization and weights. The field names are part of the keys of confidence.npz."""

    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    """[1 + feature, 1 + hidden unit]. Row 0 is the biases, and column 0 connects directly to the output."""
    outputs: np.ndarray
    """The output weights [hidden unit]."""

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return the probability of the positive class for `features` [..., feature]."""
        logits, _ = self._forward(self._standardize_inputs(features))
        return expit(logits)

    def _standardize_inputs(self, features: np.ndarray) -> np.ndarray:
        return np.insert((features - self.mean) * self.scale, 0, 1, axis=-1)

    def _forward(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        preactivations = inputs @ self.weights
        activations = np.tanh(preactivations[..., 1:])
        return preactivations[..., 0] + activations @ self.outputs, activations

    @classmethod
    def create_constant(cls, feature_count: int) -> "Classifier":
        """Return a classifier that predicts 0.5 for all inputs."""
        return cls(np.zeros(feature_count), np.zeros(feature_count), np.zeros((1 + feature_count, 1)), np.zeros(0))

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, hidden_size: int, unused_columns: list[int]) -> "Classifier":
        """Minimize the penalized cross-entropy of `features` [example, feature] and binary `labels` by L-BFGS."""
        mean, deviation = features.mean(axis=0), features.std(axis=0)
        scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-6)
        scale[unused_columns] = 0
        shape = 1 + len(scale), 1 + hidden_size
        penalties = np.full(shape[0] * shape[1] + hidden_size, _WEIGHT_PENALTY)
        penalties[: shape[1]] = _BIAS_PENALTY

        def unpack_parameters(parameters: np.ndarray) -> Classifier:
            weights, output_weights = np.split(parameters, [len(parameters) - hidden_size])
            return cls(mean, scale, weights.reshape(shape), output_weights)

        def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            model = unpack_parameters(parameters)
            logits, activations = model._forward(inputs)
            residuals = expit(logits) - labels
            deltas = np.column_stack([residuals, np.outer(residuals, model.outputs) * (1 - activations**2)])
            loss = (np.logaddexp(0, logits) - labels * logits).sum() + penalties @ parameters**2 / 2
            return loss, np.append(inputs.T @ deltas, residuals @ activations) + penalties * parameters

        initial = np.random.default_rng(0).normal(0, 0.3 if hidden_size else 0, len(penalties))
        inputs = unpack_parameters(initial)._standardize_inputs(features)
        result = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", options={"maxiter": 200})
        return unpack_parameters(result.x)
