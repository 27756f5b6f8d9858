"""A streaming student's loss: CTC on transcripts, soft targets, and regression on the teacher's hidden states."""

import torch
from torch import Tensor, nn

from sslkd.models.network import Network, NetworkOutput
from sslkd.training.criteria.ctc import CtcCriterion, compute_ctc_losses
from sslkd.training.data.batches import MicroBatch
from sslkd.training.options import TrainSettings

# The ridge penalty for each step. The student's states have about unit variance.
_RIDGE_PENALTY = 0.05


def compute_regression_loss(states: Tensor, targets: Tensor) -> Tensor:
    """Return the ridge loss of the best linear map from `states` [step, width] to standardised `targets` [step, dim].

    It is a sum over steps, of 1 each where nothing is explained. The map is solved for each call, so it is no
    parameter of the model; since it is optimal, the gradient needs no path through it.
    """
    targets = targets / (targets.square().mean(0) + 1e-8).sqrt()
    states = states - states.mean(0)
    with torch.no_grad():
        gram = states.T @ states
        gram.diagonal().add_(_RIDGE_PENALTY * len(states))
        # Unlike `solve`, this does not raise on NaN: the trainer reports divergence.
        projection = torch.linalg.solve_ex(gram, states.T @ targets).result
    error = nn.functional.mse_loss(states @ projection, targets, reduction="sum")
    return (error + _RIDGE_PENALTY * len(states) * projection.square().sum()) / targets.shape[1]


class DistillationCriterion(CtcCriterion):
    """The weighted sum of the three losses over a micro-batch of `StreamSource`, for each step of the batch."""

    def __init__(self, network: Network, settings: TrainSettings) -> None:
        super().__init__(network)
        self._settings = settings

    def compute_loss(self, output: NetworkOutput, batch: MicroBatch) -> Tensor:
        assert batch.transcripts and batch.stream_targets
        settings, targets, logits = self._settings, batch.stream_targets, output.logits[0][:, 0].float()
        step_counts = targets.step_counts.tolist()
        padded_logits = nn.utils.rnn.pad_sequence(list(logits[: sum(step_counts)].split(step_counts)))
        ctc_losses = compute_ctc_losses(padded_logits, targets.step_counts, batch.transcripts)
        loss = settings.text_weight * (ctc_losses * targets.weights).sum()
        if targets.soft is not None:
            log_probs = logits[targets.soft_steps].log_softmax(1)
            loss = loss + settings.soft_weight * nn.functional.kl_div(log_probs, targets.soft, reduction="sum")
        if targets.states is not None:
            states = output.states[0][targets.state_steps, 0].float()
            loss = loss + settings.state_weight * compute_regression_loss(states, targets.states)
        return loss / settings.batch_steps
