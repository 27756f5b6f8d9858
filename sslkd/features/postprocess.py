"""Feature post-processing (finish-feats): from a data directory's raw features to network inputs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from sslkd.data.datadir import DataDir
from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError, prefix_errors
from sslkd.features.cmvn import CausalNormalizer, Features, accumulate_cmvn_stats, normalize_utterances
from sslkd.features.context import apply_context_pipeline
from sslkd.features.options import PostprocessOptions, SpectrumOptions
from sslkd.features.provenance import hash_transform, record_postprocessing
from sslkd.features.tables import make_speaker_lookup, require_uniform_dimension, write_features, write_statistics
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.records import MATRIX
from sslkd.io.specifiers import make_ark_scp_wspecifier
from sslkd.io.tables import Table
from sslkd.io.textfile import parse_seconds, read_lines


def _resolve_frame_timing(table: Table, directory: DataDir, framing: SpectrumOptions) -> FrameTiming:
    """Return the timing from the table's description, or else from `framing` and an optional frame_shift file."""
    timing = FrameTiming(**table.description.get("timing", framing.timing))
    if "timing" in table.description or not directory.has_file("frame_shift"):
        return timing
    with prefix_errors(directory.path / "frame_shift"):
        shift = parse_seconds(" ".join(line.text for line in read_lines(directory.path / "frame_shift")))
        if not 0 < shift <= 1:
            raise UserError("expected the frame shift in seconds, such as 0.01")
    return timing._replace(shift=shift)


def postprocess_features(
    directory: DataDir,
    computed_rspecifier: str | None,
    options: PostprocessOptions,
    framing: SpectrumOptions,
    transform: np.ndarray | None,
    output_directory: Path,
) -> None:
    """Apply CMVN, deltas, splicing and `transform`, and write the features with their layout.

    If `computed_rspecifier` is None, the input is the feats.scp of `directory`.
    """
    table = Table(computed_rspecifier or f"scp:{directory.path / 'feats.scp'}", MATRIX)
    source_settings = table.description.get("features", {"kind": "given"})
    is_processed = "cmvn" in source_settings
    timing = _resolve_frame_timing(table, directory, framing)
    if options.deltas < 0:
        options = replace(options, deltas=2 if computed_rspecifier and transform is None else 0)
    get_speaker = make_speaker_lookup(str(directory.path / "utt2spk"))
    get_group = {"speaker": get_speaker, "utterance": str}.get(options.cmvn, lambda _: "global")

    def read_features() -> Iterator[tuple[str, np.ndarray]]:
        return require_uniform_dimension(((key, table[key]) for key in sorted(table.locations)), table.name)

    with create_atomic_directory(output_directory) as staging:
        feats: Features = read_features()
        if options.cmvn == "causal":
            normalizers: dict[str, CausalNormalizer] = defaultdict(lambda: CausalNormalizer(options.norm_vars))
            feats = ((key, normalizers[get_speaker(key)](matrix)) for key, matrix in feats)
        elif options.cmvn != "none":
            if not computed_rspecifier and options.cmvn == "speaker" and directory.has_file("cmvn.scp"):
                cmvn_table = Table(f"scp:{directory.path / 'cmvn.scp'}", MATRIX)
                statistics = {name: cmvn_table[name] for name in set(map(get_speaker, table.locations))}
            else:
                statistics = accumulate_cmvn_stats(read_features(), get_group)
            write_statistics(statistics, make_ark_scp_wspecifier(staging, "cmvn"))
            feats = normalize_utterances(feats, lambda key: statistics[get_group(key)], options.norm_vars)
        has_untransformed_cepstra = not (is_processed or source_settings.get("htk_compat")) and transform is None
        cepstrum_count = source_settings.get("num_ceps", 0) if has_untransformed_cepstra else 0
        layout = {}
        if transform is not None:
            frame_dimension = next(read_features(), ("", transform))[1].shape[1] * (options.deltas + 1)
            inferred_splice = max(0, transform.shape[1] // frame_dimension - 1) // 2
            options = replace(options, splice=options.splice or inferred_splice, transform=hash_transform(transform))
            layout["transform"] = transform.tolist()
        layout |= {"deltas": options.deltas, "splice": options.splice, "cepstra": cepstrum_count}
        if is_processed:
            settings = record_postprocessing(table.description, options, transform)
        else:
            settings = source_settings | asdict(options)
        description = {"features": settings, "layout": layout, "timing": timing._asdict()}
        output_feats = ((key, apply_context_pipeline(matrix, options, transform)) for key, matrix in feats)
        write_features(output_feats, make_ark_scp_wspecifier(staging, "feats"), description)
