"""Commands that prepare, validate, label and split data."""

from pathlib import Path

import click

from sslkd.cli.base import PATH, define_command, download_options, log, make_boolean_option
from sslkd.data.options import SAMPLING_UNITS
from sslkd.errors import UserError
from sslkd.hmm.options import UNITS
from sslkd.training.options import PRESETS

_kaldi_ali_dirs_option = click.option(
    "--kaldi-ali-dir",
    type=PATH,
    multiple=True,
    help="Take pdf labels from Kaldi's ali.*.gz and final.mdl. May be repeated.",
)


@define_command("prepare-timit", "/corpora/TIMIT data")
@click.argument("timit", type=PATH)
@click.argument("data", type=PATH)
@make_boolean_option("--allow-partial", "Accept an incomplete copy of the corpus.")
@click.option(
    "--preset", type=click.Choice(PRESETS), default="default", help="paper holds dev out of the training set."
)
def prepare_timit(timit: Path, data: Path, allow_partial: bool, preset: str) -> None:
    """Convert TIMIT to data directories.

    Writes the standard sets as DATA/{train,dev,test}.
    """
    from sslkd.corpora import timit as corpus

    corpus.prepare_corpus(timit, data, allow_partial, paper_validation=preset == "paper")


@define_command("prepare-librispeech", "--download corpora/mini data")
@click.argument("librispeech", type=PATH)
@click.argument("data", type=PATH)
@download_options
def prepare_librispeech(librispeech: Path, data: Path, download: bool, mirror: str) -> None:
    """Convert LibriSpeech to data directories.

    Writes DATA/{train,dev,test}, with transcripts and a lexicon.
    """
    from sslkd.corpora import librispeech as corpus

    if download:
        corpus.download_corpus(librispeech, mirror.rstrip("/"))
    corpus.prepare_corpus(librispeech, data)


@define_command("prepare-iban", "/corpora/iban data")
@click.argument("iban", type=PATH)
@click.argument("data", type=PATH)
@make_boolean_option("--use-lexicon", "Copy the corpus's lexicon too, so that the units are phones, not letters.")
def prepare_iban(iban: Path, data: Path, use_lexicon: bool) -> None:
    """Convert the Iban corpus to data directories.

    IBAN is OpenSLR's resource 24, unpacked, or a clone of github.com/sarahjuan/iban. Writes DATA/{train,test} and
    DATA/lm_text.txt.
    """
    from sslkd.corpora import iban as corpus

    corpus.prepare_corpus(iban, data, use_lexicon)


@define_command("prepare-demo", "data")
@click.argument("data", type=PATH)
@make_boolean_option("--words", "Write plain transcripts only: no timed phones and no lexicon.")
def prepare_demo(data: Path, words: bool) -> None:
    """Synthesise the demo's corpus.

    Writes DATA/{train,dev,test}.
    """
    from sslkd.corpora import synthetic

    synthetic.prepare_corpus(data, words)


@define_command("validate-data-dir", "data/train")
@click.argument("directory", type=PATH)
@make_boolean_option("--audio", "Check the audio even where there is a feats.scp.")
def validate_data_dir(directory: Path, audio: bool) -> None:
    """List every problem in a data directory.

    DIRECTORY is one set, or a DATA directory that contains the sets.
    """
    from sslkd.data.validate import find_problems

    problems = find_problems(directory, audio)
    if len(problems) > 1:
        click.echo("\n".join(problems))
        raise UserError(f"{problems[0]} (the first of {len(problems)} problems)")
    if problems:
        raise UserError(problems[0])
    log.info("%s is valid", directory)


@define_command("list-classes", "data exp/ali/classes.txt")
@click.argument("data", type=PATH)
@click.argument("classes", type=PATH)
@click.option("--num-classes", type=int, metavar="N", help="Number of classes of numbered labels.")
@_kaldi_ali_dirs_option
@click.option("--units", type=click.Choice(UNITS), help="Take the classes from transcripts in these units.")
def list_classes(
    data: Path, classes: Path, num_classes: int | None, kaldi_ali_dir: tuple[Path, ...], units: str | None
) -> None:
    """Write the class table for all sets in DATA."""
    from sslkd.data import alignments

    alignments.write_class_table(data, classes, num_classes, kaldi_ali_dir, units)


