"""`ExportOrigin`: an exported file, checked against its record and read as a shard set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, suggest
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import Field, graph_fields, is_pairs
from shardify._schema.schema import Schema
from shardify._sources.base import Block, Workspace
from shardify._sources.cells.containers import NO_MATRIX, RAW, Container, X
from shardify._sources.cells.formats.elements import Node, is_group, read_values
from shardify._sources.cells.formats.h5ad import StoredAnnData
from shardify._sources.cells.matrices import RowMatrix
from shardify._sources.cells.modalities import Modality
from shardify._sources.cells.source import CellFile
from shardify._sources.read_errors import Unusable
from shardify._sources.stored import export_record
from shardify._sources.stored.base import GraphBlock, Origin
from shardify._sources.stored.export_record import ExportRecord
from shardify._store.manifest import InputRecord
from shardify._tables.frames import merge_frames, with_default_text
from shardify._tables.values import differs

_OBS_COLUMNS = {"_source", "_row", "_split", "_label"}
_VAR_COLUMNS = {"symbol", "is_gene", "mito"}


class EditedError(InputError):
    """The file no longer fits its record. The message says why."""


def element_of(container: Container, *names: str) -> Node | None:
    return container.element(*names) if isinstance(container, StoredAnnData) else None


def record_in(container: Container) -> ExportRecord:
    return ExportRecord.from_text(
        read_values(element_of(container, "uns", export_record.KEY)).item()
    )


class _ExportFile(CellFile):
    """A wide modality is a CSR matrix in obsm."""

    def _modalities(self, container: Container) -> dict[str, Modality]:
        matrices = {name: container.matrix(f"obsm/{name}") for name in self.modalities}
        return {name: Modality(m, np.arange(m.shape[0])) for name, m in matrices.items()}


class ExportOrigin(Origin):
    """An exported file, which `cells` reads. `cells` has the attributes of a `CellFile`.

    `is_intact` says whether X is as it was exported. Finding that out takes a pass over X, which
    is why it is done once for a conversion, and not by each of its processes.
    """

    def __init__(self, cells: Mapping[str, Any], graphs: Sequence[str], is_intact: bool) -> None:
        file = _ExportFile(**cells)
        self.name = file.name
        with file.open() as container:
            self._record = record = record_in(container)
            self.has_totals = file.matrix == X and is_intact
            self._file, fields = self._with_stored_fields(file, container)
            fields += self._graph_fields(container, graphs)
            var = None if file.matrix == NO_MATRIX else container.var(file.matrix)
            measured, names = (
                None if node is None else read_values(node)
                for node in (
                    element_of(container, "varm", "measured"),
                    element_of(container, "uns", "measured_sources"),
                )
            )
        if file.matrix == RAW or file.gene_ids or self._file.preparations(1 << 30):
            raise EditedError("its matrix is now read from raw, by column or by --gene-ids")
        if var is not None:
            if not set(var.columns) >= _VAR_COLUMNS or not var.index.is_unique:
                raise EditedError("its var has lost shardify's columns, or repeats a gene")
            var = export_record.restored(var, record.changed_columns["var"])
            var = with_default_text(merge_frames([var]))
        self._panels = (
            {} if measured is None or names is None else dict(zip(names, measured.T, strict=True))
        )
        self.fields = fields
        self._schema = Schema.from_annotations(
            record.schema,
            fields=tuple(fields),
            label=tuple(record.schema["label"]),
            classes=tuple(c if isinstance(c, str) else tuple(c) for c in record.schema["classes"]),
            values=None if var is None else self._value_kind(file),
            var=var,
        )
        options = record.provenance["options"] | {"obsp": list(graphs)}
        self.provenance, self.encoding = [record.provenance | {"options": options}], record.encoding
        self._examine_obs()
        self.sample_bytes = self._file.nbytes() // int(self.edges[-1]) + 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paused": None, "_genes_by_panel": {}}

    @property
    def schema(self) -> Schema:
        return self._schema

    def panel(self, number: int) -> np.ndarray:
        assert self._schema.var is not None
        return self._panels.get(self.inputs[number].name, np.ones(len(self._schema.var), bool))

    def read_obs(self, start: int, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
        copies = list(self._record.label_copies.values())
        for block in self._restored_obs(start):
            yield block.drop(columns=copies) if columns is None else block[list(columns)]

    def edited_labels(self, column: str) -> np.ndarray:
        copy = self._record.label_copies.get(column)
        if copy is None or column not in self._columns:
            # Without a copy, the classes were the values, and so can be read from them again.
            return np.full(self.edges[-1], column in self._columns)
        return np.concatenate([differs(b[column], b[copy]) for b in self._restored_obs(0)])

    def graph_blocks(self, key: str, wanted: np.ndarray, memory: int) -> Iterator[GraphBlock]:
        from scipy.sparse import csr_array

        with self._file.open() as container:
            graph, start = container.obsp(key), 0
            assert isinstance(graph, RowMatrix)
            for indptr, indices, values, width in graph.rows(0, len(wanted), memory):
                block = csr_array((values, indices, indptr), shape=(len(indptr) - 1, width))
                rows = np.flatnonzero(wanted[start : start + block.shape[0]])
                block = block[rows]
                block.sum_duplicates()
                if len(rows):
                    yield start + rows, SparseRows(block.indptr, block.indices, block.data, width)
                start += len(indptr) - 1

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        """Read rows of the file. A field is absent where its entry `has_NAME` says so."""
        for block in self._file.read(start, stop, workspace):
            columns: dict[str, Any] = dict(block)
            for name in self._optional:
                present, column = columns.pop(f"has_{name}")[:, 0], columns[name]
                if isinstance(column, Arrays):
                    starts = np.where(present, column.starts, -1)
                    columns[name] = column._replace(
                        starts=starts, shapes=column.shapes * present[:, None]
                    )
                else:
                    columns[name] = [
                        c if has else None for c, has in zip(column, present, strict=True)
                    ]
            yield columns

    def files(self) -> Sequence[Path]:
        return self._file.files()

    def _restored_obs(self, start: int) -> Iterator[pd.DataFrame]:
        for block in self._file.obs_blocks():
            if start < len(block):
                yield export_record.restored(block[start:], self._record.changed_columns["obs"])
            start = max(start - len(block), 0)

    def _value_kind(self, file: CellFile) -> str:
        """The conversion has seen every value, and the survey of the file only some."""
        return self._record.schema["values"] if self.has_totals else file.values

    def _with_stored_fields(
        self, file: _ExportFile, container: Container
    ) -> tuple[_ExportFile, list[Field]]:
        """Return the reader with the entries that only the record tells of, and the fields."""
        stored = {item["name"]: Field.from_json(item) for item in self._record.schema["fields"]}
        entries = container.obsm_keys()
        wide = {
            name: one.columns or ()
            for name, one in stored.items()
            if is_pairs(one) and name in entries and is_group(element_of(container, "obsm", name))
        }
        file = replace(file, modalities=dict.fromkeys(wide, X), columns={**file.columns, **wide})
        fields = {one.name: one for one in file.fields()}
        for name, one in fields.items():
            if name in stored and (stored[name].kind, stored[name].shape) == (one.kind, one.shape):
                keeps_dtype = one.kind == "sparse" and self.has_totals
                fields[name] = (
                    stored[name] if keeps_dtype else replace(stored[name], dtype=one.dtype)
                )
        self._optional = [
            name
            for name, one in fields.items()
            if one.optional and one.kind != "sparse" and f"has_{name}" in entries
        ]
        masks = [f"has_{name}" for name in self._optional]
        file = replace(file, obsm=list(dict.fromkeys([*file.obsm, *masks])))
        places = {name: place for place, name in enumerate(stored)}
        kept = (one for one in fields.values() if one.name not in masks)
        return file, sorted(kept, key=lambda one: places.get(one.name, len(places)))

    def _graph_fields(self, container: Container, keys: Sequence[str]) -> list[Field]:
        fields, cells = [], container.matrix(self._file.matrix).shape[0]
        for key in keys:
            if key not in container.obsp_keys():
                raise Unusable(f"has no obsp entry {key!r}. {suggest(key, container.obsp_keys())}")
            graph = container.obsp(key)
            if not isinstance(graph, RowMatrix) or graph.shape != (cells, cells):
                raise EditedError(f"its graph {key!r} is not a square matrix that is stored by row")
            graph.check()
            fields += graph_fields(key, graph.dtype.name)
        return fields

    def _examine_obs(self) -> None:
        """Find the inputs' rows, and which columns and splits there still are."""
        runs, splits = list[tuple[str, int]](), set[str]()
        for block in self._restored_obs(0):
            self._columns = set(block.columns)
            if not self._columns >= {*_OBS_COLUMNS, *self._record.label_copies.values()}:
                raise EditedError("its obs has lost shardify's columns")
            self.has_totals &= self._columns >= {"_total_counts", "_n_genes"}
            codes, names = pd.factorize(block["_source"], use_na_sentinel=False)
            firsts = np.flatnonzero(np.diff(codes, prepend=-1))
            if len(firsts) > len(names):
                raise EditedError("its cells are no longer grouped by _source")
            runs += zip(names, np.diff(firsts, append=len(codes)).tolist(), strict=True)
            splits.update(block["_split"].unique())
        known = {item["name"]: InputRecord(**item) for item in self._record.inputs}
        sizes = [(name, sum(n for _, n in run)) for name, run in groupby(runs, lambda run: run[0])]
        if not sizes or len(dict(sizes)) < len(sizes) or dict(sizes).keys() - known.keys():
            raise EditedError("its cells are no longer grouped by their inputs' names in _source")
        self.inputs = [replace(known[name], samples=size) for name, size in sizes]
        self.has_training_only = splits == {"train"}
