"""Pairs of obs columns that give one thing by name and by ontology id."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._schema.encoders import text_of
from shardify._tables.user_tables import fold

_ID_SUFFIX = "_ontology_term_id"
_NAME_SUFFIX = "__ontology_label"
_ROWS = 1 << 22


@dataclass(frozen=True)
class NameIdColumns:
    """Attributes:
    ids: The id of each name, where the two only ever occur with each other.
    unpaired: The other names that occur with an id.
    """

    ids: dict[str, str]
    unpaired: tuple[str, ...]


def id_columns(columns: Iterable[object]) -> dict[str, str]:
    """The column of ids for each column of names, by CELLxGENE's or Single Cell Portal's rule."""
    names = [column for column in columns if isinstance(column, str)]
    twins = {}
    for column in names:
        if column.endswith(_NAME_SUFFIX) and column.removesuffix(_NAME_SUFFIX) in names:
            twins[column] = column.removesuffix(_NAME_SUFFIX)
        elif column.endswith(_ID_SUFFIX):
            stem = column.removesuffix(_ID_SUFFIX)
            alike = [stem] if stem in names else [n for n in names if fold(n) == fold(stem)]
            if len(alike) == 1:
                twins[alike[0]] = column
    return twins


def pair(names: pd.Series, ids: pd.Series) -> NameIdColumns:
    left, right = text_of(names), text_of(ids)
    width = len(right.categories)
    seen: set[int] = set()
    for start in range(0, len(left), _ROWS):
        name, term = (side.codes[start : start + _ROWS] for side in (left, right))
        seen.update(pd.unique((name.astype(np.int64) * width + term)[(name >= 0) & (term >= 0)]))
    pairs = [(left.categories[key // width], right.categories[key % width]) for key in sorted(seen)]
    per_name, per_id = Counter(name for name, _ in pairs), Counter(term for _, term in pairs)
    paired = {name: term for name, term in pairs if per_name[name] == per_id[term] == 1}
    return NameIdColumns(paired, tuple(name for name in per_name if name not in paired))
