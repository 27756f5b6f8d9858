"""A description is valid only for its archive's content, and is preserved by copy-posteriors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sslkd.errors import UserError
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from tests.support import read_table, write_table

TIMING = {"shift": 0.02, "first_centre": 0.01}
pytestmark = pytest.mark.usefixtures("cli")


def get_description(rspecifier):
    return Table(rspecifier, MATRIX).description


def write_random_table(stem, row_count, description):
    values = np.random.default_rng(list(stem.encode())).random((row_count, 4), np.float32)
    return write_table(stem, {"a": values}, description)


@pytest.mark.parametrize("row_count", [1, 100_000])
def test_description_survives_a_copy_but_not_other_content_of_equal_size(row_count):
    write_random_table("x", row_count, {"note": 1})
    write_random_table("y", row_count, None)
    for suffix in ".ark", ".ark.json":
        shutil.copyfile(f"x{suffix}", f"copy{suffix}")
    assert get_description("ark:copy.ark") == {"note": 1}
    shutil.copyfile("y.ark", "copy.ark")
    assert get_description("ark:copy.ark") == {}


def test_description_without_a_checksum_is_read():
    write_random_table("x", 1, None)
    stored = {"format_version": 1, "archive_bytes": Path("x.ark").stat().st_size, "note": 1}
    Path("x.ark.json").write_text(json.dumps(stored))
    assert get_description("scp:x.scp") == {"note": 1}


def test_archive_without_description_does_not_hide_a_conflict():
    for stem, description in ("x", None), ("y", {"note": 1}), ("z", {"note": 2}):
        write_random_table(stem, 1, description)
    Path("all.scp").write_text("".join(f"{stem} {stem}.ark:2\n" for stem in "xyz"))
    with pytest.raises(UserError, match=r"y\.ark and z\.ark"):
        get_description("scp:all.scp")


def test_column_range_keeps_only_the_timing():
    write_random_table("x", 2, {"timing": TIMING, "layout": {"cepstra": 4}})
    Path("range.scp").write_text("a x.ark:2[:,0:1]\n")
    assert get_description("scp:range.scp") == {"timing": TIMING}


@pytest.mark.parametrize("flags", [[], ["--feats=scp:feats.scp"]])
@pytest.mark.parametrize(("extra_keys", "frame_count"), [({"segments": True}, 30), ({"topology": "ctc"}, 3)])
def test_copy_posteriors_keeps_the_description(cli, flags, extra_keys, frame_count):
    description = {"encoding": "prob", "classes": ["a", "b"], "timing": TIMING, "priors": [0.5, 0.5]} | extra_keys
    write_random_table("feats", frame_count, None)
    source = write_table("post", {"a": np.full((3, 2), 0.5, np.float32)}, description)
    cli("copy-posteriors", *flags, source, "ark:copy.ark")
    assert get_description("ark:copy.ark") == description | {"encoding": "log"}
    assert read_table("ark:copy.ark")["a"].shape == (3, 2)
