"""From a directory of recordings to recognised phones."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.data.annotations import TierQuery, read_tier
from sslkd.data.datadir import DataDir
from sslkd.data.textgrid import write_textgrid
from sslkd.data.timed_transcript import TimedTranscript
from tests.support import TINY_RUN, TONES, read_file_lines, synthesize_tones

SYMBOLS = {"sil": "sil", "a": "é", "b": 'ʃ"', "c": "$c$", "d": "<d>"}


def write_recording(path, rate, seed, channel_count=1, sentence_count=6):
    """Write sentences between long pauses, and return their timed phones."""
    rng, phones, durations = np.random.default_rng(seed), [], []
    for _ in range(sentence_count):
        phones += ["sil", "sil", *np.concatenate([rng.permutation(list(TONES)[1:]) for _ in range(4)]), "sil"]
        durations += [2.0, 0.2, *rng.integers(8, 14, 16) / 100, 0.2]
    samples = synthesize_tones(phones, [round(duration * rate) for duration in durations], rng, rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.column_stack([samples] * channel_count), rate)
    times = np.cumsum([0, *durations]).round(2).tolist()
    intervals = zip(times, times[1:], map(SYMBOLS.get, phones), strict=False)
    return [(start, end, symbol) for start, end, symbol in intervals if end - start < 1]


def write_phone_textgrid(path, entries, seconds, encoding="utf-8"):
    write_textgrid(path, {"notes": [(0.5, 1, "a dog barks")], "Phones": entries}, seconds)
    path.write_text(path.read_text(), encoding, newline="\r\n")


def read_intervals(path, tier_name):
    return read_tier(path, path.with_suffix(".wav"), TierQuery(tier_name)).intervals


@pytest.fixture
def references(cli):
    files = {"day 1/one.wav": (44100, 1, 2), "two.FLAC": (8000, 2), "three.mp3": (48000, 3), "four.wav": (16000, 4)}
    references = {name: write_recording(Path("corpus", name), *arguments) for name, arguments in files.items()}
    one, two, three, _ = references.values()
    write_phone_textgrid(Path("corpus/day 1/one.TextGrid"), one[:54], one[-1][1], "utf-16")
    write_phone_textgrid(
        Path("corpus/TWO.textgrid"),
        [(start, end, symbol.replace("é", "e\u0301")) for start, end, symbol in two[18:72]],
        two[-1][1],
        encoding="utf-8-sig",
    )
    TimedTranscript("", three[:54], three[-1][1], audio_path=Path("corpus/three.mp3")).write(Path("corpus/three.eaf"))
    return references


def test_labels_segments_and_speakers_are_imported(cli, references):
    Path("corpus/speakers.txt").write_text("day 1/one.wav\tAna B\r\n\r\ntwo Ana_B\r\n", "utf-8-sig")
    assert "5 symbols" in cli("prepare-folder", "corpus", "data").err
    cli("validate-data-dir", "data")
    directory = DataDir(Path("data/train"))
    assert set(directory.speakers.values()) == {"Ana_B", "three", "four"}
    assert len(directory.segments) == 24 and len(directory.timelines) == 9
    assert all(2 < segment.end - segment.start < 2.8 for segment in list(directory.segments.values())[:3])
    actual = []
    for key, timeline in directory.timelines.items():
        if "two" in key:
            offset = directory.segments[key].start
            actual += [(round(offset + start, 2), round(offset + end, 2), symbol) for start, end, symbol in timeline]
    assert actual == references["two.FLAC"][18:72]
    cli("prepare-folder", "--empty-is-silence", "corpus", "data")
    durations = [float(line.split()[3]) for line in read_file_lines("data/train/phones.ctm") if line.startswith("two")]
    assert sum(durations) == pytest.approx(references["two.FLAC"][-1][1])


def test_invalid_input_preserves_the_previous_output(cli, references):
    cli("prepare-folder", "corpus", "data")
    previous_segments = read_file_lines("data/train/segments")
    assert "--tier one of" in cli.expect_error("prepare-folder", "--tier=words", "corpus", "data")
    write_phone_textgrid(Path("corpus/four.TextGrid"), [(1, 99, "a")], 99)
    assert "labels run to 99" in cli.expect_error("prepare-folder", "corpus", "data")
    Path("corpus/four.TextGrid").unlink()
    Path("corpus/four.wav").write_bytes(Path("corpus/four.wav").read_bytes()[:9999])
    assert "four.wav" in cli.expect_error("prepare-folder", "corpus", "data")
    assert read_file_lines("data/train/segments") == previous_segments
    assert soundfile.info("data/train/recording1.wav").samplerate == 16000


def test_prepare_run_and_recognize_recover_the_phones(cli, references):
    cli("prepare-folder", "corpus", "data")
    cli("run", "--data=data", "--exp=exp", *TINY_RUN, "--set=teacher.epochs=60")
    expected = write_recording(Path("new.wav"), 44100, 9, 2)
    write_phone_textgrid(Path("new.TextGrid"), expected[:18], expected[-1][1])
    original_bytes = Path("new.TextGrid").read_bytes()
    formats = ["--format=textgrid", "--format=eaf", "--format=ctm"]
    suggestions = cli("recognize", *formats, "exp/100/teacher", "new.wav", "corpus/three.mp3", "--suggest=99").out
    assert suggestions.count("new.wav") == 5 and suggestions.count("three.mp3") == 3
    for name in ("new.TextGrid", "new.eaf"):
        tokens = read_intervals(Path("recognized", name), "sslkd phones")
        is_correct = [
            any(token.start <= (start + end) / 2 < token.end and token.symbol == symbol for token in tokens)
            for start, end, symbol in expected
        ]
        assert np.mean(is_correct) > 0.9 and len(tokens) == len(read_file_lines("recognized/new.ctm"))
    assert read_intervals(Path("recognized/new.TextGrid"), "notes") == [(0.5, 1, "a_dog_barks")]
    assert read_intervals(Path("recognized/three.eaf"), None) == read_intervals(Path("corpus/three.eaf"), None)
    assert "never overwritten" in cli.expect_error("recognize", "--output=.", "exp/100/teacher", "new.wav")
    assert Path("new.TextGrid").read_bytes() == original_bytes
