from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from sslkd.io import parallel


@pytest.mark.parametrize(("target_seconds", "is_batched"), [(1e6, True), (1e-12, False)])
def test_only_short_calls_are_batched_and_order_is_preserved(monkeypatch, target_seconds, is_batched):
    monkeypatch.setattr(parallel, "_TARGET_BATCH_SECONDS", target_seconds)
    with patch.object(ThreadPoolExecutor, "submit", autospec=True, side_effect=ThreadPoolExecutor.submit) as submit:
        assert list(parallel.map_in_batches(str, range(200), 3, prefetch=2)) == list(map(str, range(200)))
    assert submit.call_count < 30 if is_batched else submit.call_count == 200


def test_error_in_a_batch_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(parallel.map_in_batches(lambda number: 1 / (number - 50), range(100), 2))
