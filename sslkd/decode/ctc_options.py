"""Options and file names of the CTC word decoder."""

from dataclasses import dataclass

from sslkd.config import define_setting
from sslkd.lm.options import MAX_ORDER

CTC_GRAPH_FILE, CTC_VOCABULARY_FILE, CTC_DECODER_FILE = "ctc_graph.npz", "ctc_words.txt", "ctc_decoder.json"


@dataclass(frozen=True)
class CtcGraphOptions:
    order: int = define_setting(
        0, "N-gram order of the word model. 0 means 3, or 5 for a script without spaces.", minimum=0, maximum=MAX_ORDER
    )
    min_count: int = define_setting(1, "Prune --lm-text's n-grams of order 3 or higher below this count.", minimum=1)
    spelling_order: int = define_setting(
        5, "N-gram order of the letter model that scores unknown words.", minimum=1, maximum=MAX_ORDER
    )


@dataclass(frozen=True)
class CtcSearchOptions:
    beam: float = define_setting(11.0, "Prune hypotheses this far below the best, in nats.", minimum=0.1, maximum=200)
    max_active: int = define_setting(200, "Maximum number of active hypotheses.", minimum=1, maximum=20_000)
    blank_threshold: float = define_setting(
        0.999, "Skip frames whose blank posterior exceeds this. 1 skips none.", minimum=0.5, maximum=1
    )
