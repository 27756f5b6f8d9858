"""Timing whole commands, and the synthetic data that they run on. Speed does not depend on what the audio says."""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
SSLKD = f"{sys.executable} -m sslkd"
PEER = f"{sys.executable} {BENCHMARK_DIRECTORY / 'peers.py'}"
CLASS_COUNT = 40
os.environ["PATH"] += f"{os.pathsep}{BENCHMARK_DIRECTORY.parent / '.kaldi/bin'}"


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    log: str

    @property
    def frames_per_second(self):
        """Of the training loop alone, as the command itself reports it."""
        return float(re.findall(r"at (\d+) frames/s", self.log)[-1])


def time_command(command):
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(["bash", "-o", "pipefail", "-c", command], stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        log.seek(0)
        text = log.read().decode()
    if status:
        sys.exit(f"{command} failed:\n{text[-2000:]}")
    return Timing(seconds, usage.ru_maxrss / 1024, text)


def run_in_subprocess(function, *arguments):
    """Call `function` in a child process, since a command's peak memory starts from that of its parent."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def time_interleaved(commands, repeats):
    """Return each command's median timing. Runs are interleaved, so that changes in load affect all equally."""
    rounds = [[time_command(command) for command in commands] for _ in range(repeats)]
    return [sorted(timings)[repeats // 2] for timings in zip(*rounds, strict=True)]


def make_data(data, seconds, distinct_files=4000):
    """DATA/train with one labelled utterance of each of these lengths. Past `distinct_files`, the audio repeats."""
    random, train = np.random.default_rng(0), data / "train"
    (train / "audio").mkdir(parents=True)
    noise = random.normal(0, 1000, int(max(seconds) * 16000) + 16000).astype(np.int16)
    with (
        open(train / "wav.scp", "w") as wavs,
        open(train / "utt2spk", "w") as speakers,
        open(train / "phones.ctm", "w") as ctm,
    ):
        for index in range(len(seconds)):
            key, length = f"s{index // 50:05}-{index:07}", seconds[index % distinct_files]
            path = (train / f"audio/{index % distinct_files}.wav").absolute()
            if index < distinct_files:
                soundfile.write(path, noise[random.integers(16000) :][: int(length * 16000)], 16000)
            wavs.write(f"{key} {path}\n")
            speakers.write(f"{key} {key[:6]}\n")
            phones = random.integers(CLASS_COUNT, size=int(length * 10))
            ctm.writelines(f"{key} 1 {phone_index / 10:.1f} 0.1 p{phone}\n" for phone_index, phone in enumerate(phones))


def sample_utterance_lengths(hours):
    """From 1.2 to 8 s, and 3 s on average, as in libriphone and TIMIT."""
    return np.minimum(1.2 + np.random.default_rng(1).gamma(2, 0.9, round(hours * 1200)), 8)


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()
