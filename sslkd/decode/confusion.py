"""Confusion networks (sausages), built by aligning a lattice's word arcs to a pivot path."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sslkd.decode.graph import NO_WORD
from sslkd.decode.lattice import Lattice


class ConfusionNetwork(NamedTuple):
    """Parallel arrays of entries, sorted by slot. Slot 2i + 1 is the pivot's word i, and even slots are insertions."""

    slots: np.ndarray
    words: np.ndarray
    posteriors: np.ndarray
    pivot_posteriors: np.ndarray
    """The posterior of each word of the pivot path."""

    @classmethod
    def from_pivot_path(
        cls, lattice: Lattice, pivot_path: np.ndarray, posteriors: np.ndarray, other: Lattice | None = None
    ) -> "ConfusionNetwork":
        """Align the arcs of `lattice`, or of `other` if specified, to `pivot_path`, an array of arcs of `lattice`.

        `posteriors` [arc] belong to the aligned lattice. An arc is assigned to a pivot word whose midpoint it spans,
        so two words of one path are never assigned to the same pivot word.
        """
        aligned_lattice = other or lattice
        pivot_arcs = lattice.select_word_arcs(pivot_path)
        pivot_midpoints = np.add(*lattice.get_frame_spans(pivot_arcs)) / 2
        pivot_words = np.append(lattice.words[pivot_arcs], NO_WORD)
        arcs = aligned_lattice.select_word_arcs(np.arange(len(posteriors)))
        arc_words = aligned_lattice.words[arcs]
        start_frames, end_frames = aligned_lattice.get_frame_spans(arcs)

        # Each arc spans the midpoints of the pivot words from `first_pivots` to `last_pivots`, which may be none.
        first_pivots = np.searchsorted(pivot_midpoints, start_frames)
        last_pivots = np.searchsorted(pivot_midpoints, end_frames) - 1
        only_last_matches = (pivot_words[first_pivots] != arc_words) & (pivot_words[last_pivots] == arc_words)
        assigned_pivots = np.where(only_last_matches, last_pivots, first_pivots)
        arc_slots = np.where(last_pivots >= first_pivots, 2 * assigned_pivots + 1, 2 * first_pivots)

        # Arcs with the same slot and word merge into one entry.
        entry_keys, arc_to_entry = np.unique(arc_slots << 32 | arc_words, return_inverse=True)
        slots, words = np.divmod(entry_keys, 1 << 32)
        posterior_sums = np.bincount(arc_to_entry, posteriors[arcs], len(entry_keys))
        entry_posteriors = posterior_sums / np.maximum(np.bincount(slots, posterior_sums), 1)[slots]
        is_pivot = (slots % 2 == 1) & (words == pivot_words[slots // 2])
        pivot_posteriors = np.bincount(slots[is_pivot] // 2, entry_posteriors[is_pivot], len(pivot_arcs))
        return cls(slots, words, entry_posteriors, pivot_posteriors)

    def iterate_slots(self, min_posterior: float) -> Iterator[list[tuple[int, float]]]:
        """Yield each slot's (word, posterior) pairs that reach `min_posterior`, by decreasing posterior.

        `NO_WORD` (epsilon) has the remaining probability mass. A slot with no other word is skipped.
        """
        slot_boundaries = np.flatnonzero(np.diff(self.slots)) + 1
        for entries in np.split(np.arange(len(self.slots)), slot_boundaries):
            pairs = list(zip(self.words[entries].tolist(), self.posteriors[entries].tolist(), strict=True))
            alternatives = [pair for pair in pairs if pair[1] >= min_posterior]
            if not alternatives:
                continue
            epsilon_posterior = 1 - sum(posterior for _, posterior in pairs)
            if epsilon_posterior >= min_posterior:
                alternatives.append((NO_WORD, epsilon_posterior))
            yield sorted(alternatives, key=lambda pair: -pair[1])
