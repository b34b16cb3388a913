"""The screen as `screen.py` writes it, and the same cells as one parquet file or one h5ad file."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from anndata.io import write_elem

from benchmark.child import check_call
from benchmark.workspace import made

DEPTH = 60
_NAMES = "BARCODE_SUB_LIB_ID"
_FIRST_GENE_TOKEN = 3


@dataclass(frozen=True)
class Screens:
    """Each method returns an input of so many cells, which it makes in `root` if need be."""

    root: Path
    script: Path

    def many_files(self, cells: int) -> Path:
        def write(path: Path) -> None:
            command = [sys.executable, self.script, path, str(cells), "--depth", str(DEPTH)]
            check_call(command, self.script.name)

        return made(self.root / f"screen-{cells}", write)

    def one_parquet(self, cells: int) -> Path:
        return self._joined(f"one-parquet-{cells}", cells, _write_parquet)

    def one_h5ad(self, cells: int) -> Path:
        return self._joined(f"one-{cells}.h5ad", cells, _write_h5ad)

    def _joined(self, name: str, cells: int, write: Callable[[Path, Path], None]) -> Path:
        return made(self.root / name, lambda path: write(self.many_files(cells), path))


def _files(screen: Path) -> list[Path]:
    return sorted((screen / "data").iterdir())


def _write_parquet(screen: Path, path: Path) -> None:
    """Each file becomes a row group."""
    shutil.copytree(screen / "metadata", path / "metadata")
    with pq.ParquetWriter(path / "cells.parquet", pq.read_schema(_files(screen)[0])) as writer:
        for file in _files(screen):
            writer.write_table(pq.read_table(file))


def _write_h5ad(screen: Path, path: Path) -> None:
    var = pd.read_parquet(screen / "metadata/gene_metadata.parquet").set_index("ensembl_id")
    columns = pq.read_schema(_files(screen)[0]).names[2:]
    read = partial(pq.read_table, columns=columns, read_dictionary=set(columns) - {_NAMES})
    obs = pa.concat_tables(map(read, _files(screen))).to_pandas().set_index(_NAMES)
    with h5py.File(path, "w") as file:
        write_elem(file, "obs", obs)
        write_elem(file, "var", var[["gene_symbol"]])
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (len(obs), len(var))})
        growing = partial(matrix.create_dataset, shape=0, maxshape=(None,), chunks=1 << 18)
        indices, data = growing("indices", dtype="i4"), growing("data", dtype="f4")
        lengths = [np.zeros(1, np.int64)]
        for table in (
            pq.read_table(one, columns=["genes", "expressions"]) for one in _files(screen)
        ):
            tokens, counts = (column.combine_chunks() for column in table.columns)
            genes = tokens.flatten().to_numpy() - _FIRST_GENE_TOKEN  # The marker becomes negative.
            lengths.append(tokens.value_lengths().to_numpy() - 1)
            for dataset, values in ((indices, genes), (data, counts.flatten().to_numpy())):
                start = len(dataset)
                dataset.resize((start + np.count_nonzero(genes >= 0),))
                dataset[start:] = values[genes >= 0]
        matrix["indptr"] = np.concatenate(lengths).cumsum()
