"""A reader of Kaldi lattices in the CompactLattice text format."""

import re
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path

import numba
import numpy as np

from sslkd.decode.graph import NO_WORD_SYMBOL
from sslkd.decode.lattice import Lattice
from sslkd.decode.options import Scales
from sslkd.errors import UserError
from sslkd.io.columns import Columns, parse_blocks
from sslkd.io.specifiers import strip_table_prefix
from sslkd.io.streams import open_input
from sslkd.io.textfile import Block, read_pairs, stream_blocks

# The id of the super-final state, to which each final state has an arc.
_SUPER_FINAL_STATE = -1
# A key's trailing space, then OpenFst's magic number.
_BINARY_FST_MAGIC = b" \xd6\xfd\xb2\x7e"
_SINGLE_FIELD_LINE = re.compile(r"^[^\S\n]*+(\S++)[^\S\n]*+$", re.MULTILINE)


class KaldiLatticeReader:
    """An iterable of (key, lattice) from a text archive. Word ids are renumbered as indices into `words`."""

    def __init__(self, rspecifier: str, word_table_path: Path) -> None:
        self._source = strip_table_prefix(rspecifier)
        self._word_table_path = word_table_path
        symbol_table = read_pairs(word_table_path, "word number")
        word_to_id = {word: word_id for word, word_id in symbol_table.items() if word_id != "0"}
        self.words = [NO_WORD_SYMBOL, *word_to_id]
        self._word_id_to_index = {word_id: index for index, word_id in enumerate(["0", *word_to_id.values()])}

    def __iter__(self) -> Iterator[tuple[str, Lattice]]:
        key = ""
        arc_blocks: list[np.ndarray] = []
        seen_keys = set()
        previous_line_number = 0
        blocks = chain.from_iterable(block.split(_SINGLE_FIELD_LINE) for block in self._read_blocks())
        for is_single_field, block in blocks:
            text = block.text.rstrip()
            if not text:
                continue
            # A single field is a key if it follows a blank line, and otherwise a final state without a weight.
            if is_single_field and (not key or block.number > previous_line_number + 1):
                if arc_blocks:
                    yield key, self._build_lattice(key, np.concatenate(arc_blocks))
                key, arc_blocks = text, []
                if key in seen_keys:
                    raise UserError(f"{block.source}:{block.number}: duplicate key '{key}'; remove one")
                seen_keys.add(key)
            else:
                arc_blocks += filter(len, parse_blocks([block], self._parse_arcs))
            previous_line_number = block.number + text.count("\n")
        if arc_blocks:
            yield key, self._build_lattice(key, np.concatenate(arc_blocks))

    def _read_blocks(self) -> Iterator[Block]:
        with open_input(self._source) as stream:
            if _BINARY_FST_MAGIC in stream.peek(2048):  # type: ignore[attr-defined]
                raise UserError(f"{self._source}: is binary; pass it through 'lattice-copy ark:- ark,t:- |'")
            yield from stream_blocks(stream, self._source)

    def _parse_arcs(self, columns: Columns) -> np.ndarray:
        """Return rows of source, target, word, frame count, graph cost and acoustic cost, one for each line.

        A line is 'source target word [weight]', or 'state [weight]' for a final state.
        """
        fields, field_counts = columns.fields, columns.field_counts
        is_arc = field_counts > 2
        arc_offsets = columns.line_offsets[is_arc]
        weights = np.where(field_counts % 2, "0,0,", fields[columns.line_offsets + field_counts - 1]).tolist()
        weight_fields = ",".join(weights).split(",")
        graph_costs, acoustic_costs, transition_ids = weight_fields[::3], weight_fields[1::3], weight_fields[2::3]
        arcs = np.zeros((len(columns), 6))
        try:
            if field_counts.max() > 4 or set(map(str.count, weights, repeat(","))) != {2}:
                raise ValueError
            arcs[:, 0] = columns[0].astype(int)
            arcs[:, 1] = _SUPER_FINAL_STATE
            arcs[is_arc, 1] = fields[arc_offsets + 1].astype(int)
            arcs[is_arc, 2] = list(map(self._word_id_to_index.__getitem__, fields[arc_offsets + 2].tolist()))
            # There is one transition id for each frame, and they are separated by underscores.
            arcs[:, 3] = np.add(list(map(str.count, transition_ids, repeat("_"))), list(map(bool, transition_ids)))
            arcs[:, 4] = list(map(float, graph_costs))
            arcs[:, 5] = list(map(float, acoustic_costs))
            if np.isnan(arcs).any():
                raise ValueError
        except (ValueError, OverflowError):
            raise columns.make_format_error("'from to word graph,acoustic,ids'") from None
        except KeyError as error:
            hint = "use the symbol table of the decoding graph"
            raise UserError(f"the word {error.args[0]} is not in {self._word_table_path}; {hint}") from None
        # Kaldi writes an infinite final cost for a non-final state that has no arcs.
        return arcs[np.isfinite(arcs).all(axis=1)]

    def _build_lattice(self, key: str, arcs: np.ndarray) -> Lattice:
        """Convert the rows from `_parse_arcs` to a connected, topologically sorted lattice."""
        state_ids, state_indices = np.unique(arcs[:, :2].T.ravel(), return_inverse=True)
        sources, targets = state_indices.reshape(2, -1)
        words, frame_counts = arcs[:, 2:4].T.astype(np.int64, order="C")
        order, times = _sort_topologically(sources, targets, frame_counts, len(state_ids))
        if len(order) < len(state_ids) or state_ids[0] != _SUPER_FINAL_STATE or times[0] < 0:
            raise UserError(f"{self._source}: the lattice of '{key}' has a cycle, or no path to a final state")

        # Drop inaccessible states, and move the super-final state from index 0 to the end.
        order = np.append(order[(times[order] >= 0) & (order > 0)], 0)
        new_indices = np.zeros(len(state_ids), np.int64)
        new_indices[order] = np.arange(len(order))
        is_accessible = times[sources] >= 0
        columns = new_indices[sources], new_indices[targets], words, arcs[:, 4], arcs[:, 5]
        lattice = Lattice._make([*(column[is_accessible] for column in columns), times[order]])
        # An effectively infinite beam removes only the arcs from which no final state is reachable.
        return lattice.sort_arcs().prune_arcs(Scales(), 1e30, len(arcs))


