"""Written data directories satisfy the rules of Kaldi's utils/validate_data_dir.sh."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sslkd.data.datadir import DataDir
from sslkd.data.listing import copy_listing, make_id_prefixes
from sslkd.io.atomic import write_lines
from sslkd.scoring.error_rate import read_transcripts
from tests.support import read_file_lines, read_keys, write_table


def assert_valid_directory(directory):
    utterances = read_keys(directory / "utt2spk")
    assert utterances and utterances == sorted(set(utterances))
    assert read_keys(directory / "spk2utt") == sorted(read_keys(directory / "spk2utt"))
    expanded = [f"{key} {row[0]}" for row in map(str.split, read_file_lines(directory / "spk2utt")) for key in row[1:]]
    assert expanded == read_file_lines(directory / "utt2spk")
    for name in "feats.scp", "text", "utt2uniq", "segments":
        assert not (directory / name).exists() or read_keys(directory / name) == utterances
    segments = (
        list(map(str.split, read_file_lines(directory / "segments"))) if (directory / "segments").exists() else []
    )
    assert all(len(row) == 4 and float(row[3]) > float(row[2]) for row in segments)
    assert read_keys(directory / "wav.scp") == (sorted({row[1] for row in segments}) or utterances)


def test_sets_budgets_and_samples_are_valid_and_keep_channels_and_missing_transcripts(cli):
    utterances = {"train": ["a-1", "a-2", "b-1", "b-2"], "dev": ["d-1"]}
    tables = {
        "train/wav.scp": ["call call.wav", "unused unused.wav"],
        "train/segments": ["b-2 call 5 -1 1", "a-1 call 0 1 0", "a-2 call 1 2 0", "b-1 call 0 1 1"],
        "train/text": ["a-1 word", "b-1"],
        "train/utt2uniq": ["a-2 a-1"],
        "dev/wav.scp": ["d-1 dev.wav"],
    }
    for name, keys in utterances.items():
        tables[f"{name}/utt2spk"] = [f"{key} {key[0]}" for key in keys]
        write_table(f"feats/{name}/feats", dict.fromkeys(keys, np.zeros((98, 1), np.float32)))
        write_table(f"ali/{name}/ali", dict.fromkeys(keys, np.zeros(98, np.int32)))
    for name, rows in tables.items():
        write_lines(Path("data", name), rows)
    cli("make-sets", "data", "feats", "ali", "sets")
    cli("split", "--budget=50", "sets/train", "half")
    cli("split", "sets/train", "all")
    cli("draw-audio", "half", "sample")
    copy_listing(Path("all/labelled"), Path("copy"))
    for name in "sets/train", "sets/dev", "half/labelled", "half/unlabelled", "sample", "copy":
        assert_valid_directory(Path(name))
    assert DataDir(Path("copy")).segments["b-2"][1:4] == (5, 5.995, 1)
    assert read_transcripts("copy/text") == {"a-1": ["word"], "b-1": []}


@given(st.sets(st.text("a1-(_", min_size=1, max_size=3), max_size=12))
def test_ids_with_prefixes_sort_in_speaker_order(speakers):
    rows = sorted(
        (f"{prefix}-{suffix}", speaker) for speaker, prefix in make_id_prefixes(speakers).items() for suffix in "0z"
    )
    assert [speaker for _, speaker in rows] == sorted([*speakers, *speakers])
