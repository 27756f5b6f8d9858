"""Settings of each component of the trainer, their flat union, and the presets."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from sslkd.config import define_setting, find_source_file
from sslkd.decode.options import SearchOptions
from sslkd.errors import UserError
from sslkd.models.options import ModelOptions
from sslkd.runtime.options import RuntimeOptions

ROLES = ("baseline", "teacher", "student")
PRESETS = ("default", "paper")
CRITERIA = ("frame", "ctc")
FRAMES_PER_HOUR = 360_000
_MIN_EPOCHS, _MAX_EPOCHS = 2, 400


@dataclass(frozen=True)
class BatchOptions:
    batch_size: int = define_setting(32, "Chunks, or utterances, in an update.", minimum=1, maximum=65536)
    chunk: int = define_setting(64, "Frames in a chunk. 0 trains on whole utterances.", minimum=0, maximum=10000)
    batch_steps: int = define_setting(
        1500,
        "For CTC: network steps in an update. A long run on a GPU takes up to 8 times as many.",
        minimum=1,
        maximum=10**6,
    )
    max_seconds: float = define_setting(
        120.0, "For CTC: skip longer utterances. Memory grows with the square of their duration.", minimum=0.01
    )
    labelled_share: float = define_setting(
        0.0, "Repeat the labelled utterances until they are this fraction of the frames.", minimum=0, maximum=0.9
    )
    seed: int = define_setting(
        0, "Seed of the initial weights, the shuffling and the augmentation.", minimum=0, maximum=2**31
    )
    buffer_mb: float = define_setting(64.0, "Size of the shuffling buffer, in MB.", minimum=0.01)


@dataclass(frozen=True)
class OptimizerOptions:
    epochs: float = define_setting(
        0.0, "Passes' worth of frames to train on. 0 leaves it to --effort.", minimum=0, maximum=1e6
    )
    effort: float = define_setting(
        24.0,
        "Without --epochs: millions of frames to train on for an hour of data. Grows with its square root.",
        minimum=0,
    )
    optimizer: str = define_setting(
        "adamw",
        "muon orthogonalises the updates of the hidden layers' matrices, and uses adamw for the rest.",
        choices=("muon", "adamw", "adam", "sgd"),
    )
    schedule: str = define_setting(
        "one-cycle", "Learning-rate schedule.", choices=("one-cycle", "cyclic", "step", "constant")
    )
    learning_rate: float = define_setting(0.006, "Peak learning rate.", minimum=1e-12)
    pretrained_rate_scale: float = define_setting(
        0.1, "Learning rate of an encoder's fine-tuned layers, as a fraction of learning-rate.", minimum=0, maximum=1
    )
    weight_decay: float = define_setting(0.05, "Weight decay.", minimum=0)
    max_grad_norm: float = define_setting(1.0, "Clip the gradient to this norm. 0 does not clip.", minimum=0)
    keep_best: bool = define_setting(
        False, "Keep the epoch that is best on the dev set, if there is one, not the last."
    )

    def count_epochs(self, frame_count: int) -> float:
        """Return `epochs`, or else the number that `effort` gives for a corpus of `frame_count`."""
        if self.epochs:
            return self.epochs
        training_frames = self.effort * 1e6 * math.sqrt(frame_count / FRAMES_PER_HOUR)
        return min(max(training_frames / frame_count, _MIN_EPOCHS), _MAX_EPOCHS)


@dataclass(frozen=True)
class CriterionOptions:
    criterion: str = define_setting(
        "frame", "frame trains on frame labels or posteriors, and ctc on transcripts.", choices=CRITERIA
    )
    loss: str = define_setting("", "A custom loss, as module:Class.")
    temperature: float = define_setting(1.0, "Temperature T of the soft targets.", minimum=0.01, maximum=1000)
    sharpness: float = define_setting(
        1.0,
        "Power of the teacher's posteriors. Unlike a temperature, it leaves the network's own as they are.",
        minimum=0.01,
        maximum=100,
    )
    hard_weight: float = define_setting(
        1.0, "Lambda: the weight of the true label in a student's loss, on labelled frames.", minimum=0, maximum=1
    )
    match_priors: bool = define_setting(False, "Rescale the soft targets towards the class frequencies of the labels.")
    mmi: float = define_setting(
        0.0, "Weight of lattice-free MMI in the loss, against a bigram of the targets' phones.", minimum=0, maximum=1
    )
    prior_scale: float = define_setting(
        SearchOptions.prior_scale, "For MMI: the decoder's scale of the log-priors.", minimum=0, maximum=2
    )
    text_weight: float = define_setting(1.0, "For causal-conv: weight of CTC on the transcripts.", minimum=0)
    soft_weight: float = define_setting(0.0, "For causal-conv: weight of the divergence from --posteriors.", minimum=0)
    soft_delay: float = define_setting(
        0.0, "For causal-conv: seconds by which the soft targets are delayed.", minimum=0, maximum=1
    )
    state_weight: float = define_setting(0.0, "For causal-conv: weight of the regression on --states.", minimum=0)


@dataclass(frozen=True)
class AugmentationOptions:
    dropout: float = define_setting(0.0, "Dropout after each layer.", minimum=0, maximum=0.9)
    noise: float = define_setting(0.0, "Gaussian noise on the features, in standard deviations.", minimum=0)
    distortion: float = define_setting(0.0, "Size of a random linear map of the cepstra, for each chunk.", minimum=0)
    offset: float = define_setting(0.0, "Size of a random offset of the cepstra, for each chunk.", minimum=0)
    warp: float = define_setting(
        0.0, "Largest random shift of the mel axis's centre, as a fraction of it.", minimum=0, maximum=0.25
    )
    stretch: float = define_setting(
        0.0, "Largest random change of a chunk's tempo, as a log ratio.", minimum=0, maximum=1
    )
    mixup: float = define_setting(
        0.0, "Alpha of the beta distribution that mixes pairs of chunks. 0 is off.", minimum=0
    )
    time_mask: float = define_setting(0.0, "Fraction of the frames that are masked.", minimum=0, maximum=0.9)
    channel_mask: float = define_setting(
        0.0, "Fraction of the feature columns that are masked, in each chunk or utterance.", minimum=0, maximum=0.9
    )
    equalization: float = define_setting(
        0.0, "For causal-conv: deviation of a random frequency response, in dB.", minimum=0, maximum=20
    )
    background_noise: float = define_setting(
        0.0, "For causal-conv: fraction of the utterances with added noise.", minimum=0, maximum=1
    )
    babble: float = define_setting(
        0.0, "For causal-conv: fraction of the utterances with added voices.", minimum=0, maximum=1
    )
    reverberation: float = define_setting(
        0.0, "For causal-conv: fraction of the utterances with added reverberation.", minimum=0, maximum=1
    )
    augment_passes: float = define_setting(
        0.0, "A run of fewer passes than this scales the augmentation down in proportion.", minimum=0
    )
    non_speech: float = define_setting(
        0.0, "For causal-conv: seconds of noise or silence alone, for a second of speech.", minimum=0, maximum=1
    )
    time_mask_steps: int = define_setting(5, "Length of a time mask, in network steps.", minimum=1, maximum=100)


@dataclass(frozen=True)
class TrainSettings(
    RuntimeOptions, AugmentationOptions, CriterionOptions, OptimizerOptions, BatchOptions, ModelOptions
):
    """The union of each component's options, so that users' keys are flat."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_causal_conv and (self.criterion != "ctc" or len(self.model) > 1):
            raise UserError("model=causal-conv requires criterion=ctc, and cannot be part of an ensemble")
        if self.criterion == "ctc":
            if names := [name for name in ("mmi", "mixup", "reconstruction", "loss") if getattr(self, name)]:
                raise UserError(f"{names[0]} requires criterion=frame")
            return
        if self.subsampling != 1:
            raise UserError(f"subsampling={self.subsampling} requires criterion=ctc; a frame-level LSTM has a stride")
        if self.mmi and (not self.chunk or self.temperature != 1):
            raise UserError("mmi needs a chunk above 0, and a temperature of 1")
        if not self.chunk and (self.labelled_share or self.stretch or self.mixup):
            raise UserError("stretch, mixup and labelled-share need chunks; turn them off, or set chunk above 0")

    def list_custom_source_files(self) -> list[Path]:
        """Of the user's own model and loss, so that editing them trains again."""
        return [find_source_file(name) for name in (*self.model, self.loss) if ":" in name]


