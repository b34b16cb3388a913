"""Builds the encoders of obs columns, with the readable name and ontology id of each value."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._resolve.inherited import Inherited
from shardify._resolve.obs import OWN_COLUMNS
from shardify._schema.classes import SPLITS
from shardify._schema.encoders import Encoder
from shardify._schema.hierarchy import Hierarchy, canonical_id
from shardify._schema.schema import Schema
from shardify._tables.block_table import BlockTable
from shardify._tables.user_tables import fold

BOOKKEEPING_COLUMNS = ("_source", "_split")

_ID_SUFFIX = "_ontology_term_id"
_NAME_SUFFIX = "__ontology_label"


class ColumnPair:
    """Two obs columns that give the same thing, one by name and one by ontology id.

    Attributes:
        ids: The id of each name, where the two only ever occur with each other.
        unpaired: The other names that occur with an id.
    """

    def __init__(self, obs: BlockTable, name_column: str, id_column: str) -> None:
        self.id_column = id_column
        names, ids = obs.text(name_column), obs.text(id_column)
        width, seen = len(ids.categories), set[int]()
        for rows in obs.row_blocks():
            name, term = names.codes[rows], ids.codes[rows]
            keys = name.astype(np.int64) * width + term
            seen.update(pd.unique(keys[(name >= 0) & (term >= 0)]))
        pairs = [(names.categories[k // width], ids.categories[k % width]) for k in sorted(seen)]
        per_name, per_id = Counter(name for name, _ in pairs), Counter(term for _, term in pairs)
        self.ids = {name: term for name, term in pairs if per_name[name] == per_id[term] == 1}
        self.unpaired = [name for name in per_name if name not in self.ids]


def find_id_columns(columns: Iterable[object]) -> dict[str, str]:
    """Return the column of ids for each column of names.

    CELLxGENE pairs `x` with `x_ontology_term_id`. Single Cell Portal pairs `x__ontology_label`
    with `x`.
    """
    names = [column for column in columns if isinstance(column, str)]
    id_columns = {}
    for column in names:
        if column.endswith(_NAME_SUFFIX) and column.removesuffix(_NAME_SUFFIX) in names:
            id_columns[column] = column.removesuffix(_NAME_SUFFIX)
        elif column.endswith(_ID_SUFFIX):
            stem = column.removesuffix(_ID_SUFFIX)
            alike = [stem] if stem in names else [n for n in names if fold(n) == fold(stem)]
            if len(alike) == 1:
                id_columns[alike[0]] = column
    return id_columns


def build_encoders(obs: BlockTable, also: set[str], inherited: Inherited) -> dict[str, Encoder]:
    """Encode the categorical columns, the id columns and those in `also`. Inherited codes stay."""
    encoders = dict(inherited.annotations.encoders) if inherited.annotations else {}
    for column in obs.columns:
        wanted = column in also or column in encoders or str(column).endswith(_ID_SUFFIX)
        if isinstance(column, str) and (
            wanted or isinstance(obs.dtype(column), pd.CategoricalDtype)
        ):
            frozen = inherited.frozen and column in encoders and column not in BOOKKEEPING_COLUMNS
            previous = inherited.encoder(column)
            encoders[column] = Encoder.of(obs.texts(column), previous, frozen=frozen)
    return encoders


def with_names_and_ids(
    encoders: Mapping[str, Encoder],
    hierarchies: Mapping[str, Hierarchy],
    paired: Mapping[str, ColumnPair],
) -> dict[str, Encoder]:
    """Fill in each value's name and id, from the paired column or else from the hierarchy."""
    id_of = {column: pair.ids for column, pair in paired.items()}
    name_of = {p.id_column: {term: name for name, term in p.ids.items()} for p in paired.values()}
    filled = dict(encoders)
    for column in id_of.keys() | name_of.keys() | hierarchies.keys():
        encoder, hierarchy = encoders[column], hierarchies.get(column)
        names, ids = [], []
        for value, name, known_id in zip(encoder.values, encoder.names, encoder.ids, strict=True):
            term = hierarchy.find(value) if hierarchy else value
            if name == value and (column in name_of or _starts_with_id(value)):
                name = name_of.get(column, {}).get(value, value)
                if hierarchy and name == value:
                    name = hierarchy.names.get(term, name)
            names.append(name)
            text = value if _starts_with_id(value) else id_of.get(column, {}).get(value, term)
            found_id = (canonical_id(text) or text) if _starts_with_id(text) else None
            ids.append(known_id or found_id)
        filled[column] = replace(encoder, names=tuple(names), ids=tuple(ids))
    return filled


def _starts_with_id(text: str) -> bool:
    return bool(canonical_id(text.replace(",", " ").replace("|", " ").strip().partition(" ")[0]))


def without_unused_values(
    schema: Schema, obs: BlockTable, kept: np.ndarray, inherited: Inherited
) -> Schema:
    """Remove the new values that only dropped samples had, and add the encoder of `_split`.

    A model that is sized by an encoder should have no output that nothing trains.

    Args:
        kept: Whether each row of `obs` is kept.
        inherited: Has the codes that must stay.
    """
    encoders = {c: e for c, e in schema.encoders.items() if c == "_source" or c not in OWN_COLUMNS}
    hierarchies = dict(schema.hierarchies)
    for column, encoder in () if kept.all() else encoders.items():
        if column not in obs.columns:
            continue
        fixed = len(inherited.encoder(column) or ())
        used = set(obs.texts(column, kept))
        codes = [code for code, value in enumerate(encoder.values) if code < fixed or value in used]
        if len(codes) < len(encoder):
            values = tuple(encoder.values[code] for code in codes)
            names = tuple(encoder.names[code] for code in codes)
            encoders[column] = Encoder(values, names, tuple(encoder.ids[code] for code in codes))
            if column in hierarchies:
                hierarchies[column] = hierarchies[column].over(values)
    return replace(schema, encoders=encoders | {"_split": Encoder(SPLITS)}, hierarchies=hierarchies)
