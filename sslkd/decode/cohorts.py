"""Cohorts (confusion sets): words that compete with each other in the lattices of unlabelled speech."""

from collections import Counter, defaultdict
from itertools import permutations

from sslkd.decode.confusion import ConfusionNetwork
from sslkd.decode.graph import NO_WORD
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales


def find_cohorts(reader: LatticeReader, scales: Scales, min_posterior: float) -> dict[str, list[str]]:
    """Map each word to its competitors in confusion network slots, by decreasing co-occurrence count."""
    competitor_counts: dict[int, Counter[int]] = defaultdict(Counter)
    for _, lattice in reader:
        network = ConfusionNetwork.from_pivot_path(
            lattice, lattice.find_best_paths(scales)[0], lattice.compute_posteriors(scales)
        )
        for slot in network.iterate_slots(min_posterior):
            slot_words = [word for word, _ in slot if word != NO_WORD]
            for word, competitor in permutations(slot_words, 2):
                competitor_counts[word][competitor] += 1
    return {
        reader.words[word]: [reader.words[competitor] for competitor, _ in counts.most_common()]
        for word, counts in competitor_counts.items()
    }
