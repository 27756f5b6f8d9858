"""Compares an encoder's layers from transcripts alone, by the dev loss of a linear CTC probe on each."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sslkd.data.ctc_units import BLANK, CtcUnits
from sslkd.data.datadir import DataDir
from sslkd.data.lexicon import read_text
from sslkd.errors import UserError
from sslkd.models.frontends.windows import WindowEncoder, encode_waveforms, load_waveforms

log = logging.getLogger(__name__)

# A set is cut off at the first of these limits: 4 minutes of audio, or 512 MB of 16-bit states.
_MAX_STEPS, _MAX_VALUES = 12_000, 1 << 28
# The CTC loss takes memory quadratic in the length, so utterances of over a minute are skipped.
_MAX_UTTERANCE_SECONDS = 60
# On whitened states, so few updates suffice to rank the layers. The weights' rate is divided by their input dimension.
_UPDATE_COUNT, _WEIGHT_RATE, _BIAS_RATE = 60, 6.0, 0.1

# The states [layer, step, unit] of an utterance, and its unit indices.
_Example = tuple[Tensor, Tensor]


def _count_min_steps(targets: Tensor) -> int:
    return len(targets) + int((targets.diff() == 0).sum())


def _estimate_whitening(examples: list[_Example]) -> tuple[Tensor, Tensor]:
    """Return each layer's mean [layer, 1, unit] and whitening matrix [layer, unit, unit]."""
    means, matrices = [], []
    for layer_index in range(len(examples[0][0])):
        rows = torch.cat([states[layer_index, ::2] for states, _ in examples]).float()
        means.append(rows.mean(0, keepdim=True))
        deviation = rows.std(0, correction=0) + 1e-3
        rows = (rows - means[-1]) / deviation
        # Averaging the correlations with the identity keeps directions of low variance from being amplified.
        correlations = (rows.T @ rows / len(rows) + torch.eye(rows.shape[1])) / 2
        matrices.append(torch.linalg.inv(torch.linalg.cholesky(correlations)).T / deviation[:, None])
    return torch.stack(means), torch.stack(matrices)


def _encode_examples(encoder: WindowEncoder, units: CtcUnits, path: Path) -> list[_Example]:
    """Encode a random subset of the transcribed utterances of the data directory `path`."""
    directory, transcripts = DataDir(path), read_text(path / "text")
    keys = [key for key in directory.segments if key in transcripts]
    np.random.default_rng(0).shuffle(keys)
    waveforms = load_waveforms(directory, keys, encoder.sample_rate)
    short_waveforms = (pair for pair in waveforms if len(pair[1]) <= _MAX_UTTERANCE_SECONDS * encoder.sample_rate)
    examples, step_count, value_count = [], 0, 0
    for key, states in encode_waveforms(encoder, short_waveforms, normalize=True):
        targets = torch.tensor(units.encode_words(units.tokenize_text(" ".join(transcripts[key]))))
        if 0 < _count_min_steps(targets) <= len(states):
            examples.append((torch.from_numpy(states).transpose(0, 1).half(), targets))
            step_count, value_count = step_count + len(states), value_count + states.size
        if step_count >= _MAX_STEPS or value_count >= _MAX_VALUES:
            break
    if not examples:
        problem = f"has no transcribed audio of at most {_MAX_UTTERANCE_SECONDS} s to select an encoder layer by"
        raise UserError(f"{path}: {problem}; specify the layers")
    return examples


def compute_layer_losses(units_directory: Path, labelled: Path, dev: Path, encoder: WindowEncoder) -> list[float]:
    """Train a probe on `labelled` for each layer of `encoder`, and return its CTC loss per unit on `dev`."""
    units = CtcUnits.read(units_directory)
    train_examples, dev_examples = (_encode_examples(encoder, units, path) for path in (labelled, dev))
    layer_count, _, width = train_examples[0][0].shape
    mean, whitening = _estimate_whitening(train_examples)
    weight = torch.zeros(layer_count, width, len(units.classes), requires_grad=True)
    bias = torch.zeros(layer_count, 1, len(units.classes), requires_grad=True)

    def compute_losses(states: Tensor, targets: Tensor) -> Tensor:
        logits = torch.baddbmm(bias, states - mean, whitening @ weight)
        if 2 * _count_min_steps(targets) <= logits.shape[1]:  # half the frame rate halves the time of the loss
            logits = functional.avg_pool1d(logits.mT, 2, ceil_mode=True).mT
        log_probs = logits.log_softmax(2).transpose(0, 1)
        lengths = [len(log_probs)] * layer_count, [len(targets)] * layer_count
        return functional.ctc_loss(log_probs, targets.repeat(layer_count), *lengths, BLANK, "none")  # type: ignore[arg-type]

    groups = [{"params": [weight], "lr": min(_WEIGHT_RATE / width, _BIAS_RATE)}, {"params": [bias], "lr": _BIAS_RATE}]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _UPDATE_COUNT)
    for update in range(_UPDATE_COUNT):
        states, targets = train_examples[update % len(train_examples)]
        optimizer.zero_grad()
        (compute_losses(states, targets).sum() / len(targets)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        total_losses = torch.stack([compute_losses(*example) for example in dev_examples]).sum(0)
    losses = (total_losses / sum(len(targets) for _, targets in dev_examples)).tolist()
    summary = ", ".join(f"{layer}: {loss:.3f}" for layer, loss in enumerate(losses, 1))
    log.info("CTC loss of linear probes on dev, by layer: %s", summary)
    return losses
