"""Random counts, and the variable genes that scanpy finds in them."""

import anndata
import numpy as np
import scanpy
from scipy import sparse


def counts(seed, cells=300, genes=400, level=2.5):
    """At the default level no two genes tie, which scanpy would settle by an unstable sort."""
    rng = np.random.default_rng(seed)
    means = np.exp(rng.normal(level, 1, genes)) * np.exp(rng.normal(0, 0.4, (cells, 1)))
    shapes = np.exp(rng.normal(0, 1, genes))
    matrix = rng.poisson(means * rng.gamma(shapes, 1 / shapes, means.shape))
    matrix[rng.integers(cells, size=20), rng.integers(genes, size=20)] += 500
    return matrix.astype(np.float32)


def seurat_v3(matrix, n, batches=None):
    adata = anndata.AnnData(sparse.csr_matrix(matrix))
    adata.obs["donor"] = 0 if batches is None else batches
    key = None if batches is None else "donor"
    scanpy.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=n, batch_key=key)
    return adata.var
