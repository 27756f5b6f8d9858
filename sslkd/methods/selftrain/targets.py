"""Force-aligns hypotheses with a network's posteriors, and writes frame labels or confidence-weighted soft targets."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sslkd.data.labels import NO_LABEL, describe_labels, expand_spans_to_frames
from sslkd.data.lexicon import Lexicon, TranscriptEncoder, get_silence_column
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import LOG_FLOOR, PosteriorFormat, PosteriorReader, Posteriors
from sslkd.errors import UserError, prefix_errors
from sslkd.hmm.search import TranscriptGraph, align_scores
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.shards import Shard
from sslkd.io.writer import open_table_writer
from sslkd.methods.selftrain.confidence_ctm import read_confidence_ctm

log = logging.getLogger(__name__)


def _align_transcripts(
    reader: PosteriorReader,
    transcripts: Mapping[str, Sequence[str]],
    lexicon: Lexicon,
    prior_scale: float,
    shard: Shard,
) -> Iterator[tuple[str, Posteriors, np.ndarray | None]]:
    """Yield each utterance's key, posteriors and labels [frame], which are NO_LABEL in words without a pronunciation.

    The labels are None if no word has a pronunciation, or if there are too few frames.
    """
    classes = reader.resolve_classes()
    silence_column, encoder = get_silence_column(classes), TranscriptEncoder(lexicon, classes)
    topology = MinimumDurationTopology(reader.timing.min_phone_frames)

    def align_utterance(utterance: tuple[str, Posteriors]) -> tuple[str, Posteriors, np.ndarray | None]:
        key, posteriors = utterance
        words = encoder.encode_transcript(transcripts.get(key, ()))
        if not words:
            return key, posteriors, None
        with prefix_errors(f"{reader.name}: '{key}'"):
            graph = TranscriptGraph.from_pronunciations(words, silence_column)
            scores = reader.compute_log_likelihoods(posteriors, prior_scale)
            return key, posteriors, align_scores(scores, graph, topology)

    aligned_count = utterance_count = 0
    utterances = reader.iterate_shard(shard)
    for key, posteriors, labels in map_in_threads(align_utterance, utterances, count_available_cores(), prefetch=16):
        aligned_count += labels is not None
        utterance_count += 1
        yield key, posteriors, labels
    log.info("aligned %d of %d utterances", aligned_count, utterance_count)
    if transcripts and not aligned_count and shard.shard_count == 1:
        raise UserError(
            f"{reader.name}: no utterance could be aligned; check that the transcripts and lexicon match it"
        )


def write_labels(
    reader: PosteriorReader,
    transcripts: Mapping[str, Sequence[str]],
    lexicon: Lexicon,
    prior_scale: float,
    wspecifier: str,
    shard: Shard,
) -> None:
    """Align `transcripts` with the posteriors of `shard`, and write one class label per frame to `wspecifier`."""
    description = describe_labels(reader.resolve_classes(), reader.timing)
    with open_table_writer(wspecifier, description, allow_empty=shard.shard_count > 1) as write:
        for key, _, labels in _align_transcripts(reader, transcripts, lexicon, prior_scale, shard):
            if labels is not None:
                write(key, labels)


def write_targets(
    reader: PosteriorReader,
    ctm: Path,
    lexicon: Lexicon,
    weighting: bool,
    prior_scale: float,
    wspecifier: str,
    shard: Shard,
) -> None:
    """Write soft targets w * one_hot(label) + (1 - w) * posteriors for the hypotheses in `ctm`.

    w is the word's confidence if `weighting`, and otherwise 1. It is 0 in frames without a label.
    """
    ctm_entries, classes, timing = read_confidence_ctm(ctm), reader.resolve_classes(), reader.timing
    transcripts = {key: [word for *_, word in words] for key, words in ctm_entries.items()}
    output_format = PosteriorFormat(ArchiveOptions(), classes, None, timing)
    with output_format.open_writer(wspecifier, allow_empty=shard.shard_count > 1) as write:
        for key, posteriors, labels in _align_transcripts(reader, transcripts, lexicon, prior_scale, shard):
            if labels is not None:
                weights = np.ones(len(labels), np.float32)
                if weighting:
                    *times, confidences, _ = zip(*ctm_entries[key], strict=True)
                    starts, ends = timing.times_to_frames(times)
                    weights[:] = expand_spans_to_frames(starts, ends, np.array(confidences), len(labels), 1)
                weights[labels == NO_LABEL] = 0
                probs = np.exp(posteriors.to_dense(len(classes))) * (1 - weights[:, None])
                probs[np.arange(len(labels)), labels] += weights
                posteriors = Posteriors(np.log(np.maximum(probs, np.exp(LOG_FLOOR))))
            write(key, output_format.encode_record(posteriors))
