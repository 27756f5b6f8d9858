"""Commands for plain transcripts: units, normalisation and forced alignment."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import PATH, define_command, make_boolean_option
from sslkd.cli.recordings import _channel_option


@define_command("make-units", "exp/100/labelled/text exp/100/units")
@click.argument("text", type=PATH)
@click.argument("units_dir", type=PATH)
@click.option("--lexicon", type=PATH, help="Take phones from this lexicon as the units, in place of letters.")
def make_units(text: Path, units_dir: Path, lexicon: Path | None) -> None:
    """Derive a CTC model's units from transcripts.

    TEXT has lines of 'utterance word...'. Writes UNITS_DIR/units.json and UNITS_DIR/classes.txt.
    """
    from sslkd.lm import units

    units.make_units(text, lexicon, units_dir)


@define_command("normalize-text", "exp/100/units data/lm_text.txt exp/100/lm_text.txt")
@click.argument("units_dir", type=PATH)
@click.argument("input_text", type=PATH)
@click.argument("output_text", type=PATH)
@make_boolean_option("--keyed", "Each line starts with an utterance id, which is kept.")
def normalize_text(units_dir: Path, input_text: Path, output_text: Path, keyed: bool) -> None:
    """Rewrite text as the words that a CTC model outputs.

    Words are lower-cased, and punctuation and markers such as [laughs] are removed. In a script without spaces,
    each character becomes a word. UNITS_DIR may be a model directory.
    """
    from sslkd.data.ctc_units import CtcUnits
    from sslkd.lm.normalization import normalize_text_file

    normalize_text_file(CtcUnits.read(units_dir).tokenizer, input_text, output_text, keyed)


@define_command("align-folder", "--lexicon lexicon.txt recordings aligned")
@click.argument("folder", type=PATH)
@click.argument("output_dir", type=PATH)
@click.option(
    "--lexicon", type=PATH, help="Pronunciations.  [default: the model's or FOLDER's lexicon.txt, or letters]"
)
@click.option("--model", type=PATH, metavar="MODEL_DIR", help="Use the OUTPUT_DIR/model of an earlier run.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["textgrid", "eaf", "ctm"], case_sensitive=False),
    default="textgrid",
    show_default=True,
    help="Output format.",
)
@click.option("--tier", metavar="NAME", help="The tiers of the transcript, joined by commas.  [default: detected]")
@_channel_option
def align_folder(folder: Path, output_dir: Path, **flags: Any) -> None:
    """Time the words and phones of transcribed recordings.

    Reads the recordings under FOLDER, each with a .txt, .lab or .srt file or a tier of sentences, and trains a model
    on them. Writes OUTPUT_DIR/NAME.TextGrid, and OUTPUT_DIR/utterances.csv with the worst utterances first.
    """
    from sslkd.corpora.aligned_directory import AlignmentOptions, align_directory

    names = ("lexicon", "model", "output_format", "tier", "channel")
    align_directory(folder, output_dir, AlignmentOptions(*(flags[name] for name in names)))
