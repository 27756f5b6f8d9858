"""MFCC and mel filterbank extraction from one waveform, numerically matching Kaldi."""

import math
import zlib
from functools import cache

import numpy as np

from sslkd.errors import UserError
from sslkd.features.options import FbankOptions, MfccOptions, SpectrumOptions
from sslkd.io.audio import Waveform

_EPSILON = np.finfo(np.float32).eps
# Small enough that a block's windows and spectra stay in the CPU cache.
_FRAMES_PER_BLOCK = 384
_DITHER_TABLE_SAMPLES = 1 << 19
# In elements. With a buffer longer than a window, NumPy copies the strided windows into it before each operation.
_UFUNC_BUFFER_SIZE = 128


def _convert_hz_to_mel(frequency: np.ndarray | float) -> np.ndarray:
    return 1127.0 * np.log1p(np.asarray(frequency) / 700.0)


def _compute_window_function(options: SpectrumOptions) -> np.ndarray:
    angle = np.linspace(0, 2 * np.pi, options.window_size)
    hanning = 0.5 - 0.5 * np.cos(angle)
    blackman_coeff = options.blackman_coeff
    return {
        "povey": hanning**0.85,
        "hamming": 0.54 - 0.46 * np.cos(angle),
        "hanning": hanning,
        "rectangular": np.ones_like(angle),
        "sine": np.sin(angle / 2),
        "blackman": blackman_coeff - 0.5 * np.cos(angle) + (0.5 - blackman_coeff) * np.cos(2 * angle),
    }[options.window_type]


def _apply_vtln_warp(mel_edges: np.ndarray, options: SpectrumOptions) -> np.ndarray:
    """Apply Kaldi's piecewise linear VTLN warp, which is defined in Hz, to `mel_edges`."""
    low_freq, high_freq, warp_factor = options.low_freq, options.max_frequency, options.vtln_warp
    vtln_high = options.vtln_high + (options.sample_frequency / 2 if options.vtln_high < 0 else 0)
    low_cutoff = options.vtln_low * max(1, warp_factor)
    high_cutoff = vtln_high * min(1, warp_factor)
    if not low_freq < options.vtln_low <= low_cutoff < high_cutoff <= vtln_high < high_freq:
        raise UserError(
            f"vtln-low and vtln-high ({options.vtln_low:g} and {vtln_high:g} Hz) must lie between low-freq and "
            f"high-freq ({low_freq:g} and {high_freq:g} Hz), and remain in order at vtln-warp {warp_factor:g}"
        )
    frequencies = 700.0 * np.expm1(mel_edges / 1127.0)
    knots = [low_freq, low_cutoff, high_cutoff, high_freq]
    warped_knots = [low_freq, low_cutoff / warp_factor, high_cutoff / warp_factor, high_freq]
    return _convert_hz_to_mel(np.interp(frequencies, knots, warped_knots))


