"""Our commands beside their peers, in one run: python benchmarks/speed.py [NAME...]"""

import argparse
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import kaldiio
from harness import (
    CLASS_COUNT,
    PEER,
    SSLKD,
    make_data,
    print_table,
    sample_utterance_lengths,
    time_command,
    time_interleaved,
)

from sslkd.io.parallel import count_available_cores
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table

FEATS, ALI = "exp/feats/train/feats.scp", "exp/ali/train/ali.scp"
TARGETS = {"student": ("posteriors", "post.scp"), "teacher": ("ali", ALI)}
CORES = count_available_cores()


def format_train_command(role, flags="--epochs 1 --device cpu"):
    """With a stride of 1, as the peers have. The teacher's default of 2 is less work."""
    tables = f"--feats scp:{FEATS} --{TARGETS[role][0]} scp:{TARGETS[role][1]}"
    return f"{SSLKD} train --role {role} {tables} --stride 1 {flags} {role}"


def format_row(work, peer, seconds, peer_seconds, note=""):
    return [work, f"{seconds:.2f}", peer, f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.2f}x", note]


def format_loop_speeds(*timings):
    return f"loops alone: {' against '.join(f'{timing.frames_per_second / 1e3:.0f}k' for timing in timings)} frames/s"


def measure_sgemm_flops():
    """The faster of PyTorch's and NumPy's single-precision matrix products, on all cores."""
    import numpy
    import torch

    best = 0
    for matrix in (torch.randn(2048, 2048), numpy.ones((2048, 2048), numpy.float32)):
        for _ in range(8):
            start = time.perf_counter()
            matrix @ matrix
            best = max(best, 2 * 2048**3 / (time.perf_counter() - start))
    return best


def count_weights(role):
    directions = 2 if role == "teacher" else 1
    return directions * (4 * 96 * (39 + 3 * 96 + 2 * 96 * directions) + 96 * CLASS_COUNT)


def count_frames():
    table = Table(f"scp:{FEATS}", MATRIX)
    return sum(table.probe_rows(key)[0] for key in table.locations)


def benchmark_training(repeats):
    limit = measure_sgemm_flops()
    for role, (_, targets) in TARGETS.items():
        commands = [format_train_command(role), format_train_command(role, "--epochs 1 --device cpu --precision fp32")]
        *sslkd_timing, peer_timing = time_interleaved(
            [*commands, f"{PEER} train {role} {FEATS} {targets} {CLASS_COUNT}"], repeats
        )
        for timing, name in zip(sslkd_timing, ("", ", fp32"), strict=True):
            speed = timing.frames_per_second
            utilisation = f"{6 * count_weights(role) * speed / limit:.0%} of SGEMM's {limit / 1e9:.0f} GFLOP/s"
            note = f"{format_loop_speeds(timing, peer_timing)}; {utilisation}"
            yield format_row(f"{role} epoch{name}", "plain PyTorch", timing.seconds, peer_timing.seconds, note)


def format_nnet3_config(role):
    """The components that Kaldi's fast-lstm-layer expands to, in three layers of one direction or both."""
    lines, inputs, width = ["input-node name=input dim=39"], ["input"], 39
    for layer in range(3):
        outputs = []
        for step in (-1, 1) if role == "teacher" else (-1,):
            n, joined = f"{layer}_{step + 1}", ", ".join(inputs)
            lines += [
                f"component name=w{n} type=NaturalGradientAffineComponent input-dim={width + 96} output-dim=384",
                f"component name=l{n} type=LstmNonlinearityComponent cell-dim=96",
                f"component name=t{n} type=BackpropTruncationComponent dim=192 recurrence-interval=1",
                f"component-node name=w{n} component=w{n} input=Append({joined}, IfDefined(Offset(r{n}, {step})))",
                f"component-node name=l{n} component=l{n} input=Append(w{n}, IfDefined(Offset(c{n}, {step})))",
                f"component-node name=t{n} component=t{n} input=l{n}",
                f"dim-range-node name=m{n} input-node=l{n} dim-offset=96 dim=96",
                f"dim-range-node name=c{n} input-node=t{n} dim-offset=0 dim=96",
                f"dim-range-node name=r{n} input-node=t{n} dim-offset=96 dim=96",
            ]
            outputs.append(f"m{n}")
        inputs, width = outputs, 96 * len(outputs)
    lines += [
        f"component name=affine type=NaturalGradientAffineComponent input-dim={width} output-dim={CLASS_COUNT}",
        f"component-node name=affine component=affine input=Append({', '.join(inputs)})",
        f"component name=softmax type=LogSoftmaxComponent dim={CLASS_COUNT}",
        "component-node name=softmax component=softmax input=affine",
        "output-node name=output input=softmax",
    ]
    return "\n".join(lines) + "\n"


