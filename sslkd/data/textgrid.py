"""Praat's TextGrid files: the long, short and chronological text formats.

As in Praat's manual ("TextGrid file formats"), a file is a stream of numbers, quoted strings and <flags>.
All other text, such as `xmin =` and `item [1]:`, is a comment.
"""

import codecs
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.data.tiers import Entry, Tier, find_unused_name
from sslkd.errors import UserError, prefix_errors
from sslkd.io.atomic import write_lines

_CHRONOLOGICAL_HEADER = "Praat chronological TextGrid text file"
_TOKEN = re.compile(
    r"""(?: [\s=]++ | ![^\n]*+ | \[[\d\ ]*+\] | (?![-+]?\.?\d)[^\s="<]++ )*+
        (?: "(?P<string>(?:[^"]++|"")*+)"(?![^\s!]) | <(?P<flag>\w++)> | (?P<number>[^\s"<!]++)
          | (?P<end>\Z) | (?P<invalid>.) )""",
    re.VERBOSE,
)


class TextGrid(NamedTuple):
    """A time domain in seconds, and its tiers in file order. Tier names need not be unique."""

    start: float
    end: float
    tiers: Sequence[Tier]


class _Tokenizer:
    """The tokens of a TextGrid's text, with one token of look-ahead."""

    def __init__(self, text: str) -> None:
        self._matches = _TOKEN.finditer(text)
        self._match = next(self._matches)

    @property
    def next_kind(self) -> str:
        """The name of the group in _TOKEN that the next token matches."""
        return self._match.lastgroup or "invalid"

    def create_error(self, expected: str) -> UserError:
        """Describe the next token, where the description `expected` was required."""
        if self.next_kind == "end":
            return UserError(f"expected {expected}, found the end of the file; it is truncated, so copy it again")
        text, offset = self._match.string, self._match.start(self.next_kind)
        line_number = text.count("\n", 0, offset) + 1
        excerpt = text[offset : offset + 40].partition("\n")[0].strip()
        problem = f"expected {expected}, found '{excerpt}'"
        return UserError(f"line {line_number}: {problem}; correct it, or save it from Praat")

    def read_token(self, kind: str, expected: str, choices: Sequence[str] = ()) -> str:
        """Consume a token of `kind`, which must be one of `choices` if there are any."""
        if self._match.lastgroup != kind or (choices and self._match[kind] not in choices):
            raise self.create_error(expected)
        token, self._match = self._match[kind], next(self._matches)
        return token

    def read_string(self) -> str:
        """Consume a quoted string, and return it unescaped."""
        return self.read_token("string", "a string in double quotes, with inner quotes doubled").replace('""', '"')

    def read_number(self, expected: str = "a time in seconds, such as 1.25") -> float:
        """Consume a finite number."""
        try:
            number = float(self._match["number"] or "nan")
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.create_error(expected)
        self._match = next(self._matches)
        return number


def read_textgrid(path: Path) -> TextGrid:
    """Read a TextGrid in UTF-8 or UTF-16, with its times and text unmodified."""
    content = path.read_bytes()
    with prefix_errors(path):
        if content.startswith(b"ooBinaryFile"):
            raise UserError("is a binary TextGrid; in Praat, use 'Save as text file'")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
            if "\0" in text:
                raise UnicodeError
        except UnicodeError:
            raise UserError("is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8") from None
        return _parse_textgrid(_Tokenizer(text.replace("\r\n", "\n").replace("\r", "\n")))


def _parse_textgrid(tokens: _Tokenizer) -> TextGrid:
    headers = ("ooTextFile", "ooTextFile short", _CHRONOLOGICAL_HEADER)
    if tokens.read_token("string", 'the TextGrid header "ooTextFile"', headers) == _CHRONOLOGICAL_HEADER:
        return _parse_chronological_body(tokens)
    tokens.read_token("string", 'the object class "TextGrid"', ["TextGrid"])
    start, end = tokens.read_number(), tokens.read_number()
    has_tiers = tokens.read_token("flag", "<exists>", ["exists", "absent"]) == "exists"
    tier_count = tokens.read_number("the number of tiers") if has_tiers else 0
    tiers: list[Tier] = []
    # Scripts that edit a TextGrid can leave a count too low. Data beyond a count is read, not discarded.
    while len(tiers) < tier_count or tokens.next_kind != "end":
        tier = _parse_tier_header(tokens)
        entry_count = tokens.read_number("the number of intervals or points")
        entries: list[Entry] = []
        while len(entries) < entry_count or tokens.next_kind == "number":
            entries.append(_parse_entry(tokens, tier))
        tiers.append(tier._replace(entries=entries))
    return TextGrid(start, end, tiers)


