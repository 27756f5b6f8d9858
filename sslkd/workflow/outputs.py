"""Protects a user's files at the output paths of steps.

A command checks the files in a directory's manifest itself, but replaces any other file that its arguments name.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sslkd.errors import UserError
from sslkd.io.manifest import read_manifest
from sslkd.workflow.job_logs import print_status
from sslkd.workflow.step import Step


def protect_outputs(selected_steps: Sequence[Step], all_steps: Sequence[Step], exp: Path) -> None:
    """Check the existing outputs of `selected_steps` that neither a manifest nor a stamp records.

    Raise UserError for one that its step cannot have written. Any other may be from a step that was run by hand or
    killed, or may have been edited, so it is copied to `exp`/backup and the step may replace it.
    """
    for step in selected_steps:
        paths = [path for path in _list_existing_files(step) if path.name not in read_manifest(path.parent)]
        if not paths or step.matches_stamped_outputs(exp):
            continue
        if not step.get_stamp_path(exp).exists() and not _has_prerequisites(step, all_steps):
            raise UserError(
                f"{paths[0]}: was not written by sslkd, and the step '{step.name}' would replace it; "
                "move it out of EXP, or choose another --exp"
            )
        for path in paths:
            backup_path = exp / "backup" / f"{path.relative_to(exp)}.{path.stat().st_mtime_ns}"
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, backup_path)
            print_status(f"{path}: is not recorded as the output of '{step.name}'; saved a copy as {backup_path}")


def _list_existing_files(step: Step) -> Iterator[Path]:
    """Yield the outputs of `step` that are files, and the archive beside each scp."""
    for output in step.outputs:
        paths = [output, output.with_suffix(".ark")] if output.suffix == ".scp" else [output]
        yield from filter(Path.is_file, paths)


def _has_prerequisites(step: Step, all_steps: Sequence[Step]) -> bool:
    """Return whether an earlier stage and every direct dependency of `step` have outputs."""
    producers = [other for other in all_steps if other.outputs]
    has_earlier_stage = any(other.outputs[0].exists() for other in producers if other.stage < step.stage)
    return has_earlier_stage and all(other.outputs[0].exists() for other in producers if step.depends_on(other))
