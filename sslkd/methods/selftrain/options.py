"""Settings of confidence models, hypothesis selection, and the self-training loop."""

from dataclasses import dataclass

from sslkd.config import define_setting
from sslkd.errors import UserError

# What add-word-decoder adds to a model directory: the search options, the confidence model, and the graph.
WORD_DECODER_FILES = ("search.json", "word_confidence.npz", "graph.npz", "words.txt")


@dataclass(frozen=True)
class ConfidenceOptions:
    hidden: int = define_setting(0, "Hidden units of the classifiers. 0 is a GLM.", minimum=0, maximum=100)
    top_n: int = define_setting(1, "Hypotheses of each dev utterance to train on.", minimum=1, maximum=20)
    without: tuple[str, ...] = define_setting((), "Feature groups to exclude.", choices=("lattice", "perplexity"))


@dataclass(frozen=True)
class SelectionOptions:
    select: str = define_setting(
        "explicit", "Confidence to select hypotheses by.", choices=("explicit", "implicit", "none")
    )
    drop_episodes: float = define_setting(
        0.0, "Fraction of the episodes to drop, highest perplexity first.", minimum=0, maximum=0.9
    )


@dataclass(frozen=True)
class RoundOptions:
    """The strategies of Ma and Schwartz."""

    strategy: str = define_setting(
        "use-all-selected",
        "Schedule for adding unlabelled audio, and whether hypotheses are selected.",
        choices=("use-all-selected", "use-all", "doubling", "incremental"),
    )
    rounds: int = define_setting(6, "Rounds of decoding and retraining.", minimum=1, maximum=30)

    @property
    def uses_selection(self) -> bool:
        """Whether the strategy trains only on confident hypotheses."""
        return self.strategy in ("use-all-selected", "incremental")

    @property
    def audio_fractions(self) -> list[float]:
        """The fraction of the unlabelled audio that each round decodes."""
        if self.strategy == "doubling":
            return [0.5**remaining_rounds for remaining_rounds in reversed(range(self.rounds))]
        subset_rounds = self.rounds // 2 if self.strategy == "incremental" else 0
        return [0.25] * subset_rounds + [1.0] * (self.rounds - subset_rounds)


@dataclass(frozen=True)
class SelfTrainingOptions(RoundOptions):
    weighting: bool = define_setting(True, "Interpolate a word's labels with the posteriors, by its confidence.")
    audio: str = define_setting("100", "Use only the audio of this larger budget.")
    lattices: str = define_setting(
        "", "Rspecifier of your Kaldi decoder's text lattices for train and dev, for round 1."
    )
    word_table: str = define_setting("", "The words.txt of those lattices' decoding graph.")

    def __post_init__(self) -> None:
        if bool(self.lattices) != bool(self.word_table):
            raise UserError("lattices and word_table must be set together")


@dataclass(frozen=True)
class CtcSelectionOptions:
    min_confidence: float = define_setting(
        0.5, "Select the utterances whose mean word confidence is at least this.", minimum=0, maximum=1
    )
    min_share: float = define_setting(
        0.5, "Select at least this fraction of the utterances, whatever their confidence.", minimum=0, maximum=1
    )
    weight_power: float = define_setting(
        1.0, "An utterance's weight is its confidence to this power. 0 weights all equally.", minimum=0, maximum=20
    )


@dataclass(frozen=True)
class CtcOptions(RoundOptions):
    rounds: int = define_setting(4, "Maximum number of rounds of decoding and retraining.", minimum=0, maximum=30)
    patience: int = define_setting(
        1, "Stop after this many rounds without a lower dev WER + CER. 0 runs every round.", minimum=0, maximum=30
    )
    warm_start: bool = define_setting(True, "Start each round from the previous round's weights.")
    max_hours: float = define_setting(
        20.0, "Hours of training audio whose encoder states and features are stored and used.", minimum=1e-6
    )
    round_hours: float = define_setting(5.0, "Hours of that audio that one round decodes and trains on.", minimum=1e-6)
    lexicon: bool = define_setting(True, "Use the phones of DATA/lexicon.txt as units, if it exists, and not letters.")
    student: bool = define_setting(True, "Train ctc-student and ctc-baseline.")
