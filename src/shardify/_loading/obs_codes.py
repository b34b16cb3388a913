"""What the codes in a mix's `batch["obs"]` stand for, as its states record it.

A mix numbers a column's values set by set, so a new value in one set shifts those of the next.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from shardify._store.obs.codes import codes
from shardify._store.shard_set import ShardSet, obs_of


class ObsCodes:
    """Digests of the codes of the `obs=` columns.

    Attributes:
        state: For each column, `COUNT:DIGEST` of its codes' values, or None if it gives numbers.
    """

    def __init__(self, shards: ShardSet, columns: Sequence[str]) -> None:
        self._shards = shards
        self.state = {name: _summary(self._values(name)) for name in columns}

    def changed(self, saved: Mapping[str, Any]) -> list[str]:
        """Return the columns in which a saved code now means something else."""
        differing = [name for name, ours in self.state.items() if saved.get(name, ours) != ours]
        return [name for name in differing if not self._has_only_grown(name, saved[name])]

    def _has_only_grown(self, column: str, saved: Any) -> bool:
        values = self._values(column)
        if values is None or not isinstance(saved, str):
            return False
        count = saved.partition(":")[0]
        return count.isdecimal() and _summary(values[: int(count)]) == saved

    def _values(self, column: str) -> Sequence[str] | None:
        """Return the value of each code that `batch_values` gives, or None if it gives numbers."""
        obs, encoders = obs_of(self._shards, [column]), self._shards.schema.encoders
        if column in encoders:
            return encoders[column].values
        is_numeric = obs.read([column], slice(0))[column].dtype.kind in "biuf"
        return None if is_numeric else codes(obs, column)[0]


def _summary(values: Sequence[str] | None) -> str | None:
    if values is None:
        return None
    return f"{len(values)}:{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]}"
