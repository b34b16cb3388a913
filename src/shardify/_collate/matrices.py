"""Cells as a matrix of cells by genes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardify._collate.base import Collation, Samples, ShardSetInfo
from shardify._collate.checks import check_choice, check_distinct, check_keys
from shardify._collate.dtypes import BRAIN, DTYPES, overflow
from shardify._collate.matrix_kernels import fill_dense, rewrite_sparse
from shardify._collate.records import are_rows, bind_records
from shardify._collate.scaling import CellCollator, new_memo
from shardify._core.errors import InputError, warn
from shardify._core.public import public
from shardify._native.row_order import sort_scratch
from shardify._schema.columns import SparseRows

Build = Callable[[SparseRows, np.ndarray, Samples], Any]
"""From one sparse field's rows and the cells' depths to its entry in the batch."""

_NO_HALVES = np.empty(0, np.uint16)


@dataclass(frozen=True, kw_only=True)
class _Matrix(CellCollator):
    measured: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("measured", self.measured, (None, True, False))
        if self.depth is not None and self.normalize is None:
            raise InputError(f"depth={self.depth!r} has no effect without normalize=. Add it.")

    @abstractmethod
    def _builder(self, context: ShardSetInfo) -> Build: ...

    def _row_bytes(self, context: ShardSetInfo) -> int:
        return 0

    def bind(self, context: ShardSetInfo) -> Collation:
        records = bind_records(context)
        names = [field.name for field in context.fields if field.kind == "sparse"]
        if not names:
            if self != Dense():
                raise InputError(
                    f"{type(self).__name__}'s options are for cells, and no sparse field is being "
                    "loaded. Leave collate= out, or use Pad."
                )
            return Collation(records, row_bytes=0 if are_rows(context) else None)
        if self._scaling:
            self._check_counts(context)
        build = self._builder(context)
        panels = self._panels(context)
        row_bytes = len(names) * self._row_bytes(context) + (
            0 if panels is None else panels.shape[1]
        )

        def collate(samples: Samples) -> dict[str, Any]:
            depths = self._depths(samples) if self.normalize else np.zeros(len(samples))
            batch = {name: build(samples.sparse(name), depths, samples) for name in names}
            if panels is not None:
                mask = samples.empty((len(samples), panels.shape[1]), np.bool_)
                # The default mode would fill a temporary and copy it.
                batch["measured"] = panels.take(samples.panels(), axis=0, out=mask, mode="clip")
            return batch | records(samples)

        return Collation(
            collate,
            needs_totals=bool(self.normalize) and self.depth is None,
            needs_obs=self._needs_obs,
            row_bytes=row_bytes if are_rows(context) else None,
        )

    def _panels(self, context: ShardSetInfo) -> np.ndarray | None:
        """The rows of the `measured` mask, if batches are to have it."""
        if self.measured is not None and not self.measured:
            return None
        panels = context.panels if context.genes is None else context.panels[:, context.genes]
        if self.measured is None:
            if panels.all():
                return None
            warn(
                f"{np.count_nonzero(~panels.all(axis=0)):,} of the {panels.shape[1]:,} genes being "
                "loaded were not measured in every input. They read as 0 there, and "
                "batch['measured'] is False. To silence this, pass "
                f"collate={type(self).__name__}(measured=True), or False to drop the mask."
            )
        check_keys(["measured"], context)
        return np.ascontiguousarray(panels)


@public
@dataclass(frozen=True, kw_only=True)
class Dense(_Matrix):
    """Cells as a dense tensor of cells by genes.

    >>> collate = Dense(normalize=1e4, log1p=True, dtype="bfloat16")

    Attributes:
        normalize: Scale each cell by `normalize / depth`, as `scanpy.pp.normalize_total` does.
        log1p: True for `log(1 + x)`, or 2 for `log2(1 + x)`, after any scaling.
        depth: A numeric obs column. By default, the cell's total over all of its input's genes.
        dtype: `float32`, `float64`, `float16` or `bfloat16`.
        assume_counts: Scale or log values that were not found to be counts.
        measured: Add `measured`, a mask of the genes that each cell's input had. By default it
            is there when some input lacks a gene that is being loaded.
    """

    def _row_bytes(self, context: ShardSetInfo) -> int:
        return _width(context) * DTYPES[self.dtype].itemsize

    def _builder(self, context: ShardSetInfo) -> Build:
        subset, scaling = _subset(context), self._scaling
        dtype, brain = DTYPES[self.dtype], BRAIN.get(self.dtype)
        width = _width(context)
        storage = dtype if brain is None else np.dtype(np.uint16)

        def build(rows: SparseRows, depths: np.ndarray, samples: Samples) -> np.ndarray:
            out = samples.empty((len(depths), width), storage)
            columns = rows.indices.view(np.uint32)
            scratch = np.zeros(width, storage), np.empty(width, storage), new_memo()
            if fill_dense(
                rows.indptr, columns, rows.values, subset, depths, scaling, brain, scratch, out
            ):
                raise overflow()
            return out if brain is None else out.view(dtype)

        return build


@public
@dataclass(frozen=True, kw_only=True)
class Sparse(_Matrix):
    """Cells as a CSR tensor of cells by genes. It takes the options of `Dense`."""

    def _builder(self, context: ShardSetInfo) -> Build:
        genes, subset, scaling = context.genes, _subset(context), self._scaling
        dtype, brain = DTYPES[self.dtype], BRAIN.get(self.dtype)
        if subset is None and scaling is None and dtype == np.float32:
            return lambda rows, depths, samples: rows
        width = _width(context)
        unsorted = genes is not None and (np.diff(genes) < 0).any()

        def build(rows: SparseRows, depths: np.ndarray, samples: Samples) -> SparseRows:
            indptr, indices, values, _ = rows
            halves = _NO_HALVES if brain is None else samples.empty(values.shape, np.uint16)
            columns = indices.view(np.uint32)
            sorting = sort_scratch(width, np.float32) if unsorted else None
            if rewrite_sparse(
                indptr, columns, values, subset, sorting, depths, scaling, brain, new_memo(), halves
            ):
                raise overflow()
            end = indptr[-1]
            values = values[:end].astype(dtype, copy=False) if brain is None else halves[:end]
            return SparseRows(indptr, indices[:end], values.view(dtype), width)

        return build


def _width(context: ShardSetInfo) -> int:
    return context.n_genes if context.genes is None else len(context.genes)


def _subset(context: ShardSetInfo) -> np.ndarray | None:
    if context.genes is None:
        return None
    check_distinct(context)
    places = np.full(context.n_genes, -1, np.int32)
    places[context.genes] = np.arange(len(context.genes))
    return places
