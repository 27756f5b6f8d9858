"""The assignment of timed labels to utterances, by recording, channel and speaker."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.intervals import find_textgrids, read_ctm, read_phone_tiers
from sslkd.data.segments import Segment
from sslkd.data.tiers import normalize_token
from sslkd.errors import ErrorHandler, UserError, format_truncated_list
from sslkd.io.textfile import Line, normalize_text, parse_keyed_lines, read_lines

log = logging.getLogger(__name__)

# A file's timelines by layer: the channel field of a CTM, or the speaker of a TextGrid's tier.
Layers = dict[str, np.ndarray]
_EPSILON_SECONDS = 1e-6


class UtteranceLabels(NamedTuple):
    """The timed labels of one utterance."""

    timeline: np.ndarray
    """Times are relative to the utterance's start."""
    offset: float
    """The seconds that were subtracted from the times in the label file."""


def assign_labels(
    source: Path, speakers: Mapping[str, str], segments: Mapping[str, Segment], on_error: ErrorHandler
) -> dict[str, UtteranceLabels]:
    """Return the timed labels of each utterance that has any in `source`, a phones.ctm or a directory of TextGrids.

    Labels of another channel or speaker are excluded, as are those in an overlap of two speakers' segments.
    """
    selector = _LayerSelector(source, speakers, segments, on_error)
    labels, unmatched_keys = {}, []
    segments_by_layer = defaultdict[tuple[str, str], dict[str, Segment]](dict)
    for key in speakers:
        if (file := selector.find_file(key)) is None:
            continue
        if (layer := selector.select_layer(key, file)) is None:
            unmatched_keys.append(key)
        elif file == key or key not in segments:
            labels[key] = UtteranceLabels(selector.files[file][layer], 0.0)
        else:
            segments_by_layer[file, layer][key] = segments[key]
    overlap_seconds = 0.0
    for (file, layer), layer_segments in segments_by_layer.items():
        overlaps = _find_overlaps(layer_segments, speakers)
        overlap_seconds += sum(end - start for start, end in overlaps)
        for key, segment in layer_segments.items():
            timeline = _extract_segment(selector.files[file][layer], segment, overlaps)
            labels[key] = UtteranceLabels(timeline, segment.start)
    if unmatched_keys:
        message = "%s: has only another speaker's or channel's labels for %s (a CTM's second channel is B or 2)"
        log.warning(message, source, format_truncated_list(unmatched_keys))
    if overlap_seconds:
        message = "%s: names no speaker, so %.2f s in which the segments of two speakers overlap are unlabelled"
        log.warning(message, source, overlap_seconds)
    return {key: utterance for key, utterance in labels.items() if len(utterance.timeline)}


