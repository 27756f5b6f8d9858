"""Stage 4 for a pretrained teacher: select an encoder layer by linear probing, and store the states for training."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.data.labels import NO_LABEL, FrameTiming
from sslkd.errors import UserError
from sslkd.features.tables import write_features
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.specifiers import make_ark_scp_wspecifier
from sslkd.io.tables import Table
from sslkd.models.frontends.encoder_frames import compute_encoder_states, concatenate_states_and_features
from sslkd.models.frontends.pretrained import Encoder

log = logging.getLogger(__name__)

_PROBE_FRAMES, _RIDGE_PENALTY, _MAX_PROBE_CLASSES = 30_000, 1000.0, 500


def _compute_set_states(encoder: Encoder, directory: Path, keys: Sequence[str] | None = None) -> Iterator[tuple]:
    """Run `compute_encoder_states` on `keys` of a data directory, or on all its utterances, as one group."""
    feats = Table(f"scp:{directory / 'feats.scp'}", MATRIX)
    utterances = ((key, feats[key]) for key in keys or feats.locations)
    timing = FrameTiming.from_description(feats.description)
    return compute_encoder_states(encoder, utterances, directory, timing, len(feats.locations))


def _iterate_labelled_states(encoder: Encoder, directory: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield states [layer, frame, unit] and labels [frame], for every second labelled frame of a subset."""
    if not (directory / "ali.scp").exists():
        raise UserError(f"{directory}: has no frame labels to select an encoder layer by; set --encoder-layers")
    alignments = Table(f"scp:{directory / 'ali.scp'}", INTEGERS)
    keys = alignments.subsample_keys(alignments.locations, _PROBE_FRAMES)
    for key, _, states in _compute_set_states(encoder, directory, keys):
        labels = alignments[key]
        frames = np.flatnonzero(labels != NO_LABEL)[::2]
        # Large senone sets are merged into fewer classes, since the probe only ranks the layers.
        yield states[frames].transpose(1, 0, 2), labels[frames] % _MAX_PROBE_CLASSES


def _select_best_layer(encoder: Encoder, labelled_dir: Path, dev_dir: Path) -> int:
    """Return the layer whose ridge regression probe has the best dev frame accuracy."""
    gram: Any = 0
    class_sums: Any = 0
    for states, labels in _iterate_labelled_states(encoder, labelled_dir):
        gram += states.mT @ states
        class_sums += states.mT @ np.eye(_MAX_PROBE_CLASSES, dtype=np.float32)[labels]
    weights = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(gram.shape[-1], dtype=np.float32), class_sums)
    dev_states = _iterate_labelled_states(encoder, dev_dir)
    is_correct = np.hstack([(states @ weights).argmax(axis=2) == labels for states, labels in dev_states])
    accuracies = dict(zip(encoder.layers, 100 * is_correct.mean(axis=1), strict=True))
    summary = ", ".join(f"{layer}: {accuracy:.1f}%" for layer, accuracy in accuracies.items())
    log.info("linear probes on dev, by layer: %s", summary)
    return max(accuracies, key=accuracies.__getitem__)


def store_states(
    source: str, layers: Sequence[int], labelled_dir: Path, dev_dir: Path, output_dir: Path, device: str
) -> None:
    """Write the truncated encoder and labelled.scp to `output_dir`, which also becomes a dev data directory."""
    encoder = Encoder(source, device)
    encoder.select_layers(layers or [_select_best_layer(encoder, labelled_dir, dev_dir)])
    log.info("using layer %s of %s", ",".join(map(str, encoder.layers)), source)
    input_description = Table(f"scp:{labelled_dir / 'feats.scp'}", MATRIX).description
    description = {name: value for name, value in input_description.items() if name != "layout"}
    description["encoder"] = {"name": Path(source).name if Path(source).is_dir() else source, "layers": encoder.layers}
    with create_atomic_directory(output_dir) as staging:
        encoder.save(staging)
        for stem, directory in (("labelled", labelled_dir), ("feats", dev_dir)):
            results = _compute_set_states(encoder, directory)
            inputs = ((key, concatenate_states_and_features(feats, states)) for key, feats, states in results)
            write_features(inputs, make_ark_scp_wspecifier(staging, stem), description)
        for name in ("ali.scp", "text"):
            if (dev_dir / name).exists():
                shutil.copyfile(dev_dir / name, staging / name)
