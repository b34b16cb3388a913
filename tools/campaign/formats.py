"""Whole conversions of damaged inputs, in each published format other than h5ad."""

import gzip
import io
import random
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from builders import make_adata, run_cli

from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import open_shards

_CELLS = make_adata((9, 5))
_CELLS.obs_names = ["".join(row) for row in np.random.default_rng(0).choice([*"ACGT"], (14, 16))]


def _parquet(folder: Path) -> Path:
    """Tahoe-100M's layout, in which every cell starts with a marker."""
    genes = {"ensembl_id": list(_CELLS.var_names), "token_id": np.arange(_CELLS.n_vars) + 3}
    cells = {
        "genes": [[1, *(row.indices + 3).tolist()] for row in _CELLS.X],
        "expressions": [[-2.0, *row.data.tolist()] for row in _CELLS.X],
        "BARCODE_SUB_LIB_ID": list(_CELLS.obs_names),
    }
    for name, table in (("metadata/gene_metadata", genes), ("data/train-0", cells)):
        (path := folder / f"{name}.parquet").parent.mkdir()
        pq.write_table(pa.table(table), path, row_group_size=10)
    return folder


def _soma(folder: Path) -> Path:
    import tiledbsoma.io

    tiledbsoma.io.from_anndata(str(folder / "cells"), _CELLS, "RNA")
    return folder / "cells"


def _loom(folder: Path) -> Path:
    import loompy

    names = {"Gene": _CELLS.var_names.to_numpy()}, {"CellID": _CELLS.obs_names.to_numpy()}
    loompy.create(str(folder / "cells.loom"), _CELLS.X.toarray().T, *names)
    return folder / "cells.loom"


def _h5mu(folder: Path) -> Path:
    import mudata

    proteins = _CELLS[:10, :4].copy()
    proteins.var_names = ["CD3", "CD4", "CD8", "CD19"]
    mudata.MuData({"rna": _CELLS.copy(), "prot": proteins}).write(folder / "cells.h5mu")
    return folder / "cells.h5mu"


def _count_table(name: str, folder: Path) -> Path:
    _CELLS.to_df().T.astype(int).to_csv(folder / name)
    return folder / name


def _mtx_files(transposed: bool) -> list[bytes]:
    """The content of a matrix, of its list of cells, and of its list of genes."""
    scipy.io.mmwrite(matrix := io.BytesIO(), (_CELLS.X.T if transposed else _CELLS.X).astype(int))
    lists = ("\n".join([*names, ""]).encode() for names in (_CELLS.obs_names, _CELLS.var_names))
    return [matrix.getvalue(), *lists]


def _alevin(folder: Path) -> Path:
    for end, content in zip((".mtx", "_rows.txt", "_cols.txt"), _mtx_files(False), strict=True):
        (folder / f"quants_mat{end}").write_bytes(content)
    return folder


def _archive(kind: str, folder: Path) -> Path:
    """As from GEO: gzipped members, whose names start with that of their sample."""
    (members := folder / "members").mkdir()
    names = "matrix.mtx", "barcodes.tsv", "features.tsv"
    for name, content in zip(names, _mtx_files(True), strict=True):
        (members / f"GSM1_{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    archive = shutil.make_archive(str(folder / "GSE1_RAW"), kind, members)
    shutil.rmtree(members)
    return Path(archive)


class _InputKind(NamedTuple):
    """A kind of input.

    Attributes:
        write: Writes one into an empty folder, and returns the path to convert.
        shows: The faults that must never change the cells unnoticed. A flip shows only where there
            is a checksum, and plain text that is cut short can be a whole, smaller file.
    """

    write: Callable[[Path], Path]
    shows: tuple[str, ...]


_KINDS = {
    "parquet inputs": _InputKind(_parquet, ("cut",)),
    "SOMA inputs": _InputKind(_soma, ("cut",)),
    "loom inputs": _InputKind(_loom, ("cut",)),
    "h5mu inputs": _InputKind(_h5mu, ("cut",)),
    "count tables": _InputKind(partial(_count_table, "counts.csv"), ()),
    "gzipped count tables": _InputKind(partial(_count_table, "counts.csv.gz"), ("cut", "flip")),
    "alevin-fry outputs": _InputKind(_alevin, ()),
    "tar archives": _InputKind(partial(_archive, "tar"), ("cut", "flip")),
    "zip archives": _InputKind(partial(_archive, "zip"), ("cut", "flip")),
}


class _Trials:
    """The trials of one kind. The libraries start threads, so only the child imports them."""

    def __init__(self, folder: Path, kind: _InputKind) -> None:
        self._folder, self._kind = folder, kind
        self._whole, self._input = folder / "whole", Path()

    def setup(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._whole.mkdir(parents=True)
        self._input = self._kind.write(self._whole).relative_to(self._whole)
        ran = run_cli(self._whole / self._input, self._folder / "out", "--no-label", "--jobs", 1)
        assert ran.status == 0 and _has_the_cells(self._folder / "out"), ran.err

    def run(self, number: int, rng: random.Random) -> tuple[str, str]:
        # A new path each time, since a library may cache what it has read.
        work = self._folder / str(number)
        copy, out = shutil.copytree(self._whole, work / "damaged"), work / "out"
        files = sorted(path for path in copy.rglob("*") if path.is_file() and path.stat().st_size)
        data = bytearray((file := rng.choice(files)).read_bytes())
        fault = "cut" if number % 4 == 3 else "flip"
        if fault == "cut":
            del data[rng.randrange(len(data)) :]
        else:
            for at in rng.choices(
                [at for at, byte in enumerate(data) if byte], k=rng.randint(1, 3)
            ):
                data[at] = rng.randrange(256)
        file.write_bytes(data)
        ran = run_cli(copy / self._input, out, "--no-label", "--jobs", 1)
        if ran.status:
            error = ran.err.partition("Error: ")[2]
            assert str(copy) in error or file.name in error, ran.err
            assert not (out / "manifest.json").exists() and not list(out.glob("*.tar"))
            return REFUSED, ""
        if _has_the_cells(out):
            return RIGHT, ""
        if fault in self._kind.shows:
            raise WrongSamples(f"a {fault} in {file.name} changed the cells, with no error")
        return RIGHT, "changed where the format has no checksum"


def _has_the_cells(out: Path) -> bool:
    shards = open_shards(out)
    rows = shards.__getitems__(np.argsort(shards.obs["_row"].to_numpy()).tolist())
    return np.array_equal([row["x"] for row in rows], _CELLS.X.toarray())


def run(settings: Settings) -> Iterator[Result]:
    for what, kind in _KINDS.items():
        trials = _Trials(settings.folder / what.replace(" ", "-"), kind)
        yield run_trials(settings, f"Damaged {what}", settings.count(40), trials.run, trials.setup)
