"""Times of words and phones in recordings: the library behind align-folder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.data.intervals import SILENCE
from sslkd.data.labels import NO_LABEL
from sslkd.data.lexicon import GARBAGE, find_silence_symbol, get_silence_column
from sslkd.features.cmvn import accumulate_cmvn_stats, normalize_matrix
from sslkd.features.context import add_deltas
from sslkd.features.options import MfccOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.hmm.boundaries import align_phones, count_skipped_frames
from sslkd.hmm.chunks import MAX_SHORT_FRAMES, group_intervals
from sslkd.hmm.model import STATES_PER_PHONE, GmmHmm
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.search import Words, count_min_phones
from sslkd.hmm.training import sample_utterances, train_on_transcripts
from sslkd.io.audio import Recording, Waveform
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress

_MFCC_OPTIONS = MfccOptions(snip_edges=False, allow_downsample=True, allow_upsample=True)
_EXTRACTOR = FeatureExtractor(_MFCC_OPTIONS)
_FRAME_SECONDS, _BLOCK_SECONDS = 0.01, 60
_DEFAULT_OPTIONS = GmmOptions()
# A word whose log-likelihood ratio per frame is the midpoint has confidence 0.5.
_CONFIDENCE_MIDPOINT = -4.0
# In an utterance's score, frames and words that are left out count as those of a wrong transcript typically do.
_MISMATCH_LOG_RATIO, _FRAMES_PER_MISSING_WORD = -10.0, 30
_MIN_SENTENCE_CONFIDENCE = 0.25
_SENTENCE_MARGIN_SECONDS, _MAX_SENTENCE_PAUSE_SECONDS = 0.25, 1.0


class Utterance(NamedTuple):
    """Speech of any length, with its transcript."""

    feats: np.ndarray
    """The result of `compute_aligner_features`."""
    speaker: str
    words: Sequence[Sequence[Sequence[str]]]
    """Units [word, pronunciation, unit]. The garbage model aligns a word without a pronunciation."""


class AlignedPhone(NamedTuple):
    unit: str
    start: float
    end: float


class AlignedWord(NamedTuple):
    """Times in seconds from the utterance's start, and a confidence from 0 to 1. Garbage has no `phones`."""

    start: float
    end: float
    confidence: float
    phones: list[AlignedPhone]


class UtteranceAlignment(NamedTuple):
    words: list[AlignedWord | None]
    """One for each word of the transcript; None if the audio lacks the word."""
    score: float
    """How well the transcript fits the audio, on the scale of a word's confidence."""


class AlignmentFailure(NamedTuple):
    reason: str


class Sentence(NamedTuple):
    """A part of a long utterance: its times in seconds, and the indices of its words."""

    start: float
    end: float
    word_indices: range


def compute_aligner_features(
    recording: Recording, channel: int = -1, start: float = 0.0, end: float = -1.0
) -> np.ndarray:
    """Return MFCCs [frame, 13] of `channel` (-1 is the mean of all), from `start` to `end` (-1 is the end) seconds."""
    channels = [channel] if channel >= 0 else range(recording.channel_count)
    last_start = (recording.duration_seconds if end < 0 else min(end, recording.duration_seconds)) - _BLOCK_SECONDS / 2
    blocks = []
    for bounds in pairwise([start, *np.arange(start + _BLOCK_SECONDS, last_start, _BLOCK_SECONDS).tolist(), end]):
        samples = np.mean([recording.read(index, *bounds).samples for index in channels], axis=0, dtype=np.float32)
        blocks.append(_EXTRACTOR(Waveform(samples, recording.sample_rate)).reshape(-1, _MFCC_OPTIONS.num_ceps))
    return np.concatenate(blocks)


