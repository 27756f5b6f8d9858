"""Pipelines that read Kaldi's features, GMM and alignments, and whose posteriors Kaldi decodes."""

import json
from pathlib import Path

import numpy as np

from tests.support import ROOT, TINY_RUN, read_file_lines, read_table


def test_wer_on_kaldi_alignments_matches_kaldi_decoding(cli, kaldi, data):
    kaldi(f"{ROOT}/egs/kaldi_mono/run.sh data kaldi 6 30 || cat kaldi/log >&2")
    directories = ["--kaldi-ali-dir=kaldi/mono_ali", "--kaldi-graph-dir=kaldi/graph"]
    cli("run", "--data=kaldi/data", "--exp=exp <b>", *directories, *TINY_RUN, "--nj=2")
    exp = Path("exp <b>")
    assert (
        len(read_file_lines(exp / "100/student/classes.txt")) == 15
        and "exp &lt;b&gt;" in (exp / "report.html").read_text()
    )
    rows = {(row["system"], row["set"]): row for row in json.loads((exp / "results.json").read_text())}
    assert len(rows) == 6 and all(row["metric"] == "wer" and row["value"] < 30 for row in rows.values())

    row = rows["student", "test"]
    cli(
        "dump-posteriors",
        "--output=loglikes",
        exp / "100/student",
        f"scp:{exp}/feats/test/feats.scp",
        "ark:loglikes.ark",
    )
    kaldi(
        "latgen-faster-mapped --beam=13 --lattice-beam=6 --acoustic-scale=0.1 --allow-partial "
        "kaldi/mono_ali/final.mdl kaldi/graph/HCLG.fst ark:loglikes.ark ark:- | "
        f"lattice-scale --inv-acoustic-scale={row['lm_weight']} ark:- ark:- | "
        f"lattice-add-penalty --word-ins-penalty={row['insertion_penalty']} ark:- ark:- | "
        "lattice-best-path ark:- ark,t:- | "
        "awk 'NR == FNR { word[$2] = $1; next } { for (i = 2; i <= NF; i++) $i = word[$i]; print }' "
        "kaldi/graph/words.txt - >hyp"
    )
    assert read_file_lines("hyp") == read_file_lines(exp / "100/student/test.words.hyp")
    assert kaldi("compute-wer --text ark:data/test/text ark:hyp").splitlines()[0] == row["summary"]


def test_subsampled_posteriors_from_nnet3_compute_are_imported(cli, kaldi, finished):
    """The teacher is an untrained nnet3 network with 30 ms frames."""
    Path("nnet.config").write_text(
        "input-node name=input dim=39\n"
        "component name=affine type=AffineComponent input-dim=39 output-dim=5\n"
        "component-node name=affine component=affine input=input\n"
        "component name=softmax type=LogSoftmaxComponent dim=5\n"
        "component-node name=softmax component=softmax input=affine\n"
        "output-node name=output input=softmax\n"
    )
    feats = f"scp:{finished.exp}/feats/train/feats.scp"
    kaldi(f"nnet3-init nnet.config final.raw && nnet3-compute --use-gpu=no final.raw {feats} ark:every.ark")
    pipe = f"ark:nnet3-compute --use-gpu=no --frame-subsampling-factor=3 final.raw {feats} ark:- |"
    cli("run", "--data", finished.data, "--exp=exp", *TINY_RUN, "--teacher-posteriors", pipe, "--stop-stage=6")
    actual, expected = read_table("scp:exp/post/post.scp"), read_table("ark:every.ark")
    for key, rows in expected.items():
        assert len(actual[key]) == len(rows)
        np.testing.assert_allclose(actual[key][::3], rows[::3], atol=1e-4)
    assert Path("exp/100/student/model.json").exists()
