"""Long recordings, resampled and segmented at pauses, as a Kaldi data directory."""

import logging
import wave
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import soxr

from sslkd.data.annotations import Labels
from sslkd.data.intervals import Interval, format_ctm_lines
from sslkd.data.listing import make_id_prefixes, write_listing
from sslkd.data.transcripts import Sentence, select_uncovered
from sslkd.errors import UserError, prefix_errors
from sslkd.features.pauses import STEP_SECONDS, segment_at_pauses
from sslkd.io.atomic import create_atomic_directory, open_atomic_file, write_lines
from sslkd.io.audio import Recording, open_recording
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress
from sslkd.io.specifiers import Location

log = logging.getLogger(__name__)

_LABEL_OVERSHOOT_SECONDS = 0.1
# One analysis window of 25 ms, in whole steps.
_MIN_SECONDS = 0.03
# Below this peak, a 16-bit copy would keep fewer than 9 bits.
_MIN_PEAK = 2.0**-7
_MAX_WAV_SAMPLE_COUNT = (1 << 31) - 64


class SourceRecording(NamedTuple):
    """A recording to prepare. With `empty_is_silence`, the gaps between its labels become silence."""

    key: str
    speaker: str
    audio_path: Path
    labels: Labels = Labels()
    empty_is_silence: bool = False
    sentences: Sequence[Sentence] = ()
    """Each becomes an utterance, and the speech between them becomes unlabelled utterances."""


class SegmentedRecording(NamedTuple):
    """A prepared recording: its duration, each utterance's start and end, and its labels, all in seconds."""

    source: SourceRecording
    duration: float
    utterances: dict[str, tuple[float, float]]
    intervals: Sequence[Interval]
    sentences: Mapping[str, Sentence] = MappingProxyType({})
    """The transcribed ones of `utterances`."""


class _CopyStatistics(NamedTuple):
    duration: float
    peak: float
    """Before the gain, with full scale at 1."""
    powers: np.ndarray
    """The power of each step of STEP_SECONDS, on the 16-bit scale."""


def write_data_directory(
    sources: Sequence[SourceRecording], directory: Path, sample_rate: int, channel: int
) -> list[SegmentedRecording]:
    """Write a data directory that also holds the recordings, as mono 16-bit WAV at `sample_rate` Hz."""
    recordings = []
    sentence_speakers = [sentence.speaker for source in sources for sentence in source.sentences]
    speaker_prefixes = make_id_prefixes([*(source.speaker for source in sources), *sentence_speakers])
    with create_atomic_directory(directory) as staging, track_progress("recordings", len(sources), "file") as advance:
        copy_paths = {source.key: staging / f"recording{number}.wav" for number, source in enumerate(sources, 1)}

        def segment_source(source: SourceRecording) -> SegmentedRecording:
            return _segment_recording(source, speaker_prefixes, copy_paths[source.key], sample_rate, channel)

        for recording in map_in_threads(segment_source, sources, count_available_cores()):
            recordings.append(recording)
            advance(1)
        segments: dict[str, str] = {}
        speakers: dict[str, str] = {}
        ctm_lines: list[str] = []
        transcripts: dict[str, str] = {}
        for source, _, utterances, intervals, sentences in sorted(
            recordings, key=lambda recording: recording.source.key
        ):
            segments |= {key: f"{source.key} {start:.2f} {end:.2f}" for key, (start, end) in utterances.items()}
            speakers |= {key: sentences.get(key, source).speaker for key in utterances}
            transcripts |= {key: sentence.text for key, sentence in sentences.items()}
            if utterances:
                ctm_lines += format_ctm_lines(source.key, intervals)
        wav_scp = {key: str(path) for key, path in copy_paths.items()}
        write_listing(staging, {"wav.scp": wav_scp, "segments": segments, "utt2spk": speakers, "text": transcripts})
        if ctm_lines or not transcripts:
            write_lines(staging / "phones.ctm", ctm_lines)
    return recordings


