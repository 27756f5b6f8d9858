"""Reads and writes n-gram models in the ARPA format.

The format has no formal definition. The reader accepts what SRILM or Kaldi's arpa2fst accepts, if the file is complete.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from sslkd.errors import UserError, prefix_errors
from sslkd.io.columns import Columns, parse_blocks
from sslkd.io.textfile import Block
from sslkd.lm.entries import NgramEntries, build_model
from sslkd.lm.ngram import NgramModel
from sslkd.lm.options import MAX_ORDER
from sslkd.lm.text import END, START, create_word_ids, list_words, open_text_output, read_text_blocks

log = logging.getLogger(__name__)

MAX_NGRAMS = 400_000_000
_LOG_10 = math.log(10)
_TITLE = re.compile(r"^[^\S\n]*(\\\S*)[^\S\n]*$", re.MULTILINE)
_COUNT_LINE = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})", re.IGNORECASE)
# The first line of IRSTLM's intermediate and quantized formats, whose values are not those of a back-off model.
_IRSTLM_HEADER = re.compile(r"\s*([iq]ARPA)(?: +\d+)* *\n")
# Rounding makes a log10-probability of 0 slightly positive.
_ROUNDING_TOLERANCE = 1e-3
_WRITE_BATCH_SIZE = 100_000

_Sections = Iterator[tuple[str, Iterator[Block]]]


def _format_entries(model: NgramModel, order: int, nodes: np.ndarray, vocabulary: np.ndarray) -> str:
    word_columns, prefixes = [], nodes
    for _ in range(order):
        prefixes, word_ids = np.divmod(model.trie.keys[prefixes], 1 << 32)
        word_columns.append(vocabulary[word_ids].tolist())
    texts = map(" ".join, zip(*reversed(word_columns), strict=True))
    log_probs, backoffs = ((values[nodes] / _LOG_10).tolist() for values in (model.log_probs, model.backoffs))
    return "".join(
        f"{log_prob:.6f}\t{text}\t{backoff:.6f}\n" if backoff else f"{log_prob:.6f}\t{text}\n"
        for log_prob, text, backoff in zip(log_probs, texts, backoffs, strict=True)
    )


def write_arpa(model: NgramModel, path: Path) -> None:
    """Write `model` to `path`, which is compressed if its suffix is .gz."""
    offsets, vocabulary = model.trie.order_offsets, np.array(model.words, object)
    orders = [order for order in range(1, model.trie.order + 1) if offsets[order + 1] > offsets[order]]
    header = "".join(f"ngram {order}={offsets[order + 1] - offsets[order]}\n" for order in orders)
    with open_text_output(path) as stream:
        stream.write(f"\\data\\\n{header}".encode())
        for order in orders:
            stream.write(f"\n\\{order}-grams:\n".encode())
            for start in range(offsets[order], offsets[order + 1], _WRITE_BATCH_SIZE):
                nodes = np.arange(start, min(start + _WRITE_BATCH_SIZE, offsets[order + 1]))
                stream.write(_format_entries(model, order, nodes, vocabulary).encode())
        stream.write(b"\n\\end\\\n")


def _iterate_sections(path: Path) -> _Sections:
    """Yield each title in lower case, and the text under it. The text before the first title has the title ''."""

    def iterate_titled_blocks() -> Iterator[tuple[str, Block]]:
        title = ""
        for block in read_text_blocks(path):
            if block.number == 1 and (match := _IRSTLM_HEADER.match(block.text)):
                raise UserError(f"{path}: is in IRSTLM's {match[1]} format; convert it with compile-lm --text=yes")
            for is_title, part in block.split(_TITLE) if "\\" in block.text else [(False, block)]:
                if is_title:
                    title = part.text.lower()
                else:
                    yield title, part

    return ((title, map(itemgetter(1), group)) for title, group in groupby(iterate_titled_blocks(), itemgetter(0)))


def _check_limits(path: Path, order: int, ngram_count: int) -> None:
    if order > MAX_ORDER or ngram_count > MAX_NGRAMS:
        raise UserError(f"{path}: exceeds the limits of order {MAX_ORDER} and {MAX_NGRAMS:,} n-grams; prune it")


def _read_header(path: Path, sections: _Sections) -> dict[int, int]:
    """Return the declared number of n-grams of each order."""
    blocks = next((blocks for title, blocks in sections if title == "\\data\\"), None)
    if blocks is None:
        raise UserError(f"{path}: is not an ARPA file, since it has no line \\data\\; create one with train-lm")
    declared_counts = {}
    for line in chain.from_iterable(map(Block.iterate_lines, blocks)):
        if match := _COUNT_LINE.fullmatch(text := line.text.partition("#")[0].strip()):
            declared_counts[int(match[1])] = int(match[2])
        elif text:
            raise UserError(f"{line.location}: expected 'ngram ORDER=COUNT' or \\1-grams:, found '{line.text[:80]}'")
    if not declared_counts.get(1):
        raise UserError(f"{path}: declares no 1-grams after \\data\\; write it again")
    _check_limits(path, max(declared_counts), sum(declared_counts.values()))
    return declared_counts


class _EntryParser:
    """Parses the sections of one file, and assigns ids to their words."""

    def __init__(self, path: Path) -> None:
        self._path, self.word_ids = path, create_word_ids()
        self.line_counts, self.positive_count = Counter[int](), 0

    def parse_section(self, blocks: Iterator[Block], order: int) -> NgramEntries:
        """Parse the n-grams of `order` in `blocks`, converting base-10 logarithms to natural ones."""
        parts = [NgramEntries(np.empty((0, order), np.int32), np.empty((0, 2), np.float32))]
        for word_ids, values in parse_blocks(blocks, lambda columns: self._parse_columns(columns, order)):
            self.line_counts[order] += len(values)
            _check_limits(self._path, order, self.line_counts.total())
            self.positive_count += int((values[:, 0] > _ROUNDING_TOLERANCE).sum())
            # N-grams such as IRSTLM's '<s> <s>' and CMUCLMTK's '</s> <s>' cannot occur in a sentence.
            is_valid = (word_ids[:, 1:] != START).all(axis=1) & (word_ids[:, :-1] != END).all(axis=1)
            log_values = np.clip(values[is_valid], -99, (0, 99)) * _LOG_10
            parts.append(NgramEntries(word_ids[is_valid], log_values.astype(np.float32)))
        return NgramEntries(*map(np.concatenate, zip(*parts, strict=True)))

    def _parse_columns(self, columns: Columns, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Return word ids [n-gram, order], and log10-probabilities and back-off weights [n-gram, 2]."""
        fields, offsets, has_backoff = columns.fields, columns.line_offsets, columns.field_counts == order + 2
        values = np.zeros((len(columns), 2))
        try:
            if not (has_backoff | (columns.field_counts == order + 1)).all():
                raise ValueError
            values[:, 0], values[has_backoff, 1] = columns[0], fields[offsets[has_backoff] + order + 1]
            if not (values < np.inf).all():
                raise ValueError
        except ValueError:
            raise columns.make_format_error(
                f"a log-probability, {order} word(s) and an optional back-off weight"
            ) from None
        words = fields[offsets[:, None] + np.arange(1, order + 1)].ravel().tolist()
        return np.fromiter(map(self.word_ids.__getitem__, words), np.int32).reshape(-1, order), values


