"""make-ctc-graph, tune-ctc and decode-ctc."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from sslkd.data.ctc_units import CtcUnits
from sslkd.decode.ctc_decoder import CtcDecoder
from sslkd.decode.ctc_graph import CtcGraph
from sslkd.decode.ctc_search import CtcWeights
from sslkd.methods.selftrain.ctc_tuning import search_weights
from tests.decode.test_ctc_search import make_posteriors
from tests.support import write_table

SENTENCES = ["the cat sat on the mat", "the dog sat on a log", "a cat and a dog met", "the dog and the cat sat"]


def make_graph(cli, transcripts, *flags):
    Path("text").write_text("".join(f"u{index} {line}\n" for index, line in enumerate(transcripts)))
    cli("make-units", "text", "units")
    cli("make-ctc-graph", "--transcripts", "text", *flags, "units", "graph")
    return CtcDecoder(CtcGraph.read(Path("graph")), 0.02)


def decode_text(decoder, text, peak):
    rows = make_posteriors(".".join(text), decoder.graph.units, peak)
    return " ".join(word.word for word in decoder.decode_utterance(rows))


def test_tuned_model_is_complete_and_shards_concatenate(cli):
    make_graph(cli, SENTENCES)
    units, random, references = CtcUnits.read(Path("units")), np.random.default_rng(0), SENTENCES * 3 + ["the gnomes"]
    Path("dev").mkdir()
    Path("dev/text").write_text("".join(f"d{index:02} {line.title()}.\n" for index, line in enumerate(references)))
    clean = {f"d{index:02}": make_posteriors(".".join(line), units) for index, line in enumerate(references)}
    noisy = {key: log_softmax(rows + random.normal(0, 4, rows.shape), axis=1) for key, rows in clean.items()}
    for name, matrices in ("clean", clean), ("noisy", noisy):
        write_table(name, {key: rows.astype(np.float32) for key, rows in matrices.items()})
    cli("tune-ctc", "--dev", "dev", "graph", "scp:noisy.scp", "model")
    shutil.rmtree("graph")
    ctm = cli("decode-ctc", "model", "scp:noisy.scp", "-").out
    assert ctm == "".join(cli("decode-ctc", "--shard", f"{job}/2", "model", "scp:noisy.scp", "-").out for job in (1, 2))
    stored = json.loads(Path("model/ctc_decoder.json").read_text())
    mean_confidence = np.mean([float(line.split()[5]) for line in ctm.splitlines()])
    assert 0 < stored["dev_wer"] < 50 and mean_confidence == pytest.approx(1 - stored["dev_wer"] / 100, abs=0.1)
    clean_lines = cli("decode-ctc", "model", "scp:clean.scp", "-").out.splitlines()
    assert [line.split()[4] for line in clean_lines[:6]] == SENTENCES[0].split()

    stored["weights"]["temperature"] = 0
    Path("model/ctc_decoder.json").write_text(json.dumps(stored))
    assert "invalid value" in cli.expect_error("decode-ctc", "model", "scp:clean.scp", "-")
    assert "tune-ctc" in cli.expect_error("decode-ctc", "units", "scp:clean.scp", "-")
    assert "--lm-text" in cli.expect_error("make-ctc-graph", "units", "graph")


@pytest.mark.parametrize("flag", ["--word-list", "--lm-text", "--arpa"])
def test_each_source_adds_known_words(cli, flag):
    assert decode_text(make_graph(cli, SENTENCES), "the gnomes sat", 30) == "the gnomes sat"
    assert decode_text(make_graph(cli, SENTENCES), "the gnmes sat", 9) != "the gnomes sat"
    Path("extra").write_bytes(b"\xef\xbb\xbfGNOMES\r\n\r\nHotel\r\n")
    cli("train-lm", "extra", "extra.arpa")
    decoder = make_graph(cli, SENTENCES, flag, "extra.arpa" if flag == "--arpa" else "extra")
    assert decode_text(decoder, "the gnmes sat", 9) == "the gnomes sat"


def test_script_without_spaces_and_with_a_thousand_units(cli):
    characters = "".join(map(chr, range(0x4E00, 0x4E00 + 1000)))
    decoder = make_graph(cli, [characters[start : start + 10] for start in range(0, 1000, 10)])
    text = " ".join(characters[500:505] + characters[7])
    assert decode_text(decoder, text, 30) == text


def test_weight_search_follows_large_differences_and_ignores_equal_errors():
    assert search_weights(lambda weights: 30) == pytest.approx(CtcWeights(), abs=0.01)
    weights = search_weights(lambda weights: round(200 + 400 * np.log(weights.temperature / 1.3) ** 2))
    assert weights.temperature == pytest.approx(1.3, rel=0.2)
