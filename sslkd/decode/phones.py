"""Phone recognition from posteriors, with a phone bigram."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import MAX_PHONES, ClassTable, reconcile_class_tables
from sslkd.data.intervals import Interval
from sslkd.data.labels import FrameTiming
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.data.timed_transcript import TimedTranscript
from sslkd.decode.viterbi import ViterbiSearch, compile_viterbi_search, find_best_path
from sslkd.errors import UserError
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.io.atomic import create_atomic_directory, write_json
from sslkd.io.description import check_format_version
from sslkd.io.streams import open_output
from sslkd.io.textfile import read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_INTERPRETED_STEPS = 1_000_000


class PhoneSequence(NamedTuple):
    symbols: list[str]
    bounds: np.ndarray
    """Each phone's start frame, followed by the frame count."""

    def to_intervals(self, timing: FrameTiming) -> list[Interval]:
        """Return the phones with their times in seconds."""
        times = timing.frames_to_times(self.bounds)
        return list(map(Interval, times, times[1:], self.symbols))


@dataclass(frozen=True)
class PhoneDecoder:
    classes: ClassTable
    bigram: np.ndarray
    """Log probabilities [source, target], with the start as the last row and the end as the last column."""
    lm_weight: float = 1.0
    insertion_penalty: float = 0.0

    @classmethod
    def from_uniform_bigram(cls, classes: ClassTable) -> "PhoneDecoder":
        """Return a decoder for which all phone transitions are equally probable."""
        if len(classes) > MAX_PHONES:
            raise UserError(f"{len(classes)} classes are not phones (the limit is {MAX_PHONES}); use kaldi-decode")
        return cls(classes, np.full((len(classes) + 1,) * 2, -np.log(len(classes) + 1)))

    @classmethod
    def read(cls, path: Path) -> "PhoneDecoder":
        """Read a decoder.json."""
        stored = read_json(path)
        try:
            check_format_version(path, stored["format_version"], FORMAT_VERSION)
            classes = ClassTable(tuple(stored["classes"]))
            bigram = np.array(stored["bigram"], float).reshape(len(classes) + 1, len(classes) + 1)
            lm_weight, insertion_penalty = float(stored["lm_weight"]), float(stored["insertion_penalty"])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path}: is not a decoder.json from stage 7") from None
        if np.isnan(bigram.sum() + lm_weight + insertion_penalty):
            raise UserError(f"{path}: has NaN values; run 'sslkd evaluate' again")
        return cls(classes, bigram, lm_weight, insertion_penalty)

    def write(self, path: Path) -> None:
        """Write a decoder.json."""
        fields = asdict(self) | {"classes": self.classes.symbols, "bigram": self.bigram.tolist()}
        write_json(path, {"format_version": FORMAT_VERSION, **fields})

    @cached_property
    def _transitions(self) -> np.ndarray:
        return self.lm_weight * self.bigram - self.insertion_penalty

    def decode_utterance(self, posteriors: Posteriors, timing: FrameTiming, search: ViterbiSearch) -> PhoneSequence:
        """Return the best phones, by the interpreted or the compiled Viterbi `search`."""
        scores = np.ascontiguousarray(posteriors.to_dense(len(self.classes)), np.float32)
        columns = start_frames = np.zeros(0, int)
        if len(scores):
            topology = MinimumDurationTopology(min(len(scores), timing.min_phone_frames))
            columns, start_frames = search(scores, self._transitions, topology.build_unit_states(len(self.classes)))
        symbols = list(map(self.classes.symbols.__getitem__, columns.tolist()))
        return PhoneSequence(symbols, np.append(start_frames, len(scores)))


def decode_phones(
    reader: PosteriorReader, decoder_path: Path | None, text: str | None, ctm: str | None, textgrids: Path | None
) -> None:
    """Decode `reader`, and write those outputs that are named: a `text` file, a `ctm` file, a TextGrid directory."""
    classes = reader.resolve_classes()
    decoder = PhoneDecoder.read(decoder_path) if decoder_path else PhoneDecoder.from_uniform_bigram(classes)
    reconcile_class_tables({str(decoder_path): decoder.classes, reader.name: classes})
    utterance_count = step_count = 0
    with ExitStack() as outputs:
        text_stream = outputs.enter_context(open_output(text)) if text else None
        ctm_stream = outputs.enter_context(open_output(ctm)) if ctm else None
        textgrid_directory = outputs.enter_context(create_atomic_directory(textgrids)) if textgrids else None
        for key, posteriors in reader:
            step_count += len(posteriors.log_probs) * len(classes) ** 2
            search = find_best_path if step_count < _MAX_INTERPRETED_STEPS else compile_viterbi_search()
            phones = decoder.decode_utterance(posteriors, reader.timing, search)
            intervals = phones.to_intervals(reader.timing) if ctm or textgrids else []
            transcript = TimedTranscript(key, intervals, intervals[-1].end if intervals else 0.0)
            if text_stream:
                text_stream.write(f"{' '.join([key, *phones.symbols])}\n".encode())
            if ctm_stream:
                ctm_stream.write("".join(f"{line}\n" for line in transcript.format_ctm()).encode())
            if textgrid_directory and intervals:
                if "/" in key:
                    raise UserError(f"{reader.name}: the key '{key}' has a slash, so it cannot name a TextGrid")
                transcript.write(textgrid_directory / f"{key}.TextGrid")
            utterance_count += 1
    log.info("decoded %d utterances", utterance_count)
