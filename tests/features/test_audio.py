"""compute-mfcc on different audio formats, pipes, channels and segments."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support import SAMPLE_RATE, read_table, synthesize_tones

SAMPLES = synthesize_tones("abcd", [12000] * 4, np.random.default_rng(0))


@pytest.fixture
def compute_mfcc(cli):
    soundfile.write("reference.wav", SAMPLES, SAMPLE_RATE)

    def run_command(entry, *flags, expect_error=False):
        Path("wav.scp").write_text(f"u {entry}\n")
        arguments = ("compute-mfcc", "--dither=0", *flags, "scp:wav.scp", "ark:out.ark")
        if expect_error:
            return cli.expect_error(*arguments)
        cli(*arguments)
        return np.concatenate(list(read_table("ark:out.ark").values()))

    return run_command


@pytest.mark.parametrize(
    ("file_format", "subtype"), [("FLAC", "PCM_16"), ("NIST", "PCM_16"), ("WAV", "PCM_24"), ("WAV", "FLOAT")]
)
def test_lossless_formats_are_on_the_16_bit_scale(compute_mfcc, file_format, subtype):
    soundfile.write(
        "other", SAMPLES / 32768 if subtype == "FLOAT" else SAMPLES, SAMPLE_RATE, subtype, format=file_format
    )
    np.testing.assert_allclose(compute_mfcc("other"), compute_mfcc("reference.wav"), atol=1e-3)


def test_opus_is_on_the_16_bit_scale(compute_mfcc):
    soundfile.write("a.opus", SAMPLES, SAMPLE_RATE, "OPUS", format="OGG")
    assert np.abs(compute_mfcc("a.opus") - compute_mfcc("reference.wav"))[:, 0].mean() < 0.2


@pytest.mark.parametrize("length", [0, 1000, 0x7FFFF000, 0xFFFFFFFF])
def test_piped_wav_with_a_wrong_declared_length_is_read(compute_mfcc, length):
    content = bytearray(Path("reference.wav").read_bytes())
    content[4:8] = content[40:44] = length.to_bytes(4, "little")
    Path("wrong_length.wav").write_bytes(content)
    np.testing.assert_array_equal(compute_mfcc("cat wrong_length.wav |"), compute_mfcc("reference.wav"))


@pytest.mark.parametrize(("file_format", "subtype"), [("WAV", None), ("NIST", None), ("FLAC", None), ("OGG", "OPUS")])
def test_truncated_files_are_rejected(compute_mfcc, file_format, subtype):
    soundfile.write("truncated", SAMPLES, SAMPLE_RATE, subtype, format=file_format)
    Path("truncated").write_bytes(Path("truncated").read_bytes()[: Path("truncated").stat().st_size * 3 // 4])
    assert "'u' (truncated)" in compute_mfcc("truncated", expect_error=True)


def test_missing_file_non_audio_file_and_failed_command_are_errors(compute_mfcc):
    assert "(missing.wav): No such file" in compute_mfcc("missing.wav", expect_error=True)
    assert "not readable as audio" in compute_mfcc("wav.scp", expect_error=True)
    assert "status 7" in compute_mfcc("cat reference.wav; exit 7 |", expect_error=True)


def test_stereo_requires_the_channel_option(compute_mfcc):
    soundfile.write("stereo.wav", np.column_stack([SAMPLES[::-1], SAMPLES]), SAMPLE_RATE)
    assert "--channel" in compute_mfcc("stereo.wav", expect_error=True)
    np.testing.assert_array_equal(compute_mfcc("stereo.wav", "--channel=1"), compute_mfcc("reference.wav"))


def test_sample_rate_mismatch_reports_both_rates(compute_mfcc):
    soundfile.write("8khz.wav", SAMPLES, 8000)
    assert "8000 Hz" in (message := compute_mfcc("8khz.wav", expect_error=True)) and "16000 Hz" in message


def test_segments_match_kaldi(cli, compute_mfcc, kaldi):
    Path("segments").write_text("s1 u 0.12347 0.9\ns2 u 1.5 -1\ns3 u 2.5 3.2\n")
    actual = compute_mfcc("reference.wav", "--segments=segments")
    np.testing.assert_array_equal(actual, compute_mfcc("cat reference.wav |", "--segments=segments"))
    kaldi("extract-segments scp:wav.scp segments ark,scp:cut.ark,cut.scp")
    for table in ("ark:cut.ark", "scp:cut.scp"):
        cli("compute-mfcc", "--dither=0", table, "ark:k.ark")
        np.testing.assert_array_equal(actual, np.concatenate(list(read_table("ark:k.ark").values())))


@pytest.mark.parametrize("line", ["s u 2 1", "s u 5 6", "s u 1 9", "s u -1 1", "s u 1,5 2", "s other 0 1", "s u 1"])
def test_invalid_segment_error_has_the_line_number(compute_mfcc, line):
    Path("segments").write_text(f"good u 0 1\n{line}\n")
    assert "segments:2" in compute_mfcc("reference.wav", "--segments=segments", expect_error=True)


def test_unreadable_and_short_entries_are_skipped_and_counted(cli, compute_mfcc):
    soundfile.write("short.wav", SAMPLES[:399], SAMPLE_RATE)
    Path("wav.scp").write_text("a missing.wav\nb short.wav\nc reference.wav\n")
    assert "skipped 2" in cli("compute-mfcc", "scp,p:wav.scp", "ark:out.ark").err
    assert list(read_table("ark:out.ark")) == ["c"]
    assert "nothing to write" in compute_mfcc("short.wav", expect_error=True)
