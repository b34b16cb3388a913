"""The `Source` for every format of cells.

It holds only the decisions that `survey.py` made about an input, such as which matrix to take.
Everything else is read when it is asked for, through the format's `Container`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import warn
from shardify._core.units import counted
from shardify._core.urls import as_path
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import MATRIX, Field
from shardify._sources import archives
from shardify._sources.base import Block, Genes, Source, Workspace
from shardify._sources.cells.arrays import dense_blocks, for_kernel
from shardify._sources.cells.containers import LAYER, NO_MATRIX, RAW, Container, X
from shardify._sources.cells.formats.anndata_object import AnnDataObject, LiveAnnData
from shardify._sources.cells.gene_names import gene_ids, gene_symbols, id_column
from shardify._sources.cells.matrices import Matrix, RowMatrix, ScatteredMatrix
from shardify._sources.cells.matrix_choice import find_lost_cells
from shardify._sources.cells.modalities import Modality
from shardify._sources.cells.transpose import Transposer, write_piece
from shardify._sources.read_errors import Unusable, reading
from shardify._sources.registry import CELL_FORMATS

_BlockColumn = SparseRows | Arrays | np.ndarray


@dataclass(frozen=True, kw_only=True)
class CellSource(Source):
    """An input of cells. A subclass says how to open it.

    Attributes:
        title: The source's name.
        matrix: The key of the matrix that becomes the field `x`, or `NO_MATRIX`.
        values: Whether that matrix holds `counts` or `other` values.
        gene_ids: The var column that `--gene-ids` names.
        cells_in: The value of `--cells-in`.
        layers, obsm: The entries to store as further fields.
        modality: The modality that has the matrix, if the input has modalities.
        modalities: The others to store as fields, each with the key of its matrix.
        columns: The column names of each of those, and of each obsm table that has them.
        unstored_layers, unstored_obsm: The input's other entries, which the summary lists.
        warned_of_gap: The user has been told that the matrix lacks the values of some cells.
    """

    title: str
    matrix: str = X
    values: str = "other"
    gene_ids: str | None = None
    cells_in: str | None = None
    layers: Sequence[str] = ()
    obsm: Sequence[str] = ()
    modality: str | None = None
    modalities: Mapping[str, str] = field(default_factory=dict, hash=False)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    unstored_layers: Sequence[str] = ()
    unstored_obsm: Sequence[str] = ()
    warned_of_gap: bool = False

    @abstractmethod
    def container(self, stack: ExitStack) -> Container:
        """Open the input. `stack` closes it."""

    @contextmanager
    def open(self) -> Iterator[Container]:
        """Any failure inside the block becomes an error that names the input."""
        with reading(getattr(self, "path", self.title)), ExitStack() as stack:
            container = self.container(stack)
            if self.modality:
                container.select(self.modality)
            yield container

    @property
    def name(self) -> str:
        return self.title

    def fields(self) -> Sequence[Field]:
        with self.open() as container:
            sparse = [
                Field(name, "sparse", matrix.dtype.name, on_request=name != MATRIX)
                for name, matrix in self.sparse_matrices(container).items()
            ]
            arrays = {key: container.obsm(key) for key in self.obsm}
            modalities = self._modalities(container)
        names = {key: tuple(columns) for key, columns in self.columns.items()}
        # Where there is no matrix, the obsm entries are what a loader delivers by default.
        obsm = [
            Field(
                k, "array", a.dtype.name, a.shape[1:], on_request=bool(sparse), columns=names.get(k)
            )
            for k, a in arrays.items()
        ]
        return sparse + obsm + [one.field(name, names[name]) for name, one in modalities.items()]

    def obs(self) -> pd.DataFrame:
        with self.open() as container:
            obs = container.obs(self.matrix)
            self._check_obs_length(container, len(obs))
        return obs

    def obs_blocks(self) -> Iterator[pd.DataFrame]:
        with self.open() as container:
            rows = 0
            for block in container.obs_blocks(self.matrix):
                rows += len(block)
                yield block
            self._check_obs_length(container, rows)

    def _check_obs_length(self, container: Container, rows: int) -> None:
        if rows != (cells := container.matrix(self.matrix).shape[0]):
            raise Unusable(
                f"names {counted(rows, 'cell')}, but {self.matrix} has {cells:,}. Write it again."
            )

    def genes(self) -> Genes | None:
        if self.matrix == NO_MATRIX:
            return None
        with self.open() as container:
            var = container.var(self.matrix)
            ids = gene_ids(var, column := id_column(var, self.gene_ids))
            columns = {}
            if self.layers and self.matrix == RAW:  # Layers have the genes of X, not of raw.X.
                x_var = container.var(X)
                asked = column if column == self.gene_ids else None
                x_ids = gene_ids(x_var, id_column(x_var, asked))
                if not np.array_equal(x_ids, ids):
                    columns = dict.fromkeys(self.layers, x_ids)
            symbols, organism = gene_symbols(var, ids), container.organism()
        return Genes(var, ids, symbols, organism, self.values, self.matrix, columns)

    def nbytes(self) -> int:
        with self.open() as container:
            arrays = [container.obsm(key) for key in self.obsm]
            sparse = sum(8 * m.nonzeros() for m in self.sparse_matrices(container).values())
            sparse += sum(one.nbytes() for one in self._modalities(container).values())
        return sparse + sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        memory = self._memory_per_field(workspace)
        with self.open() as container:
            transposers = self._transposers(container, workspace)
            streams: dict[str, Iterator[Any]] = {
                name: matrix.wanted_rows(start, stop, memory, workspace.wanted)
                if isinstance(matrix, RowMatrix)
                else transposers[name].rows(start, stop)
                for name, matrix in self._matrices(container).items()
            }
            for name, modality in self._modalities(container).items():
                streams[name] = modality.arrays(streams[name], start, memory)
            for key in self.obsm:
                blocks = dense_blocks(container.obsm(key), start, stop, memory)
                streams[key] = (for_kernel(block, block.dtype.name) for block in blocks)
            yield from _aligned_blocks(streams, stop - start)

    def preparations(self, memory: int) -> int:
        with self.open() as container:
            transposers = self._transposers(container, Workspace(memory, Path()))
            return sum(transposer.tasks for transposer in transposers.values())

    def prepare(self, task: int, workspace: Workspace) -> None:
        # Pieces are written outside `open`, so that a full disk is not blamed on the input.
        for path, arrays in self._pieces(task, workspace):
            write_piece(path, arrays)

    def report_empty_cells(self, rows: np.ndarray) -> None:
        """Warn if some of these rows, which were read as empty, have values in another matrix."""
        if not self.warned_of_gap and self.matrix != NO_MATRIX:
            with self.open() as container:
                lost = find_lost_cells(container, self.matrix, rows)
            if lost:
                warn(lost.warning(self.name))

    def sparse_matrices(self, container: Container) -> dict[str, Matrix]:
        """The matrix of each sparse field, by the field's name."""
        keys = {MATRIX: self.matrix} | {name: LAYER + name for name in self.layers}
        return {name: container.matrix(key) for name, key in keys.items() if key != NO_MATRIX}

    def _modalities(self, container: Container) -> dict[str, Modality]:
        return {name: container.modality(name, key) for name, key in self.modalities.items()}

    def _matrices(self, container: Container) -> dict[str, Matrix]:
        """The matrix of each sparse field and of each modality."""
        modalities = self._modalities(container).items()
        return self.sparse_matrices(container) | {name: one.matrix for name, one in modalities}

    def _memory_per_field(self, workspace: Workspace) -> int:
        return workspace.memory // (1 + len(self.layers) + len(self.obsm) + len(self.modalities))

    def _transposers(self, container: Container, workspace: Workspace) -> dict[str, Transposer]:
        memory = self._memory_per_field(workspace)
        return {
            name: Transposer(matrix, memory, workspace.scratch / f"field{number}")
            for number, (name, matrix) in enumerate(self._matrices(container).items())
            if isinstance(matrix, ScatteredMatrix)
        }

    def _pieces(self, task: int, workspace: Workspace) -> Iterator[tuple[Path, list[np.ndarray]]]:
        """The source's tasks are those of its first transposer, then of its second, and so on."""
        with self.open() as container:
            for transposer in self._transposers(container, workspace).values():
                if 0 <= task < transposer.tasks:
                    yield from transposer.pieces(task)
                task -= transposer.tasks


