"""Language model text: reading sentences, and encoding them as one stream of word ids."""

import gzip
import itertools
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sslkd.errors import UserError
from sslkd.io.atomic import open_atomic_file
from sslkd.io.textfile import Block, normalize_text, split_fields, stream_blocks

SPECIAL_TOKENS = ("<s>", "</s>", "<unk>")
START, END, UNKNOWN = range(3)
# LibriSpeech and CMUCLMTK write <UNK>, and some corpora are upper-cased with their markers.
MARKER_SPELLINGS = {spelling: index for index, tag in enumerate(SPECIAL_TOKENS) for spelling in (tag, tag.upper())}
MAX_WORDS = 1_000_000_000


@contextmanager
def open_text_output(path: Path) -> Iterator[BinaryIO | gzip.GzipFile]:
    """Open `path` for atomic writing, with compression if its suffix is .gz."""
    with open_atomic_file(path) as file:
        is_compressed = path.suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", 1, file, 0) if is_compressed else nullcontext(file) as stream:
            yield stream


def read_text_blocks(path: Path) -> Iterator[Block]:
    """Yield Unicode-normalized blocks of lines from `path`, which is compressed if its suffix is .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as stream:
            for block in stream_blocks(stream, str(path)):  # type: ignore[arg-type]
                yield block._replace(text=normalize_text(block.text))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: is a truncated or invalid gzip file ({error})") from None


def read_sentences(path: Path) -> Iterator[list[str]]:
    """Yield the words of each non-empty line of `path`, without any <s> and </s> markers."""
    word_count = 0
    for block in read_text_blocks(path):
        sentences = list(filter(None, map(split_fields, block.text.split("\n"))))
        if "s>" in block.text or "S>" in block.text:
            sentences = [
                [word for word in words if MARKER_SPELLINGS.get(word, UNKNOWN) == UNKNOWN] for words in sentences
            ]
        word_count += sum(map(len, sentences))
        if word_count > MAX_WORDS:
            raise UserError(f"{path}: exceeds the limit of {MAX_WORDS:,} words; supply an ARPA file trained on it")
        yield from sentences
    if not word_count:
        raise UserError(f"{path}: has no words; expected one sentence on each line")


def encode_sentences(sentences: Iterable[Sequence[str]], get_word_id: Callable[[str], int]) -> np.ndarray:
    """Concatenate `sentences` into a stream of word ids [token], each between START and END."""
    stream = array("i")
    for words in sentences:
        stream.extend([START, *map(get_word_id, words), END])
    return np.frombuffer(stream, np.int32)


def encode_with_vocabulary(sentences: Iterable[Sequence[str]]) -> tuple[np.ndarray, list[str]]:
    """Return the stream of word ids [token] of `sentences`, and their vocabulary indexed by id."""
    word_ids = create_word_ids()
    stream = encode_sentences(sentences, word_ids.__getitem__)
    return stream, list_words(word_ids)


def create_word_ids() -> defaultdict[str, int]:
    """Return a table that has the markers, and assigns the next id to each new word."""
    return defaultdict(itertools.count(len(SPECIAL_TOKENS)).__next__, MARKER_SPELLINGS)


def list_words(word_ids: Iterable[str]) -> list[str]:
    """Return the words of a table from `create_word_ids`, indexed by id."""
    return [*SPECIAL_TOKENS, *(word for word in word_ids if word not in MARKER_SPELLINGS)]
