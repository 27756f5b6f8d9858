"""Settings of LDA, HLDA and speaker adaptation."""

from dataclasses import dataclass

from sslkd.config import define_setting

HLDA_FILES = ("hlda.npz", "final.mat", "classes.txt")
MAX_ADAPTED_COEFFICIENTS = 40
"""The time to estimate a speaker's transform grows with the sixth power of the number of static coefficients."""


@dataclass(frozen=True)
class StatisticsOptions:
    """Options of statistics accumulation."""

    splice: int = define_setting(
        4, "Context frames to splice on each side. Stage 1's deltas are dropped.", minimum=0, maximum=20
    )
    states: int = define_setting(
        3, "Gaussians per class. Each segment is divided uniformly among them.", minimum=1, maximum=10
    )


@dataclass(frozen=True)
class EstimateOptions:
    """Options of transform estimation (the M-step)."""

    dimension: int = define_setting(40, "Output dimension.", minimum=1, maximum=1000)
    covariance: str = define_setting("full", "Covariance type. The paper uses full.", choices=("full", "diagonal"))
    iterations: int = define_setting(
        30, "L-BFGS iterations of HLDA, initialised from LDA. 0 is LDA.", minimum=0, maximum=10000
    )
    shrinkage: float = define_setting(
        -1.0, "Smoothing count of the pooled covariance, in frames. -1 tunes on dev.", minimum=-1
    )
    weight: float = define_setting(
        -1.0, "Weight of an unlabelled frame; a labelled one has 1. -1 tunes on dev.", minimum=-1
    )


@dataclass(frozen=True)
class HldaOptions(StatisticsOptions, EstimateOptions):
    """Options of the semi-supervised HLDA recipe."""

    passes: int = define_setting(2, "EM iterations over the unlabelled audio.", minimum=1, maximum=100)
    labels: str = define_setting("network", "Source of the E-step's posteriors.", choices=("network", "gaussians"))
