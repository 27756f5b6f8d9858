"""The tiers of an annotation file, independent of its format."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

from sslkd.errors import UserError
from sslkd.io.textfile import normalize_text

# Times that were rounded to 10 ms can overlap by this much.
ROUNDING_SECONDS = 0.0101
PHONE_TIER_NAMES = ("phones", "phone")

# Start and end in seconds, and text.
Entry = tuple[float, float, str]


class Tier(NamedTuple):
    """A tier as its file stores it. The entries of a point tier have start == end."""

    name: str
    start: float
    end: float
    entries: Sequence[Entry]
    is_interval_tier: bool = True

    def normalize_entries(self) -> list[Entry]:
        """Return sorted, disjoint intervals of positive duration from time 0 on, with text as an NFC token or ''.

        An overlap of at most ROUNDING_SECONDS is trimmed. A longer overlap of two labels is an error.
        """
        intervals: list[Entry] = []
        for start, end, text in sorted(self.entries):
            start, token = max(start, 0.0), normalize_token(text)
            if end < start - ROUNDING_SECONDS and end > 0 and token:
                raise UserError(
                    f"tier '{self.name}': '{token}' at {start:g} s ends before it starts; correct its times"
                )
            if end > start and intervals and intervals[-1][1] > start:
                previous_start, previous_end, previous_token = intervals[-1]
                overlap = min(previous_end, end) - start
                if overlap > ROUNDING_SECONDS and token and previous_token:
                    problem = f"'{previous_token}' overlaps '{token}' at {start:g} s"
                    raise UserError(f"tier '{self.name}': {problem}; correct their times")
                if previous_token and (not token or end < previous_end):
                    start = previous_end
                elif previous_start < start:
                    intervals[-1] = (previous_start, start, previous_token)
                else:
                    start = intervals.pop()[0]
            if end > start:
                intervals.append((start, end, token))
        return intervals

    def check_complete(self) -> None:
        """Raise UserError unless the entries reach the tier's end, as those of an untruncated TextGrid do."""
        if self.end - max((end for _, end, _ in self.entries), default=float("-inf")) > ROUNDING_SECONDS:
            raise UserError(f"the tier '{self.name}' stops before its end; is the file cut short?")


def normalize_token(text: str) -> str:
    """Return `text` in NFC with '_' for each run of whitespace, so that it is one field of a Kaldi table."""
    return "_".join(normalize_text(text).split())


def fold_name(text: str) -> str:
    """Return the case-folded token by which the names of tiers, speakers and files are compared."""
    return normalize_token(text.casefold())


def split_tier_name(name: str) -> tuple[str, str]:
    """Split 'SPEAKER - phones' (Montreal Forced Aligner) or 'phones@SPEAKER' (ELAN) into folded kind and speaker."""
    kind, _, speaker = name.partition("@") if "@" in name else name.rpartition(" - ")[::-1]
    return fold_name(kind), speaker.strip()


def find_unused_name(name: str, used_names: Collection[str]) -> str:
    """Return `name`, or the first of 'name 2', 'name 3', ... that is not in `used_names`."""
    candidates = (f"{name} {number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)
