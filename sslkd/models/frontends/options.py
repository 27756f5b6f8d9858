"""Settings that decide how a pretrained encoder is split into frozen and fine-tuned layers, and how it is run."""

from dataclasses import dataclass

from sslkd.config import define_setting
from sslkd.errors import UserError


@dataclass(frozen=True)
class EncoderOptions:
    layers: tuple[str, ...] = define_setting(
        (), "Frozen layers whose states are stored, counted from 1. By default, a probe on dev selects them."
    )
    tuned_layers: int = define_setting(
        0, "Number of layers above the stored one that are fine-tuned. 0 freezes the encoder.", minimum=0, maximum=48
    )
    windowing: str = define_setting(
        "packed",
        "Whisper's input: utterances packed into padded windows of 30 s, or each one alone, which is faster.",
        choices=("packed", "utterance"),
    )
    cpu_precision: str = define_setting(
        "int8", "Arithmetic of the layers' matrix products at inference on an x86 CPU.", choices=("int8", "fp32")
    )

    def __post_init__(self) -> None:
        if invalid_layers := [layer for layer in self.layers if not layer.isdecimal()]:
            raise UserError(f"layers has '{invalid_layers[0]}'; expected layer numbers, such as 4,5")
        if self.tuned_layers and len(set(self.layers)) > 1:
            raise UserError(f"tuned_layers={self.tuned_layers} requires one stored layer; set it to 0 to join several")


@dataclass(frozen=True)
class StateArchiveOptions:
    speeds: tuple[str, ...] = define_setting(
        ("1",), "Speed factors from 0.5 to 2. Each one other than 1 gives a copy of each utterance, as sp0.9-KEY."
    )
    disk_budget_gb: float = define_setting(
        20.0, "Disk for the states of all shards. They are compressed to 8 bits if float32 exceeds it.", minimum=0
    )

    def __post_init__(self) -> None:
        for speed in self.speeds or ("",):
            if not speed.replace(".", "", 1).isdecimal() or not 0.5 <= float(speed) <= 2:
                raise UserError(f"speeds has '{speed}'; expected factors from 0.5 to 2, such as 0.9,1,1.1")
