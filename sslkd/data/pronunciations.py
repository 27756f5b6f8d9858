"""Lexicon files: Kaldi's lexicon, lexiconp and lexiconp_silprob, CMUdict, and the Montreal Forced Aligner's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from sslkd.errors import UserError
from sslkd.io.textfile import Line, read_lines, split_tokens

Pronunciations = list[tuple[str, ...]]

_COMMENT = re.compile(r"^(;;;|#+(\s|$))|\s#")
_VARIANT_NUMBER = re.compile(r"(?<=.)\(\d+\)$")
_NUMBER = re.compile(r"(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# The pronunciation's probability, the probability of silence after it, and two factors for silence before it.
_MAX_PROBABILITY_COLUMNS = 4


def read_lexicon(path: Path) -> dict[str, Pronunciations]:
    """Return each word's pronunciations in NFC, without probabilities, variant numbers or comments."""
    entries = list(_read_entries(path))
    if not entries:
        raise UserError(f"{path}: is empty; fill it, or remove it")
    has_probability = [bool(fields) and _is_probability(fields[0]) for _, _, fields in entries]
    digit_phones = _find_digit_phones(entries, has_probability) if any(has_probability) else set()
    is_lexiconp = all(has_probability)
    words: dict[str, Pronunciations] = defaultdict(list)
    for (line, word, fields), is_candidate in zip(entries, has_probability, strict=True):
        column_count = _count_probability_columns(line, fields, digit_phones, is_lexiconp) if is_candidate else 0
        if not (phones := tuple(fields[column_count:])):
            raise UserError(f"{line.location}: expected 'word [probability] phone...', found {line.text[:80]!r}")
        if phones not in (pronunciations := words[_VARIANT_NUMBER.sub("", word)]):
            pronunciations.append(phones)
    return dict(words)


def _read_entries(path: Path) -> Iterator[tuple[Line, str, list[str]]]:
    """Yield each entry's line, its word, and the fields between the word and any comment."""
    for line in read_lines(path):
        comment = _COMMENT.search(line.text) if "#" in line.text or line.text[0] == ";" else None
        if fields := split_tokens(line.text[: comment.start()] if comment else line.text):
            yield line, fields[0], fields[1:]


def _is_probability(field: str) -> bool:
    return field == "1" or (not field.isdigit() and bool(_NUMBER.fullmatch(field)))


def _find_digit_phones(entries: Sequence[tuple[Line, str, list[str]]], has_probability: Sequence[bool]) -> set[str]:
    """Return the integers that occur where no probability can, as X-SAMPA's phones 1 and 9 do."""
    phones: set[str] = set()
    for (_, _, fields), is_candidate in zip(entries, has_probability, strict=True):
        phones.update(fields[min(len(_get_leading_numbers(fields)), len(fields) - 1) if is_candidate else 0 :])
    return set(filter(str.isdigit, phones))


def _get_leading_numbers(fields: Sequence[str]) -> list[str]:
    return list(takewhile(_NUMBER.fullmatch, fields[:_MAX_PROBABILITY_COLUMNS]))


def _count_probability_columns(line: Line, fields: Sequence[str], digit_phones: set[str], is_lexiconp: bool) -> int:
    """Return how many of `fields` precede the phones, given that the first can be a probability."""
    numbers = _get_leading_numbers(fields)
    column_count = max((index + 1 for index, number in enumerate(numbers) if number not in digit_phones), default=0)
    if column_count > 1 and len(numbers) == _MAX_PROBABILITY_COLUMNS < len(fields):
        return _MAX_PROBABILITY_COLUMNS
    if column_count > 1 and all(map(str.isdigit, numbers[1:])):
        column_count = int(numbers[0] not in digit_phones)
    has_tab_separated_one = bool(re.match(r"\S+\t1\t\S+ ", line.text))
    return max(column_count, int(len(fields) > 1 and (is_lexiconp or has_tab_separated_one)))
