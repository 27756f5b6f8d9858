"""Stage 0 for TIMIT, in any of its distributed directory layouts."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sslkd.corpora import timit_tables as tables
from sslkd.corpora.sets import Utterance, write_sets
from sslkd.data.classes import ClassTable
from sslkd.data.intervals import Interval, make_timeline
from sslkd.data.split import shuffle_by_hash
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.atomic import register_files_by_signature, write_lines
from sslkd.io.columns import Columns, parse_blocks
from sslkd.io.fingerprint import walk_files
from sslkd.io.textfile import read_blocks, read_lines

log = logging.getLogger(__name__)

_SAMPLE_RATE = 16000
_SPEAKER_DIRECTORY = re.compile(r"(?:dr\d-)?([mf][a-z0-9]{4})")
# The SA sentences, which every speaker reads, are left out.
_SENTENCE_FILE = re.compile(r"(s[ix]\d+)\.(wav|wav\.wav|phn|wrd)")


@dataclass
class _Speaker:
    in_test_part: bool = False
    sentences: dict[str, dict[str, Path]] = field(default_factory=lambda: defaultdict(dict))


def _scan_speakers(root: Path) -> dict[str, _Speaker]:
    if not root.is_dir():
        raise UserError(f"{root}: no such directory")
    speakers: dict[str, _Speaker] = defaultdict(_Speaker)
    test_speakers: set[str] = set()
    for path in walk_files(root.absolute()):
        directory_match = _SPEAKER_DIRECTORY.fullmatch(path.parent.name.lower())
        file_match = _SENTENCE_FILE.fullmatch(path.name.lower())
        if path.name.lower() == "spkrinfo.txt":  # the only record of the partition in a layout without TRAIN and TEST
            rows = (line.lower().split() for line in path.read_text("latin-1").splitlines())
            test_speakers |= {row[1] + row[0] for row in rows if row[3:4] == ["tst"]}
        if not directory_match or not file_match:
            continue
        ancestors = [parent.name.lower() for parent in path.parents[1:3]]
        speaker = speakers[directory_match[1]]
        speaker.in_test_part |= ancestors[-1 if re.fullmatch(r"dr\d", ancestors[0]) else 0] == "test"
        sentence, suffix = file_match.groups()
        first_path = speaker.sentences[sentence].setdefault(suffix, path)
        if first_path != path and suffix == "phn" and first_path.read_bytes().split() != path.read_bytes().split():
            raise UserError(f"{first_path} and {path} differ; give the directory of one copy of TIMIT")
    for name in test_speakers & speakers.keys():
        speakers[name].in_test_part = True
    if not speakers:
        raise UserError(f"{root}: holds no TIMIT recordings, such as TRAIN/DR1/FCJF0/SI648.WAV")
    return speakers


def _parse_phones(columns: Columns) -> np.ndarray:
    """Return a timeline of the 48 training phones. A glottal stop becomes a gap, whose frames have no label."""
    columns.check_field_count("start end phone", 3, 3)
    times, phones = np.stack([columns[0], columns[1]]), list(map(str.lower, columns[2].tolist()))
    if not all(map(str.isdecimal, times.flat)) or (np.diff(times := times.astype(float), axis=0) < 0).any():
        raise UserError("expected integer start and end samples, with start <= end")
    if unknown := set(phones) - tables.TO_48.keys() - {tables.GLOTTAL_STOP}:
        raise UserError(f"'{min(unknown)}' is not one of TIMIT's 61 phones")
    starts, ends = times / _SAMPLE_RATE
    timeline = make_timeline(starts, ends, list(map(tables.TO_48.get, phones, phones)))
    return timeline[timeline["symbol"] != tables.GLOTTAL_STOP]


def _read_phones(path: Path) -> list[Interval]:
    parts = parse_blocks(read_blocks(path), _parse_phones)
    if not (intervals := [interval for part in parts for interval in part.tolist()]):
        raise UserError(f"{path}: holds no phones; copy it again")
    return intervals


def _list_utterances(name: str, speaker: _Speaker, missing: list[str]) -> list[Utterance]:
    """Return the speaker's complete utterances, and append descriptions of missing files to `missing`."""
    utterances = []
    for sentence, files in sorted(speaker.sentences.items()):
        audio = files.get("wav") or files.get("wav.wav")
        if not audio or "phn" not in files:
            missing.append(f"{name}/{sentence}.{'phn' if audio else 'wav'}")
            continue
        words = " ".join(line.fields[-1].lower() for line in read_lines(files["wrd"])) if "wrd" in files else ""
        utterances.append(Utterance(f"{name}_{sentence}", name, audio, words, _read_phones(files["phn"])))
    if len(speaker.sentences) < tables.SENTENCES_PER_SPEAKER:
        missing.append(f"{tables.SENTENCES_PER_SPEAKER - len(speaker.sentences)} of the SI and SX sentences of {name}")
    return utterances


