"""--cmd, with a mock of Kaldi's run.pl and with a real Slurm."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from sslkd.models.storage import Model
from sslkd.workflow.jobs import JobManager
from sslkd.workflow.queues import QueueProgram
from sslkd.workflow.scheduler import Scheduler
from sslkd.workflow.step import Step
from tests.conftest import require_program
from tests.support import (
    SSLKD,
    TINY_RUN,
    TINY_TRAIN,
    make_corpus,
    make_frames,
    read_file_lines,
    read_results,
    wait_until,
)

# Like the real scripts, it substitutes JOB everywhere, and passes its arguments unquoted to a shell.
MOCK_QUEUE_SCRIPT = r"""#!/usr/bin/env bash
echo "$*" >>calls
while [[ $1 == --* ]]; do shift 2; done
range=${1#JOB=} log=$2
shift 2
echo "$log" >>log_patterns
unset HF_HOME NUMBA_CACHE_DIR HF_TOKEN
cat "$2" "$(dirname "$2")"/*.json >>job_files 2>/dev/null
for job in $(seq "${range%:*}" "${range#*:}"); do
  if [[ -e fail.$job && $log == *mfcc.train* ]]; then
    echo "node $job ran out of memory" >${log//JOB/$job}; status=1
  else
    bash -c "( ${*//JOB/$job} ) >${log//JOB/$job} 2>&1" || status=1
  fi
done
exit ${status:-0}
"""
SHELL_UNSAFE_NAME = 'my JOB\'s "dir", $HOME 100%a'


@pytest.fixture
def queue(cli):
    Path("queue.sh").write_text(MOCK_QUEUE_SCRIPT)
    Path("queue.sh").chmod(0o755)
    return "./queue.sh"


def test_shell_unsafe_paths_and_a_separate_training_queue(cli, queue, finished):
    data, exp = make_corpus(Path(SHELL_UNSAFE_NAME, "data").absolute()), Path(SHELL_UNSAFE_NAME, "exp")
    queue_flags = ["--nj=3", "--cmd", f"{queue} --mem 2G", "--train-cmd", f"{queue} --gpu 1"]
    cli("run", "--data", data, "--exp", exp, "--budgets=50", "--stop-stage=6", *TINY_RUN, *queue_flags)
    assert (exp / "50/student/weights.npz").read_bytes() == (finished.exp / "50/student/weights.npz").read_bytes()
    assert sum(call.startswith("--gpu 1 JOB=1:1") for call in read_file_lines("calls")) == 3
    assert sum(call.startswith("--mem 2G JOB=1:3") for call in read_file_lines("calls")) == 4
    assert (exp / "50/post/post.3.ark").exists() and not list(Path().glob(".sslkd*"))


def test_only_failed_shards_are_run_again(cli, queue, data, capfd):
    command = ["run", "--data=data", "--exp=exp", "--stop-stage=1", "--nj=4", "--cmd", queue]
    Path("fail.3").touch()
    process = subprocess.run([*SSLKD, *command], capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.endswith(
        "exp/log/mfcc.train.3.log, ends:\n  node 3 ran out of memory\n"
    )
    Path("fail.3").unlink()
    Path("calls").unlink()
    cli(*command)
    assert [call.split()[0] for call in read_file_lines("calls") if "mfcc.train" in call] == ["JOB=3:3"]
    assert len(read_file_lines("exp/feats/train/feats.scp")) == 40


def test_resumed_arrays_have_distinct_log_patterns(cli, queue, data):
    command = ["run", "--data=data", "--exp=exp", "--stop-stage=1", "--nj=4", "--cmd", queue]
    for job_number in 1, 3, 4:
        Path(f"fail.{job_number}").touch()
    assert subprocess.run([*SSLKD, *command], capture_output=True).returncode == 1
    for name in "fail.1", "fail.3", "log_patterns":
        Path(name).unlink()
    stderr = subprocess.run([*SSLKD, *command], capture_output=True, text=True).stderr
    assert stderr.endswith("exp/log/mfcc.train.4.log, ends:\n  node 4 ran out of memory\n")
    patterns = [pattern for pattern in read_file_lines("log_patterns") if "mfcc.train" in pattern]
    assert len(patterns) == len(set(patterns)) == 2
    for job_number in 1, 2, 3:
        assert f"--shard={job_number}/4" in read_file_lines(f"exp/log/mfcc.train.{job_number}.log")[0]


def test_cache_variables_are_forwarded_and_tokens_are_not(cli, queue, monkeypatch):
    variables = {
        "HF_HOME": str(Path(SHELL_UNSAFE_NAME).absolute()),
        "NUMBA_CACHE_DIR": "numba",
        "HF_TOKEN": "hf_mock_token",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    make_frames(Path())
    Path("job.sh").write_text(f"printenv {' '.join(variables)} >job_environment; cat feats.ark")
    step = Step(1, "copy", ["copy-feats", "ark:sh job.sh |", "ark:copy.ark"], [], [Path("copy.ark")], "cmd")
    Scheduler(Path.cwd(), JobManager(Path.cwd() / "log"), cmd=queue).run([step])
    assert read_file_lines("job_environment") == [variables["HF_HOME"], "numba"]
    assert "copy-feats" in Path("job_files").read_text() and "hf_mock_token" not in Path("job_files").read_text()


@pytest.mark.parametrize(
    ("program", "config", "max_index"),
    [
        ("queue.pl", "MaxArraySize = 5", 1000),
        ("utils/slurm.pl", "MaxArraySize            = 101", 100),
        ("sbatch", "MaxArraySize = 4000001\nSchedulerParameters = bf_continue,max_array_tasks=7", 7),
        ("sbatch", "MaxArraySize = 0", 1),
    ],
)
def test_arrays_cover_all_jobs_within_the_index_limit(cli, monkeypatch, program, config, max_index):
    Path("scontrol").write_text(f"#!/bin/sh\necho '{config}'")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    job_numbers, queue_program = [2, *range(5, 2500), 10000], QueueProgram(program)
    arrays = list(queue_program.split_into_arrays(job_numbers))
    assert [index + array.offset for array in arrays for index in array.indices] == job_numbers
    assert min(array.indices[0] for array in arrays) == 1 and max(array.indices[-1] for array in arrays) == max_index
    command = queue_program.build_command("name", arrays[0], "log", "job.sh")
    assert any(word.startswith(("--array=", "JOB=")) for word in command) == (config != "MaxArraySize = 0")


def test_a_missing_queue_program_is_refused(cli, data):
    assert "queue.pl is not" in cli.expect_error("run", "--data=data", "--exp=exp", "--cmd=queue.pl --mem 2G")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    """A private one-node cluster, on loopback only."""
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        require_program(program)
    host = socket.gethostname().split(".")[0]
    if os.geteuid() or not socket.gethostbyname(host).startswith("127."):
        pytest.skip("needs root, and a host name that resolves to loopback")
    with ExitStack() as stack:
        state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        state_dir.chmod(0o755)
        (state_dir / "key").touch(0o600)
        (state_dir / "key").write_bytes(os.urandom(128))
        address, ports = socket.gethostbyname(host), (find_free_port(), find_free_port())
        (state_dir / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={host}({address})\nSlurmctldPort={ports[0]}\nSlurmdPort={ports[1]}\n"
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\nProctrackType=proctrack/linuxproc\n"
            "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides\n"
            "SchedulerParameters=batch_sched_delay=0,sched_min_interval=100000,sched_interval=1\nMpiDefault=none\n"
            "MaxArraySize=3\n"
            f"SlurmUser={getpass.getuser()}\n"
            f"AuthInfo=socket={state_dir}/socket\nStateSaveLocation={state_dir}\n"
            f"SlurmdSpoolDir={state_dir}\nSlurmctldPidFile={state_dir}/ctld.pid\nSlurmdPidFile={state_dir}/d.pid\n"
            f"NodeName={host} NodeAddr={address} CPUs=4 RealMemory=2000\n"
            "PartitionName=shared Nodes=ALL Default=YES State=UP\n"
        )
        monkeypatch.setenv("SLURM_CONF", str(state_dir / "slurm.conf"))

        def start_daemon(*command):
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start_daemon("munged", "-F", "-f", *(f"--{option}={state_dir / name}" for option, name in files.items()))
        wait_until((state_dir / "socket").exists)
        start_daemon("slurmctld", "-D", "-c")
        start_daemon("slurmd", "-D")
        wait_until(lambda: "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True).stdout)
        socket_rows = [line.split() for line in read_file_lines("/proc/net/tcp")[1:]]
        assert all(row[1][6:8] == "7F" for row in socket_rows if row[3] == "0A" and int(row[1][-4:], 16) in ports)
        yield


def test_two_ranks_under_srun_match_one_rank(cli, slurm, monkeypatch):
    make_frames(Path())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    train = ["train", "--role=teacher", *TINY_TRAIN, "--batch-size=32", "--device=cpu"]
    train += ["--feats=scp:feats.scp", "--ali=scp:ali.scp"]
    cli(*train, "one")
    subprocess.run(["srun", "--ntasks=2", *SSLKD, *train, "--srun", "two"], check=True)
    single_rank_weights, two_rank_weights = (Model.read(Path(name)).weights for name in ("one", "two"))
    assert all((single_rank_weights[name] == two_rank_weights[name]).all() for name in single_rank_weights)


def test_sbatch_results_match_local_results(cli, slurm, finished):
    data, exp = make_corpus(Path(SHELL_UNSAFE_NAME, "data").absolute()), Path(SHELL_UNSAFE_NAME, "exp")
    cli("run", "--data", data, "--exp", exp, "--budgets=50", *TINY_RUN, "--nj=3", "--cmd=sbatch --time=5")
    assert read_results(exp) == read_results(finished.exp)
