"""Posterior archives: the reader and the writer that teachers, students, decoders and scorers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sslkd.data.classes import MAX_CLASSES, ClassTable, reconcile_class_tables
from sslkd.data.ctc_units import SPECIAL_SYMBOLS
from sslkd.data.labels import FrameTiming, describe_labels, match_labels_to_rows
from sslkd.data.options import ArchiveOptions, PosteriorInputOptions
from sslkd.errors import UserError, prefix_errors
from sslkd.io.records import POSTERIORS, TWO_BYTE_COMPRESSION, VECTOR, SparseRows
from sslkd.io.shards import Shard
from sslkd.io.tables import Table, read_object
from sslkd.io.writer import open_table_writer

LOG_FLOOR = np.float32(-60.0)
PRIOR_FLOOR = 1e-8
# Wide enough for rows that Kaldi has compressed or pruned.
_MIN_ROW_SUM, _MAX_ROW_SUM = 0.8, 1.25
_MAX_DENSE_CLASSES, _AUTOMATIC_TOP_K = 200, 20


class Posteriors(NamedTuple):
    """Natural-log posteriors [frame, class], or [frame, k] padded with -inf if `classes` [frame, k] is given."""

    log_probs: np.ndarray
    classes: np.ndarray | None = None

    def get_best_classes(self) -> np.ndarray:
        """Return the most probable class of each frame, with shape [frame]."""
        columns = self.log_probs.argmax(axis=1) if self.log_probs.size else np.zeros(0, int)
        return columns if self.classes is None else self.classes[np.arange(len(columns)), columns]

    def to_dense(self, num_classes: int) -> np.ndarray:
        """Return log-posteriors [frame, num_classes], with LOG_FLOOR for the classes that are not stored."""
        if self.classes is None:
            return self.log_probs.reshape(-1, num_classes)
        rows = np.zeros((len(self.classes), num_classes), np.float32)
        np.add.at(rows, (np.arange(len(rows))[:, None], self.classes), np.exp(self.log_probs))
        return np.log(np.maximum(rows, np.exp(LOG_FLOOR)))

    def select_top_k(self, count: int) -> "Posteriors":
        """Return the `count` most probable classes of each frame, in descending order and renormalised."""
        values = self.log_probs
        if not values.size:
            return Posteriors(values, values.astype(np.int32))
        columns = np.argpartition(values, -min(count, values.shape[1]), axis=1)[:, -count:]
        order = np.argsort(-np.take_along_axis(values, columns, 1), axis=1, kind="stable")
        columns = np.take_along_axis(columns, order, 1)
        classes = columns if self.classes is None else np.take_along_axis(self.classes, columns, 1)
        return Posteriors(log_softmax(np.take_along_axis(values, columns, 1)), classes.astype(np.int32))

    def select_frames(self, frames: np.ndarray | slice) -> "Posteriors":
        """Return the rows at the indices `frames`."""
        return Posteriors(self.log_probs[frames], None if self.classes is None else self.classes[frames])


def log_softmax(values: np.ndarray) -> np.ndarray:
    """Return the log-softmax of each row of `values` [frame, class]."""
    values = values - values.max(axis=1, keepdims=True)
    return values - np.log(np.exp(values).sum(axis=1, keepdims=True))


def normalize_priors(counts: np.ndarray) -> np.ndarray:
    """Return `counts` [class] as probabilities, floored at PRIOR_FLOOR."""
    return np.maximum(counts / counts.sum(), PRIOR_FLOOR).astype(np.float32)


def read_priors(source: str) -> np.ndarray:
    """Read a Kaldi vector of priors or counts, and return normalised priors [class]."""
    counts = read_object(source, VECTOR)
    if not counts.size or counts.min() < 0 or not counts.sum():
        raise UserError(f"{source}: expected priors or counts, which are not negative and not all zero")
    return normalize_priors(counts)


def get_topology(classes: ClassTable | None) -> str:
    """Return 'ctc' for the class table of a CTC model, and otherwise 'frame'."""
    return "ctc" if classes and classes.symbols[:2] == SPECIAL_SYMBOLS else "frame"


class PosteriorReader:
    """Reads an archive of any encoding as validated, normalised and floored log-posteriors."""

    def __init__(
        self,
        rspecifier: str,
        input_options: PosteriorInputOptions = PosteriorInputOptions(),
        class_tables_by_source: dict[str, ClassTable | None] | None = None,
    ) -> None:
        """`class_tables_by_source` are the class tables, by source, that the archive's has to agree with."""
        self.table = Table(rspecifier, POSTERIORS)
        self.name = self.table.name
        description = self.table.description
        self.timing = FrameTiming.from_description(description)
        self.has_segments = description.get("segments", False)
        self.classes = reconcile_class_tables(
            {**(class_tables_by_source or {}), self.name: ClassTable.from_description(description)}
        )
        self.topology = description.get("topology", get_topology(self.classes))
        self.encoding = input_options.encoding
        if self.encoding == "auto":
            self.encoding = description.get("encoding", "auto")
        self.priors = np.array(description["priors"], np.float32) if "priors" in description else None
        if input_options.priors:
            self.priors = read_priors(input_options.priors)
            self.classes = reconcile_class_tables(
                {self.name: self.classes, input_options.priors: ClassTable.from_count(len(self.priors))}
            )
        if self.encoding == "loglike" and self.priors is None:
            raise UserError(f"{self.name}: log-likelihoods need --priors, the ones that were divided out")

    def __iter__(self) -> Iterator[tuple[str, Posteriors]]:
        return ((key, self.decode_record(key, record)) for key, record in self.table)

    def check_frame_level(self) -> None:
        """Raise UserError for a CTC model's posteriors, whose rows do not classify their frames."""
        if self.topology != "frame":
            raise UserError(f"{self.name}: has CTC posteriors, but frame-level ones are required; use decode-ctc")

    def read(self, key: str, rows: slice | None = None) -> Posteriors:
        """Return the posteriors of utterance `key`, or only its `rows`."""
        return self.decode_record(key, self.table.read(key, rows))

    def iterate_shard(self, shard: Shard) -> Iterator[tuple[str, Posteriors]]:
        """Iterate over the utterances of `shard`."""
        if shard.shard_count == 1:
            return iter(self)
        return ((key, self.read(key)) for key in shard.select_items(list(self.table.locations)))

    def compute_log_likelihoods(self, posteriors: Posteriors, prior_scale: float) -> np.ndarray:
        """Return log-likelihoods [frame, class], up to a constant per frame. Missing priors are uniform."""
        self.check_frame_level()
        rows = posteriors.to_dense(len(self.resolve_classes()))
        return rows if self.priors is None else rows - prior_scale * np.log(self.priors)

    def read_row_labels(self, ali: Table[np.ndarray], key: str, row_count: int) -> np.ndarray:
        """Return one label from `ali` for each of the `row_count` rows of utterance `key`."""
        labels = ali[key]
        num_classes = len(self.classes) if self.classes else MAX_CLASSES
        with prefix_errors(f"{ali.name}: '{key}'"):
            return match_labels_to_rows(labels, row_count, num_classes, self.has_segments)

    def resolve_classes(self) -> ClassTable:
        """Return the class table; an external archive of matrices has as many classes as columns."""
        for key in () if self.classes else self.table.locations:
            if self.classes is None:
                self.read(key)
        if self.classes is None:
            raise UserError(f"{self.name}: a Posterior does not store the number of classes; give --num-classes")
        return self.classes

    def decode_record(self, key: str, record: np.ndarray | SparseRows) -> Posteriors:
        """Return one record of the archive as checked, normalised log-posteriors."""
        with prefix_errors(f"{self.name}: key '{key}'"), np.errstate(all="ignore"):
            if isinstance(record, SparseRows):
                min_class, max_class = int(record.classes.min(initial=0)), int(record.classes.max(initial=0))
                if min_class < 0:
                    raise UserError(f"class {min_class} is negative; classes are numbered from 0")
                if self.classes and max_class >= len(self.classes):
                    problem = f"class {max_class} is out of range for {len(self.classes)} classes"
                    raise UserError(f"{problem}; convert with post-to-pdf-post")
                return Posteriors(_normalize_rows(np.log(record.weights)), record.classes)
            if not len(record):
                return Posteriors(np.zeros((0, 0), np.float32))
            self.classes = self.classes or ClassTable.from_count(record.shape[1])
            if record.shape[1] != len(self.classes):
                raise UserError(f"has {record.shape[1]} columns, and the class table has {len(self.classes)} classes")
            log_probs = _normalize_rows(self._to_log_probs(record.astype(np.float32, copy=False)))
            return Posteriors(np.maximum(log_probs, LOG_FLOOR))

    def _to_log_probs(self, values: np.ndarray) -> np.ndarray:
        if self.encoding in ("loglike", "logit"):
            return log_softmax(values + np.log(self.priors) if self.encoding == "loglike" else values)  # type: ignore[arg-type]
        # Compression can leave a probability slightly below 0. Log-posteriors add up to less than 0.
        if self.encoding == "prob" or (self.encoding == "auto" and values.min() > -0.02 and values[0].sum() > 0.1):
            return np.log(np.maximum(values, 0))
        return values


