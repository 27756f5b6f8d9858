"""Runs a pretrained encoder on a stream of utterances, and interpolates its states to the feature frames."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from sslkd.data.datadir import DataDir
from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError, prefix_errors
from sslkd.models.frontends.windows import Utterance, WindowEncoder, encode_waveforms, load_waveforms

_LENGTH_TOLERANCE_SECONDS = 0.1


def _interpolate_states(
    encoder: WindowEncoder, states: np.ndarray, frame_count: int, timing: FrameTiming
) -> np.ndarray:
    """Linearly interpolate `states` [step, layer, unit] at the centres of the feature frames."""
    step_seconds = encoder.hop_length / encoder.sample_rate
    audio_seconds, feature_seconds = len(states) * step_seconds, frame_count * timing.shift
    if abs(audio_seconds - feature_seconds) > _LENGTH_TOLERANCE_SECONDS + 2 * timing.first_centre:
        raise UserError(f"has {audio_seconds:.2f} s of audio, but {feature_seconds:.2f} s of features; recompute them")
    positions = (timing.first_centre + np.arange(frame_count) * timing.shift - encoder.first_centre) / step_seconds
    positions = positions.clip(0, len(states) - 1)
    left_steps = positions.astype(int)
    right_weights = (positions - left_steps).astype(np.float32)[:, None, None]
    right_steps = np.minimum(left_steps + 1, len(states) - 1)
    return states[left_steps] * (1 - right_weights) + states[right_steps] * right_weights


def compute_encoder_states(
    encoder: WindowEncoder, utterances: Iterable[Utterance], audio_directory: Path, timing: FrameTiming, group_size: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each utterance's key, features [frame, dimension] and encoder states [frame, layer, unit]."""
    pending_feats: deque[np.ndarray] = deque()

    def iterate_keys() -> Iterator[str]:
        for key, feats in utterances:
            pending_feats.append(feats)
            yield key

    waveforms = load_waveforms(DataDir(audio_directory), iterate_keys(), encoder.sample_rate)
    for key, states in encode_waveforms(encoder, waveforms, True, group_size):
        feats = pending_feats.popleft()
        with prefix_errors(f"{audio_directory / 'wav.scp'}: '{key}'"):
            states = _interpolate_states(encoder, states, len(feats), timing)
        yield key, feats, states


def concatenate_states_and_features(feats: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return network inputs [frame, layer * unit + dimension]: the flattened `states`, followed by `feats`."""
    return np.hstack([states.reshape(len(feats), -1), feats], dtype=np.float32) if len(feats) else feats
