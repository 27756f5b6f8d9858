"""The audio of CTC self-training rounds, early stopping, and the selection of decoded transcripts."""

from pathlib import Path

import pytest

from sslkd.io.atomic import write_json, write_lines
from sslkd.io.textfile import read_values
from sslkd.methods.selftrain.ctc_rounds import RoundHistory
from tests.support import read_keys


@pytest.fixture
def audio(cli):
    """20 utterances of 36 s, which is 0.01 hours."""
    for name, value in ("utt2spk", "speaker"), ("utt2dur", 36), ("wav.scp", "a.wav"), ("text", "secret"):
        write_lines(Path("audio", name), (f"u{index:02} {value}" for index in range(20)))
    write_lines(Path("feats.scp"), (f"u{index:02} feats.ark:{index}" for index in range(16)))


def draw_rounds(cli, dev_cers, *flags):
    """Run a round's first step after each of `dev_cers`, and return each round's utterances and the history."""
    samples, models, directories = [], [], []
    for index, dev_cer in enumerate(dev_cers):
        models.append(Path(f"model{index}"))
        write_json(models[-1] / "ctc_decoder.json", {"dev_wer": 9, "dev_cer": dev_cer})
        history_flags = [*(f"--model={path}" for path in models), *(f"--round-audio={path}" for path in directories)]
        directories.append(Path(f"round{index + 1}"))
        cli("draw-ctc-audio", "--feats=feats.scp", *flags, *history_flags, "audio", directories[-1])
        samples.append(set(read_keys(directories[-1] / "utt2spk")))
    return samples, RoundHistory(models, directories[:-1])


@pytest.mark.parametrize(("patience", "round_count", "best_index"), [(1, 2, 1), (2, 3, 1), (0, 5, 4)])
def test_rounds_stop_and_later_models_are_ignored(cli, audio, patience, round_count, best_index):
    samples, history = draw_rounds(cli, [30, 25, 25, 26, 10], f"--patience={patience}")
    assert list(map(len, samples)) == [16] * round_count + [0] * (5 - round_count)
    assert history.find_best_model() == Path(f"model{best_index}")
    assert not Path("round1/text").exists()


def test_each_round_gets_its_own_part_of_a_large_corpus(cli, audio):
    (first, second), _ = draw_rounds(cli, [30, 20], "--max-hours=0.055")
    assert len(first) == len(second) == 5 and first != second
    assert set(read_keys("round2/feats.scp")) == second


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"u00": 0.8, "u02": 0.6}),
        (["--min-confidence=0.9", "--min-share=0.2", "--weight-power=2"], {"u00": 0.64}),
        (["--min-confidence=0", "--weight-power=0"], {"u00": 1, "u01": 1, "u02": 1}),
    ],
)
def test_selection_uses_duration_weighted_confidence(cli, audio, flags, expected):
    lines = ["u00 1 3 1 b 0.2", "u00 1 0 3 a 1", "u01 1 0 1 c 0.3", "u02 1 0 0 d 0.6", "transcribed 1 0 1 e 1"]
    write_lines(Path("words.ctm"), lines)
    write_lines(Path("labelled.scp"), ["transcribed labelled.ark:1"])
    cli("select-transcripts", *flags, "--feats=feats.scp", "--labelled=labelled.scp", "words.ctm", "audio", "out")
    assert {key: float(value) for key, value in read_values(Path("out/utt2weight")).items()} == expected
    assert read_keys("out/text") == list(expected) and read_values(Path("out/text"))["u00"] == "a b"
    assert read_keys("out/feats.scp") == ["transcribed", *expected]
