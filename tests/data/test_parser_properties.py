"""Each text format that users write: generated content is read back, and damaged content is read or is a UserError."""

import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslkd.data.intervals import read_ctm
from sslkd.data.pronunciations import read_lexicon
from sslkd.data.segments import read_segments
from sslkd.data.tokenizer import Tokenizer, join_words
from sslkd.data.transcript_files import read_text_transcript
from sslkd.errors import UserError
from sslkd.io.textfile import read_kaldi_config, read_pairs
from sslkd.lm.arpa import read_arpa
from sslkd.lm.text import read_sentences

quick = settings(max_examples=40)
words = st.text("abŋéɔ", min_size=1, max_size=5)
sentences = st.lists(words, min_size=1, max_size=4)
# Each interval is the gap before it, its duration and its words. Times are in milliseconds.
intervals = st.lists(st.tuples(st.integers(2000, 4_000_000), st.integers(10, 9000), sentences), min_size=1, max_size=4)
layouts = st.tuples(st.sampled_from(["\n", "\r\n", "\n\n", " \n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
separators = st.sampled_from([" ", "\t", "  "])

ARPA = "\\data\\\nngram 1=3\nngram 2=1\n\\1-grams:\n-1 a -.5\n-1 </s>\n-99 <s> -.5\n\\2-grams:\n-.3 <s> a\n\\end\\\n"
SAMPLES = {
    "a.srt": (read_text_transcript, "1\n00:00:01,250 --> 00:00:03,000\nab c\n\n2\n00:04,0 --> 00:05,5\n<i>d</i>\n"),
    "a.txt": (read_text_transcript, "0.5\t1.25\tab c\n\\\t100\t200\n2,0\t3,0\td\n"),
    "lexicon.txt": (read_lexicon, "ab 1.0 a b\nab(2) 0.5 0.1 1 1 a # rare\nc 1 9\n"),
    "phones.ctm": (read_ctm, "u 1 0.00 0.10 a\nu 1 0.10 0.25 b 0.9\n;; comment\nv A 0 1 c\n"),
    "segments": (read_segments, "u r 0 1.5\nv r 1.5 -1 1\n"),
    "utt2spk": (lambda path: read_pairs(path, "utterance speaker"), "u s\nv s\n"),
    "mfcc.conf": (read_kaldi_config, "--dither=0 # off\n--use-energy\n"),
    "lm.arpa": (read_arpa, ARPA),
    "lm_text.txt": (lambda path: list(read_sentences(path)), "<s> a b </s>\nc\n"),
}
FRAGMENTS = [b"", b"\n", b"\r", b" ", b"\t", b"\0", b"\xff", b"-", b"9e999", b"nan", b"#", b"\\", b"-->", "²".encode()]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def write_file(path, lines, layout):
    newline, encoding = layout
    path.write_bytes("".join(line + newline for line in lines).encode(encoding))
    return path


def accumulate_times(rows):
    end = 0
    for gap, duration, text in rows:
        start, end = end + gap, end + gap + duration
        yield start, end, " ".join(text)


def format_timestamp(milliseconds):
    seconds = milliseconds // 1000
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{milliseconds % 1000:03}"


@quick
@given(intervals, layouts)
def test_subtitles_and_audacity_labels_round_trip(directory, rows, layout):
    expected = list(accumulate_times(rows))
    cues = [
        line
        for number, (start, end, text) in enumerate(expected, 1)
        for line in (str(number), f"{format_timestamp(start)} --> {format_timestamp(end)}", text, "")
    ]
    labels = [f"{start / 1000:.6f}\t{end / 1000:.6f}\t{text}" for start, end, text in expected]
    for name, lines in {"cues.srt": cues, "labels.txt": labels}.items():
        actual = read_text_transcript(write_file(directory / name, lines, layout))
        assert [(round(1000 * start), round(1000 * end), text) for start, end, text, *_ in actual] == expected


@quick
@given(intervals, layouts, separators, st.randoms(use_true_random=False))
def test_ctm_and_segments_round_trip_in_any_line_order(directory, rows, layout, separator, random):
    expected = [(start, end, text.split()[0]) for start, end, text in accumulate_times(rows)]
    shuffled = random.sample(expected, len(expected))
    lines = [f"u 1 {start / 1000} {(end - start) / 1000} {phone}" for start, end, phone in shuffled]
    ctm = read_ctm(write_file(directory / "ctm", [line.replace(" ", separator) for line in lines], layout))
    assert [(round(1000 * start), round(1000 * end), phone) for start, end, phone in ctm["u", "1"].tolist()] == expected
    lines = [separator.join([f"u{start}", name, str(start / 1000), str(end / 1000)]) for start, end, name in shuffled]
    segments = read_segments(write_file(directory / "segments", lines, layout))
    assert {key: segment[:3] for key, segment in segments.items()} == {
        f"u{start}": (name, start / 1000, end / 1000) for start, end, name in expected
    }


@quick
@given(
    st.dictionaries(words, st.lists(sentences.map(tuple), min_size=1, max_size=2, unique=True), min_size=1, max_size=4),
    st.sampled_from([[], ["1"], ["0.5"], ["1.0", "0.2", "1.1", "0.9"]]),
    layouts,
    separators,
)
def test_lexicon_round_trips_with_any_probability_columns(directory, expected, columns, layout, separator):
    lines = [separator.join([word, *columns, *phones]) for word in expected for phones in expected[word]]
    decomposed = [unicodedata.normalize("NFD", line) for line in lines]
    assert read_lexicon(write_file(directory / "lexicon", decomposed, layout)) == expected


@given(st.text("aB É\u0301'\u2019-:,.[]<>1ก่中\u200c", max_size=12))
def test_normalized_text_is_a_fixed_point(text):
    tokenizer = Tokenizer()
    expected = tokenizer.tokenize_text(text)
    assert tokenizer.tokenize_text(join_words(expected)) == expected


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=80)
@given(st.data())
def test_damaged_file_is_read_or_is_a_user_error(directory, name, data):
    read, text = SAMPLES[name]
    path, content = directory / name, bytearray(text.encode())
    path.write_bytes(content)
    expected_type = type(read(path))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 4))] = data.draw(st.sampled_from(FRAGMENTS))
    path.write_bytes(content)
    with suppress(UserError):
        assert isinstance(read(path), expected_type)
