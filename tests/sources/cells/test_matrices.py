import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from cell_inputs import (
    annotated,
    assert_same,
    counts,
    prepared,
    read_fields,
    read_matrix,
    source_of,
    written,
)
from scipy import sparse

from shardify import InputError, Workspace

FORMS = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": lambda m: m.toarray()}


def rewrite(path, name, change):
    with h5py.File(path, "a") as file:
        file[name] = change(file.pop(name)[...])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", [3_000, 10**8])
@pytest.mark.slow
def test_any_range_of_cells_is_the_same_in_every_form(tmp_path, form, memory):
    matrix = counts(700, 12, density=0.1)
    source = source_of(written(tmp_path / "a.h5ad", FORMS[form](matrix)))
    workspace = prepared(source, tmp_path / "scratch", memory)
    assert (np.diff(matrix.indptr) == 0).any()
    for start, stop in [(0, 700), (0, 1), (255, 257), (256, 512), (699, 700), (33, 650)]:
        assert_same(read_fields(source, workspace, start, stop)["x"], matrix[start:stop])
    assert list(source.read(5, 5, workspace)) == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_fractions_negatives_and_nan_are_kept_exactly(tmp_path, form):
    matrix = counts(dtype=np.float64)
    matrix.data[:5] = [0.1, -2, np.nan, np.inf, 5e-324]
    source = source_of(written(tmp_path / "a.h5ad", FORMS[form](matrix)))
    assert_same(read_matrix(source, tmp_path), matrix)
    assert source.genes().values == "other"


@pytest.mark.parametrize("dtype", ["bool", "float16", ">f4", "uint8"])
def test_values_of_unusual_types_are_widened_without_loss(tmp_path, dtype):
    path = written(tmp_path / "a.h5ad", counts().toarray())
    rewrite(path, "X", lambda values: values.astype(dtype))
    assert_same(read_matrix(source_of(path), tmp_path), counts().toarray().astype(dtype))


@pytest.mark.parametrize("dtype", ["i8", "u2", "u4", "u8", ">i4", "f8"])
@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.slow
def test_indices_and_indptr_may_have_any_type(tmp_path, form, dtype):
    path = written(tmp_path / "a.h5ad", FORMS[form](counts()))
    for name in ("X/indices", "X/indptr"):
        rewrite(path, name, lambda values: values.astype(dtype))
    assert_same(read_matrix(source_of(path), tmp_path), counts())


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix])
def test_unsorted_and_repeated_indices_and_stored_zeros_all_come_through(tmp_path, kind):
    matrix = kind((np.float32([1, 2, 0, 4, 5]), [2, 0, 1, 2, 1], [0, 4, 4, 5]), (3, 3))
    ours = read_matrix(source_of(written(tmp_path / "a.h5ad", matrix)), tmp_path)
    assert ours.nnz == 5
    assert_same(ours, matrix)


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_of_zeros_or_of_no_cells_is_read(tmp_path, form):
    zeros = source_of(written(tmp_path / "a.h5ad", FORMS[form](counts(density=0))))
    assert read_matrix(zeros, tmp_path).shape == (60, 40)
    empty = source_of(written(tmp_path / "b.h5ad", FORMS[form](counts(0))))
    assert (len(empty.obs()), empty.nbytes()) == (0, 0)


def write_huge(path, indptr_type):
    """Cells of 2^20 values each, of which only the last two cells' were ever written."""
    cells, each = 4100, 1 << 20
    written(path, counts(cells, 3))
    with h5py.File(path, "a") as file:
        x = file["X"]
        del x["data"], x["indices"], x["indptr"]
        x["indptr"] = np.append(np.arange(cells - 1) * each, [(cells - 2) * each + 2] * 2).astype(
            indptr_type
        )
        for name, dtype, last in (("indices", "i4", [2, 1]), ("data", "f4", [7, 9])):
            x.create_dataset(name, ((cells - 2) * each + 2,), dtype, chunks=(1 << 16,))[-2:] = last
    return path


