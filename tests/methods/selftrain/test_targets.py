"""Alignment by a network's posteriors, and selection by a model that had no hypothesis to train on."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.data.labels import FrameTiming
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import write_lattices
from sslkd.io.records import INTEGERS
from sslkd.io.shards import Shard
from tests.support import read_file_lines, read_table, write_table


@pytest.mark.parametrize(("prior_scale", "middle_label"), [(0, 1), (1, 2)])
def test_prior_scale_moves_a_boundary(cli, prior_scale, middle_label):
    ClassTable(("sil", "a", "b")).write(Path("classes.txt"))
    Path("lexicon.txt").write_text("ab a b\n")
    Path("text").write_text("u ab\n")
    Path("words.ctm").write_text("u 1 0.00 0.09 ab 1\n")
    Path("priors.vec").write_text("[ 0.3 0.6 0.1 ]\n")
    probs = np.array([[0.01, 0.98, 0.01], [0.01, 0.59, 0.4], [0.01, 0.01, 0.98]], np.float32).repeat(3, axis=0)
    table = write_table("post", {"u": np.log(probs)})
    flags = "--classes=classes.txt", "--priors=priors.vec", f"--prior-scale={prior_scale}"
    cli("align-posteriors", *flags, table, "text", "ark:ali.ark")
    cli("make-targets", *flags, table, "words.ctm", "ark:targets.ark")
    expected = [1] * 3 + [middle_label] * 3 + [2] * 3
    assert read_table("ark:ali.ark", INTEGERS)["u"].tolist() == expected
    assert read_table("ark:targets.ark")["u"].argmax(axis=1).tolist() == expected


def test_dev_hypotheses_without_words_select_nothing(cli):
    lattices = {}
    for word_id, name in enumerate(("dev", "audio")):
        Path(name).mkdir()
        Path(name, "text").write_text(f"{name} a\n")
        Path(name, "utt2spk").write_text(f"{name} speaker\n")
        lattices[name] = Lattice(*np.array([[0], [1], [word_id]]), np.ones(1), np.ones(1), np.array([0, 20]))
    write_lattices(lattices.items(), ["<eps>", "a"], FrameTiming(), "ark:lat.ark", Shard())
    assert "selects nothing" in cli("train-confidence", "--dev=dev", "--lattices=ark:lat.ark", "model").err
    cli("select-hypotheses", "model/confidence.npz", "ark:lat.ark", "audio", "selection")
    assert read_file_lines("selection/text") == [] and read_file_lines("selection/utt2conf") == ["audio 0.500 0.500"]
