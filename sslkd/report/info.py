"""Summaries of tables, data directories and models, for the info command."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.config import format_value
from sslkd.data.datadir import DataDir, find_sets
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.hmm.model import GmmHmm
from sslkd.io.audio import is_audio, open_recording
from sslkd.io.records import ANY, SparseRows
from sslkd.io.specifiers import Location, is_table_specifier
from sslkd.io.tables import Table
from sslkd.models.storage import Model

Summary = dict[str, Any]


def describe_target(target: str) -> Summary:
    """Summarise `target`, an rspecifier or the path of a table, data directory or model, as named values."""
    path = Path(target)
    if is_table_specifier(target):
        return _describe_table(Table(target, ANY))
    if path.is_file():
        return _describe_table(Table(f"{'scp' if path.suffix == '.scp' else 'ark'}:{target}", ANY))
    if (path / "model.json").exists():
        return _describe_network(Model.read(path))
    if (path / "gmm.npz").exists():
        return _describe_gmm(GmmHmm.read(path))
    if (path / "utt2spk").exists():
        return _describe_data_directory(DataDir(path))
    if (path / "train").is_dir():
        return {
            f"{set_name} {name}": value
            for set_name, directory in find_sets(path).items()
            for name, value in _describe_data_directory(directory).items()
        }
    raise UserError(f"{target}: is not a table, a data directory (with utt2spk) or a model directory (with model.json)")


def _format_range(values: Iterable[float]) -> str:
    """Return 'MIN to MAX', a single number if they are equal, or 'none'."""
    sorted_values = sorted(values)
    if not sorted_values:
        return "none"
    return " to ".join(dict.fromkeys(f"{value:.7g}" for value in (sorted_values[0], sorted_values[-1])))


def _format_settings(settings: Summary) -> str:
    return " ".join(f"{name}={format_value(value)}" for name, value in settings.items())


def _format_classes(symbols: Sequence[str]) -> str:
    return f"{len(symbols)} ({format_truncated_list(symbols)})"


def _get_record_type_name(record: np.ndarray | SparseRows) -> str:
    if isinstance(record, SparseRows):
        return "Posterior"
    if record.ndim == 2:
        return "matrix"
    return "integer vector" if record.dtype.kind == "i" else "vector"


def _describe_table(table: Table) -> Summary:
    if table.specifier.is_script and is_audio(next(iter(table.locations.values()))):
        return _describe_audio(table.name, table.locations.items())
    type_names, column_counts = set[str](), set[int]()
    row_counts, extrema, non_finite_keys = [], [], []
    records = iter(table)
    for key, record in records:
        if isinstance(record, bytes):
            return _describe_audio(table.name, chain([(key, record)], records))
        values = record.weights if isinstance(record, SparseRows) else record
        type_names.add(_get_record_type_name(record))
        row_counts.append(len(values))
        column_counts.update(values.shape[1:])
        if not np.isfinite(values).all():
            non_finite_keys.append(key)
        elif values.size:
            extrema += [values.min(), values.max()]
    summary: Summary = {
        "type": ", ".join(sorted(type_names)),
        "entries": len(row_counts),
        "frames": sum(row_counts),
        "frames in an entry": _format_range(row_counts),
    }
    if column_counts:
        summary["classes in a frame" if "Posterior" in type_names else "dimension"] = _format_range(column_counts)
    summary["values"] = _format_range(extrema)
    if non_finite_keys:
        summary["with NaN or Inf"] = format_truncated_list(non_finite_keys)
    description = table.description
    if "encoding" in description:
        summary["encoding"] = description["encoding"]
    if "classes" in description:
        summary["classes"] = _format_classes(description["classes"])
    if "features" in description:
        summary["features"] = _format_settings(description["features"])
    return summary


def _describe_audio(table_name: str, entries: Iterable[tuple[str, Location | bytes]]) -> Summary:
    durations, sample_rates = [], set()
    for key, source in entries:
        with prefix_errors(f"{table_name}: '{key}'"), open_recording(source) as recording:
            durations.append(recording.duration_seconds)
            sample_rates.add(recording.sample_rate)
    return {
        "type": "audio",
        "entries": len(durations),
        "hours": f"{sum(durations) / 3600:.4g}",
        "sample rate": _format_range(sample_rates),
    }


def _describe_data_directory(directory: DataDir) -> Summary:
    summary: Summary = {"utterances": len(directory.speakers), "speakers": len(set(directory.speakers.values()))}
    summary["files"] = " ".join(sorted(path.name for path in directory.path.iterdir() if not path.name.startswith(".")))
    if directory.has_file("feats.scp"):
        table = Table(f"scp:{directory.path / 'feats.scp'}", ANY)
        summary["frames"] = sum(table.probe_rows(key)[0] for key in table.locations)
        summary["dimension"] = table[next(iter(table.locations))].shape[-1]
    elif directory.recordings and all(location.is_file for location in directory.recordings.values()):
        audio_summary = _describe_audio(str(directory.path / "wav.scp"), directory.recordings.items())
        summary |= {"hours of audio": audio_summary["hours"], "sample rate": audio_summary["sample rate"]}
    labelled_utterances = directory.read_script("ali.scp") if directory.has_file("ali.scp") else directory.timelines
    return summary | {"labelled utterances": len(labelled_utterances)}


def _describe_gmm(model: GmmHmm) -> Summary:
    weights, means, _ = model.mixtures
    return {
        "dimension": means.shape[2],
        "classes": _format_classes(model.classes.symbols),
        "Gaussians": (weights > 0).sum(),
    }


def _describe_network(model: Model) -> Summary:
    summary = {
        "role": model.role,
        "dimension": model.dimension,
        "classes": _format_classes(model.classes.symbols),
        # The two vectors that normalise the input are not trained.
        "parameters": sum(array.size for array in model.weights.values()) - 2 * model.dimension,
        "frames trained on": model.training["frames"],
        "settings": _format_settings(vars(model.settings)),
        "features": _format_settings(model.features.get("features", {"kind": "given"})),
    }
    if model.units:
        summary["topology"] = model.topology
    if "encoder" in model.features:
        summary["encoder"] = _format_settings(model.features["encoder"])
    if model.dev_accuracy is not None:
        summary[f"dev {'unit' if model.units else 'frame'} accuracy"] = f"{model.dev_accuracy:.2f}"
    return summary
