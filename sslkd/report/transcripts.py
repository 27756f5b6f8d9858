"""The report's tables for CTC systems: each round's error rates, and examples of hypotheses."""

from sslkd.report.selftraining import get_repetition, get_round_number
from sslkd.report.tables import SYSTEMS, ReportTable, Row, format_budget, index_main_results, select_report_set


def _select_word_rows(rows: list[Row]) -> list[Row]:
    """Return the `wer` rows of score-ctc on the reported set, without repetitions by random seed."""
    set_name = select_report_set(rows)
    return [row for row in rows if "examples" in row and row["set"] == set_name and not get_repetition(row)]


def _get_model_name(row: Row) -> str:
    return f"{row['system']} {row.get('variant', '')}".strip()


def _build_word_table(rows: list[Row]) -> ReportTable:
    """Build the table of each CTC system and round, with its WER, CER, errors on unknown words, and NCE."""
    word_rows, set_name = _select_word_rows(rows), select_report_set(rows)
    word_rows.sort(key=lambda row: (row["budget"], SYSTEMS.index(row["system"]), get_round_number(row)))
    values = {(row["budget"], _get_model_name(row), row["set"], row["metric"]): row["value"] for row in rows}
    columns = [(name, metric) for name in dict.fromkeys(["dev", set_name]) for metric in ("wer", "cer")]
    columns.append((set_name, "nce"))
    body = []
    for row in word_rows:
        model_name, unknown_count = _get_model_name(row), row["unknown_words"]
        scores = [values.get((row["budget"], model_name, *column)) for column in columns]
        scores += [
            100 * unknown_count / row["words"],
            100 * row["unknown_word_errors"] / unknown_count if unknown_count else None,
            row.get("hours_selected"),
        ]
        body.append([format_budget(row), model_name, *("-" if score is None else f"{score:.2f}" for score in scores)])
    titles = [f"{name} {metric.upper()}" for name, metric in columns]
    header = ["budget", "system", *titles, "unknown words", "errors on them", "hours selected"]
    note = f"Unknown words are the per cent of {set_name} words that the language model lacks."
    return ReportTable("Words", header, body, [note])


def _build_example_table(rows: list[Row]) -> ReportTable:
    """Build the table of references and hypotheses of the CTC system with the lowest dev WER."""
    primary_rows = index_main_results(rows)
    candidates = [row for row in _select_word_rows(rows) if "variant" not in row]
    if not candidates:
        return ReportTable("Examples", [], [])

    def get_dev_wer(row: Row) -> float:
        return primary_rows.get((row["budget"], row["system"], "dev", "wer"), row)["value"]

    row = min(reversed(candidates), key=get_dev_wer)
    body = []
    for example in row["examples"]:
        body.append([example["utterance"], "", "reference", example["reference"]])
        body.append(["", f"{example['wer']:.0f}", "hypothesis", example["hypothesis"]])
    note = f"Examples are {row['set']} utterances, from low to high WER, by {row['system']} at {format_budget(row)}."
    return ReportTable("Examples", ["utterance", "WER", "source", "words"], body, [note])


def build_ctc_tables(rows: list[Row]) -> list[ReportTable]:
    """Build the tables of rounds and of examples, which have no rows if there is no CTC system."""
    return [_build_word_table(rows), _build_example_table(rows)]
