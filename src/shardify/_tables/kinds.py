"""Finding the obs columns whose kind of value differs between inputs, parts or mixed sets.

Merging keeps every value, but such a column then compares and loads unlike any of its pieces.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from shardify._core.errors import listing
from shardify._core.units import by_number

_KINDS = {
    "boolean": "booleans",
    **dict.fromkeys(["integer", "floating", "mixed-integer-float"], "numbers"),
    **dict.fromkeys(["mixed", "mixed-integer"], "mixed values"),
}
_MOST_DESCRIBED = 5


class Held(NamedTuple):
    """The kind of value that some inputs or shard sets, the `holders`, have in a column."""

    column: Any
    kind: str
    holders: Sequence[str]


def kind_of(blocks: Iterable[pd.Series]) -> str | None:
    """Return the kind of the first block that has a value. Dates and bytes count as text."""
    for block in blocks:
        if block.notna().any():
            is_categorical = isinstance(block.dtype, pd.CategoricalDtype)
            values = block.dtype.categories if is_categorical else block
            return _KINDS.get(pd.api.types.infer_dtype(values), "text")
    return None


def clash_warning(found: Iterable[Held], remedy: str) -> str | None:
    """Return one warning about all the columns that have several kinds, or None if none has."""
    holders: dict[Any, dict[str, dict[str, None]]] = {}
    for column, kind, names in found:
        holders.setdefault(column, {}).setdefault(kind, {}).update(dict.fromkeys(names))
    if not (clashing := [column for column, kinds in holders.items() if len(kinds) > 1]):
        return None
    sentences = [
        f"{column!r} has "
        + ", but ".join(f"{kind} in {listing(own, 2)}" for kind, own in holders[column].items())
        for column in clashing[:_MOST_DESCRIBED]
    ]
    if others := clashing[_MOST_DESCRIBED:]:
        sentences.append(f"Kinds differ in {listing(others, len(others))} too")
    columns = by_number(len(clashing), "An obs column mixes", f"{len(clashing):,} obs columns mix")
    return (
        f"{columns} kinds of values. {'. '.join(sentences)}. For such a column batch['obs'] holds "
        f"codes, not numbers, and filters and groups tell True from 1. {remedy}"
    )
