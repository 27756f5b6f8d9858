"""Sources of posteriors for dumps, evaluation and Kaldi's decoder. Importing this module does not import PyTorch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorFormat, PosteriorReader
from sslkd.io.records import MATRIX
from sslkd.io.shards import Shard
from sslkd.io.tables import Table, select_reader_by_coverage


class PosteriorTable(NamedTuple):
    """The posteriors of a feature table, encoded in `posterior_format`. `records` computes them on demand, once."""

    posterior_format: PosteriorFormat
    records: Iterator[tuple[str, Any]]
    frame_count: int | None = None
    """None if it is not known in advance."""
    is_complete: bool = True
    """False if the source lacks an utterance. Then `records` is empty."""

    def write(self, wspecifier: str, allow_empty: bool = False) -> int:
        """Write the records to `wspecifier`, and return their number."""
        record_count = 0
        with self.posterior_format.open_writer(wspecifier, allow_empty) as write_record:
            for key, record in self.records:
                write_record(key, record)
                record_count += 1
        return record_count


class PosteriorSource(Protocol):
    """A `Recognizer`, or `StoredPosteriors`."""

    @property
    def model_directory(self) -> Path | None:
        """The directory of the model that computes the posteriors, if there is one."""

    def compute_posterior_table(
        self, feats_rspecifier: str, options: ArchiveOptions, shard: Shard = Shard()
    ) -> PosteriorTable:
        """Return the posteriors of the utterances in `shard` of the feature table, encoded as `options` specify."""


class StoredPosteriors:
    """Posterior archives from another system. Each feature table is served by the archive that covers it best."""

    model_directory = None

    def __init__(self, rspecifiers: Sequence[str]) -> None:
        self._readers = [PosteriorReader(rspecifier) for rspecifier in rspecifiers]

    def compute_posterior_table(
        self, feats_rspecifier: str, options: ArchiveOptions, shard: Shard = Shard()
    ) -> PosteriorTable:
        """Return the stored posteriors of the utterances in `shard` of the feature table, re-encoded."""
        keys = list(Table(feats_rspecifier, MATRIX).locations)
        reader = select_reader_by_coverage(self._readers, keys)
        if reader.has_segments:  # an utterance without labels has no segments
            keys = [key for key in keys if key in reader.table] or keys
        classes = reader.resolve_classes()
        posterior_format = PosteriorFormat(options, classes, reader.priors, reader.timing, reader.has_segments)
        if not all(key in reader.table for key in keys):
            return PosteriorTable(posterior_format, iter(()), is_complete=False)
        records = ((key, posterior_format.encode_record(reader.read(key))) for key in shard.select_items(keys))
        return PosteriorTable(posterior_format, records)
