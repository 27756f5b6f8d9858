"""Feature settings. Names and defaults are those of compute-mfcc-feats and compute-fbank-feats."""

from dataclasses import dataclass, fields, replace
from typing import Any

from sslkd.config import define_setting
from sslkd.errors import UserError

_WINDOW_TYPES = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")


@dataclass(frozen=True)
class SpectrumOptions:
    """The framing, mel filterbank and energy options that MFCCs and filterbank features share."""

    sample_frequency: float = define_setting(16000.0, "Sample rate of the audio, in Hz.", minimum=100, maximum=400_000)
    frame_length: float = define_setting(25.0, "Window length, in ms.", minimum=1, maximum=1000)
    frame_shift: float = define_setting(10.0, "Window shift, in ms.", minimum=1, maximum=1000)
    dither: float = define_setting(1.0, "Gaussian noise added to the samples, seeded by the utterance's id.", minimum=0)
    preemphasis_coefficient: float = define_setting(0.97, "Pre-emphasis coefficient.", minimum=0, maximum=1)
    remove_dc_offset: bool = define_setting(True, "Subtract each window's mean.")
    window_type: str = define_setting("povey", "Window function.", choices=_WINDOW_TYPES)
    blackman_coeff: float = define_setting(0.42, "Constant of the Blackman window.")
    round_to_power_of_two: bool = define_setting(True, "Pad each window to a power of two for the FFT.")
    snip_edges: bool = define_setting(
        True, "Keep only windows that fit in the audio; if false, reflect it at its ends."
    )
    allow_downsample: bool = define_setting(False, "Resample audio of a higher rate.")
    allow_upsample: bool = define_setting(False, "Resample audio of a lower rate.")
    channel: int = define_setting(-1, "Channel to read: 0 is the first, and -1 requires mono.", minimum=-1)
    min_duration: float = define_setting(0.0, "Skip utterances shorter than this, in seconds.", minimum=0)
    num_mel_bins: int = define_setting(23, "Number of mel filters.", minimum=3, maximum=1000)
    low_freq: float = define_setting(20.0, "Low edge of the filters, in Hz.", minimum=0)
    high_freq: float = define_setting(
        0.0, "High edge of the filters, in Hz; 0 or less is an offset from the Nyquist frequency."
    )
    vtln_warp: float = define_setting(1.0, "VTLN warp factor.", minimum=0.1, maximum=10)
    vtln_low: float = define_setting(100.0, "Low VTLN cutoff, in Hz.")
    vtln_high: float = define_setting(-500.0, "High VTLN cutoff, in Hz; if negative, an offset from Nyquist.")
    use_energy: bool = define_setting(False, "Add the log energy as a column.")
    raw_energy: bool = define_setting(True, "Take the energy before pre-emphasis and windowing.")
    energy_floor: float = define_setting(0.0, "Floor on the energy.", minimum=0)
    htk_compat: bool = define_setting(False, "Put the energy or C0 last.")
    subtract_mean: bool = define_setting(False, "Subtract each utterance's mean.")

    def __post_init__(self) -> None:
        if self.window_size < 2 or self.window_shift < 1:
            raise UserError("frame-length must be at least two samples, and frame-shift at least one")
        if not self.low_freq < self.max_frequency <= self.sample_frequency / 2:
            raise UserError(f"low-freq must be below high-freq, which must be at most {self.sample_frequency / 2:g} Hz")

    @property
    def window_size(self) -> int:
        """The frame length, in samples."""
        return int(self.sample_frequency * 0.001 * self.frame_length)

    @property
    def window_shift(self) -> int:
        """The frame shift, in samples."""
        return int(self.sample_frequency * 0.001 * self.frame_shift)

    @property
    def timing(self) -> dict[str, float]:
        """The frame shift and the centre of the first frame, in seconds."""
        centre = self.window_size / 2 if self.snip_edges else self.window_shift // 2
        return {"shift": self.window_shift / self.sample_frequency, "first_centre": centre / self.sample_frequency}

    @property
    def max_frequency(self) -> float:
        """The upper edge of the mel filterbank, in Hz."""
        return self.high_freq if self.high_freq > 0 else self.sample_frequency / 2 + self.high_freq


@dataclass(frozen=True)
class MfccOptions(SpectrumOptions):
    """The options of compute-mfcc."""

    use_energy: bool = define_setting(True, "Put the log energy in place of C0.")
    num_ceps: int = define_setting(13, "Number of cepstra, C0 included.", minimum=1)
    cepstral_lifter: float = define_setting(22.0, "Liftering constant; 0 for none.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.num_mel_bins:
            raise UserError(f"num-ceps ({self.num_ceps}) cannot exceed num-mel-bins ({self.num_mel_bins})")


@dataclass(frozen=True)
class FbankOptions(SpectrumOptions):
    """The options of compute-fbank."""

    use_log_fbank: bool = define_setting(True, "Take logarithms.")
    use_power: bool = define_setting(True, "Filter the power spectrum; if false, the magnitudes.")


@dataclass(frozen=True)
class PostprocessOptions:
    """The options of finish-feats: CMVN, deltas, splicing and a transform, applied in that order."""

    cmvn: str = define_setting(
        "speaker",
        "Scope of the CMVN statistics. causal uses only a speaker's past frames.",
        choices=("speaker", "utterance", "global", "causal", "none"),
    )
    norm_vars: bool = define_setting(True, "Normalise variances as well as means.")
    deltas: int = define_setting(
        -1, "Order of deltas. -1 is 2 for computed features and 0 for an existing feats.scp.", minimum=-1, maximum=3
    )
    splice: int = define_setting(0, "Frames to splice on at each side.", minimum=0, maximum=50)
    transform: str = define_setting(
        "", "Kaldi matrix to apply last, such as HLDA's final.mat. It sets the splice, and no deltas."
    )


def parse_stored_options(description: dict[str, Any]) -> tuple[SpectrumOptions, PostprocessOptions]:
    """Return the options recorded in `description`, except the transform, which is stored in its layout."""
    stored = description.get("features", {})
    spectrum_class = {"mfcc": MfccOptions, "fbank": FbankOptions}.get(stored.get("kind"))
    is_transform_missing = stored.get("transform") and "transform" not in description.get("layout", {})
    if not spectrum_class or "cmvn" not in stored or "extra_steps" in stored or is_transform_missing:
        raise UserError("its features were not computed by stage 1, so they cannot be computed for new audio")

    def build_options(options_class: Any) -> Any:
        return options_class(
            **{field.name: stored[field.name] for field in fields(options_class) if field.name in stored}
        )

    return build_options(spectrum_class), replace(build_options(PostprocessOptions), transform="")
