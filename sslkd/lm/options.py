"""Settings of word language models."""

from dataclasses import dataclass

from sslkd.config import define_setting

MAX_ORDER = 32


@dataclass(frozen=True)
class NgramOptions:
    order: int = define_setting(4, "Maximum n-gram order.", minimum=1, maximum=MAX_ORDER)
    min_count: int = define_setting(2, "Prune n-grams of order 3 or higher whose count is below this.", minimum=1)


@dataclass(frozen=True)
class CohortOptions:
    threshold: float = define_setting(
        0.1, "Minimum posterior of two cohort words in one confusion network slot.", minimum=1e-6, maximum=0.5
    )
    size: int = define_setting(8, "Maximum number of competitors of a word.", minimum=1, maximum=100)
    order: int = define_setting(3, "Maximum n-gram order of a feature.", minimum=1, maximum=MAX_ORDER)
    regularisation: float = define_setting(3.0, "Weight of the L2 penalty.", minimum=1e-6)
