"""The hypothesis and error rate files in a system's directory, which the report reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sslkd.data.datadir import DataDir
from sslkd.io.atomic import register_managed_directory, write_json, write_transcripts
from sslkd.scoring.bootstrap import sum_by_group, sum_by_speaker
from sslkd.scoring.error_rate import ErrorCounts, Transcripts


class DecodedSet(NamedTuple):
    """The hypotheses of one data directory. `errors` is None if it has no transcripts."""

    directory: Path
    hypotheses: Transcripts
    errors: ErrorCounts | None


def build_error_row(
    name: str, metric: str, errors: ErrorCounts, directory: Path, tuned_parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the result row of the set `name`, with its error counts by speaker."""
    speakers = sum_by_speaker(errors.counts_by_utterance, directory)
    return {
        "set": name,
        "metric": metric,
        "value": errors.rate,
        "summary": str(errors),
        **tuned_parameters,
        "speakers": speakers,
    }


def write_word_scores(sets: Mapping[str, DecodedSet], tuned_parameters: Mapping[str, Any], output: Path) -> list[str]:
    """Write SET.words.hyp and wer.json, and return the scores as Kaldi prints them."""
    rows = []
    register_managed_directory(output, ["wer.json", *(f"{name}.words.hyp" for name in sets)])
    for name, (directory, hypotheses, errors) in sets.items():
        write_transcripts(output / f"{name}.words.hyp", hypotheses)
        if errors:
            rows.append(build_error_row(name, "wer", errors, directory, tuned_parameters))
            if (directory / "utt2episode").exists():
                rows[-1]["episodes"] = sum_by_group(errors.counts_by_utterance, DataDir(directory).episodes)
    write_json(output / "wer.json", rows)
    return [f"{row['set']} words: {row['summary']}" for row in rows]
