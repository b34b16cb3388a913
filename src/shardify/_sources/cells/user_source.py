"""Adapting a user's own `Source` of cells to what the rest of the conversion expects.

The user gives a `var` table and SciPy matrices. The resolver needs `Genes`, and the encoder needs
`SparseRows` that are safe to pass to its kernels.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, note, warn
from shardify._core.units import counted
from shardify._schema.columns import SparseRows
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Block, Genes, Source, Workspace
from shardify._sources.cells import gene_names
from shardify._sources.cells.arrays import for_kernel
from shardify._sources.cells.containers import text_index
from shardify._sources.cells.matrices import value_dtype
from shardify._sources.cells.matrix_choice import holds_counts
from shardify._sources.read_errors import Unusable

_SAMPLED_CELLS = 1024
_SAMPLE_MEMORY = 64 << 20


def adapt(source: Source, gene_ids: str | None) -> Source:
    """Wrap a source that has sparse fields, unless it already returns `Genes`."""
    var = source.genes()
    if isinstance(var, Genes):
        return source
    try:
        return UserCells(source, var, gene_ids)
    except Unusable as error:
        raise InputError(f"{source.name} {error}") from None


class UserCells(Source):
    """A user's source, with its genes worked out and its sparse blocks checked and converted."""

    def __init__(self, source: Source, var: Any, gene_ids: str | None) -> None:
        self._source = source
        self._fields = [_checked(f) if f.kind == "sparse" else f for f in source.fields()]
        self._dtypes = {f.name: np.dtype(f.dtype) for f in self._fields if f.kind == "sparse"}
        if MATRIX not in self._dtypes:
            raise Unusable(f"has sparse fields, but none named {MATRIX!r}. Name the main one so.")
        if not isinstance(var, pd.DataFrame) or not len(var):
            raise Unusable(
                "has sparse fields, so its genes() must return a pandas DataFrame with a row for "
                "each gene, such as pd.DataFrame(index=gene_ids)."
            )
        var = var.set_axis(text_index(var.index, var.index.name))
        ids = gene_names.gene_ids(var, gene_names.id_column(var, gene_ids))
        for report, templates in zip((note, warn), gene_names.messages(var, gene_ids), strict=True):
            for template in templates:
                report(template.replace("{}", source.name, 1))
        self._width, self._cells = len(var), sum(map(len, source.obs_blocks()))
        sample, sampled_cells = self._first_values()
        self._nbytes = 8 * len(sample) * self._cells // max(1, sampled_cells)
        values = "counts" if holds_counts(sample) else "other"
        self._genes = Genes(var, ids, gene_names.gene_symbols(var, ids), None, values, MATRIX, {})

    @property
    def name(self) -> str:
        return self._source.name

    def fields(self) -> Sequence[Field]:
        return self._fields

    def genes(self) -> Genes:
        return self._genes

    def obs(self) -> pd.DataFrame:
        return self._source.obs()

    def obs_blocks(self) -> Iterator[pd.DataFrame]:
        return self._source.obs_blocks()

    def default_label(self) -> tuple[str, ...]:
        return self._source.default_label()

    def default_split(self) -> str | None:
        return self._source.default_split()

    def files(self) -> Sequence[Path]:
        return self._source.files()

    def nbytes(self) -> int:
        return max(self._nbytes, self._source.nbytes())

    def seekable(self) -> bool:
        return self._source.seekable()

    def preparations(self, memory: int) -> int:
        return self._source.preparations(memory)

    def prepare(self, task: int, workspace: Workspace) -> None:
        self._source.prepare(task, workspace)

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        for block in self._source.read(start, stop, workspace):
            if not isinstance(block, Mapping) or block.get(MATRIX) is None:
                raise InputError(f"{self.name}: read() must yield dicts such as {{'x': matrix}}.")
            names = [name for name in self._dtypes if block.get(name) is not None]
            rows = {name: self._sparse_rows(name, block[name]) for name in names}
            lengths = {name: len(column.indptr) - 1 for name, column in rows.items()}
            lengths |= {k: len(v) for k, v in block.items() if k not in self._dtypes}
            if len(set(lengths.values())) > 1:
                raise InputError(
                    f"{self.name}: read() gave a block whose fields differ in length: {lengths}. "
                    "Each field needs one row for each cell of the block."
                )
            if lengths[MATRIX]:
                yield {k: rows.get(k, v) for k, v in block.items() if v is not None}

    def _first_values(self) -> tuple[np.ndarray, int]:
        """The stored values of the first cells, and how many cells those are."""
        values, cells = [np.empty(0)], 0
        # A source that must be prepared cannot be read yet. It is assumed to hold counts, which
        # the conversion checks for every source once all values have been read.
        if self._cells and not self.preparations(_SAMPLE_MEMORY):
            stop = min(self._cells, _SAMPLED_CELLS) if self.seekable() else self._cells
            with tempfile.TemporaryDirectory() as scratch:
                for block in self.read(0, stop, Workspace(_SAMPLE_MEMORY, Path(scratch))):
                    rows: Any = block[MATRIX]
                    taken = min(len(rows.indptr) - 1, _SAMPLED_CELLS - cells)
                    values.append(rows.values[: rows.indptr[taken]].copy())
                    if (cells := cells + taken) == _SAMPLED_CELLS:
                        break
        return np.concatenate(values), cells

    def _sparse_rows(self, name: str, column: Any) -> SparseRows:
        from scipy import sparse

        gave, dtype = f"{self.name}: for {name!r}, read() gave", self._dtypes[name]
        if not (sparse.issparse(column) or isinstance(column, np.ndarray)):
            raise InputError(
                f"{gave} a {type(column).__name__}. Give a SciPy sparse matrix or a NumPy array."
            )
        if column.shape[1:] != (self._width,):
            raise InputError(
                f"{gave} shape {column.shape}, but genes() has {counted(self._width, 'row')}. "
                "Give a matrix of cells by genes."
            )
        if column.dtype.kind not in "biuf" or np.ma.is_masked(column):
            raise InputError(f"{gave} values that are masked or not real numbers ({column.dtype}).")
        try:
            if isinstance(column, np.ndarray):  # SciPy takes neither float16 nor swapped bytes.
                column = np.asarray(column, value_dtype(name, column.dtype))
            matrix = sparse.csr_array(column)
            matrix.check_format()
        except (ValueError, Unusable) as error:
            raise InputError(f"{gave} an invalid matrix: {error}") from None
        with np.errstate(all="ignore"):
            values = for_kernel(matrix.data, dtype)
            # Casting back finds rounding, and comparing the signs finds integers that wrapped.
            is_exact = values.dtype == matrix.dtype or (
                np.array_equal(values.astype(matrix.dtype), matrix.data, equal_nan=True)
                and np.array_equal(values < 0, matrix.data < 0)
            )
        if not is_exact:
            raise InputError(
                f"{gave} {matrix.dtype} values that the declared {dtype} cannot hold exactly. "
                f"Declare the field as {matrix.dtype.name!r}."
            )
        indices = for_kernel(matrix.indices, matrix.indices.dtype)
        return SparseRows(for_kernel(matrix.indptr, np.int64), indices, values, self._width)


def _checked(field: Field) -> Field:
    """A sparse field, with the dtype in which its values are encoded."""
    try:
        return replace(field, dtype=value_dtype(field.name, np.dtype(field.dtype)).name)
    except TypeError:
        raise Unusable(
            f"declares the sparse field {field.name!r} with the dtype {field.dtype!r}. Give "
            "NumPy's name for its values' type, such as 'float32'."
        ) from None
