"""Word times, confidences and sentences, on synthetic cepstra whose true boundaries are known."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.hmm import recordings
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.recordings import AlignmentFailure, RecordingAligner, Utterance, split_into_sentences
from sslkd.io.audio import open_recording
from sslkd.io.specifiers import Location

UNITS = "abcdefghijkl"
OPTIONS = GmmOptions(gaussians=1, iterations=3)
# Cepstra [class, dimension], with silence last.
MEANS = np.vstack([np.random.default_rng(0).normal(0, 1.5, (len(UNITS), 13)), -8 * np.eye(13)[0]])


def synthesize_utterance(word_count, random):
    """Return an utterance and its words' times [word, 2]. Frames blend the classes that overlap them."""
    labels, words, times = [-1] * 200, [], []
    for index in range(word_count):
        phones, start = random.choice(len(UNITS), random.integers(2, 6), replace=False), len(labels)
        labels += np.repeat(phones, random.integers(50, 110, len(phones))).tolist()
        words.append([[UNITS[phone] for phone in phones]])
        times.append([start / 1000, len(labels) / 1000])
        labels += [-1] * 300 * (index % 8 == 7 or index == word_count - 1)
    means = MEANS[labels[: len(labels) // 10 * 10]].reshape(-1, 10, 13).mean(axis=1)
    return Utterance((means + random.normal(size=means.shape)).astype(np.float32), "speaker", words), np.array(times)


@pytest.fixture(scope="module")
def corpus():
    random = np.random.default_rng(1)
    utterances, times = zip(*(synthesize_utterance(6, random) for _ in range(20)), strict=True)
    return RecordingAligner.train(utterances, OPTIONS), utterances, times


def test_stored_aligner_gives_boundaries_between_frames(cli, corpus):
    aligner, utterances, times = corpus
    aligner.write(Path("model"))
    results = RecordingAligner.read(Path("model")).align_utterances(utterances)
    actual = np.array([word[:2] for result in results for word in result.words])
    assert abs(actual - np.concatenate(times)).mean() < 0.012
    assert (abs(actual - actual.round(2)) > 0.001).mean() > 0.3
    assert [[phone.unit for phone in word.phones] for word in results[0].words] == [w for (w,) in utterances[0].words]


def test_wrong_transcript_and_wrong_word_score_lowest(corpus):
    aligner, utterances, _ = corpus
    first, second, third, *others = utterances
    wrong_word = second._replace(words=[*second.words[:2], third.words[0], *second.words[3:]])
    unknown_words = third._replace(words=[*third.words[:2], [], [["z"]], *third.words[4:]])
    too_short = first._replace(feats=first.feats[:20])
    *results, failure = aligner.align_utterances(
        [first._replace(words=third.words), wrong_word, unknown_words, *others, too_short]
    )
    assert np.argmin([result.score for result in results]) == 0
    assert np.argmin([word.confidence for word in results[1].words]) == 2
    assert [bool(word.phones) for word in results[2].words] == [True, True, False, False, True, True]
    assert isinstance(failure, AlignmentFailure) and "too short" in failure.reason


def test_long_recording_with_passages_missing_from_text_and_audio(corpus):
    random = np.random.default_rng(2)
    (feats, speaker, words), times = synthesize_utterance(320, random)
    unspoken = synthesize_utterance(600, random)[0].words
    transcript = [*words[:80], *words[144:240], *unspoken, *words[240:]]
    expected = np.vstack([times[:80], times[144:240], np.full((600, 2), np.nan), times[240:]])
    (result,) = corpus[0].align_utterances([Utterance(feats, speaker, transcript)])
    actual = np.array([word[:2] if word else [np.nan] * 2 for word in result.words])
    assert np.isclose(actual, expected, atol=0.05, equal_nan=True).all(axis=1).mean() > 0.98
    sentences = split_into_sentences(result, len(feats) / 100, max_seconds=10)
    indices = [index for sentence in sentences for index in sentence.word_indices]
    assert indices == np.flatnonzero(np.isfinite(actual[:, 0])).tolist()
    assert all(end - start <= 10 and not start < times[110, 0] < end for start, end, _ in sentences)
    (failure,) = corpus[0].align_utterances([Utterance(feats, speaker, unspoken[:20])])
    assert "not found" in failure.reason


def test_training_on_one_long_recording():
    utterance, times = synthesize_utterance(230, np.random.default_rng(3))
    (result,) = RecordingAligner.train([utterance], OPTIONS).align_utterances([utterance])
    assert (abs(np.array([word[:2] for word in result.words]) - times) < 0.05).mean() > 0.95


def test_features_in_blocks_equal_those_of_the_mean_channel(cli, monkeypatch):
    channels = np.random.default_rng(0).normal(0, 0.1, (55_000, 2))
    soundfile.write("stereo.wav", channels, 16000)
    soundfile.write("mono.wav", channels.mean(axis=1), 16000)
    with open_recording(Location("mono.wav")) as mono, open_recording(Location("stereo.wav")) as stereo:
        expected = recordings.compute_aligner_features(mono, start=0.2)
        monkeypatch.setattr(recordings, "_BLOCK_SECONDS", 1)
        actual = recordings.compute_aligner_features(stereo, start=0.2)
    assert actual.shape == expected.shape == (324, 13)
    assert np.flatnonzero(abs(actual - expected).max(axis=1) > 0.5).tolist() == [99, 100, 199, 200]
