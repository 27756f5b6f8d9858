"""The report's table of the settings that differ between the runs whose results it combines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sslkd.config import format_value
from sslkd.io.textfile import read_json
from sslkd.report.options import RUNS_FILE
from sslkd.report.tables import ReportTable

# These select what a run computes, and do not change a system.
_SELECTION_KEYS = ("budgets", "methods", "oracle", "tensorboard")


def build_differences_table(exp: Path) -> ReportTable:
    """Return a column for each distinct set of settings in `exp`; the table has no rows if all agree."""
    titles_by_settings = defaultdict(list)
    for record in read_json(exp / RUNS_FILE) if (exp / RUNS_FILE).exists() else []:
        values = tuple(pair for pair in _flatten_settings(record["settings"]) if pair[0] not in _SELECTION_KEYS)
        unit = "" if str(record["budget"]).endswith("m") else "%"
        titles_by_settings[values].append(f"{record['method']} {record['budget']}{unit}")
    columns = list(map(dict, titles_by_settings))
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = ([key, *(column.get(key, "") for column in columns)] for key in keys)
    return ReportTable(
        "Settings that differ between runs",
        ["setting", *map(", ".join, titles_by_settings.values())],
        [row for row in rows if len(set(row[1:])) > 1],
        ["These results come from runs with different settings. To compare them, run them with the same settings."],
    )


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, format_value(tuple(value) if isinstance(value, list) else value)
