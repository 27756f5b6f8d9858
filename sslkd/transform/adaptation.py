"""Speaker adaptation of a feature table without labels (adapt-feats): a teacher's best classes stand in for them."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from sslkd.data.labels import check_lengths
from sslkd.data.posteriors import PosteriorReader
from sslkd.errors import UserError, prefix_errors
from sslkd.features.tables import require_uniform_dimension, write_features
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from sslkd.transform.fmllr import FmllrEstimator, expand_transform
from sslkd.transform.options import MAX_ADAPTED_COEFFICIENTS

# More frames would not change a speaker's transform, and more speakers would not change the Gaussians.
_MAX_SPEAKER_FRAMES, _MAX_TRAINING_SPEAKERS = 30_000, 500
# The Gaussians are estimated again from adapted statistics, so that they do not model the speakers' differences.
_TRAINING_PASSES = 2


class _SpeakerAdapter:
    def __init__(
        self, feats: Table[np.ndarray], posteriors: PosteriorReader, get_speaker: Callable[[str], str]
    ) -> None:
        posteriors.check_frame_level()
        self._feats, self._posteriors, self._class_count = feats, posteriors, len(posteriors.resolve_classes())
        self.keys_by_speaker = defaultdict[str, list[str]](list)
        for key in feats.locations:
            self.keys_by_speaker[get_speaker(key)].append(key)
        layout = feats.description.get("layout", {})
        if layout.get("splice") or "transform" in layout:
            raise UserError(f"{feats.name}: is spliced or transformed; adapt the features before that")
        self.block_count = 1 + layout.get("deltas", 0)
        self._dimension = next((feats[key].shape[1] for key in feats.locations if len(feats[key])), 0)
        if not 0 < (size := self._dimension // self.block_count) <= MAX_ADAPTED_COEFFICIENTS:
            raise UserError(f"{feats.name}: has {size} static coefficients; expected 1 to {MAX_ADAPTED_COEFFICIENTS}")

    def accumulate_statistics(self, speaker: str) -> np.ndarray:
        """Return statistics [class, 1 + dimension, 1 + dimension], with each frame weighted by its best posterior."""
        keys, rows, labels = self.keys_by_speaker[speaker], [np.zeros((0, 1 + self._dimension))], [np.zeros(0, int)]
        remaining_frames = _MAX_SPEAKER_FRAMES
        for index in np.random.default_rng(0).permutation(len(keys)):
            feats, posteriors = self._feats[keys[index]], self._posteriors.read(keys[index])
            with prefix_errors(f"{self._posteriors.name}: '{keys[index]}'"):
                check_lengths(len(posteriors.log_probs), len(feats), "rows of posteriors")
            frame_count = min(len(feats), len(posteriors.log_probs), remaining_frames)
            if frame_count and feats.shape[1] == self._dimension:  # writing reports another dimension
                root_weights = np.exp(posteriors.log_probs[:frame_count].max(axis=1, keepdims=True) / 2)
                rows.append(np.column_stack([root_weights, feats[:frame_count] * root_weights]))
                labels.append(posteriors.get_best_classes()[:frame_count])
            if not (remaining_frames := remaining_frames - frame_count):
                break
        all_rows, all_labels = np.concatenate(rows), np.concatenate(labels)
        sums = np.zeros((self._class_count, 1 + self._dimension, 1 + self._dimension))
        for label in np.unique(all_labels):
            class_rows = all_rows[all_labels == label]
            sums[label] = class_rows.T @ class_rows
        return sums

    def train_estimator(self) -> FmllrEstimator:
        """Return Gaussians that are trained on the adapted frames of a sample of the speakers."""
        speakers, estimator = list(self.keys_by_speaker), None
        for _ in range(_TRAINING_PASSES):
            total = np.zeros(())
            for speaker in speakers[:: 1 + len(speakers) // _MAX_TRAINING_SPEAKERS]:
                sums = self.accumulate_statistics(speaker)
                if estimator:
                    transform = expand_transform(estimator.estimate_transform(sums), self.block_count)
                    sums = transform @ sums @ transform.T
                total = total + sums
            estimator = FmllrEstimator(total, self.block_count)
        assert estimator
        return estimator


def write_adapted_features(
    feats_rspecifier: str, posteriors: PosteriorReader, get_speaker: Callable[[str], str], wspecifier: str
) -> None:
    """Write each utterance under its speaker's transform.

    The description is unchanged: the output is that of an average speaker, so the same networks read both tables.
    """
    table = Table(feats_rspecifier, MATRIX)
    adapter = _SpeakerAdapter(table, posteriors, get_speaker)
    estimator = adapter.train_estimator()
    transforms = {
        speaker: estimator.estimate_transform(adapter.accumulate_statistics(speaker)).astype(np.float32)
        for speaker in adapter.keys_by_speaker
    }

    def adapt_utterances() -> Iterator[tuple[str, np.ndarray]]:
        for key, feats in require_uniform_dimension(((key, table[key]) for key in table.locations), table.name):
            transform = transforms[get_speaker(key)]
            adapted = (feats.reshape(-1, len(transform)) @ transform[:, 1:].T).reshape(feats.shape)
            adapted[:, : len(transform)] += transform[:, 0]
            yield key, adapted

    write_features(adapt_utterances(), wspecifier, dict(table.description))
