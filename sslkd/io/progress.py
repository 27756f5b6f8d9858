"""Progress reporting on standard error: a bar on a terminal, and periodic lines in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PROGRESS_BAR_MARKER = "%|"


@contextmanager
def track_progress(
    title: str, total: int | None, unit: str, initial: int = 0, enabled: bool = True
) -> Iterator[Callable[[int], object]]:
    """Yield a function `advance(increment)` that, if `enabled`, reports progress from `initial` towards `total`."""
    if enabled and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=title, total=total, initial=initial, unit=unit, unit_scale=True, leave=False) as bar:
            yield bar.update
        return
    start_time = time.monotonic()
    count = initial
    next_report_seconds = 3.0

    def advance(increment: int) -> None:
        nonlocal count, next_report_seconds
        count += increment
        elapsed = time.monotonic() - start_time
        if enabled and elapsed >= next_report_seconds:
            from tqdm import tqdm

            next_report_seconds = elapsed + min(max(5.0, elapsed / 5), 60.0)
            line = tqdm.format_meter(count, total, elapsed, None, title, True, unit, True, initial=initial)
            print(line, file=sys.stderr, flush=True)

    yield advance