def _segment_recording(
    source: SourceRecording, speaker_prefixes: Mapping[str, str], copy_path: Path, sample_rate: int, channel: int
) -> SegmentedRecording:
    with prefix_errors(source.audio_path), open_recording(Location(str(source.audio_path))) as recording:
        duration, peak, powers = _write_copy(recording, copy_path, sample_rate, channel, gain=1.0)
        if recording.is_high_resolution and (peak > 1 or 0 < peak < _MIN_PEAK):
            powers = _write_copy(recording, copy_path, sample_rate, channel, gain=0.9 / peak).powers
        labels_end = source.labels.intervals[-1].end if source.labels.intervals else 0.0
        if labels_end > duration + _LABEL_OVERSHOOT_SECONDS:
            raise UserError(f"lasts {duration:.2f} s, and its labels run to {labels_end:.2f} s")
    intervals = source.labels.resolve_silences(duration if source.empty_is_silence else None)
    sentences = [sentence for sentence in source.sentences if sentence.end - sentence.start >= _MIN_SECONDS]
    labelled_spans = [entry[:2] for entry in intervals] + [(entry.start, entry.end) for entry in sentences]
    if duration < _MIN_SECONDS:
        log.warning("%s: lasts %.3f s, less than the minimum of %g s", source.audio_path, duration, _MIN_SECONDS)
        spans = []
    elif not (spans := segment_at_pauses(powers, labelled_spans)):
        log.warning("%s: is silent", source.audio_path)
    untranscribed = select_uncovered([Sentence(*span, "", speaker=source.speaker) for span in spans], sentences)
    utterances: dict[str, Sentence] = {}
    for sentence in sorted([*sentences, *untranscribed]):
        prefix = speaker_prefixes[sentence.speaker] + ("" if sentence.speaker == source.key else f"-{source.key}")
        keys = (f"{prefix}-{number:07}" for number in count(round(sentence.start * 100)))
        utterances[next(key for key in keys if key not in utterances)] = sentence
    times = {key: (sentence.start, sentence.end) for key, sentence in utterances.items()}
    transcribed = {key: sentence for key, sentence in utterances.items() if sentence.text}
    return SegmentedRecording(source, duration, times, intervals, transcribed)


def _write_copy(recording: Recording, path: Path, sample_rate: int, channel: int, gain: float) -> _CopyStatistics:
    resampler = soxr.ResampleStream(recording.sample_rate, sample_rate, 1)
    samples_per_step = round(sample_rate * STEP_SECONDS)
    input_sample_count, peak, remainder = 0, 0.0, np.zeros(0, np.float32)
    powers: list[np.ndarray] = []
    # Unlike libsndfile, the wave module reports a failed write as an OSError with its cause.
    with open_atomic_file(path) as stream, wave.open(stream, "wb") as output:
        output.setparams((1, 2, sample_rate, 0, "NONE", ""))
        for block in recording.iterate_blocks(channel):
            input_sample_count += len(block)
            if input_sample_count / recording.sample_rate * sample_rate > _MAX_WAV_SAMPLE_COUNT:
                raise UserError(f"exceeds the 4 GiB of a WAV file at {sample_rate} Hz; split it")
            peak = max(peak, float(np.abs(block).max(initial=0)))
            samples = resampler.resample_chunk(block, last=not len(block)) * np.float32(32768 * gain)
            samples = samples.round().clip(-32768, 32767)
            output.writeframesraw(samples.astype(np.int16).tobytes())
            remainder = np.concatenate([remainder, samples])
            complete_steps, remainder = np.split(remainder, [len(remainder) - len(remainder) % samples_per_step])
            powers.append(complete_steps.reshape(-1, samples_per_step).var(axis=1))
    return _CopyStatistics(input_sample_count / recording.sample_rate, peak, np.concatenate(powers))
