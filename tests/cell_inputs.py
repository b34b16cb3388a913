"""Making inputs of cells, and reading sources back whole."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from shardify import ShardifyWarning, Workspace
from shardify._schema.columns import SparseRows
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions


def counts(cells=60, genes=40, *, density=0.2, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 50, (cells, genes)) * (rng.random((cells, genes)) < density)
    return sparse.csr_matrix(dense.astype(dtype))


def annotated(matrix=None, **parts):
    matrix = counts() if matrix is None else matrix
    cells, genes = matrix.shape
    parts.setdefault("obs", pd.DataFrame(index=[f"cell{i}" for i in range(cells)]))
    parts.setdefault("var", pd.DataFrame(index=[f"ENSG{i:011d}" for i in range(genes)]))
    return ad.AnnData(matrix, **parts)


def written(path, matrix=None, **parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    annotated(matrix, **parts).write_h5ad(path)
    return path


def source_of(item, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShardifyWarning)
        (source,) = discover([item], ReadOptions(**options)).sources
    return source


def prepared(source, scratch, memory=100_000_000):
    workspace = Workspace(memory, scratch)
    for task in range(source.preparations(memory)):
        source.prepare(task, workspace)
    return workspace


def read_fields(source, workspace, start=0, stop=None):
    """Each field as one matrix, after checking every block against the contract."""
    stop = len(source.obs()) if stop is None else stop
    dtypes = {field.name: np.dtype(field.dtype) for field in source.fields()}
    parts = {name: [] for name in dtypes}
    for block in source.read(start, stop, workspace):
        for name, column in block.items():
            if isinstance(column, SparseRows):
                indptr, indices, values, width = column
                assert (indptr[0], indptr[-1], len(values)) == (0, len(indices), len(indices))
                assert (indptr.dtype, values.dtype) == (np.int64, dtypes[name])
                assert indices.dtype in (np.int32, np.int64)
                assert all(array.flags.carray for array in (indptr, indices, values))
                shape = len(indptr) - 1, width
                parts[name].append(sparse.csr_matrix((values, indices, indptr), shape, copy=True))
            else:
                assert column.dtype == dtypes[name]
                parts[name].append(column.copy())
        assert len({blocks[-1].shape[0] for blocks in parts.values()}) == 1
    return {
        name: sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)
        for name, blocks in parts.items()
    }


def read_matrix(source, scratch, memory=100_000_000):
    return read_fields(source, prepared(source, scratch, memory))["x"]


def assert_same(ours, theirs):
    ours, theirs = (m.toarray() if sparse.issparse(m) else np.asarray(m) for m in (ours, theirs))
    assert ours.shape == theirs.shape
    np.testing.assert_array_equal(ours, theirs)