@numba.njit(cache=True, nogil=True)
def _sort_topologically(
    sources: np.ndarray, targets: np.ndarray, frame_counts: np.ndarray, state_count: int
) -> tuple[np.ndarray, ...]:
    """Return the state order from Kahn's algorithm, which omits states on or after a cycle, and the state times.

    A time is in frames from the first arc's source, or -1 for an inaccessible state.
    """
    # A linked list of the outgoing arcs of each state.
    first_arc, next_arc = np.full(state_count, -1), np.empty(len(sources), np.int64)
    in_degrees = np.zeros(state_count, np.int64)
    for arc in range(len(sources) - 1, -1, -1):
        next_arc[arc] = first_arc[sources[arc]]
        first_arc[sources[arc]] = arc
        in_degrees[targets[arc]] += 1
    times = np.full(state_count, -1)
    times[sources[0]] = 0
    order = [state for state in range(state_count) if not in_degrees[state]]
    queue_head = 0
    while queue_head < len(order):
        state = order[queue_head]
        queue_head += 1
        arc = first_arc[state]
        while arc >= 0:
            target = targets[arc]
            if times[state] >= 0:
                times[target] = max(times[target], times[state] + frame_counts[arc])
            in_degrees[target] -= 1
            if not in_degrees[target]:
                order.append(target)
            arc = next_arc[arc]
    return np.array(order), times