def read_arpa(path: Path) -> NgramModel:
    """Read the model in `path`, which is compressed if its suffix is .gz."""
    sections, parser = _iterate_sections(path), _EntryParser(path)
    declared_counts = _read_header(path, sections)
    entries: list[NgramEntries] = []
    title, blocks = next(sections, ("", iter(())))
    for order in count(1):
        if title == f"\\{order}-grams:":
            entries.append(parser.parse_section(blocks, order))
            title, blocks = next(sections, ("", iter(())))
        elif declared_counts.get(order) == 0:
            entries.append(parser.parse_section(iter(()), order))
        else:
            break
    if title != "\\end\\" or len(entries) < max(declared_counts):
        expected = f"\\{order}-grams:" if order <= max(declared_counts) else "\\end\\"
        actual = f"'{title[:20]}'" if title else "the end of the file"
        raise UserError(f"{path}: expected '{expected}', found {actual}; the file may be truncated")
    if 2 * parser.positive_count > parser.line_counts.total():
        raise UserError(f"{path}: most of its log-probabilities are positive; write them as base-10 logarithms")
    if parser.positive_count:
        log.warning("%s: %d positive log-probabilities are read as 0", path, parser.positive_count)
    for order in range(1, len(entries) + 1):
        if (actual_count := parser.line_counts[order]) != (declared_count := declared_counts.get(order, 0)):
            log.warning("%s: has %d %d-grams, but its header declares %d", path, actual_count, order, declared_count)
    with prefix_errors(path):
        return build_model(list_words(parser.word_ids), entries, str(path))
