"""Runs steps as soon as their inputs are ready, and skips those whose stamps match."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from pathlib import Path

from sslkd.errors import UserError
from sslkd.io.atomic import get_staging_directory
from sslkd.io.parallel import count_available_cores
from sslkd.io.shards import remove_shards
from sslkd.workflow.fork_server import ForkedProcess
from sslkd.workflow.gpus import GpuPool, discover_gpus
from sslkd.workflow.job_logs import LogFollower, describe_failure, print_status
from sslkd.workflow.jobs import Job, JobManager, Submission
from sslkd.workflow.step import Stamp, Step

_POLL_SECONDS = 0.02
# The timeout for another machine's writes to become visible on a network file system.
_FILE_SYSTEM_TIMEOUT_SECONDS = 60
_MAX_FOLLOWED_JOBS = 2
# With fewer cores, preloading would delay the first stages.
_MIN_CORES_FOR_PRELOAD = 4


@dataclass
class _Task:
    """Jobs of one step that are running or waiting for resources."""

    step: Step
    name: str
    jobs: list[Job]
    submissions: list[Submission]
    followers: list[LogFollower]
    merge_job: Job | None
    processes: list[subprocess.Popen | ForkedProcess] = field(default_factory=list)
    assigned_gpus: list[list[str]] = field(default_factory=list)
    """The device IDs of each of `processes`."""
    end_time: float | None = None

    @property
    def is_local(self) -> bool:
        return all(submission.is_local for submission in self.submissions)

    @property
    def gpu_count(self) -> int:
        """The number of GPUs for each job. A merge uses none."""
        return self.step.gpu_count if self.name == self.step.name else 0

    @property
    def running_count(self) -> int:
        return sum(process.poll() is None for process in self.processes)


class Scheduler:
    """Runs steps locally or through the queue commands `cmd` and `train_cmd`, with `nj` jobs for a sharded step."""

    def __init__(self, exp: Path, job_manager: JobManager, nj: int = 1, cmd: str = "", train_cmd: str = "") -> None:
        self._exp, self._job_manager = exp, job_manager
        self._job_count, self._core_count = nj, count_available_cores()
        self._queues = {"local": "", "cmd": cmd, "train_cmd": train_cmd or cmd}
        self._tasks: list[_Task] = []

    @cached_property
    def _gpu_pool(self) -> GpuPool:
        return discover_gpus()

    def run(self, steps: Sequence[Step]) -> None:
        """Run `steps` in dependency order, and raise UserError at the first failed job."""
        pending_steps = {step.name: step for step in steps}
        dependencies = {step.name: {other.name for other in steps if step.depends_on(other)} for step in steps}
        try:
            TopologicalSorter(dependencies).prepare()
        except CycleError as error:
            names = ", ".join(dict.fromkeys(error.args[1]))
            raise UserError(
                f"{self._exp}: the steps {names} would replace their inputs; choose another --exp"
            ) from None
        has_local_training = any(step.queue == "train_cmd" for step in steps) and not self._queues["train_cmd"]
        try:
            while pending_steps or self._tasks:
                unfinished_names = pending_steps.keys() | {task.step.name for task in self._tasks}
                ready_steps = [
                    step for name, step in pending_steps.items() if dependencies[name].isdisjoint(unfinished_names)
                ]
                for step in ready_steps:
                    del pending_steps[step.name]
                    self._start_step(step)
                self._launch_pending_jobs()
                # A step without outputs is a validation, and the later steps may still be up to date.
                is_rebuilding = any(task.step.outputs and not task.step.is_summary for task in self._tasks)
                if is_rebuilding and has_local_training and self._core_count >= _MIN_CORES_FOR_PRELOAD:
                    self._job_manager.preload_libraries()
                if not ready_steps:
                    time.sleep(_POLL_SECONDS)
                for task in list(self._tasks):
                    self._poll_task(task)
        finally:
            self._stop_all_tasks()

    def _start_step(self, step: Step) -> None:
        if step.is_skipped:
            return
        stamp, commands = step.compute_stamp(self._exp), step.build_commands(self._job_count)
        if stamp.is_valid():
            print_status(f"stage {step.stage}, {step.name}: up to date")
            return
        print_status(f"stage {step.stage}, {step.name}: running")
        if not (sharding := step.sharding):
            self._submit_jobs(step, step.name, [Job(1, commands[0], stamp)], self._queues[step.queue])
            return
        # Publishing removes hidden .tmp files, so a shard's stamp exists only while its files are in staging.
        staging_directory = get_staging_directory(sharding.directory)
        signature = f"{stamp.signature}/{self._job_count}"
        jobs = []
        for number, command in enumerate(commands, 1):
            job_stamp = Stamp(str(staging_directory / f".done.{number}.tmp"), signature, sharding.list_files(number))
            if not job_stamp.is_valid():
                jobs.append(Job(number, command, job_stamp))
        if completed_count := self._job_count - len(jobs):
            print_status(f"{step.name}: {completed_count} of {self._job_count} jobs are up to date")
        else:
            remove_shards(sharding.directory, sharding.stem)
        merge_job = Job(1, sharding.build_merge_command(self._job_count), stamp)
        self._submit_jobs(step, step.name, jobs, self._queues[step.queue], merge_job)

    def _submit_jobs(self, step: Step, name: str, jobs: list[Job], queue: str, merge_job: Job | None = None) -> None:
        is_merge = name != step.name
        submissions = self._job_manager.prepare_submissions(name, jobs, queue, step.needs_preload and not is_merge)
        followers = [
            LogFollower(self._format_job_title(step, job), self._job_manager.get_log_path(name, job.number))
            for job in ([] if is_merge or step.is_summary else jobs[:_MAX_FOLLOWED_JOBS])
        ]
        self._tasks.append(_Task(step, name, jobs, submissions, followers, merge_job))

    def _format_job_title(self, step: Step, job: Job) -> str:
        has_several_jobs = step.sharding and self._job_count > 1
        return f"{step.name} (job {job.number} of {self._job_count})" if has_several_jobs else step.name

    def _launch_pending_jobs(self) -> None:
        """Start every submission to a queue, and each local job for which a core and its GPUs are available."""
        running_jobs = [
            device_ids
            for task in self._tasks
            if task.is_local
            for process, device_ids in zip(task.processes, task.assigned_gpus, strict=True)
            if process.poll() is None
        ]
        for task in self._tasks:
            for submission in task.submissions[len(task.processes) :]:
                if not task.is_local:
                    task.processes.append(submission.start({}))
                    continue
                device_ids = self._allocate_resources(task, running_jobs)
                if device_ids is None:
                    break
                task.processes.append(submission.start(self._build_environment(task, device_ids)))
                task.assigned_gpus.append(device_ids)
                running_jobs.append(device_ids)

    def _allocate_resources(self, task: _Task, running_jobs: list[list[str]]) -> list[str] | None:
        """Return the GPUs for one more job of `task`, or None if it has to wait.

        `running_jobs` holds the GPUs of each local job. A job counts as one core, or as one for each of its GPUs.
        """
        if sum(max(1, len(device_ids)) for device_ids in running_jobs) >= self._core_count:
            return None
        return (
            self._gpu_pool.select_devices(task.gpu_count, chain.from_iterable(running_jobs)) if task.gpu_count else []
        )

    def _build_environment(self, task: _Task, device_ids: list[str]) -> dict[str, str]:
        environment, concurrency = {}, len(task.jobs)
        if device_ids:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(device_ids)
            concurrency = min(concurrency, len(self._gpu_pool.device_ids) * self._gpu_pool.jobs_per_gpu)
        if concurrency > 1:
            environment["OMP_NUM_THREADS"] = str(max(1, self._core_count // concurrency))
        return environment

    def _poll_task(self, task: _Task) -> None:
        has_exited = len(task.processes) == len(task.submissions) and not task.running_count
        for follower in task.followers:
            follower.forward_new_lines()
        if not has_exited:
            return
        task.end_time = task.end_time or time.monotonic()
        if failed_jobs := [job for job in task.jobs if not job.stamp.is_valid()]:
            is_failure_certain = any(process.returncode for process in task.processes) or task.is_local
            if not is_failure_certain and time.monotonic() - task.end_time < _FILE_SYSTEM_TIMEOUT_SECONDS:
                return
            log_paths = [self._job_manager.get_log_path(task.name, failed_jobs[0].number)]
            log_paths += [submission.log_path for submission in task.submissions]
            title_suffix = f", with {len(failed_jobs) - 1} more," if len(failed_jobs) > 1 else ""
            raise UserError(
                describe_failure(self._format_job_title(task.step, failed_jobs[0]) + title_suffix, log_paths)
            )
        self._tasks.remove(task)
        for follower in task.followers:
            follower.close()
        if task.merge_job:
            self._submit_jobs(task.step, f"{task.name}.merge", [task.merge_job], "")

    def _stop_all_tasks(self) -> None:
        for task in self._tasks:
            for follower in task.followers:
                follower.close()
            for process in task.processes:
                process.terminate()
        self._job_manager.terminate_all_jobs()
        for task in self._tasks:
            for process in task.processes:
                process.wait()
