"""The recordings that the arguments of `recognize` name, and the names of their outputs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sslkd.corpora.pairing import get_recording_id
from sslkd.corpora.recording_files import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from sslkd.data.tiers import fold_name
from sslkd.errors import UserError
from sslkd.io.fingerprint import walk_files


def find_audio_files(arguments: Sequence[Path]) -> dict[Path, Path]:
    """Map each recording among the files and directories `arguments` to a distinct output name without a suffix.

    A name is the path below its argument. If two are equal, all become paths below the common ancestor.
    """
    entries: dict[str, tuple[Path, Path]] = {}
    for argument in arguments:
        for path, name in _list_directory(argument) if argument.is_dir() else [(argument, Path(argument.name))]:
            entries.setdefault(os.path.abspath(path), (path, name.with_suffix("")))
    names = dict(entries.values())
    if _find_colliding_paths(names):
        ancestor = os.path.commonpath(list(map(os.path.dirname, entries)))
        names = {path: Path(os.path.relpath(path, ancestor)).with_suffix("") for path in names}
        for path in _find_colliding_paths(names):
            names[path] = names[path].with_name(path.name)
    if paths := _find_colliding_paths(names):
        raise UserError(f"{paths[-1]}: has the same name as {paths[0]}; give each its own --output")
    return names


def _list_directory(directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each recording with its relative path. A video beside an audio file of its name is omitted."""
    paths = [path for path in walk_files(directory) if path.suffix.lower() in AUDIO_SUFFIXES + VIDEO_SUFFIXES]
    if not paths:
        raise UserError(f"{directory}: has no WAV, FLAC, MP3 or other audio file")
    audio_ids = {get_recording_id(path) for path in paths if path.suffix.lower() in AUDIO_SUFFIXES}
    for path in paths:
        if path.suffix.lower() in AUDIO_SUFFIXES or get_recording_id(path) not in audio_ids:
            yield path, path.relative_to(directory)


def _find_colliding_paths(names: Mapping[Path, Path]) -> list[Path]:
    counts = Counter(fold_name(str(name)) for name in names.values())
    return [path for path, name in names.items() if counts[fold_name(str(name))] > 1]
