"""The stages of the pipeline, as shown in `sslkd run --help`, the recipes' run.sh and docs/pipeline.md."""

from typing import NamedTuple


class Stage(NamedTuple):
    """One stage. Its number is its index in `STAGES`."""

    title: str
    description: str
    commands: tuple[str, ...]
    """The commands that the default method, distill, may run, apart from merge-shards."""
    outputs: tuple[str, ...]
    """Paths relative to EXP. SET, BUDGET and SYSTEM are placeholders."""


STAGES = (
    Stage(
        "prepare the corpus",
        "Write the corpus as Kaldi data directories. No later stage is specific to the corpus.",
        ("prepare-timit", "prepare-librispeech", "prepare-iban", "prepare-demo"),
        ("data/{train,dev,test}",),
    ),
    Stage(
        "features",
        "Validate the data directories, compute MFCCs or filterbanks, apply CMVN and append deltas.",
        ("validate-data-dir", "compute-mfcc", "compute-fbank", "finish-feats"),
        ("feats/SET/{feats,cmvn}.{ark,scp}",),
    ),
    Stage(
        "alignments",
        "Convert the labels to one class for each frame, or align the transcripts with a monophone GMM-HMM.",
        ("list-classes", "make-ali", "train-gmm", "align"),
        ("ali/classes.txt", "ali/SET/ali.{ark,scp}", "ali/SET/phones.text"),
    ),
    Stage(
        "split",
        "Split the training set into a labelled and an unlabelled part for each label budget. "
        "A corpus with only transcripts is aligned again for each budget.",
        ("make-sets", "split", "train-gmm", "align"),
        ("sets/{train,dev,test}", "BUDGET/{labelled,unlabelled}"),
    ),
    Stage(
        "train the teacher and the baseline",
        "Train the bidirectional teacher, and the baseline: the student's network on the labelled part alone.",
        ("store-states", "train", "dump-posteriors", "adapt-feats", "select-model"),
        ("BUDGET/{teacher,baseline}",),
    ),
    Stage(
        "dump posteriors",
        "Write the teacher's posteriors for all training audio, labelled and unlabelled.",
        ("dump-posteriors", "copy-posteriors"),
        ("BUDGET/post/post.scp",),
    ),
    Stage(
        "train the student",
        "Train the student on the teacher's posteriors, which are streamed from disk.",
        ("train", "select-model"),
        ("BUDGET/student",),
    ),
    Stage(
        "score and report",
        "Score each system on dev and test, and write the report.",
        ("evaluate", "kaldi-decode", "kaldi-score", "report"),
        ("BUDGET/SYSTEM/test.post.scp", "results.json", "report.{html,md}"),
    ),
)
LAST_STAGE = len(STAGES) - 1
