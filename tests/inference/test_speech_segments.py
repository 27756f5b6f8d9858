"""Segmentation of audio files for recognition."""

import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
from scipy.signal import lfilter

from sslkd.inference.speech_segments import SpeechRecording, compute_step_powers, find_speech_spans
from tests.support import SAMPLE_RATE

STEP_SAMPLES = SAMPLE_RATE // 100


def synthesize_syllables(seconds):
    """A tone whose level varies by 14 dB, four times a second."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    return 3000 * (1.5 + np.sin(2 * np.pi * 4 * times)) * np.sin(2 * np.pi * 500 * times)


def find_spans(samples):
    return find_speech_spans(compute_step_powers(samples.reshape(-1, STEP_SAMPLES)))


@pytest.mark.parametrize("pole", [0, 0.99])
def test_stationary_noise_has_no_span(pole):
    noise = lfilter([1], [1, -pole], np.random.default_rng(0).normal(0, 300, 20 * SAMPLE_RATE))
    assert find_spans(noise) == []
    assert find_spans(np.pad(noise[: 3 * SAMPLE_RATE], 2 * SAMPLE_RATE)) == []


def test_continuous_speech_is_cut_only_at_its_pause():
    speech = synthesize_syllables(11)
    first_span, second_span = find_spans(
        np.concatenate([speech, np.zeros(SAMPLE_RATE // 2), speech[: 6 * SAMPLE_RATE]])
    )
    assert first_span[0] == 0 and 11 < first_span[1] <= second_span[0] < 11.5 and second_span[1] == 17.5


def test_spans_extend_over_speech_that_noise_may_mask():
    samples = np.pad(synthesize_syllables(2), 4 * SAMPLE_RATE)
    noise = np.random.default_rng(0).normal(size=len(samples))
    np.testing.assert_allclose(find_spans(samples + noise), [(3.75, 6.25)], atol=0.05)
    np.testing.assert_allclose(find_spans(samples + 500 * noise), [(2.75, 7.25)], atol=0.05)


def test_segments_equal_slices_of_the_resampled_file(tmp_path):
    samples = np.tile(np.pad(synthesize_syllables(7), (0, 30 * SAMPLE_RATE)), 3) / 32768
    soundfile.write(tmp_path / "talk.wav", np.column_stack([0 * samples, samples]), 22050, "FLOAT")
    recording = SpeechRecording.scan(tmp_path / "talk.wav", 1, SAMPLE_RATE)
    expected = soxr.resample(samples.astype(np.float32), 22050, SAMPLE_RATE)
    assert len(recording.spans) == 3 and recording.duration == pytest.approx(len(samples) / 22050, abs=1e-3)
    for (start, end), segment in zip(recording.spans, recording.iterate_segments(), strict=True):
        np.testing.assert_allclose(segment, expected[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)], atol=1e-5)


def test_memory_is_far_below_the_size_of_the_samples(tmp_path):
    samples = np.tile(np.pad(synthesize_syllables(5), (0, 5 * SAMPLE_RATE)).astype(np.int16), 90)
    soundfile.write(tmp_path / "talk.wav", samples, SAMPLE_RATE)
    tracemalloc.start()
    segment_count = sum(1 for _ in SpeechRecording.scan(tmp_path / "talk.wav", -1, SAMPLE_RATE).iterate_segments())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert segment_count == 90 and peak_bytes < samples.nbytes / 2
