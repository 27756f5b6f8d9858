"""Which tiers of a Praat or ELAN file transcribe its recording, and whose speech each one has."""

import logging
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

from sslkd.data.annotations import (
    OUTPUT_TIER_PREFIX,
    AnnotationFile,
    TierName,
    TierQuery,
    find_named_tiers,
    list_user_tiers,
)
from sslkd.data.tiers import Entry, fold_name, normalize_token, split_tier_name
from sslkd.data.tokenizer import Tokenizer
from sslkd.data.transcripts import Sentence, build_sentences, remove_pauses, select_uncovered
from sslkd.errors import UserError, prefix_errors

log = logging.getLogger(__name__)

# Parts of tier names, with the conventions of Toolbox, FLEx, SayMore and MAUS.
_NAME_PART = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+")
_OTHER_PART = re.compile(
    r"transl(?!it).*|trad(u.*)?|\u00fcbersetz.*|terjemahan|free|ft.?|lit|literal|glo[s\u00df].*|gls?|g[en]|mb|morph.*"
    r"|ps|pos|[ck]omm?ent.*|not[ae]s?|nt|remarks?|ref|segnum|title|confidence|gestures?|gaze|noises?|events?|tones?"
    r"|syll.*|phon|phones?|phonemes?|kan|mas|lemmas?|topics?"
)
_WORD_PART = re.compile(r"words?|wrd|mots?|tokens?")
_SENTENCE_PART = re.compile(
    r"txt?|te?xt[eo]?|trans[ck]ri.*|utt(erances?)?|sentences?|phrases?|ortho?(gra.*)?|ort|speech"
)
# These name a translation where there is another tier, and else the recording's own language.
_FALLBACK_PART = re.compile(
    r"en|eng|english|fr|french|fran[c\u00e7]ais|es|spanish|espa[n\u00f1]ol|portuguese|russian|german|indonesian"
    r"|ipa|phonetic|phonemic"
)
_MACHINE_TIER = re.compile(rf"{OUTPUT_TIER_PREFIX} phrases( \d+)?")
_MAX_MEDIAN_PHONE_SECONDS = 0.15
# Two tiers describe the same speech if this fraction of the sentences of one has the times of the other's.
_MIN_PARALLEL_FRACTION, _MAX_TIME_DIFFERENCE_SECONDS = 0.5, 0.25
# A longer run of recognised phrases without any correction is taken to be unreviewed.
_MAX_UNEDITED_RUN_LENGTH = 4


class _Rank(IntEnum):
    """What a tier's name says about it, from the best transcript to the worst."""

    SENTENCES = 0
    WORDS = 1
    UNKNOWN = 2
    FALLBACK = 3
    OTHER = 4


class _Candidate(NamedTuple):
    rank: _Rank
    name: TierName
    speaker: str
    """The declared speaker, or else the parts of the tier's name that do not describe its content."""
    entries: list[Entry]


class TierTranscript(NamedTuple):
    """The sentences of one file, the tiers that they are from, and whether a person created one of those tiers."""

    sentences: list[Sentence]
    tier_names: list[str]
    has_user_tier: bool


def read_transcript_tiers(file: AnnotationFile, query: TierQuery, allow_machine_tiers: bool) -> TierTranscript:
    """Read the tiers that `query` names, joined by commas, or else each speaker's tier of sentences or words.

    With `allow_machine_tiers`, the reviewed phrases of `recognize` are added where those tiers have no sentence.
    """
    with prefix_errors(file.path):
        machine_indices = [index for index, name in enumerate(file.names) if _MACHINE_TIER.fullmatch(name.text)]
        if query.name:
            indices = _find_requested_tiers(file.names, query.name, is_required=not machine_indices)
            tiers = [_load_candidate(file, index) for index in indices]
        else:
            indices = [index for index in list_user_tiers(file.names) if _rank_tier(file.names[index]) < _Rank.OTHER]
            tiers = _select_tiers([_load_candidate(file, index) for index in indices])
        tiers = [tier for tier in tiers if tier.entries]
        tiers = [tier for tier in tiers if tier.name.channel == query.channel] or tiers
        sentences = [
            sentence
            for tier in tiers
            for sentence in build_sentences(tier.entries, _get_speaker(tier, is_only_tier=len(tiers) == 1))
        ]
        tier_names = [tier.name.text for tier in tiers]
        # `recognize` appends its tiers, so the last has the most recent corrections.
        for index in reversed(machine_indices) if allow_machine_tiers else ():
            reviewed = _read_reviewed_phrases(file, index, allow_unedited=not tiers and index == machine_indices[0])
            if phrases := select_uncovered(reviewed, sentences):
                sentences += phrases
                tier_names.append(file.names[index].text)
    return TierTranscript(sorted(sentences), tier_names, bool(tiers))


def _find_requested_tiers(names: Sequence[TierName], request: str, is_required: bool) -> list[int]:
    indices = find_named_tiers(names, request)
    indices = indices or [index for name in request.split(",") for index in find_named_tiers(names, name.strip())]
    if not indices and is_required:
        tier_names = ", ".join(name.text for name in names)
        raise UserError(f"no interval tier is named '{request}'; give --tier one of: {tier_names}")
    return list(dict.fromkeys(indices))


def _split_name(name: TierName) -> list[str]:
    """Return the parts of the tier's name, without its speaker."""
    qualifier = split_tier_name(name.text)[1]
    return _NAME_PART.findall(name.text.replace(qualifier, "", 1) if qualifier else name.text)


