import gzip
import pickle

import pytest

from sslkd.data.ctc_units import SPACE, CtcUnits


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Anak-anak, \u201cdi\u201d Miri\u2014 nya...", "anak-anak di miri nya"),
        ("well [door slams] yes<unk> %hesitation *laughs* no,no", "well yes no no"),
        ("Ka\u2019a ka'a ta\u2019", "ka\u2019a ka\u2019a ta\u2019"),
        ("ka:ta ta: ma2 3.5 1990.", "ka:ta ta: ma2 3.5 1990"),
        ("he said: no", "he said no"),
        ("I\u015f\u0131k \u0130ki", "\u0131\u015f\u0131k iki"),
        ("\u6211\u7528iPhone\u3002\u597d[\u7b11]\u7684", "\u6211 \u7528 iphone \u597d \u7684"),
        (
            "\u0e44\u0e21\u0e48\u0e21\u0e32\u200b\u1781\u17d2\u1798\u17c2",
            "\u0e44\u0e21\u0e48 \u0e21\u0e32 \u1781\u17d2\u1798\u17c2",
        ),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645\u060c", "\u0645\u06cc\u200c\u0631\u0648\u0645"),
    ],
)
def test_words_are_normalised_and_survive_spelling(line, expected):
    units = CtcUnits.from_transcripts([line])
    words = units.tokenize_text(line)
    assert words == expected.split(" ")
    assert [units.compose_word(units.spell_word(word)) for word in words] == words
    assert units.tokenize_text(units.join_words(words)) == words
    assert pickle.loads(pickle.dumps(units)) == units


def test_tone_marks_combine_with_any_vowel_and_unknown_letters_are_omitted():
    units = CtcUnits.from_transcripts(["b\u00e1 bo"])
    assert units.classes.symbols == ("<blank>", "<space>", "a", "b", "o", "\u0301")
    assert units.spell_word("b\u00f3") == [3, 4, 5]
    assert units.spell_word("box") is None
    assert units.encode_words(["box", "7", "a"]) == [3, 4, SPACE, 2]


def test_spaces_are_omitted_only_between_characters_of_unspaced_scripts():
    words = ["\u6211", "\u7528", "my", "phone", "\u597d"]
    assert CtcUnits.from_transcripts(words).join_words(words) == "\u6211\u7528 my phone \u597d"


def test_commands_store_the_lexicon_and_normalise_text(cli, tmp_path):
    (tmp_path / "text").write_text("U1 The cat.\nU2 [noise]\n")
    (tmp_path / "lexicon.txt").write_text("THE dh ah\nthe dh iy\nCAT k ae t\n<UNK> spn\n")
    (tmp_path / "lm.txt.gz").write_bytes(gzip.compress(b"The  CAT!\r\n--\r\n"))
    cli(*"make-units --lexicon lexicon.txt text units".split())
    units = CtcUnits.read(tmp_path / "units")
    assert units.classes.symbols[2:] == ("ae", "ah", "dh", "iy", "k", "t")
    assert units.list_spellings("the") == [[4, 3], [4, 5]]
    cli(*"normalize-text --keyed units text keyed".split())
    assert (tmp_path / "keyed").read_text() == "U1 the cat\nU2\n"
    cli(*"normalize-text units lm.txt.gz plain".split())
    assert (tmp_path / "plain").read_text() == "the cat\n"
