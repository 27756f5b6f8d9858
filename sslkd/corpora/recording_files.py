"""The recordings under a user's directory, each with its speaker and the files that annotate it."""

import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sslkd.corpora.pairing import get_recording_id, is_annotation_file, pair_annotation_files, pair_text_files
from sslkd.data.tiers import normalize_token
from sslkd.data.transcript_files import TEXT_SUFFIXES
from sslkd.errors import UserError, format_truncated_list, prefix_errors, suggest_closest_name
from sslkd.io.fingerprint import walk_files
from sslkd.io.manifest import read_manifest
from sslkd.io.textfile import read_lines

log = logging.getLogger(__name__)

_PRIMARY_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".sph")
# Such a file is skipped if one with a primary suffix has its name: that one is assumed to be its converted copy.
_SECONDARY_SUFFIXES = (".m4a", ".aac", ".wma", ".oga", ".aifc", ".caf", ".w64", ".rf64", ".bwf")
AUDIO_SUFFIXES = _PRIMARY_SUFFIXES + _SECONDARY_SUFFIXES
# A video usually repeats the speech of an audio file, and could leak held-out speech into training.
VIDEO_SUFFIXES = (".mp4", ".mov", ".webm", ".mkv", ".mpg", ".avi")
_SPEAKERS_FILE = "speakers.txt"
_LANGUAGE_FILES = ("lm_text.txt", "lm_text.txt.gz", "words.txt", "lexicon.txt")


class RecordingFiles(NamedTuple):
    """A recording, its Praat and ELAN files, and its text files."""

    key: str
    audio_path: Path
    speaker: str | None
    """From speakers.txt."""
    annotation_paths: list[Path]
    text_paths: list[Path]


class DirectoryContents(NamedTuple):
    """The recordings of a directory, and its lm_text.txt, words.txt and lexicon.txt by lower-case name."""

    recordings: list[RecordingFiles]
    language_files: dict[str, Path]


def scan_directory(directory: Path, aligner_output: Path | None = None) -> DirectoryContents:
    """Find the recordings under `directory`, ignoring the files that align-folder wrote under `aligner_output`."""
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory")
    paths = list(_list_user_files(directory, aligner_output))
    audio_paths = _find_recordings(directory, paths)
    annotation_paths = pair_annotation_files(audio_paths.values(), paths)
    text_paths = pair_text_files(audio_paths.values(), paths)
    used_paths = {path for files in (*annotation_paths.values(), *text_paths.values()) for path in files}
    top_level = {path.name.lower(): path for path in paths if path.parent == directory and path not in used_paths}
    speakers = _read_speakers(top_level[_SPEAKERS_FILE], audio_paths) if _SPEAKERS_FILE in top_level else {}
    used_paths |= {top_level[name] for name in (_SPEAKERS_FILE, *_LANGUAGE_FILES) if name in top_level}
    candidates = (path for path in paths if is_annotation_file(path) or path.suffix.lower() in TEXT_SUFFIXES)
    if unpaired := [str(path) for path in candidates if path not in used_paths]:
        log.warning("skipping %s: to use a file, give it the name of its recording", format_truncated_list(unpaired))
    recordings = [
        RecordingFiles(key, path, speakers.get(key), annotation_paths[path], text_paths[path])
        for key, path in audio_paths.items()
    ]
    return DirectoryContents(recordings, {name: top_level[name] for name in _LANGUAGE_FILES if name in top_level})


def _list_user_files(directory: Path, aligner_output: Path | None) -> Iterator[Path]:
    """Omit earlier output: audio copies would put held-out speech into training, and ELAN files link to recordings."""
    read_entries, paths = cache(read_manifest), list(walk_files(directory))
    recording_ids = {get_recording_id(path) for path in paths if path.suffix.lower() in AUDIO_SUFFIXES}
    for path in paths:
        entry = read_entries(path.parent).get(path.name)
        if entry and entry.is_written_by(["align-folder"]):
            is_replaced = aligner_output and path.resolve().is_relative_to(aligner_output.resolve())
            if get_recording_id(path) in recording_ids and not is_replaced:
                yield path
        elif path.parent == directory or not (entry and entry.is_written_by(["prepare-folder"])):
            yield path


def _make_recording_key(relative_path: Path) -> str:
    """Join the components of `relative_path`, without an audio suffix, into one token."""
    if relative_path.suffix.lower() in AUDIO_SUFFIXES:
        relative_path = relative_path.with_suffix("")
    return normalize_token(" ".join(relative_path.parts))


def _find_recordings(directory: Path, paths: list[Path]) -> dict[str, Path]:
    primary_ids = {get_recording_id(path) for path in paths if path.suffix.lower() in _PRIMARY_SUFFIXES}
    recordings: dict[str, Path] = {}
    video_names = []
    for path in paths:
        suffix = path.suffix.lower()
        if suffix not in _PRIMARY_SUFFIXES and get_recording_id(path) in primary_ids:
            continue
        key = _make_recording_key(path.relative_to(directory))
        if suffix in AUDIO_SUFFIXES and recordings.setdefault(key, path) != path:
            raise UserError(f"{path}: has the same name as {recordings[key]}; rename or remove one")
        if suffix in VIDEO_SUFFIXES:
            video_names.append(path.name)
    if video_names:
        log.warning("skipping the videos %s; extract their audio to WAV or FLAC", format_truncated_list(video_names))
    if not recordings:
        raise UserError(f"{directory}: has no WAV, FLAC, MP3 or other audio file")
    return recordings


def _read_speakers(path: Path, recordings: dict[str, Path]) -> dict[str, str]:
    """Return the speaker of each recording key, from 'recording speaker' lines whose names may have spaces."""
    speakers: dict[str, str] = {}
    for line in read_lines(path):
        *name, speaker = line.text.rsplit("\t" if "\t" in line.text else None, 1)
        with prefix_errors(line.location):
            if not name:
                raise UserError("expected 'recording speaker'")
            key = _make_recording_key(Path(name[0].strip().replace("\\", "/")))
            if key not in recordings:
                raise UserError(f"there is no recording '{key}'; {suggest_closest_name(key, recordings)}")
            if speakers.setdefault(key, normalize_token(speaker)) != normalize_token(speaker):
                raise UserError(f"'{key}' has a second speaker; a recording can have only one")
    return speakers
