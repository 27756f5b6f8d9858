"""Moving nested arrays to a device while it computes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.runtime.hardware import set_single_threaded

_MAX_GPU_READER_THREADS = 8


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array or tensor in nested lists and named tuples. None stays None."""
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return type(value)(*(map_tensors(function, item) for item in value))
    return None if value is None else function(value)


def _list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


class Uploader:
    """Reader threads upload through pinned memory on a copy stream. On a CPU, nothing is copied."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # High-priority streams have their own pool, so this is never a stream that is being captured.
        self._copy_stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._wait_events: list[torch.cuda.Event] = []
        self._idle_seconds = 0.0

    def prefetch_uploads[Item](self, load: Callable[[Item], Any], items: Sequence[Item]) -> Generator[Any]:
        """Yield `load(item)` for each of `items`, for use on the current stream. Reader threads call `load` ahead."""
        thread_count = min(count_available_cores(), _MAX_GPU_READER_THREADS) if self._device.type == "cuda" else 1
        load = partial(self._run_on_copy_stream, load)
        uploads = map_in_threads(load, items, thread_count, prefetch=1, initializer=set_single_threaded)
        with closing(uploads):  # type: ignore[type-var]
            for _ in items:
                yield self._receive_tensors(uploads)

    def _run_on_copy_stream[Item](self, load: Callable[[Item], Any], item: Item) -> Any:
        if self._copy_stream is None:
            return load(item)
        with torch.cuda.device(self._device), torch.cuda.stream(self._copy_stream):
            tensors = load(item)
            self._copy_stream.synchronize()
        return tensors

    def upload_arrays(self, arrays: Any) -> Any:
        """Return nested NumPy `arrays` as tensors on the device."""
        tensors = map_tensors(torch.from_numpy, arrays)
        if self._copy_stream is None:
            return tensors
        return map_tensors(lambda tensor: tensor.pin_memory().to(self._device, non_blocking=True), tensors)

    def _receive_tensors(self, uploads: Iterator[Any]) -> Any:
        if self._copy_stream is None:
            return next(uploads)
        # This keeps the host at most one upload ahead of the device, which bounds memory and does not drain the device.
        self.measure_idle_seconds()
        stream = torch.cuda.current_stream()
        self._wait_events = [stream.record_event(torch.cuda.Event(enable_timing=True))]
        tensors = next(uploads)
        self._wait_events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        map_tensors(lambda tensor: tensor.record_stream(stream), tensors)
        return tensors

    def measure_idle_seconds(self) -> float:
        """Return how long the GPU has been idle in total because an upload was not ready."""
        if self._wait_events:
            start, end = self._wait_events
            end.synchronize()
            self._idle_seconds += start.elapsed_time(end) / 1000
            self._wait_events = []
        return self._idle_seconds


class StaticBuffer:
    """Tensors at fixed addresses, as a CUDA graph requires of its inputs."""

    def __init__(self) -> None:
        self._tensors: Any = None
        self._shapes: Any = None
        self.version = 0
        """Incremented when the addresses change."""

    def store_tensors(self, tensors: Any) -> Any:
        """Copy nested `tensors` into the buffer, which is reallocated if their shapes differ, and return it."""
        shapes = map_tensors(lambda tensor: str(tensor.shape), tensors)
        if shapes == self._shapes:
            for destination, source in zip(_list_tensors(self._tensors), _list_tensors(tensors), strict=True):
                destination.copy_(source)
        else:
            self._tensors, self._shapes = map_tensors(torch.clone, tensors), shapes
            self.version += 1
        return self._tensors
