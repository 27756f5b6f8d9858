from pathlib import Path

import pytest

from sslkd.io.fingerprint import fingerprint_path


@pytest.mark.parametrize(
    ("changed_name", "is_detected"),
    [
        ("a b.wav", True),
        ("ali.2.gz", True),
        ("inner.ark", True),
        ("x.ark", True),
        ("errors.log", False),
        ("other", False),
    ],
)
def test_scp_fingerprint_covers_the_files_that_its_entries_read(cli, changed_name, is_detected):
    for name in ("a b.wav", "ali.2.gz", "inner.ark", "x.ark", "errors.log", "other"):
        Path(name).write_text("before")
    Path("inner.scp").write_text("k inner.ark:2\n")
    Path("x.scp").write_text(
        "a sox 'a b.wav' -t wav /dev/stdout 2>>errors.log|\n"
        "b convert 'ark:gunzip -c ali.*.gz|' --feats=scp:inner.scp |\n"
        "c x.ark:7[0:3]\n"
    )
    original_fingerprint = fingerprint_path(Path("x.scp"))
    Path(changed_name).write_text("afterwards")
    assert (fingerprint_path(Path("x.scp")) != original_fingerprint) == is_detected
