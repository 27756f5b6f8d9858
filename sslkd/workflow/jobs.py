"""Runs jobs locally or through a queue.

A job reads its command from a job file, so no user-supplied path passes through a queue's shell. It holds a lock while
it runs, and exits when its job file is removed. A later run can therefore terminate and await orphans on any machine.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sslkd.errors import UserError
from sslkd.io.atomic import write_json, write_lines
from sslkd.workflow.fork_server import ForkedProcess, ForkServer
from sslkd.workflow.queues import JobArray, QueueProgram, build_job_script
from sslkd.workflow.step import Stamp

log = logging.getLogger(__name__)

_SHELL_SAFE_PATH = re.compile(r"[\w./+@][\w./+@-]*", re.ASCII)
_POLL_SECONDS = 0.25
_TERMINATION_TIMEOUT_SECONDS = 5.0
_CAN_FORK = sys.platform == "linux"


class Job(NamedTuple):
    """One sslkd command. `number` counts the jobs of a step from 1, as Kaldi's JOB does."""

    number: int
    command: Sequence[str]
    stamp: Stamp


class Submission(NamedTuple):
    """One child process, which runs a local job or waits for a job array on a queue."""

    start: Callable[[dict[str, str]], subprocess.Popen | ForkedProcess]
    """Starts the process, with the environment variables to add as its argument."""
    log_path: Path
    is_local: bool = True


def _spawn_process(command: list[str], log_path: Path, environment: dict[str, str]) -> subprocess.Popen:
    with open(log_path, "wb") as stream:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=os.environ | environment
        )


def run_job(job_file: Path, number: int, execute_command: Callable[[Sequence[str]], int]) -> int:
    """Run job `number` of `job_file` in this process, write its stamp on success, and return its exit status."""
    # Never closed: the lock must be held until the process exits.
    fcntl.flock(os.open(job_file.with_suffix(f".{number}.lock"), os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX)
    try:
        description = json.loads(job_file.read_bytes())
    except FileNotFoundError:
        raise UserError("the run that submitted this job has ended") from None
    threading.Thread(target=_watch_job_file, args=(job_file,), daemon=True).start()
    os.chdir(description["directory"])
    _, command, stamp = next(job for job in description["jobs"] if job[0] == number)
    print(f"# {shlex.join(['sslkd', *command])}", file=sys.stderr, flush=True)
    exit_status = execute_command(command)
    if not exit_status:
        Stamp(*stamp).write()
    return exit_status


def _watch_job_file(job_file: Path) -> None:
    while job_file.exists():
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_TERMINATION_TIMEOUT_SECONDS)
    os._exit(1)


class JobManager:
    """Creates the job files, scripts and submissions of one run, and terminates its jobs."""

    def __init__(self, log_directory: Path, preload_modules: Sequence[str] = ()) -> None:
        self._log_directory, self._job_directory = log_directory, log_directory / "jobs"
        self._run_id = uuid.uuid4().hex[:8]
        self._log_symlink: Path | None = None
        self._fork_server = ForkServer(preload_modules)
        self._queue_programs: dict[str, QueueProgram] = {}
        self._job_directory.mkdir(parents=True, exist_ok=True)

    def get_log_path(self, name: str, number: int) -> Path:
        """Return the log of job `number` of the task `name`."""
        return self._log_directory / f"{name}.{number}.log"

    def terminate_all_jobs(self) -> None:
        """Terminate the jobs of this and earlier runs. Those that are still queued will exit when they start."""
        for job_file in self._job_directory.glob("*.json"):
            job_file.unlink()
        self._fork_server.close()
        for path in self._job_directory.glob("*.lock"):
            with open(path, "ab") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    log.debug("waiting for the job %s to stop", path.stem)
                    fcntl.flock(lock, fcntl.LOCK_EX)
        for path in self._job_directory.iterdir():
            with suppress(OSError):
                path.unlink()
        if self._log_symlink:
            self._log_symlink.unlink(missing_ok=True)

    def preload_libraries(self) -> None:
        """Start importing the libraries of forked jobs in the background."""
        if _CAN_FORK:
            self._fork_server.start_server()

    def prepare_submissions(self, name: str, jobs: Sequence[Job], queue: str, needs_preload: bool) -> list[Submission]:
        """Write the job file of `jobs`, and return their submissions. An empty `queue` runs them locally."""
        job_file = self._job_directory / f"{self._run_id}.{name}.json"
        write_json(job_file, {"directory": os.getcwd(), "jobs": jobs})
        for job in jobs:
            self.get_log_path(name, job.number).unlink(missing_ok=True)
        job_command = [sys.executable, "-P", "-m", "sslkd", "run-job", str(job_file)]
        if queue:
            return self._prepare_queue_submissions(name, jobs, queue, job_file, job_command)
        submissions = []
        for job in jobs:
            log_path = self.get_log_path(name, job.number)
            if needs_preload and _CAN_FORK:
                start = partial(self._fork_server.start_job, job_file, job.number, log_path)
                submissions.append(Submission(start, log_path))
            else:
                command = [*job_command, str(job.number)]
                submissions.append(Submission(partial(_spawn_process, command, log_path), log_path))
        return submissions

    def _prepare_queue_submissions(
        self, name: str, jobs: Sequence[Job], queue: str, job_file: Path, job_command: list[str]
    ) -> list[Submission]:
        if queue not in self._queue_programs:
            self._queue_programs[queue] = QueueProgram(queue)
        program, safe_log_directory = self._queue_programs[queue], self._get_shell_safe_log_directory()
        submissions: list[Submission] = []
        for array in program.split_into_arrays([job.number for job in jobs]):
            script = job_file.with_suffix(f".{array.first_number}.sh")
            write_lines(script, build_job_script(job_command, array.offset))
            # queue.pl and slurm.pl name their own files after the log pattern, so no two arrays may share one.
            log_stem = self._link_array_logs(name, array) if submissions or array.offset else name
            safe_script = str(safe_log_directory / script.relative_to(self._log_directory))
            command = program.build_command(name, array, f"{safe_log_directory}/{log_stem}", safe_script)
            log_path = self._log_directory / f"{name}.submit.{array.first_number}.log"
            submissions.append(Submission(partial(_spawn_process, command, log_path), log_path, is_local=False))
        return submissions

    def _link_array_logs(self, name: str, array: JobArray) -> str:
        """Return a log stem that is unique to `array`, and make each job's log path a symlink to its log."""
        log_stem = f"{name}.from-{array.first_number}"
        for index in array.indices:
            target = self.get_log_path(log_stem, index)
            target.unlink(missing_ok=True)
            self.get_log_path(name, index + array.offset).symlink_to(target.name)
        return log_stem

    def _get_shell_safe_log_directory(self) -> Path:
        """Return a path to the log directory that is safe for run.pl, which does not quote it and substitutes JOB."""
        for path in (self._log_directory, Path(os.path.relpath(self._log_directory))):
            is_shell_safe = _SHELL_SAFE_PATH.fullmatch(str(path)) and "JOB" not in str(path)
            if is_shell_safe and path.exists() and path.samefile(self._log_directory):
                return path
        self._log_symlink = Path(f".sslkd-jobs-{hashlib.sha256(os.fsencode(self._log_directory)).hexdigest()[:12]}")
        if not self._log_symlink.is_symlink():
            self._log_symlink.symlink_to(self._log_directory)
        return self._log_symlink
