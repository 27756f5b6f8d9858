"""Commands that compute and transform features."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_config_and_flags,
    apply_flags,
    combine_options,
    define_command,
    make_boolean_option,
    make_config_option,
    make_settings_options,
    shard_option,
)
from sslkd.features.options import FbankOptions, MfccOptions, PostprocessOptions, SpectrumOptions
from sslkd.io.shards import Shard
from sslkd.io.textfile import read_kaldi_config

_table_arguments = combine_options(click.argument("feats_rspecifier"), click.argument("feats_wspecifier"))
_compress_option = make_boolean_option("--compress", "Write compressed matrices, at one byte per value.")
_utt2spk_option = click.option("--utt2spk", metavar="FILE", help="Utterance-to-speaker map.")
_audio_options = combine_options(
    click.argument("wav_rspecifier"),
    click.argument("feats_wspecifier"),
    make_config_option("Kaldi option file, such as conf/mfcc.conf."),
    click.option("--segments", type=PATH, help="Kaldi segments file, for utterances within recordings."),
    shard_option,
    _compress_option,
    click.option("--verbose", hidden=True),
    click.option("--print-args", type=click.BOOL, hidden=True),
)


def _run_feature_extraction(defaults: SpectrumOptions, flags: dict[str, Any]) -> None:
    from sslkd.features.compute import compute_features

    settings = apply_config_and_flags(defaults, flags, read_kaldi_config)
    specifiers = flags["wav_rspecifier"], flags["feats_wspecifier"]
    compute_features(settings, *specifiers, flags["segments"], Shard.parse(flags["shard"]), flags["compress"])


@define_command("compute-mfcc", "--config=conf/mfcc.conf scp:data/train/wav.scp ark,scp:mfcc.ark,mfcc.scp")
@_audio_options
@make_settings_options(MfccOptions)
def compute_mfcc(**flags: Any) -> None:
    """Compute MFCCs, as Kaldi's compute-mfcc-feats does."""
    _run_feature_extraction(MfccOptions(), flags)


@define_command("compute-fbank", "--num-mel-bins=40 scp:data/train/wav.scp ark,scp:fbank.ark,fbank.scp")
@_audio_options
@make_settings_options(FbankOptions)
def compute_fbank(**flags: Any) -> None:
    """Compute mel filterbank features.

    The options and values are those of Kaldi's compute-fbank-feats.
    """
    _run_feature_extraction(FbankOptions(), flags)


@define_command("make-fbank", "--num-mel-bins=64 exp/sets/dev exp/ctc/fbank/dev")
@click.argument("data_dir", type=PATH)
@click.argument("feats_dir", type=PATH)
@make_settings_options(FbankOptions)
@make_settings_options(PostprocessOptions, only=("cmvn", "norm_vars", "deltas"))
def make_fbank(data_dir: Path, feats_dir: Path, **flags: Any) -> None:
    """Write finished filterbanks for a data directory.

    It runs compute-fbank and finish-feats, with the segments and the utt2channel of DATA_DIR.
    """
    from sslkd.data.datadir import DataDir
    from sslkd.features.directory import make_directory_features

    options = apply_flags(FbankOptions(), flags), apply_flags(PostprocessOptions(), flags)
    make_directory_features(DataDir(data_dir), *options, feats_dir)


@define_command("copy-feats", "scp:feats.scp ark,t:-")
@_table_arguments
@_compress_option
def copy_feats(feats_rspecifier: str, feats_wspecifier: str, compress: bool) -> None:
    """Copy and validate a table of matrices."""
    from sslkd.features.tables import copy_features

    copy_features(feats_rspecifier, feats_wspecifier, compress)


@define_command("compute-cmvn-stats", "--utt2spk=data/train/utt2spk scp:mfcc.scp ark,scp:cmvn.ark,cmvn.scp")
@click.argument("feats_rspecifier")
@click.argument("stats")
@_utt2spk_option
@click.option("--spk2utt", metavar="FILE", help="Speaker-to-utterances map, instead of --utt2spk.")
def compute_cmvn_stats(feats_rspecifier: str, stats: str, utt2spk: str | None, spk2utt: str | None) -> None:
    """Accumulate CMVN statistics.

    STATS is a wspecifier, or a file name for global statistics.
    """
    from sslkd.features import tables

    tables.compute_cmvn_stats(feats_rspecifier, stats, utt2spk, spk2utt)


