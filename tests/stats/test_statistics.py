import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from count_matrices import counts, seurat_v3
from scipy import sparse

from shardify import HighlyVariable, InputError
from shardify._core.errors import MissingExtraError
from shardify._schema.columns import SparseRows
from shardify._stats.statistics import CellBlock, gene_statistics
from shardify._stats.variable_genes import has_ranks, variable_columns


def genes(n, **columns):
    return pd.DataFrame({"is_gene": True, **columns}, index=[f"g{k}" for k in range(n)])


def statistics(matrix, var=None, *, panels=None, panel=None, batches=None, totals=None, block=64):
    matrix = sparse.csr_matrix(matrix)
    cells, width = matrix.shape
    panels = np.ones((1, width), bool) if panels is None else panels
    panel = np.zeros(cells, np.int64) if panel is None else panel
    totals = np.asarray(matrix.sum(axis=1, dtype=float)).ravel() if totals is None else totals

    def scan():
        for start in range(0, cells, block):
            cut = slice(start, start + block)
            part = matrix[cut]
            rows = SparseRows(part.indptr, part.indices, part.data, width)
            yield CellBlock(
                rows, totals[cut], panel[cut], None if batches is None else batches[cut]
            )

    by = {} if batches is None else {"batch": "donor", "n_batches": int(batches.max()) + 1}
    return gene_statistics(scan, genes(width) if var is None else var, panels, **by)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_statistics_equal_numpy_over_the_cells_that_measured_each_gene(seed):
    rng = np.random.default_rng(seed)
    cells = int(rng.integers(1, 90))
    matrix = counts(seed, cells, 60, level=0)
    if seed % 3 == 0:
        matrix *= rng.normal(0.5, 1, matrix.shape).astype(np.float32)
    panels, panel = rng.random((3, 60)) < 0.6, rng.integers(3, size=cells)
    measured = panels[panel]
    matrix[~measured] = 0
    totals = np.full(cells, 500.0) if seed % 4 == 1 else matrix.sum(axis=1, dtype=float)
    frame = statistics(matrix, panels=panels, panel=panel, totals=totals, block=7)

    values = np.where(measured, matrix.astype(float), np.nan)
    normalised = (matrix / totals[:, None] * 1e4).astype(np.float32).astype(float)
    normalised[(matrix == 0) | (totals[:, None] <= 0)] = np.nan
    np.testing.assert_array_equal(frame["n_measured"], measured.sum(axis=0))
    np.testing.assert_array_equal(frame["n_expressing"], (matrix != 0).sum(axis=0))
    np.testing.assert_allclose(frame["mean"], np.nanmean(values, axis=0))
    np.testing.assert_allclose(frame["variance"], np.nanvar(values, axis=0, ddof=1), atol=1e-9)
    np.testing.assert_array_equal(frame["nonzero_median"], np.nanmedian(normalised, axis=0))


def test_the_median_is_exact_between_neighbouring_floats():
    steps = np.random.default_rng(0).integers(0, 700, (40, 50)).astype(np.uint32)
    matrix = (np.float32(3).view(np.uint32) + steps).view(np.float32)
    frame = statistics(matrix, totals=np.full(40, 1e4))
    np.testing.assert_array_equal(frame["nonzero_median"], np.median(matrix.astype(float), axis=0))


def test_no_cells_give_no_numbers():
    frame = statistics(np.zeros((0, 5), np.float32))
    assert frame[["mean", "variance", "nonzero_median"]].isna().all(axis=None)
    assert not frame["n_measured"].any()


@pytest.mark.slow
def test_memory_does_not_follow_the_cells():
    part = sparse.csr_matrix(counts(0, 200, 100))
    rows = SparseRows(part.indptr, part.indices, part.data, 100)
    block = CellBlock(rows, np.full(200, 300.0), np.zeros(200, np.int64))

    def peak(blocks):
        tracemalloc.start()
        gene_statistics(lambda: [block] * blocks, genes(100), np.ones((1, 100), bool))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(200) < 1.2 * peak(2)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.slow
def test_any_number_of_variable_genes_are_scanpys(batched):
    matrix = counts(1)
    batches = np.random.default_rng(1).integers(4, size=300) if batched else None
    frame = statistics(matrix, batches=batches)
    for n in (1, 10, 57, 200):
        chosen = variable_columns(
            HighlyVariable(n, "donor" if batched else None), frame, genes(400)
        )
        expected = np.flatnonzero(seurat_v3(matrix, n, batches)["highly_variable"])
        np.testing.assert_array_equal(chosen, expected)
    np.testing.assert_allclose(frame["variance_norm"], seurat_v3(matrix, 1)["variances_norm"], 1e-5)
    assert has_ranks(frame, None)
    assert has_ranks(frame, "donor") == batched
    assert not has_ranks(frame, "don")


@pytest.mark.parametrize("batched", [False, True])
def test_each_organism_has_its_own_variable_genes_and_antibodies_are_never_chosen(batched):
    first, second = counts(2, 200, 300), counts(3, 150, 250)
    antibody = np.random.default_rng(0).choice([0, 9000], (350, 1)).astype(np.float32)
    matrix = sparse.hstack([sparse.block_diag([first, second]), antibody])
    var = genes(551, organism=["human"] * 300 + ["mouse"] * 250 + [None])
    var.loc["g550", "is_gene"] = False
    panels = np.array([var["organism"] != "mouse", var["organism"] != "human"])
    panel = np.repeat([0, 1], [200, 150])
    batches = 2 * panel + np.arange(350) % 2 if batched else None
    frame = statistics(matrix, var, panels=panels, panel=panel, batches=batches)
    chosen = variable_columns(HighlyVariable(40, "donor" if batched else None), frame, var)
    expected = [
        seurat_v3(part, 40, np.arange(len(part)) % 2 if batched else None)["highly_variable"]
        for part in (first, second)
    ]
    np.testing.assert_array_equal(chosen, np.flatnonzero(np.concatenate(expected)))


def test_without_scikit_misc_only_variable_genes_are_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "skmisc", None)
    monkeypatch.setitem(sys.modules, "skmisc.loess", None)
    frame = statistics(counts(0))
    assert frame["nonzero_median"].notna().any()
    with pytest.raises(MissingExtraError, match=r"shardify\[hvg\]"):
        variable_columns(HighlyVariable(5), frame, genes(400))


def test_too_many_batches_are_refused_before_any_cell_is_read():
    with pytest.raises(InputError, match="the limit is 100,000"):
        gene_statistics(None, genes(1000), np.ones((1, 1000), bool), batch="b", n_batches=10**6)


def test_a_column_out_of_range_never_reaches_a_kernel():
    rows = SparseRows(np.array([0, 1]), np.array([5]), np.ones(1), 5)
    block = CellBlock(rows, np.ones(1), np.zeros(1, np.int64))
    with pytest.raises(ValueError, match="does not fit"):
        gene_statistics(lambda: [block], genes(5), np.ones((1, 5), bool))
