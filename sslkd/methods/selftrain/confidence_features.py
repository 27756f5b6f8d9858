"""Lattice features for word and hypothesis confidence estimation (Ma and Matsoukas, sections 2 and 3.1)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import entr, logit, softmax

from sslkd.decode.confusion import ConfusionNetwork
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales
from sslkd.errors import UserError

# The columns that --without can disable. They are the last ones of both the word and the hypothesis features.
FEATURE_GROUPS = {"lattice": [-3, -2], "perplexity": [-1]}
WORD_FEATURE_COUNT, HYPOTHESIS_FEATURE_COUNT = 21, 15
_NBEST_SIZE, _SMOOTHING_TEMPERATURE, _MAX_POSTERIOR, _MAX_COST_MARGIN = 20, 2.0, 0.999, 5


class Hypothesis(NamedTuple):
    """A lattice path, with its words' `durations` in frames, `word_features` [word, feature] and `features`."""

    path: np.ndarray
    words: list[str]
    durations: np.ndarray
    word_features: np.ndarray
    features: np.ndarray


def compute_episode_log_perplexities(
    reader: LatticeReader, keys: Iterable[str], episodes: Mapping[str, str], scales: Scales
) -> dict[str, float]:
    """Return each episode's graph cost per word on the best paths, which also includes the costs of silence."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for key in keys:
        lattice = reader[key]
        (path,) = lattice.find_best_paths(scales)
        totals[episodes[key]] += lattice.graph_costs[path].sum(), 1 + len(lattice.select_word_arcs(path))
    return {episode: float(cost / word_count) for episode, (cost, word_count) in totals.items()}


def check_second_lattices(reader: LatticeReader, second_reader: LatticeReader | None) -> None:
    """Raise `UserError` if the two readers differ in word table or frame timing."""
    if second_reader and (second_reader.words, second_reader.timing) != (reader.words, reader.timing):
        raise UserError(
            f"{second_reader.name}: its word table or frame timing differs from that of {reader.name}; "
            "decode both with the same graph and frame shift"
        )


def _compute_log_odds(posteriors: np.ndarray) -> np.ndarray:
    return logit(np.clip(posteriors, 1 - _MAX_POSTERIOR, _MAX_POSTERIOR))


def iterate_hypotheses(
    vocabulary: Sequence[str], lattice: Lattice, second_lattice: Lattice | None, scales: Scales, log_perplexity: float
) -> Iterator[Hypothesis]:
    """Yield the N-best hypotheses of `lattice`, stopping at the first without words.

    `second_lattice` is another network's lattice for the same utterance, whose word posteriors are additional features.
    """
    paths, arc_costs = lattice.find_best_paths(scales, _NBEST_SIZE), lattice.compute_costs(scales)
    path_costs = np.array([arc_costs[path].sum() for path in paths])
    path_posteriors = softmax(-path_costs)
    arc_posteriors = lattice.compute_posteriors(scales)
    smoothed_arc_posteriors = lattice.compute_posteriors(scales, _SMOOTHING_TEMPERATURE)
    for rank, path in enumerate(paths):
        word_arcs = lattice.select_word_arcs(path)
        words = [vocabulary[word] for word in lattice.words[word_arcs].tolist()]
        if not (word_count := len(word_arcs)):
            return
        network = ConfusionNetwork.from_pivot_path(lattice, path, arc_posteriors)
        posteriors, second_posteriors = network.pivot_posteriors, np.zeros(word_count)
        smoothed_posteriors = ConfusionNetwork.from_pivot_path(lattice, path, smoothed_arc_posteriors).pivot_posteriors
        if second_lattice:
            second_arc_posteriors = second_lattice.compute_posteriors(scales, _SMOOTHING_TEMPERATURE)
            second_network = ConfusionNetwork.from_pivot_path(lattice, path, second_arc_posteriors, second_lattice)
            second_posteriors = second_network.pivot_posteriors
        start_frames, end_frames = lattice.get_frame_spans(word_arcs)
        durations = np.maximum(end_frames - start_frames, 1)
        slot_entropies = np.bincount(network.slots, entr(network.posteriors), 2 * word_count + 1)
        slot_sizes = np.bincount(network.slots, minlength=2 * word_count + 1)
        # A word's graph cost includes the back-off arcs before it.
        graph_costs = np.diff(np.cumsum(lattice.graph_costs[path])[np.isin(path, word_arcs)], prepend=0)
        # Stored models depend on the order of the features.
        shared_features = [
            posteriors.mean(),
            smoothed_posteriors.mean(),
            lattice.acoustic_costs[path].sum() / max(1, lattice.times[-1]),
            np.log(len(lattice.times) / word_count),
            np.log(len(arc_costs) / word_count),
            log_perplexity,
        ]
        word_columns = [
            second_posteriors,
            _compute_log_odds(second_posteriors),
            posteriors,
            _compute_log_odds(posteriors),
            smoothed_posteriors,
            _compute_log_odds(smoothed_posteriors),
            np.append(1, posteriors[:-1]),
            np.append(posteriors[1:], 1),
            slot_entropies[1::2],
            slot_entropies[:-1:2] + slot_entropies[2::2],  # of the adjacent insertion slots
            np.log1p(slot_sizes[1::2]),
            np.log(durations),
            np.log([len(word) for word in words]),
            lattice.acoustic_costs[word_arcs] / durations,
            graph_costs,
        ]
        hypothesis_features = [
            path_posteriors[rank],
            entr(path_posteriors).sum() / word_count**0.5,
            np.log(len(paths)),
            path_costs[rank] - path_costs[0],
            min(np.delete(path_costs, rank).min(initial=np.inf) - path_costs[rank], _MAX_COST_MARGIN),
            graph_costs.mean(),
            np.log(word_count),
            np.log(durations.mean()),
            posteriors.min(),
        ]
        word_features = np.column_stack([*word_columns, np.tile(shared_features, (word_count, 1))])
        yield Hypothesis(path, words, durations, word_features, np.array(hypothesis_features + shared_features))
