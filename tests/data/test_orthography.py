"""Normal forms and letter units of written words."""

import pytest

from sslkd.data.orthography import group_markers, normalize_word, split_letters


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("\u00bfCafe\u0301?", "caf\u00e9"),
        ("\u2018Don\u2019t!\u2019", "don't"),
        ("said:", "said"),
        ("bejako',", "bejako'"),
        ("well-known.", "well-known"),
        ("[Laughs].", "[laughs]"),
        ("\u2014", ""),
    ],
)
def test_normalize_word(word, expected):
    assert normalize_word(word) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("\u0186\u0303k\u2019a,", "\u0254\u0303 k ' a"),
        ("'ae", "' a e"),
        ('"ma:-ta!"', "m a : t a"),
        ("ma\u02d0\u02e5\u02e9.", "m a \u02d0 \u02e5 \u02e9"),
        ("ma3", "m a 3"),
        ("ma[laughs]", "m a"),
        ("!Xo\u0303", "! x \u00f5"),
        ("\u0915\u093f\u0924\u094d\u0964", "\u0915 \u093f \u0924\u094d"),
        ("\u4f60\uff0c\u597d\u3002", "\u4f60 \u597d"),
        *((marker, "") for marker in ("[laughs],", "<UNK>", "{breath}", "((xx))", "++NOISE++", "!SIL", "%hesitation")),
    ],
)
def test_split_letters(word, expected):
    assert split_letters(word) == tuple(expected.split())


def test_marker_of_several_words_is_one_token():
    assert group_markers(["so", "[door", "slams],", "th[e]re"]) == ["so", "[door_slams]", ",", "th[e]re"]