@dataclass
class _LayerSelector:
    """Finds the label file of an utterance (a CTM's first field, or a TextGrid's name), and its layer in that file."""

    source: Path
    speakers: Mapping[str, str]
    segments: Mapping[str, Segment]
    on_error: ErrorHandler

    def __post_init__(self) -> None:
        self._is_ctm = self.source.name == "phones.ctm"
        path = self.source.with_name("reco2file_and_channel")
        lines = read_lines(path) if path.exists() else iter(())
        self._file_channels = parse_keyed_lines(lines, _parse_file_and_channel, self.on_error)
        self._recording_speakers = defaultdict[str, set[str]](set)
        for key, segment in self.segments.items():
            self._recording_speakers[segment.recording].add(self.speakers.get(key, key))
        self._speaker_tokens = set(map(normalize_token, set(self.speakers.values())))
        channel_files = (file for file, _ in self._file_channels.values())
        self.files = self._read_files({*self.speakers, *self._recording_speakers, *channel_files})
        self._first_channel = 0 if any("0" in layers for layers in self.files.values()) else 1

    def _read_files(self, known_names: Collection[str]) -> dict[str, Layers]:
        on_error, files = self.on_error, defaultdict[str, Layers](dict)
        if self._is_ctm:
            for (name, channel), timeline in read_ctm(self.source, on_error).items():
                files[name][channel] = timeline
        else:
            for name, path in find_textgrids(self.source, on_error).items():
                try:
                    files[name] = read_phone_tiers(path)
                except UserError as error:
                    on_error(error)
        if not files:
            on_error(UserError(f"{self.source}: holds no labels; fill it, or remove it"))
        if unknown_names := [name for name in files if name not in known_names]:
            # macOS stores file names in NFD.
            spellings = {normalize_text(name): name for name in known_names if name not in files}
            for name in unknown_names:
                if known_name := spellings.pop(normalize_text(name), None):
                    files[known_name] = files.pop(name)
        if unknown_names := [name for name in files if name not in known_names]:
            hint = "name utterances, recordings, or the files of reco2file_and_channel"
            names = format_truncated_list(unknown_names)
            on_error(UserError(f"{self.source}: has labels for {names}, which utt2spk does not list; {hint}"))
        return dict(files)

    def find_file(self, key: str) -> str | None:
        """Return the label file named after utterance `key`, its recording, or its reco2file_and_channel file."""
        if key in self.files:
            return key
        recording = self._get_recording(key)
        candidates = (recording, *self._file_channels.get(recording, ())[:1])
        return next((name for name in candidates if name in self.files), None)

    def select_layer(self, key: str, file: str) -> str | None:
        """Return the layer of `file` for utterance `key`; None if all belong to other channels or speakers."""
        names = list(self.files[file])
        if file == key and names == ["1"] and self._is_ctm:
            return "1"  # ali-to-phones writes this channel for every utterance
        channel = self._get_channel(key, file)
        layers_by_channel = {self._parse_channel(name): name for name in names}
        if self._is_ctm and channel is not None and None not in layers_by_channel:
            return layers_by_channel.get(channel)
        speaker = normalize_token(self.speakers[key])
        layers_by_speaker = {normalize_token(name): name for name in names}
        if speaker in layers_by_speaker:
            return layers_by_speaker[speaker]
        if channel is not None and channel in layers_by_channel:
            return layers_by_channel[channel]
        layers_are_speakers = not self._is_ctm or None in layers_by_channel
        if layers_are_speakers and layers_by_speaker.keys() <= self._speaker_tokens:
            return None
        has_one_speaker = file == key or len(self._recording_speakers[self._get_recording(key)]) <= 1
        if len(names) == 1 and (self._is_ctm or not names[0] or has_one_speaker):
            return names[0]
        hint = "name each after its speaker in utt2spk, or give the channel in the fifth field of segments"
        problem = f"none of the channels or tiers {names} matches utterance '{key}'"
        self.on_error(UserError(f"{self.source}: {problem}; {hint}"))
        return None

    def _get_recording(self, key: str) -> str:
        return self.segments[key].recording if key in self.segments else key

    def _get_channel(self, key: str, file: str) -> int | None:
        """Return the index of the utterance's channel in `file`, or None if it is unknown."""
        if (file_channel := self._file_channels.get(self._get_recording(key))) and file_channel[0] == file:
            return self._parse_channel(file_channel[1])
        channel = self.segments[key].channel if key in self.segments else -1
        return channel if channel >= 0 else None

    def _parse_channel(self, name: str) -> int | None:
        """Channels are A, B... or 1, 2... They count from 0 only in labels that have a channel 0."""
        if not name.isascii():
            return None
        if name.isdigit() and len(name) < 5:
            return int(name) - self._first_channel
        return ord(name.upper()) - ord("A") if len(name) == 1 and name.isalpha() else None


def _parse_file_and_channel(line: Line) -> list[str]:
    return line.parse_fields("recording file channel", 3, 3)[1:]


def _get_end(segment: Segment) -> float:
    return segment.end if segment.end >= 0 else math.inf


def _find_overlaps(segments: Mapping[str, Segment], speakers: Mapping[str, str]) -> list[tuple[float, float]]:
    """Return the sorted, disjoint intervals in which segments of different speakers or channels overlap."""
    events = sorted(
        (time, change, (speakers[key], segment.channel))
        for key, segment in segments.items()
        for time, change in ((segment.start, 1), (_get_end(segment), -1))
    )
    active, overlaps, previous_time = Counter[tuple[str, int]](), [], 0.0
    for time, change, owner in events:
        if len(active) > 1 and time > previous_time + _EPSILON_SECONDS:
            overlaps.append((previous_time, time))
        active[owner] += change
        if not active[owner]:
            del active[owner]
        previous_time = time
    return overlaps


def _extract_segment(timeline: np.ndarray, segment: Segment, excluded: list[tuple[float, float]]) -> np.ndarray:
    """Return the part of `timeline` in `segment` and outside `excluded`, with times relative to the segment."""
    first_index = bisect_right(excluded, segment.start, key=lambda interval: interval[1])
    end_index = bisect_left(excluded, _get_end(segment), key=lambda interval: interval[0])
    bounds = [segment.start, *chain.from_iterable(excluded[first_index:end_index]), _get_end(segment)]
    parts = [timeline[:0]]
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        if end > start + _EPSILON_SECONDS:
            index = bisect_right(timeline["end"], start + _EPSILON_SECONDS)
            parts.append(timeline[index : bisect_left(timeline["start"], end - _EPSILON_SECONDS)].copy())
            for name in ("start", "end"):
                parts[-1][name] = parts[-1][name].clip(start, end) - segment.start
    return parts[1] if len(parts) == 2 else np.concatenate(parts)