@dataclass(frozen=True, kw_only=True)
class CellFile(CellSource):
    """A file or a store. `format` is the name of its `CellFormat` in the registry.

    A member of an archive is unpacked under `tmp`.
    """

    path: str
    format: str
    tmp: str | None = None

    def container(self, stack: ExitStack) -> Container:
        path = stack.enter_context(archives.local_copy(as_path(self.path), self.tmp))
        container = CELL_FORMATS[self.format].reader(path, stack)
        container.cells_in = self.cells_in
        return container

    def files(self) -> Sequence[Path]:
        if archive := archives.archive_of(as_path(self.path)):
            return [archive]
        with reading(self.path):
            return CELL_FORMATS[self.format].reader.files(as_path(self.path), self._keys_in_use())

    def linked_files(self) -> list[str]:
        """The other files to which links inside the input lead."""
        path, reader = as_path(self.path), CELL_FORMATS[self.format].reader
        return reader.linked_files(path, self._keys_in_use()) if path.exists() else []

    def _keys_in_use(self) -> list[str]:
        layers, obsm = (LAYER + name for name in self.layers), (f"obsm/{k}" for k in self.obsm)
        return ["obs", "var", self.matrix or "obs", *layers, *obsm]


@dataclass(frozen=True, kw_only=True)
class CellObject(CellSource):
    """An AnnData object. It has no `files()`, since even a backed one may have been edited."""

    live: LiveAnnData

    def container(self, stack: ExitStack) -> Container:
        return AnnDataObject(self.live, stack)


def _aligned_blocks(streams: dict[str, Iterator[Any]], samples: int) -> Iterator[Block]:
    """Join the fields' streams into blocks. A block ends wherever any stream's own block does.

    A stream is advanced only once its block is used up, so it may reuse that block's memory.
    """
    current: dict[str, Any] = {}
    used = dict.fromkeys(streams, 0)
    while samples > 0:
        for name, stream in streams.items():
            if name not in current or used[name] == _length(current[name]):
                current[name], used[name] = next(stream), 0
        count = min(_length(current[name]) - used[name] for name in streams)
        yield {name: _slice(current[name], used[name], used[name] + count) for name in streams}
        used = {name: used[name] + count for name in streams}
        samples -= count


def _length(column: _BlockColumn) -> int:
    if isinstance(column, Arrays):
        return len(column.starts)
    return len(column.indptr) - 1 if isinstance(column, SparseRows) else len(column)


def _slice(column: _BlockColumn, start: int, stop: int) -> _BlockColumn:
    if isinstance(column, Arrays):
        return column._replace(starts=column.starts[start:stop], shapes=column.shapes[start:stop])
    return column.cut(slice(start, stop)) if isinstance(column, SparseRows) else column[start:stop]
