"""Settings that select the hardware."""

from dataclasses import dataclass

from sslkd.config import define_setting


@dataclass(frozen=True)
class RuntimeOptions:
    device: str = define_setting("auto", "auto is CUDA where there is a GPU.", choices=("auto", "cpu", "cuda"))
    precision: str = define_setting(
        "auto", "auto is bf16 on a CPU that has it, and TF32 on a GPU.", choices=("auto", "fp32", "bf16")
    )
    cuda_graphs: bool = define_setting(False, "On a GPU, replay each update on chunks as one CUDA graph.")
    ranks: int = define_setting(
        1, "Data-parallel processes to start on this machine, one for each GPU.", minimum=1, maximum=256
    )
