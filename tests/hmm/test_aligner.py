"""Alignment of transcripts with punctuation and unknown words, and of long recordings."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.hmm import best_path, chunks, training
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.search import TranscriptGraph, align_features, align_scores
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.hmm.training import train_on_transcripts
from sslkd.io.records import INTEGERS
from tests.support import read_file_lines, read_table, write_table

CLASSES = ClassTable(("sil", "a", "b", "c", "d", "e", "f"))
WORDS = {"ab": [1, 2], "cd": [3, 4], "ef": [5, 6], "ad": [1, 4], "cf": [3, 6], "eb": [5, 2]}


def synthesize_utterance(words, random):
    """Return features, each frame's class, and each frame's word index (-1 in silence)."""
    phones = [0, *(phone for word in words for phone in WORDS[word]), 0]
    durations = random.integers(5, 10, len(phones))
    labels = np.repeat(phones, durations)
    feats = (5 * np.eye(len(CLASSES))[labels] + random.normal(size=(len(labels), len(CLASSES)))).astype(np.float32)
    return feats, labels, np.repeat([-1, *np.repeat(np.arange(len(words)), 2), -1], durations)


def encode_words(words):
    return [[WORDS[word]] for word in words]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(best_path, "MAX_BACKPOINTERS", 0)
    monkeypatch.setattr(best_path, "WINDOW_FRAMES", 120)


@pytest.fixture
def lexicon():
    CLASSES.write(Path("classes.txt"))
    Path("lexicon.txt").write_text("".join(f"{word} {' '.join(word)}\n" for word in WORDS))


def test_every_transcript_has_punctuation_and_an_unknown_word(cli, lexicon):
    random = np.random.default_rng(0)
    sentences = {f"u{index:02}": random.choice(list(WORDS), 6).tolist() for index in range(40)}
    utterances = {key: synthesize_utterance(words, random) for key, words in sentences.items()}
    feats = write_table("feats", {key: utterance[0] for key, utterance in utterances.items()})
    with open("text", "w") as stream:
        for key, words in sentences.items():
            print(key, '"{}, {} zorblat - {}-{} {}."'.format(*words[:2], *words[3:]).title(), file=stream)
    cli("train-gmm", "--gaussians=1", "--iterations=10", "--classes=classes.txt", "--text=text", feats, "gmm")
    cli("align", "gmm", feats, "text", "ali")
    alignments = read_table("scp:ali/ali.scp", INTEGERS)
    expected = np.concatenate([np.where(indices == 2, -1, labels) for _, labels, indices in utterances.values()])
    actual = np.concatenate([alignments[key] for key in utterances])
    assert (actual == expected).mean() > 0.9 and (actual[expected == -1] == -1).mean() > 0.8
    assert read_file_lines("ali/missing_words.txt") == ["Zorblat 40"]
    for key, *phones in map(str.split, read_file_lines("ali/phones.text")):
        assert "".join(phones).replace("sil", "") == "".join(sentences[key][:2] + sentences[key][3:])
    Path("text").write_text("u00 s ih t a_ ab\n")
    assert "--units" in cli.expect_error("align", "gmm", feats, "text", "other")


@pytest.mark.parametrize("min_frames", [1, 3])
def test_windowed_search_finds_the_exact_path(request, min_frames):
    random, topology = np.random.default_rng(min_frames), MinimumDurationTopology(min_frames)
    words = random.choice(list(WORDS), 80)
    scores = synthesize_utterance(words, random)[0]
    graph = TranscriptGraph.from_pronunciations([[[2, 2, 5], *word] for word in encode_words(words)], 0)
    expected = align_scores(scores, graph, topology)
    request.getfixturevalue("small_windows")
    assert len(scores) > best_path.WINDOW_FRAMES
    assert align_scores(scores, graph, topology).tolist() == expected.tolist()
    # With the minimum number of frames, exactly one path has the right length.
    phones = [phone for word in words for phone in WORDS[word]]
    assert align_scores(scores[: min_frames * 160], graph, topology).tolist() == np.repeat(phones, min_frames).tolist()
    assert align_scores(scores[: min_frames * 160 - 1], graph, topology) is None


@pytest.mark.parametrize("seed", range(3))
def test_windows_that_stall_fall_back_to_exact_search(request, monkeypatch, seed):
    random, topology = np.random.default_rng(seed), MinimumDurationTopology(3)
    words = random.choice(list(WORDS), 80)
    scores = synthesize_utterance(words, random)[0]
    # As in a weak model, one class fits all frames better than their own classes do.
    scores[:, 1] = random.normal(5.5, 0.01, len(scores))
    graph = TranscriptGraph.from_pronunciations([[[2, 2, 5], *word] for word in encode_words(words)], 0)
    expected = align_scores(scores, graph, topology)
    request.getfixturevalue("small_windows")
    monkeypatch.setattr(best_path, "MAX_WINDOW_DRIFT", 1)
    assert align_scores(scores, graph, topology).tolist() == expected.tolist()
    monkeypatch.setattr(best_path, "MAX_WINDOW_DRIFT", np.inf)
    assert (align_scores(scores, graph, topology) == expected).mean() < 0.9


def test_long_recording_joins_training(small_windows, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SHORT_FRAMES", 300)
    monkeypatch.setattr(chunks, "CHUNK_FRAMES", 100)
    monkeypatch.setattr(training, "_SEED_UTTERANCE_ENDS", 0)
    random = np.random.default_rng(0)
    sentences = [random.choice(list(WORDS), word_count) for word_count in [3] * 20 + [200]]
    synthesized = [synthesize_utterance(words, random) for words in sentences]
    utterances = [(feats, encode_words(words)) for (feats, _, _), words in zip(synthesized, sentences, strict=True)]
    model, _ = train_on_transcripts(utterances, CLASSES, 0, GmmOptions(gaussians=1, iterations=9))
    assert model.segment_counts[1:].sum() == 2 * 260
    feats, graph = utterances[-1][0], TranscriptGraph.from_pronunciations(utterances[-1][1], 0)
    states, likelihood = align_features(model, feats, graph)
    assert (states // 3 == synthesized[-1][1]).mean() > 0.9
    monkeypatch.undo()
    assert likelihood == pytest.approx(align_features(model, feats, graph)[1])


def test_posteriors_are_aligned_around_an_unknown_word(cli, lexicon):
    labels = np.repeat([1, 2, 3, 4, 5, 6], 4)
    probabilities = (0.93 * np.eye(7)[labels] + 0.01).astype(np.float32)
    posteriors = write_table("post", {"u": np.log(probabilities)})
    Path("text").write_text("u Ab, zorblat ef.\n")
    cli("align-posteriors", "--classes=classes.txt", posteriors, "text", "ark:ali.ark")
    assert read_table("ark:ali.ark", INTEGERS)["u"].tolist() == np.repeat([1, 2, -1, -1, 5, 6], 4).tolist()
    Path("words.ctm").write_text("u 1 0 0.08 ab 1\nu 1 0.08 0.08 zorblat 1\nu 1 0.16 0.09 ef 1\n")
    cli("make-targets", "--classes=classes.txt", posteriors, "words.ctm", "ark:targets.ark")
    targets = np.exp(read_table("ark:targets.ark")["u"])
    assert targets[8:16] == pytest.approx(probabilities[8:16], abs=1e-5) and targets[0, 1] == pytest.approx(1)
