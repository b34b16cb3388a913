"""Cell Ranger's Matrix MtxMatrix layout: `matrix.mtx`, `barcodes.tsv` and `features.tsv`.

All three files may be gzipped, and may share a prefix, as on GEO.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from isal import igzip

from shardify._core.units import counted
from shardify._sources.cells.containers import FileContainer, X, text_index
from shardify._sources.cells.matrices import (
    SAMPLE_SLICES,
    SLICE_VALUES,
    Entries,
    Matrix,
    ScatteredMatrix,
)
from shardify._sources.hdf5.gzip_file import is_gzipped
from shardify._sources.read_errors import Unusable

_LINES = 1 << 17

_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}
"""Earlier releases of pandas round the last digit unless they are told not to."""


class MtxFiles(FileContainer):
    """An .mtx file, with the lists of barcodes and of features beside it."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path = path
        self._barcodes, self._features = _required_lists(path)

    @staticmethod
    def side_files(path: Path) -> list[Path]:
        return _beside(path, "barcodes") + _beside(path, "features", "genes")

    @staticmethod
    def is_stray(path: Path) -> bool:
        """With neither list, the file is in some other layout, such as Velocyto's."""
        return not MtxFiles.side_files(path)

    @staticmethod
    def name_parts(path: Path) -> tuple[str, ...]:
        """A plain `matrix.mtx` goes by its folder's name."""
        return path.parts[1:-1] if path.name.startswith("matrix.") else path.parts[1:]

    @staticmethod
    def files(path: Path, keys: Sequence[str]) -> list[Path]:
        return [path, *(copies[0] for copies in _required_lists(path))]

    def matrix(self, key: str) -> Matrix:
        return MtxMatrix(self._path)

    def obs(self, key: str) -> pd.DataFrame:
        return pd.DataFrame(index=text_index([row[0] for row in _agreed_rows(self._barcodes)]))

    def var(self, key: str) -> pd.DataFrame:
        table = pd.DataFrame(_agreed_rows(self._features))
        ids = text_index(table.pop(0))
        names = {1: "gene_symbols", 2: "feature_types"}  # As scanpy names them.
        return table.rename(columns=lambda i: names.get(i, f"column_{i + 1}")).set_axis(ids)


class MtxMatrix(ScatteredMatrix):
    """The text of an .mtx file: a line `gene cell value` for each entry, in any order."""

    sequential = True

    def __init__(self, path: Path) -> None:
        self._path = path
        with _open(path) as file:
            kind, (genes, cells, self._stored) = _header(file)
        super().__init__(X, (cells, genes), np.dtype(np.int64 if "integer" in kind else float))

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
            types = {0: np.int64, 1: np.int64, 2: self.dtype}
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
            if table.shape[1] != 3:
                raise Unusable(
                    f"has {counted(table.shape[1], 'number')} on a line, and shardify reads three: "
                    "gene, cell and value. Save one matrix in each file."
                )
            genes, cells, values = (table[column].to_numpy() for column in table)
            if values.dtype != self.dtype:  # pandas turns to uint64 rather than fail.
                raise Unusable("has values above 2^63 - 1. Check how it was written.")
            for numbers, length in zip((cells, genes), self.shape, strict=True):
                if numbers.min() < 1 or numbers.max() > length:
                    raise Unusable(
                        f"is damaged: it has entries outside its {counted(self.shape[1], 'gene')} "
                        f"and {counted(self.shape[0], 'cell')}. Copy or write it again."
                    )
            span = slice(done, done + len(table))
            out.rows[span], out.columns[span], out.values[span] = cells - 1, genes - 1, values
            done += len(table)
        return out

    def _miscounted(self, than: str) -> Unusable:
        return Unusable(
            f"is damaged: it has {than} entries than the {self._stored:,} that its header "
            "states. Copy or write it again."
        )


def _next_lines(lines: pd.io.parsers.TextFileReader, count: int) -> pd.DataFrame | None:
    try:
        table = lines.get_chunk(count)
    except StopIteration:
        return None
    return table if len(table) else None


def _open(path: Path) -> IO[bytes]:
    """Open a file, gzipped or not. Its name may be wrong: browsers unzip and keep `.gz`."""
    return igzip.open(path, "rb") if is_gzipped(path) else path.open("rb")


def _header(file: IO[bytes]) -> tuple[str, list[int]]:
    """Read the header. Return the values' type, and the numbers of genes, cells and entries."""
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


def _required_lists(path: Path) -> tuple[list[Path], list[Path]]:
    """Every copy of an .mtx file's list of barcodes, and of its list of features."""
    lists = _beside(path, "barcodes"), _beside(path, "features", "genes")
    for stem, copies in zip(("barcodes", "features"), lists, strict=True):
        if not copies:
            prefix = _prefix(path)
            name = f"{prefix}{'.' if prefix[-1:].isalnum() else ''}{stem}.tsv"
            raise Unusable(
                f"needs {name} or {name}.gz beside it. shardify reads Cell Ranger's layout: "
                "matrix.mtx (genes by cells), barcodes.tsv and features.tsv, with one prefix "
                "or none. Rename or link the files, or save the cells as .h5ad."
            )
    return lists


def _prefix(path: Path) -> str:
    return re.sub(r"(matrix)?(\.mtx)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)


def _beside(path: Path, *stems: str) -> list[Path]:
    """The files `PREFIX + stem + .tsv`, gzipped or not, that have the .mtx file's prefix."""
    prefix = _prefix(path)
    for start in dict.fromkeys((prefix, f"{prefix}_", f"{prefix}.")):
        names = (f"{start}{stem}.tsv{end}" for stem in stems for end in (".gz", ""))
        if found := [file for file in map(path.with_name, names) if file.is_file()]:
            return found
    return []


def _agreed_rows(paths: list[Path]) -> list[list[str]]:
    """The rows of the first file. Other copies of the list must have the same first column."""
    rows = _rows(paths[0])
    for other in paths[1:]:
        if [row[0] for row in _rows(other)] != [row[0] for row in rows]:
            raise Unusable(
                f"has both {paths[0].name} and {other.name} beside it, and their first columns "
                "differ. Move away the one that does not belong to it."
            )
    return rows


def _rows(path: Path) -> list[list[str]]:
    from shardify._tables.text import read_lines

    lines = (line for line in read_lines(path) if line.strip())
    return [[cell.strip().strip('"') for cell in line.split("\t")] for line in lines]
