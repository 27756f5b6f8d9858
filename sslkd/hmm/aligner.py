"""Frame labels from transcripts."""

import logging
from pathlib import Path

import numpy as np

from sslkd.data.alignments import open_alignment_writer
from sslkd.data.classes import ClassTable
from sslkd.data.labels import NO_LABEL
from sslkd.data.lexicon import GARBAGE, Lexicon, TranscriptEncoder, get_silence_column, read_text
from sslkd.data.listing import copy_listing
from sslkd.errors import UserError, format_truncated_list, prefix_errors
from sslkd.hmm.boundaries import align_phones, count_skipped_frames, label_frames
from sslkd.hmm.chunks import MAX_SHORT_FRAMES
from sslkd.hmm.model import GmmHmm
from sslkd.hmm.options import GmmOptions
from sslkd.hmm.search import Words
from sslkd.hmm.training import train_on_transcripts
from sslkd.io.atomic import create_atomic_directory, write_lines
from sslkd.io.parallel import count_available_cores, map_in_threads
from sslkd.io.progress import track_progress
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table

log = logging.getLogger(__name__)


class TranscribedCorpus:
    """Utterances that have both features and a transcript with a word that can be pronounced."""

    def __init__(self, feats_rspecifier: str, text: Path, lexicon: Lexicon, classes: ClassTable) -> None:
        self.feats, self.classes, self._text = Table(feats_rspecifier, MATRIX), classes, text
        self.silence = get_silence_column(classes)
        transcripts, encoder = read_text(text), TranscriptEncoder(lexicon, classes)
        encoded = {key: encoder.encode_transcript(transcripts[key]) for key in sorted(transcripts) if key in self.feats}
        self.words: dict[str, Words] = {key: words for key, words in encoded.items() if words}
        self.missing_word_counts = encoder.unknown_counts
        if not self.missing_word_counts and not self.words:
            raise UserError(f"{text}: no utterance can be aligned; none that has words is in {self.feats.name}")
        if not self.missing_word_counts:
            return
        problem, unknown_count = self._describe_unknown_words(lexicon), self.missing_word_counts.total()
        has_complete_utterance = any([GARBAGE] not in words for words in self.words.values())
        if not has_complete_utterance and 2 * unknown_count > encoder.word_count:
            raise UserError(f"{text}: no utterance can be aligned; {problem}; check --units and the lexicon")
        log.warning("%s; the frames of these %d of %d words get no labels", problem, unknown_count, encoder.word_count)

    def _describe_unknown_words(self, lexicon: Lexicon) -> str:
        words = [word for word, _ in self.missing_word_counts.most_common()]
        unlisted = [word for word in words if not lexicon.get_pronunciations(word)]
        units = (unit for word in words for phones in lexicon.get_pronunciations(word) for unit in phones)
        missing_units = dict.fromkeys(unit for unit in units if unit not in self.classes)
        problems = []
        if unlisted:
            problems.append(f"{lexicon.path or '--units ' + lexicon.units} lacks {format_truncated_list(unlisted, 20)}")
        if missing_units:
            problems.append(f"the class table lacks {format_truncated_list(missing_units)}")
        return "; ".join(problems)

    def train_gmm(self, options: GmmOptions) -> GmmHmm:
        """Train from a flat start, on a sample that has short utterances even where most frames are in long ones."""
        frame_counts = {key: self.feats.probe_rows(key)[0] for key in self.words}
        short_keys = [key for key in self.words if frame_counts[key] <= MAX_SHORT_FRAMES]
        long_keys = [key for key in self.words if frame_counts[key] > MAX_SHORT_FRAMES]
        keys = self.feats.subsample_keys(short_keys, options.max_frames) if short_keys else []
        spare_frames = options.max_frames - sum(frame_counts[key] for key in keys)
        if long_keys and spare_frames > 0:
            keys = [*keys, *self.feats.subsample_keys(long_keys, spare_frames)]
        with prefix_errors(self._text):
            utterances = [(self.feats[key], self.words[key]) for key in keys]
            return train_on_transcripts(utterances, self.classes, self.silence, options)[0]

    def write_alignments(self, model: GmmHmm, output: Path, as_set: bool) -> None:
        """Write an alignment directory with missing_words.txt; `as_set` also copies the data directory's listings."""

        def align_utterance(key: str) -> tuple[np.ndarray, int]:
            feats = self.feats[key]
            with prefix_errors(f"{self.feats.name}: '{key}'"):
                return align_phones(model, feats, self.words[key], self.silence), len(feats)

        with (
            create_atomic_directory(output) as staging,
            track_progress("alignments", len(self.words), "utt") as advance,
            open_alignment_writer(staging, self.classes, self.feats) as write,
        ):
            alignments = map_in_threads(align_utterance, self.words, count_available_cores(), 32)
            for key, (phones, frame_count) in zip(self.words, alignments, strict=True):
                advance(1)
                if not len(phones):
                    problem = "is too short for" if frame_count <= MAX_SHORT_FRAMES else "does not match"
                    log.warning("'%s' %s its transcript, and gets no labels", key, problem)
                    continue
                if skipped_count := count_skipped_frames(phones, frame_count):
                    log.warning("'%s': %d frames do not match its transcript, and get no labels", key, skipped_count)
                # Each of two adjacent chunks has half of the pause between them.
                is_pause = phones["word_index"] < 0
                is_listed = (phones["label"] != NO_LABEL) & ~(is_pause & np.append(False, is_pause[:-1]))
                symbols = [self.classes.symbols[label] for label in phones["label"][is_listed]]
                write(key, label_frames(phones, frame_count), symbols)
            missing_lines = (f"{word} {count}" for word, count in self.missing_word_counts.most_common())
            write_lines(staging / "missing_words.txt", missing_lines)
            if as_set:
                copy_listing(self._text.parent, staging)
