"""Sharding a table across jobs, and merging the jobs' outputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from sslkd.errors import UserError
from sslkd.io.atomic import get_staging_directory, publish_directory, remove_temporary_files, write_lines
from sslkd.io.description import get_description_path
from sslkd.io.specifiers import parse_location
from sslkd.io.textfile import read_lines

T = TypeVar("T")


class Shard(NamedTuple):
    """Job `number` of `shard_count`, counted from 1."""

    number: int = 1
    shard_count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Parse 'JOB/N', the value of --shard."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UserError(f"--shard {text}: expected JOB/N with JOB from 1 to N, such as 2/8")
        return cls(int(match[1]), int(match[2]))

    def select_items(self, items: Sequence[T]) -> Sequence[T]:
        """Return this shard's contiguous slice of `items`, so that concatenating the shards restores the order."""
        return items[len(items) * (self.number - 1) // self.shard_count : len(items) * self.number // self.shard_count]


def _list_shard_files(staging: Path, stem: str | None) -> dict[str, int]:
    """Return the job number of each file in `staging` that has a shard's name."""
    pattern = rf"{re.escape(stem)}\.(\d+)\.(?:ark|ark\.json|scp)" if stem else r"lat\.(\d+)\.gz"
    return {path.name: int(match[1]) for path in staging.glob("*") if (match := re.fullmatch(pattern, path.name))}


def remove_shards(directory: Path, stem: str | None) -> None:
    """Remove the shards and their temporary files from the staging directory, and keep any other file."""
    staging = get_staging_directory(directory)
    for name in _list_shard_files(staging, stem):
        (staging / name).unlink()
    remove_temporary_files(staging)


def merge_shards(directory: Path, stem: str | None, shard_count: int) -> None:
    """Concatenate STEM.1.scp to STEM.N.scp, and publish them and the shards from the staging directory."""
    staging = get_staging_directory(directory)
    names = {name for name, number in _list_shard_files(staging, stem).items() if number <= shard_count}
    if stem:
        lines = [line for number in range(1, shard_count + 1) for line in read_lines(staging / f"{stem}.{number}.scp")]
        if not lines:
            raise UserError(f"{staging}: the jobs wrote nothing")
        write_lines(staging / f"{stem}.scp", (line.text for line in lines))
        names.add(f"{stem}.scp")
        for archive in map(Path, {parse_location(line.value).source for line in lines}):
            if archive.parent.resolve() == staging.resolve():
                names |= {path.name for path in (archive, get_description_path(archive)) if path.exists()}
    elif missing_names := [f"lat.{n}.gz" for n in range(1, shard_count + 1) if f"lat.{n}.gz" not in names]:
        raise UserError(f"{staging}: has no {missing_names[0]}; run that job, or give --stem for archives")
    # One directory may hold tables of several stems, and a merge replaces only its own.
    publish_directory(directory, names, f"merge-shards --stem={stem}" if stem else "merge-shards")