_SUPERVISED = TrainSettings(
    dropout=0.2, noise=0.35, distortion=0.07, offset=0.3, warp=0.05, stretch=0.2, mixup=0.4, augment_passes=40.0
)
_DEFAULT = {
    # With hours of labels, the whole of this augmentation would hold so small a network back.
    "baseline": replace(_SUPERVISED, augment_passes=110.0),
    "teacher": replace(
        _SUPERVISED, stride=2, bidirectional=True, look_ahead=0, dropout=0.25, weight_decay=0.15, learning_rate=0.005
    ),
    "student": TrainSettings(
        effort=14.0,
        optimizer="muon",
        batch_size=64,
        learning_rate=0.007,
        match_priors=True,
        noise=0.2,
        distortion=0.07,
        offset=0.2,
        warp=0.04,
        stretch=0.13,
        augment_passes=8.0,
    ),
}
_PUBLISHED = TrainSettings(
    look_ahead=0,
    epochs=50.0,
    batch_size=100,
    chunk=0,
    optimizer="sgd",
    schedule="cyclic",
    learning_rate=0.01,
    weight_decay=5e-4,
    max_grad_norm=0.0,
    keep_best=True,
    hard_weight=0.0,
)
_PAPER = {"baseline": _PUBLISHED, "teacher": replace(_PUBLISHED, bidirectional=True), "student": _PUBLISHED}

