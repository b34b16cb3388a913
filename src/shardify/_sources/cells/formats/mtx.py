"""Matrix Market files, as Cell Ranger, STARsolo, bustools, alevin-fry and Parse write them.

`mtx_lists.py` finds the names of the cells and of the genes. Spliced, unspliced and ambiguous
counts become layers, whether they are several files, three columns or three blocks of genes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
from isal import igzip

from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sources.cells.containers import LAYER, FileContainer, X
from shardify._sources.cells.formats import mtx_lists, orientation
from shardify._sources.cells.formats.chained_matrix import SummedMatrix
from shardify._sources.cells.matrices import (
    SAMPLE_SLICES,
    SLICE_VALUES,
    Entries,
    Matrix,
    ScatteredMatrix,
)
from shardify._sources.read_errors import Unusable

_LINES = 1 << 17

_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}
"""Earlier releases of pandas round the last digit unless they are told not to."""


_SPLICING = ("spliced", "unspliced", "ambiguous")
_KINDS_BESIDE = {
    "spliced": _SPLICING[1:],
    "mature": ("nascent", "ambiguous", "cell", "nucleus", "total"),  # From kb's nac workflow.
}
"""By a word in a matrix's name, the words in the names of the files that are its layers."""
_FIRST_KIND = re.compile(r"(?<!un)spliced|(?<=\.)mature(?=\.mtx)")


class _MtxPart(NamedTuple):
    """Where a matrix's values are.

    Attributes:
        column: Their place on each line, from 0.
        thirds: For a file that has every gene three times, which of those are added up.
        added: Further files, whose values are added.
    """

    path: Path
    column: int = 2
    thirds: tuple[int, ...] = ()
    added: tuple[Path, ...] = ()


