"""Decodes an archive of CTC posteriors to a CTM file."""

import logging
import math

from sslkd.data.intervals import Interval
from sslkd.data.posteriors import PosteriorReader, Posteriors
from sslkd.data.timed_transcript import TimedTranscript
from sslkd.decode.ctc_decoder import CtcDecoder
from sslkd.errors import UserError
from sslkd.io.parallel import count_available_cores, map_in_batches
from sslkd.io.shards import Shard
from sslkd.io.streams import open_output

log = logging.getLogger(__name__)


def decode_to_ctm(decoder: CtcDecoder, reader: PosteriorReader, shard: Shard, ctm_output: str) -> None:
    """Write a line with a confidence for each word of the utterances of `shard`."""
    if not math.isclose(reader.timing.shift, decoder.frame_shift):
        raise UserError(
            f"{reader.name}: has a frame shift of {reader.timing.shift} s, but the decoder was tuned for "
            f"{decoder.frame_shift} s; dump the posteriors with the decoder's model"
        )

    def decode_entry(entry: tuple[str, Posteriors]) -> list[str]:
        key, posteriors = entry
        words = decoder.decode_utterance(posteriors.to_dense(decoder.graph.tables.unit_count))
        intervals = [Interval(word.start, word.end, word.word) for word in words]
        duration = len(posteriors.log_probs) * decoder.frame_shift
        return list(TimedTranscript(key, intervals, duration, [word.confidence for word in words]).format_ctm())

    utterance_count = word_count = 0
    with open_output(ctm_output) as stream:
        for lines in map_in_batches(decode_entry, reader.iterate_shard(shard), count_available_cores()):
            stream.writelines(f"{line}\n".encode() for line in lines)
            utterance_count, word_count = utterance_count + 1, word_count + len(lines)
        if not utterance_count and shard.shard_count == 1:
            raise UserError(f"{reader.name}: has no utterances")
    log.info("decoded %d words in %d utterances", word_count, utterance_count)
