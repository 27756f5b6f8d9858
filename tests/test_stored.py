"""Parts of an experiment on synthetic tones, as each format version stored them. They are never written again."""

import shutil
from pathlib import Path

import pytest

from sslkd.io.records import INTEGERS
from tests.support import ROOT, read_file_lines, read_table


def test_version_1_experiment_opens(cli):
    shutil.copytree(ROOT / "tests/stored/1", ".", dirs_exist_ok=True)
    ((key, posteriors),), transcripts = read_table("ark:post.ark").items(), read_file_lines("set/text")
    cli("dump-posteriors", "model", "ark:feats.ark", "ark:new.ark")
    assert read_table("ark:new.ark")[key] == pytest.approx(posteriors, abs=1e-3)
    expected_phones = "".join(transcripts[0].split()[1:])
    phones = cli("decode-phones", "--decoder=model/decoder.json", "ark:post.ark").out.split()[2:-1]
    assert "".join(phones) == expected_phones
    cli("classify-frames", "hlda", "ark:feats.ark", "ark:hlda.ark")
    cli("align", "--units=words", "gmm", "ark:feats.ark", "set/text", "ali")
    for labels in (read_table("ark:hlda.ark")[key].argmax(axis=1), read_table("scp:ali/ali.scp", INTEGERS)[key]):
        assert (labels == posteriors.argmax(axis=1)).mean() > 0.85
    cli("decode-words", "graph", "ark:post.ark", "ark:new.ark")
    for lattices in ("ark:lat.ark", "ark:new.ark"):
        assert cli("list-words", "--config=model/scales.json", lattices).out.splitlines() == transcripts
    cli("select-hypotheses", "--select=none", "confidence.npz", "ark:lat.ark", "set", "chosen")
    cli("rescore-words", "--dev=set", "--lattices=ark:lat.ark", "--cohort-lm=cohort.npz", "lm.arpa", "rescored")
    assert read_file_lines(Path("chosen/text")) == read_file_lines(Path("rescored/dev.words.hyp")) == transcripts


@pytest.mark.parametrize("system", ["ctc-teacher", "ctc-student"])
def test_version_2_ctc_model_gives_its_stored_words(cli, system):
    shutil.copytree(ROOT / "tests/stored/2", ".", dirs_exist_ok=True)
    cli("recognize", "--format=txt", "--output=out", system, "tones.wav")
    assert read_file_lines("out/tones.txt") == read_file_lines(f"{system}.txt")
