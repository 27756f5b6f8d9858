"""Transcripts in text files: plain text, SRT subtitles, and Audacity's labels."""

import math
import re
from pathlib import Path

from sslkd.data.tiers import Entry
from sslkd.data.transcripts import Sentence, build_sentences, clean_entries
from sslkd.errors import UserError
from sslkd.io.textfile import Line, read_lines

TEXT_SUFFIXES = (".srt", ".lab", ".txt")
_TIMESTAMP = r"(?:(\d{1,4}):)?(\d\d?):(\d\d?(?:[,.]\d{1,6})?)"
_CUE_TIMES = re.compile(rf"{_TIMESTAMP}\s*-->\s*{_TIMESTAMP}(?:\s.*)?")
_CUE_MARKUP = re.compile(r"</?(?:[biu]|font[^<>]*)>|\{\\[^{}]*\}", re.IGNORECASE)
_TIMED_LINE = re.compile(r"(\d+[.,]\d+)\s+(\d+[.,]\d+)(?:\s+(.*))?")
# TIMIT's sample numbers, and HTK's units of 100 ns.
_INTEGER_TIMED_LINE = re.compile(r"(\d+)\s+\d{4,}\s+(.*)")


def read_text_transcript(path: Path) -> list[Sentence]:
    """Return the sentences of an .srt, .lab or .txt file. Plain text is one sentence, of infinite duration."""
    lines = list(read_lines(path))
    if path.suffix.lower() == ".srt":
        return build_sentences(_parse_subtitles(lines))
    # Audacity gives a label's frequency range on a line that starts with a backslash.
    timed_lines = [_TIMED_LINE.fullmatch(line.text) for line in lines if not line.text.startswith("\\\t")]
    if all(timed_lines):
        rows = (match.groups("") for match in timed_lines if match)
        return build_sentences((_parse_decimal(start), _parse_decimal(end), text) for start, end, text in rows)
    texts = [line.text for line in lines]
    matches = list(filter(None, map(_INTEGER_TIMED_LINE.fullmatch, texts)))
    if len(matches) == len(lines) > 1:
        return []  # timed labels in a unit that the file does not state, usually phones
    if len(matches) == len(lines) and matches[0][1] == "0":
        texts = [matches[0][2]]
    elif lines[0].fields[0] == path.stem and re.search(r"[-_]\d", path.stem):  # a line of Kaldi's `text`
        texts[0] = lines[0].value
    return [Sentence(*entry) for entry in clean_entries([(0.0, math.inf, " ".join(texts))])]


def _parse_decimal(field: str) -> float:
    return float(field.replace(",", "."))


def _parse_timestamp(hours: str, minutes: str, seconds: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + _parse_decimal(seconds)


def _parse_subtitles(lines: list[Line]) -> list[Entry]:
    cues: list[tuple[float, float, list[str]]] = []
    for index, line in enumerate(lines):
        is_cue_number = line.text.isdigit() and index + 1 < len(lines) and "-->" in lines[index + 1].text
        if match := _CUE_TIMES.fullmatch(line.text):
            start, end = _parse_timestamp(*match.groups("0")[:3]), _parse_timestamp(*match.groups("0")[3:])
            if end < start:
                raise UserError(f"{line.location}: the cue ends before it starts; correct its times")
            cues.append((start, end, []))
        elif not is_cue_number:
            if not cues or "-->" in line.text:
                expected = "times such as '00:00:01,250 --> 00:00:03,000'"
                raise UserError(f"{line.location}: expected {expected}, found '{line.text[:80]}'")
            cues[-1][2].append(_CUE_MARKUP.sub("", line.text))
    return [(start, end, " ".join(texts)) for start, end, texts in cues]
