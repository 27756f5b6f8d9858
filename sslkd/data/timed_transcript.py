"""Recognition output: the timed tokens of one recording or utterance, written as text, SRT, CTM, TextGrid or ELAN."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.data.annotations import ANNOTATION_SUFFIXES, is_elan_file
from sslkd.data.intervals import Interval, format_ctm_lines
from sslkd.data.textgrid import read_textgrid, write_textgrid
from sslkd.data.tiers import Entry
from sslkd.errors import prefix_errors
from sslkd.io.atomic import write_lines

SUFFIXES_BY_FORMAT = ANNOTATION_SUFFIXES | {"ctm": ".ctm", "srt": ".srt", "txt": ".txt"}
_SUBTITLE_LINE_LENGTH = 42
# Praat refuses a TextGrid whose time domain is empty.
_MIN_GRID_SECONDS = 0.01


def write_tiers(
    path: Path,
    tiers: Mapping[str, Sequence[Entry]],
    duration: float,
    audio_path: Path | None,
    base_path: Path | None = None,
) -> None:
    """Write a TextGrid or an ELAN file, by the suffix of `path`: the content of `base_path`, followed by `tiers`.

    Each tier's entries are sorted and disjoint. An ELAN file requires `audio_path`, which it links to.
    """
    if not is_elan_file(path):
        write_textgrid(path, tiers, duration or _MIN_GRID_SECONDS, read_textgrid(base_path) if base_path else None)
        return
    from sslkd.data.elan import ElanDocument

    assert audio_path
    document = ElanDocument.read(base_path) if base_path else ElanDocument.create(audio_path, path.parent)
    with prefix_errors(base_path):
        document.add_tiers(tiers, audio_path)
    document.write(path)


class TimedTranscript(NamedTuple):
    """Sorted, disjoint tokens and the duration of their audio, in seconds."""

    key: str
    tokens: Sequence[Interval]
    duration: float
    confidences: Sequence[float] | None = None
    """One for each token, from 0 to 1."""
    audio_path: Path | None = None
    """The media file that an ELAN document links to."""
    phrases: Sequence[Interval] | None = None
    """The text of runs of tokens, which are then words. None if the tokens are phones."""

    def format_ctm(self) -> Iterator[str]:
        """Return a CTM line for each token, with its confidence, if any, in the sixth field."""
        lines = format_ctm_lines(self.key, self.tokens)
        return lines if self.confidences is None else map("{} {:.2f}".format, lines, self.confidences)

    def write(self, path: Path, tier_prefix: str = "", base_path: Path | None = None) -> None:
        """Write the format that the suffix of `path` names. Tiers are appended to the content of `base_path`."""
        if path.suffix == SUFFIXES_BY_FORMAT["ctm"]:
            write_lines(path, self.format_ctm())
        elif path.suffix == SUFFIXES_BY_FORMAT["txt"]:
            write_lines(path, (phrase.symbol for phrase in self.phrases or ()))
        elif path.suffix == SUFFIXES_BY_FORMAT["srt"]:
            write_lines(path, _format_subtitles(self.phrases or ()))
        else:
            write_tiers(path, self._build_tiers(tier_prefix), self.duration, self.audio_path, base_path)

    def _build_tiers(self, prefix: str) -> dict[str, Sequence[Interval]]:
        tiers = {"phones": self.tokens} if self.phrases is None else {"phrases": self.phrases, "words": self.tokens}
        if self.confidences is not None:
            pairs = zip(self.tokens, self.confidences, strict=True)
            tiers["confidence"] = [token._replace(symbol=f"{value:.2f}") for token, value in pairs]
        return {prefix + name: entries for name, entries in tiers.items()}


def _format_subtitles(phrases: Sequence[Interval]) -> Iterator[str]:
    """Yield the lines of an SRT file that has one cue for each phrase."""
    for number, (start, end, text) in enumerate(phrases, 1):
        yield from (str(number), f"{_format_timestamp(start)} --> {_format_timestamp(end)}")
        yield from textwrap.wrap(text, _SUBTITLE_LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
        yield ""


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
