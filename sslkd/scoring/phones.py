"""The part of a phone hypothesis that reference labels can score."""

from collections.abc import Sequence

import numpy as np

from sslkd.data.labels import NO_LABEL, find_labelled_spans


def select_scored_phones(symbols: Sequence[str], bounds: np.ndarray, labels: np.ndarray) -> list[str]:
    """Return the hypothesis `symbols` without those on unlabelled frames, where the reference is unknown.

    `bounds` holds each phone's first frame, then the frame count. A phone counts in a span of labelled frames if at
    least half of it is in the span, or if it covers at least half of the span's first or last reference phone.
    """
    if (labels != NO_LABEL).all():
        return list(symbols)
    label_changes = np.flatnonzero(np.diff(labels, prepend=NO_LABEL, append=NO_LABEL))
    selected = []
    for start, end in find_labelled_spans(labels).tolist():
        first_length = label_changes[label_changes.searchsorted(start) + 1] - start
        last_length = end - label_changes[label_changes.searchsorted(end) - 1]
        first_index = int(bounds.searchsorted(start, "right")) - 1
        last_index = int(bounds.searchsorted(end)) - 1
        # Only the phones at the two edges can extend beyond the span.
        excluded = {
            index
            for index, reference_length in ((first_index, first_length), (last_index, last_length))
            if 2 * (min(bounds[index + 1], end) - max(bounds[index], start))
            < min(bounds[index + 1] - bounds[index], reference_length)
        }
        selected += [symbols[index] for index in range(first_index, last_index + 1) if index not in excluded]
    return selected
