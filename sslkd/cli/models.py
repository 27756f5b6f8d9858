"""Commands that train networks and write their posteriors."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_config_and_flags,
    apply_flags,
    classes_options,
    define_command,
    device_option,
    filter_frame_labelled_dev,
    get_device_name,
    load_class_options,
    load_config_files,
    make_boolean_option,
    make_config_option,
    make_settings_options,
    open_posteriors,
    shard_option,
)
from sslkd.config import merge_mappings
from sslkd.data.options import ArchiveOptions, PosteriorInputOptions
from sslkd.io.shards import Shard
from sslkd.training.options import PRESETS, ROLES, TrainSettings, get_preset_settings


@define_command("train", "--role student --feats scp:feats.scp --posteriors scp:post.scp exp/student")
@click.argument("model_dir", type=PATH)
@click.option("--role", type=click.Choice(ROLES), required=True, help="Determines the targets and the defaults.")
@click.option("--feats", metavar="RSPECIFIER", required=True, help="Input features, used unchanged.")
@click.option("--ali", metavar="RSPECIFIER", help="Frame labels; -1 is no label.")
@click.option("--posteriors", metavar="RSPECIFIER", help="The teacher's posteriors, for a student.")
@click.option("--states", metavar="RSPECIFIER", help="For a CTC student: the hidden states that it learns to predict.")
@click.option("--units", type=PATH, metavar="DIR", help="For CTC: the output of make-units.  [default: --init]")
@click.option("--text", type=PATH, multiple=True, help="For CTC: transcripts. May be repeated; the first file wins.")
@click.option(
    "--weights", type=PATH, help="For CTC: 'utterance weight' lines for decoded transcripts. Others count as labelled."
)
@click.option("--dev", type=PATH, metavar="DIR", help="Report accuracy on its feats.scp, and its ali.scp or text.")
@click.option("--dev-text", type=PATH, help="For CTC: the transcripts of --dev.  [default: DEV/text]")
@click.option("--init", type=PATH, metavar="MODEL_DIR", help="Start from this model's weights.")
@click.option("--selection", type=PATH, metavar="DIR", help="From select-hypotheses. If it is empty, do not train.")
@click.option("--fallback", type=PATH, metavar="MODEL_DIR", help="Copied if --selection is empty.  [default: --init]")
@classes_options
@make_settings_options(PosteriorInputOptions)
@click.option("--preset", type=click.Choice(PRESETS), default="default", help="Source of the settings below.")
@make_config_option("YAML file of the settings below.")
@make_settings_options(TrainSettings, show_defaults=False)
@click.option(
    "--checkpoint-seconds", type=float, default=15.0, metavar="X", show_default=True, help="Time between checkpoints."
)
@click.option("--tensorboard", type=PATH, metavar="DIR", help="Write the loss, rate and dev accuracy for TensorBoard.")
@make_boolean_option(
    "--srun", "Join the other tasks of this srun step as data-parallel ranks. Under torchrun that is automatic."
)
def train_model(model_dir: Path, role: str, **flags: Any) -> None:
    """Train a baseline, teacher or student network.

    A baseline or a teacher learns from labels, and a student from posteriors. With --criterion ctc, all three learn
    from transcripts. An interrupted run resumes when the same command is given again.
    """
    from sslkd.methods.selftrain.fallback import copy_fallback_if_empty

    if flags["selection"] and copy_fallback_if_empty(flags["selection"], flags["fallback"] or flags["init"], model_dir):
        return

    from sslkd.training import trainer
    from sslkd.training.data.corpus import Sources
    from sslkd.training.job import TrainingJob

    config = merge_mappings(*load_config_files(flags["config"]).values())
    criterion = str(flags["criterion"] or config.get("criterion")).strip().lower()
    settings = apply_config_and_flags(get_preset_settings(flags["preset"], role, criterion), flags)
    foreign = apply_flags(PosteriorInputOptions(), flags)
    dev_sources = None
    if settings.criterion == "ctc" and (dev := flags["dev"]):
        dev_sources = Sources(f"scp:{dev / 'feats.scp'}", text=(flags["dev_text"] or dev / "text",))
    elif dev := filter_frame_labelled_dev(flags["dev"]):
        dev_sources = Sources(f"scp:{dev / 'feats.scp'}", f"scp:{dev / 'ali.scp'}")
    job = TrainingJob(
        role,
        settings,
        Sources(
            flags["feats"], flags["ali"], flags["posteriors"], foreign, flags["text"], flags["weights"], flags["states"]
        ),
        model_dir,
        dev_sources,
        load_class_options(flags),
        flags["checkpoint_seconds"],
        flags["init"],
        flags["units"],
        flags["tensorboard"],
    )
    trainer.train_model(job, flags["srun"])


@define_command("store-states", "openai/whisper-base exp/10/labelled exp/sets/dev exp/10/encoder")
@click.argument("name_or_dir")
@click.argument("labelled_dir", type=PATH)
@click.argument("dev_dir", type=PATH)
@click.argument("encoder_dir", type=PATH)
@click.option("--layer", type=int, multiple=True, help="Encoder layer, instead of the best on dev. May be repeated.")
@device_option
def store_states(name_or_dir: str, labelled_dir: Path, dev_dir: Path, encoder_dir: Path, **flags: Any) -> None:
    """Store a pretrained encoder's hidden states.

    They cover the labelled and the dev set. Then train a teacher with --feats scp:ENCODER_DIR/labelled.scp --dev
    ENCODER_DIR.
    """
    from sslkd.models.frontends import encoder_states

    device = get_device_name(flags)
    encoder_states.store_states(name_or_dir, flags["layer"], labelled_dir, dev_dir, encoder_dir, device)


@define_command("dump-posteriors", "exp/10/teacher scp:feats.scp ark,scp:post.ark,post.scp")
@click.argument("model_dir", type=PATH)
@click.argument("feats_rspecifier")
@click.argument("post_wspecifier")
@make_settings_options(ArchiveOptions)
@device_option
@click.option(
    "--audio",
    type=PATH,
    metavar="DATA_DIR",
    help="Audio for a pretrained encoder, if the directory of the features' scp has no wav.scp.",
)
@shard_option
def dump_posteriors(model_dir: Path, feats_rspecifier: str, post_wspecifier: str, shard: str, **flags: Any) -> None:
    """Write a network's log-posteriors for each frame.

    The logarithms are natural.
    """
    from sslkd.inference.dump import write_posteriors
    from sslkd.inference.recognizer import Recognizer

    job_shard, options = Shard.parse(shard), apply_flags(ArchiveOptions(), flags)
    recognizer = Recognizer(model_dir, get_device_name(flags))
    table = recognizer.compute_posterior_table(feats_rspecifier, options, job_shard, flags["audio"])
    write_posteriors(table, post_wspecifier, allow_empty=job_shard.shard_count > 1)


@define_command(
    "copy-posteriors",
    "--feats scp:feats.scp 'ark:nnet3-compute final.mdl scp:hires.scp ark:- |' ark,scp:post.ark,post.scp",
)
@click.argument("post_rspecifier")
@click.argument("post_wspecifier")
@click.option(
    "--feats",
    metavar="RSPECIFIER",
    multiple=True,
    help="Keep these utterances, at their frame rate. May be repeated; only those of the first are required.",
)
@classes_options
@click.option("--expect-classes", type=PATH, help="A second class table, which has to match.")
@make_settings_options(PosteriorInputOptions)
@make_settings_options(ArchiveOptions)
def copy_posteriors(post_rspecifier: str, post_wspecifier: str, feats: tuple[str, ...], **flags: Any) -> None:
    """Convert posteriors or log-likelihoods.

    Use it to import the output of an external teacher.
    """
    from sslkd.data import convert
    from sslkd.data.classes import load_class_tables

    class_tables = load_class_tables(flags["expect_classes"], None) | load_class_options(flags)
    reader = open_posteriors(post_rspecifier, flags, class_tables, allow_ctc=True)
    convert.copy_posteriors(reader, post_wspecifier, apply_flags(ArchiveOptions(), flags), feats)


@define_command("select-model", "exp/10/student-T1 exp/10/student-T2 exp/10/student")
@click.argument("candidates", type=PATH, nargs=-1, required=True)
@click.argument("model_dir", type=PATH)
@make_boolean_option("--or-first", "Select the first candidate if one has no dev score.")
def select_model(candidates: tuple[Path, ...], model_dir: Path, or_first: bool) -> None:
    """Copy the candidate model with the best dev score."""
    from sslkd.models.storage import copy_best_model

    copy_best_model(candidates, model_dir, or_first)
