"""Options of nearest-neighbour graph construction, and the coefficients of the graph learners."""

from dataclasses import dataclass

from sslkd.config import define_setting

LEARNERS = ("lp", "mp", "mad", "pmp")


@dataclass(frozen=True)
class GraphOptions:
    """Options of graph construction."""

    labelled_neighbours: int = define_setting(
        10, "Maximum labelled neighbours per unlabelled node.", minimum=0, maximum=200
    )
    unlabelled_neighbours: int = define_setting(
        10, "Maximum unlabelled neighbours per unlabelled node.", minimum=0, maximum=200
    )
    labelled_radius: float = define_setting(0.0, "Maximum distance to a labelled neighbour. 0 is unlimited.", minimum=0)
    unlabelled_radius: float = define_setting(
        0.0, "Maximum distance to an unlabelled neighbour. 0 is unlimited.", minimum=0
    )
    bandwidth: float = define_setting(
        0.0, "Edge weights are exp(-distance / bandwidth). 0 uses the mean distance.", minimum=0
    )
    rescale: float = define_setting(
        0.1, "Scale each node's labelled edge weights to this maximum. 0 disables.", minimum=0
    )
    time_edges: bool = define_setting(True, "Also connect consecutive frames. The paper does not.")


@dataclass(frozen=True)
class LearnerCoefficients:
    """Hyperparameters of the graph learners."""

    labelled_weight: float = define_setting(1.0, "Scale of edges to labelled nodes.", minimum=0)
    unlabelled_weight: float = define_setting(0.25, "Scale of edges between unlabelled nodes.", minimum=0)
    time_weight: float = define_setting(1.0, "Scale of edges between consecutive frames.", minimum=0)
    mu: float = define_setting(
        0.25, "Weight of the smoothness term relative to the labels: mu, or MAD's mu2.", minimum=1e-12
    )
    nu: float = define_setting(0.06, "Weight of the prior term: nu, or MAD's mu3.", minimum=0)
    steps: int = define_setting(20, "Number of iterations.", minimum=1, maximum=100_000)
