"""Commands for self-training: confidence, selection, and targets from hypotheses."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_config_and_flags,
    apply_flags,
    classes_options,
    define_command,
    evaluation_set_options,
    get_evaluation_sets,
    join_option,
    lattices_option,
    lexicon_options,
    load_lexicon,
    log,
    make_settings_options,
    open_posteriors,
    scales_options,
    shard_option,
)
from sslkd.data.options import PosteriorInputOptions
from sslkd.decode.options import Scales, SearchOptions
from sslkd.io.shards import Shard
from sslkd.methods.selftrain.options import ConfidenceOptions, SelectionOptions, SelfTrainingOptions

_SECOND_LATTICES_HELP = "A second network's lattices for the same audio, for agreement features."
_prior_scale_option = make_settings_options(SearchOptions, only=["prior_scale"])


@define_command(
    "train-confidence", "--dev exp/sets/dev --lattices scp:dev.lat.scp --config scales.json exp/3/selftrain"
)
@click.argument("output_dir", type=PATH)
@evaluation_set_options
@lattices_option
@click.option("--second", metavar="RSPECIFIER", multiple=True, help=f"{_SECOND_LATTICES_HELP} May be repeated.")
@scales_options
@make_settings_options(ConfidenceOptions)
@join_option
def train_confidence(output_dir: Path, lattices: tuple[str, ...], join: str, **flags: Any) -> None:
    """Train word and utterance confidence models on dev.

    Also tunes the selection thresholds, and writes the held-out normalised cross entropy (NCE).
    """
    from sslkd.decode.lattice_tables import LatticeReader
    from sslkd.methods.selftrain import confidence
    from sslkd.scoring.words import open_word_sets

    scales = apply_config_and_flags(Scales(), flags)
    settings = apply_flags(ConfidenceOptions(), flags)
    sets = open_word_sets(get_evaluation_sets(flags), lattices, join)
    second_readers = list(map(LatticeReader, flags["second"]))
    for line in confidence.train_confidence(sets, second_readers, scales, settings, output_dir):
        log.info("%s", line)


@define_command("add-word-decoder", "--dev exp/sets/dev --lattices scp:dev.lat.scp exp/graph exp/3/selftrain")
@click.argument("graph_dir", type=PATH)
@click.argument("model_dir", type=PATH)
@click.option("--dev", type=PATH, required=True, help="Directory of the tuning set, from make-sets.")
@lattices_option
@make_settings_options(SearchOptions)
@join_option
def add_word_decoder(graph_dir: Path, model_dir: Path, lattices: tuple[str, ...], join: str, **flags: Any) -> None:
    """Make a frame-level model recognize words.

    Adds the graph, the search options and a confidence model to MODEL_DIR, which has the scales of score-words.
    """
    from sslkd.methods.selftrain import word_decoder
    from sslkd.scoring.words import open_word_sets

    dev = open_word_sets({"dev": flags["dev"]}, lattices, join)["dev"]
    word_decoder.add_word_decoder(graph_dir, dev, apply_flags(SearchOptions(), flags), join, model_dir)


@define_command("draw-audio", "--share 0.25 exp/3 exp/3/audio")
@click.argument("split_dir", type=PATH)
@click.argument("audio_dir", type=PATH)
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Fraction of the utterances.  [default: 1]")
@click.option("--among", type=PATH, metavar="DIR", help="Restrict to the utterances in this directory's feats.scp.")
def draw_audio(split_dir: Path, audio_dir: Path, share: float, among: Path | None) -> None:
    """Sample unlabelled audio for a self-training round.

    Writes a subset of SPLIT_DIR/unlabelled as AUDIO_DIR.
    """
    from sslkd.data import split

    split.sample_unlabelled_audio(split_dir, share, among, audio_dir)


@define_command("select-hypotheses", "--labelled exp/3/labelled confidence.npz scp:lat.scp exp/3/unlabelled selection")
@click.argument("confidence_file", type=PATH)
@click.argument("lattice_rspecifier")
@click.argument("audio_dir", type=PATH)
@click.argument("selection_dir", type=PATH)
@click.option("--labelled", type=PATH, metavar="DIR", help="Add this set's features to those that are selected.")
@click.option("--second", metavar="RSPECIFIER", help=_SECOND_LATTICES_HELP)
@make_settings_options(SelectionOptions)
def select_hypotheses(
    confidence_file: Path, lattice_rspecifier: str, audio_dir: Path, selection_dir: Path, **flags: Any
) -> None:
    """Select confident hypotheses to train on.

    Estimates the confidence of the best hypothesis of each utterance in AUDIO_DIR.
    """
    from sslkd.data.datadir import DataDir
    from sslkd.decode.lattice_tables import LatticeReader
    from sslkd.methods.selftrain import selection
    from sslkd.methods.selftrain.confidence import ConfidenceModel

    settings = apply_flags(SelectionOptions(), flags)
    reader = LatticeReader(lattice_rspecifier)
    confidence = ConfidenceModel.read(confidence_file)
    audio = DataDir(audio_dir)
    second_reader = LatticeReader(flags["second"]) if flags["second"] else None
    selection.select_hypotheses(confidence, reader, second_reader, audio, flags["labelled"], settings, selection_dir)


@define_command("align-posteriors", "--data data scp:post.scp selection/text ark,scp:ali.ark,ali.scp")
@click.argument("post_rspecifier")
@click.argument("text", type=PATH)
@click.argument("ali_wspecifier")
@lexicon_options
@_prior_scale_option
@classes_options
@make_settings_options(PosteriorInputOptions)
@shard_option
def align_posteriors(post_rspecifier: str, text: Path, ali_wspecifier: str, shard: str, **flags: Any) -> None:
    """Force-align text with a network's posteriors.

    TEXT holds hypotheses or transcripts. Writes one label for each frame.
    """
    from sslkd.data.lexicon import read_text
    from sslkd.methods.selftrain.targets import write_labels

    reader = open_posteriors(post_rspecifier, flags)
    prior_scale = apply_flags(SearchOptions(), flags).prior_scale
    write_labels(reader, read_text(text), load_lexicon(flags), prior_scale, ali_wspecifier, Shard.parse(shard))


@define_command("make-targets", "--data data scp:post.scp selection/words.ctm ark,scp:targets.ark,targets.scp")
@click.argument("post_rspecifier")
@click.argument("ctm", type=PATH)
@click.argument("post_wspecifier")
@lexicon_options
@_prior_scale_option
@make_settings_options(SelfTrainingOptions, only=["weighting"])
@classes_options
@make_settings_options(PosteriorInputOptions)
@shard_option
def make_targets(post_rspecifier: str, ctm: Path, post_wspecifier: str, shard: str, **flags: Any) -> None:
    """Write a student's targets from selected hypotheses.

    Each word's aligned labels are interpolated with the posteriors, weighted by the word's confidence.
    """
    from sslkd.methods.selftrain.targets import write_targets

    reader = open_posteriors(post_rspecifier, flags)
    weighting = apply_flags(SelfTrainingOptions(), flags).weighting
    prior_scale = apply_flags(SearchOptions(), flags).prior_scale
    write_targets(reader, ctm, load_lexicon(flags), weighting, prior_scale, post_wspecifier, Shard.parse(shard))
