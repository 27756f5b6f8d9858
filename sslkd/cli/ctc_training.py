"""Commands that list the data of CTC training, and that control its rounds of self-training."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import PATH, apply_flags, combine_options, define_command, make_settings_options
from sslkd.methods.selftrain.options import CtcOptions, CtcSelectionOptions

_history_options = combine_options(
    click.option(
        "--model",
        "models",
        type=PATH,
        metavar="DIR",
        multiple=True,
        help="The tuned seed, and then each round's model.",
    ),
    click.option(
        "--round-audio", type=PATH, metavar="DIR", multiple=True, help="Each round's audio; empty if it did not run."
    ),
)


@define_command("make-ctc-sets", "data exp/sets")
@click.argument("data", type=PATH)
@click.argument("sets_root", type=PATH)
@click.option("--channel", type=int, default=-1, metavar="N", help="Audio channel, where DATA names none.")
def make_ctc_sets(data: Path, sets_root: Path, channel: int) -> None:
    """Combine audio and transcripts into train, dev and test.

    It validates DATA, and needs no features and no frame labels. A missing dev set is held out from train.
    """
    from sslkd.data import split

    split.make_transcript_sets(data, sets_root, channel)


@define_command("draw-ctc-audio", "--max-hours 5 --feats states/feats.scp exp/10/unlabelled audio")
@click.argument("set_dir", type=PATH)
@click.argument("audio_dir", type=PATH)
@click.option(
    "--feats", type=PATH, metavar="SCP", help="Restrict to the utterances of this table, and list their rows."
)
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Fraction of the utterances.  [default: 1]")
@make_settings_options(CtcOptions, only=["max_hours", "patience"])
@_history_options
def draw_ctc_audio(set_dir: Path, audio_dir: Path, feats: Path | None, share: float, **flags: Any) -> None:
    """Sample audio for CTC self-training, or stop it.

    Writes a subset of SET_DIR without transcripts. It is empty once the dev error of the earlier rounds stops falling.
    """
    from sslkd.methods.selftrain.ctc_rounds import RoundHistory, draw_audio

    options, history = apply_flags(CtcOptions(), flags), RoundHistory(flags["models"], flags["round_audio"])
    draw_audio(set_dir, feats, share, options.max_hours, history, options.patience, audio_dir)


@define_command("select-transcripts", "--feats audio/feats.scp --labelled labelled.scp words.ctm audio selection")
@click.argument("ctm", type=PATH)
@click.argument("audio_dir", type=PATH)
@click.argument("selection_dir", type=PATH)
@click.option("--feats", type=PATH, metavar="SCP", required=True, help="Features of the decoded audio.")
@click.option("--labelled", type=PATH, metavar="SCP", required=True, help="Features to add to the selected ones.")
@make_settings_options(CtcSelectionOptions)
def select_transcripts(ctm: Path, audio_dir: Path, selection_dir: Path, **flags: Any) -> None:
    """Select and weight decoded transcripts by confidence.

    CTM is from decode-ctc. Only the utterances of AUDIO_DIR are candidates. Writes text, utt2weight and feats.scp.
    """
    from sslkd.methods.selftrain import ctc_selection

    options = apply_flags(CtcSelectionOptions(), flags)
    ctc_selection.select_transcripts(ctm, audio_dir, flags["feats"], flags["labelled"], options, selection_dir)


@define_command("select-ctc-model", "--model seed --model round-1 --round-audio audio-1 exp/10/ctc-teacher")
@click.argument("model_dir", type=PATH)
@_history_options
def select_ctc_model(model_dir: Path, models: tuple[Path, ...], round_audio: tuple[Path, ...]) -> None:
    """Copy the round's model with the lowest dev error."""
    from sslkd.methods.selftrain.ctc_rounds import RoundHistory
    from sslkd.models.storage import copy_best_model

    if not models:
        raise click.UsageError("give one or more --model")
    copy_best_model([RoundHistory(models, round_audio).find_best_model()], model_dir, or_first=True)
