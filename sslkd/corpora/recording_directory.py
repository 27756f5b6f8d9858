"""A directory of recordings, some with transcripts or phone labels, as a Kaldi data directory."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from sslkd.corpora.recording_annotations import FileRoles, RecordingTranscript, read_phone_labels, read_transcript
from sslkd.corpora.recording_files import scan_directory
from sslkd.corpora.recordings import SegmentedRecording, SourceRecording, write_data_directory
from sslkd.corpora.sentences import split_transcripts
from sslkd.corpora.sets import copy_language_files
from sslkd.data.annotations import Labels, TierQuery
from sslkd.data.pronunciations import read_lexicon
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.atomic import remove_managed_files
from sslkd.lm.text import read_text_blocks

log = logging.getLogger(__name__)

SAMPLE_RATE = 16000
_RARE_SYMBOL_THRESHOLD = 5
_LANGUAGE_FILE_ROLES = {"lexicon.txt": "the lexicon", "words.txt": "a word list"}


def prepare_recordings(
    input_directory: Path, data_directory: Path, tier_name: str | None, empty_is_silence: bool, channel: int
) -> None:
    """Write the recordings under `input_directory`, with their labels or transcripts, to `data_directory`/train."""
    recordings, language_files = scan_directory(input_directory)
    query, roles = TierQuery(tier_name, channel=channel), FileRoles(input_directory)
    labels = read_phone_labels(recordings, query, empty_is_silence, roles)
    transcripts: dict[str, RecordingTranscript] = {}
    for files in recordings:
        if files.key not in labels and (transcript := read_transcript(files, query, roles)):
            transcripts[files.key] = transcript
        elif files.key not in labels:
            roles.add_files([files.audio_path], "untranscribed speech")
    if transcripts:
        language_files = _validate_language_files(language_files, roles)
    else:
        roles.add_files(language_files.values(), "not used, as no recording has a transcript")
        language_files = {}
    roles.log_summary()
    sentences = split_transcripts(transcripts, language_files.get("lexicon.txt"), channel)
    if not labels and not any(sentences.values()):
        hint = "add a .txt, .TextGrid or .eaf file with the name of a recording"
        raise UserError(f"{input_directory}: no recording has labels or a transcript; {hint}")
    sources = [
        SourceRecording(key, speaker or key, path, labels.get(key, Labels()), empty_is_silence, sentences.get(key, ()))
        for key, path, speaker, *_ in recordings
    ]
    _log_summary(write_data_directory(sources, data_directory / "train", SAMPLE_RATE, channel))
    if not data_directory.samefile(input_directory):
        remove_managed_files(data_directory)
        copy_language_files(language_files, data_directory)


def _validate_language_files(paths: Mapping[str, Path], roles: FileRoles) -> dict[str, Path]:
    """Return those of `paths` that are not blank; raise UserError if one cannot be read."""
    valid_paths = {}
    for name, path in paths.items():
        if sum(bool(block.text.strip()) for block in read_text_blocks(path)):
            valid_paths[name] = path
        role = _LANGUAGE_FILE_ROLES.get(name, "text for the language model")
        roles.add_files([path], role if name in valid_paths else "empty")
    if "lexicon.txt" in valid_paths:
        read_lexicon(valid_paths["lexicon.txt"])
    return valid_paths


def _log_summary(recordings: list[SegmentedRecording]) -> None:
    intervals = [interval for recording in recordings for interval in recording.intervals]
    kept_minutes = sum(end - start for recording in recordings for start, end in recording.utterances.values()) / 60
    total_minutes = sum(recording.duration for recording in recordings) / 60
    sentences = [sentence for recording in recordings for sentence in recording.sentences.values()]
    labelled_minutes = sum(entry.end - entry.start for entries in (intervals, sentences) for entry in entries) / 60
    message = "%d recordings: kept %.1f of %.1f minutes, %.1f of them labelled"
    log.info(message, len(recordings), kept_minutes, total_minutes, labelled_minutes)
    if sentences:
        log.info("%d transcribed utterances, for 'sslkd run --methods ctc'", len(sentences))
    if not intervals:
        return
    counts = Counter(interval.symbol for interval in intervals)
    log.info("%d symbols: %s", len(counts), " ".join(symbol for symbol, _ in counts.most_common(200)))
    rare_symbols = [f"{symbol} ({count})" for symbol, count in sorted(counts.items()) if count < _RARE_SYMBOL_THRESHOLD]
    if rare_symbols:
        log.warning("rare symbols, which may be typos: %s", format_truncated_list(rare_symbols, 100))
