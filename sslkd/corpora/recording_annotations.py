"""What each recording's files hold: phone labels, a transcript, or neither."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.corpora.pairing import get_recording_id
from sslkd.corpora.recording_files import RecordingFiles
from sslkd.data.annotations import AnnotationFile, Labels, TierQuery, find_label_tiers, read_tier
from sslkd.data.intervals import Interval
from sslkd.data.phone_check import check_phone_labels, find_word_tiers
from sslkd.data.tiers import PHONE_TIER_NAMES, fold_name, normalize_token
from sslkd.data.tokenizer import Tokenizer
from sslkd.data.transcript_files import read_text_transcript
from sslkd.data.transcript_tiers import read_transcript_tiers
from sslkd.data.transcripts import Sentence
from sslkd.errors import UserError, format_truncated_list, prefix_errors

log = logging.getLogger(__name__)

_MAX_LISTED_FILES = 20
# Such a name stands for a different person in each recording.
_GENERIC_SPEAKER = re.compile(
    r"(s|sp|spk|speaker|p|participant|ch|channel|tier)?[-_]?(\d+|[a-z])|left|right|default|unknown", re.IGNORECASE
)
# A subtitle or a hand-drawn boundary can end after the audio does.
_MAX_OVERSHOOT_SECONDS = 2.0


class FileRoles:
    """What each file under `directory` was taken for."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._names_by_role: dict[str, list[str]] = defaultdict(list)

    def add_files(self, paths: Iterable[Path], role: str) -> None:
        """Record that each of `paths` has `role`."""
        for path in paths:
            self._names_by_role[role].append(os.path.relpath(path, self._directory))

    def log_summary(self) -> None:
        """Log one line for each role."""
        for role, names in self._names_by_role.items():
            log.info("%s: %s", role, format_truncated_list(names, _MAX_LISTED_FILES))


class RecordingTranscript(NamedTuple):
    """A recording's sentences, sorted, and the file that they were read from."""

    files: RecordingFiles
    path: Path
    sentences: list[Sentence]

    def resolve_sentences(self, duration: float, default_speaker: str) -> list[Sentence]:
        """Return the sentences clipped to `duration` seconds, with speaker ids; raise UserError if they far exceed it.

        `default_speaker` applies where neither the tier nor speakers.txt names one.
        """
        text_end = max((sentence.end for sentence in self.sentences if sentence.end < math.inf), default=0.0)
        if text_end > duration + _MAX_OVERSHOOT_SECONDS:
            raise UserError(f"lasts {duration:.2f} s, and the times in {self.path.name} run to {text_end:.2f} s")
        key, listed_speaker = self.files.key, self.files.speaker
        speakers = {sentence.tier_speaker: "" for sentence in self.sentences}
        for name in speakers:
            if not name or (listed_speaker and len(speakers) == 1):
                speakers[name] = listed_speaker or default_speaker
            else:
                speakers[name] = f"{key}_{name}" if _GENERIC_SPEAKER.fullmatch(name) else name
        return [
            sentence._replace(end=min(sentence.end, duration), speaker=speakers[sentence.tier_speaker])
            for sentence in self.sentences
            if sentence.start < duration
        ]


def _format_tier_names(names: Sequence[str]) -> str:
    return f"the tier{'s' * (len(names) > 1)} " + ", ".join(f"'{name}'" for name in names)


def read_phone_labels(
    recordings: Sequence[RecordingFiles], query: TierQuery, empty_is_silence: bool, roles: FileRoles
) -> dict[str, Labels]:
    """Return the phone labels of each recording that has some, by key."""
    known_speakers = {fold_name(files.speaker) for files in recordings if files.speaker}
    phone_paths = _find_phone_files(recordings, query)
    labels_by_key, labels_by_file = {}, {}
    for key, audio_path, speaker, annotation_paths, text_paths in recordings:
        recording_query = query._replace(speaker=speaker, known_speakers=known_speakers)
        paths = [path for path in annotation_paths if path in phone_paths]
        tiers = {path: read_tier(path, audio_path, recording_query, empty_is_silence) for path in paths}
        tiers = {path: labels for path, labels in tiers.items() if labels.intervals}
        if len(tiers) > 1:
            raise UserError(f"{' and '.join(map(str, tiers))} each have labels for {audio_path.name}; keep one there")
        for path, labels in tiers.items():
            labels_by_key[key] = labels_by_file[path] = labels
            hint = "for sentences instead, give their tier as --tier"
            roles.add_files([path], f"phones in {_format_tier_names([labels.tier_name])} ({hint})")
            other_paths = [other for other in (*annotation_paths, *text_paths) if other != path]
            roles.add_files(other_paths, "not used, as the recording has phone labels")
    check_phone_labels(labels_by_file, is_explicit=bool(query.name))
    return labels_by_key


