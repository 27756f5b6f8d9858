"""Commands for recordings outside Kaldi: import and recognition."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import PATH, define_command, device_option, get_device_name, log, make_boolean_option
from sslkd.methods.selftrain.options import WORD_DECODER_FILES

_tier_option = click.option(
    "--tier", metavar="NAME", help="The tier of sentences or phones.  [default: by its name and content]"
)
_channel_option = click.option(
    "--channel",
    type=click.IntRange(-1),
    default=-1,
    metavar="N",
    help="Audio channel, from 0.  [default: the mean of all channels]",
)


@define_command("prepare-folder", "--tier phones recordings data")
@click.argument("folder", type=PATH)
@click.argument("data", type=PATH)
@_tier_option
@make_boolean_option(
    "--empty-is-silence", "Empty intervals are silence, as in an aligner's output, and not unlabelled."
)
@_channel_option
def prepare_folder(folder: Path, data: Path, tier: str | None, empty_is_silence: bool, channel: int) -> None:
    """Convert annotated recordings to data directories.

    Resample the recordings under FOLDER, segment them, and read their transcripts or phone labels: from NAME.txt,
    NAME.lab, NAME.srt, NAME.TextGrid or NAME.eaf.
    """
    from sslkd.corpora.recording_directory import prepare_recordings

    prepare_recordings(folder, data, tier, empty_is_silence, channel)


@define_command("recognize", "--format eaf exp/100/ctc-teacher new_recordings")
@click.argument("model_dir", type=PATH)
@click.argument("audio", type=PATH, nargs=-1, required=True)
@click.option("--output", type=PATH, default="recognized", metavar="DIR", show_default=True, help="Output directory.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(["txt", "srt", "ctm", "textgrid", "eaf"], case_sensitive=False),
    multiple=True,
    default=["textgrid"],
    help="Output format. May be repeated.  [default: textgrid]",
)
@click.option(
    "--suggest", type=click.IntRange(0), default=10, metavar="N", show_default=True, help="Number of segments to list."
)
@_tier_option
@_channel_option
@device_option
def recognize_audio(model_dir: Path, audio: tuple[Path, ...], suggest: int, **flags: Any) -> None:
    """Recognize audio files, with times and confidences.

    Write the words, or a phone model's phones, of each file in AUDIO and of each recording under a directory in it.
    Then print the unlabelled segments of lowest confidence, to label next. A TextGrid or ELAN file of the
    recording's name is copied, with more tiers. No file is overwritten.
    """
    from sslkd.inference.recognize import RecognitionOptions, recognize_recordings
    from sslkd.inference.recognizer import Recognizer

    recognizer = Recognizer(model_dir, get_device_name(flags))
    options = RecognitionOptions(flags["output"], flags["formats"], flags["tier"], flags["channel"])
    if (model_dir / WORD_DECODER_FILES[0]).exists():
        from sslkd.methods.selftrain.word_decoder import LatticeWordDecoder

        recognizer.word_decoder = LatticeWordDecoder(model_dir, recognizer.model)
    segments, errors = recognize_recordings(recognizer, audio, options)
    if segments[:suggest]:
        log.info("segments to label next (recording, start, end, confidence):")
    for confidence, audio_path, start, end in segments[:suggest]:
        click.echo(f"{audio_path}\t{start:.2f}\t{end:.2f}\t{confidence:.2f}")
    for error in errors[:-1]:
        log.error("error: %s", error)
    if errors:
        raise errors[-1]
