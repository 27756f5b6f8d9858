"""Commands for GMM-HMMs: training, alignment, and segment scores."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sslkd.cli.base import (
    PATH,
    apply_flags,
    classes_options,
    combine_options,
    define_command,
    lexicon_options,
    load_class_options,
    load_lexicon,
    make_boolean_option,
    make_settings_options,
)
from sslkd.errors import UserError
from sslkd.hmm.options import FisherOptions, GmmOptions

if TYPE_CHECKING:
    from sslkd.hmm.model import GmmHmm
    from sslkd.hmm.segments import SegmentTable

_segment_arguments = combine_options(
    click.argument("gmm_dir", type=PATH), click.argument("feats_rspecifier"), click.argument("ali_rspecifier")
)


@define_command("train-gmm", "--data data --text data/train/text --classes classes.txt scp:feats.scp exp/aligner")
@click.argument("feats_rspecifier")
@click.argument("gmm_dir", type=PATH)
@click.option("--ali", metavar="RSPECIFIER", help="Frame labels to train on.")
@click.option("--text", type=PATH, help="Transcripts to train on, from a flat start.")
@lexicon_options
@classes_options
@make_settings_options(GmmOptions)
def train_gmm(feats_rspecifier: str, gmm_dir: Path, ali: str | None, text: Path | None, **flags: Any) -> None:
    """Train a monophone GMM-HMM.

    Each class has three states.
    """
    from sslkd.data.classes import ClassTable, reconcile_class_tables
    from sslkd.hmm import aligner, segments, training

    settings = apply_flags(GmmOptions(), flags)
    class_tables = load_class_options(flags)
    if ali and not text:
        table = segments.SegmentTable(feats_rspecifier, ali, class_tables)
        model, _ = training.train_on_labels(table.sample_segments(settings.max_frames), table.classes, settings)
        feats = table.feats
    elif text and not ali:
        lexicon = load_lexicon(flags)
        classes = reconcile_class_tables(class_tables) or ClassTable(tuple(sorted(lexicon.collect_symbols([text]))))
        corpus = aligner.TranscribedCorpus(feats_rspecifier, text, lexicon, classes)
        model, feats = corpus.train_gmm(settings), corpus.feats
    else:
        raise UserError("give one of --ali and --text")
    replace(model, feature_settings=feats.description.get("features", {})).write(gmm_dir)


@define_command("align", "--data data exp/aligner scp:feats.scp data/train/text exp/ali/train")
@click.argument("gmm_dir", type=PATH)
@click.argument("feats_rspecifier")
@click.argument("text", type=PATH)
@click.argument("ali_dir", type=PATH)
@lexicon_options
@make_boolean_option("--as-set", "Also copy the tables in TEXT's directory, to make ALI_DIR a labelled set.")
def align_transcripts(
    gmm_dir: Path, feats_rspecifier: str, text: Path, ali_dir: Path, as_set: bool, **flags: Any
) -> None:
    """Force-align transcripts with a GMM-HMM.

    Writes one label for each frame.
    """
    from sslkd.hmm.aligner import TranscribedCorpus
    from sslkd.hmm.model import GmmHmm

    model, lexicon = GmmHmm.read(gmm_dir), load_lexicon(flags)
    corpus = TranscribedCorpus(feats_rspecifier, text, lexicon, model.classes)
    model.check_settings(corpus.feats)
    corpus.write_alignments(model, ali_dir, as_set)


def _load_model_and_segments(flags: dict[str, Any]) -> tuple["GmmHmm", "SegmentTable"]:
    from sslkd.hmm.model import GmmHmm
    from sslkd.hmm.segments import SegmentTable

    model = GmmHmm.read(flags["gmm_dir"])
    table = SegmentTable(flags["feats_rspecifier"], flags["ali_rspecifier"], {str(flags["gmm_dir"]): model.classes})
    model.check_dimension(table.feats[table.keys[0]])
    model.check_settings(table.feats)
    return model, table


@define_command("classify-segments", "exp/10/hmm scp:feats.scp scp:ali.scp ark,scp:hmm.ark,hmm.scp")
@_segment_arguments
@click.argument("post_wspecifier")
def classify_segments(post_wspecifier: str, **flags: Any) -> None:
    """Write a GMM-HMM's posteriors for each segment.

    A segment is a run of equal labels. The alignments give only the boundaries.
    """
    from sslkd.methods.fisher import tables

    tables.write_segment_posteriors(*_load_model_and_segments(flags), post_wspecifier)


@define_command("select-fisher", "exp/10/hmm scp:feats.scp scp:ali.scp selection.npz")
@_segment_arguments
@click.argument("selection", type=PATH)
@make_settings_options(FisherOptions)
def select_fisher(selection: Path, **flags: Any) -> None:
    """Select the most discriminative Fisher scores.

    They are chosen on the labelled segments.
    """
    from sslkd.methods.fisher import tables

    tables.write_selection(*_load_model_and_segments(flags), apply_flags(FisherOptions(), flags), selection)


@define_command("compute-fisher", "exp/10/hmm scp:feats.scp scp:ali.scp selection.npz ark,scp:fisher.ark,fisher.scp")
@_segment_arguments
@click.argument("selection", type=PATH)
@click.argument("vectors_wspecifier")
def compute_fisher(selection: Path, vectors_wspecifier: str, **flags: Any) -> None:
    """Write the selected Fisher scores for each segment.

    A segment is a run of equal labels. The alignments give only the boundaries.
    """
    from sslkd.methods.fisher import tables

    model, table = _load_model_and_segments(flags)
    tables.write_fisher_vectors(model, selection, table, vectors_wspecifier)
