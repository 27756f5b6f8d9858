"""Each search over a topology, against an enumeration of all paths."""

from itertools import pairwise, product

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.decode.graph import Arcs, DecodingGraph
from sslkd.decode.options import Scales, SearchOptions
from sslkd.decode.search import Decoder
from sslkd.decode.viterbi import compile_viterbi_search, find_best_path
from sslkd.hmm.topology import START, MinimumDurationTopology, UnitGraph, UnitStates, UntiedTopology

FRAME_COUNT, UNIT_COUNT, COLUMN_COUNT = 6, 2, 4


class BlankTopology:
    """Two exit states: a unit may end with frames of the last column, and must before it is repeated."""

    def build_unit_states(self, unit_count):
        columns = np.array([[unit, COLUMN_COUNT - 1] for unit in range(unit_count)], np.uint32)
        return UnitStates(columns, np.ones(2, bool), 0, 1)


def list_min_duration_paths(min_frames):
    return lambda unit, length, is_repeated: [[unit] * length] if length >= min_frames else []


def list_untied_paths(unit, length, is_repeated):
    return [[2 * unit] * count + [2 * unit + 1] * (length - count) for count in range(1, length)]


def list_blank_paths(unit, length, is_repeated):
    return [[unit] * (length - count) + [COLUMN_COUNT - 1] * count for count in range(is_repeated, length)]


pytestmark = pytest.mark.parametrize(
    ("topology", "list_unit_paths"),
    [
        *((MinimumDurationTopology(min_frames), list_min_duration_paths(min_frames)) for min_frames in (1, 2, 3)),
        (UntiedTopology(2), list_untied_paths),
        (BlankTopology(), list_blank_paths),
    ],
)


def enumerate_paths(list_unit_paths):
    """Yield each path's units, their start frames, and each frame's column."""
    for is_start in product((False, True), repeat=FRAME_COUNT - 1):
        starts = [0, *(1 + np.flatnonzero(is_start)).tolist()]
        for units in product(range(UNIT_COUNT), repeat=len(starts)):
            is_repeated = [*(unit == next_unit for unit, next_unit in pairwise(units)), False]
            for parts in product(*map(list_unit_paths, units, np.diff([*starts, FRAME_COUNT]), is_repeated)):
                yield list(units), starts, np.concatenate(parts)


def make_scores(seed):
    return 3 * np.random.default_rng(seed).normal(size=(FRAME_COUNT, COLUMN_COUNT)).astype(np.float32)


def score_path(scores, transitions, units, columns):
    transition_score = sum(transitions[pair] for pair in pairwise([UNIT_COUNT, *units, UNIT_COUNT]))
    return scores[np.arange(FRAME_COUNT), columns].sum(dtype=float) + transition_score


def test_state_graph_sums_over_all_paths(topology, list_unit_paths):
    scores, transitions = make_scores(0) / 9, np.random.default_rng(1).normal(size=(3, 3))
    sources, targets = np.array(list(product([0, 1, START], [0, 1, UNIT_COUNT]))).T
    unit_graph = UnitGraph(np.arange(UNIT_COUNT), sources, targets, transitions.ravel())
    graph = topology.build_unit_states(UNIT_COUNT).build_state_graph(unit_graph)
    matrix = np.zeros((len(graph.columns) + 1,) * 2)
    np.add.at(matrix, (graph.sources, graph.targets), np.exp(graph.log_weights))
    alpha = matrix[START]
    for frame_scores in scores:
        alpha = (alpha[:-1] * np.exp(frame_scores[graph.columns])) @ matrix[:-1]
    totals = [score_path(scores, transitions, units, columns) for units, _, columns in enumerate_paths(list_unit_paths)]
    assert alpha[-1] == pytest.approx(np.exp(totals).sum(), rel=1e-5)


def test_viterbi_search_finds_the_best_path(topology, list_unit_paths):
    paths = list(enumerate_paths(list_unit_paths))
    for seed, search in product(range(6), (find_best_path, compile_viterbi_search())):
        scores, transitions = make_scores(seed), np.random.default_rng(seed).normal(size=(3, 3))
        totals = np.array([score_path(scores, transitions, units, columns) for units, _, columns in paths])
        best_paths = [paths[index][:2] for index in np.flatnonzero(totals > totals.max() - 1e-9)]
        units, starts = search(scores, transitions, topology.build_unit_states(UNIT_COUNT))
        assert (units.tolist(), starts.tolist()) in best_paths


def test_word_decoder_and_fst_find_the_best_cost(topology, list_unit_paths):
    # One word, of the units 0 0 1, which the graph repeats at no cost.
    phones, first_children, first_exits = [0, 0, 0, 1], [1, 2, 3, 4, 4], [0, 0, 0, 0, 1]
    arrays = [0], [0], [0], phones, first_children, [0] * 4, first_exits, [1], [0], [0]
    dtypes = [np.float32 if "costs" in field else np.int32 for field in Arcs._fields[1:]]
    arcs = Arcs(0, *map(np.array, arrays, dtypes))
    graph = DecodingGraph(arcs, ["<eps>", "word"], ClassTable(("a", "b")))
    paths = [columns for units, _, columns in enumerate_paths(list_unit_paths) if units in ([0, 0, 1], [0, 0, 1] * 2)]
    fst_arcs = [list(map(int, line.split()[:3])) for line in graph.format_fst(topology) if len(line.split()) > 2]
    prefixes = {(0, ())}
    for _ in range(FRAME_COUNT):
        prefixes = {
            (to, (*path, label - 1))
            for at, path in prefixes
            for source, to, label in fst_arcs
            if label and source == at
        }
        prefixes |= {
            (to, path) for at, path in prefixes for source, to, label in fst_arcs if source == at and not label
        }
    assert {path for state, path in prefixes if state == 0} == set(map(tuple, paths))
    decoder = Decoder(arcs, topology, SearchOptions(acoustic_scale=1.0, word_penalty=0, beam=99))
    for scores in map(make_scores, range(6) if paths else []):
        lattice = decoder.decode_utterance(scores)
        actual = lattice.acoustic_costs[lattice.find_best_paths(Scales(1, 0))[0]].sum()
        best_score = max(scores[np.arange(FRAME_COUNT), columns].sum() for columns in paths)
        assert actual == pytest.approx(scores.max(axis=1).sum() - best_score, abs=1e-4)
