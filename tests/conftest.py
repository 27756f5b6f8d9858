import os
import shutil
import subprocess
from typing import NamedTuple

import pytest
from hypothesis import settings

from sslkd.cli.main import execute_command
from tests.support import ROOT, SSLKD, TINY_RUN, make_corpus

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")

os.environ["PATH"] += f"{os.pathsep}{ROOT / '.kaldi/bin'}"
# An index out of bounds in a kernel raises, instead of corrupting memory. Checked kernels have a cache of their own.
os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(ROOT / ".pytest_cache/numba"))


def require_program(program):
    """CI installs every program, so there a missing one is a failure."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


class CommandOutput(NamedTuple):
    out: str
    err: str


class Cli:
    def __init__(self, capture):
        self._capture = capture

    def _run(self, arguments):
        self._capture.readouterr()
        return execute_command(list(map(str, arguments))), CommandOutput(*self._capture.readouterr())

    def __call__(self, *arguments):
        status, output = self._run(arguments)
        assert status == 0, output.err
        return output

    def expect_error(self, *arguments):
        """The one line of error."""
        status, output = self._run(arguments)
        last = output.err.splitlines()[-1]
        assert status != 0 and ": error: " in last and "Traceback" not in output.err, output.err
        return last


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs sslkd in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    return Cli(capfd)


@pytest.fixture(scope="session")
def kaldi():
    """Runs a line of shell with Kaldi's binaries, and returns its output."""
    require_program("compute-mfcc-feats")

    def run(line):
        process = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run


@pytest.fixture
def data(tmp_path):
    return make_corpus(tmp_path / "data")


class FinishedRun(NamedTuple):
    data: object
    exp: object
    out: str


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """One undisturbed run, which tests only read."""
    root = tmp_path_factory.mktemp("finished")
    data, exp = make_corpus(root / "data"), root / "exp"
    command = [*SSLKD, "run", "--data", data, "--exp", exp, "--budgets", "50", *TINY_RUN]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return FinishedRun(data, exp, process.stdout)
