"""Options of GMM-HMMs and of Fisher scores."""

from dataclasses import dataclass

from sslkd.config import define_setting

GMM_FILES = ("gmm.npz", "classes.txt")
UNITS = ("auto", "words", "phones", "letters")


@dataclass(frozen=True)
class GmmOptions:
    gaussians: int = define_setting(16, "Maximum Gaussians per state. Each needs 40 frames.", minimum=1, maximum=256)
    iterations: int = define_setting(
        0, "Iterations of Viterbi training. 0 is 16 from transcripts, 12 from labels.", minimum=0, maximum=1000
    )
    max_frames: int = define_setting(
        400_000, "Train on an evenly spaced sample of at most about this many frames.", minimum=1
    )


@dataclass(frozen=True)
class FisherOptions:
    least_information: float = define_setting(
        0.01, "Drop scores whose mutual information with the class is less.", minimum=0
    )
    features: int = define_setting(800, "Number of scores to select.", minimum=1, maximum=20000)
    project: bool = define_setting(True, "Append context frames, and reduce by LDA. The paper does neither.")
