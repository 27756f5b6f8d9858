"""The plan that a run prints at its start: the steps that are out of date, and a rough estimate of their duration.

Work is counted in GFLOP: the time of a command, times the rate of matrix products of the machine that it was timed on.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np

from sslkd.config import update_settings
from sslkd.data.datadir import find_sets
from sslkd.data.durations import estimate_total_seconds
from sslkd.data.options import LabelBudget
from sslkd.errors import format_truncated_list
from sslkd.io.parallel import count_available_cores
from sslkd.recipes.layout import Layout
from sslkd.recipes.stage_table import STAGES
from sslkd.training.options import FRAMES_PER_HOUR, TrainSettings
from sslkd.workflow.gpus import discover_gpus
from sslkd.workflow.step import Step

# For each hour of audio that a command reads. The encoders' figures are those of whisper-base.
_GFLOP_PER_HOUR = {
    **dict.fromkeys(("encode-audio", "store-states", "make-graph", "propagate", "tune-graph"), 8000),
    **dict.fromkeys(("decode-words", "kaldi-decode", "select-fisher"), 4000),
    **dict.fromkeys(("decode-ctc", "train-gmm", "dump-posteriors", "evaluate"), 1200),
    **dict.fromkeys(("compute-mfcc", "compute-fbank", "make-fbank"), 600),
}
_FIXED_GFLOP = {"make-encoder": 8000, "tune-ctc": 2000, "make-ctc-graph": 1000, "train-cohort-lm": 2000}
_DEFAULT_GFLOP = 60
# A multiply-add is two operations, and the backward pass has two for each of the forward pass.
_TRAINING_FLOP_PER_PRODUCT, _TRAINING_EFFICIENCY = 6, 0.45
# Most steps have too few threads to gain from more cores.
_MAX_USEFUL_CORES = 4


def _measure_gflop_rate() -> float:
    matrix = np.ones((512, 512), np.float32)
    seconds = min(repeat(lambda: matrix @ matrix, number=2, repeat=4))
    core_count = count_available_cores()
    return 4 * len(matrix) ** 3 / 1e9 / seconds * min(core_count, _MAX_USEFUL_CORES) / core_count


def _count_products_per_frame(settings: TrainSettings) -> float:
    """Return about how many multiply-adds the network takes for 10 ms of audio. A custom body counts as an LSTM."""
    directions = 1 + settings.bidirectional
    squares_per_layer = {"mlp": 0.3, "conv": settings.kernel_size + 1, "causal-conv": 4.4}
    lstm_squares = 4 * directions * (directions + 0.75) / settings.stride
    square_count = sum(squares_per_layer.get(name, lstm_squares) for name in settings.model)
    return square_count * settings.layers * settings.hidden**2 / settings.resolve_subsampling(0.01)


class _WorkEstimator:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        seconds = {name: estimate_total_seconds(item) for name, item in find_sets(layout.data).items()}
        self.hours = {name: (value or 0) / 3600 for name, value in seconds.items()}

    def _estimate_hours(self, table: Path) -> float:
        """Return the hours of audio in `table`, from the set or the budget that its path names."""
        layout, hours = self._layout, self.hours
        relative = table.relative_to(layout.exp if table.is_relative_to(layout.exp) else table.parents[1])
        words = re.split("[/.]", str(relative))
        if set_name := next((word for word in words if word in ("dev", "test")), None):
            return hours.get(set_name, 0)
        if "labelled" in words and relative.parts[0] in layout.settings.budgets:
            amount, is_minutes = LabelBudget.parse(relative.parts[0])
            return min(hours["train"], amount / 60) if is_minutes else hours["train"] * amount / 100
        return hours["train"] + hours.get("unlabelled", 0)

    def estimate_gflop(self, step: Step) -> float:
        """Return the work of `step`."""
        name, tables = str(step.command[0]), [path for path in step.inputs if path.suffix == ".scp"]
        if name != "train":
            audio_tables = [path for path in tables if path.name != "ali.scp"]
            hours = max(map(self._estimate_hours, audio_tables), default=0)
            return _FIXED_GFLOP.get(name, _DEFAULT_GFLOP) + hours * _GFLOP_PER_HOUR.get(name, _DEFAULT_GFLOP)
        values: dict[str, Any] = {key: value for key, value in step.settings.items() if not key.startswith("-")}
        settings = update_settings(TrainSettings(), values)
        # The features are the first input. Without posteriors, only the utterances that have labels count.
        uses_all_audio = settings.reconstruction or any(str(flag).startswith("--posteriors=") for flag in step.command)
        is_limited_by_labels = settings.criterion == "frame" and not uses_all_audio
        hours = min(map(self._estimate_hours, tables[: 1 + is_limited_by_labels]))
        frame_count = max(1, round(hours * FRAMES_PER_HOUR))
        product_count = settings.count_epochs(frame_count) * frame_count * _count_products_per_frame(settings)
        return _DEFAULT_GFLOP + product_count * _TRAINING_FLOP_PER_PRODUCT / _TRAINING_EFFICIENCY / 1e9


def _format_duration(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def format_plan(layout: Layout, steps: Sequence[Step]) -> Iterator[str]:
    """Yield a line for each stage of `steps`, which are ordered by stage, and then one with the total."""
    estimator, rate, total_seconds = _WorkEstimator(layout), _measure_gflop_rate(), 0.0
    for stage, group in groupby(steps, lambda step: step.stage):
        work = {step.name: estimator.estimate_gflop(step) for step in group}
        seconds, names = sum(work.values()) / rate, sorted(work, key=work.__getitem__, reverse=True)
        total_seconds += seconds
        duration = f": {_format_duration(seconds)}" if estimator.hours["train"] else ""
        yield f"plan: {stage}, {STAGES[stage].title} ({format_truncated_list(names, 3)}){duration}"
    if not estimator.hours["train"]:
        return
    settings, audio = layout.settings, f"{60 * sum(estimator.hours.values()):.0f} minutes of audio"
    is_accelerated = settings.cmd or settings.train_cmd or discover_gpus().device_ids
    suffix = ", and less with the GPU or the queue" if is_accelerated else ""
    yield f"plan: {len(steps)} steps on {audio}: {_format_duration(total_seconds)} on this processor{suffix}"
