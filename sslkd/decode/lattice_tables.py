"""Lattices stored in Kaldi archives, each as a matrix with one row for each arc."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from sslkd.data.labels import FrameTiming
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.decode.graph import DecodingGraph
from sslkd.decode.lattice import Lattice
from sslkd.decode.options import SearchOptions
from sslkd.decode.search import Decoder
from sslkd.errors import UserError, prefix_errors
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress
from sslkd.io.records import MATRIX
from sslkd.io.shards import Shard
from sslkd.io.tables import Table
from sslkd.io.writer import open_table_writer

log = logging.getLogger(__name__)

# Stored in the archive's description, which identifies it as lattices.
_ARC_COLUMNS = ["from", "to", "word", "graph cost", "acoustic cost", "start", "end"]


class LatticeReader:
    """A random-access reader of the lattices that `write_lattices` writes."""

    def __init__(self, rspecifier: str) -> None:
        self.table = Table(rspecifier, MATRIX)
        self.name = self.table.name
        description = self.table.description
        if description.get("lattice") != _ARC_COLUMNS:
            hint = "use the output of decode-words, or convert Kaldi lattices with import-lattices"
            raise UserError(f"{self.name}: is not described as lattices; {hint}")
        self.words: list[str] = description["words"]
        self.timing = FrameTiming.from_description(description)

    def __iter__(self) -> Iterator[tuple[str, Lattice]]:
        return ((key, self[key]) for key in self.table.locations)

    def __getitem__(self, key: str) -> Lattice:
        rows = self.table[key].astype(float)
        if rows.shape[1] == len(_ARC_COLUMNS):
            sources, targets, words, starts, ends = np.ascontiguousarray(rows[:, [0, 1, 2, 5, 6]].T, np.int64)
            is_sorted = sources[0] == 0 and (np.diff(sources) >= 0).all() and (targets > sources).all()
            if is_sorted and targets.max() <= len(rows) and 0 <= words.min() <= words.max() < len(self.words):
                times = np.zeros(targets.max() + 1, np.int64)
                times[sources], times[targets] = starts, ends
                if np.isin(targets, np.append(sources, len(times) - 1)).all():
                    return Lattice(sources, targets, words, rows[:, 3].copy(), rows[:, 4].copy(), times)
        raise UserError(f"{self.name}: the lattice of '{key}' is damaged; decode it again")

    def get_path_words(self, lattice: Lattice, path: np.ndarray) -> list[str]:
        """Return the words of `path`, an array of arc indices of `lattice`."""
        return [self.words[word] for word in lattice.words[lattice.select_word_arcs(path)].tolist()]


def write_lattices(
    lattices: Iterable[tuple[str, Lattice]], words: list[str], timing: FrameTiming, wspecifier: str, shard: Shard
) -> None:
    """Write `lattices` to `wspecifier`, with the vocabulary `words` and `timing` in the archive's description."""
    utterance_count = arc_count = frame_count = 0
    description = {"lattice": _ARC_COLUMNS, "timing": timing._asdict(), "words": words}
    with open_table_writer(wspecifier, description, allow_empty=shard.shard_count > 1) as write:
        for key, lattice in lattices:
            spans = lattice.times[lattice.sources], lattice.times[lattice.targets]
            write(key, np.column_stack([*lattice[:-1], *spans]).astype(np.float32))
            utterance_count += 1
            arc_count += len(lattice.words)
            frame_count += lattice.times[-1]
    log.info("done %d utterances, with %.1f arcs for each frame", utterance_count, arc_count / max(1, frame_count))


def decode_lattices(
    graph: DecodingGraph, reader: PosteriorReader, options: SearchOptions, wspecifier: str, shard: Shard
) -> None:
    """Decode the utterances of `shard` from `reader` with `graph`, and write their lattices to `wspecifier`."""
    decoder = Decoder(graph.arcs, MinimumDurationTopology(reader.timing.min_phone_frames), options)

    def decode_utterance(utterance: tuple[str, Posteriors]) -> tuple[str, Lattice]:
        key, posteriors = utterance
        with prefix_errors(f"{reader.name}: '{key}'"):
            return key, decoder.decode_utterance(reader.compute_log_likelihoods(posteriors, options.prior_scale))

    def iterate_lattices() -> Iterator[tuple[str, Lattice]]:
        with track_progress("lattices", None, "frames") as advance:
            for key, lattice in map_in_threads(
                decode_utterance, reader.iterate_shard(shard), count_available_cores(), prefetch=16
            ):
                yield key, lattice
                advance(int(lattice.times[-1]))

    write_lattices(iterate_lattices(), graph.words, reader.timing, wspecifier, shard)
