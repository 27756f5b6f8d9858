"""flashlight-text's lexicon decoder, for ctc_search.py. Reads a job as JSON, and prints the results as JSON."""

import json
import sys
import time

import numpy as np
from flashlight.lib.text.decoder import CriterionType, LexiconDecoder, LexiconDecoderOptions, SmearingMode, Trie
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

BLANK, SPACE = 0, 1
MAX_UNITS_PER_FRAME = 10


def main():
    directory, job = sys.argv[1], json.load(sys.stdin)
    posteriors = dict(np.load(f"{directory}/posteriors.npz"))
    unit_count = next(iter(posteriors.values())).shape[1]
    # The lexicon ends each word with a space, so each utterance needs a frame for its last one.
    boundary = np.where(np.arange(unit_count) <= SPACE, 0, -100)
    posteriors = {key: np.vstack([rows, boundary]).astype(np.float32) for key, rows in posteriors.items()}
    words = [*job["lexicon"], "<unk>"]
    model, trie = KenLM(f"{directory}/lm.arpa", Dictionary(words)), Trie(unit_count, SPACE)
    for word_id, spellings in enumerate(job["lexicon"].values()):
        for spelling in spellings:
            trie.insert([*spelling, SPACE], word_id, model.score(model.start(True), word_id)[1])
    trie.smear(SmearingMode.MAX)
    results = []
    for beam, max_active, lm_weight, word_score in job["settings"]:
        # KenLM's logarithms have base 10.
        scores = lm_weight * np.log(10), word_score, -np.inf, 0
        options = LexiconDecoderOptions(max_active, MAX_UNITS_PER_FRAME, beam, *scores, True, CriterionType.CTC)
        decoder = LexiconDecoder(options, trie, model, SPACE, BLANK, len(words) - 1, [], False)
        hypotheses, seconds = {}, 0
        for key, rows in posteriors.items():
            start = time.process_time()
            decoder.decode_begin()
            decoder.decode_step(rows.ctypes.data, *rows.shape)
            decoder.decode_end()
            word_ids = decoder.get_best_hypothesis().words
            seconds += time.process_time() - start
            hypotheses[key] = [words[word_id] for word_id in word_ids if word_id >= 0]
        results.append((seconds, hypotheses))
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
