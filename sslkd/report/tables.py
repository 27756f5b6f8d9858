"""The report's tables, from the rows of results.json."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from operator import attrgetter
from statistics import mean
from typing import Any, NamedTuple

from sslkd.methods.options import METHODS
from sslkd.scoring.bootstrap import compute_bootstrap_interval

Row = dict[str, Any]

METRICS = {
    "frame_accuracy": "frame accuracy",
    "segment_accuracy": "segment accuracy",
    "per": "PER",
    "wer": "WER",
    "cer": "CER",
}
_SYSTEM_SPECS = {system.name: system for method in METHODS.values() for system in method.systems}
SYSTEMS = list(_SYSTEM_SPECS)
_COMPARED_SYSTEMS = sorted((system for system in _SYSTEM_SPECS.values() if system.baseline), key=attrgetter("priority"))


class ReportTable(NamedTuple):
    """A table of formatted cells, with footnotes."""

    title: str
    header: list[str]
    body: list[list[str]]
    notes: Sequence[str] = ()


def format_budget(row: Row) -> str:
    """Return the budget of `row` in minutes, such as 10m, if it was given so, and otherwise in per cent."""
    return row.get("budget_name") or f"{row['budget']}%"


def index_main_results(rows: list[Row]) -> dict[tuple, Row]:
    """Index the primary rows, which have no variant, by (budget, system, set, metric)."""
    return {(row["budget"], row["system"], row["set"], row["metric"]): row for row in rows if "variant" not in row}


def select_report_set(rows: list[Row]) -> str:
    """Return the name of the set to report: test if it was scored, and otherwise dev."""
    return "test" if any(row["set"] == "test" for row in rows) else "dev"


def _append_interval(text: str, bounds: Sequence[float] | None) -> str:
    return f"{text} ({bounds[0]:.1f} to {bounds[1]:.1f})" if bounds else text


def _group_rows(rows: list[Row], *keys: str) -> Iterator[tuple[tuple, list[list[Row]]]]:
    """Group `rows` by budget and `keys`, and yield each group's values of those with its rows for each column."""
    groups: dict[tuple, dict[tuple, list[Row]]] = {}
    for row in rows:
        group = (format_budget(row), *(row[key] for key in keys))
        groups.setdefault(group, defaultdict(list))[row["set"], row["metric"]].append(row)
    columns = _get_column_titles(rows)
    return ((group, [cells[column] for column in columns]) for group, cells in groups.items())


def _get_column_titles(rows: list[Row]) -> dict[tuple[str, str], str]:
    """Map each (set, metric) that occurs in `rows` to its column title, in display order."""
    present_columns = {(row["set"], row["metric"]) for row in rows}
    return {
        (set_name, metric): f"{set_name} {title}"
        for metric, title in METRICS.items()
        for set_name in ("dev", "test")
        if (set_name, metric) in present_columns
    }


def build_score_table(rows: list[Row], intervals: bool = False) -> ReportTable:
    """Build the table of primary scores, with bootstrap confidence intervals if `intervals`."""

    def format_cell(cell_rows: list[Row]) -> str:
        if not cell_rows:
            return "-"
        return _append_interval(f"{cell_rows[0]['value']:.2f}", cell_rows[0]["interval"] if intervals else None)

    primary_rows = list(index_main_results(rows).values())
    body = [
        [budget, f"{minutes:.1f}", system, *map(format_cell, cells)]
        for (budget, minutes, system), cells in _group_rows(primary_rows, "labelled_minutes", "system")
    ]
    comparisons = _iterate_comparisons(rows)
    notes = [comparison.summary for comparison in comparisons if _SYSTEM_SPECS[comparison.row["system"]].priority == 0]
    if rows:
        notes.append(
            f"Scores are in per cent. The dev set holds {rows[0]['dev_minutes']:.1f} further labelled minutes."
        )
    if any(row["system"].endswith("pmp") for row in rows):
        notes.append("Graph learners are transductive: their graph holds the speech that they are scored on.")
    if intervals:
        notes.append("In brackets are 95% intervals, from a bootstrap over speakers.")
    return ReportTable(
        "Scores", ["budget", "minutes", "system", *_get_column_titles(primary_rows).values()], body, notes
    )


class _Comparison(NamedTuple):
    """The result rows of a system, its baseline and the oracle, for one set and metric."""

    row: Row
    baseline_row: Row
    oracle_row: Row | None

    def _is_improvement(self, difference: float) -> bool:
        return difference < 0 if self.row["metric"] == "wer" else difference > 0

    @property
    def metric_title(self) -> str:
        return f"{self.row['set']} {METRICS[self.row['metric']]}"

    @property
    def difference(self) -> float:
        return self.row["value"] - self.baseline_row["value"]

    @property
    def paired_interval(self) -> tuple[float, float] | None:
        return compute_bootstrap_interval(self.row.get("speakers", {}), self.baseline_row.get("speakers"))

    @property
    def summary(self) -> str:
        verb = "beat" if self._is_improvement(self.difference) else "did not beat"
        system = "the student" if self.row["system"] == "student" else self.row["system"]
        outcome = f"{system} {verb} its {self.baseline_row['system']}"
        bounds = self.paired_interval
        caveat = ", with an interval that spans zero" if bounds and bounds[0] < 0 < bounds[1] else ""
        return f"At {format_budget(self.row)}, {outcome}: {self.difference:+.2f} points of {self.metric_title}{caveat}."

    @property
    def oracle_gap_recovery(self) -> str:
        gap = self.oracle_row["value"] - self.baseline_row["value"] if self.oracle_row else 0
        return f"{self.difference / gap:.0%}" if self._is_improvement(gap) else "-"


