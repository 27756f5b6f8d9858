"""The scores of a CTC system's hypotheses: WER, CER, errors on unknown words, and the NCE of the confidences."""

import textwrap
from collections import defaultdict
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.data.ctc_units import CtcUnits
from sslkd.data.datadir import DataDir
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.io.atomic import register_managed_directory, write_json, write_transcripts
from sslkd.io.columns import Columns, parse_blocks
from sslkd.io.textfile import read_blocks
from sslkd.scoring.calibration import compute_normalized_cross_entropy, compute_reliability_bins
from sslkd.scoring.error_rate import (
    EPSILON,
    ErrorCounts,
    Transcripts,
    align_words,
    count_character_errors,
    count_errors,
    read_transcripts,
)
from sslkd.scoring.score_files import build_error_row

_EXAMPLE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_MAX_EXAMPLE_LENGTH = 400


class Hypotheses(NamedTuple):
    """Each utterance's normalised words, and their confidences if the file has them."""

    words: Transcripts
    confidences: Mapping[str, list[float]]


def _parse_ctm_columns(columns: Columns) -> list[tuple[str, float, str, float]]:
    columns.check_field_count("utterance channel start duration word confidence", 6, 6)
    confidences = columns.parse_seconds(5)
    if ((confidences < 0) | (confidences > 1)).any():
        raise columns.make_format_error("a confidence from 0 to 1 in the sixth field")
    return list(zip(columns[0], columns.parse_seconds(2).tolist(), columns[4], confidences.tolist(), strict=True))


def _read_normalized_text(path: Path, units: CtcUnits) -> dict[str, list[str]]:
    return {key: units.tokenize_text(" ".join(tokens)) for key, tokens in read_transcripts(str(path)).items()}


def read_hypotheses(path: Path, units: CtcUnits) -> Hypotheses:
    """Read a CTM with confidences if the suffix of `path` is .ctm, and otherwise a Kaldi text file."""
    if path.suffix.lower() != ".ctm":
        return Hypotheses(_read_normalized_text(path, units), {})
    words, confidences = defaultdict[str, list[str]](list), defaultdict[str, list[float]](list)
    entries = [entry for block in parse_blocks(read_blocks(path), _parse_ctm_columns) for entry in block]
    for key, _, token, confidence in sorted(entries, key=lambda entry: entry[:2]):
        token_words = units.tokenize_text(token)
        words[key] += token_words
        confidences[key] += [confidence] * len(token_words)
    return Hypotheses(dict(words), dict(confidences))


def _select_examples(
    references: Transcripts, hypotheses: Transcripts, errors: ErrorCounts, units: CtcUnits
) -> list[dict[str, Any]]:
    """Return the utterances at _EXAMPLE_QUANTILES of the word error rate."""
    rates = {key: count / length for key, (count, length) in errors.counts_by_utterance.items() if length}
    ranked_keys = sorted(rates, key=rates.__getitem__)

    def format_words(transcripts: Transcripts, key: str) -> str:
        lines = textwrap.wrap(units.join_words(transcripts[key]), _MAX_EXAMPLE_LENGTH, max_lines=1)
        return "".join(lines)

    return [
        {
            "utterance": key,
            "wer": 100 * rates[key],
            "reference": format_words(references, key),
            "hypothesis": format_words(hypotheses, key),
        }
        for key in dict.fromkeys(ranked_keys[int(quantile * len(ranked_keys))] for quantile in _EXAMPLE_QUANTILES)
    ]


def _score_set(
    name: str, directory: Path, hypotheses: Hypotheses, units: CtcUnits, vocabulary: Container[str]
) -> list[dict[str, Any]]:
    """Return the set's rows of wer.json, of which there are none if it has no transcripts."""
    references = _read_normalized_text(directory / "text", units) if DataDir(directory).has_file("text") else {}
    if not any(references.values()):
        return []
    if hypotheses.words and references.keys().isdisjoint(hypotheses.words):
        examples = format_truncated_list(references)
        raise UserError(f"has no utterance of {directory / 'text'}, such as {examples}; decode that set")
    # A CTM has no line for an utterance without words.
    words = {key: hypotheses.words.get(key, []) for key in references}
    word_errors = count_errors(references, words)
    character_errors = count_character_errors(references, words, units.join_words)
    is_unknown_recognized, is_correct = list[bool](), list[bool]()
    for key, reference in references.items():
        for expected, actual in align_words(reference, words[key]):
            if expected != EPSILON and expected not in vocabulary:
                is_unknown_recognized.append(expected == actual)
            if actual != EPSILON:
                is_correct.append(expected == actual)
    details = {
        "unknown_words": len(is_unknown_recognized),
        "unknown_word_errors": is_unknown_recognized.count(False),
        "words": word_errors.reference_token_count,
        "examples": _select_examples(references, words, word_errors, units),
    }
    rows = [
        build_error_row(name, "wer", word_errors, directory, details),
        build_error_row(name, "cer", character_errors, directory, {}),
    ]
    confidences = np.array([value for key in references for value in hypotheses.confidences.get(key, ())])
    if len(confidences) and (nce := compute_normalized_cross_entropy(confidences, np.array(is_correct))) is not None:
        reliability = compute_reliability_bins(confidences, np.array(is_correct))
        rows.append({"set": name, "metric": "nce", "value": nce, "reliability": reliability})
    return rows


def score_hypothesis_files(
    sets: Mapping[str, tuple[Path, Path]], units: CtcUnits, vocabulary: Container[str], output_directory: Path
) -> list[str]:
    """Write SET.words.hyp and wer.json for `sets` of (data directory, hypothesis file), and return summary lines.

    A reference word is unknown if it is not in `vocabulary`.
    """
    register_managed_directory(output_directory, ["wer.json", *(f"{name}.words.hyp" for name in sets)])
    hypotheses = {name: read_hypotheses(path, units) for name, (_, path) in sets.items()}
    rows = []
    for name, (directory, path) in sets.items():
        with prefix_errors(path):
            rows += _score_set(name, directory, hypotheses[name], units, vocabulary)
    if not rows:
        raise UserError(f"{sets['dev'][0] / 'text'}: has no transcripts to score")
    for name in sets:
        write_transcripts(output_directory / f"{name}.words.hyp", hypotheses[name].words)
    write_json(output_directory / "wer.json", rows)
    return [f"{row['set']}: " + row.get("summary", f"NCE {row['value']:.3f}") for row in rows]
