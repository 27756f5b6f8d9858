"""Assignment of GPUs to local jobs, with a mock nvidia-smi."""

import os
from pathlib import Path

import numpy as np
import pytest

from sslkd.recipes.settings import resolve_settings
from sslkd.recipes.stages import Pipeline
from sslkd.workflow import scheduler
from sslkd.workflow.gpus import GpuPool, discover_gpus
from sslkd.workflow.jobs import JobManager
from sslkd.workflow.step import Step
from tests.support import write_table


@pytest.fixture
def mock_gpus(cli, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")

    def install_mock(*rows, exit_status=0):
        Path("nvidia-smi").write_text(
            "#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows) + f"exit {exit_status}"
        )
        Path("nvidia-smi").chmod(0o755)

    return install_mock


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [(None, ("0", "1", "2")), ("2, 0", ("2", "0")), ("", ()), ("-1", ()), ("1,-1,2", ("1",)), ("GPU-a1", ("GPU-a1",))],
)
def test_discovery_respects_cuda_visible_devices(mock_gpus, monkeypatch, visible_devices, expected):
    mock_gpus("81559, Default", "24576, Default", "81559, Default")
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert discover_gpus() == GpuPool(expected, 6)


def test_discovery_with_exclusive_mode_unknown_memory_or_no_driver(mock_gpus):
    mock_gpus("81559, Exclusive_Process")
    assert discover_gpus() == GpuPool(("0",), 1)
    mock_gpus("[N/A], Default")
    assert discover_gpus() == GpuPool(("0",), 4)
    mock_gpus("NVIDIA-SMI has failed", exit_status=9)
    assert discover_gpus().select_devices(1, []) == []


def run_concurrent_jobs(monkeypatch, needs_preload, gpu_counts, concurrency):
    """Return the CUDA_VISIBLE_DEVICES of each job. Each blocks until `concurrency` jobs have started."""
    monkeypatch.setattr(scheduler, "count_available_cores", lambda: 16)
    write_table("feats", {"utterance": np.ones((2, 2), np.float32)})
    Path("job.sh").write_text(
        'echo "${CUDA_VISIBLE_DEVICES-unset}" >devices.$1\n'
        f"for _ in $(seq 3000); do [ $(ls devices.* | wc -l) -ge {concurrency} ] && exec cat feats.ark; sleep .02; done"
    )
    steps = [
        Step(1, f"job{index}", ["copy-feats", f"ark:sh job.sh {index} |", f"ark:{index}.ark"], [],
             [Path(f"{index}.ark")], gpu_count=gpu_count, needs_preload=needs_preload)
        for index, gpu_count in enumerate(gpu_counts)
    ]  # fmt: skip
    scheduler.Scheduler(Path.cwd(), JobManager(Path.cwd() / "log")).run(steps)
    return [Path(f"devices.{index}").read_text().strip() for index in range(len(steps))]


def test_forked_jobs_run_concurrently_on_the_least_loaded_gpus(mock_gpus, monkeypatch):
    mock_gpus(*["81559, Default"] * 3)
    assert run_concurrent_jobs(monkeypatch, True, [1, 2, 0, 1, 1], concurrency=5) == ["0", "1,2", "unset", "0", "1"]


def test_a_job_waits_for_an_exclusive_gpu(mock_gpus, monkeypatch):
    mock_gpus(*["81559, Exclusive_Process"] * 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert run_concurrent_jobs(monkeypatch, False, [1, 2, 1], concurrency=2) == ["5", "5,3", "3"]
    assert Path("devices.1").stat().st_mtime_ns >= max(Path(f"{index}.ark").stat().st_mtime_ns for index in (0, 2))


def test_steps_request_gpus_by_device_and_ranks(data, tmp_path):
    methods = ["distill", "selftrain"]
    settings = resolve_settings({"methods": methods, "student": {"ranks": 2}, "recogniser": {"device": "cpu"}})
    steps = Pipeline(data, tmp_path / "exp", settings).plan_budget_steps("50", methods)
    for step in steps:
        if step.command[0] not in ("train", "dump-posteriors", "evaluate"):
            assert step.gpu_count == 0
        elif "selftrain" in " ".join(map(str, step.command)):
            assert step.gpu_count == 0 and "--device=cpu" in step.command
        else:
            has_two_ranks = step.command[0] == "train" and step.name.startswith(("50.student", "50.baseline"))
            assert step.gpu_count == (2 if has_two_ranks else 1) and "--device=cpu" not in step.command
