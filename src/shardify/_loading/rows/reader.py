"""Checking a user's rows, and making the batches of one window on the calling thread."""

import operator
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from shardify._core.cgroups import memory_limit
from shardify._core.cleanup import finalize_here
from shardify._core.errors import InputError
from shardify._core.units import counted, in_bytes
from shardify._loading.prefetch import Failure
from shardify._loading.stages import ReadStage, WindowTasks
from shardify._sampling.orders.base import Window
from shardify._store.shard_set import ShardSet


class RowError(InputError, IndexError):
    """A row is out of range. It is an `IndexError` too, as that of `shards[row]` is."""


def checked_rows(rows: Any, shards: ShardSet, origin: str) -> np.ndarray:
    """Return a copy of one batch's rows as int64. `origin` names them in errors.

    A negative row is refused, because -1 marks padding and unknown values in batches.
    """
    if isinstance(rows, Set | Mapping):
        raise InputError(f"{origin} must be a list of rows, not a {type(rows).__name__}.")
    if hasattr(rows, "cpu"):  # A tensor.
        rows = rows.cpu()
    try:
        array = np.asarray(rows)
        if array.dtype == object and array.ndim == 1:  # Python's integers may exceed 64 bits.
            array = np.array([operator.index(row) for row in array], object)
        elif array.size and array.dtype.kind not in "iub":
            raise TypeError
        if array.ndim != 1:
            raise TypeError
    except (TypeError, ValueError):
        raise InputError(
            f"{origin} must be a flat list of whole numbers, the rows of shards.obs, not "
            f"{rows!r:.100}."
        ) from None
    if not len(array):
        raise InputError(f"{origin} is empty, and a batch needs at least one row.")
    if array.dtype.kind == "b":
        raise InputError(f"{origin} is a mask. Give its rows: numpy.flatnonzero(mask).")
    for row in int(array.min()), int(array.max()):
        if not 0 <= row < len(shards):
            raise RowError(
                f"{origin} holds the row {row:,}, and {shards.path} has only rows 0 to "
                f"{len(shards) - 1:,}."
            )
    return array.astype(np.int64)


class RowReader:
    """Makes the batches of any window. Several threads may use it at once.

    Its files and connections stay open until it is closed or dropped.
    """

    def __init__(self, stage: ReadStage) -> None:
        maker = self._maker = stage.maker
        self._make = maker.make_function()
        self._group_size = maker.group_size(stage.reader.sample_bytes)
        self._row_bytes, self._memory = maker.collation().row_bytes or 0, memory_limit()
        self._reader = stage.reader.open_for_rows()
        finalize_here(self, self._reader.close)  # A forked child lacks the connections' threads.

    def close(self) -> None:
        self._reader.close()

    def batches(self, window: Window) -> tuple[list[Any], int]:
        """Return the window's batches and their size in bytes.

        If some were made before an error, a `Failure` follows them.
        """
        count = len(window.positions)
        if count * self._row_bytes > self._memory:
            raise InputError(
                f"A batch of {counted(count, 'row')} takes {in_bytes(count * self._row_bytes)}, "
                f"but this process may use {in_bytes(self._memory)}. Ask for fewer rows at a time, "
                "choose columns with genes=, or use collate=Sparse(measured=False)."
            )
        tasks = WindowTasks(window, self._reader, self._maker, self._make, self._group_size)
        tasks.read_now()
        batches: list[Any] = []
        size = 0
        try:
            for task in tasks.batch_tasks():
                made, made_size = task.run()
                batches += made
                size += made_size
        except Exception as error:
            if not batches:
                raise
            batches.append(Failure(error))
        return batches, size
