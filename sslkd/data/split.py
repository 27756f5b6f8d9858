"""Stage 3: the train, dev and test sets, the labelled part of each budget, and samples of the unlabelled part."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from sslkd.data.datadir import DataDir, find_originals, find_sets
from sslkd.data.durations import format_durations, limit_duration, measure_durations, read_durations
from sslkd.data.labels import NO_LABEL, FrameTiming
from sslkd.data.leaks import find_leaks, list_source_intervals
from sslkd.data.listing import UNLABELLED_TABLES, Listing, read_listing, write_listing
from sslkd.data.validate import find_problems
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.atomic import create_atomic_directory, write_json
from sslkd.io.records import INTEGERS
from sslkd.io.tables import Table
from sslkd.io.textfile import read_values

log = logging.getLogger(__name__)

_AUDIO_TABLES = (*UNLABELLED_TABLES, "utt2dur")
_LABEL_FILES = ("ali.scp", "phones.text", "text")
_DEV_FRACTION, _MAX_DEV_UTTERANCES = 0.1, 400
# All of a held-out speaker's utterances are removed from train; this bounds the fraction that is removed.
_MAX_SPEAKER_FRACTION = 0.25
# The maximum fraction of the labelled utterances that held-out speakers may have, by the table that has the labels.
_MAX_HELD_OUT_FRACTIONS = {"ali.scp": _MAX_SPEAKER_FRACTION, "text": 0.15}
# Kaldi's extend_segment_times.py pads each segment by 0.1 s, so adjacent segments share 0.2 s without sharing speech.
_PADDING_SECONDS = 0.25


def shuffle_by_hash(names: Iterable[str], salt: str) -> list[str]:
    """Return the distinct `names` in a pseudo-random order, in which any two are ordered by `salt` alone."""
    return sorted(set(names), key=lambda name: hashlib.sha256(f"{salt} {name}".encode()).digest())


def _write_set(
    path: Path, listing: Listing, keys: Collection[str], names: Iterable[str], **summary_fields: float
) -> None:
    """Write those of the tables `names` that `listing` has rows in, for the utterances `keys`, and summary.json."""
    with create_atomic_directory(path) as staging:
        write_listing(staging, {name: listing[name] for name in names if listing.get(name)}, keys)
        labelled_seconds = []
        if (staging / "ali.scp").exists():
            table = Table(f"scp:{staging / 'ali.scp'}", INTEGERS)
            shift = FrameTiming.from_description(table.description).shift
            labelled_seconds = [int((labels != NO_LABEL).sum()) * shift for _, labels in table]
        elif (staging / "text").exists():
            labelled_seconds = [seconds for key, seconds in read_durations(staging).items() if key in listing["text"]]
        minutes = sum(labelled_seconds) / 60
        summary = {"utterances": len(keys), "labelled_minutes": round(minutes, 2)}
        write_json(staging / "summary.json", summary | summary_fields)
    log.info("%s: %d utterances, %d with labels (%.1f minutes)", path.name, len(keys), len(labelled_seconds), minutes)


def _build_audio_listing(directory: DataDir, default_channel: int) -> Listing:
    """Return the audio tables. A recording takes the id of its first utterance, because two sets may reuse its own."""
    recordings = read_values(directory.path / "wav.scp") if directory.has_file("wav.scp") else {}
    listing: Listing = {"wav.scp": {}, "segments": {}, "utt2channel": {}}
    recording_ids: dict[str, str] = {}
    for key, (recording, start, end, channel, _) in directory.segments.items():
        if recording in recordings:
            recording_id = recording_ids.setdefault(recording, key)
            listing["wav.scp"][recording_id] = recordings[recording]
            listing["segments"][key] = f"{recording_id} {start} {end}"
            if (channel := default_channel if channel < 0 else channel) >= 0:
                listing["utt2channel"][key] = str(channel)
    return listing


def _collect_listing(directory: DataDir, channel: int) -> Listing:
    """Return the tables that do not depend on features or frame labels."""
    copies = {key: original for key, original in directory.original_utterances.items() if key != original}
    episodes = directory.episodes if directory.has_file("utt2episode") else {}
    listing = {"utt2spk": dict(directory.speakers), "utt2uniq": copies, "utt2episode": episodes}
    return listing | read_listing(directory.path, ["text"]) | _build_audio_listing(directory, channel)


def make_sets(
    data: Path, feats: Path, alignments: Path, output: Path, needs_words: bool = False, channel: int = -1
) -> None:
    """Write `output`/{train,dev,test}. Train includes DATA/unlabelled; a missing dev set is held out from it."""
    directories, sets = find_sets(data), {}
    for name, directory in directories.items():
        sets[name] = read_listing(feats / name, ["feats.scp"]) | read_listing(alignments / name, _LABEL_FILES[:2])
        if not sets[name]["feats.scp"]:
            raise UserError(f"{feats / name / 'feats.scp'}: is missing or empty; run stage 1")
        sets[name] |= _collect_listing(directory, channel)
    if not sets["train"]["ali.scp"]:
        raise UserError(f"{data / 'train'}: none of its utterances has labels")
    has_dev_set = "dev" in sets and bool(sets["dev"]["ali.scp"] or (needs_words and sets["dev"]["text"]))
    _write_sets(directories, sets, "feats.scp", "ali.scp", has_dev_set, output)


def make_transcript_sets(data: Path, output: Path, channel: int = -1) -> None:
    """As `make_sets`, but without features or frame labels: an utterance is labelled if its transcript has a token."""
    if problems := find_problems(data, check_audio=True, check_labels=False):
        count_note = f" (the first of {len(problems)} problems; sslkd validate-data-dir lists them)"
        raise UserError(problems[0] + (count_note if len(problems) > 1 else ""))
    directories, sets = find_sets(data), {}
    for name, directory in directories.items():
        sets[name] = _collect_listing(directory, channel) | {"utt2dur": format_durations(measure_durations(directory))}
    sets["train"]["text"] = {key: words for key, words in sets["train"]["text"].items() if words}
    if not sets["train"]["text"]:
        raise UserError(f"{data / 'train/text'}: has no transcript; transcribe some of the training utterances")
    _write_sets(directories, sets, "utt2dur", "text", "dev" in sets and any(sets["dev"]["text"].values()), output)


def _write_sets(
    directories: dict[str, DataDir],
    sets: dict[str, Listing],
    key_table: str,
    label_table: str,
    has_dev_set: bool,
    output: Path,
) -> None:
    """`key_table` lists the usable utterances of each of `sets`, and `label_table` the labelled ones."""
    train, train_path = sets["train"], directories["train"].path
    for name in train.keys() - _LABEL_FILES if "unlabelled" in sets else ():
        train[name] |= sets["unlabelled"][name]
    keys = {name: set(listing[key_table]) for name, listing in sets.items()}
    if not has_dev_set:
        training = [directories[name] for name in ("train", "unlabelled") if name in directories]
        originals = find_originals(pair for directory in training for pair in directory.copies.items())
        train["utt2uniq"] = {key: originals[key] for key in keys["train"] if originals.get(key, key) != key}
        dev_keys, removed_keys = _hold_out_dev(train, keys["train"], label_table)
        removed_keys |= _find_shared_speech(train, dev_keys, training)
        if not (train[label_table].keys() & keys["train"]) - removed_keys:
            examples = format_truncated_list(sorted(dev_keys))
            problem = f"every labelled utterance shares speech with the held-out {examples}"
            raise UserError(f"{train_path}: {problem}; add {train_path.with_name('dev')} with other recordings")
        log.info("there is no labelled dev set, so one is held out from train")
        sets["dev"], keys["dev"], keys["train"] = train, dev_keys, keys["train"] - removed_keys
    for name in ("train", "dev", "test"):
        if name in sets:
            _write_set(output / name, sets[name], keys[name], _AUDIO_TABLES + _LABEL_FILES)


def _find_shared_speech(train: Listing, held_out: set[str], directories: list[DataDir]) -> set[str]:
    """Return the utterances whose audio or features overlap those of `held_out` or its copies, and their copies."""

    def add_copies(keys: Collection[str]) -> set[str]:
        originals = {train["utt2uniq"].get(key, key) for key in keys}
        return {key for key in train["utt2spk"] if train["utt2uniq"].get(key, key) in originals}

    dev_keys = add_copies(held_out)
    entries = [entry for directory in directories for entry in list_source_intervals(directory)]
    dev_entries = [entry for entry in entries if entry[0] in dev_keys]
    leaks = find_leaks(dev_entries, [entry for entry in entries if entry[0] not in dev_keys], _PADDING_SECONDS)
    if leaks:
        log.info("%s share speech with the held-out dev set, and are not trained on", format_truncated_list(leaks))
    return add_copies(leaks)


def _hold_out_dev(train: Listing, train_keys: set[str], label_table: str) -> tuple[set[str], set[str]]:
    """Return the dev utterances, and those to remove from train: also their copies and their speakers' other speech."""
    copies = defaultdict(list)
    for key in sorted(train_keys):
        copies[train["utt2uniq"].get(key, key)].append(key)
    # Each labelled original is represented by itself or, if only its copies have labels, by the first of those.
    representatives = {
        original: original if original in labelled_keys else labelled_keys[0]
        for original, keys in copies.items()
        if (labelled_keys := [key for key in keys if key in train[label_table]])
    }
    if len(representatives) < 2:
        raise UserError("one labelled utterance is too few to hold out a dev set; label more, or add DATA/dev")
    speakers = {original: train["utt2spk"][representatives.get(original, keys[0])] for original, keys in copies.items()}
    target_count = min(math.ceil(_DEV_FRACTION * len(representatives)), _MAX_DEV_UTTERANCES)
    if dev_speakers := _select_dev_speakers(
        speakers, representatives, target_count, _MAX_HELD_OUT_FRACTIONS[label_table]
    ):
        originals = [original for original in copies if speakers[original] in dev_speakers]
    else:
        originals = shuffle_by_hash(representatives, "dev")[:target_count]
    dev_keys = {representatives[original] for original in originals if original in representatives}
    return dev_keys, {key for original in originals for key in copies[original]}


