"""Small synthetic corpora and tables, and helpers that run commands."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile

from sslkd.data.classes import ClassTable
from sslkd.hmm.mixtures import Mixtures
from sslkd.hmm.model import GmmHmm
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.io.writer import open_table_writer

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SSLKD = [sys.executable, "-m", "sslkd"]
SAMPLE_RATE = 16000
# Each phone is a tone, so a tiny network learns them quickly.
TONES = {"sil": 0, "a": 400, "b": 900, "c": 1700, "d": 2900}
LEXICON = {"ab": "a b", "cad": "c a d", "db": "d b", "bac": "b a c", "dc": "d c"}
TINY = {"hidden": 16, "layers": 1, "epochs": 25, "batch_size": 16, "chunk": 24, "learning_rate": 0.02}
TINY_RUN = ["--generations=1", "--set=teacher.model=lstm", *(f"--set=train.{k}={v}" for k, v in TINY.items())]
TINY_TRAIN = [f"--{name}={value}" for name, value in TINY.items()]


def synthesize_tones(phones, lengths, random, rate=SAMPLE_RATE):
    tones = [6000 * np.sin(2 * np.pi * TONES[p] * np.arange(n) / rate) for p, n in zip(phones, lengths, strict=True)]
    return (np.concatenate(tones) + random.normal(0, 300, sum(lengths))).astype(np.int16)


def make_set(directory, speakers, utterances, seed):
    random = np.random.default_rng(seed)
    (directory / "audio").mkdir(parents=True)
    files = {name: [] for name in ("wav.scp", "utt2spk", "phones.ctm", "text")}
    for speaker in speakers:
        for index in range(utterances):
            key, words = f"{speaker}-{index:02}", random.choice(list(LEXICON), 3)
            phones = ["sil", *" ".join(LEXICON[word] for word in words).split(), "sil"]
            frames = random.integers(7, 14, len(phones))
            path = directory / "audio" / f"{key}.wav"
            soundfile.write(path, synthesize_tones(phones, frames * 160, random), SAMPLE_RATE)
            files["wav.scp"].append(f"{key} {path}")
            files["utt2spk"].append(f"{key} {speaker}")
            files["text"].append(f"{key} {' '.join(words)}")
            for phone, length, end in zip(phones, frames, frames.cumsum(), strict=True):
                files["phones.ctm"].append(f"{key} 1 {(end - length) / 100:.2f} {length / 100:.2f} {phone}")
    for name, content in files.items():
        (directory / name).write_text("\n".join(content) + "\n")


def make_corpus(data):
    make_set(data / "train", [f"tr{n}" for n in range(8)], 5, 1)
    make_set(data / "dev", ["dv0", "dv1"], 3, 2)
    make_set(data / "test", ["te0", "te1"], 3, 3)
    (data / "lexicon.txt").write_text("".join(f"{word} {phones}\n" for word, phones in LEXICON.items()))
    (data / "lm_text.txt").write_text("".join(f"{a} {b}\n" * 2 for a in LEXICON for b in LEXICON))
    return data


def write_table(stem, records, description=None):
    """Returns the scp's rspecifier."""
    with open_table_writer(f"ark,scp:{stem}.ark,{stem}.scp", description) as write:
        for key, value in records.items():
            write(key, value)
    return f"scp:{stem}.scp"


def read_table(rspecifier, kind=MATRIX):
    return dict(iter(Table(str(rspecifier), kind)))


def make_frames(directory, utterances=24, classes=4, seed=0):
    """feats.scp and ali.scp, in which each class has a column of its own."""
    random = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    labels = {
        f"u{n:03}": np.repeat(random.integers(classes, size=random.integers(4, 12)), 9).astype(np.int32)
        for n in range(utterances)
    }
    feats = {k: (np.eye(6)[v % 6] + random.normal(0, 0.3, (len(v), 6))).astype(np.float32) for k, v in labels.items()}
    write_table(directory / "feats", feats)
    write_table(directory / "ali", labels)
    return feats, labels


def get_venv_environment():
    """The environment of a shell in which this Python's virtual environment is active."""
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": sys.prefix,
    }


def read_file_lines(path):
    return Path(path).read_text().splitlines()


def read_keys(path):
    return [line.split()[0] for line in read_file_lines(path)]


def read_results(exp):
    rows = json.loads((exp / "results.json").read_text())
    return {(r["budget"], r["system"], r["set"], r["metric"]): r["value"] for r in rows if "variant" not in r}


def start_sslkd(*arguments, **options):
    return subprocess.Popen(
        [*SSLKD, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)


def make_random_gmm(seed=0):
    """Three classes, two Gaussians in a state, and two dimensions."""
    random = np.random.default_rng(seed)
    mixtures = Mixtures(random.dirichlet([2, 2], 9), random.normal(size=(9, 2, 2)), random.uniform(0.5, 2, (9, 2, 2)))
    return GmmHmm(ClassTable.from_count(3), mixtures, random.uniform(0.2, 0.8, 9), np.ones(3))


def read_tree(directory):
    """Map each path under `directory` to its content, or to None if it is a directory."""
    return {path: path.read_bytes() if path.is_file() else None for path in Path(directory).rglob("*")}
