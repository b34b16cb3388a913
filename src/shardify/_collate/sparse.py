"""The `Sparse` collator, and the kernel that rewrites the decoded rows in place for it."""

from dataclasses import dataclass

import numpy as np

from shardify._collate.base import Samples, ShardSetInfo
from shardify._collate.cells import Builder, MatrixCollator, batch_columns_of
from shardify._collate.dtypes import DTYPES, IS_BFLOAT, narrow, overflow_error
from shardify._collate.kernels import Scaling, keep_genes, new_memo, rescale
from shardify._core.public import public
from shardify._native.kernels import i64, kernel
from shardify._native.row_order import SortScratch, sort_row, sort_scratch
from shardify._schema.columns import SparseRows

_NO_HALVES = np.empty(0, np.uint16)


@public
@dataclass(frozen=True, kw_only=True)
class Sparse(MatrixCollator):
    """Cells as a CSR tensor of cells by genes. It takes the options of `Dense`."""

    def _builder(self, info: ShardSetInfo) -> tuple[Builder, int]:
        (batch_columns, width), scaling = batch_columns_of(info), self._scaling
        dtype, bfloat = DTYPES[self.dtype], IS_BFLOAT.get(self.dtype)
        if batch_columns is None and scaling is None and dtype == np.float32:
            return (lambda samples, field, depths: samples.sparse(field)), 0
        unsorted = info.genes is not None and (np.diff(info.genes) < 0).any()

        def build(samples: Samples, field: str, depths: np.ndarray) -> SparseRows:
            indptr, indices, values, _ = samples.sparse(field)
            halves = _NO_HALVES if bfloat is None else samples.empty(values.shape, np.uint16)
            csr, memo = (indptr, indices.view(np.uint32), values), new_memo()
            sorting = sort_scratch(width, np.float32) if unsorted else None
            if _rewrite_rows(*csr, batch_columns, sorting, depths, scaling, bfloat, memo, halves):
                raise overflow_error()
            end = indptr[-1]
            values = values[:end].astype(dtype, copy=False) if bfloat is None else halves[:end]
            return SparseRows(indptr, indices[:end], values.view(dtype), width)

        return build, 0


@kernel
def _rewrite_rows(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    batch_columns: np.ndarray | None,
    sorting: SortScratch | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    bfloat: bool | None,
    memo: np.ndarray,
    halves: np.ndarray,
) -> bool:
    """Choose genes, sort and scale CSR rows in place, and return whether float16 overflowed.

    Unless `bfloat` is None, `halves` gets the values as 16-bit floats.
    """
    read = i64(indptr[0])  # Where the row started before the earlier rows were shortened.
    for i in range(len(indptr) - 1):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if batch_columns is not None:
            read, end = end, keep_genes(columns, values, read, end, start, batch_columns)
        if sorting is not None:
            row = columns[start:end], values[start:end]
            end = start + sort_row(row[0], row[1], row[0], row[1], sorting)
        indptr[i + 1] = end
        if scaling is not None:
            rescale(values[start:end], depths[i], scaling, memo)
    if bfloat is not None:
        return narrow(values[: indptr[-1]], halves, bfloat)
    return False
