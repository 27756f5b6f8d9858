"""Pipeline runs of the word-level methods and of HLDA."""

import json
import shutil
from pathlib import Path

from sslkd.report.selftraining import compute_wer_recoveries
from sslkd.scoring.error_rate import count_errors, read_transcripts
from tests.support import TINY_RUN, read_file_lines, read_keys, read_results


def test_self_training_improves_a_weak_seed(cli, data):
    (data / "test/utt2episode").write_text("".join(f"{key} <e{key[-1]}>\n" for key in read_keys(data / "test/utt2spk")))
    flags = ["--budgets=50", "--methods=selftrain", "--set=selftrain.rounds=1", "--set=recogniser.epochs=1"]
    flags += ["--set=recogniser_mmi.epochs=0.1", "--set=round.epochs=10", "--set=round_mmi.epochs=2"]
    cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags)
    scores, rows = read_results(Path("exp")), json.loads(Path("exp/results.json").read_text())
    test_rows = [row for row in rows if (row["budget"], row["set"], row["metric"]) == (50, "test", "wer")]
    seed_wers = [row["value"] for row in test_rows if row["system"] == "selftrain-seed" or row.get("variant") == "seed"]
    for system in ("selftrain", "selftrain-mmi"):
        assert scores[50, system, "test", "wer"] < min(seed_wers) / 2
    assert any(row.get("hours_selected") for row in rows) and (100, "selftrain-seed", "test", "wer") in scores
    assert "&lt;e0&gt;" in Path("exp/report.html").read_text()

    shutil.move("exp/50/selftrain", "model")
    shutil.rmtree("exp")
    audio_paths = {key: Path(path) for key, path in map(str.split, read_file_lines(data / "test/wav.scp"))}
    cli("recognize", "--format=txt", "model", *audio_paths.values())
    hypotheses = {key: Path("recognized", f"{path.stem}.txt").read_text().split() for key, path in audio_paths.items()}
    assert count_errors(read_transcripts(str(data / "test/text")), hypotheses).rate < min(seed_wers) / 2


def test_an_empty_selection_keeps_the_previous_models(cli, data):
    shutil.rmtree(data / "test")
    flags = ["--methods=selftrain", "--set=selftrain.rounds=1", "--set=train.epochs=1", "--set=search.word_penalty=100"]
    assert "no hypothesis was selected" in cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags).err
    for system, previous_system in (("selftrain", "selftrain-seed"), ("selftrain-mmi", "selftrain-mmi-seed")):
        weights = [Path("exp/100", name, "weights.npz").read_bytes() for name in (system, previous_system)]
        assert weights[0] == weights[1]


def test_prior_scale_reaches_decoding_alignment_and_mmi(cli, data):
    flags = "--methods=selftrain", "--set=search.prior_scale=0.8"
    script = cli("run", "--data=data", "--exp=exp", "--dry-run", *flags).out.splitlines()
    for marker in ("sslkd decode-words", "sslkd make-targets", "--mmi="):
        assert {"--prior-scale=0.8" in line for line in script if marker in line} == {True}


def test_hlda_and_the_cohort_model(cli, data):
    clean_text = (data / "lm_text.txt").read_text()
    dev_lines = [line.split(maxsplit=1)[1] for line in read_file_lines(data / "dev/text")]
    (data / "lm_text.txt").write_text(clean_text + "".join(f"{line.title()}.\n" for line in dev_lines))
    flags = ["--budgets=50", "--methods=hlda,cohort-lm", "--set=hlda.passes=1", "--set=hlda.dimension=8"]
    stderr = cli("run", "--data=data", "--exp=exp", *TINY_RUN, *flags, "--set=hlda.splice=1").err
    assert "lm_text.txt: holds 6 of the 6 transcripts" in stderr
    assert Path("exp/50/lm/text.txt").read_text() == clean_text
    scores = read_results(Path("exp"))
    for system in ("selftrain-seed", "ngram", "cohort-lm"):
        assert scores[50, system, "test", "wer"] < 25
    for system in ("lda", "hlda", "semi-hlda"):
        assert scores[50, system, "test", "frame_accuracy"] > 85 and Path("exp/50", system, "test.post.scp").exists()


def test_dry_runs_and_input_checks_of_word_level_methods(cli, data):
    def format_script(*flags):
        return cli("run", "--data=data", "--exp=exp", "--budgets=25", "--dry-run", *flags).out

    combined_script = format_script("--methods=distill,selftrain", "--nj=2", "--set=train.temperature=2")
    assert (
        "student-lexicon/targets/post.scp" in combined_script
        and combined_script.count("sslkd make-decoding-graph") == 2
    )
    text_readers = [
        line for line in format_script("--methods=selftrain,cohort-lm").splitlines() if "lm_text.txt" in line
    ]
    assert [line.split()[1] for line in text_readers] == ["filter-lm-text"] * 2
    assert [("--train=" in line, "exp/25/lm/" in line) for line in text_readers] == [(True, True), (False, False)]
    # Nothing at a budget reads the labels or the transcripts of all the training set.
    assert not any(
        "sets/train/ali" in line or "train/text" in line for line in combined_script.splitlines() if "exp/25/" in line
    )
    (data / "lm_text.txt").rename(data / "lm.arpa")
    user_lm_script = format_script(
        "--methods=selftrain", "--set=selftrain.lattices=ark:l.txt", "--set=selftrain.word_table=words.txt"
    )
    assert user_lm_script.count("sslkd make-decoding-graph") == 1 and "filter-lm-text" not in user_lm_script
    assert "train-lm" not in user_lm_script and "kaldi.scp" in next(
        line for line in user_lm_script.splitlines() if "select-hyp" in line
    )
    assert "lm_text.txt: is missing" in cli.expect_error("run", "--data=data", "--exp=exp", "--methods=cohort-lm")
    (data / "dev/text").unlink()
    assert "dev/text: is missing" in cli.expect_error("run", "--data=data", "--exp=exp", "--methods=selftrain")


def test_wer_recovery_and_ratio_match_the_paper():
    wers = [("selftrain-seed", 3, 51.2), ("selftrain", 3, 38.7), ("selftrain-seed", 100, 30.1)]
    rows = [
        {"system": name, "budget": budget, "set": "dev", "metric": "wer", "value": wer} for name, budget, wer in wers
    ]
    metrics = {row["metric"]: round(row["value"], 2) for row in compute_wer_recoveries(rows, 100)}
    assert metrics == {"wer_recovery": 59.24, "wer_ratio": 1.29}
