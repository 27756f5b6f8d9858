"""Writes the scores of all systems as results.json, report.html and report.md."""

import os
from collections.abc import Sequence
from pathlib import Path

from sslkd.data.options import parse_budget
from sslkd.errors import UserError
from sslkd.io.atomic import register_files_by_signature, write_json, write_lines
from sslkd.io.textfile import read_json, read_lines
from sslkd.report import figures, published, selftraining, tables, transcripts
from sslkd.report.rendering import render_html, render_markdown, render_text
from sslkd.report.runs import build_differences_table
from sslkd.report.tables import SYSTEMS, Row
from sslkd.scoring.bootstrap import compute_bootstrap_interval

# The first bytes of each output. They distinguish an earlier report from a user's file of the same name.
_OUTPUT_PREFIXES = {
    "results.json": (b'[\n {\n  "system"', b"[]"),
    "report.md": (b"# Results of ",),
    "report.html": (b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Results of ',),
}


def _read_score_rows(path: Path, dev_minutes: float) -> list[Row]:
    """Read a score file. EXP/10/student-T2 is the student's variant T2, and EXP/10/seed-1/student is seed-1."""
    directory = Path(os.path.abspath(path)).parent
    system = max((name for name in SYSTEMS if f"{directory.name}-".startswith(f"{name}-")), key=len, default=None)
    if not system:
        raise UserError(f"{path}: is not in a directory EXP/BUDGET/SYSTEM, such as exp/10/student")
    trial_directory = directory.parent
    seed_variant = trial_directory.name if trial_directory.name.startswith("seed-") else ""
    summary = read_json(trial_directory / "labelled/summary.json")
    budget_name = (trial_directory.parent if seed_variant else trial_directory).name
    budget = float(summary.get("budget_percent") or parse_budget(budget_name))
    identity_fields: Row = {"system": system, "budget": int(budget) if budget.is_integer() else budget}
    if budget_name.endswith("m"):
        identity_fields["budget_name"] = budget_name
    if variant := ".".join(filter(None, [seed_variant, directory.name[len(system) + 1 :]])):
        identity_fields["variant"] = variant
    labelled_minutes = summary["labelled_minutes"]
    context_fields = {"labelled_minutes": labelled_minutes, "dev_minutes": dev_minutes, "directory": directory}
    if path.name == "wer.json" and system.startswith(("selftrain", "ctc")):
        round_name = "selftrain-mmi" if directory.name == "selftrain" else directory.name
        selection_summary = trial_directory / "rounds" / round_name / "selection/summary.json"
        context_fields |= read_json(selection_summary) if selection_summary.exists() else {}
    return [
        identity_fields | row | context_fields | {"interval": compute_bootstrap_interval(row.get("speakers", {}))}
        for row in read_json(path)
    ]


def write_report(
    exp: Path, score_files: Sequence[Path], data: Path | None, supervised_budget: str = "100"
) -> list[Row]:
    """Write the report of `score_files` to `exp`, and return the rows of results.json."""
    register_files_by_signature(exp, _OUTPUT_PREFIXES)
    dev_minutes = read_json(exp / "sets/dev/summary.json")["labelled_minutes"]
    rows = [row for path in score_files for row in _read_score_rows(path, dev_minutes)]
    rows += list(selftraining.compute_wer_recoveries(rows, parse_budget(supervised_budget)))
    rows.sort(key=lambda row: (row["budget"], SYSTEMS.index(row["system"]), "variant" in row))
    write_json(exp / "results.json", [{key: row[key] for key in row if key != "directory"} for row in rows])
    report_tables = [
        tables.build_score_table(rows, intervals=True),
        tables.build_gain_table(rows),
        tables.build_seed_table(rows),
        tables.build_variant_table(rows),
        *transcripts.build_ctc_tables(rows),
        selftraining.build_round_table(rows),
        selftraining.build_episode_table(rows),
        build_differences_table(exp),
    ]
    if data and (data / "corpus.txt").exists():
        corpus_name = " ".join(line.text for line in read_lines(data / "corpus.txt"))
        report_tables += published.build_comparison_tables(rows, corpus_name)
    report_tables = [table for table in report_tables if table.body]
    title = f"Results of {exp.absolute().name}"
    write_lines(exp / "report.md", [render_markdown(title, report_tables)])
    svg_figures = list(figures.render_figures(rows, exp / "sets"))
    write_lines(exp / "report.html", [render_html(title, report_tables, svg_figures)])
    return rows


def format_summary(rows: list[Row]) -> str:
    """Return the part of the report that is printed: the scores and, for CTC systems, the rounds and examples."""
    word_tables = [table for table in transcripts.build_ctc_tables(rows) if table.body]
    return "\n\n".join(map(render_text, [*word_tables, tables.build_score_table(rows)]))
