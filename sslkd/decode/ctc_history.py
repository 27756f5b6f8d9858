"""The CTC search's backpointers: a graph of records, each of which points only to earlier records."""

import numba
import numpy as np

from sslkd.lm.text import UNKNOWN

RECORD_DTYPE = np.dtype(
    [
        ("parent", np.int32),
        ("kind", np.int32),
        ("value", np.int32),
        ("frame", np.int32),
        ("score", np.float32),
        ("acoustic_score", np.float32),
        ("relative_score", np.float32),
    ]
)
# UNIT: `value` is a unit that starts at `frame`.
# WORD_END: `value` is a word id, `frame` is the last frame of its last unit, and `score` is its LM log-probability.
#   `acoustic_score` is its log-posterior, and `relative_score` is that minus the greedy path's.
# MERGE: `value` is the last record of another word sequence that recombined here, `score` below this one.
UNIT, WORD_END, MERGE = range(3)
# Record 0 is the start of every path.
ORIGIN = 0
# Limits the time for one competitor, in records.
_MAX_COMPETITOR_LENGTH = 400


@numba.njit(cache=True, nogil=True)
def compact_records(records: np.ndarray, new_indices: np.ndarray, output: np.ndarray) -> int:
    """Copy the records that are reachable from those with nonzero `new_indices` to `output`, and return their count.

    On return, `new_indices` [record] has the index in `output` of each copied record.
    """
    for index in range(len(new_indices) - 1, ORIGIN, -1):
        if new_indices[index]:
            new_indices[records[index].parent] = 1
            if records[index].kind == MERGE:
                new_indices[records[index].value] = 1
    count = 1
    new_indices[ORIGIN] = ORIGIN
    for index in range(1, len(new_indices)):
        if new_indices[index]:
            new_indices[index] = count
            output[count] = records[index]
            output[count].parent = new_indices[records[index].parent]
            if records[index].kind == MERGE:
                output[count].value = new_indices[records[index].value]
            count += 1
    return count


@numba.njit(cache=True, nogil=True)
def trace_path(records: np.ndarray, index: int, is_text_only: bool) -> np.ndarray:
    """Return the indices of the records from the origin (exclusive) to `index`.

    With `is_text_only`, they are only those of word ends, and of the units of unknown and unfinished words.
    """
    indices, count, is_spelled = np.empty(index, np.int64), 0, True
    while index != ORIGIN:
        record = records[index]
        if record.kind == WORD_END:
            is_spelled = record.value == UNKNOWN
        if not is_text_only or record.kind == WORD_END or (record.kind == UNIT and is_spelled):
            count += 1
            indices[-count] = index
        index = record.parent
    return indices[len(indices) - count :]


@numba.njit(cache=True, nogil=True)
def _lower_margins(records: np.ndarray, path: np.ndarray, competitors: np.ndarray, margins: np.ndarray) -> None:
    """Lower `margins` [position in `path`] where a row of `competitors` differs from `path`.

    A row has the length of the part of `path` that the competitor replaces, its last record, and its score deficit.
    """
    labels = np.empty(_MAX_COMPETITOR_LENGTH, np.int64)
    for row in range(len(competitors)):
        stop, index, deficit = int(competitors[row, 0]), int(competitors[row, 1]), competitors[row, 2]
        # Collect the competitor's records back to the common ancestor, which is path[start - 1].
        start, label_count = stop, 0
        for _ in range(_MAX_COMPETITOR_LENGTH):
            while start > 0 and path[start - 1] > index:
                start -= 1
            if index == ORIGIN or (start > 0 and path[start - 1] == index):
                break
            if records[index].kind != MERGE:
                labels[label_count] = 2 * records[index].value + records[index].kind
                label_count += 1
            index = records[index].parent
        # Remove the common suffix and prefix, which differ only in time.
        first_label = 0
        while first_label < label_count and start < stop:
            first, last = records[path[start]], records[path[stop - 1]]
            if labels[label_count - 1] == 2 * first.value + first.kind:
                start, label_count = start + 1, label_count - 1
            elif labels[first_label] == 2 * last.value + last.kind:
                stop, first_label = stop - 1, first_label + 1
            else:
                break
        if start == stop and start > 0 and first_label < label_count and records[path[start - 1]].kind == UNIT:
            start -= 1  # an insertion within a word
        for position in range(start, stop):
            margins[position] = min(margins[position], deficit)


def compute_margins(records: np.ndarray, final_indices: np.ndarray, deficits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the best path's unit and word records, and each one's score margin over the best path without it.

    `final_indices` are the last records of the final hypotheses, best first, and `deficits` their scores below the
    best. This is the soft-output Viterbi algorithm (Hagenauer and Hoeher, 1989).
    """
    indices = trace_path(records, int(final_indices[0]), False)
    is_merge = records["kind"][indices] == MERGE
    path, merges = indices[~is_merge], records[indices[is_merge]]
    merged = np.column_stack([np.cumsum(~is_merge)[is_merge], merges["value"], merges["score"]])
    final = np.column_stack([np.full(len(deficits), len(path)), final_indices, deficits])
    margins = np.full(len(path), np.inf)
    _lower_margins(records, path, np.vstack([merged, final]), margins)
    return records[path], margins
