from itertools import product
from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.data.posteriors import log_softmax
from sslkd.decode.confusion import ConfusionNetwork
from sslkd.decode.graph import DecodingGraph
from sslkd.decode.lattice import Lattice
from sslkd.decode.lattice_tables import LatticeReader
from sslkd.decode.options import Scales, SearchOptions
from sslkd.decode.search import Decoder
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.io.records import INTEGERS
from tests.support import LEXICON, TONES, read_table, write_table

UNSCALED_FLAGS = ["--acoustic-scale=1", "--word-penalty=0"]


@pytest.fixture
def graph(cli):
    random, words = np.random.default_rng(0), [*LEXICON, "abb", "unspoken"]
    lexicon = [*LEXICON.items(), ("abb", "a b"), ("ab", "a"), ("rare", "d d a")]
    Path("lexicon.txt").write_text("".join(f"{word.upper()} {phones}\n" for word, phones in lexicon))
    Path("text").write_text("".join(" ".join(random.choice(words, 4)) + "\n" for _ in range(60)))
    ClassTable(tuple(TONES)).write(Path("classes.txt"))
    cli("train-lm", "text", "lm.arpa")
    cli("make-decoding-graph", "--fst-text=graph.txt", "lm.arpa", "classes.txt", "graph")
    return DecodingGraph.read(Path("graph"))


def make_log_posteriors(phones, sharpness=8, seed=0):
    rows = np.eye(len(TONES))[[list(TONES).index(phone) for phone in phones.split()]].repeat(5, axis=0)
    return log_softmax(sharpness * rows + np.random.default_rng(seed).normal(size=rows.shape)).astype(np.float32)


def test_best_path_equals_kaldi_decode_faster(cli, kaldi, graph):
    scores = {f"u{seed}": make_log_posteriors("sil c a d a b sil d c b a c", seed % 3, seed) for seed in range(9)}
    table = write_table("post", scores)
    cli("decode-words", *UNSCALED_FLAGS, "--beam=99", "graph", table, "ark:lat.ark")
    kaldi(f"fstcompile graph.txt HLG.fst && decode-faster --beam=99 --acoustic-scale=1 HLG.fst {table} ark:words.ark")
    kaldi_words = read_table("ark:words.ark", INTEGERS)
    expected = [" ".join([key, *(graph.words[word] for word in kaldi_words[key])]) for key in scores]
    assert cli("list-words", *UNSCALED_FLAGS, "ark:lat.ark").out.splitlines() == expected


def test_word_times_nbest_and_confusions(cli, graph):
    scores = {"u": make_log_posteriors("sil c a d sil d d a a b"), "empty": np.zeros((0, 0), np.float32)}
    cli("decode-words", "--beam=30", "graph", table := write_table("post", scores), "ark:lat.ark")
    ctm = [line.split() for line in cli("list-words", "--format=ctm", "ark:lat.ark").out.splitlines()]
    assert ctm[0][:5] == ["u", "1", "0.05", "0.15", "cad"] and float(ctm[0][5]) > 0.9
    nbest_words = [line.split()[3:] for line in cli("list-words", "--format=nbest", "ark:lat.ark").out.splitlines()]
    # A word that only the lexicon has can be found, and homophones stay distinct.
    assert ["cad", "RARE", "ab"] in nbest_words and ["cad", "RARE", "abb"] in nbest_words and nbest_words[-1] == []
    assert {"ab", "abb"} <= set(cli("list-words", "--format=confusions", "ark:lat.ark").out.split("[")[-1].split())
    Path("reference").write_text("u cad rare ab\n")
    cli("align-posteriors", "--classes=classes.txt", table, "reference", "ark:ali.ark")
    assert (read_table("ark:ali.ark", INTEGERS)["u"] == scores["u"].argmax(axis=1)).all()


def test_lattice_size_is_bounded_for_flat_scores(graph):
    options = SearchOptions(word_penalty=-5, max_active=100, beam=1000, lattice_beam=1000)
    decoder = Decoder(graph.arcs, MinimumDurationTopology(3), options)
    lattice = decoder.decode_utterance(np.random.default_rng(0).normal(0, 0.01, (3000, 5)))
    assert len(lattice.words) < 21 * 3000 and len(lattice.find_best_paths(Scales(), 50)) == 50