def _select_dev_speakers(
    speakers: dict[str, str], labelled_keys: Collection[str], target_count: int, max_labelled_fraction: float
) -> set[str]:
    """Return speakers with about `target_count` labelled utterances, or none if they would have under half of that."""
    total_counts = Counter(speakers.values())
    labelled_counts = Counter(speakers[key] for key in labelled_keys)
    selected, total_count, labelled_count = set(), 0, 0
    for speaker in shuffle_by_hash(labelled_counts, "dev"):
        total_fraction = (total_count + total_counts[speaker]) / len(speakers)
        labelled_fraction = (labelled_count + labelled_counts[speaker]) / len(labelled_keys)
        is_within_limits = total_fraction <= _MAX_SPEAKER_FRACTION and labelled_fraction <= max_labelled_fraction
        if labelled_count < target_count and is_within_limits:
            selected.add(speaker)
            total_count += total_counts[speaker]
            labelled_count += labelled_counts[speaker]
    return selected if 2 * labelled_count >= target_count else set()


def split_by_budget(
    train: Path, amount: float, seed: int, output: Path, by_speaker: bool = False, is_minutes: bool = False
) -> None:
    """Write `output`/{labelled,unlabelled}. With one seed, smaller budgets are subsets of larger ones.

    `amount` is a percentage of the labelled utterances or, if `is_minutes`, their maximum duration.
    """
    listing = read_listing(train, _AUDIO_TABLES + _LABEL_FILES)
    key_table, label_table = ("feats.scp", "ali.scp") if listing["feats.scp"] else ("utt2dur", "text")
    if not listing[key_table] or not listing[label_table]:
        raise UserError(f"{train}: needs feats.scp and ali.scp; make it with make-sets or make-ctc-sets")
    roots = find_originals(listing["utt2uniq"].items())
    originals = {key: roots.get(key, key) for key in listing[label_table]}
    order = shuffle_by_hash(originals.values(), f"budget {seed}")
    if by_speaker:
        # The last speaker is included in part, so that the utterance count does not depend on `by_speaker`.
        speakers = {original: listing["utt2spk"][key] for key, original in sorted(originals.items(), reverse=True)}
        ranks = {name: rank for rank, name in enumerate(shuffle_by_hash(speakers.values(), f"budget {seed}"))}
        order.sort(key=lambda original: ranks[speakers[original]])
    summary_fields = {}
    if is_minutes:
        selected, summary_fields["budget_percent"] = _select_minutes(train, order, originals, amount)
    else:
        selected = set(order[: max(1, round(len(order) * amount / 100))])
    labelled_keys = {key for key, original in originals.items() if original in selected}
    _write_set(output / "labelled", listing, labelled_keys, _AUDIO_TABLES + _LABEL_FILES, **summary_fields)
    _write_set(output / "unlabelled", listing, listing[key_table].keys() - labelled_keys, _AUDIO_TABLES)


