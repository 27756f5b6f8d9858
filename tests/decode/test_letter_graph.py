"""Decoding graphs whose words are spelled in letters."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from tests.support import read_keys, write_table


@pytest.mark.parametrize(
    ("letters", "reference_letters", "expected"), [("amt'", "ta'ta", "ta'ta"), ("amt", "mam", "ma'm")]
)
def test_graph_has_apostrophes_where_the_classes_do(cli, letters, reference_letters, expected):
    classes = ClassTable(("sil", *letters))
    classes.write(Path("classes.txt"))
    Path("lm_text.txt").write_text("tata tata ta'ta ma'm [mat]\n" * 3)
    cli("train-lm", "lm_text.txt", "lm.arpa")
    cli("make-decoding-graph", "--units=letters", "lm.arpa", "classes.txt", "graph")
    assert set(read_keys("graph/words.txt")) == {"<eps>", "tata", "ta'ta", "ma'm"}
    scores = (
        20 * np.eye(len(classes), dtype=np.float32)[np.repeat(classes.get_columns(list(reference_letters)), 5)] - 20
    )
    cli("decode-words", "graph", write_table("post", {"u": scores}), "ark:lat.ark")
    assert cli("list-words", "ark:lat.ark").out.split() == ["u", expected]
