"""Selects and weights decoded transcripts by confidence, as training data for a CTC model."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from sslkd.data.durations import read_durations
from sslkd.io.atomic import create_atomic_directory, write_json, write_transcripts, write_values
from sslkd.io.textfile import read_values
from sslkd.methods.selftrain.confidence_ctm import compute_implicit_confidence, read_confidence_ctm
from sslkd.methods.selftrain.options import CtcSelectionOptions

log = logging.getLogger(__name__)

# A CTM's times are rounded, so a short word may have no duration.
_MIN_WORD_SECONDS = 0.01


def select_transcripts(
    ctm: Path,
    audio_directory: Path,
    feats_scp: Path,
    labelled_feats_scp: Path,
    options: CtcSelectionOptions,
    output_directory: Path,
) -> None:
    """Write text, utt2weight and feats.scp for the confident hypotheses in `ctm` that are of `audio_directory`.

    The output's feats.scp also has the rows of `labelled_feats_scp`.
    """
    feats, entries = read_values(feats_scp), read_confidence_ctm(ctm)
    durations = {key: seconds for key, seconds in read_durations(audio_directory).items() if key in feats}
    confidences = {key: _compute_confidence(entries[key]) for key in durations if key in entries}
    ranking = sorted(confidences, key=lambda key: -confidences[key])
    confident_count = sum(confidence >= options.min_confidence for confidence in confidences.values())
    keys = ranking[: max(confident_count, math.ceil(options.min_share * len(ranking)))]
    decoded_hours, selected_hours = sum(durations.values()) / 3600, sum(durations[key] for key in keys) / 3600
    with create_atomic_directory(output_directory) as staging:
        write_transcripts(staging / "text", {key: [word for *_, word in entries[key]] for key in keys})
        write_values(staging / "utt2weight", {key: f"{confidences[key] ** options.weight_power:.4f}" for key in keys})
        write_values(staging / "feats.scp", {key: feats[key] for key in keys} | read_values(labelled_feats_scp))
        summary = {"hours_decoded": round(decoded_hours, 4), "hours_selected": round(selected_hours, 4)}
        write_json(staging / "summary.json", summary)
    log.info("selected %d utterances: %.3g of %.3g hours", len(keys), selected_hours, decoded_hours)


def _compute_confidence(entries: Sequence[tuple[float, float, float, str]]) -> float:
    durations = [max(end - start, _MIN_WORD_SECONDS) for start, end, *_ in entries]
    return compute_implicit_confidence(durations, [confidence for _, _, confidence, _ in entries])
