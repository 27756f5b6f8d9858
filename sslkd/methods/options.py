"""The registry of the values of --methods. The pipeline and the report are both derived from it.

To add a method, write a subclass of `sslkd.recipes.method.Method`, and add an entry to `METHODS`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sslkd.methods.propagation.options import LEARNERS


class System(NamedTuple):
    """A system of the report, in EXP/BUDGET/`name`."""

    name: str
    baseline: str = ""
    """The system that the report compares it with."""
    priority: int = 1
    """Comparisons are listed in ascending order of this. Those with 0 are also summarised in a sentence."""


@dataclass(frozen=True)
class MethodSpec:
    """What a method runs, produces and requires."""

    planner: str
    """`module:Class` in sslkd.recipes. It is imported on use, so that --help loads no planner."""
    systems: Sequence[System]
    network_sections: Mapping[str, str] = field(default_factory=dict)
    """Glob patterns of system names, and the YAML section that trains each. The first match applies."""
    exclusive_settings: Sequence[str] = ()
    """The top-level settings that have no effect unless a method that lists them is selected."""
    optional_dependencies: Sequence[str] = ()
    """The methods whose outputs it reads if they are selected too."""
    reference: Literal["oracle", "supervised", None] = None
    """Its upper bound: the baseline with all labels, or the seed with labels for the budget selftrain.audio."""
    decodes_words: bool = False
    """It requires dev transcripts, and a language model or text to train one on."""
    requires_lm_text: bool = False
    """An ARPA file cannot replace the text."""
    uses_frame_labels: bool = True
    """It reads the features of stage 1 and the alignments of stage 2."""


def _list_learner_systems(prefix: str, baseline: str) -> list[System]:
    return [System(prefix + learner, baseline, priority=0 if learner == "pmp" else 2) for learner in LEARNERS]


METHODS = {
    "distill": MethodSpec(
        "distill:Distillation",
        [System("baseline"), System("teacher"), System("student", "baseline", priority=0), System("oracle")],
        {
            "first-pass": "first_pass",
            "teacher": "teacher",
            "teacher-1": "teacher",
            "teacher-*": "generation",
            "student*": "student",
        },
        exclusive_settings=[
            "teacher_encoder",
            "teacher_posteriors",
            "temperatures",
            "lambdas",
            "schedules",
            "smooth_teacher",
            "adapt_speakers",
            "kaldi_graph_dir",
            "oracle",
        ],
        optional_dependencies=["selftrain"],
        reference="oracle",
    ),
    "graph": MethodSpec(
        "propagation:FramePropagation",
        [System("mlp"), System("sssae", "mlp"), *_list_learner_systems("", "mlp")],
        {"mlp": "mlp", "sssae": "sssae"},
    ),
    "segments": MethodSpec(
        "propagation:SegmentPropagation",
        [System("hmm"), *_list_learner_systems("segment-", "hmm")],
    ),
    "selftrain": MethodSpec(
        "selftrain:SelfTraining",
        [
            System("selftrain-seed"),
            System("selftrain", "selftrain-seed", priority=0),
            System("selftrain-mmi", "selftrain"),
        ],
        {
            "selftrain-seed": "recogniser",
            "selftrain-mmi-seed": "recogniser_mmi",
            "selftrain-mmi*": "round_mmi",
            "selftrain*": "round",
        },
        reference="supervised",
        decodes_words=True,
    ),
    "hlda": MethodSpec(
        "hlda:HldaMethod",
        [System("lda"), System("hlda", "lda"), System("semi-hlda", "hlda", priority=0)],
    ),
    "cohort-lm": MethodSpec(
        "cohort_lm:CohortMethod",
        [System("ngram"), System("cohort-lm", "ngram", priority=0)],
        decodes_words=True,
        requires_lm_text=True,
    ),
    "ctc": MethodSpec(
        "ctc:CtcMethod",
        [
            System("ctc-seed"),
            System("ctc-teacher", "ctc-seed", priority=0),
            System("ctc-baseline"),
            System("ctc-student", "ctc-baseline", priority=0),
        ],
        {
            "ctc-seed": "ctc_seed",
            "ctc-teacher*": "ctc_round",
            "ctc-baseline": "ctc_baseline",
            "ctc-student": "ctc_student",
        },
        exclusive_settings=["teacher_encoder"],
        uses_frame_labels=False,
    ),
}
