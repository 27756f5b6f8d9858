"""Phrases of timed words, and their text and SRT files."""

from itertools import pairwise

from hypothesis import given, strategies

from sslkd.data.intervals import Interval
from sslkd.data.phrases import group_phrases
from sslkd.data.timed_transcript import TimedTranscript

# Each word's preceding pause and duration in centiseconds, and its length.
WORD_SHAPES = strategies.tuples(strategies.integers(0, 100), strategies.integers(2, 90), strategies.integers(1, 14))


@given(strategies.lists(WORD_SHAPES, max_size=40))
def test_phrases_partition_the_words_within_the_limits(shapes):
    words, end = [], 0
    for pause, duration, length in shapes:
        words.append(Interval((end + pause) / 100, (end := end + pause + duration) / 100, "w" * length))
    phrases = group_phrases(words, 0, end / 100)
    assert " ".join(phrase.symbol for phrase in phrases) == " ".join(word.symbol for word in words)
    assert all(left.end <= right.start for left, right in pairwise(phrases))
    for phrase in phrases:
        covered = [word for word in words if phrase.start <= word.start and word.end <= phrase.end]
        assert phrase.symbol.split() == [word.symbol for word in covered]
        assert len(phrase.symbol) <= 80 and covered[-1].end - covered[0].start <= 7


def test_long_phrase_is_split_at_its_pause():
    words = [Interval(index + (index >= 3) * 0.4, index + 1 + (index >= 3) * 0.4, str(index)) for index in range(8)]
    assert [phrase.symbol for phrase in group_phrases(words, 0, 9)] == ["0 1 2", "3 4 5 6 7"]


def test_script_without_spaces_is_joined():
    assert group_phrases([Interval(1, 1.5, "你"), Interval(1.5, 2, "好")], 1, 2) == [(1, 2, "你好")]


def test_text_and_subtitles(tmp_path):
    phrases = [Interval(0.5, 59.9996, "one"), Interval(3600, 3661.25, "word " * 9 + "end")]
    for suffix in (".txt", ".srt"):
        TimedTranscript("talk", [], 4000, phrases=phrases).write(tmp_path / f"talk{suffix}")
    assert (tmp_path / "talk.txt").read_text() == f"one\n{'word ' * 9}end\n"
    assert (tmp_path / "talk.srt").read_text() == (
        f"1\n00:00:00,500 --> 00:01:00,000\none\n\n2\n01:00:00,000 --> 01:01:01,250\n{'word ' * 7}word\nword end\n\n"
    )
