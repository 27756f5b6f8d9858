"""Connectionist temporal classification (Graves et al., 2006)."""

import numpy as np
import torch
from kaldialign import edit_distance
from torch import Tensor

from sslkd.data.ctc_units import BLANK
from sslkd.data.posteriors import Posteriors
from sslkd.inference.batching import infer_posteriors
from sslkd.io.parallel import count_available_cores
from sslkd.models.network import Network, NetworkOutput
from sslkd.training.criteria.frame import estimate_mean_posteriors
from sslkd.training.data.batches import MicroBatch
from sslkd.training.data.corpus import Corpus
from sslkd.training.data.transcripts import TranscriptCorpus, Transcripts


def compute_ctc_losses(logits: Tensor, step_counts: Tensor, transcripts: Transcripts) -> Tensor:
    """Return each transcript's negative log-probability [batch], for `logits` [step, batch, class].

    The recursion runs on the host: CUDA's backward pass adds in no fixed order, so a run could not resume exactly.
    """
    log_probs = logits.float().log_softmax(-1).cpu()
    units, unit_counts = (tensor.cpu() for tensor in transcripts)
    losses = torch.nn.functional.ctc_loss(log_probs, units, step_counts.cpu(), unit_counts, BLANK, reduction="none")
    return losses.to(logits.device)


def decode_greedily(posteriors: Posteriors) -> np.ndarray:
    """Return the units of the most probable path: repeats are merged, and then blanks are removed."""
    path = posteriors.get_best_classes()
    return path[(np.diff(path, prepend=BLANK) != 0) & (path != BLANK)]


class CtcCriterion:
    """The weighted CTC loss of each utterance, averaged over the members of an ensemble."""

    capturable = False

    def __init__(self, network: Network) -> None:
        self._count_steps = network.count_steps
        if network.mean.is_cuda:  # the host's cores then share the utterances of the recursion
            torch.set_num_threads(count_available_cores())

    def compute_loss(self, output: NetworkOutput, batch: MicroBatch) -> Tensor:
        assert batch.lengths is not None and batch.transcripts
        step_counts, ((_, weights),) = self._count_steps(batch.lengths), batch.weighted_targets
        losses = torch.stack([compute_ctc_losses(logits, step_counts, batch.transcripts) for logits in output.logits])
        return (losses * weights).sum() / len(losses)

    def compute_dev_accuracy(self, network: Network, dev: Corpus) -> float:
        """Return 100 minus the unit error rate of greedy decoding."""
        assert isinstance(dev, TranscriptCorpus)
        references = dev.unit_sequences
        hypotheses = infer_posteriors(network, ((key, dev.feats[key]) for key in references), decode_greedily)
        error_count = sum(edit_distance(references[key].tolist(), units.tolist())["total"] for key, units in hypotheses)
        return round(100 - 100 * error_count / max(1, sum(map(len, references.values()))), 4)

    def estimate_priors(self, network: Network, sample: list[np.ndarray]) -> np.ndarray:
        return estimate_mean_posteriors(network, sample)