def _select_minutes(train: Path, order: list[str], originals: dict[str, str], minutes: float) -> tuple[set[str], float]:
    """Return the first originals of `order` that last at most `minutes`, and `minutes` as a percentage of all."""
    durations = read_durations(train)
    original_durations = {original: durations.get(original, durations[key]) for key, original in originals.items()}
    if minutes > (total_minutes := sum(original_durations.values()) / 60):
        raise UserError(
            f"{train}: the budget {minutes:g}m exceeds its {total_minutes:.2f} labelled minutes; 100 uses them all"
        )
    percent = float(f"{100 * minutes / total_minutes:.4g}")
    return set(limit_duration(order, original_durations, 60 * minutes)), percent


def sample_unlabelled_audio(split: Path, fraction: float, among: Path | None, output: Path) -> None:
    """Write a `fraction` of `split`/unlabelled to `output`; smaller fractions are subsets of larger ones.

    If the data directory `among` is given, only its utterances are candidates.
    """
    source = split / "unlabelled"
    keys = list(read_values(source / "feats.scp"))
    if among:
        keys = list(read_values(among / "feats.scp").keys() & keys)
    if not keys:
        log.warning("there is no unlabelled audio, so the labelled part is decoded")
        source = split / "labelled"
        keys = list(read_values(source / "feats.scp"))
    selected_keys = shuffle_by_hash(keys, "audio")[: max(1, math.ceil(fraction * len(keys)))]
    with create_atomic_directory(output) as staging:
        write_listing(staging, read_listing(source, UNLABELLED_TABLES), selected_keys)
    log.info("sampled %d of %d utterances", len(selected_keys), len(keys))
