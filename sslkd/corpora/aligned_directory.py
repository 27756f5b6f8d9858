"""The `align-folder` command: the times of words and phones in a directory of transcribed recordings."""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from sslkd.corpora.alignment_files import (
    TimedWord,
    UtteranceRow,
    list_output_paths,
    write_alignment,
    write_utterance_table,
)
from sslkd.corpora.recording_annotations import FileRoles, RecordingTranscript, read_transcript
from sslkd.corpora.recording_files import RecordingFiles, scan_directory
from sslkd.corpora.sentences import MAX_SENTENCE_SECONDS, build_utterances, read_sentences
from sslkd.corpora.sets import copy_language_files
from sslkd.corpora.written_words import Pronouncer, WrittenWord
from sslkd.data.annotations import TierQuery
from sslkd.data.intervals import Interval
from sslkd.data.tokenizer import join_words
from sslkd.data.transcripts import Sentence
from sslkd.errors import UserError, format_error, format_truncated_list
from sslkd.hmm.options import GMM_FILES
from sslkd.hmm.recordings import (
    AlignmentFailure,
    RecordingAligner,
    Utterance,
    UtteranceAlignment,
    split_into_sentences,
)
from sslkd.io.atomic import (
    check_output_directory,
    check_output_file,
    register_managed_directory,
    write_lines,
)
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress

log = logging.getLogger(__name__)

_MODEL_DIRECTORY, _LEXICON_FILE = "model", "lexicon.txt"
_TABLE_FILE, _MISSING_WORDS_FILE = "utterances.csv", "missing_words.txt"
_MIN_UNIT_COVERAGE, _MIN_CONFIDENCE = 0.5, 0.01


class AlignmentOptions(NamedTuple):
    """The options of align-folder."""

    lexicon_path: Path | None
    model_directory: Path | None
    output_format: str
    tier_name: str | None
    channel: int


class _Recording(NamedTuple):
    """`sentences`, `words` and `utterances` are parallel."""

    transcript: RecordingTranscript
    duration: float
    sentences: list[Sentence]
    words: list[list[WrittenWord]]
    utterances: list[Utterance]


def align_directory(input_directory: Path, output_directory: Path, options: AlignmentOptions) -> None:
    """Align each transcribed recording under `input_directory`, and report those that cannot be aligned."""
    recording_files, language_files = scan_directory(input_directory, output_directory)
    job = _AlignmentJob(input_directory, output_directory, options)
    job.check_outputs(recording_files)
    if options.model_directory:
        model_directory = _locate_model(options.model_directory)
        aligner = RecordingAligner.read(model_directory)
        lexicon_path = options.lexicon_path or next(model_directory.glob(_LEXICON_FILE), None)
        pronouncer = Pronouncer(lexicon_path, set(aligner.units.symbols))
        recordings = job.load_recordings(recording_files, pronouncer)
        if pronouncer.compute_unit_coverage(aligner.units.symbols) < _MIN_UNIT_COVERAGE:
            source = f"the phones of {lexicon_path}" if lexicon_path else "the letters of the transcripts"
            raise UserError(f"{model_directory}: its units are not {source}; give its --lexicon, or omit --model")
    else:
        lexicon_path = options.lexicon_path or language_files.get(_LEXICON_FILE)
        log.info("the units are %s", f"the phones of {lexicon_path}" if lexicon_path else "letters")
        pronouncer = Pronouncer(lexicon_path)
        recordings = job.load_recordings(recording_files, pronouncer)
        aligner = RecordingAligner.train([entry for recording in recordings for entry in recording.utterances])
        aligner.write(output_directory / _MODEL_DIRECTORY)
        copy_language_files({_LEXICON_FILE: lexicon_path} if lexicon_path else {}, output_directory / _MODEL_DIRECTORY)
    job.write_missing_words(pronouncer)
    job.align_recordings(aligner, recordings)


def _locate_model(directory: Path) -> Path:
    for candidate in (directory / _MODEL_DIRECTORY, directory):
        if all((candidate / name).is_file() for name in GMM_FILES):
            return candidate
    raise UserError(f"{directory}: is not an aligner; give --model the OUTPUT_DIR/model of an earlier align-folder")


