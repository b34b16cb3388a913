"""The one source of cells, whatever holds them."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import warn
from shardify._schema.columns import SparseRows
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Block, Genes, Source, Workspace
from shardify._sources.cells.arrays import native
from shardify._sources.cells.containers import (
    LAYER,
    RAW,
    Container,
    X,
    open_h5ad,
)
from shardify._sources.cells.empty_cells import find_gap
from shardify._sources.cells.faults import Unusable, reading
from shardify._sources.cells.gene_names import gene_ids, gene_symbols, id_column
from shardify._sources.cells.matrices import ByRow, Matrix, Scattered, dense_blocks
from shardify._sources.cells.objects import Live, open_live
from shardify._sources.cells.tenx import MarketFolder, open_10x, open_mtx
from shardify._sources.cells.transpose import Transposer, write_piece
from shardify._sources.cells.zarr_stores import open_zarr

OPENERS = {"h5ad": open_h5ad, "zarr": open_zarr, "10x": open_10x, "mtx": open_mtx}


@dataclass(frozen=True, kw_only=True)
class CellSource(Source):
    """What was decided about an input. All else is read from it when it is asked for.

    Attributes:
        matrix: The key of the matrix that is the field `x`.
        values: `counts` or `other`.
        gene_ids: The var column that the user named, if any.
        columns: The names of the columns of each obsm table that has them.
        warned_of_gap: The user has been told that the matrix lacks the values of some cells.
    """

    title: str
    matrix: str = X
    values: str = "other"
    gene_ids: str | None = None
    layers: Sequence[str] = ()
    obsm: Sequence[str] = ()
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    unstored_layers: Sequence[str] = ()
    unstored_obsm: Sequence[str] = ()
    warned_of_gap: bool = False

    @abstractmethod
    def open(self) -> AbstractContextManager[Container]:
        """Any failure inside it becomes an error that names the input."""

    @property
    def name(self) -> str:
        return self.title

    def fields(self) -> Sequence[Field]:
        with self.open() as container:
            sparse = [
                Field(name, "sparse", matrix.dtype.name, on_request=name != MATRIX)
                for name, matrix in self.sparse(container).items()
            ]
            arrays = {key: container.obsm(key) for key in self.obsm}
        names = {key: tuple(columns) for key, columns in self.columns.items()}
        return sparse + [
            Field(key, "array", a.dtype.name, a.shape[1:], on_request=True, columns=names.get(key))
            for key, a in arrays.items()
        ]

    def obs(self) -> pd.DataFrame:
        with self.open() as container:
            obs, cells = container.obs(self.matrix), container.matrix(self.matrix).shape[0]
            if len(obs) != cells:
                raise Unusable(
                    f"names {len(obs):,} cells, but {self.matrix} has {cells:,}. Write it again."
                )
        return obs

    def genes(self) -> Genes:
        with self.open() as container:
            var = container.var(self.matrix)
            ids = gene_ids(var, column := id_column(var, self.gene_ids))
            columns = {}
            if self.layers and self.matrix == RAW:
                own = container.var(X)
                asked = column if column == self.gene_ids else None
                own_ids = gene_ids(own, id_column(own, asked))
                if not np.array_equal(own_ids, ids):
                    columns = dict.fromkeys(self.layers, own_ids)
            symbols, organism = gene_symbols(var, ids), container.organism()
        return Genes(var, ids, symbols, organism, self.values, self.matrix, columns)

    def nbytes(self) -> int:
        with self.open() as container:
            arrays = [container.obsm(key) for key in self.obsm]
            sparse = sum(8 * matrix.nonzeros() for matrix in self.sparse(container).values())
        return sparse + sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        share = self._share(workspace)
        with self.open() as container:
            transposers = self._transposers(container, workspace)
            streams: dict[str, Iterator[Any]] = {
                name: matrix.rows(start, stop, share)
                if isinstance(matrix, ByRow)
                else transposers[name].rows(start, stop)
                for name, matrix in self.sparse(container).items()
            }
            for key in self.obsm:
                blocks = dense_blocks(container.obsm(key), start, stop, share)
                streams[key] = (native(block, block.dtype.name) for block in blocks)
            yield from _in_step(streams, stop - start)

    def preparations(self, memory: int) -> int:
        with self.open() as container:
            transposers = self._transposers(container, Workspace(memory, Path()))
            return sum(transposer.tasks for transposer in transposers.values())

    def prepare(self, task: int, workspace: Workspace) -> None:
        # Written outside `open`, so that a full disk is not blamed on the input.
        for path, arrays in self._pieces(task, workspace):
            write_piece(path, arrays)

    def report_empty_cells(self, rows: np.ndarray) -> None:
        """Warn if some of these rows, in which reading found no gene, have values elsewhere."""
        if not self.warned_of_gap:
            with self.open() as container:
                gap = find_gap(container, self.matrix, rows)
            if gap:
                warn(gap.warning(self.name))

    def sparse(self, container: Container) -> dict[str, Matrix]:
        """The matrix behind each sparse field."""
        keys = {MATRIX: self.matrix} | {name: LAYER + name for name in self.layers}
        return {name: container.matrix(key) for name, key in keys.items()}

    def _share(self, workspace: Workspace) -> int:
        return workspace.memory // (1 + len(self.layers) + len(self.obsm))

    def _transposers(self, container: Container, workspace: Workspace) -> dict[str, Transposer]:
        return {
            name: Transposer(matrix, self._share(workspace), workspace.scratch / f"field{number}")
            for number, (name, matrix) in enumerate(self.sparse(container).items())
            if isinstance(matrix, Scattered)
        }

    def _pieces(self, task: int, workspace: Workspace) -> Iterator[tuple[Path, list[np.ndarray]]]:
        with self.open() as container:
            for transposer in self._transposers(container, workspace).values():
                if 0 <= task < transposer.tasks:
                    yield from transposer.pieces(task)
                task -= transposer.tasks


@dataclass(frozen=True, kw_only=True)
class CellFile(CellSource):
    path: str
    format: str

    @contextmanager
    def open(self) -> Iterator[Container]:
        with reading(self.path), OPENERS[self.format](Path(self.path)) as container:
            yield container

    def files(self) -> Sequence[Path]:
        path = Path(self.path)
        if self.format == "mtx":
            with reading(self.path):
                return MarketFolder(path).files
        if not path.is_dir():
            return [path]
        used = ["obs", "var", *(f"obsm/{key}" for key in self.obsm)]
        used += ["raw", "raw.X", "raw.var"] if self.matrix == RAW else [self.matrix]
        used += [LAYER + name for name in self.layers]
        return sorted(
            {file for name in used for file in (path / name).rglob("*") if file.is_file()}
        )


@dataclass(frozen=True, kw_only=True)
class CellObject(CellSource):
    """An AnnData object. Even if backed, it may have been edited, so no file vouches for it."""

    live: Live

    @contextmanager
    def open(self) -> Iterator[Container]:
        with reading(self.title), open_live(self.live) as container:
            yield container


def _in_step(streams: dict[str, Iterator[Any]], samples: int) -> Iterator[Block]:
    """Blocks of all fields, cut wherever any field's own block ends.

    A stream moves on only once its block is used up, so it is free to reuse its memory.
    """
    held: dict[str, Any] = {}
    done = dict.fromkeys(streams, 0)
    while samples > 0:
        for name, stream in streams.items():
            if name not in held or done[name] == _length(held[name]):
                held[name], done[name] = next(stream), 0
        count = min(_length(held[name]) - done[name] for name in streams)
        yield {name: _cut(held[name], done[name], done[name] + count) for name in streams}
        done = {name: done[name] + count for name in streams}
        samples -= count


def _length(column: SparseRows | np.ndarray) -> int:
    return len(column.indptr) - 1 if isinstance(column, SparseRows) else len(column)


def _cut(column: SparseRows | np.ndarray, start: int, stop: int) -> SparseRows | np.ndarray:
    if not isinstance(column, SparseRows):
        return column[start:stop]
    indptr = column.indptr[start : stop + 1]
    span = slice(indptr[0], indptr[-1])
    return SparseRows(indptr - indptr[0], column.indices[span], column.values[span], column.width)
