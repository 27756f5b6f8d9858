"""Stage 2, from each kind of label."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sslkd.data.classes import ClassTable
from sslkd.data.intervals import TIMELINE_DTYPE, Interval, format_ctm_lines
from sslkd.data.labels import FrameTiming, compute_frame_labels
from sslkd.io.records import INTEGERS
from tests.support import read_file_lines, read_table, write_table

CTM = "u 1 0.00 0.10 sil\nu 1 0.10 0.05 a\nu 1 0.15 0.05 a\nu 1 0.25 0.05 é\n"
LABELS = [1] * 10 + [0] * 10 + [-1] * 5 + [2] * 5 + [-1] * 2


@given(st.lists(st.integers(0, 4000), min_size=2, max_size=8, unique=True).map(sorted))
def test_frame_gets_the_phone_at_its_centre_sample(bounds):
    bounds = sorted({bound // 20 * 20 + bound % 2 for bound in bounds} | {4001, 4002})
    intervals = [Interval(a / 16000, b / 16000, str(n)) for n, (a, b) in enumerate(pairwise(bounds))]
    ctm_rows = [line.split() for line in format_ctm_lines("u", intervals)]
    timeline = np.array(
        [(float(start), float(start) + float(length), name) for *_, start, length, name in ctm_rows], TIMELINE_DTYPE
    )
    sample_labels = np.full(5000, -1)
    for index in range(len(intervals)):
        sample_labels[bounds[index] : bounds[index + 1]] = index
    assert (
        compute_frame_labels(timeline, 28, FrameTiming(), ClassTable.from_count(12)).tolist()
        == sample_labels[200::160][:28].tolist()
    )


@pytest.fixture
def make_alignment(cli):
    Path("d/train").mkdir(parents=True)
    Path("d/train/utt2spk").write_text("u s\n")
    feats = write_table("feats", {"u": np.zeros((32, 1), np.float32)})

    def run_commands(expect_error=False):
        make_ali = ("make-ali", "classes.txt", "d/train", feats, "ali")
        if not Path("classes.txt").exists():
            cli("list-classes", "d", "classes.txt")
        if expect_error:
            return cli.expect_error(*make_ali)
        cli(*make_ali)
        return read_table("scp:ali/ali.scp", INTEGERS)["u"].tolist()

    return run_commands


def test_ctm_with_gaps_repeats_and_irregular_formatting(make_alignment):
    irregular = ";; comment\n" + "\n\n".join(f"{line} 0.9".replace(" ", "\t") for line in reversed(CTM.splitlines()))
    Path("d/train/phones.ctm").write_text(irregular, "utf-8-sig", newline="\r\n")
    assert make_alignment() == LABELS
    assert read_file_lines("ali/classes.txt") == ["a 0", "sil 1", "é 2"] and read_file_lines("ali/phones.text") == [
        "u sil a a é"
    ]


def test_ctm_by_recording_and_channel(make_alignment):
    Path("d/train/segments").write_text("u rec 7 7.3 1\n")
    Path("d/train/phones.ctm").write_text("rec A 7 1 x\nrec B 6 1.1 sil\nrec B 7.1 0.1 a\nrec B 7.25 2 é\n")
    assert make_alignment() == LABELS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("u 1 0.30 9 a", "labels run to 9.30 s"),
        ("u 1 0.12 0.10 a", "overlaps"),
        ("u 1 0,30 0,01 a", "phones.ctm:5"),
        ("u 1 0.30 0.01 A", "did you mean 'a'"),
        ("v 1 0.30 0.01 a", "utt2spk does not list"),
    ],
)
def test_invalid_ctm_line_is_reported(make_alignment, line, message):
    Path("classes.txt").write_text("a 0\nsil 1\né 2\n")
    Path("d/train/phones.ctm").write_text(f"{CTM}{line}\n")
    assert message in make_alignment(expect_error=True)


def format_textgrid(tiers):
    text = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
    text += f"xmin = 0 \nxmax = 0.3 \ntiers? <exists> \nsize = {len(tiers)} \nitem []: \n"
    for number, (name, intervals) in enumerate(tiers.items(), 1):
        text += f'    item [{number}]:\n        class = "IntervalTier" \n        name = "{name}" \n'
        text += f"        xmin = 0 \n        xmax = 0.3 \n        intervals: size = {len(intervals)} \n"
        for index, (start, end, label) in enumerate(intervals, 1):
            text += f"        intervals [{index}]:\n            xmin = {start} \n            xmax = {end} \n"
            text += f'            text = "{label}" \n'
    return text


@pytest.mark.parametrize(("tier", "encoding"), [("phones", "utf-8"), ("s - phones", "utf-16"), ("Phones", "utf-8-sig")])
def test_montreal_forced_aligner_textgrids(make_alignment, tier, encoding):
    phones = [(0, 0.1, ""), (0.1, 0.2, "a"), (0.2, 0.3, "é")]
    other = {"t - phones": [(0, 0.3, "x")]} if " - " in tier else {}
    Path("d/train/textgrids/s").mkdir(parents=True)
    grid = format_textgrid({"words": [(0, 0.3, "word")], **other, tier: phones})
    Path("d/train/textgrids/s/u.TextGrid").write_text(grid, encoding, newline="\r\n")
    assert make_alignment() == [1] * 10 + [0] * 10 + [2] * 10 + [-1] * 2
    for invalid_text in (format_textgrid({"words": phones}), grid[: grid.rindex("intervals [")], "nonsense"):
        Path("d/train/textgrids/s/u.TextGrid").write_text(invalid_text)
        assert "u.TextGrid" in make_alignment(expect_error=True)


def test_ali_scp_through_a_pipe(make_alignment):
    Path("d/train/ali.scp").write_text(f"u echo {' '.join(map(str, LABELS[:-2]))} |\n")
    assert make_alignment() == LABELS and read_file_lines("classes.txt") == ["0 0", "1 1", "2 2"]


@pytest.mark.parametrize("table", ["a 0\nb 2\n", "a 0\nb 0\n", "a 0\na 1\n", "a\n", "a x\n", ""])
def test_invalid_class_table_is_reported(make_alignment, table):
    Path("classes.txt").write_text(table)
    assert "classes.txt" in make_alignment(expect_error=True)


def test_empty_ctm_is_reported(make_alignment):
    Path("classes.txt").write_text("a 0\n")
    Path("d/train/phones.ctm").touch()
    assert "holds no labels" in make_alignment(expect_error=True)
