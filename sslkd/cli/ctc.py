"""Commands that decode CTC posteriors to words."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import PATH, apply_flags, define_command, make_settings_options, open_posteriors, shard_option
from sslkd.decode.ctc_options import CtcGraphOptions, CtcSearchOptions


@define_command("make-ctc-graph", "--transcripts data/train/text --lm-text data/lm_text.txt exp/units exp/ctc-graph")
@click.argument("units_dir", type=PATH)
@click.argument("graph_dir", type=PATH)
@click.option("--transcripts", type=PATH, metavar="FILE", multiple=True, help="A Kaldi text file. May be repeated.")
@click.option("--lm-text", type=PATH, metavar="FILE", help="Other text, with one sentence on each line.")
@click.option("--arpa", type=PATH, metavar="FILE", help="A word n-gram model.")
@click.option("--word-list", type=PATH, metavar="FILE", help="Further known words, one on each line.")
@make_settings_options(CtcGraphOptions)
def make_ctc_graph(units_dir: Path, graph_dir: Path, **flags: Any) -> None:
    """Build the language models of the CTC decoder.

    The sources are interpolated. With letters as units, a letter n-gram scores the words that are in none of them.
    """
    from sslkd.data.ctc_units import CtcUnits
    from sslkd.decode import ctc_lm

    options = apply_flags(CtcGraphOptions(), flags)
    sources = ctc_lm.TextSources._make(flags[name] for name in ctc_lm.TextSources._fields)
    ctc_lm.make_ctc_graph(CtcUnits.read(units_dir), sources, options, graph_dir)


@define_command("tune-ctc", "--dev data/dev exp/ctc-graph scp:dev.post.scp exp/ctc-model")
@click.argument("graph_dir", type=PATH)
@click.argument("post_rspecifier")
@click.argument("model_dir", type=PATH)
@click.option("--dev", type=PATH, metavar="DIR", required=True, help="Directory of the tuning set, with its text.")
def tune_ctc(graph_dir: Path, post_rspecifier: str, model_dir: Path, dev: Path) -> None:
    """Tune the CTC decoder, and add it to a model.

    Tunes the search's weights and fits the word confidences on the model's posteriors of the dev set.
    """
    from sslkd.decode.ctc_graph import CtcGraph
    from sslkd.methods.selftrain.ctc_tuning import tune_decoder

    graph = CtcGraph.read(graph_dir)
    reader = open_posteriors(post_rspecifier, {}, {str(graph_dir): graph.units.classes}, allow_ctc=True)
    tune_decoder(graph, reader, dev, model_dir)


@define_command("decode-ctc", "exp/ctc-model scp:post.scp words.ctm")
@click.argument("model_dir", type=PATH)
@click.argument("post_rspecifier")
@click.argument("ctm_file")
@make_settings_options(CtcSearchOptions)
@shard_option
def decode_ctc(model_dir: Path, post_rspecifier: str, ctm_file: str, shard: str, **flags: Any) -> None:
    """Decode CTC posteriors to words with confidences.

    MODEL_DIR has the files of tune-ctc. CTM_FILE may be -, for standard output.
    """
    from sslkd.decode.ctc_decoder import CtcDecoder
    from sslkd.decode.ctc_tables import decode_to_ctm
    from sslkd.io.shards import Shard

    decoder = CtcDecoder.read(model_dir, apply_flags(CtcSearchOptions(), flags))
    reader = open_posteriors(post_rspecifier, {}, {str(model_dir): decoder.graph.units.classes}, allow_ctc=True)
    decode_to_ctm(decoder, reader, Shard.parse(shard), ctm_file)
