"""The `sslkd` program. Commands import their libraries only when they run, so that start-up is fast."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from sslkd import __version__
from sslkd.cli import (
    ctc,
    ctc_training,
    data,
    encoders,
    features,
    hmm,
    models,
    pipeline,
    propagation,
    recordings,
    scoring,
    selftrain,
    streaming,
    transcripts,
    transforms,
    words,
)
from sslkd.cli.base import PATH
from sslkd.cli.command_groups import SectionedGroup
from sslkd.errors import UserError, format_error
from sslkd.io.scope import CommandScope, enter_scope, get_scope

_MODULES = (
    ctc,
    ctc_training,
    pipeline,
    data,
    encoders,
    features,
    propagation,
    hmm,
    models,
    recordings,
    scoring,
    selftrain,
    streaming,
    transcripts,
    transforms,
    words,
)
_PIPELINE_COMMANDS = ("run", "demo", "run-job", "serve-jobs")


@click.group(cls=SectionedGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="sslkd")
def sslkd() -> None:
    """Train acoustic models on a little labelled speech and a lot of unlabelled speech, in Kaldi-style stages.

    Start with 'sslkd demo exp/demo', then 'sslkd run --help'.
    """


for module in _MODULES:
    for member in vars(module).values():
        if isinstance(member, click.Command):
            sslkd.add_command(member)


@sslkd.command("run-job", hidden=True)
@click.argument("job_file", type=PATH)
@click.argument("number", type=int)
def run_job(job_file: Path, number: int) -> int:
    """Run one job of 'sslkd run'."""
    from sslkd.workflow import jobs

    return jobs.run_job(job_file, number, execute_command)


@sslkd.command("serve-jobs", hidden=True)
@click.pass_context
def serve_jobs(context: click.Context) -> int:
    """Fork the local jobs of 'sslkd run'."""
    from sslkd.workflow.fork_server import serve_fork_requests

    job_file, number = serve_fork_requests()
    return context.invoke(run_job, job_file=job_file, number=number)


def _create_scope(command: str) -> CommandScope:
    """A pipeline command writes only logs and stamps itself. Each of its steps gets a scope of its own."""
    if command in _PIPELINE_COMMANDS:
        return CommandScope(is_pipeline=True)
    return CommandScope(command, get_scope().is_pipeline)


def execute_command(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status. A user error is printed as one line on standard error."""
    command = arguments[0] if arguments and arguments[0] in sslkd.commands else ""
    name = f"sslkd {command}".rstrip()
    logging.basicConfig(level=logging.WARNING, format=f"{name}: %(message)s", force=True)
    logging.getLogger("sslkd").setLevel(logging.INFO)
    try:
        with enter_scope(_create_scope(command)):
            return sslkd.main(list(arguments), "sslkd", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        message, status = f"{' '.join(error.format_message().split())} (see '{name} --help')", 2
    except click.Abort:
        message, status = "interrupted", 128 + signal.SIGINT
    except MemoryError:
        message, status = "out of memory", 1
    except (UserError, OSError) as error:
        message, status = format_error(error), 1
    print(f"{name}: error: {message}", file=sys.stderr)
    return status


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # sslkd's worker threads use all cores; BLAS threads would compete with them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Raising SystemExit runs the handlers that remove incomplete outputs.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Importing torch creates many long-lived objects, and garbage collection over them costs tenths of a second.
    gc.set_threshold(100_000)
    statuses: list[int] = []
    atexit.register(_exit_without_teardown, statuses)  # registered before the libraries' handlers, so it runs last
    statuses.append(execute_command(sys.argv[1:]))
    sys.exit(statuses[0])


def _exit_without_teardown(statuses: list[int]) -> None:
    """Skip interpreter teardown, which takes half a second with PyTorch. If a flush fails, Python reports it."""
    with suppress(OSError):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        for status in statuses:
            os._exit(status)
