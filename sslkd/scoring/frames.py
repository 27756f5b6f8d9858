"""Frame accuracy, on classes that may be folded."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sslkd.data.classes import MAX_CLASSES, ClassTable, ScoreMap
from sslkd.data.labels import NO_LABEL, match_label_length
from sslkd.data.posteriors import PosteriorReader
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.io.tables import Table

log = logging.getLogger(__name__)


class FrameCounts:
    """Counts of correct and of scored frames (or segments), in total and by utterance."""

    def __init__(self, num_classes: int, groups: Sequence[int] | None = None, unit: str = "FRAME") -> None:
        """`groups` gives the folded class of each class; frames whose label is in group -1 are not scored."""
        self._groups = np.append(np.arange(num_classes) if groups is None else groups, NO_LABEL)
        self._unit = unit
        self.correct_count = self.scored_count = self.adjusted_count = 0
        self.counts_by_utterance: dict[str, tuple[int, int]] = {}

    def add_utterance(self, key: str, predictions: np.ndarray, labels: np.ndarray) -> None:
        """Add the counts of one utterance, from its `predictions` and `labels`, each with shape [frame]."""
        self.adjusted_count += len(labels) != len(predictions)
        labels = match_label_length(labels, len(predictions), len(self._groups) - 1, "posteriors")
        reference = self._groups[labels]
        is_scored = reference != NO_LABEL
        correct, total = int((self._groups[predictions] == reference)[is_scored].sum()), int(is_scored.sum())
        self.counts_by_utterance[key] = correct, total
        self.correct_count += correct
        self.scored_count += total

    @property
    def accuracy(self) -> float:
        """The accuracy, in per cent."""
        return 100 * self.correct_count / self.scored_count

    def __str__(self) -> str:
        return f"%{self._unit}_ACCURACY {self.accuracy:.2f} [ {self.correct_count} / {self.scored_count} ]"


def score_frames(posteriors: PosteriorReader, ali: Table[np.ndarray], score_map: Path | None = None) -> FrameCounts:
    """Compare each frame's most probable class with its label after folding; all of `ali` needs posteriors."""
    posteriors.check_frame_level()
    counts, scored_keys = None, set()
    for key, rows in posteriors:
        if key not in ali:
            continue
        if counts is None:
            classes = posteriors.classes or ClassTable.from_count(MAX_CLASSES)
            groups = ScoreMap(score_map, classes).group_indices if score_map else None
            counts = FrameCounts(len(classes), groups, "SEGMENT" if posteriors.has_segments else "FRAME")
        labels = posteriors.read_row_labels(ali, key, len(rows.log_probs)) if posteriors.has_segments else ali[key]
        with prefix_errors(f"{ali.name}: '{key}'"):
            counts.add_utterance(key, rows.get_best_classes(), labels)
        scored_keys.add(key)
    if missing_keys := [key for key in ali.locations if key not in scored_keys]:
        if not (scored_keys and posteriors.table.specifier.permissive):
            hint = "to score the rest, read it with the p option (scp,p:...)"
            examples = format_truncated_list(missing_keys)
            raise UserError(f"{posteriors.name}: has no posteriors for {examples} of {ali.name}; {hint}")
        log.warning("%d of %d utterances have no posteriors, and are not scored", len(missing_keys), len(ali.locations))
    if counts is None or not counts.scored_count:
        raise UserError(f"{ali.name}: no frame has a label to score")
    if counts.adjusted_count:
        log.info("%d alignments were trimmed or padded by 1 or 2 frames", counts.adjusted_count)
    return counts
