"""Removes held-out transcripts from a language model's text, if there are more matches than chance explains."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain, compress, count, repeat
from pathlib import Path

import numpy as np

from sslkd.errors import UserError
from sslkd.io.textfile import normalize_text, read_values
from sslkd.lm.overlap import MATCH_ORDER, TokenizedLines, TranscriptIndex, normalize_lines
from sslkd.lm.text import START, open_text_output, read_text_blocks
from sslkd.lm.trie import ABSENT

log = logging.getLogger(__name__)

# A transcript counts as matched if half of its words match, or this many.
_SUFFICIENT_MATCHED_WORDS = 2 * MATCH_ORDER
# A match of fewer words is never evidence of a leak.
_MIN_EVIDENCE_WORDS = 3
# A set has leaked if its transcripts of at least some length match twice as many words as chance explains, and the
# excess is large: (that length, the minimum excess in words, the minimum excess as a fraction of the set's words).
_LEAK_CRITERIA = ((MATCH_ORDER, 24, 0.01), (_MIN_EVIDENCE_WORDS, 10, 0.25))
# A short transcript with a higher expected count is a common phrase.
_MAX_CHANCE_COUNT = 0.1


def _iterate_normalized_lines(path: Path) -> Iterable[str]:
    return chain.from_iterable(normalize_lines(block.text.removesuffix("\n")) for block in read_text_blocks(path))


def _read_transcripts(directory: Path) -> list[str]:
    """Return the normalized transcripts of a data directory, which need not have any."""
    if not directory.is_dir():
        raise UserError(f"{directory}: is not a directory; specify a data directory, such as exp/sets/dev")
    transcripts = read_values(directory / "text").values() if (directory / "text").exists() else ()
    lines = normalize_lines(normalize_text("\n".join(transcripts)))
    return [" ".join(words) for line in lines if (words := line.split())]


def read_held_out_sets(excluded: Iterable[Path], train: Path | None, labelled: Path | None) -> dict[str, list[str]]:
    """Map a name to the transcripts of each `excluded` directory, and to those of `train` that `labelled` lacks."""
    held_out_sets = {str(directory): _read_transcripts(directory) for directory in excluded}
    if train:
        allowed = set(_read_transcripts(labelled) if labelled else ())
        unlabelled_lines = [line for line in _read_transcripts(train) if line not in allowed]
        held_out_sets[f"{train} outside the budget"] = unlabelled_lines
    return held_out_sets


def _is_leak(lengths: np.ndarray, matched_counts: np.ndarray, chance_counts: np.ndarray) -> bool:
    """Decide from each transcript's number of words, of matched words, and of words expected to match by chance."""
    for min_length, min_words, min_fraction in _LEAK_CRITERIA:
        is_long_enough = lengths >= min_length
        matched_count, chance_count = matched_counts[is_long_enough].sum(), chance_counts[is_long_enough].sum()
        if matched_count - chance_count >= max(chance_count, min_words, min_fraction * lengths.sum()):
            return True
    return False


def _find_leaked_lines(index: TranscriptIndex, text: TokenizedLines) -> tuple[int, np.ndarray]:
    """Return the number of transcripts that leaked, which is 0 if there is no leak, and a mask of lines to remove."""
    counts, lengths = index.count_matches(text), index.lengths
    is_removed = np.zeros(len(text.offsets) - 1, bool)
    covered_counts = index.count_covered_words(counts[index.pattern_nodes] > 0)
    is_matched = covered_counts >= np.minimum(lengths / 2, _SUFFICIENT_MATCHED_WORDS)
    chance_counts = index.estimate_chance_counts(counts)
    chance_probs = -np.expm1(-chance_counts)  # of at least one occurrence, under a Poisson distribution
    chance_covered_counts = np.bincount(index.pattern_transcripts, chance_probs * index.pattern_orders, len(lengths))
    if not _is_leak(lengths, covered_counts * is_matched, np.minimum(chance_covered_counts, lengths)):
        return 0, is_removed
    is_rare = (index.pattern_orders >= _MIN_EVIDENCE_WORDS) & (chance_counts <= _MAX_CHANCE_COUNT)
    is_distinctive = is_rare | (index.pattern_orders == MATCH_ORDER)
    is_leaked_node = np.zeros(len(counts), bool)
    is_leaked_node[index.pattern_nodes[is_distinctive & is_matched[index.pattern_transcripts]]] = True
    # A common phrase loses only one line for each transcript, so that the model is not biased against it.
    line_quotas = np.bincount(index.pattern_nodes[~is_distinctive], minlength=len(counts))
    for matches in index.iterate_matches(text):
        is_leaked = is_leaked_node[matches.nodes]
        for distance in range(matches.order):
            is_removed[text.find_lines(matches.ends[is_leaked] - distance)] = True
        is_candidate = matches.is_full_line & (line_quotas[matches.nodes] > 0)
        for node, line in zip(matches.nodes[is_candidate], text.find_lines(matches.ends[is_candidate]), strict=True):
            is_removed[line] |= line_quotas[node] > 0
            line_quotas[node] -= 1
    return int(is_matched.sum()), is_removed


def filter_lm_text(lm_text: Path, held_out_sets: Mapping[str, list[str]], output: Path) -> None:
    """Copy `lm_text` to `output`, without the lines that leak `held_out_sets`, from `read_held_out_sets`."""
    word_ids = defaultdict[str, int](count(START + 1).__next__)
    transcript_sets = {
        name: TokenizedLines.from_lines(lines, word_ids.__getitem__) for name, lines in held_out_sets.items() if lines
    }
    vocabulary_size, word_ids.default_factory = START + 1 + len(word_ids), repeat(ABSENT).__next__
    text = TokenizedLines.from_lines(_iterate_normalized_lines(lm_text), word_ids.__getitem__)
    if not len(text.word_ids):
        raise UserError(f"{lm_text}: has no words; expected one sentence on each line")
    is_kept = np.ones(len(text.offsets) - 1, bool)
    for name, transcripts in transcript_sets.items():
        leaked_count, is_removed = _find_leaked_lines(TranscriptIndex(transcripts, vocabulary_size), text)
        if leaked_count:
            message = "%s: holds %d of the %d transcripts of %s, so %d of its lines are left out of the language model"
            log.warning(message, lm_text, leaked_count, len(transcripts.offsets) - 1, name, is_removed.sum())
            is_kept &= ~is_removed
    if not np.diff(text.offsets)[is_kept].any():
        raise UserError(f"{lm_text}: every line contains a held-out transcript; add other sentences")
    with open_text_output(output) as stream:
        for block in read_text_blocks(lm_text):
            lines = block.text.removesuffix("\n").split("\n")
            kept_lines = compress(lines, is_kept[block.number - 1 : block.number - 1 + len(lines)].tolist())
            stream.write("".join(f"{line}\n" for line in kept_lines).encode())
