"""A user's Praat or ELAN file: its tiers, and the phone labels in the tier that a query selects."""

import logging
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.data.intervals import SILENCE, Interval
from sslkd.data.textgrid import read_textgrid
from sslkd.data.tiers import PHONE_TIER_NAMES, Tier, fold_name, split_tier_name
from sslkd.errors import UserError, prefix_errors

log = logging.getLogger(__name__)

ANNOTATION_SUFFIXES = {"textgrid": ".TextGrid", "eaf": ".eaf"}
OUTPUT_TIER_PREFIX = "sslkd"
_SILENCE_SYMBOLS = (SILENCE, "sp", "pau", "h#", "silence", "pause", "<sil>", "<p:>", "_")
_CHANNEL_NAME = re.compile(r"(?:ch|channel)_?(\d+)|([12ab]|left|right)")
_MIN_SILENCE_SECONDS = 1e-3


class TierQuery(NamedTuple):
    """Which tier labels a recording."""

    name: str | None = None
    speaker: str | None = None
    """The recording's speaker in speakers.txt."""
    known_speakers: Collection[str] = ()
    """All speakers of speakers.txt, case-folded."""
    channel: int = -1


class Labels(NamedTuple):
    """The labelled intervals of one tier, in seconds of the recording."""

    tier_name: str = ""
    intervals: Sequence[Interval] = ()
    other_speech: Sequence[tuple[float, float]] = ()
    """Sorted, disjoint spans that the tiers of other speakers annotate."""

    def resolve_silences(self, fill_seconds: float | None) -> list[Interval]:
        """Return the intervals, with silence in the gaps up to `fill_seconds` if given, and never over other speech."""
        intervals = list(self.intervals)
        if intervals and fill_seconds is not None:
            gap_starts = [0.0, *(interval.end for interval in intervals)]
            gap_ends = [*(interval.start for interval in intervals), fill_seconds]
            intervals += [Interval(start, end, SILENCE) for start, end in zip(gap_starts, gap_ends, strict=True)]
        return sorted(part for interval in intervals for part in self._exclude_other_speech(interval))

    def _exclude_other_speech(self, interval: Interval) -> Iterator[Interval]:
        start, end, symbol = interval
        if not is_silence(symbol):
            yield interval
            return
        index = bisect_right(self.other_speech, start, key=lambda span: span[1])
        while start < end:
            speech_start, speech_end = self.other_speech[index] if index < len(self.other_speech) else (end, end)
            if (part := Interval(start, min(speech_start, end), symbol)).end - start > _MIN_SILENCE_SECONDS:
                yield part
            start, index = speech_end, index + 1


class TierName(NamedTuple):
    """A tier's name, and its parts. The qualifier names a speaker or a channel."""

    text: str
    kind: str
    qualifier: str
    speaker: str
    """The qualifier, or else ELAN's PARTICIPANT. `kind`, `qualifier` and `speaker` are case-folded tokens."""
    participant: str = ""
    parent: str = ""
    linguistic_type: str = ""

    @classmethod
    def parse(cls, text: str, participant: str = "", parent: str = "", linguistic_type: str = "") -> "TierName":
        """Split the tier name `text`; `participant` is the speaker if the name has none."""
        kind, qualifier = split_tier_name(text)
        return cls(
            text, kind, fold_name(qualifier), fold_name(qualifier or participant), participant, parent, linguistic_type
        )

    def is_of_other_speaker(self, selected: "TierName") -> bool:
        """Return whether the speakers differ. If `selected` names none, only tiers of the same kind can differ."""
        return self.speaker not in ("", selected.speaker) and (bool(selected.speaker) or self.kind == selected.kind)

    @property
    def channel(self) -> int | None:
        """The channel index that the qualifier names, counting from A, 1 or left."""
        if not (match := _CHANNEL_NAME.fullmatch(self.qualifier)):
            return None
        return max(int(match[1]) - 1, 0) if match[1] else int(match[2] in ("2", "b", "right"))


def is_silence(symbol: str) -> bool:
    """Return whether `symbol` is one of the usual labels of a pause."""
    return symbol.casefold() in _SILENCE_SYMBOLS


def is_elan_file(path: Path) -> bool:
    """Return whether `path` has the suffix of an ELAN file, in any letter case."""
    return path.suffix.lower() == ANNOTATION_SUFFIXES["eaf"]