def _find_phone_files(recordings: Sequence[RecordingFiles], query: TierQuery) -> set[Path]:
    """Return the files in which `query` selects a tier that is named as phones, or whose labels look like phones."""
    declared_paths, undeclared_labels = set(), {}
    for files in recordings:
        for path in files.annotation_paths:
            file = AnnotationFile(path, files.audio_path)
            indices = find_label_tiers(file.names, query.name)
            if any(file.names[index].kind in PHONE_TIER_NAMES for index in indices):
                declared_paths.add(path)
            elif indices:
                with prefix_errors(path):
                    entries = [entry for index in indices for entry in file.load_tier(index)[0].entries]
                intervals = [
                    Interval(start, end, normalize_token(text)) for start, end, text in entries if text.strip()
                ]
                if intervals:
                    undeclared_labels[path] = Labels(file.names[indices[0]].text, intervals)
    return declared_paths | (undeclared_labels.keys() - set(find_word_tiers(undeclared_labels, bool(query.name))))


def read_transcript(files: RecordingFiles, query: TierQuery, roles: FileRoles) -> RecordingTranscript | None:
    """Return the recording's transcript, if it has one. A user's tiers take precedence over its other files."""
    candidates: dict[Path, tuple[list[Sentence], str]] = {}
    user_tier_paths = []
    for path in files.annotation_paths:
        # Output of `recognize` that is paired only by its link is still in its output directory, and so unreviewed.
        has_same_name = get_recording_id(path) == get_recording_id(files.audio_path)
        file = AnnotationFile(path, files.audio_path)
        tiers = read_transcript_tiers(file, query, has_same_name)
        if tiers.sentences:
            role = f"sentences in {_format_tier_names(tiers.tier_names)}"
            if other_names := [name.text for name in file.names if name.text not in tiers.tier_names]:
                role += f", but not in {_format_tier_names(other_names)}"
            candidates[path] = tiers.sentences, role
            user_tier_paths += [path] if tiers.has_user_tier else []
        else:
            roles.add_files([path], "no transcript in any tier (--tier selects one)")
    for path in files.text_paths:
        # As in the Montreal Forced Aligner, a .lab file takes precedence over a .txt file.
        if user_tier_paths or any(other.suffix.lower() == ".lab" for other in candidates):
            roles.add_files([path], "not used, as the recording has another transcript")
        elif sentences := read_text_transcript(path):
            role = "timed sentences" if sentences[0].end < math.inf else "the transcript of a whole recording"
            candidates[path] = sentences, role
        else:
            roles.add_files([path], "not used, as it has no sentences")
    if not candidates:
        return None
    path, *other_paths = user_tier_paths or candidates
    sentences, role = candidates.pop(path)
    for other_path in other_paths:
        if _list_words(candidates[other_path][0]) != _list_words(sentences):
            raise UserError(f"{path} and {other_path} are different transcripts of one recording; keep one there")
    roles.add_files([path], role)
    roles.add_files(candidates, "not used, as the recording has another transcript")
    return RecordingTranscript(files, path, sentences)


def _list_words(sentences: Iterable[Sentence]) -> list[str]:
    return Tokenizer().tokenize_text(" ".join(sentence.text for sentence in sentences))


def list_annotated_spans(files: RecordingFiles, query: TierQuery) -> list[tuple[float, float]]:
    """Return the sorted spans, in seconds, that prepare-folder would take as labelled; an end may be infinite."""
    roles = FileRoles(files.audio_path.parent)
    if labels := read_phone_labels([files], query, False, roles):
        return [(start, end) for start, end, _ in labels[files.key].intervals]
    transcript = read_transcript(files, query, roles)
    return [(sentence.start, sentence.end) for sentence in transcript.sentences] if transcript else []
