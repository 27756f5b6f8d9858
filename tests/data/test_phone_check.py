"""Tiers of words are distinguished from tiers of phones."""

from pathlib import Path

import pytest

from sslkd.data.annotations import Labels
from sslkd.data.intervals import Interval
from sslkd.data.phone_check import check_phone_labels
from sslkd.errors import UserError


@pytest.mark.parametrize(
    ("tier_name", "text", "duration", "is_explicit", "is_accepted"),
    [
        ("Mary", "ni hao ma wo", 0.3, False, False),
        ("Mary", "ni hao ma wo", 0.3, True, True),
        ("Mary", "\u091c\u093e \u092d\u0940 \u0915\u093e", 0.3, False, False),
        ("Mary", "ts ai pf au", 0.07, False, True),
        ("phones", "ts ai pf au", 0.3, False, True),
        ("Mary", "sh iy hh ae", 0.3, False, True),
        ("phones", "\u3131 \u314f \u3134", 0.07, False, True),
        ("phones", "\uac00 \ub098 \ub2e4", 0.07, False, False),
    ],
)
def test_tier_is_classified_by_letters_and_duration(tier_name, text, duration, is_explicit, is_accepted):
    intervals = [Interval(index * duration, (index + 1) * duration, label) for index, label in enumerate(text.split())]
    labels_by_file = {Path("a.TextGrid"): Labels(tier_name, intervals)}
    if is_accepted:
        assert check_phone_labels(labels_by_file, is_explicit) is None
    else:
        with pytest.raises(UserError, match="holds words"):
            check_phone_labels(labels_by_file, is_explicit)
