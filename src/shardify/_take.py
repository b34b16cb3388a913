"""What `ShardSet.take` runs. It sits above the layers, because it builds a loader.

Building one takes far longer than reading a batch. So each shard set keeps the read stages of its
latest options, and for two of them the open files or connections too.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Set
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from shardify._load import BY_ROW, wds_loader
from shardify._loading.rows.reader import RowReader, checked_rows
from shardify._loading.stages import ReadStage
from shardify._sampling.kernels import hashes, key_of
from shardify._sampling.orders.base import Window
from shardify._store.shard_set import ShardSet

T = TypeVar("T")

_SEED_KEY = key_of("sample", 0)
"""A collator's random choices for a row are those of an unshuffled loader over all splits."""


class _Latest(Generic[T]):
    """The latest values made, by keys that are compared with `==` and need not be hashable."""

    def __init__(self, most: int) -> None:
        self._items: deque[tuple[Any, T]] = deque(maxlen=most)

    def get(self, key: Any, make: Callable[[], T]) -> T:
        for known, value in list(self._items):
            if known == key:
                return value
        self._items.appendleft((key, value := make()))
        return value


_kept: weakref.WeakKeyDictionary[ShardSet, tuple[_Latest[ReadStage], _Latest[RowReader]]]
_kept = weakref.WeakKeyDictionary()


def take(shards: ShardSet, rows: Any, **options: Any) -> Any:
    numbers = checked_rows(rows, shards, "The argument of take()")
    options = {name: _comparable(value) for name, value in options.items()}
    stages, readers = _kept.get(shards) or _kept.setdefault(shards, (_Latest(8), _Latest(2)))
    stage = stages.get(options, partial(_read_stage, shards, options))
    reader = readers.get((stage, os.getpid()), partial(RowReader, stage))
    window = Window(numbers, np.array([0, len(numbers)]), hashes(_SEED_KEY, numbers))
    return reader.batches(window)[0][0]


def _comparable(option: Any) -> Any:
    """Return a list of names as a new list, so that later changes to the user's own are seen."""
    if isinstance(option, str | Set) or not isinstance(option, Iterable):
        return option
    return option.tolist() if hasattr(option, "tolist") else list(option)


def _read_stage(shards: ShardSet, options: dict[str, Any]) -> ReadStage:
    # Through a proxy, the stage does not keep the shard set, and with it the open files, alive.
    return wds_loader(weakref.proxy(shards), **BY_ROW, **options)._read
