"""Data-parallel processes: started by torchrun, by srun, or by us."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed

from sslkd.errors import UserError, format_error
from sslkd.io.parallel import count_available_cores


class Rank(NamedTuple):
    global_index: int = 0
    world_size: int = 1
    local_index: int = 0
    rendezvous: str = "env://"

    @classmethod
    def from_launcher(cls, shared_directory: Path, under_srun: bool) -> "Rank":
        """Return this process's rank under torchrun or srun. Every rank has to see `shared_directory`."""
        env = os.environ
        if "TORCHELASTIC_RUN_ID" in env:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]))
        if not under_srun:
            return cls()
        if "SLURM_STEP_NUM_TASKS" not in env:
            raise UserError("--srun is for the tasks of 'srun sslkd train --srun ...', and this is not one")
        shared_directory.mkdir(parents=True, exist_ok=True)
        store = (
            shared_directory
            / f".ranks.{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}.tmp"
        )
        return cls(
            int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), f"file://{store}"
        )

    @contextmanager
    def join_process_group(self, device: torch.device) -> Iterator[None]:
        """Connect to the other ranks for the duration of the block."""
        if self.world_size == 1:
            yield
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        if self.rendezvous == "env://":
            torch.distributed.init_process_group(backend, rank=self.global_index, world_size=self.world_size)
        else:
            store = torch.distributed.FileStore(self.rendezvous.removeprefix("file://"), self.world_size)
            torch.distributed.init_process_group(
                backend, store=store, rank=self.global_index, world_size=self.world_size
            )
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()

    def reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor


def start_ranks(world_size: int, function: Callable[[Rank], None]) -> None:
    """Run `function` in `world_size` processes, which rendezvous through a file and use only loopback."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (
            world_size,
            Path(scratch),
            max(1, count_available_cores() // world_size),
            logging.getLogger("sslkd").level,
            function,
        )
        try:
            torch.multiprocessing.start_processes(_run_rank, arguments, world_size, daemon=True)
        except (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException):
            for path in sorted(Path(scratch).glob("error.*")):
                raise UserError(path.read_text()) from None
            raise


def _run_rank(
    global_index: int, world_size: int, scratch: Path, core_count: int, log_level: int, function: Callable[[Rank], None]
) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS=str(core_count))
    logging.basicConfig(level=log_level, format="sslkd train: %(message)s")
    try:
        function(Rank(global_index, world_size, global_index, f"file://{scratch / 'store'}"))
    except (UserError, OSError) as error:
        (scratch / f"error.{global_index}").write_text(format_error(error))
        sys.exit(1)
