"""Selects the hypotheses that a round of self-training trains on, by confidence and by episode perplexity."""

import logging
from collections.abc import Iterator
from pathlib import Path

from sslkd.data.datadir import DataDir
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.lattice_text import format_confidence_ctm
from sslkd.errors import UserError
from sslkd.io.atomic import create_atomic_directory, write_json, write_lines, write_values
from sslkd.io.progress import track_progress
from sslkd.io.textfile import read_values
from sslkd.methods.selftrain.confidence import ConfidenceModel
from sslkd.methods.selftrain.confidence_features import (
    check_second_lattices,
    compute_episode_log_perplexities,
    iterate_hypotheses,
)
from sslkd.methods.selftrain.options import SelectionOptions

log = logging.getLogger(__name__)


def select_hypotheses(
    model: ConfidenceModel,
    reader: LatticeReader,
    second_reader: LatticeReader | None,
    audio: DataDir,
    labelled_directory: Path | None,
    options: SelectionOptions,
    output_directory: Path,
) -> None:
    """Write words.ctm and utt2conf for all one-best hypotheses, and text and feats.scp for the selected ones.

    feats.scp also lists the utterances of `labelled_directory`.
    """
    if model.requires_second_lattices and not second_reader:
        raise UserError("the confidence model was trained with a second network's lattices; specify --second")
    check_second_lattices(reader, second_reader)
    episodes = audio.episodes
    if not (keys := [key for key in episodes if key in reader.table]):
        raise UserError(f"{reader.name}: has no lattice for the utterances of {audio.path}")
    log_perplexities = compute_episode_log_perplexities(reader, keys, episodes, model.scales)
    ranked_episodes = sorted(log_perplexities, key=lambda episode: -log_perplexities[episode])
    dropped_episodes = set(ranked_episodes[: int(options.drop_episodes * len(ranked_episodes))])
    texts, confidences, hours = dict[str, str](), dict[str, str](), {"hours_decoded": 0.0, "hours_selected": 0.0}

    def iterate_ctm_lines() -> Iterator[str]:
        for key in keys:
            lattice, second_lattice = reader[key], second_reader[key] if second_reader else None
            utterance_hours = lattice.times[-1] * reader.timing.shift / 3600
            hours["hours_decoded"] += utterance_hours
            advance(1)
            nbest = iterate_hypotheses(
                reader.words, lattice, second_lattice, model.scales, log_perplexities[episodes[key]]
            )
            if best := next(nbest, None):
                scores, kind = model.score_hypothesis(best), options.select
                confidences[key] = f"{scores.implicit:.3f} {scores.explicit:.3f}"
                is_confident = kind == "none" or getattr(scores, kind) >= model.thresholds[kind]
                if is_confident and episodes[key] not in dropped_episodes:
                    texts[key] = " ".join(best.words)
                    hours["hours_selected"] += utterance_hours
                yield from format_confidence_ctm(reader, key, lattice, best.path, scores.words)

    with (
        create_atomic_directory(output_directory) as staging,
        track_progress("confidences", len(keys), "utt") as advance,
    ):
        write_lines(staging / "words.ctm", iterate_ctm_lines())
        write_values(staging / "text", texts)
        write_values(staging / "utt2conf", confidences)
        if audio.has_file("feats.scp"):
            feats = {key: value for key, value in read_values(audio.path / "feats.scp").items() if key in texts}
            labelled_feats = read_values(labelled_directory / "feats.scp") if labelled_directory else {}
            write_values(staging / "feats.scp", feats | labelled_feats)
        write_json(staging / "summary.json", {name: round(value, 4) for name, value in hours.items()})
    log.info("selected %d utterances: %.3g of %.3g hours", len(texts), hours["hours_selected"], hours["hours_decoded"])
