"""Checks that the sources fit into one shard set: their fields, and the kind of their values.

The kind of a matrix's values is `counts` or `other`, and a shard set has only one kind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardify._core.errors import InputError, listing
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.genes.vocabulary import Vocabulary
from shardify._resolve.inherited import Inherited
from shardify._schema.fields import Field, check_field, merge_fields
from shardify._sources.base import Source
from shardify._sources.cells.containers import NO_MATRIX, X
from shardify._sources.cells.source import CellSource

_KIND_NAMES = {"counts": "counts", "other": "values that are not counts"}

Declared = list[tuple[str, Sequence[Field]]]
"""The name and the fields of each owner. An owner is a source or the inherited schema."""


def are_cells(fields: Sequence[Field]) -> bool:
    return any(field.kind == "sparse" for field in fields)


def merge(
    sources: Sequence[Source],
    names: Sequence[str],
    inherited: Inherited,
    problems: Problems,
    diagnostics: Diagnostics,
) -> tuple[Field, ...]:
    """Return the fields to store, and record the layers and obsm entries that none holds."""
    cells = [source for source in sources if isinstance(source, CellSource)]
    layers = sorted({name for source in cells for name in source.unstored_layers})
    obsm = sorted({key for source in cells for key in source.unstored_obsm})
    if layers or obsm:
        diagnostics.findings["not_stored"] = {"layers": layers, "obsm": obsm}
    if (matrices := {source.matrix for source in cells}) - {X, NO_MATRIX}:
        diagnostics.findings["matrices"] = sorted(matrices)  # For the registry of scvi-tools.
    if any(source.matrix == NO_MATRIX for source in cells):
        diagnostics.findings["only_obsm"] = True  # They have no genes, but `export` takes them.
    new: Declared = [(name, source.fields()) for name, source in zip(names, sources, strict=True)]
    with problems.tolerated():
        return _common_fields(new, inherited, diagnostics)
    return merge_fields(new[:1])


def _common_fields(
    new: Declared, inherited: Inherited, diagnostics: Diagnostics
) -> tuple[Field, ...]:
    """Merge the fields. Named columns take the order of the first owner that names them."""
    old: Declared = [(f"the {inherited.name}", inherited.schema.fields)] if inherited.schema else []
    cells = [owner for owner, fields in old + new if are_cells(fields)]
    others = [owner for owner, fields in old + new if not are_cells(fields)]
    if cells and others:
        raise InputError(
            f"Cells and other samples cannot share a shard set: {cells[0]} holds cells, and "
            f"{others[0]} does not. Convert them separately."
        )
    for owner, declared in new:
        for field in declared:
            check_field(field, owner)
    owners = [(owner, {field.name: field for field in fields}) for owner, fields in old + new]
    for name in dict.fromkeys(field.name for _, fields in new for field in fields):
        versions = [(owner, fields[name]) for owner, fields in owners if name in fields]
        named = [(owner, field) for owner, field in versions if field.columns is not None]
        if not named:
            _compare_obsm_shapes(versions, diagnostics)
            continue
        model = named[0][1]
        # Columns that the `--like` schema lacks are dropped, as genes are.
        drop_extra = inherited.frozen and any(f is model for _, fields in old for f in fields)
        _compare_column_names(named, drop_extra, diagnostics)
        _compare_unnamed_columns(versions, named[0], diagnostics)
        for _, fields in owners:
            if name in fields:
                fields[name] = replace(fields[name], shape=model.shape, columns=model.columns)
    stored = owners if inherited.appending else owners[len(old) :]
    return merge_fields((owner, list(fields.values())) for owner, fields in stored)


def _compare_column_names(
    named: Sequence[tuple[str, Field]], drop_extra: bool, diagnostics: Diagnostics
) -> None:
    """Refuse a field whose columns differ from those of its first owner."""
    first, model = named[0]
    wanted, dropped = dict.fromkeys(model.columns or ()), dict[str, None]()
    for owner, field in named[1:]:
        columns = dict.fromkeys(field.columns or ())
        missing = [column for column in wanted if column not in columns]
        extra = [column for column in columns if column not in wanted]
        if missing or (extra and not drop_extra):
            sides = ((first, missing), (owner, extra))
            differences = [f"only {who} has {listing(some, 4)}" for who, some in sides if some]
            raise InputError(
                f"The columns of {field.name!r} are matched by name, and "
                f"{', while '.join(differences)}. Give the tables the same columns, or leave "
                f"{field.name!r} out (of an h5mu, with --modality)."
            )
        dropped |= dict.fromkeys(extra)
    if dropped:
        diagnostics.warn(
            f"Columns of {model.name!r} that {first} lacks are left out: {listing(dropped)}."
        )


def _compare_unnamed_columns(
    versions: Sequence[tuple[str, Field]], named: tuple[str, Field], diagnostics: Diagnostics
) -> None:
    """Where only some owners name a field's columns, the others must have the same shape."""
    first, model = named
    unnamed = [(owner, field) for owner, field in versions if field.columns is None]
    for owner, field in unnamed:
        if field.shape != model.shape:
            raise InputError(
                f"{model.name!r} has named columns and shape {model.shape} in {first}, but no "
                f"names and shape {field.shape} in {owner}. Give both the same columns."
            )
    if unnamed:
        diagnostics.warn(
            f"The columns of {model.name!r} have no names in "
            f"{listing((owner for owner, _ in unnamed), 3)}, so they are matched by position. "
            f"Check that they are in the order of {first}: {listing(model.columns or ())}."
        )


