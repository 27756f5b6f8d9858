"""A command replaces only the files that the same command wrote."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from sslkd.errors import UserError
from sslkd.io.atomic import (
    create_atomic_directory,
    register_files_by_signature,
    register_managed_directory,
    remove_managed_files,
    write_lines,
)
from sslkd.io.manifest import MANIFEST
from sslkd.io.scope import CommandScope, enter_scope
from sslkd.io.shards import remove_shards
from tests.support import TINY_TRAIN, make_frames, read_file_lines, read_table, read_tree, write_table

MODEL_FILES = ["model.json", "weights.npz", "classes.txt", "priors.vec"]
GRAPH_FILES = ["graph.npz", "words.txt", "classes.txt"]
pytestmark = pytest.mark.usefixtures("cli")


def publish_files(command, names, is_pipeline=False):
    with enter_scope(CommandScope(command, is_pipeline)), create_atomic_directory(Path("out")) as staging:
        for name in names:
            (staging / name).write_text(f"{command}\n")


@contextmanager
def manage_directory(command):
    with enter_scope(CommandScope(command)):
        register_managed_directory(Path("out"))
        yield


def add_file(command, name, text="new"):
    with manage_directory(command):
        write_lines(Path("out", name), [text])


def write_user_files(directory, names):
    Path(directory).mkdir(exist_ok=True)
    for name in names:
        Path(directory, name).write_text("user\n")


def list_names(directory="out"):
    return {path.name for path in Path(directory).glob("[!.]*")}


def test_name_collision_with_another_command_is_refused():
    publish_files("train", MODEL_FILES)
    before = read_tree(".")
    with pytest.raises(UserError, match=r"out/classes\.txt: was written by train"):
        publish_files("make-decoding-graph", GRAPH_FILES)
    assert read_tree(".") == before


def test_two_commands_share_a_directory():
    publish_files("make-sets", ["utt2spk", "text"])
    publish_files("finish-feats", ["feats.ark", "cmvn.ark"])
    publish_files("finish-feats", ["feats.ark"])
    assert list_names() == {"utt2spk", "text", "feats.ark"}
    with enter_scope(CommandScope("make-sets")):
        remove_managed_files(Path("out"))
    publish_files("finish-feats", ["cmvn.ark"])
    assert list_names() == {"cmvn.ark"}


def test_only_the_pipeline_switches_between_alternative_commands():
    publish_files("train", MODEL_FILES)
    with pytest.raises(UserError, match="written by train"):
        publish_files("select-model", MODEL_FILES)
    publish_files("select-model", MODEL_FILES, is_pipeline=True)
    assert read_file_lines("out/model.json") == ["select-model"]


def test_scores_are_removed_with_their_model_only():
    publish_files("train", MODEL_FILES)
    add_file("evaluate", "decoder.json")
    publish_files("finish-feats", ["feats.ark"])
    assert "decoder.json" in list_names()
    publish_files("train", MODEL_FILES)
    assert list_names() == {*MODEL_FILES, "feats.ark"}


def test_managed_directory_keeps_files_of_users_and_other_commands():
    write_user_files("out", ["classes.txt"])
    add_file("score-words", "wer.json", "old")
    add_file("score-words", "wer.json")
    add_file("evaluate", "classes.txt", "user")
    for command, name in ("evaluate", "classes.txt"), ("rescore-words", "wer.json"):
        with pytest.raises(UserError, match=f"out/{name}: was"):
            add_file(command, name, "other")
    assert read_file_lines("out/classes.txt") == ["user"] and read_file_lines("out/wer.json") == ["new"]


def test_unlisted_file_is_recognised_by_its_prefix():
    write_user_files("out", ["report.md"])
    with enter_scope(CommandScope("report")):
        with pytest.raises(UserError, match="not written by sslkd"):
            register_files_by_signature(Path("out"), {"report.md": (b"# Results",)})
        Path("out/report.md").write_text("# Results of exp\n")
        register_files_by_signature(Path("out"), {"report.md": (b"# Results",)})
        write_lines(Path("out/report.md"), ["new"])
    assert read_file_lines("out/report.md") == ["new"]


def test_named_output_does_not_replace_a_model_file(cli):
    publish_files("train", MODEL_FILES)
    feats = write_table("x", {"a": np.ones((1, 1), np.float32)})
    assert "written by train" in cli.expect_error("copy-feats", feats, "ark:out/weights.npz")
    assert read_file_lines("out/weights.npz") == ["train"]


def test_user_file_with_the_name_of_a_description_is_kept(cli):
    write_user_files(".", ["y.ark.json"])
    feats = write_table("x", {"a": np.ones((1, 1), np.float32)}, {"note": 1})
    assert "y.ark.json" in cli.expect_error("copy-feats", feats, "ark:y.ark")
    assert read_file_lines("y.ark.json") == ["user"]


@pytest.mark.parametrize(
    ("names", "command"),
    [
        (MODEL_FILES, "train"),
        (MODEL_FILES, "select-model"),
        (GRAPH_FILES, "make-decoding-graph"),
        (["gmm.npz", "classes.txt"], "train-gmm"),
        (["hlda.npz", "final.mat", "classes.txt"], "estimate-hlda"),
        (["ali.ark", "ali.scp", "classes.txt", "phones.text"], "make-ali"),
        (["ali.ark", "ali.scp", "feats.scp", "missing_words.txt"], "align"),
        (["feats.ark", "feats.scp", "cmvn.ark"], "finish-feats"),
        (["feats.ark", "feats.scp", "labelled.scp", "config.json"], "store-states"),
        (["feats.1.ark", "feats.1.scp", "feats.scp"], "merge-shards --stem=feats"),
        (["feats.scp", "utt2spk", "wav.scp", "summary.json"], "split"),
        (["feats.scp", "utt2spk"], "draw-audio"),
        (["feats.scp", "words.ctm", "summary.json"], "select-hypotheses"),
        (["wav.scp", "segments", "recording1.wav"], "prepare-folder"),
        (["wav.scp", "utt2spk", "spk2utt"], "prepare-timit"),
    ],
)
def test_manifest_without_commands_identifies_the_writer(names, command):
    write_user_files("out", [*names, "notes.txt"])
    Path("out", MANIFEST).write_text("".join(f"{name}\n" for name in names))
    other_command = "train-gmm" if command == "train" else "finish-feats" if "model.json" in names else "train"
    with pytest.raises(UserError, match="was written by"):
        publish_files(other_command, names[:1])
    publish_files(other_command, ["other.txt"])
    publish_files(command, names[:1])
    assert list_names() == {names[0], "notes.txt", "other.txt"}


def test_manifest_without_commands_lets_evaluate_replace_its_class_table():
    write_user_files("out", ["scores.json", "classes.txt"])
    Path("out", MANIFEST).write_text("scores.json\n")
    add_file("evaluate", "scores.json")
    add_file("evaluate", "classes.txt")
    assert read_file_lines("out/classes.txt") == read_file_lines("out/scores.json") == ["new"]


def test_user_partial_directory_is_kept():
    write_user_files("out.partial", ["notes.txt", "classes.txt"])
    publish_files("make-decoding-graph", GRAPH_FILES)
    assert list_names() == set(GRAPH_FILES) and list_names("out.partial") == {"notes.txt", "classes.txt"}


def test_merge_shards_keeps_user_files_and_other_stems(cli):
    write_user_files("out.partial", ["notes.txt", ".notes.tmp"])
    for stem, job_count in ("post", 2), ("lat", 1), ("post", 1):
        for job in range(1, job_count + 1):
            write_table(f"out.partial/{stem}.{job}", {f"{stem}{job}": np.ones((1, 1), np.float32)})
        cli("merge-shards", f"--nj={job_count}", f"--stem={stem}", "out")
    assert [list(read_table(f"scp:out/{stem}.scp")) for stem in ("post", "lat")] == [["post1"], ["lat1"]]
    assert "post.2.ark" not in list_names()
    write_table("out.partial/post.1", {"a": np.ones((1, 1), np.float32)})
    remove_shards(Path("out"), "post")
    assert {path.name for path in Path("out.partial").iterdir()} == {"notes.txt", ".notes.tmp"}


def test_decode_phones_keeps_other_and_edited_textgrids(cli):
    posteriors = np.eye(2, dtype=np.float32).repeat(5, axis=0)
    for key in "first", "second", "first":
        cli("decode-phones", "--textgrids=out", write_table(key, {key: posteriors}))
    assert list_names() == {"first.TextGrid", "second.TextGrid"}
    write_user_files("out", ["second.TextGrid"])
    assert "was edited" in cli.expect_error("decode-phones", "--textgrids=out", "scp:second.scp")


def test_copied_directory_can_be_written_again():
    publish_files("prepare-folder", ["text"])
    shutil.move("out", "original")
    shutil.copytree("original", "out", copy_function=shutil.copyfile)
    publish_files("prepare-folder", ["utt2spk"])
    assert list_names() == {"utt2spk"}


def test_train_refuses_before_training_and_keeps_a_user_partial_directory(cli):
    make_frames(Path("data"), utterances=4)
    command = ["train", "--role=baseline", "--feats=scp:data/feats.scp", "--ali=scp:data/ali.scp", "--num-classes=4"]
    command += [*TINY_TRAIN, "--epochs=1"]
    write_user_files("project", ["classes.txt"])
    assert "project/classes.txt" in cli.expect_error(*command, "--checkpoint-seconds=0", "project")
    assert not Path("project.partial").exists()
    write_user_files("out.partial", ["classes.txt", "notes.txt"])
    cli(*command, "out")
    assert list_names() == set(MODEL_FILES) and read_file_lines("out.partial/classes.txt") == ["user"]
    assert "is an input" in cli.expect_error(*command, "--init=out", "out")
