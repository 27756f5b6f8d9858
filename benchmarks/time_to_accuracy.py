"""How soon the default preset reaches the paper preset's final student: python benchmarks/time_to_accuracy.py DATA EXP

Times stages 4 to 6 at a budget of 10%. Training grows until the student matches the paper's on dev.
"""

import json
import shlex
import sys
from pathlib import Path

from harness import SSLKD, print_table, time_command

# Passes over the labelled part, and over all the audio.
EPOCH_COUNTS = [(15, 1.5), (20, 2), (30, 3), (40, 4)]


def measure_run(data, exp, flags):
    run = f"{SSLKD} run --data {shlex.quote(data)} --exp {shlex.quote(str(exp))} --budgets 10 {flags}"
    before, training, after = (time_command(f"{run} --stop-stage {last}").seconds for last in (3, 6, 7))
    generate_rows = json.loads((exp / "results.json").read_text())
    scores = {
        row["set"]: row["value"]
        for row in generate_rows
        if (row["system"], row["metric"]) == ("student", "frame_accuracy")
    }
    return training, before + training + after, scores


def generate_rows(data, exp):
    paper_seconds, paper_total, paper_scores = measure_run(data, exp / "paper", "--preset paper")
    yield [
        "`--preset paper`",
        f"{paper_seconds:.1f}",
        "",
        f"{paper_total:.1f}",
        f"{paper_scores['dev']:.2f}",
        f"{paper_scores['test']:.2f}",
    ]
    for supervised_epochs, student_epochs in EPOCH_COUNTS:
        flags = "--generations 1 --set teacher.model=lstm"
        flags += f" --set train.epochs={supervised_epochs} --set student.epochs={student_epochs}"
        seconds, total, scores = measure_run(data, exp / f"default-{supervised_epochs}", flags)
        yield [
            f"`{flags}`",
            f"{seconds:.1f}",
            f"{paper_seconds / seconds:.1f}x",
            f"{total:.1f}",
            *(f"{scores[name]:.2f}" for name in paper_scores),
        ]
        if scores["dev"] >= paper_scores["dev"]:
            return


if __name__ == "__main__":
    if len(sys.argv) != 3 or Path(sys.argv[2]).exists():
        sys.exit(f"{__doc__}\nEXP has to be a new directory.")
    print_table(
        ["Run", "Stages 4 to 6, s", "Ratio", "All stages, s", "Dev", "Test"],
        generate_rows(sys.argv[1], Path(sys.argv[2])),
    )