def benchmark_nnet3(repeats):
    """Once each, as they are slow. Kaldi's examples are made beforehand, and not timed."""
    archives = " ".join(f"ark:egs.{job}.ark" for job in range(CORES))
    time_command(f"copy-int-vector scp:{ALI} ark,t:- | sed 's/ -1/ 0/g' | ali-to-post ark:- ark:labels.ark")
    examples = f"nnet3-get-egs --num-pdfs={CLASS_COUNT} --num-frames=64 scp:{FEATS} ark:labels.ark ark:-"
    time_command(f"{examples} | nnet3-copy-egs ark:- {archives}")
    job = "nnet3-train --use-gpu=no 0.raw 'ark:nnet3-merge-egs --minibatch-size=32 ark:egs.{}.ark ark:- |' out.{}.raw"
    jobs = f'seq 0 {CORES - 1} | OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 xargs -P {CORES} -I{{}} sh -c "{job}"'
    for role in TARGETS:
        Path("nnet.config").write_text(format_nnet3_config(role))
        time_command("nnet3-init nnet.config 0.raw")
        sslkd_timing, peer_timing = time_interleaved([format_train_command(role), jobs], 1)
        yield format_row(
            f"{role} epoch", "`nnet3-train`, a job on each core", sslkd_timing.seconds, peer_timing.seconds
        )


def benchmark_dumping(repeats):
    limit = measure_sgemm_flops()
    for role in ("teacher", "student"):
        if not Path(role).exists():
            time_command(format_train_command(role, "--epochs 0.01"))
        command = f"{SSLKD} dump-posteriors --device cpu {role} scp:{FEATS} ark,scp:out.ark,out.scp"
        sslkd_timing, peer_timing = time_interleaved(
            [command, f"{PEER} dump {role} {FEATS} {CLASS_COUNT} out"], repeats
        )
        note = (
            f"{2 * count_weights(role) * count_frames() / sslkd_timing.seconds / limit:.0%} of SGEMM, start-up included"
        )
        yield format_row(f"dump, {role}", "plain PyTorch", sslkd_timing.seconds, peer_timing.seconds, note)


def benchmark_encoder(repeats):
    """Once each, on 60 utterances, as the peer is slow."""
    name = "openai/whisper-base"
    time_command(
        f"mkdir -p few && for file in data/train/wav.scp {FEATS} {ALI}; do head -n 60 $file >few/${{file##*/}}; done"
    )
    time_command(f"{SSLKD} store-states --layer 4 {name} few few states")
    head = "--layers 1 --stride 1 --epochs 0.1"
    time_command(f"{SSLKD} train --role teacher --feats scp:states/labelled.scp --ali scp:few/ali.scp {head} head")
    commands = [f"{SSLKD} dump-posteriors --device cpu head scp:few/feats.scp ark:out.ark"]
    sslkd_timing, peer_timing = time_interleaved([*commands, f"{PEER} encode {name} 4 few/wav.scp out.ark"], 1)
    yield format_row(
        "dump, `whisper-base`, 60 utterances", "a `transformers` loop", sslkd_timing.seconds, peer_timing.seconds
    )


