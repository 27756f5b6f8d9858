"""Stage 7 with Kaldi's decoder: lattices for a system, and its word error rate at scales tuned on dev."""

import logging
from itertools import product
from pathlib import Path

from sslkd.data.options import ArchiveOptions
from sslkd.decode.kaldi import KaldiLatticeDirectory, make_lattices
from sslkd.decode.options import LatticeOptions
from sslkd.errors import UserError
from sslkd.inference.sources import PosteriorSource
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.shards import Shard
from sslkd.scoring.error_rate import count_errors, read_transcripts
from sslkd.scoring.score_files import DecodedSet, write_word_scores

log = logging.getLogger(__name__)

_LM_WEIGHTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20)
_INSERTION_PENALTIES = (0.0, 0.5, 1.0)


def decode_words(
    source: PosteriorSource,
    kaldi_model_path: Path,
    graph_dir: Path,
    feats_rspecifier: str,
    options: LatticeOptions,
    shard: Shard,
    lattices_path: Path,
) -> None:
    """Decode the pseudo log-likelihoods of `source` for `shard` of the feature table into gzipped lattices."""
    loglikes = source.compute_posterior_table(feats_rspecifier, ArchiveOptions(output="loglikes"), shard)
    if not loglikes.is_complete:
        log.warning("not decoding: there are no posteriors for some utterances of %s", feats_rspecifier)
    num_classes = len(loglikes.posterior_format.classes)
    make_lattices(loglikes.records, num_classes, kaldi_model_path, graph_dir, options, lattices_path)


def score_words(graph_dir: Path, set_directories: dict[str, Path], system_directory: Path) -> list[str]:
    """Score `system_directory`/decode_SET, write wer.json, and return the scores as Kaldi prints them.

    The scales are tuned on dev, which must come first in `set_directories`.
    """
    if not (dev_text_path := set_directories["dev"] / "text").exists():
        raise UserError(f"{dev_text_path}: is missing; the dev set needs transcripts, to tune the scales on")
    decoded_sets: dict[str, DecodedSet] = {}
    scales: dict[str, float] = {}
    for name, directory in set_directories.items():
        lattices = KaldiLatticeDirectory(system_directory / f"decode_{name}", graph_dir)
        if lattices.is_empty:
            log.warning("%s has no lattices, and is not scored", name)
            continue
        references = read_transcripts(str(directory / "text")) if (directory / "text").exists() else None
        if name == "dev" and references:
            scales = _tune_scales(lattices, references)
        if scales:
            hypotheses = lattices.find_best_words(**scales)
            errors = count_errors(references, hypotheses, "all") if references else None
            decoded_sets[name] = DecodedSet(directory, hypotheses, errors)
    return write_word_scores(decoded_sets, scales, system_directory)


def _tune_scales(lattices: KaldiLatticeDirectory, references: dict[str, list[str]]) -> dict[str, float]:
    def count_word_errors(scales: dict[str, float]) -> int:
        return count_errors(references, lattices.find_best_words(**scales), "all").errors

    candidates = [
        {"lm_weight": weight, "insertion_penalty": penalty}
        for weight, penalty in product(_LM_WEIGHTS, _INSERTION_PENALTIES)
    ]
    error_counts = list(map_in_threads(count_word_errors, candidates, count_available_cores()))
    return candidates[error_counts.index(min(error_counts))]
