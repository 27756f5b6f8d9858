"""The pipeline and the student on a GPU, beside plain PyTorch: python benchmarks/gpu.py DATA EXP

DATA needs a labelled train, dev and test, of a few hours. The budget is 10%, and EXP has to be a new directory.
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, SSLKD, print_table, time_command

TABLES = {"feats": "sets/train/feats.scp", "posteriors": "10/post/post.scp", "ali": "10/labelled/ali.scp"}
# Chunks in a batch, and the learning rate.
STUDENT_BATCHES = [(64, 0.007), (128, 0.01), (512, 0.02)]
# Utterances in a batch, precision and epochs.
PEER_CONFIGURATIONS = ["16,tf32,10", "32,tf32,10", "32,tf32,22", "64,tf32,22", "64,fp16,22"]


def time_pipeline(data):
    flags = "--exp . --budgets 10 --set train.cuda_graphs=true"
    timing = time_command(f"{SSLKD} run --data {shlex.quote(str(data))} {flags}")
    rows = json.loads(Path("results.json").read_text())
    scores = {
        row["set"]: row["value"] for row in rows if (row["system"], row["metric"]) == ("student", "frame_accuracy")
    }
    return ["stages 1 to 7", f"{timing.seconds:.1f}", "", f"{scores['dev']:.2f}", f"test accuracy {scores['test']:.2f}"]


def time_student(flags, copy_count=1):
    """Train on `copy_count` copies of each utterance."""
    for name, path in TABLES.items():
        lines = Path(path).read_text().splitlines(keepends=True)
        Path(f"{name}.scp").write_text("".join(f"{index}-{line}" for index in range(copy_count) for line in lines))
    tables = " ".join(f"--{name} scp:{name}.scp" for name in TABLES)
    timing = time_command(f"{SSLKD} train --role student {tables} --dev sets/dev --cuda-graphs=true {flags} student")
    accuracy, speed_line = re.findall(r"dev accuracy (\S+)%", timing.log)[-1], timing.log.splitlines()[-1]
    title = f"student `{flags}`" + (f", {copy_count} copies" if copy_count > 1 else "")
    note = f"{speed_line.partition(', at ')[2]}; {timing.megabytes:.0f} MB"
    frame_count = json.loads(Path("student/model.json").read_text())["training"]["frames"]
    return [title, f"{timing.seconds:.1f}", f"{frame_count / timing.frames_per_second:.1f}", accuracy, note]


def time_peer():
    """The configurations share one process, whose start-up and loading time counts for each of them."""
    timing = time_command(
        f"{sys.executable} {BENCHMARK_DIRECTORY / 'gpu_peer.py'} . 10 {' '.join(PEER_CONFIGURATIONS)}"
    )
    results = re.findall(r"(\S+): dev accuracy (\S+)%, (\S+) s", timing.log)
    overhead = timing.seconds - sum(float(seconds) for *_, seconds in results)
    for configuration, accuracy, seconds in results:
        yield [f"plain PyTorch {configuration}", f"{overhead + float(seconds):.1f}", seconds, accuracy, ""]


def generate_rows(data):
    yield time_pipeline(data)
    for batch_size, learning_rate in STUDENT_BATCHES:
        yield time_student(flags := f"--batch-size {batch_size} --learning-rate {learning_rate}")
    yield time_student(f"{flags} --epochs 2", copy_count=10)
    yield from time_peer()


if __name__ == "__main__":
    if len(sys.argv) != 3 or Path(sys.argv[2]).exists():
        sys.exit(__doc__)
    data_directory = Path(sys.argv[1]).absolute()
    Path(sys.argv[2]).mkdir(parents=True)
    os.chdir(sys.argv[2])
    print_table(["Work", "Seconds", "In the loop", "Dev accuracy", "Notes"], generate_rows(data_directory))