class AnnotationFile:
    """The interval tiers of a TextGrid or an ELAN file, in seconds of the recording `audio_path`."""

    def __init__(self, path: Path, audio_path: Path) -> None:
        self.path, self._audio_path, self._document = path, audio_path, None
        if is_elan_file(path):
            from sslkd.data.elan import ElanDocument

            self._document = document = ElanDocument.read(path)
            attributes = document.tier_names, document.participants, document.parent_names, document.type_names
            self.names = list(map(TierName.parse, *attributes))
        else:
            self._tiers = [tier for tier in read_textgrid(path).tiers if tier.is_interval_tier]
            self.names = [TierName.parse(tier.name) for tier in self._tiers]

    def load_tier(self, index: int) -> tuple[Tier, int]:
        """Return a tier, and the number of its annotations that have no times."""
        return self._document.read_tier(index, self._audio_path) if self._document else (self._tiers[index], 0)


def read_tier(path: Path, audio_path: Path, query: TierQuery, require_complete: bool = False) -> Labels:
    """Read the tier that `query` selects: by default the tier 'phones', or else the only one.

    With `require_complete`, it is an error if a gap between the labels could be anything but silence.
    """
    file = AnnotationFile(path, audio_path)
    names, load_tier = file.names, file.load_tier
    with prefix_errors(path):
        if (selected := _select_tier(names, query)) is None:
            return Labels()
        tier, unaligned_count = load_tier(selected)
        intervals = [Interval(*entry) for entry in tier.normalize_entries() if entry[2]]
        if unaligned_count:
            problem = f"{unaligned_count} annotations of the tier '{tier.name}' are unaligned or symbolic subdivisions"
            if require_complete:
                raise UserError(f"{problem}; align them in ELAN")
            log.warning("%s: %s, so they stay unlabelled", path, problem)
        if require_complete:
            tier.check_complete()
        other_tiers = [load_tier(i)[0] for i, name in enumerate(names) if name.is_of_other_speaker(names[selected])]
    return Labels(tier.name, intervals, _merge_speech(other_tiers))


def _merge_speech(tiers: Sequence[Tier]) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for start, end, text in sorted(entry for tier in tiers for entry in tier.entries):
        if end > start and text.strip() and not is_silence(text.strip()):
            if spans and start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
    return spans


def find_named_tiers(names: Sequence[TierName], name: str) -> list[int]:
    """Return the indices of the tiers that `name` selects: by full name, or else every speaker's tier of that kind."""
    indices = range(len(names))
    return (
        [i for i in indices if names[i].text == name]
        or [i for i in indices if fold_name(names[i].text) == fold_name(name)]
        or [i for i in indices if names[i].kind == fold_name(name)]
    )


def list_user_tiers(names: Sequence[TierName]) -> list[int]:
    """Return the indices of the tiers that are not a model's output."""
    return [index for index, name in enumerate(names) if not name.text.startswith(OUTPUT_TIER_PREFIX)]


def find_label_tiers(names: Sequence[TierName], name: str | None) -> list[int]:
    """Return the indices of the tiers that `name` selects: by default those named 'phones', or else the only one."""
    if name:
        return find_named_tiers(names, name)
    user_indices = list_user_tiers(names)
    matches = [index for index in user_indices if names[index].kind in PHONE_TIER_NAMES]
    return matches or (user_indices if len(user_indices) == 1 else [])


def _select_tier(names: Sequence[TierName], query: TierQuery) -> int | None:
    if not query.name and not list_user_tiers(names):
        return None
    matches = find_label_tiers(names, query.name)
    # A tier of the recording's speaker or channel takes precedence over a tier that names none.
    qualified_matches = [i for i in matches if query.speaker and names[i].speaker == fold_name(query.speaker)]
    qualified_matches = qualified_matches or [i for i in matches if names[i].channel == query.channel]
    matches = qualified_matches or [i for i in matches if not names[i].qualifier] or matches
    if len(matches) != 1:
        if len({names[i].text for i in matches}) == 1:
            raise UserError(f"{len(matches)} tiers are named '{names[matches[0]].text}'; rename all but one")
        problem = f"no single interval tier is named '{query.name or 'phones'}'"
        raise UserError(f"{problem}; give --tier one of: {', '.join(name.text for name in names)}")
    if not qualified_matches:
        _check_speaker_and_channel(names[matches[0]], query)
    return matches[0]


def _check_speaker_and_channel(name: TierName, query: TierQuery) -> None:
    """Raise UserError if the tier belongs to another channel or speaker than the audio."""
    is_explicit = fold_name(query.name or "") == fold_name(name.text)
    if name.channel is not None and query.channel >= 0 and not is_explicit:
        problem = f"the tier '{name.text}' labels another channel than --channel {query.channel}"
        raise UserError(f"{problem}; give --channel {name.channel}, or the tier's full name as --tier")
    is_speaker_qualifier = name.qualifier and name.channel is None and not is_explicit
    if query.speaker and (is_speaker_qualifier or name.speaker in query.known_speakers):
        problem = f"the tier '{name.text}' has speaker '{name.speaker}', but the recording has '{query.speaker}'"
        raise UserError(f"{problem}; correct speakers.txt or the tier")
