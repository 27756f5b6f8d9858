"""Augmentation of log-mel features [frame, bin]. Sources add, and rooms filter, in the power domain."""

import math

import numpy as np

from sslkd.features.options import FbankOptions
from sslkd.features.spectral import FeatureExtractor
from sslkd.io.audio import Waveform
from sslkd.models.causal_weights import MAX_LOG_ENERGY
from sslkd.training.options import TrainSettings

_NEPERS_PER_DB = math.log(10) / 10
_MIN_ENERGY = np.finfo(np.float32).eps
_NOISE_TABLE_SECONDS = 20
_NOISE_SNR_DB, _BABBLE_SNR_DB = (8, 35), (13, 30)
_REVERBERATION_SECONDS, _REVERBERATION_GAIN_DB = (0.15, 0.8), (-15, 0)
_GAIN_DEVIATION_DB = 4
_DIGITAL_SILENCE_PROBABILITY = 0.15
_CURVE_ORDER, _MAX_MASK_FRACTION = 5, 0.15


class LogMelAugmenter:
    """Each method takes its random values from `random`, so threads can share an instance."""

    def __init__(self, settings: TrainSettings, options: FbankOptions) -> None:
        self._settings, self._frame_shift, self._bin_count = settings, options.timing["shift"], options.num_mel_bins
        self._axis = np.linspace(0, 1, options.num_mel_bins)
        orders = np.arange(1, _CURVE_ORDER + 1)[:, None]
        self._curve_basis = np.cos(np.pi * orders * self._axis) / orders
        # The features of white noise have the true fluctuations of each bin, and their correlations.
        sample_rate = round(options.sample_frequency)
        samples = 1000 * np.random.default_rng(0).standard_normal(_NOISE_TABLE_SECONDS * sample_rate, np.float32)
        energies = np.exp(FeatureExtractor(options)(Waveform(samples, sample_rate)))
        self._noise_table = energies / energies.mean(axis=0)

    def augment_speech(
        self, feats: np.ndarray, pause_frames: int, other_feats: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Return `feats` and then a pause, as another speaker in another room. `other_feats` supply the babble."""
        settings = self._settings
        speech = np.exp(np.clip(self._warp_frequencies(feats, random), -MAX_LOG_ENERGY, MAX_LOG_ENERGY / 2))
        spectrum = speech.mean(axis=0)
        energies = np.concatenate([speech, self._make_pause(speech, pause_frames, random)])
        if random.random() < settings.babble:
            # Reversed speech has no words that the network could learn to ignore.
            babble = np.exp(other_feats[::-1] - other_feats.max())
            babble = np.sum([_draw_rows(babble, len(energies), random) for _ in range(random.integers(2, 5))], axis=0)
            energies += _scale_to_snr(babble, spectrum, random.uniform(*_BABBLE_SNR_DB))
        if random.random() < settings.reverberation:
            energies += self._compute_reverberation(energies, random)
        if random.random() < settings.background_noise:
            noise = self._make_noise(len(energies), random) * (spectrum / spectrum.max()) ** random.uniform(0, 1)
            energies += _scale_to_snr(noise, spectrum, random.uniform(*_NOISE_SNR_DB))
        self._mask_energies(energies, len(speech), random)
        gain_db = self._draw_curve(settings.equalization, random) + _GAIN_DEVIATION_DB * random.standard_normal()
        return np.log(np.maximum(energies * _convert_db_to_ratio(gain_db), _MIN_ENERGY))

    def make_non_speech(self, frame_count: int, other_feats: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return the features of digital silence, or of noise up to as loud as `other_feats`."""
        if random.random() < _DIGITAL_SILENCE_PROBABILITY:
            return np.full((frame_count, self._bin_count), np.log(_MIN_ENERGY))
        spectrum = np.exp(np.minimum(other_feats, MAX_LOG_ENERGY / 2)).mean(axis=0)
        # Pre-emphasis and the widths of the filters tilt white noise by 45 dB, and leave brown noise nearly flat.
        noise = self._make_noise(frame_count, random) * _convert_db_to_ratio(random.uniform(-15, 45) * self._axis)
        return np.log(np.maximum(_scale_to_snr(noise, spectrum, random.uniform(-5, 40)), _MIN_ENERGY))

    def _warp_frequencies(self, feats: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Scaling shifts the mel axis in proportion to f / (f + 700 Hz). A sine varies the formants' ratios."""
        scaling, bending = random.uniform(-self._settings.warp, self._settings.warp, 2)
        shifts = scaling * np.expm1(-2.5 * self._axis) / np.expm1(-1.25) + 0.3 * bending * np.sin(
            2 * np.pi * self._axis
        )
        positions = np.clip(self._axis + shifts, 0, 1) * (self._bin_count - 1)
        return feats @ np.maximum(0, 1 - abs(np.arange(self._bin_count)[:, None] - positions)).astype(np.float32)

    def _make_pause(self, speech: np.ndarray, frame_count: int, random: np.random.Generator) -> np.ndarray:
        if random.random() < _DIGITAL_SILENCE_PROBABILITY:
            return np.zeros((frame_count, self._bin_count), np.float32)
        quiet_frames = speech[np.argsort(speech.sum(axis=1))[: 1 + len(speech) // 20]]
        return _draw_rows(self._noise_table, frame_count, random) * quiet_frames.mean(axis=0)

    def _compute_reverberation(self, energies: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return a diffuse tail, which decays by 60 dB in the reverberation time."""
        decay = 1e-6 ** (self._frame_shift / random.uniform(*_REVERBERATION_SECONDS))
        gain = _convert_db_to_ratio(random.uniform(*_REVERBERATION_GAIN_DB))
        return gain * _apply_decay(energies, decay) * _draw_rows(self._noise_table, len(energies), random)

    def _make_noise(self, frame_count: int, random: np.random.Generator) -> np.ndarray:
        """Return the energies of coloured noise, which may have a varying level, impacts and tones."""
        levels = np.tile(_convert_db_to_ratio(self._draw_curve(8, random)), (frame_count, 1))
        if random.random() < 0.4:
            knots = np.arange(frame_count) * self._frame_shift * math.exp(random.uniform(-1, 2.5))
            envelope_db = random.uniform(1, 8) * random.standard_normal(int(knots[-1]) + 2)
            levels *= _convert_db_to_ratio(np.interp(knots, np.arange(len(envelope_db)), envelope_db))[:, None]
        if random.random() < 0.25:
            onsets = random.random((frame_count, 1)) < self._frame_shift * random.uniform(0.3, 4)
            spectrum = _convert_db_to_ratio(self._draw_curve(8, random) + random.uniform(15, 45))
            levels += _apply_decay(onsets, random.uniform(0, 0.8)) * spectrum
        noise = levels * _draw_rows(self._noise_table, frame_count, random)
        if random.random() < 0.25:
            note_indices = np.cumsum(random.random(frame_count) < self._frame_shift * random.choice([0, 1, 4]))
            peaks = random.random((note_indices[-1] + 1, 1, random.integers(1, 6))) * self._bin_count
            tones = np.exp(-2 * (np.arange(self._bin_count)[:, None] - peaks) ** 2).sum(axis=2)
            noise += tones[note_indices] * noise.mean() * _convert_db_to_ratio(random.uniform(5, 40))
        return noise

    def _mask_energies(self, energies: np.ndarray, speech_frames: int, random: np.random.Generator) -> None:
        """Replace bands and intervals by each bin's mean magnitude, in place (SpecAugment)."""
        settings, fill = self._settings, np.sqrt(energies[:speech_frames]).mean(axis=0) ** 2
        max_width = max(1, round(_MAX_MASK_FRACTION * self._bin_count))
        for band in _draw_intervals(self._bin_count, settings.channel_mask, max_width, random):
            energies[:speech_frames, band] = fill[band]
        max_frames = settings.time_mask_steps * settings.subsampling
        for interval in _draw_intervals(speech_frames, settings.time_mask, max_frames, random):
            energies[interval] = fill

    def _draw_curve(self, deviation_db: float, random: np.random.Generator) -> np.ndarray:
        """Return a smooth frequency response [bin] in dB. Its largest component is a tilt."""
        return deviation_db * random.standard_normal(_CURVE_ORDER) @ self._curve_basis


def _convert_db_to_ratio(decibels: np.ndarray | float) -> np.ndarray:
    return np.exp(_NEPERS_PER_DB * np.asarray(decibels, np.float32))


def _scale_to_snr(noise: np.ndarray, speech_spectrum: np.ndarray, snr_db: float) -> np.ndarray:
    return noise * (speech_spectrum.mean() / max(noise.mean(), _MIN_ENERGY) * _convert_db_to_ratio(-snr_db))


def _apply_decay(energies: np.ndarray, decay: float) -> np.ndarray:
    """Spread each frame's energy over the later frames, by a factor of `decay` a frame."""
    from scipy.signal import lfilter  # slow to import, and every run of the trainer imports this module

    return lfilter([0, 1 - decay], [1, -decay], energies, axis=0).astype(np.float32)


def _draw_rows(table: np.ndarray, row_count: int, random: np.random.Generator) -> np.ndarray:
    """Return consecutive rows of `table` from a random offset, wrapping around."""
    return table[(random.integers(len(table)) + np.arange(row_count)) % len(table)]


def _draw_intervals(size: int, fraction: float, max_width: int, random: np.random.Generator) -> list[slice]:
    """Return intervals whose expected total width is `fraction` of `size`."""
    count = int(fraction * size / ((1 + max_width) / 2) + random.random())
    widths = random.integers(1, min(max_width, size) + 1, count)
    return [
        slice(start, start + width) for start, width in zip(random.integers(size - widths + 1), widths, strict=True)
    ]
