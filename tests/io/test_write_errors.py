"""A write error names the output by the path that the user specified."""

import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from sslkd.errors import format_error
from sslkd.io.arrays import write_arrays
from sslkd.io.atomic import create_atomic_directory, write_lines
from tests.support import read_tree, write_table

LIMIT_BYTES = 1 << 16
WRITERS = {
    "write_bytes": lambda path: path.write_bytes(bytes(2 * LIMIT_BYTES)),
    "write_lines": lambda path: write_lines(path, ["x"] * LIMIT_BYTES),
    "write_arrays": lambda path: write_arrays(path, {"x": np.zeros(LIMIT_BYTES)}),
    "copyfile": lambda path: shutil.copyfile("source", path),
}


@contextmanager
def limit_file_size():
    """RLIMIT_FSIZE makes a write fail as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", WRITERS)
def test_error_names_the_directory_and_keeps_its_files(cli, writer):
    Path("source").write_bytes(bytes(2 * LIMIT_BYTES))
    with create_atomic_directory(Path("out")) as staging:
        write_lines(staging / "file", ["old"])
    before = read_tree(".")
    with pytest.raises(OSError) as caught, limit_file_size(), create_atomic_directory(Path("out")) as staging:
        WRITERS[writer](staging / "file")
    assert format_error(caught.value) in ("out: File too large", "out/file: File too large")
    assert read_tree(".") == before


def test_error_names_the_script_when_the_archive_fits(cli):
    feats = write_table("x", {f"u{index}": np.ones((1, 1), np.float32) for index in range(1000)})
    with limit_file_size():
        assert "y.scp: File too large" in cli.expect_error("copy-feats", feats, f"ark,scp:{'y' * 100}.ark,y.scp")


def test_error_names_the_temporary_directory_for_a_spooled_pipe(cli):
    write_table("x", {"a": np.ones((LIMIT_BYTES, 1), np.float32)})
    Path("utt2spk").write_text("a s\n")
    with limit_file_size():
        assert "$TMPDIR" in cli.expect_error("finish-feats", "--computed=ark:cat x.ark |", ".", "out")
