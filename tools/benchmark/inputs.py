"""The inputs other than synthetic atlases: tiled real cells, a screen, npz chunks and images."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from atlas import draw_obs, write_h5ad
from scipy import sparse

from benchmark.child import check_call

TILED_CLASSES = 100
KEPT_MOLECULES = 0.8
SCREEN_COLUMNS = {"cell_line_id": "cell_type", "plate": "donor_id"}
ROWS_A_CHUNK = 4_000
SIGNAL_WIDTH = 1_224
IMAGE_CLASSES = 31


def write_tiled(path: Path, real: Path, cells: int, *, gzip: bool) -> None:
    """Repeat the cells of `real`, with imbalanced classes and donors in order.

    Each copy keeps a random 80% of the cell's molecules, as a shallower run of the same library
    would. So no two copies share their genes or counts, and no compressor gains from the repeats.
    """
    adata = ad.read_h5ad(real)
    counts = sparse.csr_matrix(adata.X if adata.raw is None else adata.raw.X)
    if (counts.data % 1).any() or (counts.data < 0).any():
        raise SystemExit(f"{real} has no counts in raw.X or X. Give --real a file that has.")
    counts.sum_duplicates()
    rng = np.random.default_rng(0)

    def copies() -> Iterator[sparse.csr_matrix]:
        for start in range(0, cells, counts.shape[0]):
            copy = counts[rng.permutation(counts.shape[0])[: cells - start]]
            copy.data = rng.binomial(copy.data.astype(np.int64), KEPT_MOLECULES).astype(np.float32)
            copy.eliminate_zeros()
            yield copy

    var = pd.DataFrame(index=(adata if adata.raw is None else adata.raw).var_names)
    write_h5ad(path, draw_obs(cells, TILED_CLASSES, rng), var, copies(), gzip=gzip)


def write_screen(path: Path, script: Path, cells: int, *, gzip: bool) -> None:
    """Join the plates that `script` writes into one file, with the other inputs' columns.

    A cell line stands for a cell type. A plate stands for a donor: the cells are in its order.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        check_call([sys.executable, script, scratch, str(cells), "--h5ad"], str(script))
        plates = [ad.read_h5ad(file, backed="r") for file in sorted(Path(scratch).glob("h5ad/*"))]
        obs = pd.concat(plate.obs[list(SCREEN_COLUMNS)].astype(str) for plate in plates)
        obs = obs.rename(columns=SCREEN_COLUMNS).rename_axis(None).astype("category")
        var = pd.DataFrame(index=plates[0].var_names.rename(None))
        write_h5ad(path, obs, var, (plate.X[:] for plate in plates), gzip=gzip)


def write_many_labels(path: Path, h5ad: Path, classes: int) -> None:
    """A table that gives the same cells another label, `fine_type`, with many more classes."""
    names = ad.read_h5ad(h5ad, backed="r").obs_names
    labels = draw_obs(len(names), classes, np.random.default_rng(0))["cell_type"]
    pd.DataFrame({"cell": names, "fine_type": labels.to_numpy()}).to_csv(path, index=False)


def describe(h5ad: Path) -> dict:
    """The matrix's size, and 2,000 genes that stand for a highly variable set."""
    adata = ad.read_h5ad(h5ad, backed="r")
    head = adata.X[:2_000]
    detected = np.argsort(-head.getnnz(axis=0), kind="stable")[:10_000]
    columns = np.sort(np.random.default_rng(0).permutation(detected)[:2_000])
    return {
        "genes": adata.n_vars,
        "classes": adata.obs["cell_type"].nunique(),
        "nonzeros": head.nnz / head.shape[0],
        "columns": columns.tolist(),
        "ids": adata.var_names[columns].tolist(),
    }


def write_npz_chunks(folder: Path, rows: int) -> None:
    """Nanopore-like rows, a tenth of them positive, whose signals differ in length."""
    rng = np.random.default_rng(0)
    for label, total in (("pos", rows // 10), ("neg", rows - rows // 10)):
        (folder / "train" / label).mkdir(parents=True)
        for start in range(0, total, ROWS_A_CHUNK):
            n = min(ROWS_A_CHUNK, total - start)
            lengths = rng.integers(SIGNAL_WIDTH // 4, SIGNAL_WIDTH + 1, n, dtype=np.int32)
            signal = rng.standard_normal((n, SIGNAL_WIDTH), dtype=np.float32)
            np.savez(
                folder / "train" / label / f"{start // ROWS_A_CHUNK}.npz",
                signal_token=signal * (np.arange(SIGNAL_WIDTH) < lengths[:, None]),
                signal_len=lengths,
                segment_len_arr=rng.integers(1, 72, (n, 17), dtype=np.uint16),
                kmer_token=rng.integers(4, size=(n, 21), dtype=np.int8),
                bq_token=rng.integers(50, size=(n, 17), dtype=np.int8),
                dwell_motor_token=rng.random((n, 17), dtype=np.float32),
                dwell_pore_token=rng.random((n, 17), dtype=np.float32),
                block_score=rng.random(n, dtype=np.float32),
            )


def write_images(folder: Path, count: int) -> None:
    """A folder for each class, of random bytes the size of small JPEGs: nothing decodes them."""
    rng = np.random.default_rng(0)
    for number, label in enumerate(draw_obs(count, IMAGE_CLASSES, rng)["cell_type"].cat.codes):
        path = folder / f"class_{label}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.bytes(rng.integers(10_000, 30_000)))
