"""Assigns this machine's GPUs to local jobs, without importing PyTorch or initialising CUDA."""

import csv
import os
import subprocess
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

# Enough for a CUDA context and a large pretrained encoder.
_MEMORY_PER_JOB_MIB = 4096
_DEFAULT_JOBS_PER_GPU = 4
_QUERY_TIMEOUT_SECONDS = 30


class GpuPool(NamedTuple):
    """The GPUs that local jobs may use, as entries of CUDA_VISIBLE_DEVICES."""

    device_ids: tuple[str, ...]
    jobs_per_gpu: int

    def select_devices(self, gpu_count: int, assigned_ids: Iterable[str]) -> list[str] | None:
        """Return up to `gpu_count` of the least loaded GPUs, or None if one of those is at `jobs_per_gpu`.

        `assigned_ids` lists a GPU once for each job that is running on it.
        """
        job_counts = Counter(assigned_ids)
        selected_ids = sorted(self.device_ids, key=job_counts.__getitem__)[:gpu_count]
        return selected_ids if all(job_counts[device_id] < self.jobs_per_gpu for device_id in selected_ids) else None


def discover_gpus() -> GpuPool:
    """Return the GPUs that CUDA_VISIBLE_DEVICES lists or, if it is unset, all that nvidia-smi reports."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    job_limits = _query_job_limits()
    if visible_devices is None:
        device_ids = tuple(map(str, range(len(job_limits))))
    else:
        # CUDA ignores the list from its first invalid entry, such as -1.
        entries = map(str.strip, visible_devices.split(","))
        device_ids = tuple(takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))
    # CUDA and nvidia-smi may number the GPUs differently, so the lowest limit applies to all of them.
    return GpuPool(device_ids, min(job_limits, default=_DEFAULT_JOBS_PER_GPU))


def _query_job_limits() -> list[int]:
    """Return the maximum number of concurrent jobs for each GPU; the list is empty without an NVIDIA driver."""
    command = ["nvidia-smi", "--query-gpu=memory.total,compute_mode", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return [_compute_job_limit(*row) for row in rows if len(row) == 2]


def _compute_job_limit(memory_mib: str, compute_mode: str) -> int:
    if compute_mode.startswith("Exclusive"):
        return 1
    return max(1, int(memory_mib) // _MEMORY_PER_JOB_MIB) if memory_mib.isdigit() else _DEFAULT_JOBS_PER_GPU
