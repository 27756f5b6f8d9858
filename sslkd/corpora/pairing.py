"""Which Praat, ELAN and text files annotate which recordings."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from sslkd.data.annotations import ANNOTATION_SUFFIXES, is_elan_file
from sslkd.data.tiers import fold_name
from sslkd.data.transcript_files import TEXT_SUFFIXES
from sslkd.errors import UserError

log = logging.getLogger(__name__)


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a TextGrid or an ELAN file, in any letter case."""
    return path.suffix.lower() in map(str.lower, ANNOTATION_SUFFIXES.values())


def get_recording_id(path: Path) -> tuple[str, str]:
    """Return the directory and the normalized stem, which a recording shares with its annotation files."""
    return os.path.abspath(path.parent), fold_name(path.stem)


def pair_annotation_files(recordings: Collection[Path], paths: Collection[Path]) -> dict[Path, list[Path]]:
    """Return each recording's annotation files among `paths`.

    They are those of its name or, failing that, the ELAN files that link to it and have no recording of their name.
    """
    recordings_by_id = {get_recording_id(path): path for path in recordings}
    matched_by_name, matched_by_link = defaultdict(list), defaultdict(list)
    for path in sorted(filter(is_annotation_file, paths)):
        if recording := recordings_by_id.get(get_recording_id(path)):
            matched_by_name[recording].append(path)
        elif is_elan_file(path) and (recording := _find_linked_recording(path, recordings_by_id)):
            matched_by_link[recording].append(path)
    return {recording: matched_by_name[recording] or matched_by_link[recording] for recording in recordings}


def pair_text_files(recordings: Collection[Path], paths: Collection[Path]) -> dict[Path, list[Path]]:
    """Return the .srt, .lab and .txt files among `paths` that have each recording's name, in that order."""
    paths_by_id = defaultdict(list)
    for suffix in TEXT_SUFFIXES:
        for path in paths:
            if path.suffix.lower() == suffix:
                paths_by_id[get_recording_id(path)].append(path)
    return {recording: paths_by_id[get_recording_id(recording)] for recording in recordings}


def _find_linked_recording(path: Path, recordings_by_id: dict[tuple[str, str], Path]) -> Path | None:
    """Like ELAN, try each link's paths and then its file name in the EAF's directory. Several matches are ambiguous."""
    from sslkd.data.elan import ElanDocument

    try:
        links = ElanDocument.read(path).media_links
    except UserError as error:
        log.warning("ignoring %s", error)
        return None
    recordings = set()
    for link in links:
        candidates = [path.parent / media_path for media_path in link.paths]
        candidates += [path.parent / media_path.name for media_path in link.paths]
        if key := next((key for key in map(get_recording_id, candidates) if key in recordings_by_id), None):
            recordings.add(recordings_by_id[key])
    return recordings.pop() if len(recordings) == 1 else None
