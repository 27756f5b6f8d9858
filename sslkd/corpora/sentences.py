"""Transcripts matched with their audio: the aligner's input, and sentences that are short enough to train on."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sslkd.corpora.recording_annotations import RecordingTranscript
from sslkd.corpora.written_words import Pronouncer, WrittenWord
from sslkd.data.tokenizer import Tokenizer, join_words
from sslkd.data.transcripts import Sentence
from sslkd.errors import prefix_errors
from sslkd.io.audio import open_recording
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.specifiers import Location

if TYPE_CHECKING:
    from sslkd.hmm.recordings import Utterance

log = logging.getLogger(__name__)

MAX_SENTENCE_SECONDS = 60.0


def read_sentences(transcript: RecordingTranscript) -> tuple[list[Sentence], float]:
    """Return the sentences of `transcript` with finite times and speaker ids, and the audio's duration in seconds."""
    audio_path = transcript.files.audio_path
    with prefix_errors(audio_path), open_recording(Location(str(audio_path))) as recording:
        duration = recording.duration_seconds
        return transcript.resolve_sentences(duration, transcript.files.key), duration


def build_utterances(
    audio_path: Path, channel: int, sentences: Sequence[Sentence], words: Sequence[Sequence[WrittenWord]]
) -> "list[Utterance]":
    """Return the aligner's input for each of `sentences`, whose text is `words`."""
    from sslkd.hmm.recordings import Utterance, compute_aligner_features

    with prefix_errors(audio_path), open_recording(Location(str(audio_path))) as recording:
        return [
            Utterance(
                compute_aligner_features(recording, channel, sentence.start, sentence.end),
                sentence.speaker,
                [word.pronunciations for word in sentence_words],
            )
            for sentence, sentence_words in zip(sentences, words, strict=True)
        ]


def split_transcripts(
    transcripts: Mapping[str, RecordingTranscript], lexicon_path: Path | None, channel: int
) -> dict[str, list[Sentence]]:
    """Return the sentences that have words, by recording key. Forced alignment cuts those that are too long."""
    tokenizer = Tokenizer()

    def read_recording(key: str) -> list[Sentence]:
        return [entry for entry in read_sentences(transcripts[key])[0] if tokenizer.tokenize_text(entry.text)]

    results = map_in_threads(read_recording, transcripts, count_available_cores())
    sentences = dict(zip(transcripts, results, strict=True))
    if any(_is_too_long(sentence) for entries in sentences.values() for sentence in entries):
        audio_paths = {key: transcript.files.audio_path for key, transcript in transcripts.items()}
        return _split_long_sentences(sentences, audio_paths, Pronouncer(lexicon_path), channel)
    return sentences


def _is_too_long(sentence: Sentence) -> bool:
    return sentence.end - sentence.start > MAX_SENTENCE_SECONDS


def _split_long_sentences(
    sentences: Mapping[str, list[Sentence]], audio_paths: Mapping[str, Path], pronouncer: Pronouncer, channel: int
) -> dict[str, list[Sentence]]:
    from sslkd.hmm.recordings import AlignmentFailure, RecordingAligner, split_into_sentences

    log.info("training an aligner, to cut the transcripts of more than %g s into sentences", MAX_SENTENCE_SECONDS)
    words = {key: [pronouncer.split_words(entry.text) for entry in entries] for key, entries in sentences.items()}
    groups = map_in_threads(
        lambda key: build_utterances(audio_paths[key], channel, sentences[key], words[key]),
        sentences,
        count_available_cores(),
    )
    utterances = [utterance for group in groups for utterance in group]
    items = [(key, *pair) for key in sentences for pair in zip(sentences[key], words[key], strict=True)]
    long_indices = [index for index, (_, sentence, _) in enumerate(items) if _is_too_long(sentence)]
    alignments = RecordingAligner.train(utterances).align_utterances([utterances[index] for index in long_indices])
    short_sentences = {key: [entry for entry in sentences[key] if not _is_too_long(entry)] for key in sentences}
    for index, alignment in zip(long_indices, alignments, strict=True):
        key, sentence, sentence_words = items[index]
        start, end = sentence.start, sentence.end
        if isinstance(alignment, AlignmentFailure):
            log.warning("%s: %.0f to %.0f s stays untranscribed: %s", audio_paths[key], start, end, alignment.reason)
            continue
        parts = split_into_sentences(alignment, end - start)
        for part in parts:
            text = join_words(sentence_words[word_index].spelling for word_index in part.word_indices)
            short_sentences[key].append(sentence._replace(start=start + part.start, end=start + part.end, text=text))
        word_count = sum(len(part.word_indices) for part in parts)
        log.info("%s: %d of %d words, in %d sentences", audio_paths[key], word_count, len(sentence_words), len(parts))
    return short_sentences
