"""The report's plots, rendered as SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sslkd.data.datadir import DataDir
from sslkd.data.labels import NO_LABEL
from sslkd.data.posteriors import PosteriorReader
from sslkd.errors import UserError
from sslkd.io.audio import open_recording
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.tables import Table
from sslkd.io.textfile import read_json
from sslkd.report.tables import METRICS, SYSTEMS, Row, collect_temperature_scores, index_main_results, select_report_set

# Text is not converted to paths, so the browser selects a font with the user's symbols. A $ does not start mathtext.
_RC_PARAMS: Any = {"svg.fonttype": "none", "svg.hashsalt": "sslkd", "text.parse_math": False, "font.size": 9}
# The colour cycle repeats after ten systems, so these also differ by marker.
_SQUARE_MARKER_SYSTEMS = SYSTEMS[SYSTEMS.index("selftrain-seed") :]
_FINAL_SYSTEMS = ("selftrain", "ctc-teacher")
_MAX_PLOTTED_CLASSES = 60
_MAX_PLOTTED_FRAMES = 400


def render_figures(rows: list[Row], sets_directory: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the caption and SVG document of each plot for the result `rows`."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for caption, figure in _iterate_figures(rows, sets_directory):
            stream = io.BytesIO()
            figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
            yield caption, stream.getvalue()


def _iterate_figures(rows: list[Row], sets_directory: Path) -> Iterator[tuple[str, Figure]]:
    set_name = select_report_set(rows)
    primary_rows = [row for row in index_main_results(rows).values() if row["set"] == set_name]
    if primary_rows:
        yield f"Scores on {set_name} against the budget", _plot_scores_by_budget(primary_rows)
    if collect_temperature_scores(rows, "dev"):
        yield "Accuracy against temperature", _plot_accuracy_by_temperature(rows)
    if nce_rows := [row for row in primary_rows if row["metric"] == "nce" and row["system"] in _FINAL_SYSTEMS]:
        yield f"Reliability of word confidences, on {set_name}", _plot_reliability_diagram(nce_rows)
    accuracy_rows = [row for row in primary_rows if row["metric"] == "frame_accuracy"]
    if network_rows := [row for row in accuracy_rows if (row["directory"] / "model.json").exists()]:
        yield "Learning curves", _plot_learning_curves(network_rows)
    if accuracy_rows:
        row = next((row for row in accuracy_rows if row["system"] == "student"), accuracy_rows[0])
        set_directory = sets_directory / set_name
        reader = PosteriorReader(f"scp:{row['directory'] / set_name}.post.scp")
        alignments = Table(f"scp:{set_directory}/ali.scp", INTEGERS)
        caption = f"Confusions of the {row['system']} at {row['budget']}%, on {set_name}"
        yield caption, _plot_confusion_matrix(reader, alignments)
        key = sorted(alignments.locations)[len(alignments.locations) // 2]
        yield f"Its posteriors for {key}", _plot_posteriorgram(reader, key, alignments[key], DataDir(set_directory))


def _create_panels(panel_count: int) -> tuple[Figure, list[Any]]:
    figure = Figure((min(4.8 * panel_count, 11), 3.6))
    figure.subplots_adjust(left=0.13 / panel_count**0.8, right=0.98, bottom=0.14, top=0.92, wspace=0.2)
    return figure, list(figure.subplots(1, panel_count, squeeze=False)[0])


def _get_system_colour(system: str) -> str:
    """Return a Matplotlib colour. A segment-level system has that of its frame-level counterpart."""
    return f"C{SYSTEMS.index(system.removeprefix('segment-').replace('hmm', 'mlp'))}"


def _configure_log_x_axis(axes: Any, ticks: set[float], label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.minorticks_off()
    axes.set_xticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
    axes.grid(alpha=0.3)
    axes.legend()


def _plot_scores_by_budget(rows: list[Row]) -> Figure:
    metrics = [metric for metric in METRICS if any(row["metric"] == metric for row in rows)]
    figure, panels = _create_panels(len(metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        for system in SYSTEMS:
            system_rows = [row for row in rows if (row["system"], row["metric"]) == (system, metric)]
            if not system_rows:
                continue
            budgets = [row["budget"] for row in system_rows]
            values = [row["value"] for row in system_rows]
            colour = _get_system_colour(system)
            if system == "oracle":
                axes.axhline(values[0], color=colour, linestyle="--", label=system)
                continue
            line_format = "s-" if system in _SQUARE_MARKER_SYSTEMS else "o-"
            axes.plot(budgets, values, line_format, color=colour, label=system, markersize=4)
            intervals = np.array([row["interval"] or [row["value"]] * 2 for row in system_rows])
            axes.vlines(budgets, *intervals.T, color=colour, alpha=0.3, linewidth=5)
        axes.set_ylabel(f"{METRICS[metric]}, %")
        ticks = {row["budget"] for row in rows if row["system"] != "oracle"}
        _configure_log_x_axis(axes, ticks, "labelled utterances, %")
    return figure


def _plot_accuracy_by_temperature(rows: list[Row]) -> Figure:
    figure, (axes,) = _create_panels(1)
    points_by_budget = collect_temperature_scores(rows, "dev")
    for budget, points in points_by_budget.items():
        temperatures, accuracies = zip(*sorted(points), strict=True)
        axes.plot(temperatures, accuracies, "o-", label=f"{budget}%", markersize=4)
    axes.set_ylabel("dev frame accuracy, %")
    ticks = sorted({temperature for points in points_by_budget.values() for temperature, _ in points})
    _configure_log_x_axis(axes, set(ticks[:: 1 + len(ticks) // 8]), "temperature")
    return figure


def _plot_reliability_diagram(rows: list[Row]) -> Figure:
    figure, (axes,) = _create_panels(1)
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    for row in rows:
        confidences, accuracies, _ = zip(*row["reliability"], strict=True)
        label = f"{row['system']} at {row['budget']}%: NCE {row['value']:.2f}"
        axes.plot(confidences, accuracies, "o-", label=label, markersize=4)
    axes.set(xlabel="confidence", ylabel="fraction of words correct")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _plot_learning_curves(rows: list[Row]) -> Figure:
    """Plot dev accuracy against updates for the smallest, median and largest budgets."""
    all_budgets = list(dict.fromkeys(row["budget"] for row in rows if row["system"] != "oracle")) or [100]
    budgets = list(dict.fromkeys([all_budgets[0], all_budgets[len(all_budgets) // 2], all_budgets[-1]]))
    figure, panels = _create_panels(len(budgets))
    for axes, budget in zip(panels, budgets, strict=True):
        for row in (row for row in rows if row["budget"] == budget):
            history = read_json(row["directory"] / "model.json")["training"]["history"]
            updates = [entry["update"] for entry in history]
            accuracies = [entry.get("dev_accuracy") for entry in history]
            axes.plot(updates, accuracies, ".-", color=_get_system_colour(row["system"]), label=row["system"])
        axes.set(title=f"{budget}%", xlabel="updates", ylabel="dev frame accuracy, %")
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _plot_confusion_matrix(reader: PosteriorReader, alignments: Table[np.ndarray]) -> Figure:
    """Plot the row-normalised frame confusion matrix of the most frequent classes."""
    classes = reader.resolve_classes()
    references, predictions = np.concatenate(
        [(labels, reader.read(key).get_best_classes()) for key, labels in alignments], axis=1
    )
    frame_counts = np.bincount(references[references != NO_LABEL], minlength=len(classes))
    class_indices = np.sort(np.argsort(-frame_counts, kind="stable")[:_MAX_PLOTTED_CLASSES])
    matrix = []
    for label in class_indices:
        prediction_counts = np.bincount(predictions[references == label], minlength=len(classes))
        matrix.append(prediction_counts[class_indices] / max(1, frame_counts[label]))
    figure = Figure((8.5, 7.5))
    axes = figure.add_axes((0.1, 0.1, 0.88, 0.88), xlabel="predicted class", ylabel="reference class")
    image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    figure.colorbar(image, label="fraction of the reference class's frames")
    symbols = [classes.symbols[index] for index in class_indices]
    axes.set_xticks(range(len(symbols)), symbols, rotation=90)
    axes.set_yticks(range(len(symbols)), symbols)
    return figure


def _plot_posteriorgram(reader: PosteriorReader, key: str, labels: np.ndarray, data_directory: DataDir) -> Figure:
    """Plot the posteriors of utterance `key` over time, above its spectrogram and reference `labels`."""
    classes = reader.resolve_classes()
    labels = labels[:_MAX_PLOTTED_FRAMES]
    posteriors = np.exp(reader.read(key, slice(0, len(labels))).to_dense(len(classes)))
    frame_shift = reader.timing.shift
    duration = len(labels) * frame_shift
    frame_times = (np.arange(len(labels)) + 0.5) * frame_shift
    figure = Figure((11, 6))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.08, top=0.97, hspace=0.15)
    posterior_axes, spectrogram_axes = figure.subplots(2, sharex=True)
    for class_index in np.unique(posteriors.argmax(axis=1)):
        curve = posteriors[:, class_index]
        (line,) = posterior_axes.plot(frame_times, curve, linewidth=1)
        peak_frame = curve.argmax()
        symbol = classes.symbols[class_index]
        posterior_axes.text(peak_frame * frame_shift, curve[peak_frame] + 0.02, symbol, color=line.get_color())
    posterior_axes.set(ylabel="posterior", ylim=(0, 1.1), xlim=(0, duration))
    _plot_spectrogram(spectrogram_axes, key, data_directory, duration, len(labels))
    label_transform = spectrogram_axes.get_xaxis_transform()
    start = 0.0
    for label, segment_labels in groupby(labels.tolist()):
        end = start + len(list(segment_labels)) * frame_shift
        spectrogram_axes.axvline(end, color="C3", linewidth=0.4)
        symbol = "" if label == NO_LABEL else classes.symbols[label]
        spectrogram_axes.text((start + end) / 2, 1.02, symbol, transform=label_transform, ha="center", fontsize=8)
        start = end
    spectrogram_axes.set(xlabel="seconds; reference labels are above this panel", xlim=(0, duration))
    return figure


def _plot_spectrogram(axes: Any, key: str, data_directory: DataDir, duration: float, frame_count: int) -> None:
    """Plot the first `duration` seconds of utterance `key`, or its features if the audio is unavailable."""
    with suppress(UserError, KeyError):
        _, start, _, channel, _ = data_directory.segments[key]
        with open_recording(data_directory.recordings[key]) as recording:
            samples, sample_rate = recording.read(max(channel, 0), start, start + duration)
        emphasised = np.diff(samples.astype(float))
        fft_size = round(sample_rate * 0.008)
        with np.errstate(divide="ignore"):
            *_, image = axes.specgram(emphasised, NFFT=fft_size, Fs=sample_rate, noverlap=fft_size // 2, cmap="Greys")
        _, max_decibels = image.get_clim()
        image.set_clim(max_decibels - 60, max_decibels)
        axes.set_ylabel("Hz")
        return
    feats = Table(f"scp:{data_directory.path / 'feats.scp'}", MATRIX).read(key, slice(0, frame_count))
    axes.imshow(feats.T, aspect="auto", origin="lower", extent=(0, duration, 0, feats.shape[1]), cmap="Greys")
    axes.set_ylabel("feature column")
