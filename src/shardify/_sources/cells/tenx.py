"""Cell Ranger's outputs: `.h5` files, and folders of Matrix Market text."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import h5py
import numpy as np
import pandas as pd
from isal import igzip

from shardify._sources.cells.containers import Container, X
from shardify._sources.cells.elements import is_group, read_values, text_index
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.gzip_file import is_gzipped
from shardify._sources.cells.hdf5 import hdf5_array, open_hdf5
from shardify._sources.cells.matrices import (
    SAMPLE_SPOTS,
    SPOT_VALUES,
    Csr,
    Entries,
    Matrix,
    Scattered,
)

_COLUMNS = {"name": "gene_symbols", "feature_type": "feature_types"}
"""Named as scanpy names them."""

_LINES = 1 << 17

_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}
"""Earlier releases round the last digit unless they are told not to."""


def matrix_groups(root: h5py.File) -> list[str]:
    """`matrix` since Cell Ranger 3. Before that, a group for each genome."""
    return [
        name
        for name in sorted(root)
        if is_group(root[name]) and "barcodes" in root[name] and "indptr" in root[name]
    ]


class TenxFile(Container):
    def __init__(self, root: h5py.File, handle: io.FileIO) -> None:
        names = matrix_groups(root)
        if not names:
            raise Unusable("holds no Cell Ranger matrix. Name its format with --from.")
        self._groups = {name if len(names) > 1 else X: root[name] for name in names}
        self._handle = handle

    def matrices(self) -> list[str]:
        return list(self._groups)

    def matrix(self, key: str) -> Matrix:
        # Genes by cells in CSC is cells by genes in CSR.
        group = self._groups[key]
        parts = (hdf5_array(group[part], self._handle) for part in ("indptr", "indices", "data"))
        return Csr(key, tuple(map(int, read_values(group["shape"])[::-1])), *parts)

    def obs(self, key: str) -> pd.DataFrame:
        return pd.DataFrame(index=text_index(read_values(self._groups[key]["barcodes"]), None))

    def var(self, key: str) -> pd.DataFrame:
        group = self._groups[key]
        if "features" in group:
            features = group["features"]
            ids, nodes = features["id"], {name: features[name] for name in features}
        else:
            ids, nodes = group["genes"], {"name": group["gene_names"]}
        columns = {
            _COLUMNS.get(name, name): read_values(node)
            for name, node in nodes.items()
            if name not in ("id", "_all_tag_keys") and not is_group(node)
        }
        return pd.DataFrame(columns, index=text_index(read_values(ids), None))


class MarketFolder(Container):
    """`matrix.mtx` and the two lists beside it. All three may be gzipped and share a prefix."""

    def __init__(self, path: Path) -> None:
        self._barcodes, self._features = list_names(path)
        for stem, found in (("barcodes", self._barcodes), ("features", self._features)):
            if not found:
                prefix = _prefix(path)
                name = f"{prefix}{'.' if prefix[-1:].isalnum() else ''}{stem}.tsv"
                raise Unusable(
                    f"needs {name} or {name}.gz beside it. shardify reads Cell Ranger's layout: "
                    "matrix.mtx (genes by cells), barcodes.tsv and features.tsv, with one prefix "
                    "or none. Rename or link the files, or save the cells as .h5ad."
                )
        self.files = [path, self._barcodes[0], self._features[0]]

    def matrices(self) -> list[str]:
        return [X]

    def matrix(self, key: str) -> Matrix:
        return Market(self.files[0])

    def obs(self, key: str) -> pd.DataFrame:
        return pd.DataFrame(
            index=text_index([row[0] for row in _agreed_rows(self._barcodes)], None)
        )

    def var(self, key: str) -> pd.DataFrame:
        table = pd.DataFrame(_agreed_rows(self._features))
        ids = text_index(table.pop(0), None)
        names = dict(enumerate(_COLUMNS.values(), 1))
        return table.rename(columns=lambda i: names.get(i, f"column_{i + 1}")).set_axis(ids)


class Market(Scattered):
    """Genes by cells, as lines of text in any order."""

    sequential = True

    def __init__(self, path: Path) -> None:
        self._path = path
        with _open(path) as file:
            kind, (genes, cells, self._stored) = _header(file)
        super().__init__(X, (cells, genes), np.dtype(np.int64 if "integer" in kind else float))

    def nonzeros(self) -> int:
        return self._stored

    def sample(self) -> np.ndarray:
        size = min(self._stored, SAMPLE_SPOTS * SPOT_VALUES)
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
                    f"has {table.shape[1]} numbers on a line, and shardify reads three: gene, cell "
                    "and value. Save one matrix in each file."
                )
            genes, cells, values = (table[column].to_numpy() for column in table)
            if values.dtype != self.dtype:  # pandas turns to uint64 rather than fail.
                raise Unusable("has values above 2^63 - 1. Check how it was written.")
            for places, length in zip((cells, genes), self.shape, strict=True):
                if places.min() < 1 or places.max() > length:
                    raise Unusable(
                        f"is damaged: it has entries outside its {self.shape[1]:,} genes and "
                        f"{self.shape[0]:,} cells. Copy or write it again."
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


@contextmanager
def open_10x(path: Path) -> Iterator[Container]:
    with open_hdf5(path) as root, io.FileIO(str(path)) as handle:
        yield TenxFile(root, handle)


@contextmanager
def open_mtx(path: Path) -> Iterator[Container]:
    yield MarketFolder(path)


def _next_lines(lines: pd.io.parsers.TextFileReader, count: int) -> pd.DataFrame | None:
    try:
        table = lines.get_chunk(count)
    except StopIteration:
        return None
    return table if len(table) else None


def _open(path: Path) -> IO[bytes]:
    """By its content, since browsers unzip a download and keep its name."""
    return igzip.open(path, "rb") if is_gzipped(path) else path.open("rb")


def _header(file: IO[bytes]) -> tuple[str, list[int]]:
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


def list_names(path: Path) -> tuple[list[Path], list[Path]]:
    """The lists of barcodes and the lists of features that belong to an .mtx file."""
    return _beside(path, "barcodes"), _beside(path, "features", "genes")


def _prefix(path: Path) -> str:
    return re.sub(r"(matrix)?(\.mtx)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)


def _beside(path: Path, *stems: str) -> list[Path]:
    prefix = _prefix(path)
    for start in dict.fromkeys((prefix, f"{prefix}_", f"{prefix}.")):
        names = (f"{start}{stem}.tsv{end}" for stem in stems for end in (".gz", ""))
        if found := [file for file in map(path.with_name, names) if file.is_file()]:
            return found
    return []


def _agreed_rows(paths: list[Path]) -> list[list[str]]:
    """The first list. Any others, such as an unpacked copy, must have the same names."""
    rows = _rows(paths[0])
    for other in paths[1:]:
        if [row[0] for row in _rows(other)] != [row[0] for row in rows]:
            raise Unusable(
                f"has both {paths[0].name} and {other.name} beside it, and their first columns "
                "differ. Move away the one that does not belong to it."
            )
    return rows


def _rows(path: Path) -> list[list[str]]:
    from shardify._tables.user_tables import read_lines

    lines = (line for line in read_lines(path) if line.strip())
    return [[cell.strip().strip('"') for cell in line.split("\t")] for line in lines]
