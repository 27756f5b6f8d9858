"""Detection of what transcripts hold when there is no lexicon: phones or words."""

import re
import unicodedata
from collections import Counter

from sslkd.data.orthography import is_marker
from sslkd.errors import UserError, format_truncated_list

_MAX_PHONE_TYPES = 200
_MAX_PHONE_LETTERS = 3
# ARPAbet with TIMIT's additions, and usual names of silence and noise. Single letters need no entry.
_PHONE_NAME = re.compile(
    r"a[aehowxy]|ax-h|axr|[bdgkptv]?cl|[cdhjstz]h|dx|e[hlmnry]|eng|epi|hv|i[hxy]|n[gx]|o[wy]|pau|u[hwx]|sil|spn?|nsn"
)
_STRESS_AND_POSITION = re.compile(r"(?<=.)\d*(_[BEIS])?$")


def detect_units(token_counts: Counter[str]) -> str:
    """Return 'phones' or 'letters' for transcripts with `token_counts`; raise UserError if they could be either."""
    lengths = {token: count_segments(token) for token in token_counts if not is_marker(token)}
    long_count = sum(length > _MAX_PHONE_LETTERS for length in lengths.values())
    single_count = sum(token_counts[token] for token, length in lengths.items() if length == 1)
    is_mostly_single = 2 * single_count > sum(token_counts[token] for token in lengths)
    if is_mostly_single and not long_count and len(lengths) <= _MAX_PHONE_TYPES:
        return "phones"
    if 4 * long_count >= len(lengths) or (len(lengths) > _MAX_PHONE_TYPES and not is_mostly_single):
        return "letters"
    examples = format_truncated_list([token for token, _ in token_counts.most_common()])
    raise UserError(f"tokens such as {examples} may be phones or words; give --units phones or --units letters")


def count_segments(token: str) -> int:
    """Return the number of base letters in `token`, where a phone's name is one and a CJK character is a word."""
    name = _STRESS_AND_POSITION.sub("", token, count=1).lower()
    if _PHONE_NAME.fullmatch(name):
        return 1
    if any(unicodedata.east_asian_width(character) == "W" for character in name):
        return _MAX_PHONE_LETTERS + 1
    return max(1, sum(unicodedata.category(character) in ("Ll", "Lo") for character in name))