def _compute_mel_filterbank(options: SpectrumOptions, fft_size: int) -> np.ndarray:
    """Return the triangular filters [FFT bin, mel bin]."""
    mel_low, mel_high = _convert_hz_to_mel(options.low_freq), _convert_hz_to_mel(options.max_frequency)
    mel_edges = np.linspace(mel_low, mel_high, options.num_mel_bins + 2)
    if options.vtln_warp != 1:
        mel_edges = _apply_vtln_warp(mel_edges, options)
    fft_mels = _convert_hz_to_mel(np.arange(fft_size // 2 + 1) * options.sample_frequency / fft_size)[:, None]
    left, centre, right = mel_edges[:-2], mel_edges[1:-1], mel_edges[2:]
    rising_slopes = (fft_mels - left) / (centre - left)
    falling_slopes = (right - fft_mels) / (right - centre)
    filters = np.maximum(0, np.minimum(rising_slopes, falling_slopes))
    # Kaldi omits the Nyquist bin.
    filters[fft_size // 2] = 0
    if not filters.any(axis=0).all():
        raise UserError(
            f"{options.num_mel_bins} mel bins are too many for a {fft_size}-point FFT, so some filters would be empty; "
            "lower num-mel-bins"
        )
    return filters


def _compute_liftered_dct(options: MfccOptions) -> np.ndarray:
    """Return the orthonormal DCT-II matrix [mel bin, cepstral coefficient], with liftering applied."""
    bin_count = options.num_mel_bins
    angles = np.pi / bin_count * np.outer(np.arange(bin_count) + 0.5, np.arange(options.num_ceps))
    transform = math.sqrt(2 / bin_count) * np.cos(angles)
    transform[:, 0] = math.sqrt(1 / bin_count)
    if lifter := options.cepstral_lifter:
        transform *= 1 + 0.5 * lifter * np.sin(np.pi * np.arange(options.num_ceps) / lifter)
    if options.htk_compat:
        transform[:, 0] *= math.sqrt(2)
    return transform


@cache
def _get_dither_table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_DITHER_TABLE_SAMPLES, np.float32)


def resample_audio(samples: np.ndarray, sample_rate: int, target_sample_rate: int) -> np.ndarray:
    """Resample `samples` from `sample_rate` to `target_sample_rate`, in Hz, with Kaldi's low-pass filter.

    That is a Hann-windowed sinc with six zero crossings on each side, cut off at 99% of the lower Nyquist frequency.
    """
    from scipy.signal import resample_poly

    common_rate = math.lcm(sample_rate, target_sample_rate)
    cutoff = 0.99 * min(sample_rate, target_sample_rate) / 2
    half_width_seconds = 6 / (2 * cutoff)
    half_width_samples = int(half_width_seconds * common_rate)
    times = np.arange(-half_width_samples, half_width_samples + 1) / common_rate
    hann_window = 0.5 * (1 + np.cos(np.pi * times / half_width_seconds))
    taps = hann_window * np.sinc(2 * cutoff * times) * 2 * cutoff / common_rate
    up, down = common_rate // sample_rate, common_rate // target_sample_rate
    return resample_poly(samples.astype(np.float32), up, down, window=taps.astype(np.float32))


class FeatureExtractor:
    """Computes MFCCs or mel filterbank features, according to the type of `options`."""

    def __init__(self, options: SpectrumOptions) -> None:
        self.options = options
        window_size = options.window_size
        self._fft_size = 1 << (window_size - 1).bit_length() if options.round_to_power_of_two else window_size
        self._window_function = _compute_window_function(options).astype(np.float32)
        self._use_power = not isinstance(options, FbankOptions) or options.use_power
        # The filters undo the FFT's scaling by 1 / fft_size, which is exact for a power of two.
        scale = self._fft_size ** (2 if self._use_power else 1)
        self._mel_filterbank = (scale * _compute_mel_filterbank(options, self._fft_size)).astype(np.float32)
        self._dct = _compute_liftered_dct(options).astype(np.float32) if isinstance(options, MfccOptions) else None

    def __call__(self, waveform: Waveform, key: str = "") -> np.ndarray:
        """Compute the features [frame, dimension] of `waveform`. The utterance id `key` seeds the dither."""
        options = self.options
        window_size, window_shift = options.window_size, options.window_shift
        samples = self._match_sample_rate(waveform)
        if options.snip_edges:
            frame_count = max(0, 1 + (len(samples) - window_size) // window_shift)
        else:
            frame_count = (len(samples) + window_shift // 2) // window_shift
        if not frame_count:
            return np.zeros((0, 0), np.float32)
        if not options.snip_edges:
            # Negative if the shift exceeds the window size, in which case samples are dropped instead.
            left_padding = window_size // 2 - window_shift // 2
            samples = np.pad(samples, (max(left_padding, 0), window_size + window_shift), "symmetric")
            samples = samples[max(-left_padding, 0) :]
        seed = zlib.crc32(key.encode())
        block_frames = max(1, min(_FRAMES_PER_BLOCK, _DITHER_TABLE_SAMPLES // 2 // max(window_size, window_shift)))
        blocks = []
        with np.errstate():  # restores the buffer size
            np.setbufsize(_UFUNC_BUFFER_SIZE)
            for first_frame in range(0, frame_count, block_frames):
                last_frame = min(first_frame + block_frames, frame_count) - 1
                block_samples = samples[first_frame * window_shift : last_frame * window_shift + window_size]
                blocks.append(self._compute_block(block_samples, seed + 104729 * first_frame))
        feats = np.concatenate(blocks)
        return feats - feats.mean(axis=0, dtype=np.float64).astype(np.float32) if options.subtract_mean else feats

    def compute_linear_maps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the maps from a window to its complex spectrum [sample, FFT bin], and on to mel [FFT bin, mel bin]."""
        size, preemphasis = self.options.window_size, self.options.preemphasis_coefficient
        impulses = np.eye(size) - self.options.remove_dc_offset / size
        impulses -= preemphasis * impulses[:, np.maximum(np.arange(size) - 1, 0)]
        return np.fft.rfft(impulses * self._window_function, self._fft_size, norm="forward"), self._mel_filterbank

    def _match_sample_rate(self, waveform: Waveform) -> np.ndarray:
        samples, sample_rate = waveform
        target_sample_rate = round(self.options.sample_frequency)
        if sample_rate == target_sample_rate:
            return samples
        is_downsampling = sample_rate > target_sample_rate
        if not (self.options.allow_downsample if is_downsampling else self.options.allow_upsample):
            option = "allow-downsample" if is_downsampling else "allow-upsample"
            raise UserError(
                f"has sample rate {sample_rate} Hz, but sample-frequency is {target_sample_rate} Hz; "
                f"change sample-frequency, or set {option}"
            )
        return resample_audio(samples, sample_rate, target_sample_rate)

    def _compute_block(self, samples: np.ndarray, seed: int) -> np.ndarray:
        """Compute the features [frame, dimension] of every complete window in `samples`."""
        options = self.options
        window_size, window_shift = options.window_size, options.window_shift
        preemphasis = np.float32(options.preemphasis_coefficient)
        signal = samples.astype(np.float32)
        if options.dither:
            offset = seed % (_DITHER_TABLE_SAMPLES - len(signal) + 1)
            signal += np.float32(options.dither) * _get_dither_table()[offset : offset + len(signal)]

        frame_count = 1 + (len(signal) - window_size) // window_shift
        shape, strides = (frame_count, window_size), (signal.itemsize * window_shift, signal.itemsize)
        raw_windows = np.ndarray(shape, np.float32, signal, strides=strides)
        if options.remove_dc_offset:
            dc_offsets = np.einsum("ij->i", raw_windows)[:, None] / window_size
        else:
            dc_offsets = np.zeros((frame_count, 1), np.float32)
        # Windows overlap, so pre-emphasis is cheaper on the signal. Only each window's first sample then differs.
        emphasised = signal.copy()
        emphasised[1:] -= preemphasis * signal[:-1]
        emphasised_windows = np.ndarray(shape, np.float32, emphasised, strides=strides)
        padded_windows = np.zeros((frame_count, self._fft_size), np.float32)
        windows = padded_windows[:, :window_size]
        np.subtract(emphasised_windows, (1 - preemphasis) * dc_offsets, out=windows)
        windows[:, :1] = (1 - preemphasis) * (raw_windows[:, :1] - dc_offsets)
        windows *= self._window_function

        log_energy = None
        if options.use_energy:
            energy_windows = raw_windows - dc_offsets if options.raw_energy else windows
            energy_floor = max(_EPSILON, np.float32(options.energy_floor))
            log_energy = np.log(np.maximum(np.vecdot(energy_windows, energy_windows), energy_floor))
        # With the default norm, NumPy transforms float32 input in double precision, which takes twice as long.
        spectrum = np.abs(np.fft.rfft(padded_windows, norm="forward"))
        if self._use_power:
            spectrum *= spectrum
        feats = spectrum @ self._mel_filterbank
        if not isinstance(options, FbankOptions) or options.use_log_fbank:
            feats = np.log(np.maximum(feats, _EPSILON))
        if self._dct is not None:
            feats = feats @ self._dct
            if log_energy is not None:
                feats[:, 0] = log_energy
        elif log_energy is not None:
            feats = np.column_stack([log_energy, feats])
        # HTK stores the energy or C0 in the last column.
        is_energy_last = options.htk_compat and (self._dct is not None or log_energy is not None)
        return np.roll(feats, -1, axis=1) if is_energy_last else feats
