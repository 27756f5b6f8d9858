"""Feature augmentation. Random values are drawn on the host, so every device applies the same ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslkd.models.network import Network
from sslkd.training.options import AugmentationOptions

_NOISE_TABLE_VALUES = 1 << 20
_DROPOUT_TABLE_ROWS = 1024
_WARP_COUNT = 512


class AugmentationDraws(NamedTuple):
    """The random values for a micro-batch. A window stacks those of its updates. None disables an augmentation."""

    cepstral_maps: Any = None
    """[sequence, cepstra, cepstra]"""
    offsets: Any = None
    """[sequence, 1, dimension]"""
    mixup_weights: Any = None
    """[sequence]: the weight of each sequence against its predecessor."""
    noise_indices: Any = None
    """[time, sequence], into the noise table."""
    dropout_masks: Any = None
    """[sequence, units]"""
    dropout_indices: Any = None
    """[step, sequence], into the table of dropout masks, for a network with a mask for each step."""
    time_masks: Any = None
    """[sequence, time, 1]: whether the frame is replaced by the mean."""
    channel_masks: Any = None
    """[sequence, 1, dimension]: whether the column is replaced by its mean."""


def compute_warp_maps(cepstrum_count: int, shifts: np.ndarray) -> np.ndarray:
    """Return linear maps of standardised cepstra that warp the mel axis, as another vocal tract length does.

    `shifts` [map, 2] are the amplitudes of a half and a whole sine period along that axis.
    """
    order = np.arange(cepstrum_count)
    axis = (np.arange(4 * cepstrum_count) + 0.5) / (4 * cepstrum_count)
    warped_axis = axis + shifts @ np.sin(np.pi * np.outer([1, 2], axis))
    maps = np.cos(np.pi * order[:, None] * warped_axis[:, None]) @ np.cos(np.pi * np.outer(axis, order))
    maps /= 2 * cepstrum_count or 1
    # Before standardisation, the deviation of a cepstral coefficient falls with its order about like this.
    deviation = 1 / (1 + order)
    maps *= deviation[:, None] / deviation
    # Coefficient 0 is the energy, which is not warped.
    maps[:, :1], maps[:, :, :1] = order == 0, (order == 0)[:, None]
    return maps.astype(np.float32)


class Augmenter:
    def __init__(
        self,
        options: AugmentationOptions,
        layout: dict[str, Any],
        deviation: np.ndarray,
        network: Network,
        seed: int,
    ) -> None:
        """`layout` is stage 1's record of the feature columns. Without it, they are not assumed to be cepstra."""
        self._options, self._deviation, self._network = options, deviation, network
        self._dropout_units, device = sum(network.dropped_units), network.mean.device
        self._cepstrum_count = layout.get("cepstra", 0) if options.distortion or options.offset or options.warp else 0
        shifts = np.random.default_rng(seed).uniform(-options.warp, options.warp, (_WARP_COUNT, 2))
        self._warp_maps = compute_warp_maps(self._cepstrum_count, shifts * [1, 0.3])
        # Drawing new noise for every frame would take a tenth of the training time on a CPU.
        row_count = _NOISE_TABLE_VALUES // len(deviation) + 1 if options.noise else 0
        noise = np.random.default_rng(seed).standard_normal((row_count, len(deviation)), np.float32)
        self._noise_table = torch.from_numpy(noise * (options.noise * deviation).astype(np.float32)).to(device)
        row_count = _DROPOUT_TABLE_ROWS if options.dropout and network.has_frame_dropout else 0
        self._dropout_table = torch.from_numpy(self._draw_masks((row_count,), np.random.default_rng(seed))).to(device)

    def draw_values(self, shape: tuple[int, ...], random: np.random.Generator) -> AugmentationDraws:
        """Draw the random values for a window whose frame indices have `shape` [update, sequence, time]."""
        options, (update_count, sequence_count, time) = self._options, shape
        size = update_count, sequence_count
        draws = self._draw_affine_maps(size, random) if self._cepstrum_count else AugmentationDraws()
        if options.mixup:
            draws = draws._replace(mixup_weights=random.beta(options.mixup, options.mixup, size).astype(np.float32))
        if options.noise:
            indices = random.integers(len(self._noise_table), size=(update_count, time, sequence_count), dtype=np.int32)
            draws = draws._replace(noise_indices=indices)
        if len(self._dropout_table):
            steps_size = update_count, self._network.count_steps(time), sequence_count
            draws = draws._replace(dropout_indices=random.integers(_DROPOUT_TABLE_ROWS, size=steps_size))
        elif options.dropout and self._dropout_units:
            draws = draws._replace(dropout_masks=self._draw_masks(size, random))
        if options.time_mask:
            draws = draws._replace(time_masks=self._draw_time_masks(shape, random))
        if options.channel_mask:
            is_masked = random.random((*size, 1, len(self._deviation)), np.float32) < options.channel_mask
            draws = draws._replace(channel_masks=is_masked)
        return draws

    def _draw_masks(self, size: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        is_kept = random.random((*size, self._dropout_units), np.float32) >= self._options.dropout
        return is_kept / np.float32(1 - self._options.dropout)

    def _draw_time_masks(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        width = self._options.time_mask_steps * self._network.subsampling
        # Masks may overlap. With this probability of a start, `time_mask` is the probability that a frame is masked.
        start_probability = 1 - (1 - self._options.time_mask) ** (1 / width)
        start_counts = (random.random((*shape[:2], shape[2] + width)) < start_probability).cumsum(2)
        return (start_counts[..., width:] > start_counts[..., :-width])[..., None]

    def gather_dropout_masks(self, draws: AugmentationDraws) -> Tensor | None:
        """Return the masks that the network takes: [step, sequence, units], [sequence, units] or None."""
        if draws.dropout_indices is None:
            return draws.dropout_masks
        return gather_rows(self._dropout_table, draws.dropout_indices)

    def _draw_affine_maps(self, size: tuple[int, int], random: np.random.Generator) -> AugmentationDraws:
        options, count = self._options, self._cepstrum_count
        deviation = self._deviation[:count]
        maps = np.float32(options.distortion) * random.standard_normal((*size, count, count), np.float32)
        maps += np.eye(count, dtype=np.float32)
        if options.warp:
            maps = self._warp_maps.take(random.integers(_WARP_COUNT, size=size), axis=0) @ maps
        maps *= deviation / deviation[:, None]
        # Deltas are linear in the cepstra, so they take the same map and no offset.
        offsets = np.zeros((*size, 1, len(self._deviation)), np.float32)
        offsets[..., :count] = options.offset * deviation * random.standard_normal((*size, 1, count), np.float32)
        return AugmentationDraws(maps, offsets)

    def augment_feats(self, feats: Tensor, draws: AugmentationDraws) -> tuple[Tensor, Tensor]:
        """Map `feats` [sequence, time, dimension] to [time, sequence, dimension]: with noise, and without it."""
        if draws.cepstral_maps is not None:
            feats = (feats.view(len(feats), -1, self._cepstrum_count) @ draws.cepstral_maps).view_as(feats)
            feats += draws.offsets
        if draws.mixup_weights is not None:
            feats = torch.lerp(feats.roll(1, 0), feats, draws.mixup_weights[:, None, None])
        for is_masked in (draws.time_masks, draws.channel_masks):
            if is_masked is not None:
                feats = torch.where(is_masked, self._network.mean, feats)
        feats = feats.transpose(0, 1)
        if draws.noise_indices is None:
            return feats.contiguous(), feats
        return gather_rows(self._noise_table, draws.noise_indices).add_(feats), feats


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`. On a CPU, `index_select` is several times faster than indexing."""
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
