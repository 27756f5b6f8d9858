"""Word, phone and character error rates, counted and printed as by Kaldi's compute-wer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path

from kaldialign import align, edit_distance

from sslkd.data.listing import drop_untranscribed, parse_transcript
from sslkd.errors import UserError, format_truncated_list
from sslkd.io.specifiers import strip_table_prefix
from sslkd.io.streams import read_input_lines
from sslkd.io.textfile import parse_keyed_lines

Transcripts = Mapping[str, Sequence[str]]
# The edit distance takes O(reference length x hypothesis length) time.
MAX_TOKENS = 100_000
# The symbol that marks an insertion or a deletion in an alignment; no word can equal it.
EPSILON = " "


def read_transcripts(source: str) -> dict[str, list[str]]:
    """Return each utterance's tokens from `source`: a path, or ark:FILE, ark:- or 'ark:command |' as in Kaldi."""
    source = strip_table_prefix(source)
    transcripts = parse_keyed_lines(read_input_lines(source), parse_transcript)
    return drop_untranscribed(Path(source), transcripts)


def get_word_indices(tokens: Sequence[str], mark: str) -> list[int]:
    """Return each token's word index. A morpheme has `mark` on the side where it joins, as in al+ ktab +ha."""
    joins = (bool(mark) and (left.endswith(mark) or right.startswith(mark)) for left, right in pairwise(tokens))
    return list(accumulate((not joined for joined in joins), initial=0))[: len(tokens)]


def join_morphemes(tokens: Sequence[str], mark: str) -> list[str]:
    """Return the words that the morphemes in `tokens` form, without `mark`."""
    words = groupby(zip(get_word_indices(tokens, mark), tokens, strict=True), key=lambda pair: pair[0])
    return ["".join(token.removeprefix(mark).removesuffix(mark) for _, token in word) for _, word in words]


@dataclass
class ErrorCounts:
    """Edit counts, summed over utterances. `reference_token_count` is the number of reference tokens."""

    reference_token_count: int = 0
    insertions: int = 0
    deletions: int = 0
    substitutions: int = 0
    sentences: int = 0
    wrong_sentences: int = 0
    missing_hypotheses: int = 0
    counts_by_utterance: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The error count and the reference length of each utterance."""
    metric_name: str = "WER"

    @property
    def errors(self) -> int:
        """The total edit distance."""
        return self.insertions + self.deletions + self.substitutions

    @property
    def rate(self) -> float:
        """The error rate, in per cent."""
        return 100 * self.errors / self.reference_token_count

    def __str__(self) -> str:
        edits = f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub"
        suffix = " [PARTIAL]" if self.missing_hypotheses else ""
        return f"%{self.metric_name} {self.rate:.2f} [ {self.errors} / {self.reference_token_count}, {edits} ]{suffix}"

    def format_lines(self) -> list[str]:
        """Return the lines that Kaldi's compute-wer prints."""
        return [
            str(self),
            f"%SER {100 * self.wrong_sentences / self.sentences:.2f} [ {self.wrong_sentences} / {self.sentences} ]",
            f"Scored {self.sentences} sentences, {self.missing_hypotheses} not present in hyp.",
        ]


def count_errors(references: Transcripts, hypotheses: Transcripts, mode: str = "strict") -> ErrorCounts:
    """Count the edits between `references` and `hypotheses`.

    By `mode`, a missing hypothesis raises UserError ('strict'), counts as empty ('all'), or is skipped ('present').
    """
    missing_keys = [key for key in references if key not in hypotheses]
    if missing_keys and mode == "strict":
        examples = format_truncated_list(missing_keys)
        raise UserError(f"there is no hypothesis for {examples}; --mode=all counts those as empty")
    counts = ErrorCounts(missing_hypotheses=len(missing_keys))
    for key, reference in references.items():
        if key in hypotheses or mode == "all":
            hypothesis = hypotheses.get(key, ())
            if max(len(reference), len(hypothesis)) > MAX_TOKENS:
                raise UserError(f"'{key}' is longer than the limit of {MAX_TOKENS} tokens; split it")
            edits = edit_distance(list(reference), list(hypothesis)) if reference else {"ins": len(hypothesis)}
            previous_errors = counts.errors
            counts.reference_token_count += len(reference)
            counts.insertions += edits["ins"]
            counts.deletions += edits.get("del", 0)
            counts.substitutions += edits.get("sub", 0)
            counts.counts_by_utterance[key] = counts.errors - previous_errors, len(reference)
            counts.sentences += 1
            counts.wrong_sentences += list(reference) != list(hypothesis)
    if not counts.reference_token_count:
        raise UserError("there are no reference words to score")
    return counts


def count_character_errors(
    references: Transcripts, hypotheses: Transcripts, join_words: Callable[[Sequence[str]], str], mode: str = "strict"
) -> ErrorCounts:
    """As `count_errors`, for the code points of the text that `join_words` returns, including its spaces."""
    texts = ({key: join_words(words) for key, words in source.items()} for source in (references, hypotheses))
    return replace(count_errors(next(texts), next(texts), mode), metric_name="CER")


def align_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (reference, hypothesis) word pairs of a minimum-edit alignment. A missing word is `EPSILON`."""
    return align(list(reference), list(hypothesis), EPSILON)
