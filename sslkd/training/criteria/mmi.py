"""Lattice-free MMI: the score of the targets against that of all phone sequences under a bigram."""

import numpy as np
import torch
from torch import Tensor

from sslkd.data.classes import MAX_PHONES
from sslkd.data.labels import NO_LABEL, split_runs_at_gaps
from sslkd.data.posteriors import normalize_priors
from sslkd.errors import UserError
from sslkd.hmm.topology import MinimumDurationTopology, Topology, UnitGraph
from sslkd.lm.bigram import estimate_bigram
from sslkd.models.network import Network
from sslkd.training.criteria.frame import FrameCriterion
from sslkd.training.data.corpus import Corpus
from sslkd.training.data.targets import Targets
from sslkd.training.options import CriterionOptions

ACOUSTIC_SCALE = 0.35
_SAMPLE_FRAMES = 500_000


def build_transition_matrix(log_bigram: np.ndarray, topology: Topology) -> np.ndarray:
    """Return the weights [source state, target state] of the denominator graph, for `log_bigram` [phone, phone]."""
    phone_count = len(log_bigram)
    sources, targets = np.indices(log_bigram.shape).reshape(2, -1)
    phone_graph = UnitGraph(np.arange(phone_count), sources, targets, log_bigram.ravel())
    graph = topology.build_unit_states(phone_count).build_state_graph(phone_graph)
    matrix = np.zeros((len(graph.columns),) * 2)
    np.add.at(matrix, (graph.sources, graph.targets), np.exp(graph.log_weights))
    return matrix


def compute_forward_log_normalizers(log_emissions: Tensor, transition_matrix: Tensor) -> Tensor:
    """Run the scaled forward algorithm on `log_emissions` [time, batch, class], from and to any state.

    Each class has the same number of consecutive tied states. Return the log normalizers [time, batch], whose sum
    over time is the log partition function.
    """
    maxima = log_emissions.detach().amax(2, keepdim=True)
    states_per_class = len(transition_matrix) // log_emissions.shape[2]
    emissions = (log_emissions - maxima).clamp(min=-30).exp().repeat_interleave(states_per_class, dim=2)
    alpha, normalizers = torch.ones_like(emissions[0]), []
    for emission in emissions:
        alpha = alpha * emission
        normalizers.append(alpha.sum(1, keepdim=True))
        alpha = (alpha / normalizers[-1]) @ transition_matrix
    return (torch.stack(normalizers).log() + maxima)[..., 0]


class MmiCriterion(FrameCriterion):
    """The numerator is the targets' path, whose score is -ACOUSTIC_SCALE x the cross-entropy, plus a constant."""

    def __init__(self, options: CriterionOptions, corpus: Corpus, device: torch.device) -> None:
        super().__init__(options)
        if (class_count := len(corpus.classes)) > MAX_PHONES:
            raise UserError(f"mmi is for phones, and {class_count} classes are more than the limit of {MAX_PHONES}")
        blocks = (corpus.read_spans([span]) for span in corpus.sample_spans(_SAMPLE_FRAMES))
        alignments = [
            block.posteriors.get_best_classes() if block.posteriors else np.asarray(block.labels) for block in blocks
        ]
        labels = np.concatenate(alignments)
        self._priors = normalize_priors(np.bincount(labels[labels != NO_LABEL], minlength=class_count) + 1.0)
        phone_sequences = (runs for alignment in alignments for runs in split_runs_at_gaps(alignment, corpus.timing))
        log_bigram = estimate_bigram(phone_sequences, class_count)
        topology = MinimumDurationTopology(corpus.timing.min_phone_frames)
        matrix = build_transition_matrix(log_bigram[:class_count, :class_count], topology)
        self._transition_matrix = torch.tensor(matrix, device=device).float()
        self._scaled_log_priors = options.prior_scale * torch.tensor(self._priors, device=device).log()
        self._denominator_weight = options.mmi / ACOUSTIC_SCALE

    def compute_frame_losses(self, logits: Tensor, targets: Targets) -> Tensor:
        """Return the cross-entropy plus the weighted denominator term, as [time, batch]."""
        frame_weights = 0 if targets.labels is None else targets.label_weights[..., None]
        if targets.soft is not None:
            frame_weights = frame_weights + targets.soft.sum(-1, keepdim=True)
        log_emissions = ACOUSTIC_SCALE * (logits.log_softmax(-1) - self._scaled_log_priors) * frame_weights
        denominator = compute_forward_log_normalizers(log_emissions, self._transition_matrix.to(log_emissions.dtype))
        return super().compute_frame_losses(logits, targets) + self._denominator_weight * denominator

    def estimate_priors(self, network: Network, sample: list[np.ndarray]) -> np.ndarray:
        """Return the class frequencies of the targets, which the emissions were divided by."""
        return self._priors
