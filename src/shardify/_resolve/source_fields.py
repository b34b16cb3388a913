"""The sources' fields: how their named columns meet, and what was left out of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardify._core.errors import InputError, listing
from shardify._resolve.diagnostics import Diagnostics
from shardify._schema.fields import Field, check_field, merge_fields
from shardify._sources.base import Source
from shardify._sources.cells.source import CellSource

Owned = tuple[str, Sequence[Field]]
"""The name of a source or a schema, and its fields."""


def common_fields(
    before: Sequence[Owned],
    own: Sequence[Owned],
    remarks: Diagnostics,
    *,
    appending: bool,
    frozen: bool,
) -> tuple[Field, ...]:
    """The fields to store. Named columns take the order of the first owner that names them.

    Args:
        before: The shard set to append to or the `--like` schema, if there is one.
        own: The sources.
        appending: The fields of `before` are stored too.
        frozen: Columns that `before` lacks are dropped, as genes are under `--like`.
    """
    for owner, declared in own:
        for field in declared:
            check_field(field, owner)
    owners = [(owner, {field.name: field for field in fields}) for owner, fields in (*before, *own)]
    for name in dict.fromkeys(field.name for _, fields in own for field in fields):
        holders = [(owner, fields[name]) for owner, fields in owners if name in fields]
        named = [(owner, field) for owner, field in holders if field.columns is not None]
        if not named:
            _compare_shapes(holders, remarks)
            continue
        model = named[0][1]
        drop = frozen and any(field is model for _, fields in before for field in fields)
        _compare_names(named, drop, remarks)
        _compare_unnamed(holders, named[0], remarks)
        for _, fields in owners:
            if name in fields:
                fields[name] = replace(fields[name], shape=model.shape, columns=model.columns)
    stored = owners if appending else owners[len(before) :]
    return merge_fields((owner, list(fields.values())) for owner, fields in stored)


def unstored_findings(sources: Sequence[Source]) -> dict[str, Any]:
    """For the manifest: the inputs' layers and obsm entries that no field holds."""
    cells = [source for source in sources if isinstance(source, CellSource)]
    layers = sorted({name for source in cells for name in source.unstored_layers})
    obsm = sorted({key for source in cells for key in source.unstored_obsm})
    return {"not_stored": {"layers": layers, "obsm": obsm}} if layers or obsm else {}


def _compare_names(named: Sequence[tuple[str, Field]], drop: bool, remarks: Diagnostics) -> None:
    """Refuse a table whose columns are not those of the first, except for any to `drop`."""
    first, model = named[0]
    wanted, dropped = dict.fromkeys(model.columns or ()), dict[str, None]()
    for owner, field in named[1:]:
        columns = dict.fromkeys(field.columns or ())
        missing = [column for column in wanted if column not in columns]
        extra = [column for column in columns if column not in wanted]
        if missing or (extra and not drop):
            differences = [
                f"only {who} has {listing(some, 4)}"
                for who, some in ((first, missing), (owner, extra))
                if some
            ]
            raise InputError(
                f"The columns of {field.name!r} are matched by name, and "
                f"{', while '.join(differences)}. Give the tables the same columns, or leave "
                f"{field.name!r} out."
            )
        dropped |= dict.fromkeys(extra)
    if dropped:
        remarks.warnings.append(
            f"Columns of {model.name!r} that {first} lacks are left out: {listing(dropped)}."
        )


def _compare_unnamed(
    holders: Sequence[tuple[str, Field]], named: tuple[str, Field], remarks: Diagnostics
) -> None:
    first, model = named
    unnamed = [(owner, field) for owner, field in holders if field.columns is None]
    for owner, field in unnamed:
        if field.shape != model.shape:
            raise InputError(
                f"{model.name!r} has named columns and shape {model.shape} in {first}, but no "
                f"names and shape {field.shape} in {owner}. Give both the same columns."
            )
    if unnamed:
        remarks.warnings.append(
            f"The columns of {model.name!r} have no names in "
            f"{listing((owner for owner, _ in unnamed), 3)}, so they are matched by position. "
            f"Check that they are in the order of {first}: {listing(model.columns or ())}."
        )


def _compare_shapes(holders: Sequence[tuple[str, Field]], remarks: Diagnostics) -> None:
    """Other samples often differ in length, but obsm entries that do are not the same thing."""
    obsm = [(owner, field) for owner, field in holders if field.on_request and field.shape]
    for owner, field in obsm[1:]:
        first, model = obsm[0]
        if field.shape != model.shape:
            remarks.warnings.append(
                f"{field.name!r} has shape {model.shape} in {first}, but {field.shape} in "
                f"{owner}. Each cell keeps its own shape, so the columns may not be comparable."
            )
            return
