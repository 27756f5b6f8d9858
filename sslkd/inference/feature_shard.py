"""The part of a feature table that one inference job reads."""

import os
from collections.abc import Iterator

from sslkd.inference.batching import GROUP_SIZE, Utterance
from sslkd.io.records import MATRIX
from sslkd.io.shards import Shard
from sslkd.io.tables import Table

_MIN_GROUP_COUNT = 16


class FeatureShard:
    """Whole groups of `group_size` consecutive utterances, so that batches do not depend on the number of shards."""

    def __init__(self, rspecifier: str, shard: Shard = Shard()) -> None:
        self._table = table = Table(rspecifier, MATRIX)
        self.name, self.description = table.name, table.description
        self.group_size = GROUP_SIZE
        # Both remain None for a pipe, which can be read only once.
        self._keys: list[str] | None = None
        self.frame_count: int | None = None
        if table.specifier.is_script or os.path.isfile(table.name) or shard.shard_count > 1:
            all_keys = list(table.locations)
            self.group_size = min(GROUP_SIZE, max(1, len(all_keys) // _MIN_GROUP_COUNT))
            group_starts = shard.select_items(range(0, len(all_keys), self.group_size))
            self._keys = [key for start in group_starts for key in all_keys[start : start + self.group_size]]
            if all(table.locations[key].is_file for key in self._keys):
                self.frame_count = sum(table.probe_rows(key)[0] for key in self._keys)

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self._table) if self._keys is None else ((key, self._table[key]) for key in self._keys)
