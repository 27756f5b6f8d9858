"""Text output from lattices: one-best transcripts, N-best lists, CTM with confidences, and confusion networks."""

from collections.abc import Iterable, Iterator

import numpy as np

from sslkd.data.intervals import Interval, format_ctm_lines
from sslkd.decode.confusion import ConfusionNetwork
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales

_MIN_PRINTED_POSTERIOR = 0.001


def format_confidence_ctm(
    reader: LatticeReader, key: str, lattice: Lattice, path: np.ndarray, confidences: Iterable[float]
) -> Iterator[str]:
    """Format the words of `path` as CTM lines, with `confidences` in the sixth field."""
    starts, ends = map(reader.timing.frames_to_times, lattice.get_frame_spans(lattice.select_word_arcs(path)))
    lines = format_ctm_lines(key, map(Interval, starts, ends, reader.get_path_words(lattice, path)))
    return (f"{line} {confidence:.3f}" for line, confidence in zip(lines, confidences, strict=True))


def _format_nbest(reader: LatticeReader, key: str, lattice: Lattice, paths: list[np.ndarray]) -> Iterator[str]:
    path_offsets = np.cumsum([0, *map(len, paths[:-1])])
    arc_costs = np.column_stack([lattice.graph_costs, lattice.acoustic_costs])[np.concatenate(paths)]
    path_costs = np.add.reduceat(arc_costs, path_offsets).tolist()
    for rank, (path, (graph_cost, acoustic_cost)) in enumerate(zip(paths, path_costs, strict=True), 1):
        yield " ".join([f"{key}-{rank} {graph_cost:.3f} {acoustic_cost:.3f}", *reader.get_path_words(lattice, path)])


def _format_confusion_network(reader: LatticeReader, key: str, network: ConfusionNetwork) -> str:
    slots = network.iterate_slots(_MIN_PRINTED_POSTERIOR)
    slot_texts = (" ".join(f"{reader.words[word]} {posterior:.3f}" for word, posterior in slot) for slot in slots)
    return " ".join([key, *(f"[ {slot_text} ]" for slot_text in slot_texts)])


def format_lattices(reader: LatticeReader, scales: Scales, output_format: str, nbest_count: int) -> Iterator[str]:
    """Yield the lines of all lattices in `output_format`: text, nbest, ctm, or otherwise confusion networks."""
    for key, lattice in reader:
        paths = lattice.find_best_paths(scales, nbest_count if output_format == "nbest" else 1)
        if output_format == "text":
            yield " ".join([key, *reader.get_path_words(lattice, paths[0])])
        elif output_format == "nbest":
            yield from _format_nbest(reader, key, lattice, paths)
        else:
            network = ConfusionNetwork.from_pivot_path(lattice, paths[0], lattice.compute_posteriors(scales))
            if output_format == "ctm":
                yield from format_confidence_ctm(reader, key, lattice, paths[0], network.pivot_posteriors)
            else:
                yield _format_confusion_network(reader, key, network)
