"""Small inputs and shard sets for tests."""

import contextlib
import io
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

ROOT = Path(__file__).resolve().parents[1]
COMMAND = distribution("shardify").entry_points["shardify"]


def make_adata(counts=(40, 12, 5, 1), *, genes=30, donors=4, seed=0, prefix="cell"):
    """Random counts in CSR. `counts[i]` cells have `cell_type` "type i". Donors are consecutive."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    cells = len(labels)
    values = rng.geometric(0.3, (cells, genes)) * (rng.random((cells, genes)) < 0.4)
    obs = pd.DataFrame(
        {
            "cell_type": pd.Categorical([f"type {label}" for label in labels]),
            "donor_id": pd.Categorical([f"donor {i * donors // cells}" for i in range(cells)]),
            "age": rng.integers(20, 80, cells),
        },
        index=pd.Index([f"{prefix}{i}" for i in range(cells)], dtype=object),
    )
    var = pd.DataFrame(index=pd.Index([f"ENSG{i:011d}" for i in range(genes)], dtype=object))
    return ad.AnnData(sp.csr_matrix(values.astype(np.float32)), obs=obs, var=var)


def write_adata(path, *args, **kwargs):
    """Save the result of `make_adata` at `path`, and return it."""
    adata = make_adata(*args, **kwargs)
    adata.write_h5ad(path)
    return adata


def files_of(folder):
    """Every file's bytes, by its path inside the folder."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def documented_flags():
    """Every flag in the tables of docs/converting.md, which a test compares with the code."""
    page = (ROOT / "docs/converting.md").read_text("utf-8")
    return re.findall(r"^\| `(--[a-z-]+)", page[page.index("### Inputs") :], re.MULTILINE)


class CliResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*words):
    """Run `shardify WORDS...` in this process. An exception that it lets through fails the test."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            COMMAND.load()([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return CliResult(status, out.getvalue(), err.getvalue())