def test_cells_past_four_billion_values_are_read(tmp_path):
    source = source_of(write_huge(tmp_path / "a.h5ad", np.int64))
    assert source.nbytes() > 8 * 2**32
    last = read_fields(source, Workspace(10**8, tmp_path), 4097, 4100)["x"]
    assert_same(last, [[0, 0, 0], [0, 9, 7], [0, 0, 0]])


def test_an_indptr_that_overflowed_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.h5ad is damaged: the indptr of X overflowed int32"):
        source_of(write_huge(tmp_path / "a.h5ad", np.int32))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("X/indptr", lambda a: a[::-1], "does not rise"),
        ("X/indptr", lambda a: np.minimum(a, 100), "does not rise"),
        ("X/indptr", lambda a: np.where(np.arange(len(a)) == 9, 10**6, a), "does not rise"),
        ("X/indptr", lambda a: a + 0.5, "not whole numbers"),
        ("X/indptr", lambda a: a[:-1], "its indptr has shape"),
        ("X/indices", lambda a: a[:-1], "its indices"),
        ("X/data", lambda a: a * 1j, "holds complex"),
        ("var/_index", lambda a: a[:-1].astype("S"), "names 39 genes, but X has 40"),
        ("obs/_index", lambda a: a[:-1].astype("S"), "names 59 cells, but X has 60"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_cause(tmp_path, name, change, cause):
    path = written(tmp_path / "a.h5ad")
    rewrite(path, name, change)
    with pytest.raises(InputError, match=rf"a\.h5ad .*{cause}"):
        source_of(path).obs()


@pytest.mark.parametrize("index", [-1, 60, 2**32 + 1])
def test_a_csc_row_outside_the_matrix_is_refused(tmp_path, index):
    path = written(tmp_path / "a.h5ad", counts().tocsc())
    rewrite(path, "X/indices", lambda a: np.append(a[:-1], np.int64(index)))
    with pytest.raises(InputError, match="row indices outside its 60 cells"):
        read_matrix(source_of(path), tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
@pytest.mark.slow
def test_reading_stays_within_its_memory(tmp_path, form, compression):
    matrix, memory = counts(3000, 400, density=0.6), 1_500_000
    path = tmp_path / "a.h5ad"
    annotated(FORMS[form](matrix)).write_h5ad(
        path, compression=compression, compression_opts=1 if compression == "gzip" else None
    )
    source = source_of(path)
    peaks = []
    # The least of three, since compiling and Python's own tables add to some.
    for _ in range(3):
        tracemalloc.start()
        try:
            blocks = source.read(0, 3000, prepared(source, tmp_path / "scratch", memory))
            total = sum(block["x"].values.sum(dtype=float) for block in blocks)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert total == matrix.data.sum(dtype=float)
    assert min(peaks) < memory < matrix.data.nbytes


def test_layers_and_obsm_stay_in_step_with_the_cells(tmp_path):
    layers = {name: FORMS[name](counts(seed=seed)) for seed, name in enumerate(FORMS, 1)}
    rng, adata = np.random.default_rng(0), annotated(layers=layers)
    adata.obsm["X_pca"], adata.obsm["cube"] = rng.random((60, 5)), rng.random((60, 2, 3))
    adata.obsm["table"] = pd.DataFrame(rng.random((60, 2)), adata.obs_names, ["a", "b"])
    adata.write_h5ad(tmp_path / "a.h5ad")
    for item in (tmp_path / "a.h5ad", adata):
        source = source_of(item, layer=list(layers), obsm=list(adata.obsm))
        fields = read_fields(source, prepared(source, tmp_path / "scratch", 30_000), 3, 58)
        for name, whole in {"x": adata.X, **layers, **adata.obsm}.items():
            assert_same(fields[name], whole[3:58])
        assert [f.name for f in source.fields() if not f.on_request] == ["x"]
        assert {f.name: f.shape for f in source.fields()}["cube"] == (2, 3)


@pytest.mark.parametrize("form", FORMS)
def test_size_is_estimated_from_the_non_zeros(form):
    matrix = counts(2000, 300)
    assert source_of(annotated(FORMS[form](matrix))).nbytes() == pytest.approx(8 * matrix.nnz, 0.1)
