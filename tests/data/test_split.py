"""Held-out dev sets and label budgets."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.io.atomic import write_lines
from tests.support import read_keys, write_table


def make_sets(cli, speaker_count, utterance_count, is_labelled=lambda key: True, prefixes=("",)):
    originals = {
        f"{prefix}s{s}-{u}": f"s{s}-{u}"
        for prefix in prefixes
        for s in range(speaker_count)
        for u in range(utterance_count)
    }
    write_lines(Path("d/train/utt2spk"), (f"{key} {key.rpartition('-')[0]}" for key in originals))
    write_lines(Path("d/train/utt2uniq"), map(" ".join, originals.items()))
    write_lines(Path("d/train/text"), (f"{key} words" for key in originals))
    write_table("f/train/feats", dict.fromkeys(originals, np.zeros((600, 1), np.float32)))
    write_table("a/train/ali", {key: np.zeros(600, np.int32) for key in originals if is_labelled(key)})
    cli("make-sets", "d", "f", "a", "sets")
    return set(read_keys("sets/train/feats.scp")), set(read_keys("sets/dev/feats.scp"))


def get_speakers(utterances):
    return {key.split("-")[-2] for key in utterances}


def test_dev_is_held_out_by_speaker_with_its_copies(cli):
    train, dev = make_sets(cli, 10, 6, prefixes=("", "sp0.9-"))
    assert len(dev) == 6 and len(train) == 108 and not get_speakers(train) & get_speakers(dev)
    assert not any(key.startswith("sp") for key in dev)


def test_dev_is_held_out_by_utterance_when_speakers_are_few(cli):
    train, dev = make_sets(cli, 2, 50, is_labelled=lambda key: int(key.split("-")[1]) < 15)
    assert len(dev) == 3 and len(train) == 97 and not train & dev and set(read_keys("sets/dev/ali.scp")) == dev


def test_budgets_nest_keep_copies_together_and_leak_no_labels(cli):
    train, _ = make_sets(cli, 10, 20, is_labelled=lambda key: int(key[-1]) % 2, prefixes=("", "sp0.9-"))
    labelled_keys = {}
    for budget, seed in (("0.1", 0), ("10", 0), ("50", 0), ("100", 0), ("10", 1)):
        cli("split", f"--budget={budget}", f"--seed={seed}", "sets/train", "out")
        labelled_keys[budget, seed] = labelled = set(read_keys("out/labelled/ali.scp"))
        assert (
            labelled == set(read_keys("out/labelled/feats.scp")) == train - set(read_keys("out/unlabelled/feats.scp"))
        )
        assert {f"sp0.9-{key}" for key in labelled if key[1] != "p"} == {key for key in labelled if key[1] == "p"}
        assert not {"ali.scp", "text", "phones.text"} & {path.name for path in Path("out/unlabelled").iterdir()}
    assert [len(labelled_keys[budget, 0]) for budget in ("0.1", "10", "50", "100")] == [2, 18, 90, 180]
    assert (
        labelled_keys["0.1", 0] < labelled_keys["10", 0] < labelled_keys["50", 0]
        and labelled_keys["10", 0] != labelled_keys["10", 1]
    )


@pytest.mark.parametrize("budget", ["0", "101", "ten", "1e1", "-5", "../x"])
def test_invalid_budget_is_rejected(cli, budget):
    assert "not a budget" in cli.expect_error("split", f"--budget={budget}", "a", "b")
