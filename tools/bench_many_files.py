#!/usr/bin/env python
"""Time the conversion of many small h5ad files that share their genes, as scBaseCount's do.

Each conversion is a new process. With --baseline, another checkout converts the same files, and
the tars of the two are compared.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

SOURCE = Path(__file__).resolve().parents[1] / "src"


def write_sample(path: Path, number: int, cells: int, genes_per_cell: int = 1000) -> None:
    """Write one sample. Every fiftieth has an older annotation, with fewer genes."""
    rng = np.random.default_rng(number)
    genes = 33_538 if number % 50 == 49 else 36_601
    var = pd.DataFrame(
        {"gene_symbols": [f"GENE{i}" for i in range(genes)], "feature_types": "Gene Expression"},
        index=[f"ENSG{i:011}" for i in range(genes)],
    )
    obs = pd.DataFrame(
        {"cell_type": rng.choice(list("abcdefgh"), cells), "SRX_accession": path.stem},
        index=["".join(letters) for letters in rng.choice(list("ACGT"), (cells, 16))],
    )
    stride = genes // genes_per_cell
    indices = stride * np.arange(genes_per_cell) + rng.integers(
        stride, size=(cells, genes_per_cell)
    )
    counts = rng.geometric(0.5, indices.size).astype(np.float32)
    offsets = genes_per_cell * np.arange(cells + 1)
    matrix = sparse.csr_matrix((counts, indices.ravel(), offsets), (cells, genes))
    anndata.AnnData(matrix, obs, var).write_h5ad(path)


def convert(source: Path, inputs: Path, out: Path) -> float:
    """Convert with the code in `source`, print the cost, and return the seconds."""
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "shardify", inputs, out, "--label", "cell_type", "--quiet"]
    began = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(source)})
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"The conversion with {source} failed.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(
        f"{source}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of processor time, "
        f"{megabytes:,.0f} MB at the peak"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--cells", type=int, default=200, help="in each file, on average")
    parser.add_argument("--work", type=Path, required=True, help="a folder; 8 MB for each file")
    parser.add_argument("--baseline", type=Path, metavar="SRC", help="another checkout's src")
    args = parser.parse_args()

    inputs = args.work / f"{args.files}-files-of-{args.cells}-cells"
    inputs.mkdir(parents=True, exist_ok=True)
    sizes = np.random.default_rng(0).integers(args.cells // 2, args.cells * 3 // 2, args.files)
    for number, cells in enumerate(sizes):
        if not (path := inputs / f"SRX{number:07}.h5ad").exists():
            write_sample(path, number, cells)
    print(f"{args.files:,} files, {sizes.sum():,} cells")

    ours, theirs = args.work / "out", args.work / "baseline"
    seconds = convert(SOURCE, inputs, ours)
    if args.baseline:
        ratio = convert(args.baseline, inputs, theirs) / seconds
        tars = {tar.relative_to(out) for out in (ours, theirs) for tar in out.rglob("*.tar")}
        same, _, _ = filecmp.cmpfiles(ours, theirs, tars, shallow=False)
        print(f"{ratio:.1f} times as fast; {len(same)} of {len(tars)} tars have the same bytes")
        if len(same) < len(tars):
            sys.exit(1)


if __name__ == "__main__":
    main()
