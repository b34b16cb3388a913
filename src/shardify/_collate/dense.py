"""The `Dense` collator, and the kernel that scatters sparse rows into its matrix."""

from dataclasses import dataclass

import numpy as np

from shardify._collate.arrays import bind_arrays, rows_are_independent
from shardify._collate.base import Collation, Samples, ShardSetInfo
from shardify._collate.cells import Builder, MatrixCollator, batch_columns_of
from shardify._collate.dtypes import DTYPES, IS_BFLOAT, narrow, overflow_error
from shardify._collate.kernels import Scaling, keep_genes, new_memo, rescale, stream_row
from shardify._core.public import public
from shardify._native.intrinsics import fence
from shardify._native.kernels import kernel
from shardify._store.codec.encoded_rows import EncodedRows, load_row


@public
@dataclass(frozen=True, kw_only=True)
class Dense(MatrixCollator):
    """Cells as a dense tensor of cells by genes.

    >>> collate = Dense(normalize=1e4, log1p=True, dtype="bfloat16")

    Attributes:
        normalize: Scale each cell by `normalize / depth`, as `scanpy.pp.normalize_total` does.
        log1p: True for `log(1 + x)`, or 2 for `log2(1 + x)`, after any scaling.
        depth: A numeric obs column to divide by. By default it is the cell's total over all of
            its input's genes.
        dtype: `float32`, `float64`, `float16` or `bfloat16`.
        assume_counts: Scale or log the values even if they were not found to be counts.
        measured: Add `measured`, a mask of the genes that each cell's input had. By default it
            is there when some input lacks a gene that is being loaded. With `"panel"`, add
            `panel` instead: each cell's row of `loader.panels`.
    """

    def bind(self, info: ShardSetInfo) -> Collation:
        # `Dense()` is the default collator, so it also serves samples that are not cells.
        if self == Dense() and not any(field.kind == "sparse" for field in info.fields):
            return Collation(bind_arrays(info), row_bytes=0 if rows_are_independent(info) else None)
        return super().bind(info)

    def _builder(self, info: ShardSetInfo) -> tuple[Builder, int]:
        (batch_columns, width), scaling = batch_columns_of(info), self._scaling
        dtype, bfloat = DTYPES[self.dtype], IS_BFLOAT.get(self.dtype)
        storage = dtype if bfloat is None else np.dtype(np.uint16)

        def build(samples: Samples, field: str, depths: np.ndarray) -> np.ndarray:
            out = samples.empty((len(depths), width), storage)
            scratch = np.zeros(width, storage), np.empty(width, storage), new_memo()
            arguments = batch_columns, depths, scaling, bfloat, scratch, out
            if samples.use_rows(field, lambda rows: _fill_dense(rows, *arguments)):
                raise overflow_error()
            return out if bfloat is None else out.view(dtype)

        return build, width * dtype.itemsize


@kernel
def _fill_dense(
    rows: EncodedRows,
    batch_columns: np.ndarray | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    bfloat: bool | None,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
) -> bool:
    """Write every element of `out` from the rows, and return whether float16 overflowed.

    Unless `bfloat` is None, `out` gets the bits of 16-bit floats. `scratch` is a zeroed row like
    those of `out`, another such row that need not be zeroed, and a memo. A cell is scattered into
    the zeroed row, which stays in the cache, and streamed from there.
    """
    row, halves, memo = scratch
    overflowed = False
    for i in range(len(out)):
        places, cell = load_row(rows, i)
        if batch_columns is not None:
            kept = keep_genes(places, cell, 0, len(cell), 0, batch_columns)
            places, cell = places[:kept], cell[:kept]
        if scaling is not None:
            rescale(cell, depths[i], scaling, memo)
        if bfloat is None:
            for j in range(len(cell)):
                row[places[j]] = cell[j]
        if bfloat is not None:
            overflowed |= narrow(cell, halves, bfloat)
            for j in range(len(cell)):
                row[places[j]] = halves[j]
        stream_row(row, out[i])
        for j in range(len(cell)):
            row[places[j]] = 0
    fence()
    return overflowed
