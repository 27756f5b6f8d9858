"""TIMIT needs a licence, so most of these run on a generated tree of its shape."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.corpora import timit_tables as tables
from sslkd.io.records import INTEGERS
from tests.support import (
    ROOT,
    SAMPLE_RATE,
    SHARED,
    TINY_RUN,
    get_venv_environment,
    read_file_lines,
    read_keys,
    read_results,
    read_table,
    synthesize_tones,
)

# The same tones stand for phones that are scored as one.
PHONES = {"h#": "sil", "pcl": "sil", "ao": "a", "aa": "a", "ax-h": "b", "q": "c", "em": "d"}
SENTENCES = ["sa1", "sa2", "si1", "si2", "si3", "sx1", "sx2", "sx3", "sx4", "sx5"]
SPEAKERS = {
    "train": [f"mx{chr(97 + n // 26)}{chr(97 + n % 26)}7" for n in range(462)],
    "test": [
        *sorted(tables.DEV_SPEAKERS | tables.CORE_TEST_SPEAKERS),
        *(f"fy{chr(97 + n // 26)}{chr(97 + n % 26)}7" for n in range(94)),
    ],
}


def make_tree(root, get_path, formats=("NIST",), duplicate_wavs=False, speakers=SPEAKERS):
    """`get_path(part, speaker, file)` gives each file's path. Sentences are hard links to a few real files."""
    rng, originals = np.random.default_rng(0), root.parent / "originals"
    originals.mkdir(parents=True)
    for number, sentence in enumerate(SENTENCES):
        phones = ["h#", *rng.permutation(list(PHONES)[1:])[:4]]
        audio = io.BytesIO()
        samples = synthesize_tones([PHONES[phone] for phone in phones] + ["sil"], [800] * 5 + [500], rng)
        soundfile.write(audio, samples, SAMPLE_RATE, "PCM_16", format=formats[number % len(formats)])
        (originals / f"{sentence}.phn").write_text(
            "".join(f"{n * 800} {n * 800 + 800} {p}\n" for n, p in enumerate(phones))
        )
        (originals / f"{sentence}.wav").write_bytes(audio.getvalue())
    for part, names in speakers.items():
        for speaker in names:
            for original in originals.iterdir():
                path = root / get_path(part, speaker, original.name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(original)
                if duplicate_wavs and original.suffix == ".wav":
                    Path(f"{path}.wav").hardlink_to(original)
                    path.with_name(f"._{path.name}").hardlink_to(originals / "sa1.phn")
    (root / ".DS_Store").touch()
    return root


def get_standard_path(part, speaker, file):
    return f"{part}/dr{1 + ord(speaker[3]) % 8}/{speaker}/{file}"


def count_utterances(data):
    return [len(read_file_lines(f"{data}/{name}/wav.scp")) for name in ("train", "dev", "test")]


def test_phone_maps_and_speaker_lists_have_the_standard_sizes():
    assert (len(tables.TO_48) + 1, len(set(tables.TO_48.values())), len(set(tables.TO_39.values()))) == (61, 48, 39)
    assert (len(tables.DEV_SPEAKERS), len(tables.CORE_TEST_SPEAKERS)) == (50, 24)


@pytest.mark.parametrize(
    ("get_path", "options"),
    [
        (get_standard_path, {}),
        (
            lambda *names: f"LDC93S1/test/a b/{get_standard_path(*names).upper()}",
            {"duplicate_wavs": True, "formats": ("NIST", "WAV")},
        ),
    ],
)
def test_each_layout_gives_the_standard_sets(cli, tmp_path, get_path, options):
    cli("prepare-timit", make_tree(tmp_path / "timit", get_path, **options), "data")
    assert count_utterances("data") == [3696, 400, 192]
    assert {key.split("_")[0] for key in read_keys("data/test/utt2spk")} == tables.CORE_TEST_SPEAKERS
    assert not any("_sa" in key for key in read_keys("data/train/wav.scp"))


def test_flat_layout_needs_the_speaker_list(cli, tmp_path):
    root = make_tree(tmp_path / "timit", lambda part, speaker, file: f"dr1-{speaker}/{file}")
    assert "556 speakers" in cli.expect_error("prepare-timit", "--allow-partial", root, "data")
    (root / "spkrinfo.txt").write_text(
        "; ID Sex DR Use\n" + "".join(f"{s[1:]} {s[0]} 1 TST x\n".upper() for s in SPEAKERS["test"])
    )
    cli("prepare-timit", "--preset=paper", root, "data")
    assert count_utterances("data") == [3512, 184, 192]
    assert {key.split("_")[0] for key in read_keys("data/dev/utt2spk")} <= set(SPEAKERS["train"])


def test_incomplete_corpus_error_lists_the_missing_parts(cli, tmp_path):
    speakers = {
        "train": SPEAKERS["train"][:3],
        "test": sorted(tables.DEV_SPEAKERS | tables.CORE_TEST_SPEAKERS - {"mdab0"}),
    }
    root = make_tree(tmp_path / "timit", get_standard_path, speakers=speakers)
    (root / get_standard_path("test", "faks0", "si2.phn")).unlink()
    message = cli.expect_error("prepare-timit", root, "data")
    assert all(part in message for part in ("459 of the 462", "mdab0", "faks0/si2.phn")) and not Path("data").exists()
    cli("prepare-timit", "--allow-partial", root, "data")
    assert count_utterances("data") == [24, 399, 184]


def run_recipe(*arguments):
    env = get_venv_environment()
    process = subprocess.run([ROOT / "egs/timit/run.sh", *arguments], capture_output=True, text=True, env=env)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_run_sh_runs_all_stages(cli, tmp_path):
    root = make_tree(tmp_path / "timit", get_standard_path)
    script = run_recipe("--timit", root, "--budgets", "10", "--dry-run")
    assert script.splitlines()[1].startswith("sslkd prepare-timit") and not Path("exp").exists()
    run_recipe(
        "--timit",
        root,
        "--budgets",
        "10",
        *TINY_RUN,
        "--set=train.epochs=6",
        "--set=student.epochs=1.5",
        "--set=baseline.epochs=1",
    )
    exp = Path("exp/timit")
    assert (
        len(read_file_lines(exp / "10/student/classes.txt")) == 48
        and len(read_file_lines(exp / "10/labelled/ali.scp")) == 370
    )
    assert (
        read_results(exp)[10, "student", "test", "frame_accuracy"] > 85
        and read_results(exp)[10, "teacher", "test", "per"] < 15
    )


@pytest.mark.skipif(not (SHARED / "timit-sample").exists(), reason="needs the TIMIT sample")
def test_real_recordings_are_labelled_at_sample_precision(cli):
    run_recipe("--timit", SHARED / "timit-sample", "--allow-partial", "--stop-stage", "3")
    alignments, classes = (
        read_table("scp:exp/timit/ali/train/ali.scp", INTEGERS),
        read_keys("exp/timit/ali/classes.txt"),
    )
    assert len(alignments) == 32
    for key, labels in alignments.items():
        (path,) = SHARED.glob("timit-sample/dr?-{}/{}.phn".format(*key.split("_")))
        sample_labels = np.full(soundfile.info(path.with_suffix(".wav")).frames, -1)
        for start, end, phone in map(str.split, read_file_lines(path)):
            sample_labels[int(start) : int(end)] = -1 if phone == "q" else classes.index(tables.TO_48[phone])
        assert labels.tolist() == sample_labels[200 : len(sample_labels) - 199 : 160].tolist()


def test_run_sh_reads_cmd_sh(cli, data):
    Path("path.sh").write_text("export PATH=$PWD:$UNSET_HERE$PATH\n")
    Path("cmd.sh").write_text('export train_cmd="my-queue --mem 2G"\n')
    Path("my-queue").write_text('#!/bin/sh\necho "$@" >>calls; shift 4; "$1" "$2" 1\n')
    Path("my-queue").chmod(0o755)
    run_recipe("--data=data", "--stop-stage=1")
    assert [call.split()[:3] for call in read_file_lines("calls")] == [["--mem", "2G", "JOB=1:1"]] * 6
