"""The audio of each round of CTC self-training, early stopping, and the best round."""

import logging
import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sslkd.data.durations import format_durations, limit_duration, read_durations
from sslkd.data.listing import UNLABELLED_TABLES, read_listing, write_listing
from sslkd.data.split import shuffle_by_hash
from sslkd.decode.ctc_options import CTC_DECODER_FILE
from sslkd.errors import UserError
from sslkd.io.atomic import create_atomic_directory
from sslkd.io.textfile import read_json, read_values

log = logging.getLogger(__name__)


class RoundHistory(NamedTuple):
    """The seed model and each round's model, and each round's audio directory, which is empty if it did not run."""

    models: Sequence[Path] = ()
    audio_directories: Sequence[Path] = ()

    def read_dev_errors(self) -> list[float]:
        """Return dev WER + CER of the seed and of each round that ran. Later models may be left from an earlier run.

        On a few hundred words, the sum separates two models that the WER alone does not.
        """
        if len(self.audio_directories) != max(0, len(self.models) - 1):
            raise UserError("give one --round-audio for each --model after the first, which is the seed")
        completed_rounds = takewhile(lambda directory: read_values(directory / "utt2spk"), self.audio_directories)
        decoders = [read_json(model / CTC_DECODER_FILE) for model in self.models[: 1 + len(list(completed_rounds))]]
        return [decoder["dev_wer"] + decoder["dev_cer"] for decoder in decoders]

    def find_best_model(self) -> Path:
        """Return the earliest model with the lowest dev error."""
        errors = self.read_dev_errors()
        return self.models[errors.index(min(errors))]

    def has_stopped(self, patience: int) -> bool:
        """Return whether a round did not run, or the last `patience` rounds did not lower the dev error."""
        errors = self.read_dev_errors()
        if len(errors) < len(self.models):
            return True
        if errors and 0 < patience < len(errors) - errors.index(min(errors)):
            log.info("self-training stops: dev WER + CER is %.2f, and the lowest was %.2f", errors[-1], min(errors))
            return True
        return False


def draw_audio(
    source: Path,
    feats_scp: Path | None,
    fraction: float,
    max_hours: float,
    history: RoundHistory,
    patience: int,
    output_directory: Path,
) -> None:
    """Write a sample of the set `source` without its transcripts; it is empty if self-training has stopped.

    With `feats_scp`, only the utterances of that table are candidates, and the sample has their rows. Smaller values
    of `fraction` give subsets of larger ones. If those exceed `max_hours`, each round gets a different part.
    """
    listing = read_listing(source, [name for name in UNLABELLED_TABLES if name != "feats.scp"])
    durations = {} if history.has_stopped(patience) else read_durations(source)
    if feats_scp:
        listing["feats.scp"] = read_values(feats_scp)
        durations = {key: seconds for key, seconds in durations.items() if key in listing["feats.scp"]}
    candidates = shuffle_by_hash(durations, "audio")[: math.ceil(fraction * len(durations))]
    keys = limit_duration(shuffle_by_hash(candidates, f"round {len(history.models)}"), durations, 3600 * max_hours)
    with create_atomic_directory(output_directory) as staging:
        write_listing(staging, listing | {"utt2dur": format_durations(durations)}, keys)
    if keys:
        hours = sum(durations[key] for key in keys) / 3600
        log.info("sampled %d of %d utterances (%.3g hours)", len(keys), len(durations), hours)
    elif len(history.models) == 1:
        log.info("there is no unlabelled audio, so no round of self-training runs")
