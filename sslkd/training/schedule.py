"""The strength of augmentation, and the learning rate of each update."""

from dataclasses import replace

from sslkd.training.options import AugmentationOptions, OptimizerOptions

_AUGMENTATIONS = (
    *("dropout", "noise", "distortion", "offset", "warp", "stretch", "mixup", "time_mask", "channel_mask"),
    *("equalization", "background_noise", "babble", "reverberation"),
)
_WARM_UP_FRACTION = 0.15
# The paper's cycle: two epochs up and two down, from a thousandth of the peak rate, with the momentum in antiphase.
_HALF_CYCLE_EPOCHS, _MIN_RATE_FRACTION = 2, 1e-3
_MIN_MOMENTUM, _MAX_MOMENTUM = 0.8, 0.9
_EPOCHS_PER_STEP = 10


def scale_augmentation[Options: AugmentationOptions](options: Options, epoch_count: float) -> Options:
    """Scale augmentation by `epoch_count / options.augment_passes`, capped at 1. Short runs do not overfit."""
    if epoch_count >= options.augment_passes:
        return options
    scale = epoch_count / options.augment_passes
    return replace(options, **{name: getattr(options, name) * scale for name in _AUGMENTATIONS})


def compute_rate_and_momentum(
    options: OptimizerOptions, update: int, update_count: int, updates_per_epoch: float
) -> tuple[float, float]:
    """Return the learning rate and SGD's momentum. They depend only on `update`, so there is no state to save."""
    peak_rate, epoch = options.learning_rate, update / updates_per_epoch
    if options.schedule == "cyclic":
        phase = 1 - abs(epoch / _HALF_CYCLE_EPOCHS % 2 - 1)
        rate = peak_rate * (_MIN_RATE_FRACTION + (1 - _MIN_RATE_FRACTION) * phase)
        return rate, _MAX_MOMENTUM - (_MAX_MOMENTUM - _MIN_MOMENTUM) * phase
    if options.schedule == "step":
        return peak_rate * 0.1 ** (epoch // _EPOCHS_PER_STEP), 0.0
    if options.schedule == "one-cycle":
        progress = (update + 0.5) / update_count
        return peak_rate * min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION)), _MAX_MOMENTUM
    return peak_rate, 0.0