def _parse_chronological_body(tokens: _Tokenizer) -> TextGrid:
    start, end = tokens.read_number(), tokens.read_number()
    tiers = [_parse_tier_header(tokens) for _ in range(int(tokens.read_number("the number of tiers")))]
    entries: dict[str, list[Entry]] = {str(number): [] for number in range(1, len(tiers) + 1)}
    tier_numbers = list(entries)
    while tiers and tokens.next_kind != "end":
        number = tokens.read_token("number", f"a tier number from 1 to {len(tiers)}", tier_numbers)
        entries[number].append(_parse_entry(tokens, tiers[int(number) - 1]))
    tiers = [tier._replace(entries=entries[number]) for number, tier in zip(tier_numbers, tiers, strict=True)]
    return TextGrid(start, end, tiers)


def _parse_tier_header(tokens: _Tokenizer) -> Tier:
    tier_class = tokens.read_token("string", '"IntervalTier" or "TextTier"', ["IntervalTier", "TextTier"])
    return Tier(tokens.read_string(), tokens.read_number(), tokens.read_number(), (), tier_class == "IntervalTier")


def _parse_entry(tokens: _Tokenizer, tier: Tier) -> Entry:
    start = tokens.read_number()
    return start, tokens.read_number() if tier.is_interval_tier else start, tokens.read_string()


def write_textgrid(
    path: Path, tiers: Mapping[str, Sequence[Entry]], duration: float, base: TextGrid | None = None
) -> None:
    """Write the long format: the tiers of `base` unchanged, then `tiers`, whose intervals are sorted and disjoint."""
    grid = base or TextGrid(0.0, round(duration, 7), [])
    rounded = {
        name: [(round(start, 7), round(end, 7), text) for start, end, text in entries]
        for name, entries in tiers.items()
    }
    start = min([grid.start, *(entries[0][0] for entries in rounded.values() if entries)])
    end = max([grid.end, *(entries[-1][1] for entries in rounded.values() if entries)])
    all_tiers = list(grid.tiers)
    for name, entries in rounded.items():
        unused_name = find_unused_name(name, {tier.name for tier in all_tiers})
        all_tiers.append(Tier(unused_name, start, end, list(_fill_gaps(entries, start, end))))
    write_lines(path, _format_textgrid(TextGrid(start, end, all_tiers)))


def _fill_gaps(entries: Sequence[Entry], start: float, end: float) -> Iterator[Entry]:
    """Praat requires the intervals of a tier to partition its time domain."""
    time = start
    for entry_start, entry_end, text in entries:
        if entry_start > time:
            yield time, entry_start, ""
            time = entry_start
        if entry_end > time:
            yield time, entry_end, text
            time = entry_end
    if end > time or not entries:
        yield time, end, ""


def _format_textgrid(grid: TextGrid) -> Iterator[str]:
    yield 'File type = "ooTextFile"\nObject class = "TextGrid"\n'
    yield _format_fields(0, xmin=grid.start, xmax=grid.end)
    yield f"tiers? <exists> \nsize = {len(grid.tiers)} \nitem []: "
    for tier_number, tier in enumerate(grid.tiers, 1):
        tier_class, unit = ("IntervalTier", "intervals") if tier.is_interval_tier else ("TextTier", "points")
        yield f"    item [{tier_number}]:"
        yield _format_fields(8, **{"class": tier_class}, name=tier.name, xmin=tier.start, xmax=tier.end)
        yield f"        {unit}: size = {len(tier.entries)} "
        for number, (start, end, text) in enumerate(tier.entries, 1):
            yield f"        {unit} [{number}]:"
            if tier.is_interval_tier:
                yield _format_fields(12, xmin=start, xmax=end, text=text)
            else:
                yield _format_fields(12, number=start, mark=text)


def _format_fields(indent: int, **fields: float | str) -> str:
    return "\n".join(f"{' ' * indent}{key} = {_format_value(value)} " for key, value in fields.items())


def _format_value(value: float | str) -> str:
    return '"' + value.replace('"', '""') + '"' if isinstance(value, str) else repr(float(value)).removesuffix(".0")
