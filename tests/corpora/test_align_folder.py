"""The files that align-folder reads and writes."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.corpora.written_words import Pronouncer
from sslkd.data.annotations import AnnotationFile
from sslkd.data.datadir import DataDir
from sslkd.data.lexicon import read_text
from sslkd.data.timed_transcript import write_tiers
from tests.support import LEXICON, SAMPLE_RATE, read_file_lines, synthesize_tones


def write_speech(path, sentence_count, seed):
    """Write sentences of three words between pauses, and return each one's timed words."""
    random, phones, lengths, sentences = np.random.default_rng(seed), ["sil"], [0.3], []
    for _ in range(sentence_count):
        sentences.append([])
        for _ in range(3):
            word = str(random.choice([word for word in LEXICON if word[0] != phones[-1]]))
            start = sum(lengths)
            phones += list(word)
            lengths += (random.integers(7, 14, len(word)) / 100).tolist()
            sentences[-1].append((start, sum(lengths), word))
        phones.append("sil")
        lengths.append(0.6)
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = synthesize_tones(phones, [round(length * SAMPLE_RATE) for length in lengths], random)
    soundfile.write(path, samples, SAMPLE_RATE)
    return sentences


def format_words(words):
    return " ".join(word for _, _, word in words)


def read_tiers(path):
    file = AnnotationFile(Path(path), Path("talk.wav"))
    tiers = [file.load_tier(index)[0] for index in range(len(file.names))]
    return {tier.name: [entry for entry in tier.entries if entry[2]] for tier in tiers}


def assert_same_words(actual, expected):
    assert format_words(actual).lower() == format_words(expected)
    np.testing.assert_allclose([word[:2] for word in actual], [word[:2] for word in expected], atol=0.08)


@pytest.fixture
def references(cli):
    references = {}
    for index in range(24):
        path = Path(f"corpus/speaker{index % 2}/take.{index}.wav")
        (references[index],) = write_speech(path, 1, index)
        path.with_suffix(".txt").write_text(f"={format_words(references[index]).title()}!".lstrip("=" * bool(index)))
    return references


def test_recordings_are_aligned_and_failures_are_named(cli, references):
    Path("corpus/lexicon.txt").write_text("".join(f"{word} {phones.upper()}\n" for word, phones in LEXICON.items()))
    first, second = write_speech(Path("corpus/talk.wav"), 2, 99)
    tiers = {"Ana": [(0.1, first[-1][1] + 0.2, format_words(first))], "notes": [(0, 1, 'a "note"')]}
    tiers["Ben"] = [(second[0][0] - 0.2, second[-1][1] + 0.2, format_words(second))]
    write_tiers(Path("corpus/talk.eaf"), tiers, 4, Path("corpus/talk.wav"))
    write_speech(Path("corpus/untranscribed.wav"), 1, 0)
    for name in ("damaged.wav", "damaged.txt"):
        Path("corpus", name).write_text("ab")
    log = cli("align-folder", "corpus", "out").err
    assert "damaged.wav: is not aligned: not readable" in log and "untranscribed.wav: is not aligned: has no" in log
    tiers = read_tiers("out/speaker1/take.1.TextGrid")
    assert_same_words(tiers["words"], references[1])
    assert tiers["words"][0][2].istitle() and len(tiers["confidence"]) == 3
    assert "".join(phone for *_, phone in tiers["phones"]) == format_words(references[1]).replace(" ", "").upper()
    tiers = read_tiers("out/talk.TextGrid")
    assert tiers["notes"] == [(0, 1, 'a "note"')]
    assert_same_words(tiers["Ana - words"] + tiers["Ben - words"], first + second)
    rows = list(csv.DictReader(Path("out/utterances.csv").read_text("utf-8-sig").splitlines()))
    assert [row["file"] for row in rows[:2]] == ["damaged.wav", "untranscribed.wav"] and len(rows) == 28
    assert (scores := [float(row["score"]) for row in rows[2:]]) == sorted(scores)
    assert next(row["text"] for row in rows if row["file"] == "speaker0/take.0.wav").startswith("'=")

    words = [word for sentence in write_speech(Path("single/new.wav"), 3, 7) for word in sentence]
    Path("single/new.lab").write_text(format_words(words))
    cli("align-folder", "--model=out/model", "--format=ctm", "single", "single")
    rows = [line.split() for line in read_file_lines("single/new.ctm")]
    assert_same_words([(float(row[2]), float(row[2]) + float(row[3]), row[4]) for row in rows], words)
    Path("single/new.ctm").write_text("corrected")
    assert "was edited" in cli.expect_error("align-folder", "--model=out", "--format=ctm", "single", "single")
    Path("other.txt").write_text("".join(f"{word} x y\n" for word in LEXICON))
    assert "its units are not" in cli.expect_error(
        "align-folder", "--model=out", "--lexicon=other.txt", "single", "new"
    )

    sentences = write_speech(Path("long/long.wav"), 50, 5)
    Path("long/long.txt").write_text("\n".join(map(format_words, sentences)))
    cli("align-folder", "--model=out", "--format=eaf", "long", "long/out")
    assert format_words(read_tiers("long/out/long.eaf")["words"]) == " ".join(map(format_words, sentences))
    rows = list(csv.DictReader(Path("long/out/utterances.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) > 3 and sum(len(row["text"].split()) for row in rows) == 150


def test_prepare_folder_cuts_a_long_transcript_into_sentences(cli, references):
    words = [word for sentence in write_speech(Path("corpus/long.wav"), 50, 5) for word in sentence]
    Path("corpus/long.txt").write_text(format_words(words))
    cli("prepare-folder", "corpus", "data")
    segments = DataDir(Path("data/train")).segments
    transcripts = {key: text for key, text in read_text(Path("data/train/text")).items() if key.startswith("long")}
    assert len(transcripts) > 3 and sum(map(len, transcripts.values())) > 0.9 * len(words)
    for key, text in transcripts.items():
        assert text == [
            word for start, end, word in words if segments[key].start < (start + end) / 2 < segments[key].end
        ]


def test_words_keep_their_spelling_and_get_pronunciations(tmp_path):
    (tmp_path / "lexicon.txt").write_text("mr. m r\nab a b\nba b a\n\u6211\u4eec w m\n\u597d h\n")
    text = "\u201cMr. AB-ba\u201d \u2014 [door slams], abba\u2014ab 12 & \u6211\u4eec\u597d\u3002"
    words = Pronouncer(tmp_path / "lexicon.txt").split_words(text)
    assert [(word.spelling, "|".join(map("".join, word.pronunciations))) for word in words] == [
        *[("Mr", "mr"), ("AB-ba", "abba"), ("[door slams]", ""), ("abba", "abba"), ("ab", "ab")],
        *[("12", ""), ("&", ""), ("\u6211\u4eec", "wm"), ("\u597d", "h")],
    ]
    assert Pronouncer(None, {"a", "b"}).split_words("B\u00e1'b") == [("B\u00e1'b", [("b", "a", "b")])]
