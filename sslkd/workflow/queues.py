"""Array jobs for Kaldi's queue scripts and for sbatch: their index ranges, job scripts and command lines."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

# A queue may start a job with an empty environment. Job scripts are readable by others, so this is an allowlist:
# it must not name a variable that can hold a token or a password.
FORWARDED_VARIABLES = (
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "XDG_CACHE_HOME",
    "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_XET_CACHE",
    "HF_ASSETS_CACHE",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_CACHE",
    "TRANSFORMERS_OFFLINE",
)
# Slurm's default MaxArraySize is 1001, and indices must be below it.
_DEFAULT_MAX_INDEX = 1000
_QUERY_TIMEOUT_SECONDS = 30


class JobArray(NamedTuple):
    """Consecutive jobs that are submitted together. A job's number is its array index plus `offset`."""

    indices: range
    offset: int

    @property
    def first_number(self) -> int:
        """The number of the first job."""
        return self.indices[0] + self.offset


class QueueProgram:
    """Builds the submission commands for one value of --cmd or --train-cmd."""

    def __init__(self, command_line: str) -> None:
        self._program, *self._options = shlex.split(command_line)
        self._is_sbatch = Path(self._program).name == "sbatch"
        is_slurm = self._is_sbatch or "slurm" in Path(self._program).name
        self._max_index = _query_slurm_max_index() if is_slurm else _DEFAULT_MAX_INDEX

    def split_into_arrays(self, job_numbers: Sequence[int]) -> Iterator[JobArray]:
        """Cover the ascending `job_numbers` with arrays whose indices are within the queue's limit."""
        block_size = max(1, self._max_index)
        for block_index, block in groupby(job_numbers, key=lambda number: (number - 1) // block_size):
            offset = block_index * block_size
            for _, pairs in groupby(enumerate(block), key=lambda pair: pair[1] - pair[0]):
                indices = [number - offset for _, number in pairs]
                yield JobArray(range(indices[0], indices[-1] + 1), offset)

    def build_command(self, name: str, array: JobArray, log_prefix: str, script: str) -> list[str]:
        """Return the command that runs `script` for each index, with output to LOG_PREFIX.INDEX.log, and waits."""
        first, last = array.indices[0], array.indices[-1]
        if not self._is_sbatch:
            return [self._program, *self._options, f"JOB={first}:{last}", f"{log_prefix}.JOB.log", "sh", script, "JOB"]
        command = [self._program, f"--job-name=sslkd.{name}", *self._options, "--wait"]
        if self._max_index < 1:  # the cluster has disabled job arrays
            return [*command, f"--output={log_prefix}.{first}.log", script, str(first)]
        return [*command, f"--array={first}-{last}", f"--output={log_prefix}.%a.log", script]


def build_job_script(command: Sequence[str], offset: int) -> list[str]:
    """Return the lines of a shell script that runs `command` with the job number as its last argument."""
    exports = [f"export {name}={shlex.quote(os.environ[name])}" for name in FORWARDED_VARIABLES if name in os.environ]
    return ["#!/bin/sh", *exports, f'exec {shlex.join(command)} "$((${{1:-$SLURM_ARRAY_TASK_ID}} + {offset}))"']


def _query_slurm_max_index() -> int:
    """Return the highest index of an array that starts at 1."""
    command = ["scontrol", "show", "config"]
    try:
        config = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return _DEFAULT_MAX_INDEX
    limits = [int(size) - 1 for size in re.findall(r"(?m)^MaxArraySize\s*=\s*(\d+)", config)]
    limits += map(int, re.findall(r"\bmax_array_tasks=(\d+)", config))
    return min(limits, default=_DEFAULT_MAX_INDEX)