def _iterate_comparisons(rows: list[Row]) -> Iterator[_Comparison]:
    """Compare each system with its baseline at each budget, on the first (set, metric) that both have."""
    primary_rows = index_main_results(rows)
    budgets = dict.fromkeys(row["budget"] for row in rows)
    columns = list(product(("test", "dev"), [metric for metric in reversed(METRICS) if metric not in ("per", "cer")]))
    for budget, (system, baseline, _) in product(budgets, _COMPARED_SYSTEMS):
        for column in columns:
            row = primary_rows.get((budget, system, *column))
            baseline_row = primary_rows.get((budget, baseline, *column))
            if row and baseline_row:
                oracle_row = primary_rows.get((100, "oracle", *column)) if baseline == "baseline" else None
                yield _Comparison(row, baseline_row, oracle_row)
                break


def build_gain_table(rows: list[Row]) -> ReportTable:
    """Build the table of each system's difference from its baseline."""
    body = []
    for comparison in _iterate_comparisons(rows):
        row, baseline_row, _ = comparison
        labels = [f"{row['budget']}%", row["system"], baseline_row["system"], comparison.metric_title]
        difference = _append_interval(f"{comparison.difference:+.2f}", comparison.paired_interval)
        body.append([*labels, difference, comparison.oracle_gap_recovery])
    note = "Intervals are paired. The gap is that between the baseline and the oracle, which has all the labels."
    return ReportTable("Gains", ["budget", "system", "against", "measure", "change", "gap recovered"], body, [note])


def build_seed_table(rows: list[Row]) -> ReportTable:
    """Build the table of the mean and range of scores over random seeds."""

    def format_cell(cell_rows: list[Row]) -> str:
        values = [row["value"] for row in cell_rows]
        return _append_interval(f"{mean(values):.2f}", (min(values), max(values))) if values else "-"

    seed_rows = [row for row in rows if row.get("variant", "seed-0").removeprefix("seed-").isdigit()]
    body = [
        [*group, str(seed_count), *map(format_cell, cells)]
        for group, cells in _group_rows(seed_rows, "system")
        if (seed_count := max(map(len, cells))) > 1
    ]
    note = "The mean, and the range. Each seed also draws its own labelled utterances."
    return ReportTable("Seeds", ["budget", "system", "seeds", *_get_column_titles(seed_rows).values()], body, [note])


def build_variant_table(rows: list[Row]) -> ReportTable:
    """Build the table of hyperparameter variants, which excludes random seeds and self-training rounds."""
    variant_rows = [row for row in rows if not row.get("variant", "seed").startswith(("seed", "round-"))]
    body = [
        [*group, *(f"{cell_rows[0]['value']:.2f}" if cell_rows else "-" for cell_rows in cells)]
        for group, cells in _group_rows(variant_rows, "system", "variant")
    ]
    notes = list(_summarise_lexicon_variants(variant_rows))
    if any(row["system"] == "student" for row in variant_rows):
        notes.append("T is a temperature, and L a lambda. The best student on dev is the one in the other tables.")
    if any(row["system"] == "semi-hlda" for row in variant_rows):
        notes.append("semi-hlda's variant has its transform, with Gaussians from the labels alone.")
    return ReportTable(
        "Variants", ["budget", "system", "variant", *_get_column_titles(variant_rows).values()], body, notes
    )


def _summarise_lexicon_variants(variant_rows: list[Row]) -> Iterator[str]:
    """Yield sentences that compare each `lexicon` student with the other variant that is best on dev."""
    student_rows = [row for row in variant_rows if (row["system"], row["metric"]) == ("student", "frame_accuracy")]
    for lexicon_row in (row for row in student_rows if row["variant"] == "lexicon"):
        budget, set_name = lexicon_row["budget"], lexicon_row["set"]
        other_rows = [row for row in student_rows if row["budget"] == budget and row["variant"] != "lexicon"]
        best_row = max(other_rows, key=lambda row: (row["set"] == "dev", row["value"]), default=lexicon_row)
        for row in other_rows:
            if (row["variant"], row["set"]) == (best_row["variant"], set_name):
                difference = f"{lexicon_row['value'] - row['value']:+.2f} points of {set_name} frame accuracy"
                yield f"At {budget}%, targets from the lexicon and the text gave the student {difference}."


def collect_temperature_scores(rows: list[Row], set_name: str) -> dict[float, list[tuple[float, float]]]:
    """Map each budget to its (temperature, frame accuracy) points on the set `set_name`."""
    points_by_budget = defaultdict(list)
    for row in rows:
        if row.get("variant", "").startswith("T") and (row["set"], row["metric"]) == (set_name, "frame_accuracy"):
            points_by_budget[row["budget"]].append((float(row["variant"][1:]), row["value"]))
    return points_by_budget