def _rank_tier(name: TierName) -> _Rank:
    parts = [part.lower() for part in _split_name(name)]
    if any(map(_OTHER_PART.fullmatch, parts)):
        return _Rank.OTHER
    is_declared = "txt" in parts  # FLEx appends the code of the language
    if any(map(_FALLBACK_PART.fullmatch, parts)) and not is_declared:
        return _Rank.FALLBACK
    if any(map(_WORD_PART.fullmatch, parts)):
        return _Rank.WORDS
    if any(map(_SENTENCE_PART.fullmatch, parts)):
        return _Rank.SENTENCES
    type_parts = _NAME_PART.findall(name.linguistic_type)
    return _Rank.OTHER if any(_OTHER_PART.fullmatch(part.lower()) for part in type_parts) else _Rank.UNKNOWN


def _load_candidate(file: AnnotationFile, index: int) -> _Candidate:
    name, patterns = file.names[index], (_WORD_PART, _SENTENCE_PART, _FALLBACK_PART)
    other_parts = [part for part in _split_name(name) if not any(p.fullmatch(part.lower()) for p in patterns)]
    speaker = split_tier_name(name.text)[1] or name.participant.strip() or " ".join(other_parts)
    return _Candidate(_rank_tier(name), name, normalize_token(speaker), remove_pauses(file.load_tier(index)[0].entries))


def _get_speaker(tier: _Candidate, is_only_tier: bool) -> str:
    """The name of a file's only tier is more often that of its content than of a speaker."""
    return "" if is_only_tier and not tier.name.speaker else tier.speaker


def _select_tiers(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    candidates = [tier for tier in candidates if tier.entries and not _has_phones(tier)]
    parent_names = {tier.name.text for tier in candidates if tier.rank <= _Rank.UNKNOWN}
    # A dependent tier with an uninformative name annotates its parent.
    candidates = [tier for tier in candidates if tier.rank < _Rank.UNKNOWN or tier.name.parent not in parent_names]
    selected: list[_Candidate] = []
    for tier in sorted(candidates, key=lambda tier: tier.rank):
        competitor = next((other for other in selected if _describes_same_speech(other, tier)), None)
        if not competitor:
            selected.append(tier)
        elif competitor.rank == tier.rank and tier.name.parent != competitor.name.text:
            problem = f"either '{competitor.name.text}' or '{tier.name.text}' may be the transcript"
            raise UserError(f"{problem}; give --tier one of: {', '.join(other.name.text for other in candidates)}")
    return selected


def _has_phones(tier: _Candidate) -> bool:
    median_seconds = median_low(end - start for start, end, _ in tier.entries)
    return tier.rank >= _Rank.UNKNOWN and median_seconds <= _MAX_MEDIAN_PHONE_SECONDS


def _describes_same_speech(selected: _Candidate, tier: _Candidate) -> bool:
    """Return whether `tier`, whose rank is no better than that of `selected`, is not another speaker's."""
    if selected.name.speaker and tier.name.speaker:
        return selected.name.speaker == tier.name.speaker
    is_unnamed = not (selected.speaker and tier.speaker)
    if fold_name(selected.speaker) == fold_name(tier.speaker) or (is_unnamed and selected.rank < tier.rank):
        return True
    shorter, longer = sorted([selected.entries, tier.entries], key=len)
    parallel_count = 0
    for start, end, _ in shorter:
        tolerance = min(_MAX_TIME_DIFFERENCE_SECONDS, (end - start) / 4)
        other_start, other_end, _ = longer[min(bisect_left(longer, (start - tolerance,)), len(longer) - 1)]
        parallel_count += max(abs(other_start - start), abs(other_end - end)) <= tolerance
    return parallel_count >= _MIN_PARALLEL_FRACTION * len(shorter)


def _read_reviewed_phrases(file: AnnotationFile, index: int, allow_unedited: bool) -> Iterator[Sentence]:
    """A phrase is edited if it differs from the words that `recognize` wrote into the tier below it."""
    tier_name, tokenize_text = file.names[index].text, Tokenizer().tokenize_text
    word_indices = find_named_tiers(file.names, tier_name.replace("phrases", "words"))
    words = remove_pauses(file.load_tier(word_indices[0])[0].entries) if word_indices else []
    midpoints = [(start + end) / 2 for start, end, _ in words]

    def is_edited(phrase: Entry) -> bool:
        phrase_words = words[bisect_left(midpoints, phrase[0]) : bisect_left(midpoints, phrase[1])]
        return tokenize_text(phrase[2]) != tokenize_text(" ".join(word for _, _, word in phrase_words))

    skipped_count = accepted_count = 0
    for is_edited_run, run in groupby(remove_pauses(file.load_tier(index)[0].entries), is_edited):
        phrases = [Sentence(*phrase) for phrase in run]
        if is_edited_run or (allow_unedited and len(phrases) <= _MAX_UNEDITED_RUN_LENGTH):
            accepted_count += 0 if is_edited_run else len(phrases)
            yield from phrases
        else:
            skipped_count += len(phrases)
    if accepted_count:
        log.warning("%s: %d unedited phrases of '%s' are taken as correct", file.path, accepted_count, tier_name)
    if skipped_count:
        message = "%s: %d unedited phrases stay untranscribed; if they are correct, give --tier '%s'"
        log.warning(message, file.path, skipped_count, tier_name)
