"""A step of the pipeline, and the stamp that records that it is up to date."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from sslkd import __version__
from sslkd.io.atomic import get_staging_directory, write_lines
from sslkd.io.fingerprint import fingerprint_path, fingerprint_sources

Queue = Literal["local", "cmd", "train_cmd"]


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _fingerprint_outputs(paths: Sequence[str | Path]) -> str:
    return _compute_digest([fingerprint_path(Path(path)) for path in paths])


class Stamp(NamedTuple):
    """A file that associates a signature (settings, inputs, version) with the outputs produced under it."""

    path: str
    signature: str
    outputs: Sequence[str]

    def _compute_content(self) -> str:
        return f"{self.signature} {_fingerprint_outputs(self.outputs)}"

    def is_valid(self) -> bool:
        """Return whether the file matches both the signature and the current outputs."""
        path = Path(self.path)
        return path.is_file() and path.read_text(errors="replace").strip() == self._compute_content()

    def write(self) -> None:
        """Record the signature and the current outputs."""
        write_lines(Path(self.path), [self._compute_content()])


@dataclass(frozen=True)
class Sharding:
    """Jobs write into the directory's staging area, and merge-shards then publishes it."""

    directory: Path
    stem: str | None = None
    """The jobs write STEM.JOB.ark and STEM.JOB.scp, or lat.JOB.gz if this is None."""

    def list_files(self, job_number: int) -> list[str]:
        """Return the paths that job `job_number` writes in the staging directory."""
        names = (
            [f"{self.stem}.{job_number}.ark", f"{self.stem}.{job_number}.scp"]
            if self.stem
            else [f"lat.{job_number}.gz"]
        )
        return [str(get_staging_directory(self.directory) / name) for name in names]

    def build_arguments(self, job_number: int, job_count: int) -> list[str]:
        """Return the output argument and the --shard flag of one job."""
        output = ("ark,scp:" if self.stem else "") + ",".join(self.list_files(job_number))
        return [output, f"--shard={job_number}/{job_count}"]

    def build_merge_command(self, job_count: int) -> list[str]:
        """Return the command that publishes the shards of `job_count` jobs."""
        stem_flags = [f"--stem={self.stem}"] if self.stem else []
        return ["merge-shards", f"--nj={job_count}", *stem_flags, str(self.directory)]


@dataclass(frozen=True)
class Step:
    """One sslkd command with its input and output paths, from which dependencies and stamps are derived."""

    stage: int
    name: str
    command: Sequence[object]
    """The arguments of an sslkd command. With `sharding`, they exclude the output."""
    inputs: Sequence[Path]
    outputs: Sequence[Path]
    queue: Queue = "local"
    sharding: Sharding | None = None
    sources: Sequence[str] = ()
    """Further inputs: files that are fingerprinted by size and time, or commands ('... |')."""
    gpu_count: int = 0
    """The number of GPUs that each job uses, on a machine that has any."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """The values that `command` takes from presets and defaults, so that editing those invalidates the stamp."""
    needs_preload: bool = False
    """Its local jobs import large libraries, so they are forked from a process that has imported those."""
    is_summary: bool = False
    """It only summarises other steps' outputs: its log is not forwarded, and running it starts no preloading."""
    guard: Path | None = None
    """An earlier step's output. If that file is empty, this step does not run, and its outputs must not be read."""

    @property
    def is_skipped(self) -> bool:
        """Whether `guard` has been written, and is empty."""
        return self.guard is not None and self.guard.is_file() and not self.guard.stat().st_size

    def build_commands(self, job_count: int) -> list[list[str]]:
        """Return one command for each job: `job_count` if the step is sharded, and otherwise one."""
        arguments = list(map(str, self.command))
        if not self.sharding:
            return [arguments]
        return [
            arguments + self.sharding.build_arguments(job_number, job_count) for job_number in range(1, job_count + 1)
        ]

    def get_stamp_path(self, exp: Path) -> Path:
        """Return the path of the step's stamp in the experiment directory `exp`."""
        return exp / "stamps" / self.name

    def matches_stamped_outputs(self, exp: Path) -> bool:
        """Return whether the outputs are as the last successful run left them, whatever its signature was."""
        path = self.get_stamp_path(exp)
        return path.is_file() and _fingerprint_outputs(self.outputs) in path.read_text(errors="replace")

    def compute_stamp(self, exp: Path) -> Stamp:
        """Return the expected stamp. It excludes the job count and the queue, which do not affect the outputs."""
        inputs = [fingerprint_path(path) for path in self.inputs]
        invocation = [__version__, list(map(str, self.command)), sorted(self.settings.items())]
        signature = _compute_digest([invocation, inputs, fingerprint_sources(self.sources)])
        return Stamp(str(self.get_stamp_path(exp)), signature, list(map(str, self.outputs)))

    def is_current(self, exp: Path) -> bool:
        """Return whether the stamp is valid or, for a step run by hand without one, no input is newer."""
        stamp = self.compute_stamp(exp)
        if Path(stamp.path).exists():
            return stamp.is_valid()
        if not self.outputs[0].exists():
            return False
        output_mtime = self.outputs[0].stat().st_mtime_ns
        return all(path.stat().st_mtime_ns <= output_mtime for path in self.inputs if path.exists())

    def depends_on(self, other: "Step") -> bool:
        """Return whether this step must wait for `other`."""
        # A step without outputs is a validation, which must pass before the rest of its stage starts.
        is_validation = not other.outputs and other.stage == self.stage and other is not self
        return is_validation or not {*self.inputs, self.guard}.isdisjoint(other.outputs)


def collect_dependencies(targets: Sequence[Step], candidates: Sequence[Step]) -> list[Step]:
    """Return the `candidates` that `targets` need, directly or not. `candidates` must be in execution order."""
    required_steps = list(targets)
    for step in reversed(candidates):
        if any(later.depends_on(step) for later in required_steps):
            required_steps.append(step)
    return required_steps[len(targets) :][::-1]


def list_outdated_steps(steps: Sequence[Step], exp: Path) -> list[Step]:
    """Return the `steps`, in execution order, whose stamps do not match, and those that read what these write."""
    outdated_steps, outdated_paths = [], set[Path | None]()
    for step in steps:
        reads_outdated_path = not outdated_paths.isdisjoint([*step.inputs, step.guard])
        if reads_outdated_path or not (step.is_skipped or step.compute_stamp(exp).is_valid()):
            outdated_steps.append(step)
            outdated_paths.update(step.outputs)
    return outdated_steps
