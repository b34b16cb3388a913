"""Writing the matrices of a sequencing run as aligners do."""

import gzip

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

BARCODES = ["".join("ACGT"[i >> 2 * k & 3] for k in range(16)) + "-1" for i in range(300)]


def run(seed=0, cells=40, genes=400):
    """A raw matrix over all of `BARCODES`. The first rows are cells, the others nearly empty."""
    rng = np.random.default_rng(seed)
    means = np.where(np.arange(len(BARCODES)) < cells, 1.0, 0.001)[:, None]
    matrix = sparse.csr_matrix(rng.poisson(means, (len(BARCODES), genes)).astype(np.int32))
    var = pd.DataFrame(index=[f"ENSG{i:011d}" for i in range(genes)])
    return ad.AnnData(matrix, pd.DataFrame(index=BARCODES), var)


def save(path, data):
    """As .h5ad, as Cell Ranger's .h5, or as .mtx with its lists, by the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data.copy()
    if path.suffix == ".h5ad":
        data.write_h5ad(path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name in ("data", "indices", "indptr"):
                file[f"matrix/{name}"] = getattr(data.X, name)
            file["matrix/shape"] = data.shape[::-1]
            file["matrix/barcodes"] = np.array(data.obs_names, "S")
            file["matrix/features/id"] = np.array(data.var_names, "S")
    else:
        scipy.io.mmwrite(path, data.X.T, symmetry="general")
        for stem, names in (("barcodes", data.obs_names), ("features", data.var_names)):
            name = path.name.replace("matrix.mtx", f"{stem}.tsv")
            path.with_name(name).write_text("\n".join(names))
    return path


def gzipped(path, keep=False):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes(), 1))
    if not keep:
        path.unlink()
    return packed
