"""Which transcripts prepare-folder gives to which audio."""

import math
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.data.datadir import DataDir
from sslkd.data.intervals import Interval
from sslkd.data.lexicon import read_text
from sslkd.data.timed_transcript import TimedTranscript, write_tiers
from sslkd.data.transcript_files import read_text_transcript
from tests.support import SAMPLE_RATE, synthesize_tones

ANA = [(0.5, 2, "Nya anak-anak, [laughs]"), (6, 7.5, "iya madah")]
BEN = [(1.5, 3, "enda lama agi")]
TRANSLATION = [(start, end, "some other words") for start, end, _ in ANA]


def write_recording(name="talk", tiers=None, suffix=".TextGrid"):
    """Twelve seconds, with sound up to 3 s, from 6 to 7.5 s and from 10 to 11 s."""
    Path("corpus").mkdir(exist_ok=True)
    lengths = [int(seconds * SAMPLE_RATE) for seconds in (0.5, 2.5, 3, 1.5, 2.5, 1, 1)]
    samples = synthesize_tones("sil a sil b sil c sil".split(), lengths, np.random.default_rng(0))
    soundfile.write(audio_path := Path(f"corpus/{name}.wav"), samples, SAMPLE_RATE)
    if tiers:
        write_tiers(audio_path.with_suffix(suffix), tiers, 12, audio_path)


def prepare_sentences(cli, *options):
    cli("prepare-folder", *options, "corpus", "data")
    segments = DataDir(Path("data/train")).segments
    transcripts = read_text(Path("data/train/text"))
    return sorted((segments[key].start, segments[key].end, " ".join(words)) for key, words in transcripts.items())


def write_recognized(phrases, suffix, base_path=None):
    words = [Interval(start, end, "wrong") for start, end, _ in phrases]
    phrases = [Interval(*phrase) for phrase in phrases]
    transcript = TimedTranscript("talk", words, 12, [0.5] * len(words), Path("corpus/talk.wav"), phrases)
    transcript.write(Path(f"corpus/talk{suffix}"), "sslkd ", base_path)


def test_text_files_and_language_files_are_imported(cli):
    for name in ("one", "two", "words", "three"):
        write_recording(name)
    Path("corpus/ONE.TXT").write_text("Nya anak.\r\n\r\nIya\tmadah\r\n", "utf-8-sig")
    Path("corpus/two.lab").write_text("enda lama")
    Path("corpus/two.txt").write_text("notes")
    Path("corpus/words.txt").write_text("agi")
    Path("corpus/LM_text.txt").write_text("other text\n")
    assert [text for *_, text in prepare_sentences(cli)] == ["Nya anak. Iya madah", "agi", "enda lama"]
    log = cli("prepare-folder", "corpus", "data").err
    assert "whole recording: ONE.TXT, two.lab, words.txt" in log and "untranscribed speech: three.wav" in log
    cli("validate-data-dir", "data")
    assert len(DataDir(Path("data/train")).segments) == 6 and not Path("data/train/phones.ctm").exists()
    assert Path("data/lm_text.txt").read_text() == "other text\n" and not Path("data/words.txt").exists()
    Path("corpus/LM_text.txt").unlink()
    cli("prepare-folder", "corpus", "data")
    assert not Path("data/lm_text.txt").exists()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "0 29595 He may go.", [(0, math.inf, "He may go.")]),
        ("a.txt", "1990 2000 were years", [(0, math.inf, "1990 2000 were years")]),
        ("a_1.txt", "a_1 he may", [(0, math.inf, "he may")]),
        ("a.lab", "0 120000 sil\n120000 250000 sh", []),
        ("a.txt", "\n", []),
        ("a.txt", "0,5\t2,0\the may\n\\\t100\t900\n3.0\t4.0\tgo now", [(0.5, 2, "he may"), (3, 4, "go now")]),
        (
            "a.srt",
            "1\n00:00:01,000 --> 00:00:03,000\n<i>he may</i>\n7\n\n2\n00:00:02.5 --> 01:00:04,000 X1:2\ngo now",
            [(1, 3, "he may 7"), (3, 3604, "go now")],
        ),
    ],
)
def test_text_formats(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [sentence[:3] for sentence in read_text_transcript(tmp_path / name)] == expected


@pytest.mark.parametrize("suffix", [".TextGrid", ".eaf"])
@pytest.mark.parametrize(
    "names",
    [
        ("Ana", "Ben", "translation"),
        ("tx@Ana", "tx@Ben", "ft@Ana"),
        ("Ana - sentences", "Ben - sentences", "Ana - words"),
        ("Ana_phrase-txt", "Ben_phrase-txt", "Ana_phrase-gls-en"),
        ("Ana transcription", "Ben transcription", "English"),
    ],
)
def test_each_speakers_tier_is_read_and_other_speech_is_unlabelled(cli, names, suffix):
    write_recording(tiers=dict(zip(names[::-1], (TRANSLATION, BEN, ANA), strict=True)), suffix=suffix)
    assert prepare_sentences(cli) == sorted(ANA + BEN)
    directory = DataDir(Path("data/train"))
    assert sorted(directory.speakers.values()) == ["Ana", "Ana", "Ben", "talk"]
    assert 9.5 < directory.segments[max(directory.segments)].start < 10


def test_parallel_tiers_need_the_tier_option(cli):
    write_recording(tiers={"Malay": TRANSLATION, "Iban": ANA, "Ben": BEN})
    assert "either 'Malay' or 'Iban'" in cli.expect_error("prepare-folder", "corpus", "data")
    assert prepare_sentences(cli, "--tier=iban,Ben") == sorted(ANA + BEN)
    write_recording(tiers={"Free Translation": TRANSLATION})
    assert "no recording has labels" in cli.expect_error("prepare-folder", "corpus", "data")


def test_words_are_joined_and_a_phone_tier_takes_precedence(cli):
    words = [(0.5, 1, "nya"), (1, 1.1, "sp"), (1.1, 2, "anak"), (6, 7, "iya")]
    write_recording(tiers={"words": words, "phones": [(0.5, 0.6, "n")]})
    cli("prepare-folder", "corpus", "data")
    assert not Path("data/train/text").exists()
    assert prepare_sentences(cli, "--tier=words") == [(0.5, 2, "nya anak"), (6, 7, "iya")]


@pytest.mark.parametrize("suffix", [".TextGrid", ".eaf", ".srt"])
def test_corrected_output_of_recognize_is_input(cli, suffix):
    write_recording()
    write_recognized([ANA[0], (6, 7.5, "wrong")], suffix)
    assert prepare_sentences(cli) == [ANA[0], (6, 7.5, "wrong")]
    Path("corpus/talk.txt").write_text("something else")
    assert "different transcripts" in cli.expect_error("prepare-folder", "corpus", "data")


def test_unreviewed_phrases_of_recognize_are_not_transcripts(cli):
    write_recording(tiers={"Ana": ANA[:1]})
    write_recognized([(0.5, 2, "edited twice"), ANA[1], (10, 11, "wrong")], ".TextGrid", Path("corpus/talk.TextGrid"))
    assert prepare_sentences(cli) == ANA
    write_recognized([ANA[0], *((start, start + 1, "wrong") for start in range(3, 8))], ".TextGrid")
    assert prepare_sentences(cli) == ANA[:1]
    assert len(prepare_sentences(cli, "--tier=sslkd phrases")) > 1
