"""Multithreaded feature extraction for a table of audio."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.data.segments import Segment, read_segments
from sslkd.errors import UserError, prefix_errors
from sslkd.features.options import MfccOptions, SpectrumOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.io.allocator import retain_freed_memory
from sslkd.io.audio import open_recording
from sslkd.io.parallel import count_available_cores, map_in_batches
from sslkd.io.progress import track_progress
from sslkd.io.records import SPEECH_COMPRESSION, WAVE
from sslkd.io.shards import Shard
from sslkd.io.specifiers import Location, parse_rspecifier
from sslkd.io.tables import Table, read_scp
from sslkd.io.writer import open_table_writer

log = logging.getLogger(__name__)

# Options that depend on the audio, and need not match between a model and its input features.
_AUDIO_ONLY_OPTIONS = ("dither", "channel", "allow_downsample", "allow_upsample", "min_duration", "vtln_warp")


class _Task(NamedTuple):
    """A recording and consecutive segments of it, for which it is opened once."""

    name: str
    source: Location | bytes
    segments: list[tuple[str, Segment]]


def describe_features(options: SpectrumOptions) -> dict[str, Any]:
    """Return the archive description (settings and frame timing) of features computed with `options`."""
    settings = {name: value for name, value in asdict(options).items() if name not in _AUDIO_ONLY_OPTIONS}
    kind = "mfcc" if isinstance(options, MfccOptions) else "fbank"
    return {"features": {"kind": kind, **settings}, "timing": options.timing}


def _plan_tasks(rspecifier: str, segments_path: Path | None, shard: Shard) -> tuple[Iterable[_Task], int | None]:
    specifier = parse_rspecifier(rspecifier)
    if not specifier.is_script:
        if segments_path or shard.shard_count > 1:
            raise UserError(f"{rspecifier}: --segments and --shard need an scp")
        return (_Task(key, wave, [(key, Segment(key))]) for key, wave in Table(rspecifier, WAVE)), None
    recordings = read_scp(specifier.source)
    segments = read_segments(segments_path) if segments_path else {key: Segment(key) for key in recordings}
    if not segments:
        raise UserError(f"{segments_path or specifier.source}: the table is empty")
    for segment in segments.values():
        if segment.recording not in recordings:
            raise UserError(f"{segment.source_line}: the recording '{segment.recording}' is not in {specifier.source}")
    segment_groups = groupby(segments.items(), key=lambda entry: entry[1].recording)
    tasks = shard.select_items([_Task(name, recordings[name], list(group)) for name, group in segment_groups])
    return tasks, sum(len(task.segments) for task in tasks)


def compute_features(
    options: SpectrumOptions,
    rspecifier: str,
    wspecifier: str,
    segments: Path | None = None,
    shard: Shard = Shard(),
    compress: bool = False,
    channels: Mapping[str, int] | None = None,
) -> None:
    """Compute features for `shard` of the audio in `rspecifier`, or of its `segments`, and write them in order.

    `channels` replace the channel of each utterance's segment.
    """
    retain_freed_memory()
    extractor = FeatureExtractor(options)
    specifier = parse_rspecifier(rspecifier)
    tasks, utterance_count = _plan_tasks(rspecifier, segments, shard)

    def extract_segments(task: _Task) -> Iterator[tuple[str, np.ndarray | str]]:
        """Yield each segment's key with its features, or with a warning if it is skipped."""
        path_note = f" ({task.source.source})" if isinstance(task.source, Location) and task.source.is_file else ""
        with prefix_errors(f"{specifier.source}: '{task.name}'{path_note}"), open_recording(task.source) as recording:
            for key, (_, start, end, channel, source_line) in task.segments:
                selected_channel = channels[key] if channels else channel
                with prefix_errors(source_line):
                    waveform = recording.read(options.channel if selected_channel < 0 else selected_channel, start, end)
                feats = extractor(waveform, key)
                is_too_short = not len(feats) or len(waveform.samples) < options.min_duration * waveform.sample_rate
                yield key, f"skipping '{key}': it is too short" if is_too_short else feats

    def run_task(task: _Task) -> list[tuple[str, np.ndarray | str]]:
        try:
            return list(extract_segments(task))
        except UserError as error:
            if not specifier.permissive:
                raise
            return [(key, f"skipping {error}") for key, _ in task.segments]

    written_count = skipped_count = frame_count = 0
    compression = SPEECH_COMPRESSION if compress else None
    with (
        open_table_writer(
            wspecifier, describe_features(options), compression, allow_empty=shard.shard_count > 1
        ) as write,
        track_progress("features", utterance_count, "utt") as advance,
    ):
        for results in map_in_batches(run_task, tasks, count_available_cores(), prefetch=4):
            for key, feats in results:
                if isinstance(feats, str):
                    log.warning("%s", feats)
                    skipped_count += 1
                else:
                    write(key, feats)
                    written_count, frame_count = written_count + 1, frame_count + len(feats)
            advance(len(results))
    log.info("done %d utterances (%d frames), skipped %d", written_count, frame_count, skipped_count)