class _AlignmentJob:
    """Reads the recordings and writes their alignments. An error in one recording is recorded, not raised."""

    def __init__(self, input_directory: Path, output_directory: Path, options: AlignmentOptions) -> None:
        self._input_directory, self._output_directory, self._options = input_directory, output_directory, options
        self._rows: list[UtteranceRow] = []

    def _get_relative_path(self, files: RecordingFiles) -> Path:
        return files.audio_path.relative_to(self._input_directory)

    def _list_output_paths(self, files: RecordingFiles) -> list[Path]:
        stem_path = self._output_directory / self._get_relative_path(files).with_suffix("")
        return list_output_paths(stem_path, self._options.output_format)

    def check_outputs(self, recording_files: Sequence[RecordingFiles]) -> None:
        """Raise UserError, before any work, if an output would replace a file that must be kept."""
        register_managed_directory(self._output_directory, [_TABLE_FILE, _MISSING_WORDS_FILE])
        paths = [path for files in recording_files for path in self._list_output_paths(files)]
        for directory, group in groupby(sorted(paths), key=lambda path: path.parent):
            register_managed_directory(directory, [path.name for path in group])
        if not self._options.model_directory:
            check_output_directory(self._output_directory / _MODEL_DIRECTORY, [*GMM_FILES, _LEXICON_FILE])

    def _report_failure(self, files: RecordingFiles, reason: str) -> None:
        reason = reason.removeprefix(f"{files.audio_path}: ")
        log.warning("%s: is not aligned: %s", files.audio_path, reason)
        self._rows.append(UtteranceRow(str(self._get_relative_path(files)), problem=reason))

    def _remove_outputs(self, files: RecordingFiles) -> None:
        for path in self._list_output_paths(files):
            check_output_file(path)
            path.unlink(missing_ok=True)

    def load_recordings(self, recording_files: Sequence[RecordingFiles], pronouncer: Pronouncer) -> list[_Recording]:
        """Read the transcripts and compute the features; raise UserError if no recording is usable."""
        query = TierQuery(self._options.tier_name, channel=self._options.channel)
        roles = FileRoles(self._input_directory)

        def read_text(files: RecordingFiles) -> _Recording | str:
            try:
                return self._read_text(files, read_transcript(files, query, roles), pronouncer)
            except (UserError, OSError) as error:
                return format_error(error)

        def add_utterances(recording: _Recording | str) -> _Recording | str:
            if isinstance(recording, str):
                return recording
            audio_path = recording.transcript.files.audio_path
            try:
                utterances = build_utterances(audio_path, query.channel, recording.sentences, recording.words)
            except UserError as error:
                return str(error)
            return recording._replace(utterances=utterances)

        results = []
        with track_progress("recordings", len(recording_files), "file") as advance:
            for result in map_in_threads(add_utterances, map(read_text, recording_files), count_available_cores(), 8):
                results.append(result)
                advance(1)
        roles.log_summary()
        failures = [pair for pair in zip(recording_files, results, strict=True) if isinstance(pair[1], str)]
        for files, reason in failures:
            self._report_failure(files, str(reason))
        if len(failures) == len(results):
            raise UserError(f"{self._rows[0].file}: {self._rows[0].problem} (no recording can be aligned)")
        for files, _ in failures:
            self._remove_outputs(files)
        return [result for result in results if not isinstance(result, str)]

    def _read_text(
        self, files: RecordingFiles, transcript: RecordingTranscript | None, pronouncer: Pronouncer
    ) -> _Recording:
        if not transcript:
            raise UserError(f"has no transcript; add {files.audio_path.stem}.txt, or a tier of sentences")
        sentences, duration = read_sentences(transcript)
        # As in the Montreal Forced Aligner, the single utterances in a subdirectory are one speaker's.
        parent = self._get_relative_path(files).parent
        if parent.parts and len(sentences) == 1 and duration <= MAX_SENTENCE_SECONDS:
            sentences = transcript.resolve_sentences(duration, f"{parent}/")
        pairs = [(sentence, words) for sentence in sentences if (words := pronouncer.split_words(sentence.text))]
        if not pairs:
            raise UserError(f"{transcript.path.name} has no words" if duration else "has no samples")
        return _Recording(transcript, duration, [pair[0] for pair in pairs], [pair[1] for pair in pairs], [])

    def write_missing_words(self, pronouncer: Pronouncer) -> None:
        """Write the words that the lexicon lacks, with their learned pronunciations."""
        path = self._output_directory / _MISSING_WORDS_FILE
        if missing := sorted(pronouncer.predicted.items()):
            write_lines(path, (f"{word}\t{' '.join(phones)}".rstrip() for word, phones in missing))
            examples = format_truncated_list([word for word, _ in missing])
            log.info("the lexicon lacks %s; %s has the pronunciations that were learned", examples, path)
        else:
            check_output_file(path)
            path.unlink(missing_ok=True)

    def align_recordings(self, aligner: RecordingAligner, recordings: Sequence[_Recording]) -> None:
        """Write each recording's alignment, and the table of utterances."""
        results = iter(aligner.align_utterances([entry for recording in recordings for entry in recording.utterances]))
        written_count = 0
        for recording in recordings:
            files = recording.transcript.files
            if words := self._collect_words(recording, list(islice(results, len(recording.utterances)))):
                write_alignment(self._list_output_paths(files), recording.transcript, words, recording.duration)
                written_count += 1
            else:
                self._remove_outputs(files)
        write_utterance_table(table_path := self._output_directory / _TABLE_FILE, self._rows)
        if not written_count:
            raise UserError(f"{self._input_directory}: no recording could be aligned; {table_path} has the reasons")
        log.info("aligned %d recordings; %s lists the utterances, worst first", written_count, table_path)

    def _collect_words(
        self, recording: _Recording, results: Sequence[UtteranceAlignment | AlignmentFailure]
    ) -> list[TimedWord]:
        files, timed_words = recording.transcript.files, list[TimedWord]()
        for sentence, words, result in zip(recording.sentences, recording.words, results, strict=True):
            name, (start, end, text, *_) = str(self._get_relative_path(files)), sentence
            row = UtteranceRow(name, sentence.tier_speaker, start, end, text=text)
            if isinstance(result, AlignmentFailure):
                log.warning("%s: is not aligned from %.2f to %.2f s: %s", files.audio_path, start, end, result.reason)
                self._rows.append(row._replace(problem=result.reason))
            else:
                timed_words += _offset_words(sentence, words, result)
                self._rows += _build_rows(row, sentence, words, result)
        return timed_words


