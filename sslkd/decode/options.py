"""Options of the word decoders: Kaldi's, and the built-in one."""

from dataclasses import dataclass

from sslkd.config import define_setting

GRAPH_FILES = ("graph.npz", "words.txt", "classes.txt")


@dataclass(frozen=True)
class LatticeOptions:
    beam: float = define_setting(13.0, "Decoding beam.", minimum=0.1)
    lattice_beam: float = define_setting(6.0, "Lattice beam.", minimum=0.1)
    max_active: int = define_setting(7000, "Maximum number of active states.", minimum=2)
    acoustic_scale: float = define_setting(0.1, "Acoustic scale for the search. Scoring tunes its own.", minimum=0.001)


@dataclass(frozen=True)
class Scales:
    acoustic_scale: float = define_setting(
        0.3, "Acoustic scale; the language model's scale is 1.", minimum=0.001, maximum=100
    )
    word_penalty: float = define_setting(1.0, "Word insertion penalty.", minimum=-100, maximum=100)


@dataclass(frozen=True)
class SearchOptions(Scales):
    prior_scale: float = define_setting(
        0.5, "Exponent of the priors that posteriors are divided by.", minimum=0, maximum=2
    )
    beam: float = define_setting(11.0, "Prune paths that cost this much more than the best.", minimum=0.1)
    lattice_beam: float = define_setting(8.0, "Lattice beam. 0 keeps only the best path.", minimum=0)
    max_active: int = define_setting(1500, "Maximum number of active phones.", minimum=10, maximum=1_000_000)
