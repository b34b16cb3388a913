"""An h5ad file that `export` wrote, which converts as the shard set that it was made from.

The file may have been edited since, or saved as zarr. Its obs, its genes and its values always
count as they are now. A cell keeps its stored class unless its label was edited, and its totals
unless X was.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from shardify._core.errors import InputError, note, warn
from shardify._core.lazy import cached_property
from shardify._schema.fields import Field
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.cells.containers import LAYER, X
from shardify._sources.cells.source import CellFile, CellObject, CellSource
from shardify._sources.options import ReadOptions
from shardify._sources.stored import export_record
from shardify._sources.stored.base import StoredInput
from shardify._sources.stored.export_origin import EditedError, ExportOrigin, element_of, record_in

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)

_open_origins: "WeakValueDictionary[str, ExportOrigin]" = WeakValueDictionary()
"""By the JSON of their arguments, so that the sources of one file share what was read of it."""


class Export(NamedTuple):
    """The options that read all that was exported to a file, and whether its X is unchanged."""

    options: ReadOptions
    is_intact: bool


def examine(source: CellSource, options: ReadOptions) -> Export | None:
    """Return None unless the source is an exported file."""
    if isinstance(source, CellObject) and export_record.KEY in source.live.adata.uns:
        _warn_of_ordinary(source, "only a file is read as one", " Save it, and give the path.")
    if not isinstance(source, CellFile) or source.format not in ("h5ad", "zarr"):
        return None
    with source.open() as container:
        if element_of(container, "uns", export_record.KEY) is None:
            return None
        try:
            record = record_in(container)
            fields = [Field.from_json(item) for item in record.schema["fields"]]
            graphs = record.provenance["options"]["obsp"]
        except _MALFORMED as error:
            _warn_of_ordinary(source, f'its uns["{export_record.KEY}"] cannot be read ({error})')
            return None
        layers = [f.name for f in fields if LAYER + f.name in container.matrices()]
        arrays = [f for f in fields if f.kind == "array" and f.name in container.obsm_keys()]
        is_intact = record.matrix == export_record.matrix_fingerprint(element_of(container, X))
        has_new_counts = LAYER + "counts" in container.matrices() and "counts" not in layers
        takes_x = is_intact and record.matrix and not has_new_counts
        options = replace(
            options,
            counts=options.counts or (X if takes_x else None),
            layer=tuple(dict.fromkeys([*layers, *options.layer])),
            obsm=tuple(dict.fromkeys([*(f.name for f in arrays), *options.obsm])),
            obsp=tuple(
                dict.fromkeys([*(k for k in graphs if k in container.obsp_keys()), *options.obsp])
            ),
        )
        return Export(options, is_intact)


def open_sources(surveyed: CellFile, export: Export) -> Sequence[Source]:
    """Return a source for each original input, or `surveyed` if the file no longer tells them."""
    state = {name: getattr(surveyed, name) for name in CellFile.__dataclass_fields__}
    cells, graphs = json.loads(json.dumps(state)), list(export.options.obsp)
    arguments: dict[str, Any] = {"cells": cells, "graphs": graphs, "is_intact": export.is_intact}
    try:
        origin = ExportOrigin(**arguments)
    except EditedError as error:
        _warn_of_ordinary(surveyed, str(error))
        return [surveyed]
    except InputError:
        raise
    except _MALFORMED as error:
        _warn_of_ordinary(surveyed, f'it does not fit its uns["{export_record.KEY}"] ({error})')
        return [surveyed]
    if not origin.has_totals and origin.findings[0].get("genes_left_out"):
        note(f"{origin.name} has other cells or values than were exported, so totals are new.")
    _open_origins[json.dumps(list(arguments.values()))] = origin
    sources = [
        ExportedInput(path=surveyed.path, number=number, **arguments)
        for number in range(len(origin.inputs))
    ]
    for source in sources:
        vars(source)["origin"] = origin
    return sources


def _warn_of_ordinary(source: CellSource, cause: str, remedy: str = "") -> None:
    warn(
        f"{source.name} was exported from a shard set, but {cause}. So it is converted like any "
        f"h5ad: the stored classes are not used, and every gene counts as measured.{remedy}"
    )


@dataclass(frozen=True, kw_only=True)
class ExportedInput(StoredInput):
    """The cells of one original input in an exported file. `ExportOrigin` has the details."""

    cells: Mapping[str, Any] = field(hash=False)
    graphs: Sequence[str] = field(hash=False)
    is_intact: bool

    @cached_property
    def origin(self) -> ExportOrigin:
        arguments = self.cells, self.graphs, self.is_intact
        key = json.dumps(arguments)
        origin = _open_origins.get(key) or ExportOrigin(*arguments)
        return _open_origins.setdefault(key, origin)

    def files(self) -> Sequence[Path]:
        return self.origin.files()

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        return self.origin.read(self.rows.start + start, self.rows.start + stop, workspace)


SOURCES = (ExportedInput,)
