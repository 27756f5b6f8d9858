"""Lexicon formats, word lookup, and the detection of units."""

import unicodedata

import pytest

from sslkd.data.classes import ClassTable
from sslkd.data.lexicon import GARBAGE, Lexicon, TranscriptEncoder
from sslkd.data.pronunciations import read_lexicon
from sslkd.errors import UserError


def write_lexicon(directory, text):
    (path := directory / "lexicon.txt").write_text(text, "utf-8-sig")
    return path


def encode_sentence(lexicon, symbols, sentence):
    """Return each word's pronunciations as strings, with '?' for garbage."""
    names = [*symbols, "?"]
    words = TranscriptEncoder(lexicon, ClassTable(tuple(symbols))).encode_transcript(sentence.split(" "))
    return " ".join("/".join("".join(names[column] for column in phones) for phones in word) for word in words)


@pytest.mark.parametrize(
    "text",
    [
        "cat k a t\ncat k e t\ntea t i\n",
        ";;; header\r\ncat  k a t\r\n\r\ncat(2)  k e t # dialect\r\ntea\tt i\t#loan\r\n",
        "# header\ncat k a t #1\ncat k e t #2\ntea t i\n",
        "cat 1.0 k a t\ncat 2.5e-05 k e t\ntea 1 t i\n",
        "cat 1 k a t\ncat 1 k e t\ntea 1 t i\n",
        "cat 1 0.2 1.31 0.9 k a t\ncat .5 0.2 1 1 k e t\ntea 1 1 1 1 t i\n",
        "cat\t0.99\t0.12\t1.3\t0.87\tk a t\ncat\t1\tk e t\ntea\tt i\n",
    ],
)
def test_formats_give_the_same_pronunciations(tmp_path, text):
    expected = {"cat": [("k", "a", "t"), ("k", "e", "t")], "tea": [("t", "i")]}
    assert read_lexicon(write_lexicon(tmp_path, text)) == expected


@pytest.mark.parametrize("probabilities", ["", "1 ", "0.5 ", "0.5 0.1 1 1 "])
def test_digits_of_xsampa_are_phones(tmp_path, probabilities):
    entries = {"yn": "1 n", "y": "1", "ty": "t 1", "oeu": "9 2", "yo": "1 9 t"}
    text = "".join(f"{word} {probabilities}{phones}\n" for word, phones in entries.items())
    expected = {word: [tuple(phones.split())] for word, phones in entries.items()}
    assert read_lexicon(write_lexicon(tmp_path, text)) == expected


def test_nfc_and_nfd_entries_are_one_entry(tmp_path):
    entry = "p\u00e3o p \u00e3 w\n"
    path = write_lexicon(tmp_path, entry + unicodedata.normalize("NFD", entry))
    assert read_lexicon(path) == {"p\u00e3o": [("p", "\u00e3", "w")]}


@pytest.mark.parametrize("text", ["word\n", "word 0.5\n", "word # comment\n"])
def test_entry_without_phones_is_reported_with_its_line(tmp_path, text):
    with pytest.raises(UserError, match=r"lexicon\.txt:2"):
        read_lexicon(write_lexicon(tmp_path, "a ah\n" + text))


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("\u201cRead, it\u2019s \u2014 'well'!\u201d", "rid/red its wel"),
        ("well-read well...well", "wel rid/red wel wel"),
        ("well\u00a0! well\u00a0read", "wel wel rid/red"),
        ("US us, Mr., mr", "ues as mister mister"),
        ("well zorblat [door slams], & well", "wel ? wel"),
        ("well-zorblat (well) <noise>.", "wel ? wel/? s"),
        ("zorblat [laughs]", ""),
    ],
)
def test_word_lookup(tmp_path, sentence, expected):
    entries = {"READ": "rid", "READ(2)": "red", "it's": "its", "well": "wel", "US": "ues", "us": "as", "mr.": "mister"}
    text = "".join(f"{word} {' '.join(phones)}\n" for word, phones in (entries | {"<NOISE>": "s"}).items())
    assert encode_sentence(Lexicon("words", write_lexicon(tmp_path, text)), "adeilmrstuw", sentence) == expected


@pytest.mark.parametrize(
    ("symbols", "expected"),
    [("amt':\u02e5", "ta'a ma:ta ma: ma\u02e5"), ("amt", "taa mata ma ma"), ("amt\u02bc", "ta\u02bca mata ma ma")],
)
def test_letter_units_omit_symbols_missing_from_the_class_table(symbols, expected):
    assert encode_sentence(Lexicon("letters", None), symbols, "Ta\u2019a, ma:ta ma: ma\u02e5") == expected


def test_word_with_unseen_letter_is_garbage():
    encoder = TranscriptEncoder(Lexicon("letters", None), ClassTable(("a", "m")))
    assert encoder.encode_transcript(["ma", "m\u00e9", "<unk>"]) == [[[1, 0]], [GARBAGE]]
    assert encoder.unknown_counts == {"m\u00e9": 1}


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("h# sh iy hv ae dcl d y axr ax-h epi eng pau h#", "phones"),
        ("SIL_S DH_B AH0_E T R IY1 <unk>", "phones"),
        ("t\u0361\u0283 a\u026a p\u02b0 i\u02d0 \u00e3 \u0294 \u014b a\u02e5\u02e9", "phones"),
        ("but this was what the tree could not bear to hear", "letters"),
        ("one two three four one two", "letters"),
        ("\u4f60 \u597d \u4e16\u754c", "letters"),
        ("yes no no yes", None),
        ("a b c a b c a d e f laughter", None),
    ],
)
def test_units_are_detected_or_refused(tmp_path, transcript, expected):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/text").write_text(f"utterance {transcript}\n")
    if expected:
        assert Lexicon.from_corpus(tmp_path, "auto").units == expected
    else:
        with pytest.raises(UserError, match=r"train/text: .*--units"):
            Lexicon.from_corpus(tmp_path, "auto")
