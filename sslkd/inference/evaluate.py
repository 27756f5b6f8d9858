"""Stage 7 for one system: its posteriors on dev and test, frame accuracy, and phone error rate."""

import logging
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.data.classes import MAX_PHONES, ClassTable, ScoreMap
from sslkd.data.labels import FrameTiming, match_label_length, split_phones_at_gaps
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.decode.phones import PhoneDecoder
from sslkd.decode.viterbi import compile_viterbi_search
from sslkd.errors import prefix_errors
from sslkd.inference.sources import PosteriorSource
from sslkd.io.atomic import register_managed_directory, write_json, write_transcripts
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.records import INTEGERS
from sslkd.io.specifiers import make_ark_scp_wspecifier
from sslkd.io.tables import Table
from sslkd.lm.bigram import estimate_bigram
from sslkd.scoring.bootstrap import sum_by_speaker
from sslkd.scoring.error_rate import count_errors, read_transcripts
from sslkd.scoring.frames import score_frames
from sslkd.scoring.phones import select_scored_phones
from sslkd.scoring.score_files import build_error_row

log = logging.getLogger(__name__)

_LM_WEIGHTS = (0.5, 1, 1.5, 2, 3, 4)
_INSERTION_PENALTIES = (-4, -2, 0, 2)
_MAX_TUNING_FRAMES = 200_000
_SET_FILE_SUFFIXES = ("post.ark", "post.ark.json", "post.scp", "phones.hyp")


def evaluate_system(
    source: PosteriorSource,
    set_directories: dict[str, Path],
    train_phones_path: Path | None,
    score_map_path: Path | None,
    output_directory: Path,
) -> list[str]:
    """Write SET.post.scp and scores.json to `output_directory`, and return the scores as Kaldi prints them.

    The decoder is tuned on dev, which must come first in `set_directories`.
    """
    score_rows: list[dict[str, Any]] = []
    summary_lines, decoder = [], None
    set_file_names = [f"{name}.{suffix}" for name in set_directories for suffix in _SET_FILE_SUFFIXES]
    register_managed_directory(output_directory, [*set_file_names, "scores.json", "decoder.json"])
    for name, directory in set_directories.items():
        table = source.compute_posterior_table(f"scp:{directory / 'feats.scp'}", ArchiveOptions())
        if not table.is_complete:
            log.warning("%s is not scored: there are no posteriors for some of its utterances", name)
            continue
        table.write(make_ark_scp_wspecifier(output_directory.absolute(), f"{name}.post"))
        classes = table.posterior_format.classes
        if not source.model_directory or not source.model_directory.samefile(output_directory):
            classes.write(output_directory / "classes.txt")

        if not (directory / "ali.scp").exists():
            continue
        ali = Table(f"scp:{directory / 'ali.scp'}", INTEGERS)
        class_tables = {ali.name: ClassTable.from_description(ali.description)}
        reader = PosteriorReader(f"scp:{output_directory / name}.post.scp", class_tables_by_source=class_tables)
        counts = score_frames(reader, ali, score_map_path)
        unit = "segment" if reader.has_segments else "frame"
        row = {"set": name, "metric": f"{unit}_accuracy", "value": counts.accuracy, f"{unit}s": counts.scored_count}
        score_rows.append(row | {"speakers": sum_by_speaker(counts.counts_by_utterance, directory)})
        summary_lines.append(f"{name}: {counts}")

        if not (train_phones_path and train_phones_path.exists() and (directory / "phones.text").exists()):
            continue
        if len(classes) > MAX_PHONES or reader.has_segments:
            continue
        scorer = _PhoneScorer(reader, ali, directory / "phones.text", ScoreMap(score_map_path, classes))
        if name == "dev":
            decoder = scorer.tune_decoder(_build_bigram_decoder(train_phones_path, classes))
            decoder.write(output_directory / "decoder.json")
        if decoder:
            hypotheses = scorer.decode_hypotheses(decoder)
            write_transcripts(output_directory / f"{name}.phones.hyp", hypotheses)
            errors = count_errors(scorer.references, hypotheses)
            weights = {"lm_weight": decoder.lm_weight, "insertion_penalty": decoder.insertion_penalty}
            score_rows.append(build_error_row(name, "per", errors, directory, weights))
            summary_lines.append(f"{name} phones: {errors}")
    write_json(output_directory / "scores.json", score_rows)
    return summary_lines


def _build_bigram_decoder(train_phones_path: Path, classes: ClassTable) -> PhoneDecoder:
    """Estimate the bigram without counting pairs across unlabelled gaps, which a sibling ali.scp shows."""
    transcripts = read_transcripts(str(train_phones_path))
    with prefix_errors(train_phones_path):
        sequences = {key: classes.get_columns(phones) for key, phones in transcripts.items()}
    ali_path = train_phones_path.with_name("ali.scp")
    ali = Table(f"scp:{ali_path}", INTEGERS) if ali_path.exists() else None
    contiguous_sequences = []
    for key, sequence in sequences.items():
        if ali is not None and key in ali:
            timing = FrameTiming.from_description(ali.description)
            contiguous_sequences += split_phones_at_gaps(sequence, ali[key], timing)
        else:
            contiguous_sequences.append(sequence)
    return PhoneDecoder(classes, estimate_bigram(contiguous_sequences, len(classes)))


class _PhoneScorer:
    """Silence is scored, and repeats are not merged, as is usual for TIMIT. Unlabelled frames are not scored."""

    def __init__(
        self, reader: PosteriorReader, ali: Table[np.ndarray], references_path: Path, score_map: ScoreMap
    ) -> None:
        self._reader, self._ali, self._fold_symbols = reader, ali, score_map.fold_symbols
        transcripts = read_transcripts(str(references_path))
        self.references = {key: self._fold_symbols(phones) for key, phones in transcripts.items()}

    def decode_hypotheses(self, decoder: PhoneDecoder) -> dict[str, list[str]]:
        """Return the scored phones of each utterance that has a reference."""
        return {key: self._decode_phones(decoder, *self._read_utterance(key, decoder)) for key in self.references}

    def tune_decoder(self, decoder: PhoneDecoder) -> PhoneDecoder:
        """Return `decoder` with the weights that make the fewest errors on a sample of _MAX_TUNING_FRAMES."""
        keys = self._reader.table.subsample_keys(self.references, _MAX_TUNING_FRAMES)
        utterances = {key: self._read_utterance(key, decoder) for key in keys}
        references = {key: self.references[key] for key in utterances}

        def count_phone_errors(candidate: PhoneDecoder) -> int:
            hypotheses = {key: self._decode_phones(candidate, *utterance) for key, utterance in utterances.items()}
            return count_errors(references, hypotheses).errors

        candidates = [
            replace(decoder, lm_weight=weight, insertion_penalty=penalty)
            for weight, penalty in product(_LM_WEIGHTS, _INSERTION_PENALTIES)
        ]
        error_counts = list(map_in_threads(count_phone_errors, candidates, count_available_cores()))
        return candidates[np.argmin(error_counts)]

    def _read_utterance(self, key: str, decoder: PhoneDecoder) -> tuple[Posteriors, np.ndarray]:
        posteriors = self._reader.read(key)
        labels = match_label_length(self._ali[key], len(posteriors.log_probs), len(decoder.classes), "posteriors")
        return posteriors, labels

    def _decode_phones(self, decoder: PhoneDecoder, posteriors: Posteriors, labels: np.ndarray) -> list[str]:
        phones = decoder.decode_utterance(posteriors, self._reader.timing, compile_viterbi_search())
        return self._fold_symbols(select_scored_phones(phones.symbols, phones.bounds, labels))
