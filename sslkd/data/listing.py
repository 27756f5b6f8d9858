"""The tables of a data directory, written so that they pass Kaldi's utils/validate_data_dir.sh."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError
from sslkd.io.atomic import write_lines, write_values
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.io.textfile import Line, read_values, split_fields, split_tokens

log = logging.getLogger(__name__)

T = TypeVar("T")

# File name, then key, then the rest of the line. The keys of wav.scp are recordings; all others are utterances.
Listing = dict[str, dict[str, str]]

UNLABELLED_TABLES = ("feats.scp", "utt2spk", "utt2uniq", "utt2episode", "utt2channel", "wav.scp", "segments")
# Kaldi requires a line of `text` for every utterance. This file lists the utterances whose line is only padding.
UNTRANSCRIBED = "untranscribed"


def read_listing(directory: Path, names: Iterable[str]) -> Listing:
    """Read the tables `names`. A missing file gives an empty table."""
    listing = {name: read_values(directory / name) if (directory / name).exists() else {} for name in names}
    if "text" in listing:
        listing["text"] = drop_untranscribed(directory / "text", listing["text"])
    return listing


def parse_transcript(line: Line) -> list[str]:
    """Return the tokens after the utterance id of a line of `text`, in NFC."""
    if (key := split_fields(line.text, 1)[0]).split() != [key]:
        raise UserError(f"the id {key!r} has a non-ASCII space; replace it with an ordinary space")
    return split_tokens(line.value)


def drop_untranscribed(text_path: Path, transcripts: dict[str, T]) -> dict[str, T]:
    """Remove the empty `transcripts` that `write_listing` added to `text_path` as padding."""
    if text_path.name != "text" or not (path := text_path.with_name(UNTRANSCRIBED)).exists():
        return transcripts
    untranscribed = read_values(path)
    return {key: words for key, words in transcripts.items() if words or key not in untranscribed}


def write_listing(directory: Path, listing: Listing, keys: Collection[str] | None = None) -> None:
    """Write the rows of the utterances `keys` (default: all of utt2spk) in sorted order, and derive spk2utt.

    A segment's channel moves to utt2channel. A segment end of -1 is computed from utt2dur or feats.scp.
    """
    keys = sorted(listing["utt2spk"] if keys is None else keys)
    tables = {name: {key: rows[key] for key in keys if key in rows} for name, rows in listing.items()}
    if tables.get("utt2uniq"):
        tables["utt2uniq"] = {key: key for key in keys} | tables["utt2uniq"]
    if tables.get("text") and (untranscribed := [key for key in keys if key not in tables["text"]]):
        tables["text"] |= dict.fromkeys(untranscribed, "")
        write_lines(directory / UNTRANSCRIBED, untranscribed)
    if "feats.scp" in tables:
        write_values(directory / "feats.scp", tables.pop("feats.scp"))
    if tables.get("segments"):
        tables |= _convert_segments(directory, tables, listing.get("wav.scp", {}))
    tables["spk2utt"] = _build_spk2utt(tables["utt2spk"])
    for name, rows in tables.items():
        if rows or name in ("utt2spk", "spk2utt"):
            write_values(directory / name, rows)


def copy_listing(source: Path, directory: Path) -> None:
    """Copy the tables of the data directory `source`, except its labels, to `directory`."""
    listing = read_listing(source, (*UNLABELLED_TABLES, "text"))
    listing = {name: rows for name, rows in listing.items() if rows}
    if "utt2spk" in listing:
        write_listing(directory, listing, listing["utt2spk"].keys() & listing.get("feats.scp", listing["utt2spk"]))


def make_id_prefixes(speakers: Iterable[str]) -> dict[str, str]:
    """Map each speaker to a prefix such that the utterance ids `PREFIX-...` sort in the order of their speakers.

    The prefix is the speaker. If ids could interleave (speakers `ann` and `ann-b`), the speaker's index precedes it.
    """
    ordered = sorted(set(speakers))
    if not any(second.startswith(first) and second[len(first)] <= "-" for first, second in pairwise(ordered)):
        return {speaker: speaker for speaker in ordered}
    return {speaker: f"{index:0{len(str(len(ordered)))}}-{speaker}" for index, speaker in enumerate(ordered)}


def _build_spk2utt(speakers: dict[str, str]) -> dict[str, str]:
    utterances = defaultdict(list)
    for key, speaker in speakers.items():
        utterances[speaker].append(key)
    if unordered_pair := next((pair for pair in pairwise(speakers) if speakers[pair[0]] > speakers[pair[1]]), None):
        message = "the ids '%s' and '%s' do not sort in speaker order, so validate_data_dir.sh needs --no-spk-sort"
        log.info(message, *unordered_pair)
    return {speaker: " ".join(keys) for speaker, keys in utterances.items()}


def _convert_segments(directory: Path, tables: Listing, recordings: dict[str, str]) -> Listing:
    """Return wav.scp, utt2channel, and segments of four fields (empty if every utterance is a whole recording)."""
    rows = {key: split_fields(row) for key, row in tables["segments"].items()}
    channels = {key: fields[3] for key, fields in rows.items() if len(fields) > 3} | tables.get("utt2channel", {})
    if all(float(start) == 0 and float(end) == -1 for _, start, end, *_ in rows.values()):
        locations = {key: recordings[fields[0]] for key, fields in rows.items() if fields[0] in recordings}
        return {"wav.scp": locations, "segments": {}, "utt2channel": channels}
    for key, seconds in tables.get("utt2dur", {}).items():
        if key in rows and float(rows[key][2]) == -1:
            rows[key][2] = str(round(float(rows[key][1]) + float(seconds), 7))
    if open_ended_keys := [key for key, fields in rows.items() if float(fields[2]) == -1]:
        feats = Table(f"scp:{directory / 'feats.scp'}", MATRIX)
        shift, first_centre = FrameTiming.from_description(feats.description)
        for key in open_ended_keys:
            duration = (feats.probe_rows(key)[0] - 1) * shift + 2 * first_centre
            rows[key][2] = str(round(float(rows[key][1]) + duration, 7))
    locations = {fields[0]: recordings[fields[0]] for fields in rows.values() if fields[0] in recordings}
    segments = {key: " ".join(fields[:3]) for key, fields in rows.items()} if locations else {}
    return {"wav.scp": locations, "segments": segments, "utt2channel": channels}