def prepare_corpus(root: Path, data: Path, allow_partial: bool, paper_validation: bool) -> None:
    """Write TIMIT's standard sets, classes and score map to `data`; `paper_validation` samples dev from train."""
    speakers = _scan_speakers(root)
    held_out = tables.DEV_SPEAKERS | tables.CORE_TEST_SPEAKERS
    expected_speakers = {
        "train": {name for name, speaker in speakers.items() if not speaker.in_test_part} - held_out,
        "dev": set() if paper_validation else tables.DEV_SPEAKERS,
        "test": tables.CORE_TEST_SPEAKERS,
    }
    if (train_count := len(expected_speakers["train"])) > tables.TRAIN_SPEAKER_COUNT:
        raise UserError(f"{root}: {train_count} speakers are outside TEST, not 462; separate TRAIN and TEST")
    missing = []
    if train_count < tables.TRAIN_SPEAKER_COUNT:
        missing.append(f"{tables.TRAIN_SPEAKER_COUNT - train_count} of the 462 training speakers")
    for part in ("dev", "test"):
        if missing_speakers := sorted(expected_speakers[part] - speakers.keys()):
            missing.append(f"the {part} speakers {format_truncated_list(missing_speakers, 3)}")
    sets: dict[str, list[Utterance]] = {part: [] for part in expected_speakers}
    for part, names in expected_speakers.items():
        for name in sorted(names & speakers.keys()):
            sets[part] += _list_utterances(name, speakers[name], missing)
    missing_text = format_truncated_list(missing, 8)
    if missing and not allow_partial:
        raise UserError(f"{root}: is incomplete. It lacks {missing_text}; --allow-partial uses the available files")
    if not sets["train"]:
        raise UserError(f"{root}: has no complete recording of a training speaker")
    if missing:
        log.warning("TIMIT is incomplete, so results will not be comparable. It lacks %s", missing_text)
    if paper_validation:
        fraction = tables.PAPER_VALIDATION_UTTERANCES / (tables.TRAIN_SPEAKER_COUNT * tables.SENTENCES_PER_SPEAKER)
        keys = shuffle_by_hash((utterance.key for utterance in sets["train"]), "validation")
        dev_keys = set(keys[: round(fraction * len(keys))])
        sets["dev"] = [utterance for utterance in sets["train"] if utterance.key in dev_keys]
        sets["train"] = [utterance for utterance in sets["train"] if utterance.key not in dev_keys]
    register_files_by_signature(data, {"corpus.txt": (b"TIMIT\n", b"part of TIMIT\n")})
    ClassTable(tables.PHONES_48).write(data / "classes.txt")
    write_lines(data / "score_map.txt", [*map(" ".join, tables.TO_39.items()), tables.GLOTTAL_STOP])
    write_sets(data, sets)
    write_lines(data / "corpus.txt", ["part of TIMIT" if missing else "TIMIT"])
