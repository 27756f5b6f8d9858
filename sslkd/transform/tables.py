"""HLDA's passes over feature tables: statistics accumulation and frame classification."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkd.config import update_settings
from sslkd.data.classes import ClassTable, reconcile_class_tables
from sslkd.data.labels import FrameTiming, check_lengths, match_label_length
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorFormat, PosteriorReader, Posteriors, log_softmax
from sslkd.errors import UserError, prefix_errors
from sslkd.features.context import splice_frames
from sslkd.features.provenance import check_feature_settings
from sslkd.io.allocator import retain_freed_memory
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress
from sslkd.io.records import INTEGERS, MATRIX
from sslkd.io.shards import Shard
from sslkd.io.tables import Table
from sslkd.io.writer import open_table_writer
from sslkd.transform.gaussians import GaussianClassifier
from sslkd.transform.options import StatisticsOptions
from sslkd.transform.statistics import MIN_POSTERIOR, accumulate_statistics, assign_state_labels

log = logging.getLogger(__name__)

# Limit on the total size of all Gaussians' statistics.
MAX_VALUES = 1 << 26
_MAX_FRAMES_PER_BLOCK = 1 << 15
_MAX_WEIGHTS_PER_BLOCK = 1 << 23

# Spliced frames [frame, dimension] and their targets: state indices [frame], or posteriors [frame, class].
_Chunk = tuple[np.ndarray, np.ndarray]


class SplicedTable:
    """A feature table that splices on reading. Stage 1's deltas and context would be redundant, and are dropped."""

    def __init__(self, rspecifier: str, context_frames: int) -> None:
        self.table = Table(rspecifier, MATRIX)
        self.name = self.table.name
        self._context_frames = context_frames
        self._layout = self.table.description.get("layout", {})
        self._dimension = 0
        self.settings = self.table.description.get("features", {})
        if self.settings and "transform" not in self._layout:
            self.settings = self.settings | {"deltas": 0, "splice": 0}

    def __getitem__(self, key: str) -> np.ndarray:
        feats = self.table[key].astype(np.float32, copy=False)
        self._dimension = self._dimension or feats.shape[1]
        if len(feats) and feats.shape[1] != self._dimension:
            raise UserError(
                f"{self.name}: utterance '{key}' has feature dimension {feats.shape[1]}, "
                f"but earlier ones have {self._dimension}"
            )
        if "transform" not in self._layout and len(feats):
            stored_context, delta_order = self._layout.get("splice", 0), self._layout.get("deltas", 0)
            # Select the static coefficients of the centre frame.
            feats = feats.reshape(len(feats), 2 * stored_context + 1, delta_order + 1, -1)[:, stored_context, 0]
        return splice_frames(feats, self._context_frames, self._context_frames)

    def read_labelled_frames(
        self, alignments: Table[np.ndarray], key: str, classes: ClassTable
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the spliced frames [frame, dimension] of utterance `key`, and their class indices [frame]."""
        frames, labels = self[key], alignments[key]
        with prefix_errors(f"{alignments.name}: '{key}'"):
            return frames, match_label_length(labels, len(frames), len(classes))


class LabelSource(NamedTuple):
    """The source of state occupancies: alignments, or else posteriors, a Gaussian model, or both."""

    classes: ClassTable
    options: StatisticsOptions
    ali: Table[np.ndarray] | None
    posteriors: PosteriorReader | None
    model: GaussianClassifier | None
    temperature: float

    def read(self, feats: SplicedTable, key: str) -> _Chunk:
        """Return the spliced frames of utterance `key` and their targets, which have no columns with a model alone."""
        if self.ali:
            frames, labels = feats.read_labelled_frames(self.ali, key, self.classes)
            return frames, assign_state_labels(labels, self.options.states)
        frames = feats[key]
        if not self.posteriors:
            return frames, frames[:, :0]
        log_posteriors = self.posteriors.read(key).to_dense(len(self.classes))
        with prefix_errors(f"{self.posteriors.name}: '{key}'"):
            check_lengths(len(log_posteriors), len(frames), "rows of posteriors")
        frame_count = min(len(frames), len(log_posteriors))
        logits = log_posteriors[:frame_count] / np.float32(self.temperature)
        return frames[:frame_count], np.exp(log_softmax(logits))

    def compute_weights(self, frames: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the pruned state occupancies [Gaussian, frame] from the results of `read`."""
        if self.ali:
            return (targets == np.arange(len(self.classes) * self.options.states)[:, None]).astype(np.float32)
        class_posteriors = targets.T if self.posteriors else None
        occupancies = self.model.compute_posteriors(frames, class_posteriors) if self.model else targets.T
        occupancies = occupancies.reshape(-1, len(frames))
        thresholds = np.minimum(occupancies.max(axis=0), MIN_POSTERIOR)
        occupancies = occupancies * (occupancies >= thresholds)
        return occupancies / occupancies.sum(axis=0)


def open_label_source(
    ali_rspecifier: str | None,
    posteriors: PosteriorReader | None,
    model_directory: Path | None,
    class_tables: dict[str, ClassTable | None],
    option_overrides: Mapping[str, object],
    temperature: float,
) -> LabelSource:
    """Open the alignments, or else the posteriors and the model, and check that their classes and options agree."""
    if bool(ali_rspecifier) == bool(model_directory or posteriors):
        raise UserError("specify --ali for labelled frames, or else --hlda, --posteriors or both")
    alignments = Table(ali_rspecifier, INTEGERS) if ali_rspecifier else None
    model = GaussianClassifier.read(model_directory) if model_directory else None
    defaults = model.options if model else StatisticsOptions(states=3 if alignments else 1)
    options = update_settings(defaults, option_overrides)
    if not alignments and options != (model.options if model else StatisticsOptions(options.splice, 1)):
        raise UserError("--hlda sets --splice and --states, and --posteriors without --hlda requires --states=1")
    class_tables = class_tables | {str(model_directory): model.classes if model else None}
    if posteriors:
        class_tables[posteriors.name] = posteriors.resolve_classes()
    if alignments:
        class_tables[alignments.name] = ClassTable.from_description(alignments.description)
    if not (classes := reconcile_class_tables(class_tables)):
        raise UserError(f"{ali_rspecifier}: does not name its classes; specify --classes or --num-classes")
    return LabelSource(classes, options, alignments, posteriors, model, temperature)


def _iterate_blocks(utterances: Iterable[_Chunk], block_frames: int) -> Iterator[list[_Chunk]]:
    """Split long utterances and group short ones into blocks of at least `block_frames` frames, except the last."""
    block: list[_Chunk] = []
    buffered_frames = 0
    for frames, targets in utterances:
        for start in range(0, len(frames), block_frames):
            end = min(start + block_frames, len(frames))
            block.append((frames[start:end], targets[start:end]))
            buffered_frames += end - start
            if buffered_frames >= block_frames:
                yield block
                block, buffered_frames = [], 0
    if block:
        yield block


def write_statistics(feats_rspecifier: str, labelling: LabelSource, wspecifier: str, shard: Shard) -> None:
    """Accumulate and write one matrix for each Gaussian, keyed JOB-GAUSSIAN so that scp files can be concatenated."""
    retain_freed_memory()
    feats = SplicedTable(feats_rspecifier, labelling.options.splice)
    if labelling.model:
        check_feature_settings(labelling.model.feature_settings, feats.settings, feats.name)
    gaussian_count = len(labelling.classes) * labelling.options.states
    keys = [key for key in feats.table.locations if not labelling.ali or key in labelling.ali]

    def accumulate_block(block: list[_Chunk]) -> tuple[np.ndarray, int]:
        frames, targets = map(np.concatenate, zip(*block, strict=True))
        with prefix_errors(feats.name):
            if gaussian_count * (frames.shape[1] + 1) ** 2 > MAX_VALUES:
                raise UserError(
                    f"{gaussian_count} covariances of dimension {frames.shape[1]} exceed the limit of "
                    f"{MAX_VALUES:,} values; lower --splice or --states"
                )
            return accumulate_statistics(frames, labelling.compute_weights(frames, targets)), len(frames)

    utterances = (labelling.read(feats, key) for key in shard.select_items(keys))
    blocks = _iterate_blocks(utterances, min(_MAX_FRAMES_PER_BLOCK, _MAX_WEIGHTS_PER_BLOCK // gaussian_count))
    sums: Any = np.zeros((gaussian_count, 1, 1))
    with track_progress("statistics", None, "frames") as advance:
        for block_sums, frame_count in map_in_threads(accumulate_block, blocks, count_available_cores(), prefetch=1):
            sums = sums + block_sums
            advance(frame_count)
    description = {"classes": labelling.classes.symbols, "statistics": asdict(labelling.options)}
    description["input_features"] = feats.settings
    with open_table_writer(wspecifier, description, allow_empty=shard.shard_count > 1) as write:
        for gaussian in np.flatnonzero(sums[:, 0, 0]):
            write(f"{shard.number}-{gaussian}", sums[gaussian])
    log.info("accumulated %.0f frames", sums[:, 0, 0].sum())


class Statistics(NamedTuple):
    """Accumulated statistics [Gaussian, 1 + dimension, 1 + dimension], with their classes and options."""

    classes: ClassTable
    options: StatisticsOptions
    sums: np.ndarray
    feature_settings: dict[str, Any]

    @classmethod
    def read(cls, rspecifiers: Sequence[str], template: "Statistics | None" = None) -> "Statistics":
        """Read and sum the tables `rspecifiers`, whose classes, options and dimension must match `template`'s."""
        total = template and template._replace(sums=np.zeros_like(template.sums))
        for rspecifier in rspecifiers:
            table = Table(rspecifier, MATRIX)
            if "statistics" not in table.description:
                raise UserError(f"{table.name}: is not described as statistics; use the output of acc-hlda-stats")
            classes = ClassTable(tuple(table.description["classes"]))
            options = StatisticsOptions(**table.description["statistics"])
            reconcile_class_tables({table.name: classes, "the other statistics": total and total.classes})
            settings = table.description.get("input_features", {})
            if total:
                check_feature_settings(total.feature_settings, settings, table.name)
            for key, sums in table:
                total = total or cls(classes, options, np.zeros((len(classes) * options.states, *sums.shape)), settings)
                if (options, sums.shape) != (total.options, total.sums.shape[1:]):
                    raise UserError(f"{table.name}: differs from the other statistics in splice, states or dimension")
                gaussian = int(key.rpartition("-")[2])
                total.sums[gaussian] += sums
        assert total
        return total


def write_posteriors(model: GaussianClassifier, feats_rspecifier: str, wspecifier: str) -> None:
    """Write `model`'s log posteriors [frame, class] for each utterance of `feats_rspecifier`."""
    feats = SplicedTable(feats_rspecifier, model.splice)
    check_feature_settings(model.feature_settings, feats.settings, feats.name)
    class_count = len(model.classes)
    class_occupancies = np.maximum(model.counts.reshape(class_count, -1).sum(axis=1), 1)
    priors = class_occupancies / class_occupancies.sum()
    timing = FrameTiming.from_description(feats.table.description)
    output_format = PosteriorFormat(ArchiveOptions(), model.classes, priors, timing)

    def classify_utterance(key: str) -> Any:
        frames = feats[key]
        with prefix_errors(f"{feats.name}: '{key}'"):
            posteriors = (
                model.compute_posteriors(frames).sum(axis=1).T if len(frames) else np.ones((0, class_count), np.float32)
            )
        return output_format.encode_record(Posteriors(np.log(np.ascontiguousarray(posteriors))))

    keys = feats.table.locations
    with output_format.open_writer(wspecifier) as write:
        for key, record in zip(
            keys, map_in_threads(classify_utterance, keys, count_available_cores(), prefetch=8), strict=True
        ):
            write(key, record)
    log.info("done %d utterances", len(keys))
