"""Which labels prepare-folder gives to which audio."""

import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.data.annotations import Labels
from sslkd.data.intervals import Interval
from sslkd.data.phone_check import check_phone_labels
from sslkd.data.textgrid import write_textgrid
from sslkd.data.timed_transcript import TimedTranscript
from sslkd.errors import UserError
from tests.support import SAMPLE_RATE, SSLKD, read_file_lines

NOISE = np.random.default_rng(0).normal(0, 0.1, 4 * SAMPLE_RATE)
FIRST, SECOND = [(0.5, 1, "a"), (1, 1.5, "b")], [(2, 2.5, "c"), (2.5, 3, "d")]


def write_recording(name="talk", tiers=None, samples=NOISE, subtype=None):
    Path("corpus").mkdir(exist_ok=True)
    soundfile.write(f"corpus/{name}.wav", samples, SAMPLE_RATE, subtype)
    if tiers:
        write_textgrid(Path(f"corpus/{name}.TextGrid"), tiers, 4)


def prepare_labels(cli, *options):
    cli("prepare-folder", *options, "corpus", "data")
    rows = map(str.split, read_file_lines("data/train/phones.ctm"))
    return [(float(start), float(start) + float(duration), symbol) for _, _, start, duration, symbol in rows]


def check_symbols(tier_name, text, is_explicit):
    intervals = [Interval(index, index + 1, symbol) for index, symbol in enumerate(text.split())]
    check_phone_labels({Path("a.TextGrid"): Labels(tier_name, intervals)}, is_explicit)


@pytest.mark.parametrize(
    "symbols",
    [
        "h# sh iy hv ae dcl d y er tcl t epi kcl k ax-h pau",
        "sil DH_B AH0_E K_B AE1_I T_E spn <noise>",
        "t͡ʃʰ a\u02d0˥˩ ŋ͡m kʷ\u02bc ẽ t_s ⁿd",
        "t_h tS_h a: @ r\\ {I",
        "zh ang1 x iao3 m ing2 sh i4 l ao3 h e2",
    ],
)
def test_phone_sets_are_accepted(symbols):
    check_symbols("transcription", symbols, is_explicit=False)
    with pytest.raises(UserError):
        check_symbols("words", symbols, is_explicit=False)


@pytest.mark.parametrize("tier_name", ["transcription", "phones"])
@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    "symbols",
    ["it_was_a_tree sil good_morning", "the cat sat on a mat", "я иду домой сейчас", "我 喜欢 猫", "ð_ə_k_æ_t s_æ_t"],
)
def test_words_and_sentences_are_rejected(tier_name, symbols, is_explicit):
    with pytest.raises(UserError, match=f"a.TextGrid: the tier '{tier_name}' holds words or sentences"):
        check_symbols(tier_name, symbols, is_explicit)


def test_recurring_class_names_need_a_declared_tier():
    check_symbols("manner", "vowel stop nasal " * 5, is_explicit=True)
    with pytest.raises(UserError):
        check_symbols("manner", "vowel stop nasal " * 5, is_explicit=False)


def test_one_file_of_sentences_among_phones_is_a_transcript(cli):
    write_recording("one", {"text": FIRST})
    write_recording("two", {"text": SECOND})
    write_recording("story", {"text": [(0, 4, "once upon a time")]})
    assert prepare_labels(cli) == FIRST + SECOND
    assert "story-0000000 once upon a time" in read_file_lines("data/train/text")


@pytest.mark.parametrize("pattern", ["{} - phones", "phones@{}"])
def test_tier_of_the_listed_speaker_is_selected(cli, pattern):
    write_recording(tiers={pattern.format("Ana"): FIRST, pattern.format("Ben"): SECOND})
    assert "--tier one of" in cli.expect_error("prepare-folder", "corpus", "data")
    Path("corpus/speakers.txt").write_text("talk ben\n")
    assert prepare_labels(cli) == SECOND
    write_recording(tiers={pattern.format("Ana"): FIRST})
    assert "speaker 'ana'" in cli.expect_error("prepare-folder", "corpus", "data")