@dataclass(frozen=True)
class RecordingAligner:
    model: GmmHmm

    @classmethod
    def train(cls, utterances: Sequence[Utterance], options: GmmOptions = _DEFAULT_OPTIONS) -> "RecordingAligner":
        """Train on `utterances` from a flat start; raise UserError if none is usable."""
        units = {unit for utterance in utterances for word in utterance.words for phones in word for unit in phones}
        classes = ClassTable(tuple(sorted(units | {find_silence_symbol(units) or SILENCE})))
        normalize_features = _make_normalizer(utterances)
        usable = [utterance for utterance in utterances if len(utterance.feats) and any(utterance.words)]
        indices = sample_utterances([len(utterance.feats) for utterance in usable], options.max_frames)
        encoded = [(normalize_features(usable[index]), _encode_words(usable[index], classes)) for index in indices]
        return cls(train_on_transcripts(encoded, classes, get_silence_column(classes), options)[0])

    @classmethod
    def read(cls, directory: Path) -> "RecordingAligner":
        """Read a directory that `write` wrote."""
        return cls(GmmHmm.read(directory))

    def write(self, directory: Path) -> None:
        """Write gmm.npz and classes.txt to `directory`."""
        self.model.write(directory)

    @property
    def units(self) -> ClassTable:
        """The units that the model has. A pronunciation with any other unit is ignored."""
        return self.model.classes

    def align_utterances(self, utterances: Sequence[Utterance]) -> list[UtteranceAlignment | AlignmentFailure]:
        """Align `utterances` in threads, with features that are normalised for each speaker."""
        normalize_features, silence = _make_normalizer(utterances), get_silence_column(self.units)

        def align_utterance(utterance: Utterance) -> UtteranceAlignment | AlignmentFailure:
            words = _encode_words(utterance, self.units)
            if len(utterance.feats) < min(STATES_PER_PHONE * max(1, count_min_phones(words)), MAX_SHORT_FRAMES):
                return AlignmentFailure("the audio is too short for its transcript")
            phones = align_phones(self.model, normalize_features(utterance), words, silence, has_competitors=True)
            if words and not (phones["word_index"] >= 0).any():
                return AlignmentFailure("the transcript was not found in the audio")
            return self._collect_words(phones, len(words), len(utterance.feats))

        results = []
        with track_progress("alignments", len(utterances), "utt") as advance:
            for result in map_in_threads(align_utterance, utterances, count_available_cores(), 32):
                results.append(result)
                advance(1)
        return results

    def _collect_words(self, phones: np.ndarray, word_count: int, frame_count: int) -> UtteranceAlignment:
        words: list[AlignedWord | None] = [None] * word_count
        for word_index, group in groupby(phones[phones["word_index"] >= 0].tolist(), lambda phone: phone[1]):
            labels, _, start_frames, end_frames, log_ratios, frame_counts = zip(*group, strict=True)
            times = [round(frame * _FRAME_SECONDS, 4) for frame in (*start_frames, end_frames[-1])]
            confidence = _compute_confidence(sum(log_ratios), sum(frame_counts))
            units = [
                AlignedPhone(self.units.symbols[label], start, end)
                for label, (start, end) in zip(labels, pairwise(times), strict=True)
                if label != NO_LABEL
            ]
            words[word_index] = AlignedWord(times[0], times[-1], confidence, units)
        missing_frames = count_skipped_frames(phones, frame_count) + _FRAMES_PER_MISSING_WORD * words.count(None)
        log_ratio = phones["log_ratio"].sum() + _MISMATCH_LOG_RATIO * missing_frames
        return UtteranceAlignment(words, _compute_confidence(log_ratio, phones["speech_frames"].sum() + missing_frames))


def _compute_confidence(log_ratio: float, frame_count: int) -> float:
    """Return the logistic function of the mean log-likelihood ratio, in a form that cannot overflow."""
    return 0.5 + 0.5 * math.tanh((log_ratio / max(1, frame_count) - _CONFIDENCE_MIDPOINT) / 2)


def split_into_sentences(alignment: UtteranceAlignment, duration: float, max_seconds: float = 15.0) -> list[Sentence]:
    """Cut an utterance of `duration` seconds at pauses, and leave out passages where text and audio differ."""
    aligned = [(index, *word[:3]) for index, word in enumerate(alignment.words) if word]
    if not aligned:
        return []
    indices, starts, ends, confidences = map(np.array, zip(*aligned, strict=True))
    pauses = starts[1:] - ends[:-1]
    # A longer pause may be speech that the text lacks.
    breaks = 1 + np.flatnonzero((np.diff(indices) > 1) | (pauses > _MAX_SENTENCE_PAUSE_SECONDS))
    margins = np.clip([starts[0], *pauses / 2, duration - ends[-1]], None, _SENTENCE_MARGIN_SECONDS)
    sentences = []
    for offset, stop in pairwise([0, *breaks, len(aligned)]):
        bounds = group_intervals(starts[offset:stop], ends[offset:stop], max_seconds - 2 * _SENTENCE_MARGIN_SECONDS)
        for first, end in pairwise(offset + np.array(bounds)):
            times = round(float(starts[first] - margins[first]), 4), round(float(ends[end - 1] + margins[end]), 4)
            if confidences[first:end].mean() >= _MIN_SENTENCE_CONFIDENCE:
                sentences.append(Sentence(*times, range(indices[first], indices[end - 1] + 1)))
    return sentences


def _make_normalizer(utterances: Sequence[Utterance]) -> Callable[[Utterance], np.ndarray]:
    """Return a function that applies its speaker's CMVN to one of `utterances`, and appends deltas."""
    statistics = accumulate_cmvn_stats(((speaker, feats) for feats, speaker, _ in utterances), str)
    return lambda utterance: add_deltas(normalize_matrix(utterance.feats, statistics[utterance.speaker], True))


def _encode_words(utterance: Utterance, classes: ClassTable) -> Words:
    return [
        [list(map(classes.get_column, units)) for units in word if units and all(unit in classes for unit in units)]
        or [GARBAGE]
        for word in utterance.words
    ]
