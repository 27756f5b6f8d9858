import re

import numpy as np

from sslkd.data.ctc_units import CtcUnits
from sslkd.lm.g2p import G2pModel

RULES = {"sh": "S", "c(?=i)": "s", "c": "k", "x": "k s", "e$": ""}


def apply_rules(word):
    """A digraph, a letter that depends on the next, a letter of two phones, and a silent one."""
    pattern = "|".join(f"({rule})" for rule in [*RULES, "."])
    phones = ([*RULES.values(), match[0]][match.lastindex - 1] for match in re.finditer(pattern, word))
    return " ".join(phones).split()


def generate_words(count):
    random = np.random.default_rng(0)
    syllables = [onset + vowel for onset in ("sh", "s", "c", "x", "t", "m", "h") for vowel in "aeio"]
    return list(dict.fromkeys("".join(random.choice(syllables, random.integers(2, 5))) for _ in range(count)))


def test_held_out_words_follow_the_rules_of_the_lexicon():
    words = generate_words(700)
    model = G2pModel((word, apply_rules(word)) for word in words[50:])
    assert np.mean([model.predict_phones(word) == apply_rules(word) for word in words[:50]]) > 0.95
    assert model.predict_phones("ta-ta") == list("tata")
    assert model.predict_phones("taq") == G2pModel([]).predict_phones("ta") == []


def test_make_units_adds_the_missing_words_of_the_transcripts(cli, tmp_path):
    words = generate_words(200)
    (tmp_path / "lexicon.txt").write_text("".join(f"{word} {' '.join(apply_rules(word))}\n" for word in words))
    (tmp_path / "text").write_text(f"u1 {words[0]} Xatamotashi 12\n")
    cli("make-units", "--lexicon=lexicon.txt", "text", "units")
    units = CtcUnits.read(tmp_path / "units")
    assert units.pronunciations["xatamotashi"] == ["k s a t a m o t a S i"] and units.spell_word("12") is None
