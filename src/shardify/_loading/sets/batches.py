"""Giving a collated batch its axis of sets, its controls and its blanks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardify._collate.dtypes import BFLOAT16, cast
from shardify._sampling.orders.base import SetLayout
from shardify._schema.classes import UNKNOWN
from shardify._schema.columns import SparseRows

KEYS = ("group", "valid", "control")
"""What `Sets` adds to a batch."""


def coded_columns(obs: Any, encoders: Collection[str]) -> frozenset[str]:
    """Return those columns of a DataFrame for which a batch holds codes."""
    return frozenset(
        name
        for name, dtype in obs.dtypes.items()
        if name in encoders or name == "_label" or dtype.kind not in "biuf"
    )


@dataclass(frozen=True)
class SetShaper:
    """Turns the rows of a collated batch, which are as `SetLayout` says, into sets.

    Attributes:
        pads: Whether fillers are blanked.
        coded_obs: The obs columns whose values are codes.
    """

    size: int
    has_controls: bool
    pads: bool
    coded_obs: Collection[str]

    def blanked(
        self,
        entries: dict[str, Any],
        obs: dict[str, np.ndarray],
        layout: SetLayout,
        padding: Mapping[str, float],
    ) -> dict[str, Any]:
        """Return the entries with any padding blanked. Arrays, and `obs`, are changed in place.

        `padding` has the collator's blank value for each entry where that is not 0.
        """
        if not self.pads or layout.valid.all():
            return entries
        fillers, blanks = ~layout.valid, {"label": UNKNOWN, "index": UNKNOWN, **padding}
        for name, column in obs.items():
            column[fillers] = UNKNOWN if name in self.coded_obs else 0
        return {name: _blanked(v, fillers, blanks.get(name, 0)) for name, v in entries.items()}

    def shape(
        self,
        entries: dict[str, Any],
        obs: dict[str, np.ndarray],
        layout: SetLayout,
        rows: slice,
        wrap: Callable[[Any], Any],
    ) -> dict[str, Any]:
        """Return the batch that these `rows` make. `wrap` turns an array into a tensor."""

        def part(rows: slice) -> dict[str, Any]:
            batch = {name: self._in_sets(value, rows, wrap) for name, value in entries.items()}
            if obs:
                batch["obs"] = {name: self._in_sets(v, rows, wrap) for name, v in obs.items()}
            return batch

        own = slice(rows.start, (rows.start + rows.stop) // 2) if self.has_controls else rows
        batch = part(own)
        batch["group"] = wrap(layout.groups[own][:: self.size].copy())
        batch["valid"] = wrap(layout.valid[own].reshape(-1, self.size).copy())
        if self.has_controls:
            batch["control"] = part(slice(own.stop, rows.stop))
        return batch

    def _in_sets(self, value: Any, rows: slice, wrap: Callable[[Any], Any]) -> Any:
        if isinstance(value, SparseRows):
            return wrap(value.cut(rows))
        if isinstance(value, list):
            starts = range(rows.start, rows.stop, self.size)
            return [wrap(value[start : start + self.size]) for start in starts]
        sets = (rows.stop - rows.start) // self.size
        return wrap(value[rows].reshape(sets, self.size, *value.shape[1:]))


def _blanked(value: Any, fillers: np.ndarray, blank: float) -> Any:
    if isinstance(value, list):
        return [None if is_filler else item for item, is_filler in zip(value, fillers, strict=True)]
    if isinstance(value, SparseRows):
        lengths = np.diff(value.indptr)
        kept = np.repeat(~fillers, lengths)
        indptr = np.zeros_like(value.indptr)
        np.cumsum(lengths * ~fillers, out=indptr[1:])
        return SparseRows(indptr, value.indices[kept], value.values[kept], value.width)
    value[fillers] = (
        cast(np.array([blank], np.float32), "bfloat16") if value.dtype == BFLOAT16 else blank
    )
    return value
