import os
import random
import resource
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from tests.support import TINY_RUN, read_results, start_sslkd, wait_until

RUN = ["run", "--data=data", "--exp=exp", "--budgets=50", *TINY_RUN]


def assert_same_results(finished):
    assert read_results(Path("exp")) == read_results(finished.exp)
    for name in ("weights.npz", "test.post.ark"):
        assert Path("exp/50/student", name).read_bytes() == (finished.exp / "50/student" / name).read_bytes()


def test_results_are_unchanged_by_kills_at_random_times(cli, data, finished):
    """Each kill is a random delay after a step starts, so that every stage is hit on a machine of any speed."""
    rng, kill_count = random.Random(0), 0
    while kill_count < 24:
        process = start_sslkd(*RUN, "--nj=2", start_new_session=True)
        remaining_steps = rng.randint(1, 3)
        for line in process.stderr:
            remaining_steps -= line.endswith("running\n")
            if not remaining_steps:
                break
        time.sleep(rng.uniform(0, 0.6 if line.startswith(("stage 1", "stage 2", "stage 3")) else 3))
        # Signal only the scheduler, which leaves orphans, or its whole process group.
        send_signal = rng.choice([os.kill, os.killpg])
        signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        with suppress(ProcessLookupError):
            send_signal(process.pid, signal_number)
        _, stderr = process.communicate()
        assert "Traceback" not in stderr
        kill_count += process.returncode != 0
        if not process.returncode:
            assert_same_results(finished)
            subprocess.run(["rm", "-r", "exp/stamps"], check=True)
    cli(*RUN, "--nj=2")
    assert_same_results(finished)


def test_a_run_resumes_after_write_errors(cli, data, finished):
    for size_limit in (3000, 100_000, 400_000):
        process = start_sslkd(
            *RUN,
            preexec_fn=lambda size_limit=size_limit: resource.setrlimit(
                resource.RLIMIT_FSIZE, (size_limit, size_limit)
            ),
        )
        _, stderr = process.communicate()
        assert process.returncode == 1 and "File too large" in stderr and "Traceback" not in stderr
    cli(*RUN)
    assert_same_results(finished)


def block_first_recording(data):
    """Make the job that reads the first recording block until the file 'go' exists."""
    wav_scp = data / "train/wav.scp"
    first_line, *other_lines = wav_scp.read_text().splitlines()
    key, audio = first_line.split()
    wait_command = "echo $PPID >started; for n in $(seq 900); do [ -e ./'g'* ] && break; sleep 0.1; done"
    wav_scp.write_text("\n".join([f"{key} {wait_command}; cat {audio} |", *other_lines]))


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_a_concurrent_run_is_refused_and_a_rerun_terminates_orphans(cli, data):
    block_first_recording(data)
    first_run = start_sslkd(*RUN)
    wait_until(lambda: Path("started").exists() and Path("started").read_text())
    assert "another run is using it" in cli.expect_error(*RUN)
    first_run.kill()
    first_run.communicate()
    orphan_pid = Path("started").read_text().strip()
    assert is_alive(orphan_pid)
    second_run = start_sslkd(*RUN, "--stop-stage=1")
    wait_until(lambda: Path("started").read_text().strip() not in ("", orphan_pid))
    assert not is_alive(orphan_pid)
    Path("go").touch()
    assert second_run.communicate() and second_run.returncode == 0