@define_command("make-ali", "exp/ali/classes.txt data/train scp:exp/feats/train/feats.scp exp/ali/train")
@click.argument("classes", type=PATH)
@click.argument("data_dir", type=PATH)
@click.argument("feats_rspecifier")
@click.argument("ali_dir", type=PATH)
@_kaldi_ali_dirs_option
def make_ali(
    classes: Path, data_dir: Path, feats_rspecifier: str, ali_dir: Path, kaldi_ali_dir: tuple[Path, ...]
) -> None:
    """Convert time-aligned labels to frame alignments.

    Reads the ali.scp, phones.ctm or TextGrids of DATA_DIR, and writes one label for each frame.
    """
    from sslkd.data.alignments import make_alignments
    from sslkd.data.classes import ClassTable
    from sslkd.data.datadir import DataDir

    make_alignments(DataDir(data_dir), feats_rspecifier, ClassTable.read(classes), ali_dir, kaldi_ali_dir)


@define_command("make-sets", "data exp/feats exp/ali exp/sets")
@click.argument("data", type=PATH)
@click.argument("feats_root", type=PATH)
@click.argument("ali_root", type=PATH)
@click.argument("sets_root", type=PATH)
@make_boolean_option("--words", "Keep a dev set that has only transcripts, for word decoding.")
@click.option("--channel", type=int, default=-1, metavar="N", help="Audio channel of the features.")
def make_sets(data: Path, feats_root: Path, ali_root: Path, sets_root: Path, words: bool, channel: int) -> None:
    """Combine features and labels into train, dev and test.

    A missing dev set is held out from train.
    """
    from sslkd.data import split

    split.make_sets(data, feats_root, ali_root, sets_root, words, channel)


@define_command("split", "--budget 10 exp/sets/train exp/10")
@click.argument("train_dir", type=PATH)
@click.argument("budget_dir", type=PATH)
@click.option(
    "--budget", default="100", metavar="BUDGET", help="Percentage of the labelled utterances, or minutes, such as 10m."
)
@click.option("--seed", type=int, default=0, metavar="N", help="Random seed.")
@click.option(
    "--draw", type=click.Choice(SAMPLING_UNITS), default=SAMPLING_UNITS[0], help="Sampling unit of the budget."
)
def split_set(train_dir: Path, budget_dir: Path, budget: str, seed: int, draw: str) -> None:
    """Split the training set by a label budget.

    Writes BUDGET_DIR/labelled and BUDGET_DIR/unlabelled.
    """
    from sslkd.data.options import LabelBudget
    from sslkd.data.split import split_by_budget

    amount, is_minutes = LabelBudget.parse(budget)
    split_by_budget(train_dir, amount, seed, budget_dir, by_speaker=draw == "speaker", is_minutes=is_minutes)


@define_command("merge-shards", "--nj 4 --stem post exp/10/post")
@click.argument("directory", type=PATH)
@click.option("--nj", type=click.IntRange(1), required=True, help="Number of shards.")
@click.option("--stem", help="The jobs wrote STEM.JOB.ark and STEM.JOB.scp. Without it, lat.JOB.gz.")
def merge_shards(directory: Path, nj: int, stem: str | None) -> None:
    """Merge the outputs of parallel jobs.

    Concatenates the scp files in DIRECTORY.partial, and moves the shards to DIRECTORY.
    """
    from sslkd.io import shards

    shards.merge_shards(directory, stem, nj)


@define_command("info", "scp:exp/feats/train/feats.scp")
@click.argument("target")
def show_info(target: str) -> None:
    """Describe a table, a data directory or a model."""
    from sslkd.report.info import describe_target

    click.echo("\n".join(f"{name}: {value}" for name, value in describe_target(target).items()))
