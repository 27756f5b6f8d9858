"""Writing a corpus's utterances as a Kaldi data directory."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.data.intervals import Interval, format_ctm_lines
from sslkd.data.listing import write_listing
from sslkd.io.atomic import (
    create_atomic_directory,
    open_atomic_file,
    register_managed_directory,
    remove_managed_files,
    write_lines,
)

log = logging.getLogger(__name__)


class Utterance(NamedTuple):
    """An audio file with its transcript and timed phones, either of which may be empty."""

    key: str
    """Starts with the speaker, so that sorting by key sorts by speaker too, as Kaldi requires."""
    speaker: str
    audio: Path
    words: str
    phones: list[Interval]


def write_sets(data: Path, sets: Mapping[str, Sequence[Utterance]]) -> None:
    """Write `data`/{train,dev,test}, and remove the output of an earlier run for a set that is empty."""
    for name in ("train", "dev", "test"):
        if utterances := sets.get(name):
            _write_set(data / name, utterances)
            speakers = {utterance.speaker for utterance in utterances}
            log.info("%s: %d utterances of %d speakers", name, len(utterances), len(speakers))
        else:
            remove_managed_files(data / name)


def _write_set(directory: Path, utterances: Sequence[Utterance]) -> None:
    ordered = sorted(utterances)
    listing = {
        "wav.scp": {utterance.key: str(utterance.audio.absolute()) for utterance in ordered},
        "utt2spk": {utterance.key: utterance.speaker for utterance in ordered},
    }
    if all(utterance.words for utterance in ordered):
        listing["text"] = {utterance.key: utterance.words for utterance in ordered}
    with create_atomic_directory(directory) as staging:
        write_listing(staging, listing)
        if any(utterance.phones for utterance in ordered):
            lines = (line for utterance in ordered for line in format_ctm_lines(utterance.key, utterance.phones))
            write_lines(staging / "phones.ctm", lines)


def copy_language_files(paths: Mapping[str, Path], directory: Path) -> None:
    """Copy the files `paths` to their names in `directory`, keeping a user's file of equal content."""
    register_managed_directory(directory)
    for name, path in paths.items():
        with open(path, "rb") as source, open_atomic_file(directory / name) as target:
            shutil.copyfileobj(source, target)
