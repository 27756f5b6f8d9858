"""One timed transcript in each output format."""

from pathlib import Path

import pytest

from sslkd.data.annotations import TierQuery, read_tier
from sslkd.data.intervals import Interval
from sslkd.data.timed_transcript import TimedTranscript

AUDIO_PATH = Path("talk.wav")
TOKENS = [Interval(0.5, 1.0, "ʃ"), Interval(1.5, 1.75, "a")]
TRANSCRIPT = TimedTranscript("talk", TOKENS, 2.0, [0.876, 1.0], AUDIO_PATH)


def test_ctm_has_a_sixth_field_only_with_confidences(tmp_path):
    TRANSCRIPT.write(tmp_path / "talk.ctm")
    assert (tmp_path / "talk.ctm").read_text() == "talk 1 0.50 0.50 ʃ 0.88\ntalk 1 1.50 0.25 a 1.00\n"
    assert list(TRANSCRIPT._replace(confidences=None).format_ctm()) == ["talk 1 0.50 0.50 ʃ", "talk 1 1.50 0.25 a"]


@pytest.mark.parametrize("suffix", [".TextGrid", ".eaf"])
def test_tiers_are_appended_to_the_base_file(tmp_path, suffix):
    base_path, output_path = tmp_path / f"base{suffix}", tmp_path / f"output{suffix}"
    TimedTranscript("talk", TOKENS[:1], 2.0, audio_path=AUDIO_PATH).write(base_path)
    TRANSCRIPT.write(output_path, "model ", base_path)
    expected = {
        "phones": TOKENS[:1],
        "model phones": TOKENS,
        "model confidence": [(0.5, 1.0, "0.88"), (1.5, 1.75, "1.00")],
    }
    assert {name: read_tier(output_path, AUDIO_PATH, TierQuery(name)).intervals for name in expected} == expected
