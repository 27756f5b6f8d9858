"""CUDA graphs. A small network otherwise spends most of its time launching kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UP_CALLS = 2


def run_branches(branches: Sequence[Callable[[Tensor], Tensor]], values: Tensor) -> list[Tensor]:
    """Return each branch's output for `values`. In a CUDA graph they run side by side, as do their backward passes.

    Outside a graph, the launches would take longer than the kernels, so the branches run in turn.
    """
    if len(branches) == 1 or not (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        return [branch(values) for branch in branches]
    main_stream, outputs = torch.cuda.current_stream(), []
    streams = [torch.cuda.Stream() for _ in branches]
    for stream, branch in zip(streams, branches, strict=True):
        stream.wait_stream(main_stream)
        # The allocator reuses a tensor's memory on its own stream, unless it knows that another stream reads it.
        values.record_stream(stream)
        with torch.cuda.stream(stream):
            outputs.append(branch(values))
    for stream, output in zip(streams, outputs, strict=True):
        main_stream.wait_stream(stream)
        output.record_stream(main_stream)
    return outputs


class GraphReplayer:
    """Calls a function a few times, then captures it, and from then on replays its kernels."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._version: int | None = None
        self._call_count = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def run_function(self, function: Callable[[], Tensor], version: int) -> Tensor:
        """Execute `function` exactly once. For one `version`, it has to launch the same kernels on the same addresses.

        The result is valid until the next call.
        """
        if version != self._version:
            self._version, self._call_count, self._captured = version, 0, None
        self._call_count += 1
        if self._call_count <= _WARM_UP_CALLS:
            # Libraries create their per-stream workspaces on first use, which cannot happen during capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            # Reader threads continue to call CUDA during the capture.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._captured = graph, function()
        graph, result = self._captured
        graph.replay()
        return result
