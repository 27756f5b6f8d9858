"""Writes an encoder's states for a data directory, within a disk budget and with speed-perturbed copies."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import soxr

from sslkd.data.datadir import DataDir
from sslkd.data.durations import measure_durations, read_durations
from sslkd.errors import UserError
from sslkd.io.atomic import create_atomic_directory, write_values
from sslkd.io.progress import track_progress
from sslkd.io.records import SPEECH_COMPRESSION
from sslkd.io.shards import Shard
from sslkd.io.specifiers import is_output_file, is_table_specifier, make_ark_scp_wspecifier, parse_wspecifier
from sslkd.io.textfile import read_values
from sslkd.io.writer import open_table_writer
from sslkd.models.frontends.options import StateArchiveOptions
from sslkd.models.frontends.states import StateFrontend, Utterance

log = logging.getLogger(__name__)

# Shards consist of whole groups of utterances, so that packed windows do not depend on the number of shards.
# A group's last window is partly padding, which bounds the size from below.
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE, _GROUP_COUNT = 64, 256, 16
# A compressed matrix has four 16-bit percentiles for each column.
_COMPRESSED_HEADER_ROWS = 8


def _make_copy_key(key: str, speed: float) -> str:
    return key if speed == 1 else f"sp{speed:g}-{key}"


def _check_audio(directory: DataDir) -> None:
    if not directory.segments:
        raise UserError(f"{directory.path}: has no audio; an encoder requires a wav.scp with at least one recording")
    for key, segment in directory.segments.items():
        if segment.recording not in directory.recordings:
            raise UserError(f"{directory.path / 'wav.scp'}: has no recording '{segment.recording}' for '{key}'; add it")


def _select_compression(
    frontend: StateFrontend, durations: Sequence[float], budget_gb: float, wspecifier: str, shard_fraction: float
) -> int | None:
    """Return None if float32 fits in `budget_gb`, or else the 8-bit method; raise UserError if that does not fit."""
    step_count = sum(durations) / frontend.timing.shift
    float_gb = 4 * step_count * frontend.dimension / 1e9
    compressed_gb = (step_count + _COMPRESSED_HEADER_ROWS * len(durations)) * frontend.dimension / 1e9
    archive = parse_wspecifier(wspecifier).archive
    if min(float_gb, compressed_gb) > budget_gb:
        problem = f"the states of {sum(durations) / 3600:.3g} hours need {compressed_gb:.3g} GB at 8 bits"
        raise UserError(f"{problem}, but --disk-budget-gb is {budget_gb:g}; raise it, or use less audio or one layer")
    is_compressed = float_gb > budget_gb
    required_gb = shard_fraction * (compressed_gb if is_compressed else float_gb)
    log.info("needs %.3g GB of disk, as %s", required_gb, "8-bit compressed matrices" if is_compressed else "float32")
    path = Path(archive).resolve()
    if is_output_file(archive) and (path.is_file() or not path.exists()):
        existing_parent = next(parent for parent in path.parents if parent.exists())
        if required_gb > (free_gb := shutil.disk_usage(existing_parent).free / 1e9):
            hint = "free some space" if is_compressed else "free some space, or lower --disk-budget-gb to compress them"
            raise UserError(f"the states need {required_gb:.3g} GB, and {free_gb:.3g} GB are free on the disk; {hint}")
    return SPEECH_COMPRESSION if is_compressed else None


def _write_states(
    frontend: StateFrontend,
    directory: DataDir,
    copies: dict[str, tuple[str, float]],
    wspecifier: str,
    budget_gb: float,
    shard: Shard,
    device: str,
) -> None:
    """Write `shard` of `copies`, which has the source utterance and the speed of each output key."""
    source_durations = read_durations(directory.path) if directory.has_file("utt2dur") else {}
    if not directory.segments.keys() <= source_durations.keys():
        source_durations = measure_durations(directory)
    durations = {key: source_durations[source] / speed for key, (source, speed) in copies.items()}
    all_keys, group_size = list(copies), min(_MAX_GROUP_SIZE, max(_MIN_GROUP_SIZE, len(copies) // _GROUP_COUNT))
    group_starts = shard.select_items(range(0, len(all_keys), group_size))
    keys = [key for start in group_starts for key in all_keys[start : start + group_size]]
    shard_fraction = sum(durations[key] for key in keys) / max(sum(durations.values()), 1e-9)
    compression = _select_compression(frontend, list(durations.values()), budget_gb, wspecifier, shard_fraction)

    def iterate_waveforms() -> Iterator[Utterance]:
        from sslkd.models.frontends.windows import load_waveforms

        rate = frontend.sample_rate
        sources = load_waveforms(directory, (copies[key][0] for key in keys), rate)
        for key, (_, samples) in zip(keys, sources, strict=True):
            speed = copies[key][1]
            yield key, samples if speed == 1 else soxr.resample(samples, rate * speed, rate)

    step_count = 0
    with (
        open_table_writer(wspecifier, frontend.description, compression, allow_empty=shard.shard_count > 1) as write,
        track_progress("states", len(keys), "utt") as advance,
    ):
        for key, states in frontend.compute_states(iterate_waveforms(), device, group_size):
            write(key, states)
            step_count += len(states)
            advance(1)
    log.info("done %d utterances (%d frames)", len(keys), step_count)


def _write_lists(directory: DataDir, copies: dict[str, tuple[str, float]], output_directory: Path) -> None:
    """Write the source's text and utt2spk for the output keys, and utt2uniq if there are perturbed copies."""
    for name in filter(directory.has_file, ("text", "utt2spk")):
        values = read_values(directory.path / name)
        entries = {
            key: _make_copy_key(values[source], speed) if name == "utt2spk" else values[source]
            for key, (source, speed) in copies.items()
            if source in values
        }
        write_values(output_directory / name, entries)
    originals = {key: directory.copies.get(source, source) for key, (source, _) in copies.items()}
    if any(key != original for key, original in originals.items()):
        write_values(output_directory / "utt2uniq", originals)


def encode_audio(
    encoder_directory: Path, data_directory: Path, output: str, options: StateArchiveOptions, shard: Shard, device: str
) -> None:
    """Write the states of `shard` of the utterances to `output`: a wspecifier, or a data directory to create."""
    frontend, directory = StateFrontend.read(encoder_directory), DataDir(data_directory)
    _check_audio(directory)
    speeds = set(map(float, options.speeds))
    copies = dict(sorted((_make_copy_key(key, speed), (key, speed)) for key in directory.segments for speed in speeds))
    if len(copies) < len(speeds) * len(directory.segments):
        raise UserError(f"{data_directory}: already has speed-perturbed copies with these factors; omit --speeds")
    if is_table_specifier(output):
        _write_states(frontend, directory, copies, output, options.disk_budget_gb, shard, device)
        return
    if shard.shard_count > 1:
        raise UserError(f"{output}: --shard requires a wspecifier, such as ark,scp:feats.1.ark,feats.1.scp")
    with create_atomic_directory(Path(output)) as staging:
        _write_lists(directory, copies, staging)
        wspecifier = make_ark_scp_wspecifier(staging, "feats")
        _write_states(frontend, directory, copies, wspecifier, options.disk_budget_gb, shard, device)
