"""A causal-conv model on live audio, in blocks of a few steps. Importing this module does not import PyTorch."""

import numpy as np

from sslkd.features.online import check_samples
from sslkd.features.spectral import FeatureExtractor
from sslkd.inference.causal_kernels import (
    BLOCK_STEPS,
    apply_block,
    apply_linear,
    normalize_frames,
    normalize_layer,
    normalize_logits,
    pack_linear,
)
from sslkd.io.audio import Waveform
from sslkd.models.causal_weights import NORMALIZATION_STEPS, CausalWeights, parse_log_mel_options
from sslkd.models.storage import Model


class CausalRunner:
    """Log-posteriors of one stream. They are computed in fixed blocks, so chunk sizes change no bit of them."""

    def __init__(self, model: Model) -> None:
        options, settings = parse_log_mel_options(model.features), model.settings
        self._extractor = FeatureExtractor(options)
        weights = CausalWeights.from_arrays(model.weights, settings, options.num_mel_bins)
        histories = np.zeros((settings.layers, settings.kernel_size - 1 + BLOCK_STEPS, settings.hidden), np.float32)
        self._input, self._norm, self._output = pack_linear(weights.input), weights.norm, pack_linear(weights.output)
        self._layer_arguments: list[tuple] = [
            (history, left_context, kernel.T.copy(), tuple(norm), pack_linear(expand), pack_linear(project))
            for history, (kernel, left_context, norm, expand, project) in zip(histories, weights.blocks, strict=True)
        ]
        self._magnitudes = np.zeros((NORMALIZATION_STEPS, options.num_mel_bins), np.float32)
        self._subsampling, self._look_ahead = settings.subsampling, settings.look_ahead
        self._block_shift = BLOCK_STEPS * settings.subsampling * options.window_shift
        self._block_size = self._block_shift - options.window_shift + options.window_size
        self._samples = np.zeros(0, np.float32)
        self._last_frame = np.zeros((0, options.num_mel_bins), np.float32)
        self._step_count = 0
        self.sample_rate = round(options.sample_frequency)
        self.step_seconds = settings.subsampling * options.timing["shift"]
        self.latency = self._block_size / self.sample_rate + settings.look_ahead * self.step_seconds
        """The most seconds of audio, from a step's first sample, that arrive before its posteriors are computed."""
        # The compiled kernels load now, so that they do not delay the first audio.
        self._compute_log_posteriors(np.zeros((BLOCK_STEPS * settings.subsampling, options.num_mel_bins), np.float32))
        histories.fill(0)
        self._magnitudes.fill(0)

    def accept_samples(self, samples: np.ndarray) -> list[np.ndarray]:
        """Return the log-posteriors [step, unit] of each block that mono `samples`, on the 16-bit scale, complete."""
        check_samples(samples)
        buffered, feats = np.concatenate([self._samples, samples], dtype=np.float32), []
        while len(buffered) >= self._block_size:
            feats.append(self._compute_feats(buffered[: self._block_size]))
            buffered = buffered[self._block_shift :]
        self._samples = buffered.copy()
        # The weights would evict the feature extractor from the CPU's cache between blocks.
        return [block for block in map(self._forward_block, feats) if len(block)]

    def flush_blocks(self) -> list[np.ndarray]:
        """Return the remaining blocks at the end of the stream, whose last frame is repeated as look-ahead."""
        feats = self._compute_feats(self._samples)
        if not len(self._last_frame):
            return []
        step_count = -(-len(feats) // self._subsampling) + self._look_ahead
        block_count, block_frames = -(-step_count // BLOCK_STEPS), BLOCK_STEPS * self._subsampling
        feats = np.concatenate([feats, self._last_frame.repeat(block_count * block_frames - len(feats), axis=0)])
        blocks = [self._forward_block(feats[index * block_frames :][:block_frames]) for index in range(block_count)]
        if excess_steps := block_count * BLOCK_STEPS - step_count:
            blocks[-1] = blocks[-1][:-excess_steps]
        return [block for block in blocks if len(block)]

    def _compute_feats(self, samples: np.ndarray) -> np.ndarray:
        feats = self._extractor(Waveform(samples, self.sample_rate)).reshape(-1, self._last_frame.shape[1])
        if len(feats):
            self._last_frame = feats[-1:]
        return feats

    def _forward_block(self, feats: np.ndarray) -> np.ndarray:
        log_posteriors = self._compute_log_posteriors(feats)
        skipped_steps = max(0, self._look_ahead - self._step_count)
        self._step_count += BLOCK_STEPS
        return log_posteriors[skipped_steps:]

    def _compute_log_posteriors(self, feats: np.ndarray) -> np.ndarray:
        steps = feats.reshape(BLOCK_STEPS, self._subsampling, -1)
        values = apply_linear(normalize_frames(steps, self._magnitudes, self._step_count), *self._input)
        for arguments in self._layer_arguments:
            values = apply_block(values, *arguments)
        normalize_layer(values, *self._norm)
        logits = apply_linear(values, *self._output)
        normalize_logits(logits)
        return logits
