"""Feature values, repeatedst Kaldi's binaries."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from tests.support import SAMPLE_RATE, SHARED, read_table, synthesize_tones


@pytest.fixture(autouse=True)
def audio_files(cli):
    rng = np.random.default_rng(0)
    waveforms = {
        "a-1": synthesize_tones("abcd", [20011] * 4, rng) + 700,
        "a-2": synthesize_tones("d", [700], rng),
        "b-1": synthesize_tones("ca", [3000] * 2, rng),
    }
    for key, samples in waveforms.items():
        soundfile.write(f"{key}.wav", (samples * np.linspace(0.2, 1, len(samples))).astype(np.int16), SAMPLE_RATE)
    Path("wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in waveforms))
    Path("utt2spk").write_text("".join(f"{key} {key[0]}\n" for key in waveforms))
    Path("spk2utt").write_text("a a-1 a-2\nb b-1\n")


def assert_close(actual_rspecifier="ark:actual.ark", expected_rspecifier="ark:expected.ark", atol=0.01, rtol=0):
    actual, expected = read_table(actual_rspecifier), read_table(expected_rspecifier)
    assert list(actual) == list(expected)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=atol, rtol=rtol)


COMMON_OPTIONS = [
    "",
    "--snip-edges=false",
    "--snip-edges=false --frame-length=5 --frame-shift=20.1 --num-mel-bins=13",
    "--use-energy=true --raw-energy=false --window-type=hamming --energy-floor=3e9",
    "--use-energy=false --htk-compat=true --window-type=blackman",
    "--use-energy=true --htk-compat=true --window-type=sine",
    "--num-mel-bins=40 --low-freq=40 --high-freq=-200 --window-type=hanning",
    "--remove-dc-offset=false --preemphasis-coefficient=0 --window-type=rectangular",
    "--round-to-power-of-two=false --frame-length=20 --subtract-mean=true",
    "--vtln-warp=0.9",
    "--vtln-warp=1.15",
    "--sample-frequency=8000 --allow-downsample=true",
    "--sample-frequency=22050 --allow-upsample=true --high-freq=7000",
]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(kind, flags) for kind in ("mfcc", "fbank") for flags in COMMON_OPTIONS]
    + [
        ("mfcc", "--num-ceps=20 --cepstral-lifter=0"),
        ("fbank", "--use-power=false"),
        ("fbank", "--use-log-fbank=false"),
    ],
)
def test_spectral_options_match_kaldi(cli, kaldi, kind, flags):
    cli(f"compute-{kind}", "--dither=0", *flags.split(), "scp:wav.scp", "ark:actual.ark")
    kaldi(f"compute-{kind}-feats --dither=0 {flags} scp:wav.scp ark:expected.ark")
    assert_close(rtol=1e-3 if "log-fbank" in flags else 0)


def test_real_speech_and_digital_silence_match_kaldi(cli, kaldi):
    soundfile.write("zeros.wav", np.zeros(2000, np.int16), SAMPLE_RATE)
    for path in sorted(SHARED.glob("timit-sample/*/si*.wav")):
        soundfile.write(f"real-{path.stem}.wav", *soundfile.read(path, dtype="int16"))
    Path("wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in Path().glob("[rz]*.wav")))
    cli("compute-mfcc", "--dither=0", "scp:wav.scp", "ark:actual.ark")
    kaldi("compute-mfcc-feats --dither=0 scp:wav.scp ark:expected.ark")
    assert_close()


def test_dither_matches_kaldi_level_and_is_deterministic(cli, kaldi):
    soundfile.write("a-1.wav", np.zeros(20 * SAMPLE_RATE, np.int16), SAMPLE_RATE)
    for name in ("actual", "repeated"):
        cli("compute-fbank", "scp:wav.scp", f"ark:{name}.ark")
    kaldi("compute-fbank-feats scp:wav.scp ark:expected.ark")
    assert_close(expected_rspecifier="ark:repeated.ark", atol=0)
    actual, expected = (read_table(f"ark:{name}.ark")["a-1"] for name in ("actual", "expected"))
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.1)


def test_config_files_and_option_spellings(cli, kaldi):
    Path("mfcc.conf").write_text(
        "# comment\r\n--use-energy=false   # why\r\n\r\n--num_ceps=9\r\n--dither=0\r\n", "utf-8-sig"
    )
    cli(
        "compute-mfcc",
        "--num-ceps",
        "11",
        "--config",
        "mfcc.conf",
        "--snip_edges",
        "false",
        "--htk-compat",
        "scp:wav.scp",
        "ark:actual.ark",
    )
    kaldi(
        "compute-mfcc-feats --dither=0 --use-energy=false --num-ceps=11 --snip-edges=false --htk-compat "
        "scp:wav.scp ark:expected.ark"
    )
    assert_close()
    Path("mfcc.conf").write_text("--num-cep=9\n")
    assert "num_ceps" in cli.expect_error("compute-mfcc", "--config=mfcc.conf", "scp:wav.scp", "ark:actual.ark")


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("add-deltas", "scp:m.scp"),
        ("add-deltas", "--delta-order=3 --delta-window=1 scp:m.scp"),
        ("splice-feats", "--left-context=3 --right-context=1 scp:m.scp"),
        ("compute-cmvn-stats", "--spk2utt=ark:spk2utt scp:m.scp"),
        ("apply-cmvn", "--utt2spk=ark:utt2spk --norm-vars=true ark:cmvn.ark scp:m.scp"),
        ("apply-cmvn", "global.stats scp:m.scp"),
    ],
)
def test_feature_commands_match_kaldi(cli, kaldi, program, arguments):
    cli("compute-mfcc", "scp:wav.scp", "ark,scp:m.ark,m.scp")
    cli("compute-cmvn-stats", "--utt2spk=utt2spk", "scp:m.scp", "ark:cmvn.ark")
    cli("compute-cmvn-stats", "scp:m.scp", "global.stats")
    cli(program, *arguments.split(), "ark:actual.ark")
    kaldi(f"{program} {arguments} ark:expected.ark")
    assert_close(atol=1e-4, rtol=1e-5)


def test_finish_feats_matches_the_kaldi_pipeline(cli, kaldi):
    cli("compute-mfcc", "scp:wav.scp", "ark,scp:m.ark,m.scp")
    cli("finish-feats", "--computed=scp:m.scp", "--splice=1", ".", "done")
    kaldi(
        "compute-cmvn-stats --spk2utt=ark:spk2utt scp:m.scp ark:- |"
        "apply-cmvn --norm-vars --utt2spk=ark:utt2spk ark:- scp:m.scp ark:- |"
        "add-deltas ark:- ark:- | splice-feats --left-context=1 --right-context=1 ark:- ark:expected.ark"
    )
    assert_close("scp:done/feats.scp", atol=1e-3)
    assert Table("scp:done/feats.scp", MATRIX).description["layout"] == {"deltas": 2, "splice": 1, "cepstra": 13}


def test_precomputed_features_use_their_cmvn_scp_and_get_no_deltas(cli, kaldi):
    kaldi("compute-fbank-feats scp:wav.scp ark:- | copy-feats --compress ark:- ark,scp:f.ark,feats.scp")
    kaldi("sed 's/ a-2//' spk2utt | compute-cmvn-stats --spk2utt=ark:- scp:feats.scp ark,scp:c.ark,cmvn.scp")
    cli("finish-feats", ".", "done")
    kaldi("apply-cmvn --norm-vars --utt2spk=ark:utt2spk scp:cmvn.scp scp:feats.scp ark:expected.ark")
    assert_close("scp:done/feats.scp", atol=1e-3)
    assert Table("scp:done/feats.scp", MATRIX).description["layout"]["cepstra"] == 0
