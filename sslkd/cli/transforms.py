"""Commands for LDA, HLDA and speaker adaptation."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_flags,
    classes_options,
    define_command,
    filter_frame_labelled_dev,
    load_class_options,
    make_settings_options,
    open_posteriors,
    select_explicit_flags,
    shard_option,
)
from sslkd.data.options import PosteriorInputOptions
from sslkd.io.shards import Shard
from sslkd.transform.options import EstimateOptions, StatisticsOptions


@define_command("acc-hlda-stats", "--ali scp:labelled/ali.scp scp:labelled/feats.scp ark:labelled.ark")
@click.argument("feats_rspecifier")
@click.argument("stats_wspecifier")
@click.option("--ali", metavar="RSPECIFIER", help="Frame alignments.")
@click.option("--hlda", type=PATH, metavar="HLDA_DIR", help="Model for the E-step. It also sets --splice and --states.")
@click.option(
    "--posteriors",
    metavar="RSPECIFIER",
    help="Class posteriors. With --hlda, the model only distributes them among states.",
)
@click.option(
    "--temperature",
    type=click.FloatRange(0.01, 100),
    default=0.4,
    show_default=True,
    help="Softmax temperature of --posteriors.",
)
@make_settings_options(StatisticsOptions)
@classes_options
@make_settings_options(PosteriorInputOptions)
@shard_option
def acc_hlda_stats(feats_rspecifier: str, stats_wspecifier: str, hlda: Path | None, shard: str, **flags: Any) -> None:
    """Accumulate class statistics of spliced frames.

    The classes come from alignments, or from the E-step on unlabelled audio.
    """
    from sslkd.transform.tables import open_label_source, write_statistics

    reader = open_posteriors(flags["posteriors"], flags) if flags["posteriors"] else None
    overrides = select_explicit_flags(StatisticsOptions, flags)
    source = open_label_source(flags["ali"], reader, hlda, load_class_options(flags), overrides, flags["temperature"])
    write_statistics(feats_rspecifier, source, stats_wspecifier, Shard.parse(shard))


@define_command("estimate-hlda", "--dev exp/sets/dev --unlabelled ark:unlabelled.ark ark:labelled.ark exp/1/semi-hlda")
@click.argument("stats_rspecifiers", nargs=-1, required=True)
@click.argument("hlda_dir", type=PATH)
@click.option("--unlabelled", metavar="RSPECIFIER", multiple=True, help="Statistics of the E-step. May be repeated.")
@click.option("--dev", type=PATH, metavar="DIR", help="Tune on this directory's feats.scp and ali.scp.")
@click.option(
    "--transform-of",
    type=PATH,
    metavar="HLDA_DIR",
    help="Reuse this model's transform, and estimate only the Gaussians.",
)
@make_settings_options(EstimateOptions)
def estimate_hlda(stats_rspecifiers: tuple[str, ...], hlda_dir: Path, transform_of: Path | None, **flags: Any) -> None:
    """Estimate an LDA or HLDA transform from statistics.

    Writes HLDA_DIR/final.mat and a Gaussian classifier.
    """
    from sslkd.transform.estimate import estimate_transform
    from sslkd.transform.gaussians import GaussianClassifier
    from sslkd.transform.tables import Statistics

    labelled = Statistics.read(stats_rspecifiers)
    unlabelled = Statistics.read(flags["unlabelled"], labelled) if flags["unlabelled"] else None
    transform = GaussianClassifier.read(transform_of).transform if transform_of else None
    options = apply_flags(EstimateOptions(), flags)
    model = estimate_transform(labelled, unlabelled, options, filter_frame_labelled_dev(flags["dev"]), transform)
    model.write(hlda_dir)


@define_command("classify-frames", "exp/1/semi-hlda scp:feats.scp ark,scp:post.ark,post.scp")
@click.argument("hlda_dir", type=PATH)
@click.argument("feats_rspecifier")
@click.argument("post_wspecifier")
def classify_frames(hlda_dir: Path, feats_rspecifier: str, post_wspecifier: str) -> None:
    """Write frame posteriors of an HLDA Gaussian classifier."""
    from sslkd.transform.gaussians import GaussianClassifier
    from sslkd.transform.tables import write_posteriors

    write_posteriors(GaussianClassifier.read(hlda_dir), feats_rspecifier, post_wspecifier)


@define_command("adapt-feats", "--utt2spk data/train/utt2spk scp:post.scp scp:feats.scp ark,scp:fmllr.ark,fmllr.scp")
@click.argument("post_rspecifier")
@click.argument("feats_rspecifier")
@click.argument("feats_wspecifier")
@click.option("--utt2spk", metavar="FILE", required=True, help="The speaker of each utterance.")
@classes_options
@make_settings_options(PosteriorInputOptions)
def adapt_feats(post_rspecifier: str, feats_rspecifier: str, feats_wspecifier: str, utt2spk: str, **flags: Any) -> None:
    """Adapt each speaker's features by fMLLR.

    It needs no labels: each frame counts for its best class in POST_RSPECIFIER.
    """
    from sslkd.features.tables import make_speaker_lookup
    from sslkd.transform.adaptation import write_adapted_features

    posteriors = open_posteriors(post_rspecifier, flags)
    write_adapted_features(feats_rspecifier, posteriors, make_speaker_lookup(utt2spk), feats_wspecifier)
