"""Commands that recognise words: language models, graphs, lattices and their scores."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_config_and_flags,
    apply_flags,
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
from sslkd.lm.options import CohortOptions, NgramOptions

_nbest_option = click.option(
    "--nbest", type=click.IntRange(1, 10000), default=100, show_default=True, help="Length of N-best lists."
)


@define_command("filter-lm-text", "--exclude exp/sets/dev --exclude exp/sets/test data/lm_text.txt filtered.txt")
@click.argument("lm_text", type=PATH)
@click.argument("output_text", type=PATH)
@click.option(
    "--exclude", type=PATH, metavar="DIR", multiple=True, required=True, help="A held-out set. May be repeated."
)
@click.option("--train", type=PATH, metavar="DIR", help="A training set. All but its --labelled part is held out too.")
@click.option("--labelled", type=PATH, metavar="DIR", help="The budget's labelled subset of --train.")
def filter_lm_text(
    lm_text: Path, output_text: Path, exclude: tuple[Path, ...], train: Path | None, labelled: Path | None
) -> None:
    """Remove held-out transcripts from language model text.

    Copies LM_TEXT without the lines that contain a held-out set's transcripts.
    """
    from sslkd.lm import leaks

    leaks.filter_lm_text(lm_text, leaks.read_held_out_sets(exclude, train, labelled), output_text)


@define_command("train-lm", "--order 4 data/lm_text.txt.gz lm.arpa")
@click.argument("lm_text", type=PATH)
@click.argument("arpa", type=PATH)
@make_settings_options(NgramOptions)
def train_lm(lm_text: Path, arpa: Path, **flags: Any) -> None:
    """Estimate a Kneser-Ney n-gram language model.

    LM_TEXT has one sentence on each line. Either file may end in .gz.
    """
    from sslkd.lm.arpa import write_arpa
    from sslkd.lm.ngram import estimate_ngram_model
    from sslkd.lm.text import read_sentences

    model = estimate_ngram_model(read_sentences(lm_text), apply_flags(NgramOptions(), flags))
    write_arpa(model, arpa)
    log.info("wrote %d n-grams of %d words", len(model.log_probs) - 1, len(model.words))


@define_command("compute-perplexity", "lm.arpa sentences.txt")
@click.argument("arpa", type=PATH)
@click.argument("lm_text", type=PATH)
def compute_perplexity(arpa: Path, lm_text: Path) -> None:
    """Print a language model's perplexity on a text.

    LM_TEXT has one sentence on each line. Remove the utterance IDs from a Kaldi text file first.
    """
    from sslkd.lm.arpa import read_arpa
    from sslkd.lm.text import read_sentences

    click.echo(read_arpa(arpa).compute_perplexity(read_sentences(lm_text), str(lm_text)))


@define_command("make-decoding-graph", "--data data lm.arpa exp/ali/classes.txt exp/graph")
@click.argument("arpa", type=PATH)
@click.argument("classes", type=PATH)
@click.argument("graph_dir", type=PATH)
@lexicon_options
@click.option("--fst-text", type=PATH, metavar="FILE", help="Also write the graph for fstcompile, for 10 ms frames.")
def make_decoding_graph(arpa: Path, classes: Path, graph_dir: Path, fst_text: Path | None, **flags: Any) -> None:
    """Build a decoding graph for decode-words.

    Composes a language model, the lexicon and the network's classes.
    """
    from sslkd.data.classes import ClassTable
    from sslkd.data.labels import FrameTiming
    from sslkd.decode.graph import build_graph
    from sslkd.hmm.topology import MinimumDurationTopology
    from sslkd.io.atomic import write_lines
    from sslkd.lm.arpa import read_arpa

    lexicon = load_lexicon(flags)
    class_table = ClassTable.read(classes)
    graph = build_graph(read_arpa(arpa), lexicon, class_table)
    graph.write(graph_dir)
    if fst_text:
        write_lines(fst_text, graph.format_fst(MinimumDurationTopology(FrameTiming().min_phone_frames)))


@define_command("decode-words", "exp/graph scp:post.scp ark,scp:lat.ark,lat.scp")
@click.argument("graph_dir", type=PATH)
@click.argument("post_rspecifier")
@click.argument("lattice_wspecifier")
@make_settings_options(SearchOptions)
@make_settings_options(PosteriorInputOptions)
@shard_option
def decode_words(graph_dir: Path, post_rspecifier: str, lattice_wspecifier: str, shard: str, **flags: Any) -> None:
    """Decode posteriors to word lattices, by beam search."""
    from sslkd.decode.graph import DecodingGraph
    from sslkd.decode.lattice_tables import decode_lattices

    options = apply_flags(SearchOptions(), flags)
    graph = DecodingGraph.read(graph_dir)
    reader = open_posteriors(post_rspecifier, flags, {str(graph_dir): graph.classes})
    decode_lattices(graph, reader, options, lattice_wspecifier, Shard.parse(shard))


@define_command(
    "import-lattices", "graph/words.txt 'ark:gunzip -c lat.1.gz | lattice-copy ark:- ark,t:- |' ark,scp:l.ark,l.scp"
)
@click.argument("word_table", type=PATH)
@click.argument("kaldi_rspecifier")
@click.argument("lattice_wspecifier")
@click.option("--frame-shift", type=click.FloatRange(1, 1000), default=10, help="The decoder's, in ms.  [default: 10]")
def import_lattices(word_table: Path, kaldi_rspecifier: str, lattice_wspecifier: str, frame_shift: float) -> None:
    """Convert Kaldi lattices from their text form.

    For exact word times, run lattice-align-words first.
    """
    from sslkd.data.labels import FrameTiming
    from sslkd.decode.kaldi_lattices import KaldiLatticeReader
    from sslkd.decode.lattice_tables import write_lattices

    lattices = KaldiLatticeReader(kaldi_rspecifier, word_table)
    timing = FrameTiming(frame_shift / 1000)
    write_lattices(lattices, lattices.words, timing, lattice_wspecifier, Shard())


@define_command("list-words", "--format ctm --config exp/3/selftrain/scales.json scp:lat.scp")
@click.argument("lattice_rspecifier")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "nbest", "ctm", "confusions"]),
    default="text",
    help="The best words (the default); distinct N-best lists; times and posteriors; or confusion networks.",
)
@_nbest_option
@scales_options
def list_words(lattice_rspecifier: str, output_format: str, nbest: int, **flags: Any) -> None:
    """Print the hypotheses in lattices."""
    from sslkd.decode.lattice_tables import LatticeReader
    from sslkd.decode.lattice_text import format_lattices
    from sslkd.io.streams import open_output

    scales = apply_config_and_flags(Scales(), flags)
    lines = format_lattices(LatticeReader(lattice_rspecifier), scales, output_format, nbest)
    with open_output("-") as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


@define_command("score-words", "--dev exp/sets/dev --lattices scp:dev.lat.scp exp/3/selftrain")
@click.argument("output_dir", type=PATH)
@evaluation_set_options
@lattices_option
@join_option
def score_words(output_dir: Path, lattices: tuple[str, ...], join: str, **flags: Any) -> None:
    """Compute the word error rates of lattices.

    Tunes the scales on dev, and also writes them and the best hypotheses.
    """
    from sslkd.scoring.words import open_word_sets, score_lattices

    for line in score_lattices(open_word_sets(get_evaluation_sets(flags), lattices, join), output_dir):
        log.info("%s", line)


@define_command("find-cohorts", "--config exp/10/selftrain-seed/scales.json scp:unlabelled.lat.scp cohorts.txt")
@click.argument("lattice_rspecifier")
@click.argument("cohorts", type=PATH)
@make_settings_options(CohortOptions, only=["threshold"])
@scales_options
def find_cohorts(lattice_rspecifier: str, cohorts: Path, **flags: Any) -> None:
    """List each word's competitors in confusion networks.

    Each output line is a word, followed by the words that occur in the same slots.
    """
    from sslkd.decode import cohorts as cohort_search
    from sslkd.decode.lattice_tables import LatticeReader
    from sslkd.io.atomic import write_transcripts

    scales = apply_config_and_flags(Scales(), flags)
    threshold = apply_flags(CohortOptions(), flags).threshold
    competitors = cohort_search.find_cohorts(LatticeReader(lattice_rspecifier), scales, threshold)
    write_transcripts(cohorts, competitors)
    log.info("%d words have competitors", len(competitors))


@define_command("train-cohort-lm", "data/lm_text.txt.gz cohorts.txt cohort.npz")
@click.argument("lm_text", type=PATH)
@click.argument("cohorts", type=PATH)
@click.argument("model_file", type=PATH)
@make_settings_options(CohortOptions, only=["size", "order", "regularisation"])
def train_cohort_lm(lm_text: Path, cohorts: Path, model_file: Path, **flags: Any) -> None:
    """Train a discriminative cohort language model.

    It is a log-linear model that distinguishes each word of the text from its cohort.
    """
    from sslkd.data.lexicon import read_text
    from sslkd.lm.cohort import train_cohort_model
    from sslkd.lm.text import read_sentences

    settings = apply_flags(CohortOptions(), flags)
    train_cohort_model(read_sentences(lm_text), read_text(cohorts), settings).write(model_file)


@define_command(
    "rescore-words", "--dev exp/sets/dev --lattices scp:dev.lat.scp --cohort-lm cohort.npz lm.arpa exp/10/cohort-lm"
)
@click.argument("arpa", type=PATH)
@click.argument("output_dir", type=PATH)
@evaluation_set_options
@lattices_option
@click.option("--cohort-lm", type=PATH, metavar="FILE", help="Add this model's scores.")
@_nbest_option
@scales_options
@join_option
def rescore_words(arpa: Path, output_dir: Path, cohort_lm: Path | None, **flags: Any) -> None:
    """Rescore N-best lists, and write word error rates.

    The weights are tuned on dev.
    """
    from sslkd.lm.arpa import read_arpa
    from sslkd.lm.cohort import CohortModel
    from sslkd.scoring.rescoring import Rescorer
    from sslkd.scoring.words import open_word_sets

    sets = open_word_sets(get_evaluation_sets(flags), flags["lattices"], flags["join"])
    scales = apply_config_and_flags(Scales(), flags)
    rescorer = Rescorer(read_arpa(arpa), CohortModel.read(cohort_lm) if cohort_lm else None, scales, flags["nbest"])
    for line in rescorer.score_sets(sets, output_dir):
        log.info("%s", line)
