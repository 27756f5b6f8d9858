"""The `make-units` command: a CTC model's units, with learned pronunciations for words that the lexicon lacks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sslkd.data.ctc_units import SPECIAL_SYMBOLS, CtcUnits
from sslkd.data.lexicon import read_text
from sslkd.data.pronunciations import read_lexicon
from sslkd.errors import prefix_errors
from sslkd.io.atomic import create_atomic_directory
from sslkd.lm.g2p import G2pModel

log = logging.getLogger(__name__)


def make_units(text_path: Path, lexicon_path: Path | None, output_directory: Path) -> None:
    """Write the units of the Kaldi `text` file `text_path`, and their classes.txt, to `output_directory`."""
    transcripts = [" ".join(tokens) for tokens in read_text(text_path).values()]
    with prefix_errors(text_path):
        units = CtcUnits.from_transcripts(transcripts, lexicon_path)
    if lexicon_path:
        units = _add_missing_words(units, transcripts, lexicon_path)
    with create_atomic_directory(output_directory) as staging:
        units.write(staging)
        units.classes.write(staging / "classes.txt")
    symbols = units.classes.symbols[len(SPECIAL_SYMBOLS) :]
    log.info("%d %s: %s", len(symbols), "phones" if units.has_lexicon else "letters", " ".join(symbols[:200]))


def _add_missing_words(units: CtcUnits, transcripts: Sequence[str], lexicon_path: Path) -> CtcUnits:
    words = {word for line in transcripts for word in units.tokenize_text(line)}
    if not (missing_words := sorted(words - units.pronunciations.keys())):
        return units
    model, learned = G2pModel.from_lexicon(read_lexicon(lexicon_path)), {}
    for word in missing_words:
        if (phones := model.predict_phones(word)) and all(phone in units.classes for phone in phones):
            learned[word] = [" ".join(phones)]
    log.info("%s lacks %d words; learned pronunciations for %d", lexicon_path, len(missing_words), len(learned))
    return replace(units, pronunciations={**units.pronunciations, **learned})
