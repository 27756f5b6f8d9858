"""Held-out speech is not trained on."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sslkd.data.leaks import SourceInterval, find_leaks
from sslkd.io.atomic import write_lines
from tests.support import read_keys, write_table

KEYS = [f"u{index}" for index in range(8)]
intervals = st.builds(
    lambda source, start, length, channel: SourceInterval((source, 1), start, start + length, channel),
    st.sampled_from("ab"),
    st.integers(0, 30),
    st.integers(1, 15),
    st.integers(-1, 1),
)


def shares_speech(first, second, tolerance):
    overlap = min(first.end, second.end) - max(first.start, second.start)
    is_same_channel = first.channel == second.channel or -1 in (first.channel, second.channel)
    threshold = min(tolerance, (first.end - first.start) / 2, (second.end - second.start) / 2)
    return first.source == second.source and is_same_channel and overlap > threshold


@given(st.lists(intervals, max_size=5), st.lists(intervals, max_size=5), st.integers(0, 4))
def test_find_leaks_agrees_with_brute_force(held_out, training, tolerance):
    held_out, training = (
        {f"u{index}": interval for index, interval in enumerate(part)} for part in (held_out, training)
    )
    leaks = find_leaks(list(held_out.items()), list(training.items()), tolerance)
    expected = {
        key
        for key, interval in training.items()
        if any(shares_speech(interval, other, tolerance) for other in held_out.values())
    }
    assert leaks.keys() == expected
    assert all(shares_speech(training[key], held_out[other], tolerance) for key, other in leaks.items())


@pytest.mark.parametrize(("copy_count", "leak_count"), [(2, 2), (6, 0)])
def test_only_audio_under_many_ids_is_a_placeholder(tmp_path, copy_count, leak_count):
    entries = []
    for index in range(2 * copy_count):
        (path := tmp_path / f"{index}.wav").write_text("identical")
        entries.append((f"u{index}", SourceInterval((str(path), 0), 0, 1)))
    assert len(find_leaks(entries[:copy_count], entries[copy_count:], 0.5)) == leak_count


def write_set(name, utterances, tables):
    """Write data/NAME and its features. Every utterance of train has labels."""
    for table, rows in ({"utt2spk": [f"{key} speaker" for key in utterances]} | tables).items():
        write_lines(Path("data", name, table), rows)
    write_table(f"feats/{name}/feats", dict.fromkeys(utterances, np.zeros((5, 1), np.float32)))
    if name == "train":
        write_table("ali/train/ali", dict.fromkeys(utterances, np.zeros(5, np.int32)))


def hold_out_dev(cli):
    """Return the only dev utterance, and the training utterances."""
    cli("make-sets", "data", "feats", "ali", "sets")
    (dev_key,) = read_keys("sets/dev/utt2spk")
    return dev_key, set(read_keys("sets/train/utt2spk"))


def test_copies_of_copies_are_removed_from_train(cli):
    copies = [f"b-a-{key} a-{key}" for key in KEYS] + [f"a-{key} {key}" for key in KEYS]
    utterances = KEYS + [row.split()[0] for row in copies]
    write_set("train", utterances, {"utt2uniq": copies})
    dev_key, train_keys = hold_out_dev(cli)
    assert train_keys == {key for key in utterances if not key.endswith(dev_key)}


@pytest.mark.parametrize(
    ("table", "location", "other_location"),
    [
        ("wav.scp", "{}.wav", "./{}.wav"),
        ("wav.scp", "{}.wav", "{}.copy"),
        ("wav.scp", "cat {}.wav |", "cat {}.wav |"),
        ("feats.scp", "{}.ark:7", "{}.ark:7[2:9]"),
    ],
)
def test_same_source_under_another_id_is_removed_from_train(cli, table, location, other_location):
    for key in KEYS:
        Path(f"{key}.wav").write_text(key)
        Path(f"{key}.copy").write_text(key)
    other_keys = [f"other-{key}" for key in KEYS]
    write_set("train", KEYS, {table: [f"{key} {location.format(key)}" for key in KEYS]})
    write_set("unlabelled", other_keys, {table: [f"other-{key} {other_location.format(key)}" for key in KEYS]})
    dev_key, train_keys = hold_out_dev(cli)
    assert train_keys == {*KEYS, *other_keys} - {dev_key, f"other-{dev_key}"}


@pytest.mark.parametrize(("overlap", "removed_distance"), [(0.2, 0), (1, 1)])
def test_overlapping_segments_are_removed_from_train(cli, overlap, removed_distance):
    segments = [f"{key} rec {3 * index} {3 * index + 3 + overlap}" for index, key in enumerate(KEYS)]
    write_set("train", KEYS, {"wav.scp": ["rec rec.wav"], "segments": segments})
    dev_key, train_keys = hold_out_dev(cli)
    assert train_keys == {key for key in KEYS if abs(KEYS.index(key) - KEYS.index(dev_key)) > removed_distance}


def test_no_disjoint_split_is_an_error(cli):
    write_set("train", KEYS[:2], {"wav.scp": ["rec rec.wav"], "segments": ["u0 rec 0 5", "u1 rec 1 6"]})
    assert "shares speech" in cli.expect_error("make-sets", "data", "feats", "ali", "sets")


def test_validation_follows_utt2uniq_across_sets(cli, data):
    write_lines(data / "dev/utt2uniq", [f"{read_keys(data / 'dev/utt2spk')[0]} middle", "middle original"])
    write_lines(data / "train/utt2uniq", [f"{read_keys(data / 'train/utt2spk')[0]} middle"])
    assert read_keys(data / "dev/utt2spk")[0] in cli.expect_error("validate-data-dir", data)
