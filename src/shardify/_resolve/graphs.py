"""The fields of `--obsp`, which hold each cell's neighbours in a graph and their weights.

No source reads these fields, since a neighbour's row is known only once every filter has been
applied. `_write/passes/neighbours.py` fills them in.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardify._core.errors import InputError, listing, suggest
from shardify._core.units import counted
from shardify._resolve.inherited import Inherited
from shardify._schema.fields import Field, graph_field_names, graph_fields, merge_fields
from shardify._sources.base import Source
from shardify._sources.cells.source import CellSource
from shardify._sources.options import ReadOptions
from shardify._sources.read_errors import Unusable
from shardify._sources.stored.base import StoredInput


def with_graph_fields(
    fields: Sequence[Field], sources: Sequence[Source], options: ReadOptions, inherited: Inherited
) -> tuple[Field, ...]:
    """Check every source's graphs, and add their fields to the other `fields`."""
    names = [name for key in options.obsp for name in graph_field_names(key)]
    if taken := [name for name in (*options.obsm, *options.layer) if name in names]:
        raise InputError(f"--obsp would make a second field named {listing(taken)}. Rename one.")
    owners = [(source.name, _declared_by(source, options.obsp)) for source in sources]
    if inherited.existing:
        stored = [field for field in inherited.existing.schema.fields if field.name in names]
        owners.insert(0, ("the shard set", stored))
    # Stored fields keep their places and stems. The last merge chooses stems for the new ones.
    merged = {field.name: field for field in fields}
    for field in merge_fields(owners):
        stem = merged[field.name].stem if field.name in merged else ""
        merged[field.name] = replace(field, stem=stem)
    return merge_fields([("", list(merged.values()))])


def _declared_by(source: Source, keys: Sequence[str]) -> list[Field]:
    if isinstance(source, StoredInput):
        stored = [key for key in keys if key in source.origin.graphs]
        names = [name for key in stored for name in graph_field_names(key)]
        return [field for field in source.fields() if field.name in names]
    if not isinstance(source, CellSource):
        raise InputError(f"{source.name} has no obsp. Leave out --obsp, or this input.")
    fields = []
    with source.open() as container:
        cells = container.matrix(source.matrix).shape[0]
        for key in keys:
            if key not in container.obsp_keys():
                raise Unusable(f"has no obsp entry {key!r}. {suggest(key, container.obsp_keys())}")
            graph = container.obsp(key)
            if graph.shape != (cells, cells):
                raise Unusable(
                    f"has {counted(cells, 'cell')}, but obsp/{key} has shape {graph.shape}. "
                    "Write it again."
                )
            graph.check()
            fields += graph_fields(key, graph.dtype.name)
    return fields
