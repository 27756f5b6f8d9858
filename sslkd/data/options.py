"""Settings for budgets and for posterior archives."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sslkd.config import define_setting
from sslkd.errors import UserError

SAMPLING_UNITS = ("utterance", "speaker")


@dataclass(frozen=True)
class PosteriorInputOptions:
    """How the values of an input posterior archive are interpreted."""

    encoding: str = define_setting(
        "auto",
        "Encoding of an external archive's matrices. auto distinguishes log-posteriors from probabilities.",
        choices=("auto", "log", "prob", "loglike", "logit"),
    )
    priors: str = define_setting("", "Kaldi vector of class priors or counts, to turn log-likelihoods into posteriors.")


@dataclass(frozen=True)
class ArchiveOptions:
    """How an output posterior archive is encoded."""

    top_k: int = define_setting(
        -1,
        "Number of classes to keep per frame, as a Kaldi Posterior. 0 keeps all; -1 keeps 20 above 200 classes.",
        minimum=-1,
    )
    compress: bool = define_setting(False, "Store matrices at two bytes per value.")
    output: str = define_setting(
        "posteriors",
        "loglikes is log-posterior minus log-prior, for latgen-faster-mapped.",
        choices=("posteriors", "loglikes"),
    )

    def __post_init__(self) -> None:
        if self.top_k > 0 and (self.compress or self.output == "loglikes"):
            raise UserError("--top-k writes a Posterior, which can be neither compressed nor log-likelihoods")


def parse_budget(text: str) -> float:
    """Return the label budget in `text`, as a percentage in (0, 100]."""
    if not re.fullmatch(r"\d*\.?\d+", text, re.ASCII) or not 0 < float(text) <= 100:
        raise UserError(f"'{text}' is not a budget; give a percentage above 0 and up to 100, such as 10 or 0.5")
    return float(text)


class LabelBudget(NamedTuple):
    """A percentage of the labelled utterances, or minutes of them."""

    amount: float
    is_minutes: bool = False

    @classmethod
    def parse(cls, text: str) -> "LabelBudget":
        """Parse a percentage, such as 10, or minutes, such as 10m."""
        if match := re.fullmatch(r"(\d*\.?\d+)m", text, re.ASCII):
            if not float(match[1]):
                raise UserError(f"'{text}' is not a budget; give minutes above 0, such as 10m")
            return cls(float(match[1]), is_minutes=True)
        return cls(parse_budget(text))

    @property
    def is_full(self) -> bool:
        """Whether it is 100 per cent."""
        return self == LabelBudget(100)
