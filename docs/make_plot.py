"""Draws the README's plot from the table of budgets in results.md: python docs/make_plot.py"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parent
CELL_PATTERN = r" \| \**([\d.]+)\** / [\d.]+"
ROW_PATTERN = re.compile(rf"^\| \d+%, ([\d.]+) min{CELL_PATTERN * 3}", re.MULTILINE)


def plot_accuracy_by_budget() -> None:
    """Write budgets.svg: test frame accuracy against labelled minutes, for each system."""
    rows = [list(map(float, row)) for row in ROW_PATTERN.findall((DOCS_DIRECTORY / "results.md").read_text())]
    minutes, baseline, teacher, student = zip(*rows, strict=True)
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="labelled minutes", ylabel="test frame accuracy, %")
    axes.plot(minutes, student, "o-", label="student")
    axes.plot(minutes, baseline, "s-", label="the same network, on the labels alone")
    axes.plot(minutes, teacher, ":", color="grey", label="teacher (bidirectional)")
    axes.minorticks_off()
    axes.set_xticks(minutes, [f"{value:.0f}" for value in minutes])
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sslkd"}):
        figure.savefig(DOCS_DIRECTORY / "budgets.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    plot_accuracy_by_budget()
