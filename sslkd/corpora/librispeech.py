"""LibriSpeech (Panayotov, Chen, Povey and Khudanpur, 2015; CC BY 4.0), whose labels are transcripts alone."""

import logging
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

from sslkd.corpora.sets import Utterance, write_sets
from sslkd.data.pronunciations import read_lexicon
from sslkd.errors import UserError, format_error
from sslkd.io.atomic import open_atomic_file, register_managed_directory, write_lines
from sslkd.io.textfile import read_values

log = logging.getLogger(__name__)

_MINI_PARTS = ("train-clean-5", "dev-clean-2")
_LEXICON_FILE = "librispeech-lexicon.txt"


def download_corpus(corpus_directory: Path, mirror: str) -> None:
    """Download the missing parts of Mini-LibriSpeech and the lexicon from `mirror`, each atomically."""
    for part in _MINI_PARTS:
        if not (target := corpus_directory / "LibriSpeech" / part).is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=corpus_directory, prefix=".") as temporary_directory:
                url = f"{mirror}/31/{part}.tar.gz"
                archive = _download_file(url, Path(temporary_directory, "archive"))
                try:
                    with tarfile.open(archive) as tar_file:
                        tar_file.extractall(temporary_directory, filter="data")
                    Path(temporary_directory, "LibriSpeech", part).rename(target)
                except (tarfile.TarError, EOFError, zlib.error, FileNotFoundError) as error:
                    raise UserError(f"{url}: is not the archive that was expected ({format_error(error)})") from None
    if not (corpus_directory / _LEXICON_FILE).exists():
        _download_file(f"{mirror}/11/{_LEXICON_FILE}", corpus_directory / _LEXICON_FILE)


def _download_file(url: str, path: Path) -> Path:
    log.info("downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response, open_atomic_file(path) as stream:
            shutil.copyfileobj(response, stream)
            if getattr(response, "length", 0):
                raise HTTPException("the connection closed early")
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"{url}: cannot be downloaded ({format_error(error)}); try again, or give --mirror") from None
    return path


def _list_utterances(part: Path) -> list[Utterance]:
    utterances = []
    for transcript in sorted(part.glob("*/*/[!.]*.trans.txt")):
        for key, words in read_values(transcript).items():
            if not (audio := transcript.with_name(f"{key}.flac")).is_file():
                raise UserError(f"{audio}: is missing, and {transcript.name} lists it; unpack the corpus again")
            utterances.append(Utterance(key, key.partition("-")[0], audio, words, []))
    return utterances


def prepare_corpus(corpus_directory: Path, data: Path) -> None:
    """Write the sets to `data`, with all train-* parts as train. Without test-clean, the dev part is test."""
    root = corpus_directory / "LibriSpeech" if (corpus_directory / "LibriSpeech").is_dir() else corpus_directory
    held_out = [root / name for name in ("test-clean", "dev-clean", "dev-clean-2") if (root / name).is_dir()]
    if not (root / "test-clean").is_dir():
        del held_out[1:]
    # train-clean-5 is a part of train-clean-100.
    train = {utterance.key: utterance for part in sorted(root.glob("train-*/")) for utterance in _list_utterances(part)}
    if not train:
        hint = "--download fetches a small one"
        raise UserError(f"{corpus_directory}: has no LibriSpeech part such as train-clean-100; {hint}")
    sets = {"train": list(train.values())} | dict(zip(("test", "dev"), map(_list_utterances, held_out), strict=False))
    register_managed_directory(data)
    lexicon_paths = (directory / _LEXICON_FILE for directory in (corpus_directory, root.parent))
    if lexicon_path := next(filter(Path.exists, lexicon_paths), None):
        # Stress marks are removed, so that a few minutes of labels cover every phone.
        entries = (
            [word, *(phone.rstrip("012") for phone in phones)]
            for word, pronunciations in read_lexicon(lexicon_path).items()
            for phones in pronunciations
        )
        write_lines(data / "lexicon.txt", dict.fromkeys(map(" ".join, entries)))
    else:
        log.warning("%s has no %s, so the units are letters instead of phones", corpus_directory, _LEXICON_FILE)
    write_sets(data, sets)
