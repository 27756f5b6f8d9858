"""Commands that decode, score and report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sslkd.cli.base import (
    PATH,
    apply_flags,
    classes_options,
    combine_options,
    define_command,
    device_option,
    evaluation_set_options,
    get_device_name,
    get_evaluation_sets,
    join_option,
    load_class_options,
    log,
    make_boolean_option,
    make_settings_options,
    open_posteriors,
    score_map_option,
    shard_option,
)
from sslkd.data.options import PosteriorInputOptions
from sslkd.decode.options import LatticeOptions
from sslkd.errors import UserError, prefix_errors
from sslkd.io.shards import Shard

if TYPE_CHECKING:
    from sslkd.inference.sources import PosteriorSource

_system_options = combine_options(
    click.option("--model", type=PATH, metavar="MODEL_DIR", help="The network to evaluate."),
    click.option(
        "--posteriors",
        metavar="RSPECIFIER",
        multiple=True,
        help="Stored posteriors to evaluate, instead of a network. May be repeated.",
    ),
    device_option,
)


def _open_posterior_source(flags: dict[str, Any]) -> "PosteriorSource":
    if bool(flags["model"]) == bool(flags["posteriors"]):
        raise UserError("give one of --model and --posteriors")
    if flags["posteriors"]:
        from sslkd.inference.sources import StoredPosteriors

        return StoredPosteriors(flags["posteriors"])
    from sslkd.inference.recognizer import Recognizer  # imports PyTorch

    return Recognizer(flags["model"], get_device_name(flags))


@define_command("score-frames", "scp:exp/10/student/test.post.scp scp:exp/ali/test/ali.scp")
@click.argument("post_rspecifier")
@click.argument("ali_rspecifier")
@score_map_option
@classes_options
@make_settings_options(PosteriorInputOptions)
def score_frames(post_rspecifier: str, ali_rspecifier: str, score_map: Path | None, **flags: Any) -> None:
    """Print the frame accuracy of posteriors.

    It is the percentage of labelled frames whose most probable class is correct.
    """
    from sslkd.data.classes import ClassTable
    from sslkd.io.records import INTEGERS
    from sslkd.io.tables import Table
    from sslkd.scoring import frames

    ali = Table(ali_rspecifier, INTEGERS)
    class_tables = load_class_options(flags) | {ali.name: ClassTable.from_description(ali.description)}
    reader = open_posteriors(post_rspecifier, flags, class_tables)
    click.echo(frames.score_frames(reader, ali, score_map))


@define_command("compute-wer", "data/test/text hypotheses.txt")
@click.argument("ref_text")
@click.argument("hyp_text")
@click.option(
    "--mode",
    type=click.Choice(["strict", "present", "all"]),
    default="strict",
    help="An utterance with no hypothesis is an error (the default), is left out, or counts as empty.",
)
@join_option
@make_boolean_option("--cer", "Add a line with the character error rate. The spaces between words count.")
@click.option("--text", type=click.BOOL, hidden=True)
def compute_wer(ref_text: str, hyp_text: str, mode: str, join: str, cer: bool, text: bool) -> None:
    """Print the word, phone or character error rate.

    The output is that of Kaldi's compute-wer.
    """
    from sslkd.scoring.error_rate import count_character_errors, count_errors, join_morphemes, read_transcripts

    references, hypotheses = (
        {key: join_morphemes(tokens, join) if join else tokens for key, tokens in read_transcripts(source).items()}
        for source in (ref_text, hyp_text)
    )
    with prefix_errors(f"{hyp_text} against {ref_text}"):
        click.echo("\n".join(count_errors(references, hypotheses, mode).format_lines()))
        if cer:
            click.echo(count_character_errors(references, hypotheses, " ".join, mode))


@define_command("score-ctc", "--dev exp/sets/dev --dev-hyp dev.ctm exp/100/ctc-teacher")
@click.argument("output_dir", type=PATH)
@evaluation_set_options
@click.option("--dev-hyp", type=PATH, required=True, help="Hypotheses for --dev: a .ctm of decode-ctc, or Kaldi text.")
@click.option("--test-hyp", type=PATH, help="Hypotheses for --test.")
@click.option("--model", type=PATH, metavar="MODEL_DIR", help="Has the units and the graph.  [default: OUTPUT_DIR]")
def score_ctc(output_dir: Path, model: Path | None, **flags: Any) -> None:
    """Score a CTC system's words and characters.

    Writes wer.json, with the WER, the CER, the errors on unknown words, the NCE of the confidences, and examples.
    """
    from sslkd.data.ctc_units import CtcUnits
    from sslkd.decode.ctc_graph import read_vocabulary
    from sslkd.scoring.transcripts import score_hypothesis_files

    if bool(flags["test"]) != bool(flags["test_hyp"]):
        raise UserError("give both or neither of --test and --test-hyp")
    sets = {name: (directory, flags[f"{name}_hyp"]) for name, directory in get_evaluation_sets(flags).items()}
    units = CtcUnits.read(model or output_dir)
    vocabulary = set(read_vocabulary(model or output_dir))
    for line in score_hypothesis_files(sets, units, vocabulary, output_dir):
        log.info("%s", line)


@define_command(
    "decode-phones", "--decoder exp/10/student/decoder.json --ctm phones.ctm scp:exp/10/student/test.post.scp"
)
@click.argument("post_rspecifier")
@click.option(
    "--decoder", type=PATH, help="The bigram and weights that stage 7 tuned. The default is a uniform phone model."
)
@click.option("--text", metavar="FILE", help="Write phone strings. With no other output, they go to standard output.")
@click.option("--ctm", metavar="FILE", help="Write a CTM.")
@click.option("--textgrids", type=PATH, metavar="DIR", help="Write a Praat TextGrid for each utterance.")
@classes_options
@make_settings_options(PosteriorInputOptions)
def decode_phones(
    post_rspecifier: str, decoder: Path | None, text: str | None, ctm: str | None, textgrids: Path | None, **flags: Any
) -> None:
    """Decode posteriors to timed phones, by Viterbi search."""
    from sslkd.decode import phones

    reader = open_posteriors(post_rspecifier, flags)
    phones.decode_phones(reader, decoder, text if text or ctm or textgrids else "-", ctm, textgrids)


@define_command("evaluate", "--model exp/10/student --dev exp/sets/dev --test exp/sets/test exp/10/student")
@click.argument("output_dir", type=PATH)
@_system_options
@evaluation_set_options
@click.option("--train-phones", type=PATH, help="Phone strings for the bigram. Without them there is no PER.")
@score_map_option
def run_evaluation(output_dir: Path, train_phones: Path | None, score_map: Path | None, **flags: Any) -> None:
    """Score a system's frame accuracy and phone error rate.

    Also writes its dev and test posteriors.
    """
    from sslkd.inference.evaluate import evaluate_system

    source = _open_posterior_source(flags)
    for line in evaluate_system(source, get_evaluation_sets(flags), train_phones, score_map, output_dir):
        log.info("%s", line)


@define_command(
    "kaldi-decode",
    "--model exp/10/student tri3/final.mdl tri3/graph scp:exp/sets/dev/feats.scp exp/10/student/decode_dev/lat.1.gz",
)
@click.argument("kaldi_model", type=PATH)
@click.argument("graph_dir", type=PATH)
@click.argument("feats_rspecifier")
@click.argument("lattices", type=PATH)
@_system_options
@make_settings_options(LatticeOptions)
@shard_option
def decode_with_kaldi(
    kaldi_model: Path, graph_dir: Path, feats_rspecifier: str, lattices: Path, shard: str, **flags: Any
) -> None:
    """Decode a system's output with a Kaldi graph.

    Passes pseudo log-likelihoods to latgen-faster-mapped-parallel, and writes gzipped lattices.
    """
    from sslkd.inference.kaldi_decoding import decode_words

    options = apply_flags(LatticeOptions(), flags)
    source = _open_posterior_source(flags)
    decode_words(source, kaldi_model, graph_dir, feats_rspecifier, options, Shard.parse(shard), lattices)


@define_command("kaldi-score", "--dev exp/sets/dev --test exp/sets/test tri3/graph exp/10/student")
@click.argument("graph_dir", type=PATH)
@click.argument("system_dir", type=PATH)
@evaluation_set_options
def score_with_kaldi(graph_dir: Path, system_dir: Path, **flags: Any) -> None:
    """Compute the word error rates of Kaldi lattices.

    The scales are tuned on SYSTEM_DIR/decode_dev.
    """
    from sslkd.inference.kaldi_decoding import score_words

    for line in score_words(graph_dir, get_evaluation_sets(flags), system_dir):
        log.info("%s", line)


@define_command("report", "exp exp/10/*/scores.json")
@click.argument("exp", type=PATH)
@click.argument("score_files", type=PATH, nargs=-1, required=True)
@click.option("--data", type=PATH, help="The corpus. For TIMIT, the report includes the published results.")
@click.option("--supervised", default="100", metavar="BUDGET", help="Budget of the upper bound for WER recovery.")
@make_boolean_option("--skip-missing", "Ignore score files that do not exist, as of rounds after early stopping.")
def report_results(
    exp: Path, score_files: tuple[Path, ...], data: Path | None, supervised: str, skip_missing: bool
) -> None:
    """Collect scores into a report, and print them.

    Writes EXP/results.json, report.html and report.md.
    """
    from sslkd.report import results

    paths = [path for path in score_files if not skip_missing or path.exists()]
    rows = results.write_report(exp, paths, data, supervised)
    click.echo(results.format_summary(rows))
