"""Conversion of any teacher's output to a posterior archive."""

import logging
from collections.abc import Sequence

import numpy as np

from sslkd.data.labels import FrameTiming, check_lengths
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorFormat, PosteriorReader, Posteriors, normalize_priors
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table

log = logging.getLogger(__name__)

_MAX_SUBSAMPLING_FACTOR = 4


def upsample_posteriors(posteriors: Posteriors, frame_count: int, factor: int) -> Posteriors:
    """Return `frame_count` rows, each the nearest row of `posteriors`, whose row i is at frame i * `factor`."""
    row_count = len(posteriors.log_probs)
    check_lengths(row_count, -(-frame_count // factor), "rows of posteriors")
    if frame_count and not row_count:
        raise UserError("has no rows")
    nearest_rows = (np.arange(frame_count) + (factor - 1) // 2) // factor
    return posteriors.select_frames(np.minimum(nearest_rows, row_count - 1))


def copy_posteriors(
    reader: PosteriorReader, wspecifier: str, options: ArchiveOptions, feats_rspecifiers: Sequence[str]
) -> None:
    """Copy the posteriors of `reader` to `wspecifier`.

    With `feats_rspecifiers`, copy only their utterances, at their frame rate; the first table must be fully covered.
    """
    feats = [Table(specifier, MATRIX) for specifier in feats_rspecifiers]
    classes = reader.resolve_classes()
    output_format = PosteriorFormat(options, classes, reader.priors, reader.timing, reader.has_segments)
    output_format.description = reader.table.description | output_format.description
    needs_priors = "priors" not in output_format.description
    class_counts, copied_keys, factor = np.zeros(len(classes)), set(), 0
    with output_format.open_writer(wspecifier) as write:
        for key, posteriors in reader:
            table = next((table for table in feats if key in table), None)
            if feats and not table:
                continue
            if table and not reader.has_segments:
                frame_count, _ = table.probe_rows(key)
                frames_per_row = frame_count / max(1, len(posteriors.log_probs))
                factor = factor or min(_MAX_SUBSAMPLING_FACTOR, max(1, round(frames_per_row)))
                with prefix_errors(f"{reader.name}: key '{key}'"):
                    posteriors = upsample_posteriors(posteriors, frame_count, factor)
            write(key, output_format.encode_record(posteriors))
            if needs_priors:
                class_counts += np.exp(posteriors.to_dense(len(class_counts))).sum(axis=0)
            copied_keys.add(key)
        if feats and (missing_keys := [key for key in feats[0].locations if key not in copied_keys]):
            examples = format_truncated_list(missing_keys)
            raise UserError(f"{reader.name}: has no posteriors for {examples} of {feats[0].name}")
        # Rows that were not repeated keep their timing, unless the features state theirs.
        if factor > 1 or (factor and "timing" in feats[0].description):
            output_format.description["timing"] = FrameTiming.from_description(feats[0].description)._asdict()
        if needs_priors:
            output_format.description["priors"] = normalize_priors(class_counts).tolist()
    log.info("copied %d utterances%s", len(copied_keys), f", upsampled by {factor}" if factor > 1 else "")
