"""Commands for graph learners."""

from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_config_and_flags,
    apply_flags,
    classes_options,
    define_command,
    load_class_options,
    make_config_option,
    make_settings_options,
    open_posteriors,
    score_map_option,
)
from sslkd.data.options import PosteriorInputOptions
from sslkd.methods.propagation.options import LEARNERS, GraphOptions, LearnerCoefficients

_learner_option = click.option(
    "--learner", type=click.Choice(LEARNERS), default="pmp", show_default=True, help="Graph learner."
)


@define_command("make-graph", "--ali scp:labelled/ali.scp scp:labelled.post.scp scp:test.post.scp graph.npz")
@click.argument("post_rspecifiers", nargs=-1, required=True)
@click.argument("graph_file", type=PATH)
@click.option("--ali", metavar="RSPECIFIER", required=True, help="Alignments. Rows with no label are unlabelled nodes.")
@click.option(
    "--vectors",
    metavar="RSPECIFIER",
    multiple=True,
    help="Find neighbours by the cosine distance of these vectors instead. May be repeated.",
)
@classes_options
@make_settings_options(PosteriorInputOptions)
@make_settings_options(GraphOptions)
def make_graph(post_rspecifiers: tuple[str, ...], graph_file: Path, ali: str, **flags: Any) -> None:
    """Build a nearest-neighbour graph over posteriors.

    Each row is a node, and the distance is the Jensen-Shannon divergence.
    """
    from sslkd.data.classes import ClassTable
    from sslkd.io.records import INTEGERS
    from sslkd.io.tables import Table
    from sslkd.methods.propagation.graph import build_graph

    alignments = Table(ali, INTEGERS)
    class_tables = load_class_options(flags) | {ali: ClassTable.from_description(alignments.description)}
    readers = []
    for rspecifier in post_rspecifiers:
        readers.append(open_posteriors(rspecifier, flags, class_tables))
        class_tables[rspecifier] = readers[-1].resolve_classes()
    graph = build_graph(readers, alignments, flags["vectors"], apply_flags(GraphOptions(), flags))
    graph.write(graph_file)


@define_command("tune-graph", "--learner pmp dev.graph.npz scp:exp/sets/dev/ali.scp pmp.json")
@click.argument("graph_file", type=PATH)
@click.argument("dev_ali_rspecifier")
@click.argument("coefficients", type=PATH)
@_learner_option
@score_map_option
@make_settings_options(LearnerCoefficients)
def tune_graph(graph_file: Path, dev_ali_rspecifier: str, coefficients: Path, learner: str, **flags: Any) -> None:
    """Tune a graph learner's coefficients on dev.

    The search starts from the flags. The dev nodes of the graph have to be unlabelled.
    """
    from sslkd.io.records import INTEGERS
    from sslkd.io.tables import Table
    from sslkd.methods.propagation import graph, propagate

    initial = apply_flags(LearnerCoefficients(), flags)
    dev_alignments = Table(dev_ali_rspecifier, INTEGERS)
    propagate.tune_coefficients(
        graph.NeighbourGraph.read(graph_file), learner, initial, dev_alignments, flags["score_map"], coefficients
    )


@define_command("propagate", "--learner pmp --config pmp.json graph.npz ark,scp:post.ark,post.scp")
@click.argument("graph_file", type=PATH)
@click.argument("post_wspecifier")
@_learner_option
@make_config_option("Coefficients from tune-graph.")
@make_settings_options(LearnerCoefficients)
def propagate_labels(graph_file: Path, post_wspecifier: str, learner: str, **flags: Any) -> None:
    """Propagate labels over a graph, and write posteriors."""
    from sslkd.methods.propagation.graph import NeighbourGraph
    from sslkd.methods.propagation.propagate import run_learner, write_posteriors

    coefficients = apply_config_and_flags(LearnerCoefficients(), flags)
    graph = NeighbourGraph.read(graph_file)
    write_posteriors(graph, run_learner(graph, learner, coefficients), post_wspecifier)
