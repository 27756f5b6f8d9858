"""Each stage's time and peak memory as the data grows, and on extreme shapes: python benchmarks/scale.py [SHAPE...]"""

import os
import sys
import tempfile
from pathlib import Path

from harness import SSLKD, make_data, print_table, run_in_subprocess, sample_utterance_lengths, time_command

SHAPES = {
    "3h": sample_utterance_lengths(3),
    "30h": sample_utterance_lengths(30),
    "50000x1s": [1.0] * 50000,
    "1x1h": [3600.0],
    "3000-classes": sample_utterance_lengths(3),
}
FEATS, ALI = "scp:exp/feats/train/feats.scp", "scp:exp/ali/train/ali.scp"


def list_stage_commands(shape):
    run = f"{SSLKD} run --data data --exp exp"
    classes = "--num-classes 3000" if shape == "3000-classes" else ""
    # Through a pipe, the labels lose their table of 40 classes.
    labels = "'ark:cat exp/ali/train/ali.ark |'" if classes else ALI
    yield "1 features", f"{run} --stop-stage 1"
    yield "2 alignments", f"{run} --stage 2 --stop-stage 2"
    yield "3 split", f"{run} --stage 3 --stop-stage 3 --budgets 10" if len(SHAPES[shape]) > 1 else None
    yield (
        "4 teacher, 0.1 epoch",
        f"{SSLKD} train --role teacher --feats {FEATS} --ali {labels} {classes} --epochs 0.1 teacher",
    )
    yield "5 dump", f"{SSLKD} dump-posteriors teacher {FEATS} ark,scp:post.ark,post.scp"
    yield (
        "6 student, 1 epoch",
        f"{SSLKD} train --role student --feats {FEATS} --posteriors scp:post.scp --epochs 1 student",
    )
    yield "7 score frames", f"{SSLKD} score-frames scp:post.scp {labels}"


def main():
    shapes, columns = sys.argv[1:] or list(SHAPES), []
    for shape in shapes:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            run_in_subprocess(make_data, Path("data"), SHAPES[shape])
            timings = [command and time_command(command) for _, command in list_stage_commands(shape)]
        columns.append([f"{timing.seconds:.1f} s, {timing.megabytes:.0f} MB" if timing else "-" for timing in timings])
    print_table(["Stage", *shapes], zip([name for name, _ in list_stage_commands(shapes[0])], *columns, strict=True))


if __name__ == "__main__":
    main()
