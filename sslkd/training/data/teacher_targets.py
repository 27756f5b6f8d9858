"""A CTC teacher's posteriors and hidden states, read from disk and resampled to a student's steps."""

from typing import Any, NamedTuple

import numpy as np

from sslkd.data.ctc_units import BLANK
from sslkd.data.labels import FrameTiming
from sslkd.data.posteriors import PosteriorReader
from sslkd.errors import UserError
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.training.data.corpus import Corpus, Sources, Span
from sslkd.training.options import TrainSettings

_MAX_DURATION_MISMATCH_SECONDS = 0.2
_STATE_COLUMNS = 256


class StreamTargets(NamedTuple):
    """The targets of a stream of utterances, as arrays or tensors. A field is None if no utterance has that kind."""

    step_counts: Any
    """[utterance], with the pause after each."""
    weights: Any
    """[utterance]"""
    soft_steps: Any = None
    soft: Any = None
    """[index into soft_steps, class]: probabilities."""
    state_steps: Any = None
    states: Any = None
    """[index into state_steps, dimension], with a mean of 0 in each utterance."""


def pool_spikes(probabilities: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `steps` [frame], and a distribution for each from its `probabilities` [frame, class].

    A mean would halve a spike that shares its step with a blank, so units take the maximum, and the blank the minimum.
    """
    distinct_steps, offsets = np.unique(steps, return_index=True)
    pooled = np.maximum.reduceat(probabilities, offsets)
    pooled[:, BLANK] = np.minimum.reduceat(probabilities[:, BLANK], offsets)
    return distinct_steps, pooled / pooled.sum(axis=1, keepdims=True)


class TeacherTargets:
    """An utterance that a table lacks has no targets of that kind."""

    def __init__(self, sources: Sources, corpus: Corpus, settings: TrainSettings) -> None:
        self._settings, self._frame_shift, self._class_count = settings, corpus.timing.shift, len(corpus.classes)
        self._posteriors, self._states = None, None
        if sources.posteriors and settings.soft_weight:
            self._posteriors = PosteriorReader(sources.posteriors, sources.foreign, {"the units": corpus.classes})
        if sources.states and settings.state_weight:
            self._states = Table(sources.states, MATRIX)
        self.tables = [table for table in (self._posteriors and self._posteriors.table, self._states) if table]
        for table in self.tables:
            if not any(span.key in table for span in corpus.spans):
                raise UserError(f"{table.name} and {corpus.feats.name} have no transcribed utterance in common")

    def read_soft_targets(self, span: Span, tempo: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Return step indices and their delayed target probabilities [index, class], for the utterance at `tempo`."""
        if not self._posteriors or span.key not in self._posteriors.table:
            return None
        probabilities = np.exp(self._posteriors.read(span.key).to_dense(self._class_count))
        times = self._compute_times(self._posteriors.table, span, len(probabilities)) / tempo
        return pool_spikes(probabilities, self._convert_to_steps(times + self._settings.soft_delay))

    def read_state_targets(self, span: Span, tempo: float, phase: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return step indices and their mean states [index, column], for the utterance at `tempo`.

        Of wide states, `phase` selects evenly spaced columns, which estimate the loss of all at a part of the cost.
        """
        if not self._states or span.key not in self._states:
            return None
        states = self._states[span.key]
        stride = max(1, states.shape[1] // _STATE_COLUMNS)
        states = states[:, phase % stride :: stride]
        steps = self._convert_to_steps(self._compute_times(self._states, span, len(states)) / tempo)
        steps, offsets, counts = np.unique(steps, return_index=True, return_counts=True)
        means = (states[offsets] + states[offsets + counts - 1]).astype(np.float32) / 2
        # An utterance's mean state describes its speaker and channel, which the student should ignore.
        return steps, means - means.mean(axis=0)

    def _compute_times(self, table: Table, span: Span, row_count: int) -> np.ndarray:
        """Return the centre of each row, in seconds."""
        shift, duration = FrameTiming.from_description(table.description).shift, span.frame_count * self._frame_shift
        if not row_count or abs(row_count * shift - duration) > _MAX_DURATION_MISMATCH_SECONDS:
            problem = f"'{span.key}' lasts {row_count * shift:.2f} s, and its features {duration:.2f} s"
            raise UserError(f"{table.name}: {problem}; compute both from the same audio")
        return (np.arange(row_count) + 0.5) * shift

    def _convert_to_steps(self, times: np.ndarray) -> np.ndarray:
        return (times / (self._frame_shift * self._settings.subsampling)).astype(np.int64)