def test_tier_of_the_chosen_channel_is_selected(cli):
    stereo = np.column_stack([NOISE, NOISE[::-1]])
    write_recording(tiers={"left - phones": FIRST, "right - phones": SECOND}, samples=stereo)
    assert prepare_labels(cli, "--channel=1") == SECOND
    write_recording(tiers={"A - phones": FIRST}, samples=stereo)
    assert "another channel" in cli.expect_error("prepare-folder", "--channel=1", "corpus", "data")


def test_speech_of_another_speaker_is_not_labelled_as_silence(cli):
    write_recording(tiers={"Ana - phones": [*FIRST, (1.5, 2.25, "sil")], "Ben - phones": SECOND})
    expected = [(0, 0.5, "sil"), *FIRST, (1.5, 2, "sil"), (3, 4, "sil")]
    assert prepare_labels(cli, "--tier=Ana - phones", "--empty-is-silence") == expected


def test_eaf_labels_the_recording_that_it_links_to(cli):
    write_recording("first take")
    write_recording("second take")
    TimedTranscript("", FIRST, 4, audio_path=Path("corpus/second take.wav")).write(Path("corpus/notes.eaf"))
    assert prepare_labels(cli) == FIRST
    assert {line.split()[0] for line in read_file_lines("data/train/phones.ctm")} == {"second_take"}


def test_unaligned_annotations_are_neither_labels_nor_silence(cli):
    write_recording()
    path = Path("corpus/talk.eaf")
    TimedTranscript("", FIRST, 4, audio_path=Path("corpus/talk.wav")).write(path)
    path.write_text(path.read_text().replace('TIME_VALUE="1500"', ""))
    assert prepare_labels(cli) == FIRST[:1]
    assert "unaligned" in cli.expect_error("prepare-folder", "--empty-is-silence", "corpus", "data")


@pytest.mark.parametrize("gain", [50, 1e-4])
def test_float_audio_is_neither_clipped_nor_quantized(cli, gain):
    write_recording(tiers={"phones": FIRST}, samples=gain * NOISE, subtype="FLOAT")
    cli("prepare-folder", "corpus", "data")
    assert np.corrcoef(soundfile.read("data/train/recording1.wav")[0], NOISE)[0, 1] > 0.99999


def test_short_clips_are_not_reported_as_silent(cli):
    write_recording(tiers={"phones": FIRST})
    write_recording("word", samples=NOISE[:1600])
    write_recording("click", samples=NOISE[:100])
    log = cli("prepare-folder", "corpus", "data").err
    assert "silent" not in log and "click.wav: lasts 0.006 s" in log
    assert "word-0000000 word 0.00 0.10" in read_file_lines("data/train/segments")


def test_utterances_sort_in_speaker_order(cli):
    for name in ("talk", "talk(1)", "talk-0"):
        write_recording(name, {"phones": FIRST})
    cli("prepare-folder", "corpus", "data")
    rows = [line.split() for line in read_file_lines("data/train/spk2utt")]
    expected = [f"{key} {speaker}" for speaker, *keys in rows for key in keys]
    assert read_file_lines("data/train/utt2spk") == expected == sorted(expected)


def test_earlier_output_is_skipped_but_user_files_in_train_are_read(cli):
    write_recording(tiers={"phones": FIRST})
    Path("corpus/train").mkdir()
    write_recording("train/extra")
    for output in ("corpus/data", "corpus", "corpus"):
        cli("prepare-folder", "corpus", output)
        assert [line.split()[0] for line in read_file_lines(f"{output}/train/wav.scp")] == ["talk", "train_extra"]


def test_write_error_names_the_output(cli):
    write_recording(tiers={"phones": FIRST})
    result = subprocess.run(
        [*SSLKD, "prepare-folder", "corpus", "prepared"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)),
    )
    assert "prepared/" in result.stderr and "File too large" in result.stderr and "talk.wav" not in result.stderr
