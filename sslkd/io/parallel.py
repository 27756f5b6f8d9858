"""Thread pools, sized to the CPU allocation of the process."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

_TARGET_BATCH_SECONDS, _MAX_BATCH_SIZE = 0.02, 12


def count_available_cores() -> int:
    """Return the CPU count allowed by the affinity mask, OMP_NUM_THREADS, Slurm, Grid Engine and the cgroup quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS"):
        if os.environ.get(name, "").isdigit():
            limits.append(int(os.environ[name]))
    if "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_CPUS_ON_NODE", "").isdigit():
        limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def map_in_threads(
    function: Callable[[A], B],
    items: Iterable[A],
    thread_count: int,
    prefetch: int = 0,
    initializer: Callable[[], None] | None = None,
) -> Iterator[B]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    Each thread calls `initializer` once. At most `thread_count + prefetch` items are pending.
    """
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(thread_count, initializer=initializer)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= thread_count + prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_batches(function: Callable[[A], B], items: Iterable[A], thread_count: int, prefetch: int = 0) -> Iterator[B]:
    """As `map_in_threads`, but submit several items per task while calls are short, to save thread switches."""
    batch_size = 1

    def run_batch(batch: list[A]) -> list[B]:
        nonlocal batch_size
        start_time = time.perf_counter()
        results = [function(item) for item in batch]
        seconds_per_item = max((time.perf_counter() - start_time) / len(batch), 1e-9)
        batch_size = min(math.ceil(_TARGET_BATCH_SECONDS / seconds_per_item), _MAX_BATCH_SIZE)
        return results

    iterator = iter(items)
    batches = iter(lambda: list(islice(iterator, batch_size)), [])
    for results in map_in_threads(run_batch, batches, thread_count, prefetch):
        yield from results
