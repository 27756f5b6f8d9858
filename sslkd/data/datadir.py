"""Kaldi data directories, and the DATA directory that holds train, dev, test and unlabelled."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from sslkd.data.segments import Segment, parse_channel, read_segments
from sslkd.data.timelines import UtteranceLabels, assign_labels
from sslkd.errors import ErrorHandler, UserError, raise_error
from sslkd.io.specifiers import Location, parse_location
from sslkd.io.textfile import parse_keyed_lines, read_lines, read_pairs

SET_NAMES = ("train", "unlabelled", "dev", "test")
LABEL_FILES = ("ali.scp", "phones.ctm", "textgrids")


class DataDir:
    """A Kaldi data directory. Each file is read on first use, and invalid lines are passed to `on_error`."""

    def __init__(self, path: Path, on_error: ErrorHandler = raise_error) -> None:
        self.path = path
        self.on_error = on_error

    def has_file(self, name: str) -> bool:
        """Return whether the directory contains `name`."""
        return (self.path / name).exists()

    @property
    def label_file(self) -> str | None:
        """The first of LABEL_FILES that the directory contains, or None."""
        return next((name for name in LABEL_FILES if self.has_file(name)), None)

    @cached_property
    def speakers(self) -> dict[str, str]:
        """The speaker of each utterance, from utt2spk."""
        return read_pairs(self.path / "utt2spk", "utterance speaker", self.on_error)

    @cached_property
    def copies(self) -> dict[str, str]:
        """The source utterance of each perturbed copy, as utt2uniq lists it."""
        return self._read_optional_pairs("utt2uniq", "utterance original")

    @cached_property
    def original_utterances(self) -> dict[str, str]:
        """For each utterance, the one that it is a direct or indirect perturbed copy of, or itself."""
        originals = find_originals(self.copies.items())
        return {key: originals.get(key, key) for key in self.speakers}

    @cached_property
    def listed_episodes(self) -> dict[str, str]:
        """The pairs of utt2episode, which may omit utterances."""
        return self._read_optional_pairs("utt2episode", "utterance episode")

    @cached_property
    def episodes(self) -> dict[str, str]:
        """For each utterance, its broadcast, chapter or session; its speaker, if utt2episode names none."""
        return {key: self.listed_episodes.get(key, speaker) for key, speaker in self.speakers.items()}

    def _read_optional_pairs(self, name: str, line_format: str) -> dict[str, str]:
        return read_pairs(self.path / name, line_format, self.on_error) if self.has_file(name) else {}

    @property
    def timed_symbols(self) -> set[str]:
        """The symbols that occur in `timed_labels`."""
        return set().union(*(timeline["symbol"].tolist() for timeline in self.timelines.values()))

    def read_script(self, name: str) -> dict[str, Location]:
        """Return the location of each key of the scp file `name`."""
        return parse_keyed_lines(read_lines(self.path / name), lambda line: parse_location(line.value), self.on_error)

    @cached_property
    def recordings(self) -> dict[str, Location]:
        """The audio location of each recording, from wav.scp."""
        return self.read_script("wav.scp") if self.has_file("wav.scp") else {}

    @cached_property
    def segments(self) -> dict[str, Segment]:
        """The audio interval of each utterance, with its channel from the fifth field or from utt2channel."""
        if self.has_file("segments"):
            segments = read_segments(self.path / "segments", self.on_error)
        else:
            segments = {key: Segment(key) for key in self.recordings}
        if self.has_file("utt2channel"):
            lines = read_lines(self.path / "utt2channel")
            channels = parse_keyed_lines(
                lines, lambda line: parse_channel(line.parse_fields("utterance channel", 2, 2)[1]), self.on_error
            )
            segments |= {key: segments[key]._replace(channel=channels[key]) for key in channels if key in segments}
        return segments

    @cached_property
    def timed_labels(self) -> dict[str, UtteranceLabels]:
        """The labels of phones.ctm or the TextGrids, by utterance."""
        if self.label_file not in ("phones.ctm", "textgrids"):
            return {}
        return assign_labels(self.path / self.label_file, self.speakers, self.segments, self.on_error)

    @property
    def timelines(self) -> dict[str, np.ndarray]:
        """The timeline of each labelled utterance, in seconds from its start."""
        return {key: labels.timeline for key, labels in self.timed_labels.items()}


def find_originals(copies: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each id in the pairs (copy, original) to the original at the end of its chain, by union-find."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]
            key = parents[key]
        return key

    for copy, original in copies:
        copy_root, original_root = find_root(copy), find_root(original)
        parents[copy_root] = original_root
    return {key: find_root(key) for key in parents}


def find_sets(data: Path, on_error: ErrorHandler = raise_error) -> dict[str, DataDir]:
    """Return the data directories in `data` by set name, in the order of SET_NAMES."""
    if not (data / "train").is_dir():
        raise UserError(f"{data / 'train'}: no such directory; --data is the directory that holds train, dev and test")
    for entry in data.iterdir():
        expected_name = entry.name.lower().replace("unlabeled", "unlabelled")
        if expected_name in SET_NAMES and entry.is_dir() and not (data / expected_name).exists():
            raise UserError(f"{entry}: is not a recognized set name; rename it to '{expected_name}'")
    return {name: DataDir(data / name, on_error) for name in SET_NAMES if (data / name).is_dir()}
