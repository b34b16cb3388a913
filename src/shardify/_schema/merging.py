"""Uniting the encoders and hierarchies of several schemas. The first schema's codes stay."""

from collections.abc import Sequence
from dataclasses import replace

from shardify._schema.encoders import Encoder
from shardify._schema.hierarchy import Hierarchy
from shardify._schema.schema import Schema


def with_merged_annotations(schemas: Sequence[Schema]) -> Schema:
    """Return the first schema, with the values and terms of the others after its own."""
    encoders, hierarchies = dict(schemas[0].encoders), dict(schemas[0].hierarchies)
    for schema in schemas[1:]:
        for column, encoder in schema.encoders.items():
            encoders[column] = _merged_encoder(encoders.get(column, Encoder(())), encoder)
        for column, hierarchy in schema.hierarchies.items():
            hierarchies[column] = _merged_hierarchy(hierarchies.get(column, hierarchy), hierarchy)
    for column, hierarchy in hierarchies.items():
        if hierarchy.values != encoders[column].values:
            hierarchies[column] = hierarchy.over(encoders[column].values)
    return replace(schemas[0], encoders=encoders, hierarchies=hierarchies)


def _merged_encoder(first: Encoder, second: Encoder) -> Encoder:
    """A value's name and id are those of the first encoder that has an id for it."""
    known: dict[str, tuple[str, str | None]] = {}
    for encoder in (first, second):
        for value, name, id_ in zip(encoder.values, encoder.names, encoder.ids, strict=True):
            if value not in known or (id_ and not known[value][1]):
                known[value] = name, id_
    names, ids = (tuple(pair[side] for pair in known.values()) for side in (0, 1))
    return Encoder(tuple(known), names, ids)  # type: ignore[arg-type]


def _merged_hierarchy(first: Hierarchy, second: Hierarchy) -> Hierarchy:
    """The first hierarchy's terms keep their parents, so the result can have no cycle."""
    spellings = {k: term for k, term in second.spellings.items() if k not in first.parents}
    return Hierarchy(
        first.values,
        second.parents | first.parents,
        second.names | first.names,
        spellings | first.spellings,
        tuple(dict.fromkeys(first.added + second.added)),
        second.releases | first.releases,
    )
