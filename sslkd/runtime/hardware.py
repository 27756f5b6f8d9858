"""The device, the precision, and the CPU set-up under which small LSTMs run fastest."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from sslkd.errors import UserError
from sslkd.io.allocator import retain_freed_memory


def select_device(name: str, index: int = 0, precision: str = "fp32") -> torch.device:
    """Return the device for the setting `name`, and configure CUDA for deterministic training on GPU `index`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("the device is set to cuda, but PyTorch sees no GPU")
    # Without it, cuDNN's LSTM may give other weights from the same seed.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    return device


def check_local_ranks(name: str, ranks: int) -> None:
    """Raise UserError if there are fewer GPUs than `ranks`, since NCCL refuses two ranks on one GPU."""
    if name != "cpu" and 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise UserError(f"{ranks} ranks need a GPU each, and there are {gpus}; lower ranks, or set the device to cpu")


def uses_bf16(precision: str, device: torch.device) -> bool:
    """Return whether the setting `precision` selects bf16 on `device`."""
    if device.type == "cuda":
        supported = precision == "bf16" and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supported = False
        with suppress(OSError):
            supported = precision != "fp32" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    if precision == "bf16" and not supported:
        raise UserError(f"the precision is set to bf16, which this {device.type} device does not have")
    return supported


def set_single_threaded() -> None:
    """Disable intra-operator parallelism in the calling thread. Small LSTMs gain little from it.

    Every worker thread has to call this: OpenMP's thread count is thread-local, and competing teams busy-wait.
    """
    torch.set_num_threads(1)


def configure_cpu() -> None:
    """Configure threads, the allocator and oneDNN for many small batches."""
    set_single_threaded()
    retain_freed_memory()
    # oneDNN caches a primitive for each batch shape, so an unbounded cache grows with the number of utterances.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
