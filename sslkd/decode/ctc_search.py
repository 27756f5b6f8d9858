"""CTC prefix beam search with a word n-gram, exact look-ahead within words, and a letter n-gram for unknown words."""

import copy
import math
from typing import Any, NamedTuple

import numba
import numpy as np

from sslkd.data.ctc_units import BLANK, SPACE
from sslkd.decode.ctc_graph import END_LABEL, ROOT, UNKNOWN_LABEL, SearchTables
from sslkd.decode.ctc_history import MERGE, ORIGIN, RECORD_DTYPE, UNIT, WORD_END, compact_records
from sslkd.decode.ctc_options import CtcSearchOptions
from sslkd.errors import UserError

# The node of a hypothesis whose unfinished word is a prefix of no known word.
_OUTSIDE = -1
_LOG_FLOOR = -1e4
# With max_active, these bound the work for a frame, even if all scores are equal.
_MAX_UNITS_PER_FRAME, _CANDIDATES_PER_TOKEN, _RECORDS_PER_CANDIDATE = 40, 8, 4
# Bounds the growth of the history during a pause.
_MAX_MERGES_PER_UNIT = 8
# A pause starts this many frames after the greedy path's last letter. In a pause, a hypothesis has the score of its
# best alignment: the sum over all alignments grows with the duration, and would insert words into long silences.
_PAUSE_FRAMES = 15
_HISTOGRAM_BINS, _BEAM_INCREMENT = 128, 0.5
_HASH_MULTIPLIER, _CACHE_SIZE = 0x2545F4914F6CDD1D, 1 << 13
# Numba compiles a kernel again for each integer type that it is called with.
_widen_index: Any = np.int64

_TOKEN_DTYPE = np.dtype(
    [
        ("score", np.float64),  # includes `lookahead`
        ("prefix_hash", np.int64),  # of all the units and words so far
        ("lookahead", np.float32),  # the weighted LM score of the unfinished word
        ("unknown_score", np.float32),  # the same, if that word is unknown
        ("acoustic_score", np.float32),  # of the unfinished word
        ("relative_score", np.float32),
        ("word_state", np.int32),  # after <unk>, if `node` is _OUTSIDE
        ("spelling_state", np.int32),
        ("node", np.int32),
        ("unit", np.int32),  # the last one that is not blank
        ("is_blank", np.int32),
        ("unit_frame", np.int32),  # the last frame of the last letter
        ("record", np.int32),
        ("merge_count", np.int32),
    ]
)
# A cached transition by a letter. An unused entry has the unit BLANK.
_TRANSITION_DTYPE = np.dtype(
    [
        (name, np.int32)
        for name in ("source_word_state", "source_prefix", "unit", "word_state", "spelling_state", "node")
    ]
    + [("unknown_increment", np.float32), ("known_score", np.float32)]
)
_PROGRESS_DTYPE = np.dtype(
    [(name, np.int64) for name in ("frame_count", "token_count", "record_count", "greedy_letter_frame")]
    + [("adaptive_beam", np.float64)]
)


class CtcWeights(NamedTuple):
    """The weights of the parts of a hypothesis' score."""

    temperature: float = 2.3
    """Divides the log-posteriors. Unlike a higher LM weight, it also gives more weight to inferior alignments."""
    lm_weight: float = 0.85
    word_bonus: float = 0.8
    unknown_penalty: float = 1.0
    spelling_weight: float = 0.85
    blank_penalty: float = 0.3
    prior_weight: float = 0.3
    """The exponent of the letter priors that the posteriors are divided by."""


@numba.njit(cache=True, nogil=True)
def _find_lower_bound(labels: np.ndarray, start: int, stop: int, label: int) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        if labels[middle] < label:
            start = middle + 1
        else:
            stop = middle
    return start


@numba.njit(cache=True, nogil=True)
def _follow_arc(states: np.ndarray, labels: np.ndarray, arcs: np.ndarray, state: int, label: int) -> tuple[float, int]:
    """Return the log-probability of `label` in `state`, and the next state. A unigram state has all labels."""
    log_prob, arc = 0.0, 0
    while True:
        start, stop = _widen_index(states[state].first_arc), _widen_index(states[state + 1].first_arc)
        if states[state].backoff_state == state:
            arc = start + label
            break
        arc = _find_lower_bound(labels, start, stop, label)
        if arc < stop and labels[arc] == label:
            break
        log_prob += states[state].log_backoff
        state = states[state].backoff_state
    return log_prob + arcs[arc].log_prob, _widen_index(arcs[arc].next_state)