def benchmark_streaming(repeats):
    import numpy
    import torch

    from sslkd.nnet.streaming import StreamingStudent

    time_command(f"{SSLKD} finish-feats --cmvn causal --computed scp:exp/mfcc/train/feats.scp data/train causal")
    time_command(f"{SSLKD} train --role baseline --feats scp:causal/feats.scp --ali scp:{ALI} --epochs 0.01 live")
    torch.set_num_threads(1)
    for milliseconds in (10, 100):
        student, chunk = StreamingStudent("live"), numpy.zeros(16 * milliseconds)
        student.feed(numpy.zeros(16000))
        start = time.perf_counter()
        for _ in range(20_000 // milliseconds):
            student.feed(chunk)
        seconds = time.perf_counter() - start
        yield [
            f"streaming 20 s in {milliseconds} ms chunks",
            f"{seconds:.2f}",
            "",
            "",
            "",
            f"{seconds / 20:.3f} x real time",
        ]


def benchmark_mfcc(repeats):
    time_command(f"split -n l/{CORES} -d data/train/wav.scp part.")
    for flag in ("", "--dither=0"):
        kaldi = f"OPENBLAS_NUM_THREADS=1 compute-mfcc-feats {flag}"
        commands = [
            f"{program} scp:data/train/wav.scp ark,scp:m.ark,m.scp"
            for program in (f"{SSLKD} compute-mfcc {flag}", kaldi)
        ]
        commands.append(f"ls part.* | xargs -P {CORES} -I{{}} env {kaldi} scp:{{}} ark,scp:m.{{}}.ark,m.{{}}.scp")
        sslkd_timing, single_job, job_per_core = time_interleaved(commands, repeats)
        yield format_row(
            f"`compute-mfcc {flag}`".replace(" `", "`"),
            "one `compute-mfcc-feats`",
            sslkd_timing.seconds,
            single_job.seconds,
        )
        yield format_row("", "a job on each core", sslkd_timing.seconds, job_per_core.seconds)


def benchmark_reading(repeats):
    keys = list(Table(f"scp:{FEATS}", MATRIX).locations)
    random.Random(0).shuffle(keys)

    def read_shuffled(table):
        return (table[key] for key in keys)

    def time_reader(read):
        start = time.perf_counter()
        for _ in read():
            pass
        return time.perf_counter() - start

    for name, *readers in (
        ("in order", lambda: Table(f"scp:{FEATS}", MATRIX), lambda: kaldiio.load_scp_sequential(FEATS)),
        (
            "at random",
            lambda: read_shuffled(Table(f"scp:{FEATS}", MATRIX)),
            lambda: read_shuffled(kaldiio.load_scp(FEATS, max_cache_fd=8)),
        ),
    ):
        rounds = [[time_reader(read) for read in readers] for _ in range(5 * repeats)]
        sslkd_timing, peer_timing = (10 * sorted(times)[len(times) // 2] for times in zip(*rounds, strict=True))
        yield format_row(f"reading an scp {name}, 10 times", "`kaldiio`", sslkd_timing, peer_timing)


BENCHMARKS = {
    "training": benchmark_training,
    "nnet3": benchmark_nnet3,
    "dumping": benchmark_dumping,
    "encoder": benchmark_encoder,
    "mfcc": benchmark_mfcc,
    "reading": benchmark_reading,
    "streaming": benchmark_streaming,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--hours", type=float, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = options.names or list(BENCHMARKS)
    if not shutil.which("nnet3-train"):
        print("Kaldi is not on the PATH, so its rows are left out.\n")
        names = [name for name in names if name not in ("nnet3", "mfcc")]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_data(Path("data"), sample_utterance_lengths(options.hours))
        time_command(
            f"{SSLKD} run --data data --exp exp --stop-stage 2 && {format_train_command('teacher', '--epochs 0.01')}"
        )
        time_command(f"{SSLKD} dump-posteriors teacher scp:{FEATS} ark,scp:post.ark,post.scp")
        rows = (row for name in names for row in BENCHMARKS[name](options.repeats))
        print(f"{count_frames()} frames, {CORES} cores\n")
        print_table(["Work", "Seconds", "Peer", "Seconds", "Ratio", "Notes"], rows)


if __name__ == "__main__":
    main()
