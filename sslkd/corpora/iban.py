"""The Iban corpus (Juan, Besacier, Lecouteux and Dyab, 2015; CC BY-SA 2.0 FR), from OpenSLR 24 or from GitHub."""

import logging
from collections.abc import Mapping
from pathlib import Path

from sslkd.corpora.sets import Utterance, copy_language_files, write_sets
from sslkd.errors import UserError
from sslkd.io.atomic import remove_managed_files
from sslkd.io.fingerprint import walk_files
from sslkd.io.textfile import read_values

log = logging.getLogger(__name__)

_LM_TEXT = "LM/iban-bp-2012.txt"
_LEXICON_PATHS = ("lang/dict/lexicon.txt", "lang/lexicon.txt")


def prepare_corpus(corpus_directory: Path, data: Path, use_lexicon: bool) -> None:
    """Write the corpus's train and test sets and its newspaper text to `data`, and with `use_lexicon` its lexicon."""
    root = corpus_directory / "iban" if (corpus_directory / "iban/data").is_dir() else corpus_directory
    audio_paths = {path.stem: path for path in walk_files(root / "data") if path.suffix.lower() == ".wav"}
    # OpenSLR's copy calls the test set dev.
    sets = {
        "train": _list_utterances(_find_file(root, "data/train/text", "data/train/train_text"), audio_paths),
        "test": _list_utterances(
            _find_file(root, "data/test/test_text", "data/test/text", "data/dev/text"), audio_paths
        ),
    }
    copies = {"lexicon.txt": _find_file(root, *_LEXICON_PATHS)} if use_lexicon else {}
    if (root / _LM_TEXT).is_file():
        copies["lm_text.txt"] = root / _LM_TEXT
    else:
        log.warning("%s is missing, so the language model has only the transcripts", root / _LM_TEXT)
    write_sets(data, sets)
    remove_managed_files(data)
    copy_language_files(copies, data)


def _find_file(root: Path, *names: str) -> Path:
    if path := next(filter(Path.is_file, map(root.joinpath, names)), None):
        return path
    raise UserError(f"{root}: has no {' or '.join(names)}; give the directory of the unpacked corpus")


def _list_utterances(text_path: Path, audio_paths: Mapping[str, Path]) -> list[Utterance]:
    utterances = []
    for key, words in read_values(text_path).items():
        if key not in audio_paths:
            raise UserError(f"{text_path}: lists '{key}', but there is no {key}.wav; unpack the corpus again")
        if words:
            utterances.append(Utterance(key, key.rpartition("_")[0] or key, audio_paths[key], words, []))
    return utterances