@numba.njit(cache=True, nogil=True)
def _compute_transition(tables: SearchTables, weights: CtcWeights, token: np.record, output: np.record) -> None:
    """Fill in `output` for appending the letter `output.unit` to the unfinished word of `token`."""
    states, labels, arcs, nodes = tables.states, tables.arc_labels, tables.arcs, tables.nodes
    unit, state, child = _widen_index(output.unit), _widen_index(token.word_state), _OUTSIDE
    if token.node != _OUTSIDE:
        start, stop = _widen_index(nodes[token.node].first_child), _widen_index(nodes[token.node + 1].first_child)
        child = _find_lower_bound(tables.node_units, start, stop, unit)
        child = child if child < stop and tables.node_units[child] == unit else _OUTSIDE
    output.node, output.word_state, output.spelling_state = child, state, token.spelling_state
    output.unknown_increment = output.known_score = -np.inf
    if tables.is_open:
        log_prob, output.spelling_state = _follow_arc(states, labels, arcs, _widen_index(token.spelling_state), unit)
        output.unknown_increment = weights.spelling_weight * log_prob
        if token.node == ROOT or (child == _OUTSIDE and token.node != _OUTSIDE):
            log_prob, next_state = _follow_arc(states, labels, arcs, state, _widen_index(UNKNOWN_LABEL))
            if token.node == ROOT:
                output.unknown_increment += weights.lm_weight * log_prob - weights.unknown_penalty
            if child == _OUTSIDE:
                output.word_state = next_state
    if child != _OUTSIDE:
        # The words below a node have consecutive labels, so cumulative sums give their total probability.
        first_label, stop_label = _widen_index(nodes[child].first_label), _widen_index(nodes[child].stop_label)
        mass, scale = 1e-300, 1.0
        while states[state].backoff_state != state:
            start, stop = _widen_index(states[state].first_arc), _widen_index(states[state + 1].first_arc)
            first_arc = _find_lower_bound(labels, start, stop, first_label)
            if first_arc < stop and labels[first_arc] < stop_label:
                last_arc = _find_lower_bound(labels, first_arc, stop, stop_label) - 1
                preceding_mass = arcs[first_arc - 1].cumulative_mass if first_arc > start else 0.0
                mass += scale * (arcs[last_arc].cumulative_mass - preceding_mass)
            scale *= states[state].backoff
            state = states[state].backoff_state
        output.known_score = weights.lm_weight * math.log(mass + scale * nodes[child].unigram_mass)


@numba.njit(cache=True, nogil=True)
def _select_units(row: np.ndarray, scale: float, biases: np.ndarray, units: np.ndarray, scores: np.ndarray) -> int:
    """Fill `units` and `scores` with blank and then the best other units of `row`, and return their count."""
    count = 0
    for unit in range(len(row)):
        score, position = scale * row[unit] + biases[unit], count
        while position > 1 and scores[position - 1] < score:
            units[position], scores[position] = units[position - 1], scores[position - 1]
            position -= 1
        units[position], scores[position] = unit, score
        count += count + 1 < len(units)
    return count


@numba.njit(cache=True, nogil=True)
def _prune_candidates(candidates: np.ndarray, best_index: int, beam: float, tokens: np.ndarray) -> tuple[int, float]:
    """Copy the best `candidates` to `tokens` by a counting sort, and return their count and the beam that they span."""
    best_score, bin_scale = candidates[best_index].score, _HISTOGRAM_BINS / beam
    offsets = np.empty(_HISTOGRAM_BINS + 1, np.int64)
    for bin_index in range(len(offsets)):
        offsets[bin_index] = bin_index == 0
    for index in range(len(candidates)):
        deficit = (best_score - candidates[index].score) * bin_scale
        if 0 <= deficit < _HISTOGRAM_BINS and index != best_index:
            offsets[int(deficit) + 1] += 1
    for bin_index in range(_HISTOGRAM_BINS):
        offsets[bin_index + 1] += offsets[bin_index]
        if offsets[bin_index] <= len(tokens) < offsets[bin_index + 1]:
            beam = (bin_index + 1) / bin_scale
    tokens[0] = candidates[best_index]
    for index in range(len(candidates)):
        deficit = (best_score - candidates[index].score) * bin_scale
        if 0 <= deficit < _HISTOGRAM_BINS and index != best_index:
            if offsets[int(deficit)] < len(tokens):
                tokens[offsets[int(deficit)]] = candidates[index]
            offsets[int(deficit)] += 1
    return offsets[_HISTOGRAM_BINS] if offsets[_HISTOGRAM_BINS] < len(tokens) else len(tokens), beam


