"""Self-training results: WER ratio and WER recovery (Ma and Schwartz, section 2.2), and the report's tables."""

import math
from collections.abc import Iterator

from sslkd.report.tables import ReportTable, Row, index_main_results, select_report_set

_SEED_SYSTEM = "selftrain-seed"
_CONFIDENCE_NOTE = "The confidences of selftrain also use the lattices of selftrain-mmi."


def get_repetition(row: Row) -> str:
    """Return the part of the variant that names another random seed, such as 'seed-1', or '' for the main run."""
    prefix = row.get("variant", "").partition(".")[0]
    return prefix if prefix.startswith("seed-") else ""


def _is_seed_model(row: Row) -> bool:
    return row["system"] == _SEED_SYSTEM or row.get("variant", "").rpartition(".")[2] == "seed"


def get_round_number(row: Row) -> float:
    """Return N for the variant 'round-N', and infinity for a final system, which then sorts last."""
    suffix = row.get("variant", "").rpartition("-")[2]
    return int(suffix) if suffix.isdigit() else math.inf


def compute_wer_recoveries(rows: list[Row], supervised_budget: float) -> Iterator[Row]:
    """Yield `wer_ratio` rows, and `wer_recovery` rows where the model at `supervised_budget` has a lower WER.

    An MMI-trained system is compared with MMI-trained seed models.
    """
    wer_rows = [
        (row, row["system"].endswith("mmi"))
        for row in rows
        if row["metric"] == "wer" and row["system"].startswith("selftrain")
    ]
    seed_wers = {
        (row["budget"], row["set"], is_mmi, get_repetition(row)): row["value"]
        for row, is_mmi in wer_rows
        if _is_seed_model(row)
    }
    for row, is_mmi in wer_rows:
        supervised_wer = seed_wers.get((supervised_budget, row["set"], is_mmi, ""))
        seed_wer = seed_wers.get((row["budget"], row["set"], is_mmi, get_repetition(row)))
        if _is_seed_model(row) or row["budget"] >= supervised_budget or supervised_wer is None or seed_wer is None:
            continue
        copied_keys = ("system", "budget", "variant", "set", "labelled_minutes", "dev_minutes", "directory")
        common_fields = {key: row[key] for key in copied_keys if key in row}
        if supervised_wer:
            yield common_fields | {"metric": "wer_ratio", "value": row["value"] / supervised_wer}
        if seed_wer > supervised_wer:
            recovery = 100 * (seed_wer - row["value"]) / (seed_wer - supervised_wer)
            yield common_fields | {"metric": "wer_recovery", "value": recovery}


def build_round_table(rows: list[Row]) -> ReportTable:
    """Build the table of the seed models and each self-training round."""
    set_name = select_report_set(rows)
    # Maps (set, metric, key of the result row) to the column title.
    columns = {
        ("dev", "wer", "hours_selected"): "hours selected",
        ("dev", "wer", "value"): "dev WER",
        (set_name, "wer", "value"): f"{set_name} WER",
        (set_name, "wer_recovery", "value"): "WER recovery",
        (set_name, "wer_ratio", "value"): "WER ratio",
        (set_name, "nce", "value"): "word NCE",
        (set_name, "nce", "explicit_nce"): "hypothesis NCE",
    }
    budgets = {row["budget"] for row in rows if row["system"] == "selftrain-mmi"}
    selftrain_rows = [
        row
        for row in rows
        if row["system"].startswith("selftrain") and row["budget"] in budgets and not get_repetition(row)
    ]
    selftrain_rows.sort(key=lambda row: (row["budget"], not _is_seed_model(row), get_round_number(row)))
    cells_by_model: dict[tuple, dict] = {}
    for row in selftrain_rows:
        model_name = f"{row['system']} {row.get('variant', '')}".strip()
        cells = cells_by_model.setdefault((f"{row['budget']}%", model_name), {})
        cells |= {(row["set"], row["metric"], key): value for key, value in row.items() if value is not None}
    body = [
        [budget, model_name, *(f"{cells[column]:.2f}" if column in cells else "-" for column in columns)]
        for (budget, model_name), cells in cells_by_model.items()
    ]
    note = f"Recovery, ratio and NCE are on {set_name}. The first two compare models with the same training criterion."
    return ReportTable("Self-training", ["budget", "system", *columns.values()], body, [note, _CONFIDENCE_NOTE])


def build_episode_table(rows: list[Row]) -> ReportTable:
    """Build the table of each episode's WER before and after self-training."""
    primary_rows = index_main_results(rows)
    reported_set = select_report_set(rows)
    body = []
    for (budget, system, set_name, metric), row in primary_rows.items():
        seed_row = primary_rows.get((budget, _SEED_SYSTEM, set_name, metric))
        if (system, set_name) != ("selftrain", reported_set) or not seed_row:
            continue
        for episode, (error_count, word_count) in row.get("episodes", {}).items():
            seed_error_count, _ = seed_row["episodes"][episode]
            wers = (f"{100 * count / word_count:.1f}" for count in (seed_error_count, error_count))
            body.append([f"{budget}%", set_name, episode, str(word_count), *wers])
    return ReportTable("WER by episode", ["budget", "set", "episode", "words", _SEED_SYSTEM, "selftrain"], body)
