import numpy as np
import pytest

from sslkd.errors import UserError
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.writer import open_table_writer
from tests.support import read_table


def publish_files(directory, *names):
    with create_atomic_directory(directory) as staging:
        for name in names:
            (staging / name).write_text(f"key {staging}/x.ark:4\n")


def list_visible_names(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def test_publishing_replaces_managed_files_and_keeps_user_files(tmp_path):
    publish_files(tmp_path / "out", "old.txt", "x.scp")
    (tmp_path / "out/notes").write_text("user")
    publish_files(tmp_path / "out", "x.scp")
    assert list_visible_names(tmp_path / "out") == ["notes", "x.scp"] and list_visible_names(tmp_path) == ["out"]
    assert (tmp_path / "out/x.scp").read_text() == f"key {tmp_path}/out/x.ark:4\n"


def test_failure_preserves_the_previous_directory(tmp_path):
    publish_files(tmp_path / "out", "first")
    with pytest.raises(ZeroDivisionError), create_atomic_directory(tmp_path / "out") as staging:
        (staging / "second").write_text(str(1 / 0))
    assert list_visible_names(tmp_path / "out") == ["first"] and list_visible_names(tmp_path) == ["out"]


def test_symlinked_output_directory_remains_a_symlink(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to("disk")
    publish_files(tmp_path / "out", "first")
    publish_files(tmp_path / "out", "second")
    assert (tmp_path / "out").is_symlink() and list_visible_names(tmp_path / "disk") == ["second"]


def test_user_file_is_never_overwritten(tmp_path):
    (tmp_path / "wav.scp").write_text("user")
    with pytest.raises(UserError, match="not written by sslkd"):
        publish_files(tmp_path, "wav.scp")
    assert (tmp_path / "wav.scp").read_text() == "user"


def test_merge_shards_rewrites_relative_paths(cli):
    for number in (1, 2):
        stem = f"./post.partial/post.{number}"
        with open_table_writer(f"ark,scp:{stem}.ark,{stem}.scp") as write:
            write(f"u{number}", np.full((1, 1), number, np.float32))
    cli("merge-shards", "--nj=2", "--stem=post", "post")
    assert {key: rows.item() for key, rows in read_table("scp:post/post.scp").items()} == {"u1": 1, "u2": 2}
    assert read_table("scp:post/post.2.scp")["u2"] == 2
