from pathlib import Path

import pytest

from sslkd.errors import UserError
from sslkd.workflow.jobs import JobManager
from sslkd.workflow.scheduler import Scheduler
from sslkd.workflow.step import Step


def run_forked_jobs(preload_modules):
    Path("text").write_text("utterance word\n")
    steps = [
        Step(stage, f"wer{stage}", ["compute-wer", "text", "text"], [], [], needs_preload=True) for stage in (1, 2)
    ]
    Scheduler(Path.cwd(), JobManager(Path.cwd() / "log", preload_modules)).run(steps)


def test_modules_are_imported_once_for_all_jobs(cli, monkeypatch):
    Path("counted.py").write_text("with open('imports', 'a') as stream: stream.write('x')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    run_forked_jobs(["counted"])
    assert Path("imports").read_text() == "x" and "%WER 0.00" in Path("log/wer2.1.log").read_text()


def test_an_import_error_fails_the_job(cli):
    with pytest.raises(UserError, match="No module named 'missing_module'"):
        run_forked_jobs(["missing_module"])
