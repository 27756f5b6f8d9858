"""Starts local jobs as forks of one process that has imported large libraries, which saves seconds for each job."""

import gc
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

_MAX_REQUEST_BYTES = 1 << 16


class ForkedProcess:
    """The subset of Popen that the scheduler uses. A job's stamp, not `returncode`, shows whether it succeeded."""

    returncode = 0

    def __init__(self, exit_pipe: Connection) -> None:
        """Only the job holds the write end of `exit_pipe`, so end-of-file means that it has exited."""
        self._exit_pipe = exit_pipe

    def poll(self) -> int | None:
        """Return `returncode` if the job has exited, and otherwise None."""
        return self.returncode if self._exit_pipe.poll() else None

    def wait(self) -> None:
        """Block until the job exits."""
        self._exit_pipe.poll(None)

    def terminate(self) -> None:
        """Do nothing: a job exits when its job file is removed."""


class ForkServer:
    """The scheduler's client of the server process, which starts with the first job or with `start_server`."""

    def __init__(self, preload_modules: Sequence[str]) -> None:
        self._preload_modules = preload_modules
        self._server: subprocess.Popen | None = None

    def start_server(self) -> None:
        """Start the fork server, unless it is running; this does not wait for its imports."""
        if not self._server:
            self._channel, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with server_socket:
                command = [sys.executable, "-P", "-m", "sslkd", "serve-jobs"]
                self._server = subprocess.Popen(
                    command, stdin=server_socket.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
            self._channel.send(json.dumps(self._preload_modules).encode())

    def start_job(self, job_file: Path, job_number: int, log_path: Path, environment: dict[str, str]) -> ForkedProcess:
        """Fork job `job_number` of `job_file`, with the variables of `environment` added."""
        self.start_server()
        read_end, write_end = Pipe(duplex=False)
        with write_end, open(log_path, "wb") as log:
            request = json.dumps([str(job_file), job_number, environment]).encode()
            socket.send_fds(self._channel, [request], [log.fileno(), write_end.fileno()])
        return ForkedProcess(read_end)

    def close(self) -> None:
        """Stop the server, and wait for it and its jobs to exit."""
        if self._server:
            self._channel.close()
            self._server.wait()
            self._server = None


def serve_fork_requests() -> tuple[Path, int]:
    """Serve the socket on standard input. Return the job file and the job number, only in each forked child."""
    with socket.fromfd(0, socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel, open(os.devnull) as null_stream:
        os.dup2(null_stream.fileno(), 0)
        preload_error = _preload_modules(json.loads(channel.recv(_MAX_REQUEST_BYTES)))
        gc.freeze()
        while (received := socket.recv_fds(channel, _MAX_REQUEST_BYTES, 2))[0]:
            job_file, job_number, environment = json.loads(received[0])
            log_fd, exit_pipe_fd = received[1]
            if not os.fork():
                os.dup2(log_fd, 1)
                os.dup2(log_fd, 2)
                os.environ.update(environment)
                if preload_error:
                    raise preload_error
                return Path(job_file), job_number
            os.close(log_fd)
            os.close(exit_pipe_fd)
            _reap_children(os.WNOHANG)
    _reap_children(0)
    os._exit(0)


def _reap_children(flags: int) -> None:
    """Reap exited jobs, which also adds their CPU time and memory to the parent's resource usage."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, flags)[0]:
            pass


def _preload_modules(names: Sequence[str]) -> Exception | None:
    """Import `names`, and return any exception: the server has no log, so each job raises it in its own."""
    try:
        for name in names:
            import_module(name)
        # Numba loads most of itself only when it first compiles, or reads its cache.
        if "numba" in names:
            import_module("numba.core.registry").cpu_target.target_context.refresh()
    except Exception as error:
        return error
    return None
