"""Sets of audio and transcripts without features, and budgets in minutes."""

import json
from pathlib import Path

import numpy as np
import soundfile

from sslkd.data.datadir import DataDir
from sslkd.io.atomic import write_lines
from tests.support import read_file_lines, read_keys, read_table


def write_segmented_set(directory, speakers, is_transcribed=lambda index: True):
    """Each speaker has one recording of 20 segments, which last 0.3 s or 0.6 s, on channel 1."""
    directory.mkdir(parents=True)
    tables = {name: [] for name in ("wav.scp", "segments", "utt2spk", "text")}
    for number, speaker in enumerate(speakers):
        samples = np.random.default_rng(list(speaker.encode())).normal(0, 0.1, (12 * 8000, 2)) * [0, 1]
        soundfile.write(directory / f"{speaker}.wav", samples, 8000)
        tables["wav.scp"].append(f"r{number} {directory / speaker}.wav")
        for index in range(20):
            key, end = f"{speaker}-{index:02}", -1 if index == 19 else f"{0.6 * index + 0.3 * (1 + index % 2):.1f}"
            tables["segments"].append(f"{key} r{number} {0.6 * index:.1f} {end} 1")
            tables["utt2spk"].append(f"{key} {speaker}")
            tables["text"].append(f"{key} word" if is_transcribed(index) else key)
    for name, lines in tables.items():
        write_lines(directory / name, lines)


def test_one_speaker_gives_a_dev_set_and_keeps_untranscribed_audio(cli):
    write_segmented_set(Path("data/train"), ["a"], is_transcribed=lambda index: index < 10)
    write_segmented_set(Path("data/unlabelled"), ["b"])
    Path("data/train/phones.ctm").write_text("not a CTM\n")
    cli("make-ctc-sets", "data", "sets")
    cli("split", "sets/train", "all")
    dev, labelled, unlabelled = (
        set(read_keys(f"{name}/utt2spk")) for name in ("sets/dev", "all/labelled", "all/unlabelled")
    )
    assert len(dev) == 1 and dev | labelled == {f"a-{index:02}" for index in range(10)} and len(unlabelled) == 30
    assert not Path("all/unlabelled/text").exists() and not Path("all/labelled/feats.scp").exists()

    # The two sets reuse the recording id r0.
    directory = DataDir(Path("all/unlabelled"))
    assert len(directory.recordings) == 2 and directory.segments["b-19"][1:4] == (11.4, 12.0, 1)
    assert directory.recordings[directory.segments["b-19"].recording].source.endswith("b.wav")
    cli("make-fbank", "--sample-frequency=8000", "--dither=0", "--cmvn=none", "--deltas=0", "all/unlabelled", "fbank")
    feats = read_table("scp:fbank/feats.scp")
    assert feats["b-19"].shape == (58, 23) and min(matrix.min() for matrix in feats.values()) > 0  # channel 0 is silent


def test_a_speaker_with_a_fifth_of_the_transcripts_is_not_held_out(cli):
    write_segmented_set(Path("data/train"), "abcde")
    cli("make-ctc-sets", "data", "sets")
    assert len(read_keys("sets/dev/text")) == 10 and len(read_keys("sets/train/text")) == 90


def test_budgets_in_minutes_nest_and_fill_their_duration(cli):
    write_segmented_set(Path("data/train"), "abc")
    write_segmented_set(Path("data/dev"), "d")
    cli("make-ctc-sets", "data", "sets")
    keys = {}
    for minutes in (0.1, 0.3):
        cli("split", f"--budget={minutes}m", "sets/train", "out")
        keys[minutes] = set(read_keys("out/labelled/text"))
        seconds = sum(0.3 * (1 + int(key[-1]) % 2) for key in keys[minutes])
        assert 60 * minutes - 0.6 < seconds < 60 * minutes + 1e-6
        assert len(read_file_lines("out/unlabelled/utt2spk")) == 60 - len(keys[minutes])
    assert keys[0.1] < keys[0.3]
    assert json.loads(Path("out/labelled/summary.json").read_text())["budget_percent"] == 66.67
    assert "exceeds its 0.45 labelled minutes" in cli.expect_error("split", "--budget=1m", "sets/train", "out")
