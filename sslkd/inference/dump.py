"""Stage 5: write a model's posteriors for a feature table, after checking the disk space."""

import logging
import shutil
from pathlib import Path

from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError
from sslkd.inference.sources import PosteriorTable
from sslkd.io.specifiers import is_output_file, parse_wspecifier

log = logging.getLogger(__name__)


def write_posteriors(table: PosteriorTable, wspecifier: str, allow_empty: bool = False) -> None:
    """Write `table` to `wspecifier`, or raise UserError in advance if the archive would not fit on its disk."""
    specifier = parse_wspecifier(wspecifier)
    if not specifier.text and is_output_file(specifier.archive):
        _check_disk_space(table, Path(specifier.archive).resolve())
    log.info("done %d utterances", table.write(wspecifier, allow_empty))


def _check_disk_space(table: PosteriorTable, archive_path: Path) -> None:
    megabytes_per_frame = table.posterior_format.bytes_per_frame / 1e6
    if table.frame_count is None:
        frames_per_hour = 3600 / FrameTiming.from_description(table.posterior_format.description).shift
        log.info("needs %.1f MB of disk for each hour of speech", frames_per_hour * megabytes_per_frame)
        return
    required = table.frame_count * megabytes_per_frame
    log.info("needs %.1f MB of disk for %d frames", required, table.frame_count)
    if archive_path.is_file() or not archive_path.exists():
        free = shutil.disk_usage(next(parent for parent in archive_path.parents if parent.exists())).free / 1e6
        if required > free:
            problem = f"needs {required:.1f} MB, and {free:.1f} MB are free"
            raise UserError(f"{archive_path}: {problem}; try --top-k or --compress")