def _offset_words(sentence: Sentence, words: Sequence[WrittenWord], result: UtteranceAlignment) -> Iterator[TimedWord]:
    def make_interval(start: float, end: float, symbol: str) -> Interval:
        return Interval(sentence.start + start, min(sentence.start + end, sentence.end), symbol)

    for word, aligned in zip(words, result.words, strict=True):
        if aligned:
            phones = [make_interval(phone.start, phone.end, phone.unit) for phone in aligned.phones]
            interval = make_interval(aligned.start, aligned.end, word.spelling)
            phones = phones or [interval._replace(symbol="spn")]
            yield TimedWord(interval, aligned.confidence, phones, sentence.tier_speaker)


def _build_rows(
    row: UtteranceRow, sentence: Sentence, words: Sequence[WrittenWord], result: UtteranceAlignment
) -> Iterator[UtteranceRow]:
    """Yield `row` with its score; for a long utterance, a row for each sentence and for each unaligned passage."""
    confidences = [aligned.confidence if aligned else 0.0 for aligned in result.words]

    def find_worst_word(indices: range) -> str:
        return words[min(indices, key=confidences.__getitem__)].spelling

    def format_text(indices: Sequence[int]) -> str:
        return join_words(words[index].spelling for index in indices)

    if sentence.end - sentence.start <= MAX_SENTENCE_SECONDS:
        missing_count = result.words.count(None)
        problem = f"the audio lacks {missing_count} of its words" if missing_count else ""
        yield row._replace(score=result.score, worst_word=find_worst_word(range(len(words))), problem=problem)
        return
    parts = split_into_sentences(result, sentence.end - sentence.start)
    # Scores are log-likelihood ratios, so a sentence's differs from the utterance's as the log-odds of its words do.
    log_odds = logit(np.clip(confidences, _MIN_CONFIDENCE, 1 - _MIN_CONFIDENCE))
    scores = result.score + log_odds - log_odds.mean()
    time, index = sentence.start, 0
    for start, end, indices in [*parts, (sentence.end - sentence.start, 0.0, range(len(words), len(words)))]:
        start, end = sentence.start + start, sentence.start + end
        if index < indices.start:
            text = format_text(range(index, indices.start))
            yield row._replace(start=time, end=start, problem="this text does not match the audio", text=text)
        if indices:
            score = float(scores[indices.start : indices.stop].mean())
            yield UtteranceRow(
                row.file, row.speaker, start, end, score, find_worst_word(indices), text=format_text(indices)
            )
        time, index = end, indices.stop
