"""An utterance gets only the labels of its own channel and speaker."""

import pytest

from sslkd.data.datadir import DataDir
from sslkd.errors import UserError
from sslkd.io.atomic import write_lines

STEREO_SEGMENTS = ["ann-1 call 0 2 0", "bob-1 call 0 2 1"]


def write_directory(directory, tables):
    for name, rows in ({"utt2spk": ["ann-1 ann", "bob-1 bob"]} | tables).items():
        write_lines(directory / name, rows)
    return DataDir(directory)


def get_symbols(directory):
    return {key: "".join(timeline["symbol"]) for key, timeline in directory.timelines.items()}


def format_textgrid(tiers):
    """Each tier is one interval of 4 s."""
    rows = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 4, "<exists>", len(tiers)]
    for name, label in tiers.items():
        rows += ['"IntervalTier"', f'"{name}"', 0, 4, 1, 0, 4, f'"{label}"']
    return rows


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ("A", {"ann-1": "x"}),
        ("b", {"bob-1": "x"}),
        ("1", {"ann-1": "x"}),
        ("2", {"bob-1": "x"}),
        ("0", {"ann-1": "x"}),
        ("21", {"ann-1": "y", "bob-1": "x"}),
        ("01", {"ann-1": "x", "bob-1": "y"}),
        (["bob"], {"bob-1": "x"}),
    ],
)
def test_ctm_channel_selects_the_utterance(tmp_path, channels, expected):
    ctm = [f"call {channel} 0 2 {symbol}" for channel, symbol in zip(channels, "xy", strict=False)]
    assert get_symbols(write_directory(tmp_path, {"segments": STEREO_SEGMENTS, "phones.ctm": ctm})) == expected


def test_ctm_by_utterance_ignores_the_placeholder_channel(tmp_path):
    directory = write_directory(tmp_path, {"segments": STEREO_SEGMENTS, "phones.ctm": ["bob-1 1 0 2 x"]})
    assert get_symbols(directory) == {"bob-1": "x"}


def test_reco2file_and_channel_with_segments(tmp_path):
    tables = {
        "segments": ["ann-1 call-A 0 2", "bob-1 call-B 1 3"],
        "reco2file_and_channel": ["call-A call A", "call-B call B"],
        "phones.ctm": ["call B 0 1 x", "call B 1 2 y"],
    }
    assert write_directory(tmp_path, tables).timelines.keys() == {"bob-1"}
    assert DataDir(tmp_path).timelines["bob-1"].tolist() == [(0, 2, "y")]


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ({"ann - phones": "x"}, {"ann-1": "x"}),
        ({"bob - phones": "x", "ann - phones": "y"}, {"ann-1": "y", "bob-1": "x"}),
        ({"phones": "x"}, {"ann-1": "x", "bob-1": "x"}),
    ],
)
def test_textgrid_tier_selects_the_speaker(tmp_path, tiers, expected):
    tables = {"segments": ["ann-1 call 0 2", "bob-1 call 2 4"], "textgrids/call.TextGrid": format_textgrid(tiers)}
    assert get_symbols(write_directory(tmp_path, tables)) == expected


def test_tier_of_an_unknown_speaker_is_ambiguous(tmp_path):
    textgrid = format_textgrid({"interviewer - phones": "x"})
    tables = {"segments": ["ann-1 call 0 2", "bob-1 call 2 4"], "textgrids/call.TextGrid": textgrid}
    with pytest.raises(UserError, match="interviewer"):
        get_symbols(write_directory(tmp_path, tables))


@pytest.mark.parametrize(
    "labels", [{"phones.ctm": ["call 1 0 4 x"]}, {"textgrids/call.TextGrid": format_textgrid({"phones": "x"})}]
)
def test_overlap_of_two_speakers_is_unlabelled(tmp_path, labels):
    tables = {
        "utt2spk": ["ann-1 ann", "ann-2 ann", "bob-1 bob"],
        "segments": ["ann-1 call 0 3", "ann-2 call 2.5 4", "bob-1 call 1 2"],
    }
    timelines = write_directory(tmp_path, tables | labels).timelines
    expected = {"ann-1": [(0, 1, "x"), (2, 3, "x")], "ann-2": [(0, 1.5, "x")]}
    assert {key: timeline.tolist() for key, timeline in timelines.items()} == expected


def test_textgrid_file_name_in_nfd_matches_the_id_in_nfc(tmp_path):
    tables = {"utt2spk": ["caf\u00e9 ann"], "textgrids/cafe\u0301.TextGrid": format_textgrid({"phones": "e\u0301"})}
    assert get_symbols(write_directory(tmp_path, tables)) == {"caf\u00e9": "\u00e9"}