def _compare_obsm_shapes(versions: Sequence[tuple[str, Field]], diagnostics: Diagnostics) -> None:
    """Warn if an obsm entry's shape differs between owners. For other arrays, that is normal."""
    obsm = [(owner, field) for owner, field in versions if field.on_request and field.shape]
    for owner, field in obsm[1:]:
        first, model = obsm[0]
        if field.shape != model.shape:
            diagnostics.warn(
                f"{field.name!r} has shape {model.shape} in {first}, but {field.shape} in "
                f"{owner}. Each cell keeps its own shape, so the columns may not be comparable."
            )
            return


def sampled_value_kinds(sources: Sequence[str], genes: Vocabulary | None) -> dict[str, str]:
    """Return the kind of each source's matrix, as judged from a sample of its values.

    The keys name the matrices for messages, as in `a.h5ad (raw.X)`.
    """
    found = zip(sources, genes.matrices, genes.values, strict=True) if genes else ()
    return {f"{source} ({matrix})": kind for source, matrix, kind in found if kind}


def common_value_kind(
    kinds: Mapping[str, str], inherited: Inherited, problems: Problems
) -> str | None:
    """Return the one kind of all matrices, and report those of the other kind.

    The inherited schema's kind takes precedence, and after that `counts`.
    """
    if not kinds:
        return None
    model, kind = min(kinds.items(), key=lambda item: item[1] != "counts")
    if inherited.schema and inherited.schema.values:
        model, kind = f"the {inherited.name}", inherited.schema.values
    different = [name for name in kinds if kinds[name] != kind]
    messages = [
        f"{name} holds {_KIND_NAMES[kinds[name]]}, but {model} holds {_KIND_NAMES[kind]}. "
        "Choose matrices of one kind with --counts, or convert them separately."
        for name in different
    ]
    problems.report_each(messages, different)
    return kind


def final_value_kind(
    sampled: Mapping[str, str],
    measured: Sequence[str],
    kept_sources: Sequence[int],
    inherited: Inherited,
    diagnostics: Diagnostics,
) -> str | None:
    """Judge the kind again once every value is `measured`, in the sources that keep a sample."""
    if not sampled:
        return None
    names = list(sampled)
    kinds = {names[i]: sampled[names[i]] for i in kept_sources}
    misjudged = [names[i] for i in kept_sources if kinds[names[i]] == "counts" != measured[i]]
    kind = common_value_kind(kinds | dict.fromkeys(misjudged, "other"), inherited, Problems(None))
    if misjudged:
        diagnostics.warn(
            f"{listing(misjudged, 3)} looked like counts, but some values are fractional, "
            "negative or not finite. They are stored exactly, and recorded as not counts."
        )
    return kind