@numba.njit(cache=True, nogil=True)
def _search_frames(
    tables: SearchTables,
    weights: CtcWeights,
    biases: np.ndarray,
    max_beam: float,
    log_blank_threshold: float,
    log_posteriors: np.ndarray,
    progress: np.record,
    tokens: np.ndarray,
    records: np.ndarray,
    cache: np.ndarray,
) -> int:
    """Search until the frames end or `records` may overflow, and return the number of frames that were searched."""
    states, labels, arcs, nodes = tables.states, tables.arc_labels, tables.arcs, tables.nodes
    capacity = _CANDIDATES_PER_TOKEN * len(tokens) + _MAX_UNITS_PER_FRAME
    candidates = np.empty(capacity + 1, _TOKEN_DTYPE)
    new, slot_mask = candidates[capacity], 1
    while slot_mask < 2 * capacity:
        slot_mask = 2 * slot_mask + 1
    # A hash table of the candidates. A slot is in use if its value is at least `slot_base`, which grows each frame.
    slots, slot_base = np.empty(slot_mask + 1, np.int64), 0
    for slot in range(len(slots)):
        slots[slot] = -1
    units, unit_scores = np.empty(_MAX_UNITS_PER_FRAME + 1, np.int64), np.empty(_MAX_UNITS_PER_FRAME + 1, np.float64)

    for row_index in range(len(log_posteriors)):
        row, frame, record_count = log_posteriors[row_index], progress.frame_count, progress.record_count
        record_limit, beam = record_count + _RECORDS_PER_CANDIDATE * capacity, progress.adaptive_beam
        if record_limit + 2 > len(records):
            return row_index
        progress.frame_count += 1
        if row[BLANK] > log_blank_threshold:
            blank_count = 0
            for index in range(progress.token_count):
                blank_count += tokens[index].is_blank
            if blank_count == progress.token_count:
                continue
            row = row[: BLANK + 1]
        unit_count, greedy_unit = _select_units(row, 1 / weights.temperature, biases, units, unit_scores), 0
        for unit in range(len(row)):
            greedy_unit = unit if row[unit] > row[greedy_unit] else greedy_unit
        if greedy_unit > SPACE:
            progress.greedy_letter_frame = frame
        is_pause = frame > progress.greedy_letter_frame + _PAUSE_FRAMES

        threshold, best_index, candidate_count = -np.inf, 0, 0
        for index in range(progress.token_count):
            token = tokens[index]
            is_root = token.node == ROOT
            word_bonus = weights.word_bonus if is_root else 0.0
            for rank in range(unit_count):
                unit, score = units[rank], token.score + unit_scores[rank]
                # No LM score is positive, and the units after blank are sorted.
                if score + (word_bonus if word_bonus > 0 else 0.0) < threshold and rank > 0:
                    break
                ends_word = unit == SPACE and not is_root
                adds_letter = unit > SPACE and (unit != token.unit or token.is_blank != 0)
                # At a word's end, there is a candidate for each homophone, or else for the unknown word.
                first_label, stop_label = UNKNOWN_LABEL, UNKNOWN_LABEL + 1
                if ends_word and token.node != _OUTSIDE and nodes[token.node].word_count:
                    first_label = nodes[token.node].first_label
                    stop_label = first_label + nodes[token.node].word_count
                elif ends_word and not tables.is_open:
                    continue

                for label in range(first_label, stop_label):
                    word_score = 0.0
                    if adds_letter:
                        # Within the tree, the node determines the spelling state.
                        prefix = -1 - token.spelling_state if token.node == _OUTSIDE else token.node
                        key = (token.word_state * _HASH_MULTIPLIER + prefix) * _HASH_MULTIPLIER
                        step = cache[((key >> 40) + unit) & (len(cache) - 1)]
                        if (
                            step.unit != unit
                            or step.source_prefix != prefix
                            or step.source_word_state != token.word_state
                        ):
                            step.unit, step.source_prefix, step.source_word_state = unit, prefix, token.word_state
                            _compute_transition(tables, weights, token, step)
                        unknown_score = token.unknown_score + step.unknown_increment
                        lookahead = unknown_score if unknown_score > step.known_score else step.known_score
                        if not score + word_bonus + lookahead - token.lookahead > threshold:
                            continue
                        candidates[capacity] = token
                        new.score = score + word_bonus + lookahead - token.lookahead
                        new.lookahead, new.unknown_score, new.node = lookahead, unknown_score, step.node
                        new.word_state, new.spelling_state = step.word_state, step.spelling_state
                        new.prefix_hash = (token.prefix_hash + unit) * _HASH_MULTIPLIER
                        if is_root:
                            new.acoustic_score = new.relative_score = 0.0
                    else:
                        candidates[capacity] = token
                        new.score = score
                    if ends_word:
                        if token.node != _OUTSIDE:
                            word_score, new.word_state = _follow_arc(
                                states, labels, arcs, _widen_index(new.word_state), label
                            )
                        word_score *= weights.lm_weight
                        if label == UNKNOWN_LABEL:
                            end = _follow_arc(
                                states, labels, arcs, _widen_index(token.spelling_state), _widen_index(SPACE)
                            )
                            word_score = token.unknown_score + weights.spelling_weight * end[0]
                        new.score += word_score - token.lookahead
                        new.prefix_hash = (token.prefix_hash - 1 - tables.label_words[label]) * _HASH_MULTIPLIER
                        new.node, new.spelling_state = ROOT, tables.spelling_start
                        new.lookahead = new.unknown_score = 0.0
                    if not new.score > threshold or record_count > record_limit:
                        continue
                    new.acoustic_score += row[unit]
                    new.relative_score += row[unit] - row[greedy_unit]
                    new.unit, new.is_blank = token.unit if unit == BLANK else unit, unit <= SPACE
                    if unit > SPACE:
                        new.unit_frame = frame

                    key = (new.word_state * _HASH_MULTIPLIER + new.node) * _HASH_MULTIPLIER + new.spelling_state
                    slot = (((key * 2 + new.is_blank) * _HASH_MULTIPLIER) >> 40) & slot_mask
                    while slots[slot] >= slot_base:
                        old = candidates[slots[slot] - slot_base]
                        is_same_state = old.word_state == new.word_state and old.spelling_state == new.spelling_state
                        if (
                            is_same_state
                            and old.node == new.node
                            and old.unit == new.unit
                            and old.is_blank == new.is_blank
                        ):
                            break
                        slot = (slot + 1) & slot_mask
                    is_recombined = slots[slot] >= slot_base
                    if not is_recombined and candidate_count == capacity:
                        continue

                    if adds_letter or ends_word:
                        record = records[record_count]
                        record.parent, record.kind, record.value, record.frame = new.record, UNIT, unit, frame
                        if ends_word:
                            record.kind, record.value = WORD_END, tables.label_words[label]
                            record.frame, record.score = token.unit_frame, word_score / weights.lm_weight
                            record.acoustic_score, record.relative_score = token.acoustic_score, token.relative_score
                        new.record, new.merge_count, record_count = record_count, 0, record_count + 1
                    if not is_recombined:
                        slots[slot] = slot_base + candidate_count
                        candidates[candidate_count] = new
                        candidate_count += 1
                    winner = candidates[slots[slot] - slot_base]
                    if is_recombined:
                        margin, loser_record = winner.score - new.score, new.record
                        is_same_prefix = winner.prefix_hash == new.prefix_hash
                        if margin < 0:
                            margin, loser_record = -margin, winner.record
                            candidates[slots[slot] - slot_base] = new
                        if is_same_prefix and not is_pause:
                            winner.score += math.log(1 + math.exp(-margin))
                        elif not is_same_prefix and winner.merge_count < _MAX_MERGES_PER_UNIT:
                            record = records[record_count]
                            record.parent, record.kind, record.value = winner.record, MERGE, loser_record
                            record.score, winner.record, record_count = margin, record_count, record_count + 1
                            winner.merge_count += 1
                    if winner.score - beam > threshold:
                        threshold, best_index = winner.score - beam, slots[slot] - slot_base

        progress.token_count, beam = _prune_candidates(candidates[:candidate_count], best_index, beam, tokens)
        progress.adaptive_beam = beam + _BEAM_INCREMENT if beam + _BEAM_INCREMENT < max_beam else max_beam
        progress.record_count, slot_base = record_count, slot_base + candidate_count
    return len(log_posteriors)


