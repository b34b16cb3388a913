"""Whatever a matrix holds comes back exactly, in either encoding."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import make_adata, run_cli
from stock import assert_same_matrix, matrix_of, npy, stored_samples

from shardify import InputError, convert, unpack
from shardify._resolve.outcome import GENE, ColumnMap
from shardify._schema.columns import SparseRows
from shardify._write.passes import sparse_rows

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
both_encodings = pytest.mark.parametrize("encoding", ["plain", "packed"])


def cells(matrix):
    names = [
        pd.DataFrame(index=pd.Index([f"{letter}{i}" for i in range(size)], dtype=object))
        for letter, size in zip("cg", matrix.shape, strict=True)
    ]
    return ad.AnnData(matrix, *names)


def round_trip(matrix, folder, encoding):
    """Check the tars and the export, and give the first stored sample."""
    out = folder / "out"
    convert(cells(matrix.copy()), out, no_label=True, encoding=encoding, quiet=True)
    samples = [unpack(sample) for sample in stored_samples(out)]
    assert run_cli("export", out, folder / "back.h5ad").status == 0
    back = ad.read_h5ad(folder / "back.h5ad").X
    assert_same_matrix(back, matrix)
    assert back.dtype == matrix.dtype
    assert_same_matrix(matrix_of(samples, matrix.shape[1]), matrix)
    return samples[0]


@both_encodings
@pytest.mark.parametrize(
    ("values", "given", "stored"),
    [
        ([1, 15, 16, 255], "uint8", "uint16"),
        ([1, 65_535], "float32", "uint16"),
        ([1, 65_536, 2**20 + 1], "float32", "uint32"),
        ([2**32 - 1], "float64", "uint32"),
        ([-(2**15), 2**15 - 1], "int64", "int16"),
        ([-1, 2**15], "float32", "int32"),
        ([2**32 + 1, 2**62 + 1, -(2**63)], "int64", "int64"),
        ([2**32 + 1], "float64", "int64"),
        ([0.5, -1.25, 3e38, 1e-45], "float32", "float32"),
        ([0.5, 3], "float64", "float32"),
        ([0.5, 2**24 + 1], "float64", "float64"),
        ([0.1, 1e300, -5e-324], "float64", "float64"),
        ([np.nan, np.inf, -np.inf, 2], "float32", "float32"),
    ],
)
@pytest.mark.slow
def test_values_are_kept_exactly_in_the_narrowest_type(tmp_path, encoding, values, given, stored):
    """Each value has a cell to itself, so that the type must be found over all cells."""
    matrix = sp.csr_matrix(np.diag(np.array([*values, 1], given)))
    sample = round_trip(matrix, tmp_path, encoding)
    if encoding == "plain":
        assert (npy(sample["counts.npy"]).dtype, npy(sample["genes.npy"]).dtype) == (stored, "u2")


@both_encodings
def test_unsorted_and_repeated_indices_stored_zeros_and_empty_cells(tmp_path, encoding):
    rng = np.random.default_rng(0)
    indptr = np.cumsum([0, 0, *rng.integers(0, 60, 50), 0, 0])
    arrays = rng.integers(0, 4, indptr[-1]).astype("f4"), rng.integers(0, 40, indptr[-1]), indptr
    matrix = sp.csr_matrix(arrays, shape=(53, 40))
    round_trip(matrix, tmp_path, encoding)
    obs = ad.read_h5ad(tmp_path / "back.h5ad").obs
    np.testing.assert_array_equal(obs["_total_counts"], matrix.toarray().sum(axis=1))
    np.testing.assert_array_equal(obs["_n_genes"], np.count_nonzero(matrix.toarray(), axis=1))


@both_encodings
def test_a_matrix_of_zeros_converts(tmp_path, encoding):
    round_trip(sp.csr_matrix((3, 5), dtype="f4"), tmp_path, encoding)


@both_encodings
@pytest.mark.slow
def test_rows_may_be_wider_and_fuller_than_16_bits_count(tmp_path, encoding):
    dense = np.zeros((4, 70_000), "f4")
    dense[0], dense[1, :65_536], dense[2, :65_537], dense[3, -1] = np.arange(70_000), 17, 300, 1
    sample = round_trip(sp.csr_matrix(dense), tmp_path, encoding)
    assert encoding == "packed" or npy(sample["genes.npy"]).dtype == "u4"


@pytest.mark.slow
def test_cells_beyond_two_to_the_32_nonzeros_are_read_from_the_right_place(tmp_path):
    """Only the last cells are written to the file, and only they are converted."""
    last, filler, depth = make_adata((20,)), 45_000, 100_000
    adata = cells(sp.csr_matrix((filler + 20, 30), dtype="f4"))
    adata.obs["wanted"] = np.arange(adata.n_obs) >= filler
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        group, first = file["X"], filler * depth
        del group["data"], group["indices"], group["indptr"]
        group["indptr"] = np.append(np.arange(filler) * depth, first + last.X.indptr.astype("i8"))
        for name, values in (("data", last.X.data), ("indices", last.X.indices)):
            array = group.create_dataset(name, first + len(values), values.dtype, chunks=1 << 16)
            array[first:] = values
    assert first > 2**32
    convert(path, tmp_path / "out", no_label=True, where="wanted", memory="500MB", quiet=True)
    assert_same_matrix(matrix_of(stored_samples(tmp_path / "out"), 30), last.X)


def test_totals_are_taken_before_genes_are_chosen(tmp_path):
    adata = make_adata()
    (tmp_path / "genes.txt").write_text("\n".join(adata.var_names[::2]))
    shards = convert(adata, tmp_path / "out", genes=tmp_path / "genes.txt", quiet=True)
    np.testing.assert_array_equal(shards.obs["_total_counts"], adata.X.toarray().sum(axis=1))
    assert_same_matrix(matrix_of(stored_samples(tmp_path / "out"), 15), adata.X[:, ::2])


def test_totals_are_exact_beyond_32_bits_and_for_repeated_columns():
    width = 140_000
    columns = [np.arange(width), np.arange(130_000), np.array([5, 2, 5]), np.array([1, 2, 3])]
    values = [np.full(width, 32767), np.full(130_000, 32767), [30_000, 1, 40_000], [1, 0.5, 2]]
    indptr = np.cumsum([0, *map(len, columns)])
    rows = SparseRows(indptr, np.concatenate(columns), np.concatenate(values).astype("f4"), width)
    same = ColumnMap(np.arange(width, dtype=np.int32), np.full(width, GENE, np.uint8))
    _, measured = sparse_rows.encode_rows(rows, same, width, "cells")
    assert measured[:, sparse_rows.TOTAL].tolist() == [np.sum(row) for row in values]
    assert measured[:, sparse_rows.GENES].tolist() == [width, 130_000, 2, 3]


def test_a_column_index_outside_the_genes_is_refused_and_leaves_nothing(tmp_path):
    adata = make_adata()
    adata.X.indices[-1] = 30
    with pytest.raises(InputError, match="outside its 30 genes"):
        convert(adata, tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()
