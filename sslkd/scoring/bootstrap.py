"""Bootstrap confidence intervals over speakers, because one speaker's frames and words are not independent."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sslkd.data.datadir import DataDir

# For each speaker: the numerator (correct frames, or errors) and the denominator of a rate.
SpeakerCounts = Mapping[str, Sequence[int]]

_RESAMPLE_COUNT = 2000


def sum_by_speaker(utterances: Mapping[str, tuple[int, int]], directory: Path) -> SpeakerCounts:
    """Sum the counts of `utterances` by their speaker in `directory`; one without a speaker is a separate group."""
    return sum_by_group(utterances, DataDir(directory).speakers if (directory / "utt2spk").exists() else {})


def sum_by_group(utterances: Mapping[str, tuple[int, int]], groups: Mapping[str, str]) -> SpeakerCounts:
    """Sum the (count, total) pairs of `utterances` by group, and omit groups whose total is 0."""
    totals: dict[str, list[int]] = {}
    for key, (count, total) in utterances.items():
        pair = totals.setdefault(groups.get(key, key), [0, 0])
        pair[0] += count
        pair[1] += total
    return {name: pair for name, pair in sorted(totals.items()) if pair[1]}


def compute_bootstrap_interval(
    counts: SpeakerCounts, baseline_counts: SpeakerCounts | None = None
) -> tuple[float, float] | None:
    """Return the 95% interval of the rate in per cent, or of its paired difference from `baseline_counts`.

    The result is None for a single speaker, and if the two have different speakers.
    """
    speakers = sorted(counts)
    if len(speakers) < 2 or (baseline_counts and sorted(baseline_counts) != speakers):
        return None
    probabilities = np.full(len(speakers), 1 / len(speakers))
    weights = np.random.default_rng(0).multinomial(len(speakers), probabilities, _RESAMPLE_COUNT)

    def compute_rates(speaker_counts: SpeakerCounts) -> np.ndarray:
        sums = weights @ np.array([speaker_counts[speaker] for speaker in speakers])
        return 100 * sums[:, 0] / sums[:, 1]

    rates = compute_rates(counts) - (compute_rates(baseline_counts) if baseline_counts else 0)
    low, high = np.percentile(rates, [2.5, 97.5])
    return round(float(low), 3), round(float(high), 3)
