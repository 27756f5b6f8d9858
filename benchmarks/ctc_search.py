"""The CTC search beside flashlight-text's: WER and CPU time at several beam sizes, with the same word n-gram.

PEER_PYTHON is an interpreter with numpy and flashlight-text, which has no wheels for recent versions of Python.
MODEL_DIR has the files of tune-ctc, for the graph of the same --transcripts and --lm-text.
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import BENCHMARK_DIRECTORY, print_table

from sslkd.data.lexicon import read_text
from sslkd.data.posteriors import PosteriorReader
from sslkd.decode.ctc_decoder import CtcDecoder
from sslkd.decode.ctc_lm import TextSources, build_word_model
from sslkd.decode.ctc_options import CtcSearchOptions
from sslkd.lm.arpa import write_arpa
from sslkd.scoring.error_rate import count_errors

BEAMS = [(5, 10), (7, 30), (9, 100), (CtcSearchOptions().beam, CtcSearchOptions().max_active)]


def run_peer(arguments, decoder, posteriors, settings):
    """Return the CPU seconds and the hypotheses of each of `settings`."""
    units = decoder.graph.units
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model = build_word_model(units, TextSources([arguments.transcripts], arguments.lm_text), order=3)
        write_arpa(model, directory / "lm.arpa")
        np.savez(directory / "posteriors.npz", **posteriors)
        lexicon = {word: units.list_spellings(word) for word in decoder.graph.words[3:]}
        command = [arguments.peer_python, BENCHMARK_DIRECTORY / "ctc_search_peer.py", directory]
        job = json.dumps({"lexicon": lexicon, "settings": settings})
        return json.loads(subprocess.run(command, input=job, text=True, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python")
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("post_rspecifier")
    parser.add_argument("reference_text", type=Path)
    parser.add_argument("--transcripts", type=Path, required=True)
    parser.add_argument("--lm-text", type=Path)
    arguments = parser.parse_args()
    decoder = CtcDecoder.read(arguments.model_dir)
    units, weights = decoder.graph.units, decoder.weights
    posteriors = {key: rows.to_dense(len(units.classes)) for key, rows in PosteriorReader(arguments.post_rspecifier)}
    transcripts = read_text(arguments.reference_text)
    references = {key: units.tokenize_text(" ".join(transcripts[key])) for key in posteriors}

    def format_row(name, beam, max_active, seconds, hypotheses):
        return [
            name,
            f"{beam:g}",
            str(max_active),
            f"{count_errors(references, hypotheses).rate:.1f}",
            f"{seconds:.2f}",
        ]

    decoder.decode_utterance(next(iter(posteriors.values())))
    rows = []
    for beam, max_active in BEAMS:
        pruned, start = dataclasses.replace(decoder, options=CtcSearchOptions(beam, max_active)), time.process_time()
        words = {key: [word.word for word in pruned.decode_utterance(matrix)] for key, matrix in posteriors.items()}
        rows.append(format_row("sslkd", beam, max_active, time.process_time() - start, words))

    # The peer gets the tuned temperature, and its own best LM weight and word score on this same set.
    scaled = {key: matrix / weights.temperature for key, matrix in posteriors.items()}
    grid = [(weights.lm_weight * factor, word_score) for factor in (0.6, 0.8, 1) for word_score in (-1, 0, 1.5)]
    results = run_peer(arguments, decoder, scaled, [(*BEAMS[1], *pair) for pair in grid])
    best_pair = grid[np.argmin([count_errors(references, words).errors for _, words in results])]
    peer_beams = [*BEAMS, (14, 500)]
    results = run_peer(arguments, decoder, scaled, [(*beams, *best_pair) for beams in peer_beams])
    rows += [format_row("flashlight-text", *beams, *result) for beams, result in zip(peer_beams, results, strict=True)]
    print_table(["Search", "Beam", "Hypotheses", "WER", "CPU s"], rows)


if __name__ == "__main__":
    main()
