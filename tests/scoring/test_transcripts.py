"""CER, the scores of CTC systems, and their report."""

import json
from math import log
from pathlib import Path

import pytest

from sslkd.data.ctc_units import CtcUnits
from sslkd.decode.ctc_options import CTC_VOCABULARY_FILE

REFERENCES = {"a-1": "The cat [laughs] sat.", "b-1": "A zebu, a gnu!", "b-2": "the end"}
# Utterance b-2 has no word. Of the unknown words, zebu is correct and gnu is not.
CTM = """b-1 1 0.0 0.1 a 0.9
b-1 1 0.1 0.1 zebu 0.6
b-1 1 0.3 0.1 new 0.3
b-1 1 0.2 0.1 a 0.9
a-1 1 0.0 0.1 the 0.9
a-1 1 0.1 0.1 cat 0.9
a-1 1 0.2 0.1 sat 0.9
"""


@pytest.fixture
def model(cli):
    for directory in ("dev", "model"):
        Path(directory).mkdir()
    Path("dev/text").write_text("".join(f"{key} {text}\n" for key, text in REFERENCES.items()))
    Path("dev/utt2spk").write_text("".join(f"{key} {key[0]}\n" for key in REFERENCES))
    Path("dev.ctm").write_text(CTM)
    CtcUnits.from_transcripts(REFERENCES.values()).write(Path("model"))
    Path("model", CTC_VOCABULARY_FILE).write_text("the\ncat\nsat\na\nend\n")


def score_hypotheses(cli, path, output_directory="scores"):
    cli("score-ctc", "--dev=dev", f"--dev-hyp={path}", "--model=model", output_directory)
    return {row["metric"]: row for row in json.loads(Path(output_directory, "wer.json").read_text())}


def test_cer_equals_kaldi_on_characters(cli, kaldi):
    for name, text in {"ref": "thé cat sat", "hyp": "the catsat on"}.items():
        Path(name).write_text(f"u {text}\n")
        Path(f"{name}.characters").write_text(f"u {' '.join(text.replace(' ', '_'))}\n")
    expected = kaldi("compute-wer --text ark:ref.characters ark:hyp.characters").splitlines()[0]
    word_output = cli("compute-wer", "ref", "hyp").out
    assert cli("compute-wer", "--cer", "ref", "hyp").out == f"{word_output}{expected.replace('WER', 'CER')}\n"


def test_scores_of_a_ctm(cli, model):
    rows = score_hypotheses(cli, "dev.ctm")
    assert rows["wer"]["speakers"] == {"a": [0, 3], "b": [3, 6]} and rows["wer"]["value"] == pytest.approx(100 / 3)
    assert rows["cer"]["value"] == pytest.approx(100 * (3 + 7) / (11 + 12 + 7))
    assert (rows["wer"]["unknown_words"], rows["wer"]["unknown_word_errors"]) == (2, 1)
    log_likelihood, prior_log_likelihood = 5 * log(0.9) + log(0.6) + log(0.7), 6 * log(6 / 7) + log(1 / 7)
    assert rows["nce"]["value"] == pytest.approx(1 - log_likelihood / prior_log_likelihood)
    examples = [(example["reference"], example["hypothesis"]) for example in rows["wer"]["examples"]]
    assert examples == [("the cat sat", "the cat sat"), ("a zebu a gnu", "a zebu a new"), ("the end", "")]


def test_text_and_empty_hypotheses(cli, model):
    rows = score_hypotheses(cli, "dev/text")
    assert {metric: row["value"] for metric, row in rows.items()} == {"wer": 0, "cer": 0}
    Path("empty.ctm").touch()
    assert score_hypotheses(cli, "empty.ctm")["cer"]["value"] == 100


def test_hypotheses_of_another_set_are_refused(cli, model):
    Path("other.ctm").write_text("c-1 1 0 1 the 0.5\n")
    error = cli.expect_error("score-ctc", "--dev=dev", "--dev-hyp=other.ctm", "model")
    assert "other.ctm: has no utterance of dev/text" in error


def test_report_without_frame_labels(cli, model):
    for name in ("dev/text", "dev/utt2spk", "dev.ctm"):
        Path(name).write_text(Path(name).read_text().replace("b-1", "b<img>"))
    summaries = {"sets/dev": {"labelled_minutes": 1}, "100/labelled": {"labelled_minutes": 9}}
    summaries["100/rounds/ctc-teacher-round-1/selection"] = {"hours_selected": 1.75}
    for name, summary in summaries.items():
        Path("exp", name).mkdir(parents=True)
        Path("exp", name, "summary.json").write_text(json.dumps(summary))
    Path("empty.ctm").touch()
    for system, path in {"ctc-seed": "empty.ctm", "ctc-teacher-round-1": "dev.ctm", "ctc-teacher": "dev.ctm"}.items():
        score_hypotheses(cli, path, f"exp/100/{system}")
    output = cli("report", "--skip-missing", "exp", *Path("exp").glob("100/*/wer.json"), "absent/wer.json").out
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "100% ctc-teacher round-1 33.33 33.33 0.51 22.22 50.00 1.75" in lines
    assert "25 hypothesis a zebu a new" in lines and "ctc-teacher beat its ctc-seed: -66.67 points of dev WER" in output
    rows = [row for row in json.loads(Path("exp/results.json").read_text()) if row["metric"] == "cer"]
    assert [(row["system"], row.get("variant"), row["interval"][1]) for row in rows] == [
        ("ctc-seed", None, 100),
        ("ctc-teacher", None, pytest.approx(100 * 10 / 19, abs=0.01)),
        ("ctc-teacher", "round-1", pytest.approx(100 * 10 / 19, abs=0.01)),
    ]
    page = Path("exp/report.html").read_text()
    assert "b&lt;img&gt;" in page and "<img>" not in page and "Reliability" in page
