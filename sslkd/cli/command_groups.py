"""The sections of `sslkd --help` and of docs/commands.md."""

import inspect

import click

# Every visible command is in exactly one group. Within a group, commands are in the order of their use.
COMMAND_GROUPS = {
    "Getting started": ("demo", "prepare-folder", "run", "recognize", "align-folder", "info"),
    "Corpora": (
        "prepare-timit",
        "prepare-librispeech",
        "prepare-iban",
        "prepare-demo",
        "validate-data-dir",
        "make-sets",
        "make-ctc-sets",
        "split",
    ),
    "Features": (
        "compute-mfcc",
        "compute-fbank",
        "finish-feats",
        "make-fbank",
        "compute-cmvn-stats",
        "apply-cmvn",
        "add-deltas",
        "splice-feats",
        "transform-feats",
        "adapt-feats",
        "copy-feats",
    ),
    "Units and text": ("make-units", "normalize-text"),
    "Alignments": ("list-classes", "make-ali", "train-gmm", "align", "align-posteriors"),
    "Training and posteriors": (
        "train",
        "make-encoder",
        "encode-audio",
        "store-states",
        "select-model",
        "dump-posteriors",
        "copy-posteriors",
        "merge-shards",
    ),
    "Scoring": ("evaluate", "score-frames", "decode-phones", "compute-wer", "score-ctc", "report"),
    "Deployment": ("stream-words", "stream-posteriors", "export-onnx"),
    "Language models": ("filter-lm-text", "train-lm", "compute-perplexity", "find-cohorts", "train-cohort-lm"),
    "Word decoding": ("make-decoding-graph", "decode-words", "list-words", "score-words", "rescore-words"),
    "CTC decoding": ("make-ctc-graph", "tune-ctc", "decode-ctc"),
    "Decoding with Kaldi": ("kaldi-decode", "kaldi-score", "import-lattices"),
    "CTC self-training": ("draw-ctc-audio", "select-transcripts", "select-ctc-model"),
    "Self-training": ("train-confidence", "draw-audio", "select-hypotheses", "make-targets", "add-word-decoder"),
    "Graph-based learning": (
        "make-graph",
        "tune-graph",
        "propagate",
        "classify-segments",
        "select-fisher",
        "compute-fisher",
    ),
    "LDA and HLDA": ("acc-hlda-stats", "estimate-hlda", "classify-frames"),
}


def get_summary(command: click.Command) -> str:
    """Return the first line of the help of `command`."""
    return inspect.cleandoc(command.help or "").partition("\n")[0]


class SectionedGroup(click.Group):
    """A click group whose help has a section for each of `COMMAND_GROUPS`."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each group's commands with their summaries, which are never truncated."""
        name_width = max(map(len, self.commands))
        for title, names in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(name_width), get_summary(self.commands[name])) for name in names])
