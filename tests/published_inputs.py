"""The same few cells in each published format other than h5ad.

Each writer fills an empty folder, and returns the path to convert.
"""

import gzip
import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from builders import make_adata

CELLS = make_adata((9, 5))
CELLS.obs_names = ["".join(row) for row in np.random.default_rng(0).choice([*"ACGT"], (14, 16))]


def write_parquet(folder: Path) -> Path:
    """Tahoe-100M's layout, in which every cell starts with a marker."""
    genes = {"ensembl_id": list(CELLS.var_names), "token_id": np.arange(CELLS.n_vars) + 3}
    cells = {
        "genes": [[1, *(row.indices + 3).tolist()] for row in CELLS.X],
        "expressions": [[-2.0, *row.data.tolist()] for row in CELLS.X],
        "BARCODE_SUB_LIB_ID": list(CELLS.obs_names),
    }
    for name, table in (("metadata/gene_metadata", genes), ("data/train-0", cells)):
        (path := folder / f"{name}.parquet").parent.mkdir()
        pq.write_table(pa.table(table), path, row_group_size=10)
    return folder


def write_soma(folder: Path) -> Path:
    import tiledbsoma.io

    tiledbsoma.io.from_anndata(str(folder / "cells"), CELLS, "RNA")
    return folder / "cells"


def write_loom(folder: Path) -> Path:
    import loompy

    names = {"Gene": CELLS.var_names.to_numpy()}, {"CellID": CELLS.obs_names.to_numpy()}
    loompy.create(str(folder / "cells.loom"), CELLS.X.toarray().T, *names)
    return folder / "cells.loom"


def write_h5mu(folder: Path) -> Path:
    import mudata

    proteins = CELLS[:10, :4].copy()
    proteins.var_names = ["CD3", "CD4", "CD8", "CD19"]
    mudata.MuData({"rna": CELLS.copy(), "prot": proteins}).write(folder / "cells.h5mu")
    return folder / "cells.h5mu"


def write_count_table(name: str, folder: Path) -> Path:
    CELLS.to_df().T.astype(int).to_csv(folder / name)
    return folder / name


def _mtx_files(transposed: bool) -> list[bytes]:
    """The content of a matrix, of its list of cells, and of its list of genes."""
    scipy.io.mmwrite(matrix := io.BytesIO(), (CELLS.X.T if transposed else CELLS.X).astype(int))
    lists = ("\n".join([*names, ""]).encode() for names in (CELLS.obs_names, CELLS.var_names))
    return [matrix.getvalue(), *lists]


def write_alevin(folder: Path) -> Path:
    for end, content in zip((".mtx", "_rows.txt", "_cols.txt"), _mtx_files(False), strict=True):
        (folder / f"quants_mat{end}").write_bytes(content)
    return folder


def write_archive(kind: str, folder: Path) -> Path:
    """As from GEO: gzipped members, whose names start with that of their sample."""
    (members := folder / "members").mkdir()
    names = "matrix.mtx", "barcodes.tsv", "features.tsv"
    for name, content in zip(names, _mtx_files(True), strict=True):
        (members / f"GSM1_{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    archive = shutil.make_archive(str(folder / "GSE1_RAW"), kind, members)
    shutil.rmtree(members)
    return Path(archive)
