"""The steps around a phone model for recordings: segmentation and features before it, and timed tokens after."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.corpora.recordings import SegmentedRecording, SourceRecording, write_data_directory
from sslkd.data.datadir import DataDir
from sslkd.data.intervals import Interval
from sslkd.data.labels import FrameTiming
from sslkd.data.posteriors import Posteriors
from sslkd.data.timed_transcript import TimedTranscript
from sslkd.decode.phones import PhoneDecoder
from sslkd.decode.viterbi import compile_viterbi_search
from sslkd.errors import UserError, prefix_errors
from sslkd.features.compute import compute_features
from sslkd.features.options import PostprocessOptions, SpectrumOptions
from sslkd.features.postprocess import postprocess_features
from sslkd.io.audio import open_recording
from sslkd.io.specifiers import Location, make_ark_scp_wspecifier

# The tokens of one utterance, in seconds from its start, and their confidences.
Hypothesis = tuple[list[Interval], list[float]]


class ScoredSegment(NamedTuple):
    """An utterance of a recording, in seconds, with the mean confidence of its tokens."""

    confidence: float
    audio_path: Path
    start: float
    end: float


class RecognitionResult(NamedTuple):
    """The tokens of one recording, and the utterances that they were found in."""

    transcript: TimedTranscript
    segments: list[ScoredSegment]


def segment_recordings(
    audio_paths: Mapping[str, Path], channel: int, sample_rate: int, data_directory: Path
) -> tuple[dict[str, SegmentedRecording], dict[str, UserError]]:
    """Write the readable `audio_paths` as a data directory, segmented at pauses, and return the others' errors too.

    Each recording is one speaker.
    """
    errors: dict[str, UserError] = {}

    def write_recordings() -> dict[str, SegmentedRecording]:
        sources = [SourceRecording(key, key, path) for key, path in audio_paths.items() if key not in errors]
        recordings = write_data_directory(sources, data_directory, sample_rate, channel) if sources else []
        return {recording.source.key: recording for recording in recordings}

    try:
        return write_recordings(), errors
    except UserError:
        for key, path in audio_paths.items():
            try:
                with prefix_errors(path), open_recording(Location(str(path))) as recording:
                    deque(recording.iterate_blocks(channel), maxlen=0)
            except UserError as error:
                errors[key] = error
        if not errors:
            raise
    return write_recordings(), errors


def extract_features(
    data_directory: Path, spectrum: SpectrumOptions, postprocess: PostprocessOptions, transform: np.ndarray | None
) -> str:
    """Run stage 1 inside `data_directory`, and return the rspecifier of the finished features."""
    raw_wspecifier = make_ark_scp_wspecifier(data_directory, "raw")
    compute_features(spectrum, f"scp:{data_directory}/wav.scp", raw_wspecifier, data_directory / "segments")
    raw_rspecifier, feats_directory = f"scp:{data_directory}/raw.scp", data_directory / "feats"
    postprocess_features(DataDir(data_directory), raw_rspecifier, postprocess, spectrum, transform, feats_directory)
    return f"scp:{feats_directory}/feats.scp"


def decode_with_confidences(decoder: PhoneDecoder, posteriors: Posteriors, timing: FrameTiming) -> Hypothesis:
    """Decode the dense `posteriors` of one utterance. A phone's confidence is its mean posterior."""
    phones = decoder.decode_utterance(posteriors, timing, compile_viterbi_search())
    frame_counts = np.diff(phones.bounds)
    frame_classes = np.array(decoder.classes.get_columns(phones.symbols), int).repeat(frame_counts)
    frame_posteriors = np.exp(posteriors.log_probs[np.arange(len(frame_classes)), frame_classes])
    confidences = np.add.reduceat(frame_posteriors, phones.bounds[:-1]) / frame_counts
    return phones.to_intervals(timing), confidences.tolist()


def merge_hypotheses(recording: SegmentedRecording, hypotheses: Mapping[str, Hypothesis]) -> RecognitionResult:
    """Place the `hypotheses` of the recording's utterances on its timeline. A last token ends with its utterance."""
    source = recording.source
    tokens: list[Interval] = []
    confidences: list[float] = []
    segments = []
    for key, (start, end) in recording.utterances.items():
        utterance_tokens, utterance_confidences = hypotheses.get(key, ([], []))
        if utterance_tokens:
            tokens += [Interval(start + token.start, start + token.end, token.symbol) for token in utterance_tokens]
            tokens[-1] = tokens[-1]._replace(end=end)
            confidences += utterance_confidences
            segments.append(ScoredSegment(float(np.mean(utterance_confidences)), source.audio_path, start, end))
    transcript = TimedTranscript(source.key, tokens, recording.duration, confidences, source.audio_path)
    return RecognitionResult(transcript, segments)
