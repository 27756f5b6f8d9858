"""Comparison of a run's TIMIT results with those of Lin, Fang, Abdul Amir and Sung, Tables 1 and 2."""

from sslkd.report.tables import ReportTable, Row, collect_temperature_scores, index_main_results

# Test accuracy at 10% and 30%. The first five rows are Liu and Kirchhoff's, and sssae is Dhaka and Salvi's.
_PUBLISHED_BY_METHOD = {
    "mlp": (65.94, 69.24),
    "lp": (65.47, 69.24),
    "mp": (65.48, 69.24),
    "mad": (66.63, 70.25),
    "pmp": (67.22, 71.06),
    "baseline": (62.48, 67.28),
    "sssae": (67.03, 69.65),
    "student": (67.15, 70.78),
}
_COLUMNS = [(system, set_name) for system in ("baseline", "student", "teacher") for set_name in ("dev", "test")]
# Accuracies in the order of _COLUMNS, and then the best temperature.
_PUBLISHED_BY_BUDGET = {
    1: (41.96, 40.86, 54.90, 53.42, 54.47, 53.42, 0.5),
    3: (50.96, 49.84, 58.10, 56.86, 57.94, 56.63, 1),
    5: (55.43, 54.04, 63.46, 61.64, 63.67, 61.95, 1),
    10: (63.50, 62.48, 68.98, 67.15, 69.39, 67.14, 1),
    20: (66.90, 65.45, 71.50, 69.24, 72.55, 69.84, 6),
    30: (69.06, 67.28, 72.64, 70.78, 74.87, 72.01, 1),
    50: (71.21, 69.06, 73.82, 71.69, 76.22, 73.83, 2),
    100: (73.98, 72.58, 74.86, 73.24, 77.87, 76.50, 1),
}


def build_comparison_tables(rows: list[Row], corpus: str) -> list[ReportTable]:
    """Build the paper's two tables, with 'measured / published' cells, or none unless `corpus` is TIMIT."""
    if not corpus.endswith("TIMIT"):
        return []
    primary_rows = index_main_results(rows)
    points_by_budget = collect_temperature_scores(rows, "dev")

    def format_comparison(budget: int, system: str, set_name: str, published: float) -> str:
        row = primary_rows.get((budget, system, set_name, "frame_accuracy"))
        return f"{row['value']:.2f} / {published:.2f}" if row else f"- / {published:.2f}"

    def format_best_temperature(budget: int) -> str:
        if budget not in points_by_budget:
            return "-"
        temperature, _ = max(points_by_budget[budget], key=lambda point: point[1])
        return f"{temperature:g}"

    methods_body = [
        [system, format_comparison(10, system, "test", accuracy_10), format_comparison(30, system, "test", accuracy_30)]
        for system, (accuracy_10, accuracy_30) in _PUBLISHED_BY_METHOD.items()
    ]
    budgets_body = []
    for budget, (*accuracies, temperature) in _PUBLISHED_BY_BUDGET.items():
        cells = [
            format_comparison(budget, system, set_name, accuracy)
            for (system, set_name), accuracy in zip(_COLUMNS, accuracies, strict=True)
        ]
        budgets_body.append([f"{budget}%", *cells, f"{format_best_temperature(budget)} / {temperature:g}"])
    notes = [
        "Frame accuracy: this run / published by Lin et al. Only the paper preset has their dev set and look-ahead."
    ]
    if corpus != "TIMIT":
        notes.append("This run had only part of TIMIT, so its figures are not comparable.")
    budgets_header = ["budget", *map(" ".join, _COLUMNS), "best temperature"]
    return [
        ReportTable("The paper's Table 1: methods", ["system", "10%, test", "30%, test"], methods_body, notes),
        ReportTable("The paper's Table 2: budgets", budgets_header, budgets_body, notes),
    ]