_CTC_TEACHER = TrainSettings(
    criterion="ctc",
    model=("conv",),
    subsampling=0,
    hidden=256,
    kernel_size=3,
    bidirectional=True,
    look_ahead=0,
    effort=2.0,
    learning_rate=0.002,
    weight_decay=0.01,
    dropout=0.2,
    stretch=0.12,
    time_mask=0.15,
)
_CTC_STUDENT = TrainSettings(
    criterion="ctc",
    model=("causal-conv",),
    subsampling=3,
    layers=8,
    hidden=192,
    kernel_size=7,
    look_ahead=8,
    batch_steps=2500,
    effort=14.0,
    optimizer="muon",
    learning_rate=0.005,
    weight_decay=0.1,
    soft_weight=1.0,
    soft_delay=0.03,
    state_weight=1.0,
    stretch=0.15,
    warp=0.05,
    time_mask=0.05,
    time_mask_steps=4,
    channel_mask=0.15,
    equalization=4.0,
    background_noise=0.4,
    babble=0.15,
    reverberation=0.3,
    augment_passes=30.0,
    non_speech=0.04,
)
# A few minutes of transcripts would make too few of the student's batches.
_CTC_BASELINE = replace(_CTC_STUDENT, effort=5.0, batch_steps=1000)
_CTC = {"baseline": _CTC_BASELINE, "teacher": _CTC_TEACHER, "student": _CTC_STUDENT}

# The paper's three learning-rate schemes. Their rate suits only its batches.
_BATCHING = {name: getattr(_PUBLISHED, name) for name in ("batch_size", "chunk", "stretch", "mixup", "max_grad_norm")}
SCHEMES = {
    name: _BATCHING | {"optimizer": optimizer, "schedule": schedule, "learning_rate": 0.01, "weight_decay": 5e-4}
    for name, optimizer, schedule in [
        ("cyclic", "sgd", "cyclic"),
        ("adam", "adam", "constant"),
        ("step", "sgd", "step"),
    ]
}


def get_preset_settings(preset: str, role: str, criterion: str = "frame") -> TrainSettings:
    """Return the settings of `role` under `preset`. CTC has one set, whatever the preset."""
    if criterion == "ctc":
        return _CTC[role]
    return {"default": _DEFAULT, "paper": _PAPER}[preset][role]