@define_command("apply-cmvn", "--utt2spk=data/train/utt2spk scp:cmvn.scp scp:mfcc.scp ark:-")
@click.argument("stats")
@_table_arguments
@_utt2spk_option
@make_boolean_option("--norm-vars", "Normalise variances as well as means.")
def apply_cmvn(stats: str, feats_rspecifier: str, feats_wspecifier: str, utt2spk: str | None, norm_vars: bool) -> None:
    """Apply cepstral mean and variance normalisation.

    STATS is an rspecifier, or a file of global statistics.
    """
    from sslkd.features import tables

    tables.apply_cmvn(stats, feats_rspecifier, feats_wspecifier, utt2spk, norm_vars)


@define_command("add-deltas", "scp:mfcc.scp ark:-")
@_table_arguments
@click.option("--delta-order", type=click.IntRange(0, 10), default=2, show_default=True, help="Highest order.")
@click.option("--delta-window", type=click.IntRange(1, 100), default=2, show_default=True, help="Frames on each side.")
def add_deltas(feats_rspecifier: str, feats_wspecifier: str, delta_order: int, delta_window: int) -> None:
    """Append deltas and delta-deltas."""
    from sslkd.features import context, provenance, tables

    settings: dict[str, Any] = {"order": delta_order, "window": delta_window}
    transform = partial(context.add_deltas, **settings)
    record = partial(provenance.record_deltas, **settings)
    tables.map_features(transform, record, feats_rspecifier, feats_wspecifier)


@define_command("splice-feats", "--left-context=3 --right-context=3 scp:mfcc.scp ark:-")
@_table_arguments
@click.option("--left-context", type=click.IntRange(0, 100), default=4, show_default=True, help="Preceding frames.")
@click.option("--right-context", type=click.IntRange(0, 100), default=4, show_default=True, help="Following frames.")
def splice_feats(feats_rspecifier: str, feats_wspecifier: str, left_context: int, right_context: int) -> None:
    """Concatenate each frame with its context."""
    from sslkd.features import context, provenance, tables

    settings: dict[str, Any] = {"left": left_context, "right": right_context}
    transform = partial(context.splice_frames, **settings)
    record = partial(provenance.record_splice, **settings)
    tables.map_features(transform, record, feats_rspecifier, feats_wspecifier)


@define_command("transform-feats", "exp/1/semi-hlda/final.mat 'ark:sslkd splice-feats scp:cmvn.scp ark:- |' ark:-")
@click.argument("matrix")
@_table_arguments
def transform_feats(matrix: str, feats_rspecifier: str, feats_wspecifier: str) -> None:
    """Apply a linear or affine Kaldi transform."""
    from sslkd.features import context, provenance, tables

    values = context.read_transform(matrix)
    transform = partial(context.apply_transform, matrix=values)
    record = partial(provenance.record_transform, matrix=values)
    tables.map_features(transform, record, feats_rspecifier, feats_wspecifier)


@define_command("finish-feats", "--computed=scp:mfcc.scp data/train exp/feats/train")
@click.argument("data_dir", type=PATH)
@click.argument("feats_dir", type=PATH)
@click.option(
    "--computed",
    metavar="RSPECIFIER",
    help="Features from compute-mfcc or compute-fbank, instead of DATA_DIR/feats.scp.",
)
@make_settings_options(PostprocessOptions)
@make_settings_options(SpectrumOptions, only=("frame_length", "frame_shift", "snip_edges"))
def finish_feats(data_dir: Path, feats_dir: Path, computed: str | None, **flags: Any) -> None:
    """Apply CMVN, deltas and splicing, and record the layout.

    The frame options describe how the features of DATA_DIR were computed.
    """
    from sslkd.data.datadir import DataDir
    from sslkd.features.context import read_transform
    from sslkd.features.postprocess import postprocess_features

    settings = apply_flags(PostprocessOptions(), flags)
    framing = apply_flags(SpectrumOptions(), flags)
    transform = read_transform(settings.transform) if settings.transform else None
    postprocess_features(DataDir(data_dir), computed, settings, framing, transform, feats_dir)