def _normalize_rows(log_probs: np.ndarray) -> np.ndarray:
    sums = np.einsum("ij->i", np.exp(log_probs))
    is_valid = (sums > _MIN_ROW_SUM) & (sums < _MAX_ROW_SUM)
    if not is_valid.all():
        row = int(is_valid.argmin())
        if np.isnan(sums[row]):
            raise UserError(f"row {row} has NaN or negative posteriors; dump them again")
        raise UserError(f"row {row} sums to {sums[row]:.3g}, not 1; if these are not posteriors, set --encoding")
    return log_probs - np.log(sums)[:, None]


class PosteriorFormat:
    """The encoding and the description of an output posterior archive."""

    def __init__(
        self,
        options: ArchiveOptions,
        classes: ClassTable,
        priors: np.ndarray | None,
        timing: FrameTiming,
        has_segments: bool = False,
    ) -> None:
        """With `has_segments`, a row stands for a run of equal labels in an alignment instead of a frame."""
        self.classes, self.priors, self.options = classes, priors, options
        self.top_k = options.top_k
        if self.top_k < 0:
            allows_top_k = options.output == "posteriors" and not options.compress
            self.top_k = _AUTOMATIC_TOP_K if allows_top_k and len(classes) > _MAX_DENSE_CLASSES else 0
        if options.output == "loglikes" and priors is None:
            raise UserError("log-likelihoods need --priors")
        encoding = "loglike" if options.output == "loglikes" else "posterior" if self.top_k else "log"
        self.description: dict[str, Any] = {"encoding": encoding, **describe_labels(classes, timing)}
        if get_topology(classes) == "ctc":
            self.description["topology"] = "ctc"
        if has_segments:
            self.description["segments"] = True
        if priors is not None:
            self.description["priors"] = priors.tolist()

    @property
    def bytes_per_frame(self) -> int:
        """The archive size of one frame."""
        if self.top_k:
            return 5 + 10 * min(self.top_k, len(self.classes))
        return len(self.classes) * (2 if self.options.compress else 4)

    def encode_record(self, posteriors: Posteriors) -> np.ndarray | SparseRows:
        """Return `posteriors` as the record to write: a matrix [frame, class], or top-k rows."""
        if self.top_k:
            top_k = posteriors.select_top_k(self.top_k)
            assert top_k.classes is not None
            return SparseRows(top_k.classes, np.exp(top_k.log_probs))
        rows = posteriors.to_dense(len(self.classes))
        return rows - np.log(self.priors) if self.options.output == "loglikes" else rows  # type: ignore[arg-type]

    @contextmanager
    def open_writer(self, wspecifier: str, allow_empty: bool = False) -> Iterator[Callable[[str, Any], None]]:
        """Yield a function of (key, record) that writes the results of `encode_record` to `wspecifier`."""
        # One byte per value, as Kaldi uses for features, is too coarse for logarithms.
        compression = TWO_BYTE_COMPRESSION if self.options.compress else None
        with open_table_writer(wspecifier, self.description, compression, allow_empty) as write:
            yield write
