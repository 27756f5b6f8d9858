"""Confidence models, hypothesis selection and confidence weighting."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from sslkd.data.classes import ClassTable
from sslkd.data.labels import FrameTiming
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import write_lattices
from sslkd.io.shards import Shard
from sslkd.io.textfile import read_json
from sslkd.methods.selftrain.classifier import Classifier
from sslkd.methods.selftrain.options import SelfTrainingOptions
from sslkd.scoring.calibration import compute_normalized_cross_entropy
from tests.support import read_keys, read_table, write_table


def test_nce_matches_hand_computed_value():
    nce = compute_normalized_cross_entropy(np.array([0.9, 0.8, 0.6, 0.3]), np.array([1, 1, 1, 0]))
    assert nce == pytest.approx(0.4683, 1e-3)
    assert compute_normalized_cross_entropy(np.array([0.9]), np.array([True])) is None


def fit_and_predict(features, labels, hidden_size):
    return Classifier.fit(features, labels, hidden_size, []).predict_probabilities(features)


def test_glm_matches_sklearn_logistic_regression():
    features = np.random.default_rng(0).normal(size=(600, 2))
    labels = features[:, 0] + np.random.default_rng(1).logistic(size=600) > 0
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    expected = LogisticRegression(alpha=4).fit(standardized, labels).predict_proba(standardized)[:, 1]
    assert fit_and_predict(features, labels, 0) == pytest.approx(expected, abs=2e-3)


def test_hidden_layer_learns_a_nonlinear_boundary():
    features = np.random.default_rng(0).normal(size=(600, 2))
    labels = abs(features[:, 0]) < 0.7
    assert compute_normalized_cross_entropy(fit_and_predict(features, labels, 0), labels) < 0.05
    assert compute_normalized_cross_entropy(fit_and_predict(features, labels, 3), labels) > 0.5


def test_selection_keeps_unambiguous_hypotheses(cli):
    """In odd-numbered utterances, each word has a close competitor, which is usually the reference word."""
    generator, lattices = np.random.default_rng(0), {}
    for set_name in ("dev", "test"):
        Path(set_name).mkdir()
        files = {"text": "", "utt2spk": "", "utt2episode": ""}
        for index in range(80):
            key, states, is_ambiguous = f"{set_name}{index:02}", np.arange(6).repeat(2), index % 2
            graph_costs = np.full(12, 9.0 if index % 8 == 0 else 2.0)
            costs = np.tile([0, 0.1 if is_ambiguous else 20], 6) * generator.uniform(0.5, 1, 12)
            lattices[key] = Lattice(states, states + 1, np.tile([1, 2], 6), graph_costs, costs, np.arange(7) * 20)
            reference = generator.choice(["B", "A"], 6, p=[0.8, 0.2] if is_ambiguous else [0.03, 0.97])
            files["text"] += f"{key} {' '.join(reference)}\n"
            files["utt2spk"] += f"{key} s{index % 5}\n"
            files["utt2episode"] += f"{key} e{index % 8}\n"
        for file_name, text in files.items():
            Path(set_name, file_name).write_text(text)
    write_lattices(lattices.items(), ["<eps>", "a", "b"], FrameTiming(), "ark:lat.ark", Shard())
    train_command = "train-confidence", "--dev=dev", "--lattices=ark:lat.ark", "out"
    select_command = "select-hypotheses", "out/confidence.npz", "ark:lat.ark", "test", "selection"
    cli(*train_command, "--test=test", "--top-n=2", "--without=lattice")
    assert [row["set"] for row in read_json(Path("out/nce.json")) if row["value"] > 0.35] == ["dev", "test"]
    all_keys = read_keys("test/text")
    unambiguous_keys = all_keys[::2]
    for kind, expected in (("explicit", unambiguous_keys), ("implicit", unambiguous_keys), ("none", all_keys)):
        cli(*select_command, f"--select={kind}")
        assert read_keys("selection/text") == expected
    cli(*select_command, "--drop-episodes=0.13")
    assert read_keys("selection/text") == [key for key in unambiguous_keys if int(key[-2:]) % 8]
    cli(*train_command, "--second=ark:lat.ark")
    assert "specify --second" in cli.expect_error(*select_command)


def test_targets_interpolate_labels_and_posteriors_by_confidence(cli):
    ClassTable(("sil", "a", "b")).write(Path("classes.txt"))
    Path("lexicon.txt").write_text("ab a b\n")
    Path("words.ctm").write_text("u 1 0.00 0.07 ab 0.75\n")
    probs = np.full((6, 3), 1 / 3, np.float32)
    table = write_table("post", {"u": np.log(probs), "silent": np.log(probs)})
    cli("make-targets", "--classes=classes.txt", table, "words.ctm", "ark:targets.ark")
    targets = read_table("ark:targets.ark")
    assert np.exp(targets["u"]) == pytest.approx(probs / 4 + 0.75 * np.eye(3)[[1, 1, 1, 2, 2, 2]])
    assert np.exp(targets["silent"]) == pytest.approx(probs)


def test_strategy_determines_audio_fractions_and_selection():
    doubling, incremental = SelfTrainingOptions("doubling", 4), SelfTrainingOptions("incremental", 4)
    assert doubling.audio_fractions == [0.125, 0.25, 0.5, 1] and not doubling.uses_selection
    assert incremental.audio_fractions == [0.25, 0.25, 1, 1] and incremental.uses_selection