class MtxFiles(FileContainer):
    """An .mtx file, with the lists of cells and of genes beside it."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._lists = path, mtx_lists.required_lists(path)

    @staticmethod
    def side_files(path: Path) -> list[Path]:
        cells, genes = mtx_lists.find_lists(path)
        return [*cells, *genes, *_splicing_files(path).values()]

    @staticmethod
    def is_stray(path: Path) -> bool:
        """Beside Cell Ranger's layout, any other is a further output of the same cells."""
        return not any(mtx_lists.cell_ranger_lists(path))

    @staticmethod
    def name_parts(path: Path) -> tuple[str, ...]:
        """A plain `matrix.mtx` goes by its folder's name."""
        return path.parts[1:-1] if path.name.startswith("matrix.") else path.parts[1:]

    @staticmethod
    def files(path: Path, keys: Sequence[str]) -> list[Path]:
        lists = mtx_lists.required_lists(path)
        return [path, *(copies[0] for copies in lists), *_splicing_files(path).values()]

    def notes(self) -> list[str]:
        notes = [orientation.statement(*self._orientation)]
        if len(self._parts) > 1:
            main, kinds = self._parts[X], self.matrices()[1].removeprefix(LAYER)
            kinds += " and ambiguous" if main.thirds or main.added else ""
            notes.append(f"In {{}}, X holds the {kinds} counts. Each kind is also a layer.")
        if apart := [k for k in _splicing_files(self._path) if LAYER + k not in self._parts]:
            notes.append(f"The {' and '.join(apart)} counts of {{}} name other cells: left out.")
        return notes

    def matrices(self) -> list[str]:
        return list(self._parts)

    def matrix(self, key: str) -> Matrix:
        part, in_rows = self._parts[key], self._orientation[0] == "rows"
        terms = [
            MtxMatrix(key, p, cells_in_rows=in_rows) for p in (part, *map(_MtxPart, part.added))
        ]
        return SummedMatrix(key, terms) if part.added else terms[0]

    def obs(self, key: str) -> pd.DataFrame:
        cells = mtx_lists.read_cells(self._lists.cells)
        if len(cells) != (expected := self.matrix(X).shape[0]):
            raise _wrong_length(counted(expected, "cell"), self._lists.cells[0], len(cells))
        return cells

    def var(self, key: str) -> pd.DataFrame:
        return self._genes[: len(self._genes) // 3] if self._parts[X].thirds else self._genes

    @cached_property
    def _genes(self) -> pd.DataFrame:
        return mtx_lists.read_genes(self._lists.genes)

    @cached_property
    def _parts(self) -> dict[str, _MtxPart]:
        path = self._path
        layers = {
            name: _MtxPart(file)
            for name, file in _splicing_files(path).items()
            if mtx_lists.find_lists(file) == self._lists
        }
        main = _MtxPart(path)
        if layers and (kind := _FIRST_KIND.search(path.name)):
            layers = {kind[0]: main} | layers
            # kb calls a read ambiguous if it lies within one exon, as most reads do.
            if kind[0] == "mature" and "ambiguous" in layers:
                main = _MtxPart(path, added=(layers["ambiguous"].path,))
        elif _numbers_on_a_line(path) == 5:
            layers = {name: _MtxPart(path, 2 + i) for i, name in enumerate(_SPLICING)}
        elif "quants_mat" in path.name and _is_usa_mode(self._genes.index):
            layers = {name: _MtxPart(path, thirds=(i,)) for i, name in enumerate(_SPLICING)}
            main = _MtxPart(path, thirds=(0, 2))
        return {X: main} | {LAYER + name: part for name, part in layers.items()}

    @cached_property
    def _orientation(self) -> tuple[str, str]:
        """Where the cells are, and how that is known. The list of genes is the shorter to read."""
        with _open(self._path) as file:
            _, (rows, columns, _) = _header(file)
        genes, usual = len(self._genes), mtx_lists.usual_orientation(self._lists)
        if genes not in (rows, columns):
            raise _wrong_length(
                f"{rows:,} rows and {columns:,} columns", self._lists.genes[0], genes
            )
        if rows != columns:
            found = "columns" if genes == rows else "rows"
            if self.cells_in not in (None, found):
                raise Unusable(
                    f"has {rows:,} rows and {columns:,} columns, and {self._lists.genes[0].name} "
                    f"names {counted(genes, 'gene')}, so its cells are its {found}. Leave out "
                    "--cells-in."
                )
            return found, "judging by the lengths of the lists"
        if self.cells_in:
            return self.cells_in, "as --cells-in says"
        if usual is None:
            raise Unusable(
                f"has {rows:,} rows and as many columns, so the lengths of its lists do not show "
                f"which are its cells. {orientation.FLAGS}"
            )
        return usual, "judging by the names of the files (--cells-in overrides that)"


class MtxMatrix(ScatteredMatrix):
    """The text of an .mtx file: a line `row column value` for each entry, in any order."""

    sequential = True

    def __init__(self, name: str, part: _MtxPart, *, cells_in_rows: bool) -> None:
        self._path, self._part = part.path, part
        self._axes = (0, 1) if cells_in_rows else (1, 0)
        with _open(part.path) as file:
            kind, (*sizes, self._stored) = _header(file)
        cells, genes = self._sizes = [sizes[axis] for axis in self._axes]
        shape = cells, genes // 3 if part.thirds else genes
        super().__init__(name, shape, np.dtype(np.int64 if "integer" in kind else float))

    def nonzeros(self) -> int:
        return self._stored

    def sample(self) -> np.ndarray:
        size = min(self._stored, SAMPLE_SLICES * SLICE_VALUES)
        return np.concatenate([np.empty(0), *(e.values for e in self.entries(0, size, _LINES))])

    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        with _open(self._path) as file:
            _header(file)
            if not self._stored:
                if any(line.strip() for line in file):
                    raise self._miscounted("more")
                return
            types = {0: np.int64, 1: np.int64} | dict.fromkeys((2, 3, 4), self.dtype)
            lines = pd.read_csv(
                file,
                sep=r"\s+",
                header=None,
                dtype=types,
                iterator=True,
                keep_default_na=False,
                na_values={2: ["nan", "NaN", "NA"]},
                **_EXACT,
            )
            with lines:
                for first in range(start, stop, size):
                    entries = self._parse(lines, min(size, stop - first))
                    if first + size >= self._stored == stop and _next_lines(lines, 1) is not None:
                        raise self._miscounted("more")
                    yield entries

    def _parse(self, lines: pd.io.parsers.TextFileReader, count: int) -> Entries:
        out = Entries(*(np.empty(count, dtype) for dtype in (np.int32, np.int32, self.dtype)))
        done = 0
        while done < count:
            table = _next_lines(lines, min(_LINES, count - done))
            if table is None:
                raise self._miscounted("fewer")
            if table.shape[1] not in (3, 5):
                raise Unusable(
                    f"has {counted(table.shape[1], 'number')} on a line, and shardify reads three: "
                    "row, column and value. Save one matrix in each file."
                )
            cells, genes, values = (table[i].to_numpy() for i in (*self._axes, self._part.column))
            if values.dtype != self.dtype:  # pandas turns to uint64 rather than fail.
                raise Unusable("has values above 2^63 - 1. Check how it was written.")
            for numbers, length in zip((cells, genes), self._sizes, strict=True):
                if numbers.min() < 1 or numbers.max() > length:
                    raise Unusable(
                        f"is damaged: it has entries outside its {counted(self.shape[1], 'gene')} "
                        f"and {counted(self.shape[0], 'cell')}. Copy or write it again."
                    )
            if self._part.thirds:
                third, genes = np.divmod(genes - 1, self.shape[1])
                genes, values = genes + 1, np.where(np.isin(third, self._part.thirds), values, 0)
            span = slice(done, done + len(table))
            out.rows[span], out.columns[span], out.values[span] = cells - 1, genes - 1, values
            done += len(table)
        return out

    def _miscounted(self, than: str) -> Unusable:
        return Unusable(
            f"is damaged: it has {than} entries than the {self._stored:,} that its header "
            "states. Copy or write it again."
        )


def _wrong_length(size: str, names: Path, length: int) -> Unusable:
    return Unusable(
        f"has {size}, but {names.name} has {counted(length, 'name')}. Remove any title or header "
        "from that list, or use the list that belongs to this matrix."
    )


def _next_lines(lines: pd.io.parsers.TextFileReader, count: int) -> pd.DataFrame | None:
    try:
        table = lines.get_chunk(count)
    except StopIteration:
        return None
    return table if len(table) else None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, gzipped or not. Its name may be wrong: browsers unzip and keep `.gz`."""
    with path.open("rb") as file:
        yield igzip.open(file, "rb") if file.peek(2)[:2] == b"\x1f\x8b" else file


def _header(file: IO[bytes]) -> tuple[str, list[int]]:
    """Read the header. Return the values' type, and the numbers of rows, columns and entries."""
    banner = file.readline(1024).decode("utf-8-sig", "replace").lower().split()
    if (
        banner[:3] != ["%%matrixmarket", "matrix", "coordinate"]
        or banner[4:] != ["general"]
        or banner[3] not in ("integer", "unsigned-integer", "real", "double")
    ):
        raise Unusable(
            "does not start with '%%MatrixMarket matrix coordinate integer general' (or 'real'). "
            "Save it as a general sparse matrix of numbers."
        )
    sizes = next((line for line in file if line.strip() and not line.startswith(b"%")), b"").split()
    if len(sizes) != 3 or not all(size.isdigit() for size in sizes):
        raise Unusable("is damaged: its header does not give genes, cells and entries.")
    return banner[3], [int(size) for size in sizes]


def _numbers_on_a_line(path: Path) -> int:
    with _open(path) as file:
        _header(file)
        return len(next((line for line in file if line.strip()), b"").split())


def _splicing_files(path: Path) -> dict[str, Path]:
    """The matrices of the other kinds beside a spliced or a mature one, by kind."""
    if not (first := _FIRST_KIND.search(path.name)) or any(mtx_lists.cell_ranger_lists(path)):
        return {}
    kinds = _KINDS_BESIDE[first[0]]
    files = {kind: path.with_name(_FIRST_KIND.sub(kind, path.name)) for kind in kinds}
    return {kind: file for kind, file in files.items() if file.is_file()}


def _is_usa_mode(genes: pd.Index) -> bool:
    """Whether alevin-fry has listed every gene, then each again with `-U`, then each with `-A`."""
    first = genes[: len(genes) // 3]
    return len(first) > 0 and list(genes) == [g + end for end in ("", "-U", "-A") for g in first]
