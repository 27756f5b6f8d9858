"""Runs an encoder on a stream of waveforms: long ones are split into windows, and short ones may share a window."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np
import soxr
import torch

from sslkd.data.datadir import DataDir
from sslkd.errors import UserError, prefix_errors
from sslkd.io.audio import open_recording
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.runtime.hardware import set_single_threaded, uses_bf16

Utterance = tuple[str, np.ndarray]

# In encoder steps: the context on each side of a long utterance's chunks, and the silence between packed chunks.
_CONTEXT_STEPS, _GAP_STEPS = 100, 5


class WindowEncoder(Protocol):
    """A frozen encoder. `hop_length` and `window_length` are in samples; `first_centre` is step 0's time in seconds."""

    sample_rate: int
    hop_length: int
    window_length: int
    first_centre: float
    has_fixed_window: bool
    """Whether each window is padded to `window_length`, so that packing utterances into one saves time."""
    batch_size: int
    device: torch.device

    def encode_windows(self, windows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the states [step, layer, unit] of each window of samples between -1 and 1. This is thread-safe."""


class _AudioChunk(NamedTuple):
    key: str
    samples: np.ndarray
    output_steps: slice
    """The steps that remain after removing the context."""
    is_last: bool


# The chunks of one window, each with the step at which it starts.
_Window = list[tuple[int, _AudioChunk]]


def is_bf16_supported(device: torch.device) -> bool:
    """Return whether `device` has bf16 arithmetic in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return uses_bf16("auto", device)


def load_waveforms(directory: DataDir, keys: Iterable[str], rate: int) -> Iterator[Utterance]:
    """Yield each of `keys` with its samples between -1 and 1 at `rate` Hz."""
    open_location = None
    with ExitStack() as stack:
        for key in keys:
            segment = directory.segments.get(key)
            if not segment or segment.recording not in directory.recordings:
                hint = "a pretrained encoder requires it, so set --audio to a data directory with a wav.scp"
                raise UserError(f"{directory.path}: has no audio for '{key}'; {hint}")
            with prefix_errors(f"{directory.path / 'wav.scp'}: '{key}'"):
                if open_location != (location := directory.recordings[segment.recording]):
                    stack.close()
                    open_location, recording = location, stack.enter_context(open_recording(location))
                samples, source_rate = recording.read(segment.channel, segment.start, segment.end)
            samples = samples.astype(np.float32) / 32768
            yield key, samples if source_rate == rate else soxr.resample(samples, source_rate, rate)


def _split_into_chunks(encoder: WindowEncoder, key: str, samples: np.ndarray) -> Iterator[_AudioChunk]:
    """Split `samples` into overlapping chunks that each fit in the encoder's window."""
    hop_length, window_steps = encoder.hop_length, encoder.window_length // encoder.hop_length
    step_count, context_steps = max(1, -(-len(samples) // hop_length)), min(_CONTEXT_STEPS, window_steps // 4)
    output_start = 0
    while output_start < step_count:
        start = max(0, output_start - context_steps)
        output_end = step_count if step_count - start <= window_steps else start + window_steps - context_steps
        chunk_samples = samples[start * hop_length : (start + window_steps) * hop_length]
        yield _AudioChunk(key, chunk_samples, slice(output_start - start, output_end - start), output_end == step_count)
        output_start = output_end


def _pack_windows(encoder: WindowEncoder, waveforms: Iterable[Utterance], group_size: int) -> Iterator[_Window]:
    """Yield the windows of `waveforms`. No window spans two groups, which may be in different shards."""
    window: _Window = []
    next_step = 0
    for index, (key, samples) in enumerate(waveforms):
        for chunk in _split_into_chunks(encoder, key, samples):
            starts_group = group_size and index % group_size == 0
            is_full = next_step * encoder.hop_length + max(1, len(chunk.samples)) > encoder.window_length
            if window and (starts_group or is_full or not encoder.has_fixed_window):
                yield window
                window, next_step = [], 0
            window.append((next_step, chunk))
            next_step += -(-len(chunk.samples) // encoder.hop_length) + _GAP_STEPS
    if window:
        yield window


def _join_chunks(window: _Window, hop_length: int) -> np.ndarray:
    last_step, last_chunk = window[-1]
    samples = np.zeros(last_step * hop_length + len(last_chunk.samples), np.float32)
    for step, chunk in window:
        samples[step * hop_length :][: len(chunk.samples)] = chunk.samples
    return samples


def encode_waveforms(
    encoder: WindowEncoder, waveforms: Iterable[Utterance], normalize: bool, group_size: int = 0
) -> Iterator[Utterance]:
    """Yield each key with its states [step, layer, unit], in input order, with one window on each core.

    `normalize` standardizes each layer's units in each step, so that a few outliers do not dominate the others. An
    utterance's states depend only on its group of `group_size` consecutive ones; 0 is a single group.
    """

    def encode_batch(windows: Sequence[_Window]) -> list[tuple[_AudioChunk, np.ndarray]]:
        outputs = encoder.encode_windows([_join_chunks(window, encoder.hop_length) for window in windows])
        if normalize:
            outputs = [torch.layer_norm(torch.from_numpy(states), states.shape[-1:]).numpy() for states in outputs]
        pairs = zip(windows, outputs, strict=True)
        return [(chunk, states[step:][chunk.output_steps]) for window, states in pairs for step, chunk in window]

    pending_states = []
    batches = batched(_pack_windows(encoder, waveforms, group_size), encoder.batch_size)
    # Prefetching keeps every core busy while the oldest window, which may be the longest, is still running.
    thread_count, prefetch = (count_available_cores(),) * 2 if encoder.device.type == "cpu" else (1, 1)
    for results in map_in_threads(encode_batch, batches, thread_count, prefetch + 1, set_single_threaded):
        for chunk, states in results:
            pending_states.append(states)
            if chunk.is_last:
                yield chunk.key, np.concatenate(pending_states)
                pending_states = []
