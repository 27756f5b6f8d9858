"""Words from audio files, in bounded memory: segments of all files stream through one network and one decoder."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from sslkd.data.intervals import Interval
from sslkd.data.phrases import group_phrases
from sslkd.data.timed_transcript import TimedTranscript
from sslkd.errors import UserError
from sslkd.features.cmvn import CausalNormalizer, accumulate_cmvn_stats, normalize_matrix
from sslkd.features.context import apply_context_pipeline
from sslkd.features.options import PostprocessOptions, SpectrumOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.inference.speech_segments import SpeechRecording
from sslkd.inference.transcription import RecognitionResult, ScoredSegment
from sslkd.io.audio import Waveform
from sslkd.io.parallel import map_in_threads
from sslkd.io.progress import track_progress

# A segment's key, which is its recording's key and its index, and its samples or its features.
Segment = tuple[str, np.ndarray]
# A word, its start and end in seconds of its segment, and its confidence.
TimedWord = tuple[str, float, float, float]

# CMVN statistics are pooled over at most this many segments of a recording: about half an hour.
_MAX_CMVN_SEGMENTS = 300


class WordDecoder(Protocol):
    """A search that threads may share."""

    def decode_utterance(self, log_posteriors: np.ndarray, /) -> Sequence[TimedWord]:
        """Return the sorted, disjoint words of `log_posteriors` [frame, class]."""


class FeaturePipeline(NamedTuple):
    """A model's feature settings, applied in memory. Each recording is one speaker."""

    spectrum: SpectrumOptions
    postprocess: PostprocessOptions
    transform: np.ndarray | None

    def compute_features(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Map the samples of `segments`, with full scale at 1, to network inputs [frame, dimension]."""
        extractor, sample_rate = FeatureExtractor(self.spectrum), round(self.spectrum.sample_frequency)
        raw_feats = ((key, extractor(Waveform(32768 * samples, sample_rate), key)) for key, samples in segments)
        for _, recording_feats in groupby(raw_feats, key=lambda segment: _get_recording_key(segment[0])):
            for key, feats in self._normalize_features(recording_feats):
                yield key, apply_context_pipeline(feats, self.postprocess, self.transform)

    def _normalize_features(self, segments: Iterator[Segment]) -> Iterator[Segment]:
        cmvn, norm_vars = self.postprocess.cmvn, self.postprocess.norm_vars
        if cmvn == "none":
            yield from segments
        elif cmvn == "causal":
            normalizer = CausalNormalizer(norm_vars)
            yield from ((key, normalizer(feats)) for key, feats in segments)
        else:
            previous: list[Segment] = []
            while group := list(islice(segments, 1 if cmvn == "utterance" else _MAX_CMVN_SEGMENTS)):
                # A short last group is completed by the segments before it.
                statistics = accumulate_cmvn_stats(previous[len(group) :] + group, lambda _: "")[""]
                yield from ((key, normalize_matrix(feats, statistics, norm_vars)) for key, feats in group)
                previous = group


def _get_recording_key(segment_key: str) -> str:
    return segment_key.rpartition("-")[0]


@dataclass
class _PendingRecording:
    """A recording whose segments are being decoded."""

    key: str
    audio: SpeechRecording
    error: UserError | None = None
    hypotheses: list[Sequence[TimedWord]] = field(default_factory=list)

    def build_result(self) -> RecognitionResult | UserError:
        """Place the hypotheses on the recording's timeline."""
        if self.error:
            return self.error
        words, phrases, confidences, segments = [], [], [], []
        for (start, end), hypothesis in zip(self.audio.spans, self.hypotheses, strict=True):
            if hypothesis:
                intervals = [Interval(start + word[1], min(start + word[2], end), word[0]) for word in hypothesis]
                words += intervals
                phrases += group_phrases(intervals, start, end)
                confidences += [word[3] for word in hypothesis]
                mean_confidence = math.fsum(confidences[-len(hypothesis) :]) / len(hypothesis)
                segments.append(ScoredSegment(mean_confidence, self.audio.path, start, end))
        transcript = TimedTranscript(self.key, words, self.audio.duration, confidences, self.audio.path, phrases)
        return RecognitionResult(transcript, segments)


def transcribe_words(
    audio_paths: Mapping[str, Path],
    channel: int,
    sample_rate: int,
    decode_segments: Callable[[Iterator[Segment]], Iterator[tuple[str, Sequence[TimedWord]]]],
) -> Iterator[RecognitionResult | UserError]:
    """Yield each recording's words as soon as it is complete, or the error that makes it unreadable.

    `decode_segments` maps samples at `sample_rate` Hz to words, in order, and may read ahead.
    """
    pending: deque[_PendingRecording] = deque()

    def scan_recording(key: str) -> _PendingRecording:
        try:
            return _PendingRecording(key, SpeechRecording.scan(audio_paths[key], channel, sample_rate))
        except UserError as error:
            return _PendingRecording(key, SpeechRecording(audio_paths[key], channel, sample_rate), error)

    def iterate_segments() -> Iterator[Segment]:
        for recording in map_in_threads(scan_recording, audio_paths, thread_count=1, prefetch=1):
            pending.append(recording)
            try:
                for index, samples in enumerate(recording.audio.iterate_segments()):
                    yield f"{recording.key}-{index}", samples
                    advance(round(len(samples) / sample_rate))
            except UserError as error:
                recording.error = error

    with track_progress("speech", None, "s") as advance:
        for segment_key, hypothesis in decode_segments(iterate_segments()):
            while pending[0].key != _get_recording_key(segment_key):
                yield pending.popleft().build_result()
            pending[0].hypotheses.append(hypothesis)
    yield from (recording.build_result() for recording in pending)
