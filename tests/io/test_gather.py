import os

import numpy as np

from sslkd.io.gather import RowGatherer
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from tests.support import write_table


def create_gatherer(stem, matrices):
    gatherer = RowGatherer(Table(write_table(stem, matrices), MATRIX))
    assert [gatherer.measure_record(key)[0] for key in matrices] == list(map(len, matrices.values()))
    return gatherer


def test_gathered_rows_equal_concatenated_slices(tmp_path):
    rng = np.random.default_rng(0)
    matrices = {f"u{n}": rng.standard_normal((rng.integers(4, 30), 3), np.float32) for n in range(1200)}
    ranges = [(key, int(rng.integers(2)), len(matrix) - int(rng.integers(2))) for key, matrix in matrices.items()]
    ranges += ranges[::-7] + ranges[::50]
    expected = np.concatenate([matrices[key][start:stop] for key, start, stop in ranges])
    np.testing.assert_array_equal(create_gatherer(tmp_path / "feats", matrices).read_ranges(ranges, 3), expected)


def test_other_types_and_truncated_records_are_not_gathered(tmp_path):
    rows = np.ones((5, 4), np.float32)
    matrices = {"valid": rows, "double": rows.astype(np.float64), "narrow": rows[:, :2], "truncated": rows}
    gatherer = create_gatherer(tmp_path / "feats", matrices)
    os.truncate(tmp_path / "feats.ark", os.path.getsize(tmp_path / "feats.ark") - 1)
    assert [key for key in matrices if gatherer.read_ranges([(key, 0, 5)], 4) is not None] == ["valid"]