class BeamSearch:
    """The search of one utterance. Its result does not depend on how the frames are divided into chunks."""

    def __init__(
        self, tables: SearchTables, weights: CtcWeights, log_priors: np.ndarray, options: CtcSearchOptions
    ) -> None:
        """`log_priors` [unit] are relative to a typical letter's."""
        self._tables, self._weights, self._beam = tables, CtcWeights(*map(float, weights)), float(options.beam)
        self._biases, self._log_blank_threshold = (
            -self._weights.prior_weight * log_priors,
            math.log(options.blank_threshold),
        )
        self._biases[BLANK] -= weights.blank_penalty
        self._tokens, self._cache = np.zeros(options.max_active, _TOKEN_DTYPE), np.zeros(_CACHE_SIZE, _TRANSITION_DTYPE)
        start_values = {"word_state": tables.word_start, "spelling_state": tables.spelling_start, "node": ROOT}
        for name, value in (start_values | {"unit": SPACE, "is_blank": 1, "unit_frame": -1, "record": ORIGIN}).items():
            self._tokens[name][0] = value
        self._progress = np.array([(0, 1, 1, -1 - _PAUSE_FRAMES, self._beam)], _PROGRESS_DTYPE)[0]
        candidate_capacity = _CANDIDATES_PER_TOKEN * options.max_active + _MAX_UNITS_PER_FRAME
        self._spare_record_count = 8 * _RECORDS_PER_CANDIDATE * candidate_capacity
        self.records = np.empty(self._spare_record_count, RECORD_DTYPE)

    @property
    def frame_count(self) -> int:
        """The number of frames so far."""
        return int(self._progress["frame_count"])

    @property
    def _is_silent(self) -> bool:
        """Whether the greedy path has no letter. Then there are no words, even if the LM disfavors empty sentences."""
        return bool(self._progress["greedy_letter_frame"] < 0)

    @property
    def best_record(self) -> int:
        """The index in `records` at which the best hypothesis ends."""
        return ORIGIN if self._is_silent else int(self._tokens["record"][0])

    @property
    def trailing_blank_frames(self) -> int:
        """The number of frames after the best hypothesis' last letter, or all frames if it has none."""
        return self.frame_count - (0 if self._is_silent else 1 + int(self._tokens["unit_frame"][0]))

    def advance_frames(self, log_posteriors: np.ndarray) -> None:
        """Search the next chunk of `log_posteriors` [frame, unit]."""
        if len(log_posteriors) and log_posteriors.shape[1:] != (unit_count := self._tables.unit_count,):
            raise UserError(f"the posteriors have shape {log_posteriors.shape}, but the graph has {unit_count} units")
        # The kernel needs finite values, and fmax also replaces NaN.
        rows = np.fmax(log_posteriors, _LOG_FLOOR, dtype=np.float32, order="C")
        np.minimum(rows, 0, out=rows)
        settings = self._tables, self._weights, self._biases, self._beam, self._log_blank_threshold
        while len(rows):
            rows = rows[_search_frames(*settings, rows, self._progress, self._tokens, self.records, self._cache) :]
            if len(rows):
                self._collect_garbage()

    def _collect_garbage(self) -> None:
        token_records = self._tokens["record"][: self._progress["token_count"]]
        new_indices = np.zeros(self._progress["record_count"], np.int32)
        new_indices[token_records] = 1
        # A copy of this search may share `records`, so they are not compacted in place.
        live_records = np.empty(len(new_indices), RECORD_DTYPE)
        self._progress["record_count"] = count = compact_records(self.records, new_indices, live_records)
        token_records[:] = new_indices[token_records]
        self.records = np.empty(2 * count + self._spare_record_count, RECORD_DTYPE)
        self.records[:count] = live_records[:count]

    def list_final_hypotheses(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """End the sentence in a copy of this search, and return its records, and its hypotheses' ends and deficits.

        The hypotheses are sorted, and a deficit is a score's distance below the best one.
        """
        if self._is_silent:
            return self.records, np.array([ORIGIN]), np.zeros(1)
        search, tables = copy.copy(self), self._tables
        search._tokens, search._progress = self._tokens.copy(), self._progress.copy()
        search._progress["adaptive_beam"] = self._beam
        # A word boundary ends the last word. With a closed vocabulary, an unfinished word survives as a last resort.
        boundary = np.full((1, tables.unit_count), _LOG_FLOOR)
        boundary[0, SPACE] = 0
        search.advance_frames(boundary)
        tokens = search._tokens[: search._progress["token_count"]]
        end_log_probs = [_follow_arc(*tables[:3], state, END_LABEL)[0] for state in tokens["word_state"].tolist()]
        scores = tokens["score"] + self._weights.lm_weight * np.array(end_log_probs)
        ranking = np.argsort(-scores, kind="stable")
        return search.records, tokens["record"][ranking], scores.max() - scores[ranking]
