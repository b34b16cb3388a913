"""The fields and classes of a mix, and the checks that its shard sets fit together."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number
from shardify._resolve.mixing.genes import align_genes
from shardify._resolve.obs import unique_source_names
from shardify._schema.classes import UNKNOWN, ClassName, display, name_parts
from shardify._schema.fields import Field, merge_fields
from shardify._schema.schema import Schema

_HOLDS = {
    "counts": "counts",
    "other": "values that are not counts, such as logged ones",
    None: "samples without genes",
}

# Spaces and punctuation, and a dash between letters. The dash of `CD4-` has a meaning.
_SPELLING = re.compile(r"[\s_.,]+|(?<=[a-z])-(?=[a-z])")
_PLURAL = re.compile(r"(?<=[a-z]{3})s\b")


class Alignment(NamedTuple):
    """How shard sets load in one schema. The lists have an entry for each set.

    Attributes:
        schema: The common fields, classes and genes. It has no encoders or hierarchies yet.
        labels: The new code of each of the set's class codes, and then -1 for the code -1.
        columns: The new column of each of the set's genes, or -1. Empty if there are no genes.
    """

    schema: Schema
    labels: list[np.ndarray]
    columns: list[np.ndarray]


def align(
    schemas: Sequence[Schema],
    names: Sequence[str],
    like: Schema | None,
    loaded: Sequence[str] | None,
) -> Alignment:
    """Return the union of the schemas, or with `like` that schema's genes and codes.

    `loaded` names the fields that will be loaded, if not all may be.
    """
    base, base_name = (like, "like=") if like else (schemas[0], names[0])
    for schema, name in zip(schemas, names, strict=True):
        if schema.values != base.values:
            remedy = "Convert matrices of one kind, with --counts"
            raise InputError(
                f"{name} holds {_HOLDS[schema.values]}, but {base_name} holds "
                f"{_HOLDS[base.values]}. "
                f"{remedy if schema.values and base.values else 'Load them separately'}."
            )
    fields = _common_fields(_without_unfit_fields(schemas, like, loaded), names, like)
    var, columns = (None, []) if base.var is None else align_genes(schemas, names, like)
    label, classes = _common_classes(schemas, names, like)
    code_of = {name: code for code, name in enumerate(classes)}
    labels = []
    for schema in schemas:
        # Without a label there is one class. Beside sets with a label, its samples are unlabelled.
        codes = [code_of.get(n, UNKNOWN) if schema.label else UNKNOWN for n in schema.classes]
        labels.append(np.array([*(codes if label else [0] * len(codes)), UNKNOWN], np.int64))
    statistics = like.statistics if like else None
    schema = Schema(fields, label, classes, base.values, var, {}, {}, statistics)
    return Alignment(schema, labels, columns)


def source_names(schemas: Sequence[Schema]) -> list[dict[str, str]]:
    """For each set, map its values of `_source` to names that no earlier set has, as a merge does.

    Files from one pipeline often have one name, and a model may take `_source` as its batch.
    """
    taken: set[str] = set()
    maps = []
    for schema in schemas:
        encoder = schema.encoders.get("_source")
        # If the inputs' names are the classes, they meet by name as all classes do.
        own = encoder.values if encoder and "_source" not in schema.label else ()
        maps.append(dict(zip(own, unique_source_names(own, taken), strict=True)))
    return maps


def _without_unfit_fields(
    schemas: Sequence[Schema], like: Schema | None, loaded: Sequence[str] | None
) -> Sequence[Schema]:
    """Leave out the fields that will not be loaded and whose named columns differ."""
    if loaded is None:
        return schemas
    versions = defaultdict(set)
    for schema in [*schemas, like] if like else schemas:
        for field in schema.fields:
            versions[field.name].add(field.columns)
    fit = {name for name, columns in versions.items() if name in loaded or len(columns) == 1}
    return [replace(s, fields=tuple(f for f in s.fields if f.name in fit)) for s in schemas]


def _common_fields(
    schemas: Sequence[Schema], names: Sequence[str], like: Schema | None
) -> tuple[Field, ...]:
    """Return the fields, which every set must have unless some of its own samples lack them."""
    owners: dict[str, tuple[str, Field]] = {}
    for schema, name in zip(schemas, names, strict=True):
        for field in schema.fields:
            _check_stored_alike(*owners.setdefault(field.name, (name, field)), name, field)
    for schema, name in zip(schemas, names, strict=True):
        own = [field.name for field in schema.fields]
        for owner, field in owners.values():
            if field.name not in own and not field.optional:
                raise InputError(
                    f"{owner} has the field {field.name!r}, and {name} has only {listing(own)}. "
                    "Mixed shard sets need the same fields. Convert them with the same options, or "
                    "name the fields that all have with the loader's fields=."
                )
    for field in like.fields if like else ():
        owner, stored = owners.get(field.name, ("", field))
        if field.columns and stored.columns != field.columns:
            raise InputError(
                f"{field.name!r} has other columns in {owner} than in like=, or another order of "
                "them. Name only the other fields in the loader's fields=, or have the columns "
                f"matched by name: `shardify {owner} OUT --like MODEL`."
            )
    return merge_fields((name, schema.fields) for schema, name in zip(schemas, names, strict=True))


def _check_stored_alike(first: str, model: Field, name: str, field: Field) -> None:
    """Refuse two versions of a field that cannot be decoded in the same way."""
    if field.kind == model.kind == "sparse":
        field = replace(field, dtype=model.dtype)  # Each sparse row states its own type.
    aspects = {"dtype": "the type", "columns": "the columns", "stem": "the stored name"}
    for attribute, what in aspects.items():
        ours, theirs = getattr(model, attribute), getattr(field, attribute)
        if ours != theirs:
            raise InputError(
                f"The field {field.name!r} has {what} {ours!r:.200} in {first}, but "
                f"{theirs!r:.200} in {name}, so they cannot be mixed. Merge them instead: "
                f"`shardify {first} {name} OUT`."
            )


def _common_classes(
    schemas: Sequence[Schema], names: Sequence[str], like: Schema | None
) -> tuple[tuple[str, ...], tuple[ClassName, ...]]:
    """Return the label and the classes. A set without a label adds none, unless no set has one."""
    labelled = [(name, s) for name, s in zip(names, schemas, strict=True) if s.label]
    base_name, base = ("like=", like) if like else next(iter(labelled), (names[0], schemas[0]))
    if not base.label:
        return (), base.classes
    for name, schema in labelled:
        if schema.label != base.label:
            message = (
                f"{name} is labelled by {listing(schema.label)}, and {base_name} by "
                f"{listing(base.label)}."
            )
            if len(schema.label) != len(base.label):
                raise InputError(f"{message} Relabel it: `shardify {name} OUT --label COLUMN`.")
            warn(f"{message} Their classes are matched by name all the same.")
    _warn_of_spellings([base, *(schema for _, schema in labelled)])
    all_classes = dict.fromkeys(c for _, schema in labelled for c in schema.classes)
    if like is None:
        return base.label, tuple(all_classes)
    if unseen := sorted(map(display, all_classes.keys() - set(like.classes))):
        warn(
            f"like= has no class {listing(unseen)}, so {by_number(len(unseen), 'its', 'their')} "
            "samples get the label -1. To map them onto its classes, convert the shard set again "
            "with --like, and --rename-labels or --roll-up."
        )
    return base.label, base.classes


def _warn_of_spellings(schemas: Sequence[Schema]) -> None:
    """Warn of values of the label that differ between sets, and probably mean the same."""
    groups: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
    own_values = []
    for schema in schemas:
        values = dict.fromkeys(p for name in schema.classes for p in enumerate(name_parts(name)))
        own_values.append(values)
        for place, value in values:
            groups[place, _SPELLING.sub("", _PLURAL.sub("", value.casefold()))][value] = None
            encoder = schema.encoders.get(schema.label[place])
            if encoder and (code := encoder.code(value)) != UNKNOWN and encoder.ids[code]:
                groups[place, f"id {encoder.ids[code]}"][value] = None
    # Spellings that are all in one set were reported when that set was converted.
    alike = dict.fromkeys(
        listing(group)
        for (place, _), group in groups.items()
        if not any(all((place, value) in own for value in group) for own in own_values)
    )
    if alike:
        more = f"; and {len(alike) - 5:,} more" if len(alike) > 5 else ""
        warn(
            "Some classes of these shard sets differ only in spelling, and stay separate: "
            f"{'; '.join(list(alike)[:5])}{more}. To join them, convert one set again with "
            "--rename-labels FILE."
        )