@pytest.mark.parametrize("max_active", [10, 1500])
def test_lattice_does_not_depend_on_chunk_size(graph, max_active):
    decoder = Decoder(graph.arcs, MinimumDurationTopology(3), SearchOptions(max_active=max_active))
    scores = make_log_posteriors("sil c a d a b sil d c b a c", sharpness=3)
    expected = decoder.decode_utterance(scores)
    assert np.count_nonzero(expected.words) >= 4
    for chunk_size in range(1, len(scores) + 1):
        search, other_search = decoder.start_utterance(), decoder.start_utterance()
        for start in range(0, len(scores), chunk_size):
            search.advance_frames(scores[start : start + chunk_size])
            # Empty chunks, partial results and interleaved searches have no effect.
            search.advance_frames(scores[:0])
            search.finalize_lattice()
            other_search.advance_frames(-scores[:chunk_size])
        np.testing.assert_equal(search.finalize_lattice(), expected)


def test_invalid_input_is_rejected(cli, graph):
    assert "classes" in cli.expect_error(
        "decode-words", "graph", write_table("p", {"u": np.log(np.full((9, 4), 0.25))}), "ark:l"
    )
    assert "NaN" in cli.expect_error(
        "decode-words", "graph", write_table("p", {"u": make_log_posteriors("a") * np.nan}), "ark:l"
    )
    assert "import-lattices" in cli.expect_error("list-words", write_table("p", {"u": make_log_posteriors("a")}))
    for lexicon, message in [
        ("ab A B\n", "not the model's classes"),
        ("zebra a\n", "none of"),
        ("ab\n", "lexicon.txt:1"),
    ]:
        Path("lexicon.txt").write_text(lexicon)
        assert message in cli.expect_error("make-decoding-graph", "lm.arpa", "classes.txt", "other")


def test_lattice_posteriors_and_nbest_equal_brute_force():
    random, scales = np.random.default_rng(1), Scales(0.5, 0.2)
    sources, targets = np.array([(a, b) for a, b in product(range(7), repeat=2) if 0 < b - a < 3] * 2).T.copy()
    columns = random.integers(3, size=len(sources)), *random.uniform(0, 3, (2, len(sources)))
    lattice = Lattice(sources, targets, *columns, np.arange(7) * 10).sort_arcs()

    def enumerate_paths(state):
        arcs = np.flatnonzero(lattice.sources == state)
        return [[arc, *rest] for arc in arcs for rest in enumerate_paths(lattice.targets[arc])] or [[]]

    all_paths = sorted(map(np.array, enumerate_paths(0)), key=lambda path: lattice.compute_costs(scales)[path].sum())
    weights = np.array([np.exp(-lattice.compute_costs(scales)[path].sum()) for path in all_paths])
    expected = [weights[[arc in path for path in all_paths]].sum() / weights.sum() for arc in range(len(sources))]
    assert lattice.compute_posteriors(scales) == pytest.approx(expected)
    distinct = {}
    for path in all_paths:
        distinct.setdefault(tuple(lattice.words[lattice.select_word_arcs(path)]), path.tolist())
    assert [path.tolist() for path in lattice.find_best_paths(scales, 20)] == list(distinct.values())[:20]
    for slot in ConfusionNetwork.from_pivot_path(lattice, all_paths[0], np.array(expected)).iterate_slots(0):
        assert sum(posterior for _, posterior in slot) == pytest.approx(1)


def test_imported_kaldi_lattices_keep_best_paths(cli, kaldi):
    Path("words.txt").write_text("<eps> 0\nnight 7\nknight 3\nfell 5\n")
    lattice = "4 1 7 1,9,1_1\n4 1 3 2,4,1_2\n1 0 5 0.5,1,3\n1 2 0 1,1,\n0\n\n"
    Path("in.txt").write_text(f"u \n{lattice}17 \n{lattice}")
    kaldi("lattice-copy ark:in.txt ark:binary")
    cli("import-lattices", "words.txt", "ark:lattice-copy ark:binary ark,t:- |", "ark:lat.ark")
    for scale, word in ((0.1, "night"), (1, "knight")):
        kaldi_words = kaldi(f"lattice-best-path --acoustic-scale={scale} ark:binary ark,t:-").split()[1]
        assert cli("list-words", f"--acoustic-scale={scale}", "ark:lat.ark").out == f"u {word} fell\n17 {word} fell\n"
        assert kaldi_words == {"night": "7", "knight": "3"}[word]
    assert LatticeReader("ark:lat.ark")["u"].times[-1] == 3
    assert "lattice-copy" in cli.expect_error("import-lattices", "words.txt", "ark:binary", "ark:other")


def test_morphemes_are_joined(cli):
    Path("ref").write_text("u alktabha w\n")
    Path("hyp").write_text("u al+ ktab +ha w\n")
    assert cli("compute-wer", "--join=+", "ref", "hyp").out.startswith("%WER 0.00 [ 0 / 2")
