"""A user's own format of cells, written with public names only."""

import pickle
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from builders import run_cli
from cell_inputs import annotated, assert_same, counts, written
from scipy import sparse

from shardify import Field, InputError, ShardifyWarning, Source, convert, wds_loader


@dataclass
class OwnCells(Source):
    """Serves an AnnData in blocks of 25 cells, each passed through `form`."""

    adata: ad.AnnData
    form: object = sparse.csr_matrix
    dtype: str = "float32"
    name = "own cells"

    def fields(self):
        return [Field("x", "sparse", self.dtype)]

    def genes(self):
        return self.adata.var

    def obs(self):
        return self.adata.obs

    def read(self, start, stop, workspace):
        for first in range(start, stop, 25):
            yield {"x": self.form(self.adata.X[first : min(first + 25, stop)])}


def labelled(matrix=None, **parts):
    adata = annotated(matrix, **parts)
    adata.obs["type"] = np.resize(["B", "T", "T"], adata.n_obs)
    return adata


def exported(out):
    run_cli("export", out, out.with_suffix(".h5ad"))
    return ad.read_h5ad(out.with_suffix(".h5ad"))


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.parametrize(
    "form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, lambda m: m.toarray()]
)
@pytest.mark.slow
def test_the_cells_come_back_as_anndata_holds_them(tmp_path, encoding, form):
    adata = labelled()
    shards = convert(OwnCells(adata, form), tmp_path / "out", label="type", encoding=encoding)
    back = exported(tmp_path / "out")
    assert_same(back.X, adata.X)
    assert list(back.var_names) == list(adata.var_names)
    assert list(back.obs_names) == list(adata.obs_names)
    assert shards.schema.values == "counts"


def test_filters_and_batches_agree_with_anndata(tmp_path):
    adata, wanted = labelled(), [f"ENSG{i:011d}" for i in range(30, 5, -1)]
    options = {"label": "type", "where": "type == 'T'", "min_genes": 8}
    shards = convert(OwnCells(adata), tmp_path / "out", **options)
    expected = adata[(adata.obs.type == "T") & (adata.X.getnnz(axis=1) >= 8)]
    assert list(shards.obs.index) == list(expected.obs_names)
    batch = next(iter(wds_loader(shards, batch_size=len(shards), shuffle=False, genes=wanted)))
    assert_same(batch["x"], expected[batch["index"].numpy(), wanted].X)


def test_genes_are_matched_with_those_of_an_h5ad_beside_it(tmp_path):
    first, second = labelled(), labelled(counts(30, 50, seed=1))[:, ::-1].copy()
    second.obs_names = "own " + second.obs_names
    own = second.copy()
    own.var = pd.DataFrame({"mine": second.var_names}, index=[f"S{i}" for i in range(50)])
    inputs = [written(tmp_path / "a.h5ad", first.X, obs=first.obs), OwnCells(own)]
    shards = convert(inputs, tmp_path / "out", label="type", gene_ids="mine")
    back = exported(tmp_path / "out")
    assert_same(back.X, ad.concat([first, second], join="outer")[:, back.var_names].X)
    assert shards.obs["_source"].tolist() == ["a.h5ad"] * 60 + ["own cells"] * 30


def test_further_fields_and_the_default_label_are_kept(tmp_path):
    class Richer(OwnCells):
        def fields(self):
            more = [Field("spliced", "sparse", "int16"), Field("pca", "array", "float64", (2,))]
            return [*super().fields(), *more]

        def default_label(self):
            return ("type",)

        def read(self, start, stop, workspace):
            x = self.adata.X[start:stop]
            yield {"x": x, "spliced": 2 * x, "pca": np.arange(120.0).reshape(60, 2)[start:stop]}

    shards = convert(Richer(labelled()), tmp_path / "out")
    batch = next(iter(wds_loader(shards, batch_size=60, shuffle=False)))
    rows = batch["index"].numpy()
    assert list(shards.classes) == ["B", "T"]
    assert_same(batch["spliced"], 2 * counts()[rows])
    assert_same(batch["pca"][:, 0], 2 * rows)


def test_it_can_be_sent_to_other_processes(tmp_path):
    class Pickling(Executor):
        def submit(self, *call):
            function, *arguments = pickle.loads(pickle.dumps(call))
            future = Future()
            future.set_result(function(*arguments))
            return future

    convert(OwnCells(labelled()), tmp_path / "out", label="type", executor=Pickling())
    assert_same(exported(tmp_path / "out").X, counts())


def test_values_that_are_not_counts_are_noticed_early_or_late(tmp_path):
    logged = OwnCells(labelled(counts().log1p()))
    assert convert(logged, tmp_path / "logged", label="type").schema.values == "other"
    late = counts(1100, 10)
    late.data[-1] = 0.5
    with pytest.warns(ShardifyWarning, match="looked like counts"):
        shards = convert(OwnCells(labelled(late)), tmp_path / "late", label="type")
    assert shards.schema.values == "other"
    assert_same(exported(tmp_path / "late").X, late)


def test_unsorted_and_repeated_indices_are_summed_and_the_users_matrix_is_unchanged(tmp_path):
    matrix = sparse.csr_matrix((np.int64([1, 2, 0, 4, 5]), [2, 0, 1, 2, 1], [0, 4, 4, 5]), (3, 3))
    convert(OwnCells(labelled(counts(3, 3)), lambda _: matrix), tmp_path / "out", no_label=True)
    assert matrix.indices.tolist() == [2, 0, 1, 2, 1]
    assert_same(exported(tmp_path / "out").X, [[2, 0, 5], [0, 0, 0], [0, 5, 0]])


def with_index(value):
    def form(matrix):
        matrix.indices[0] = value
        return matrix

    return form


@pytest.mark.parametrize(
    ("form", "dtype", "message"),
    [
        (lambda m: m.T, "float32", r"shape \(40, 25\), but genes\(\) has 40 rows"),
        (lambda m: m.toarray().tolist(), "float32", "gave a list"),
        (lambda m: None, "float32", "must yield dicts"),
        (lambda m: m[:-1], "float32", "gave 57 samples"),
        (lambda m: m / 2, "int32", "declared int32 cannot hold"),
        (lambda m: -m.astype("i8"), "uint64", "declared uint64 cannot hold"),
        (lambda m: m * 1j, "float32", "not real numbers"),
        (lambda m: np.ma.masked_equal(m.toarray(), 0), "float32", "masked"),
        (with_index(40), "float32", "invalid matrix"),
        (with_index(-1), "float32", "invalid matrix"),
        (sparse.csr_matrix, "", "with the dtype ''"),
    ],
)
def test_a_wrong_block_gets_an_error_that_names_the_source(tmp_path, form, dtype, message):
    with pytest.raises(InputError, match=f"own cells.*{message}"):
        convert(OwnCells(labelled(), form, dtype), tmp_path / "out", label="type")
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("genes", None, "must return a pandas DataFrame"),
        ("genes", ["CD4"], "must return a pandas DataFrame"),
        ("genes", pd.DataFrame(index=["CD4", None]), "1 gene with no id"),
        ("fields", [Field("rna", "sparse", "int32")], "none named 'x'"),
        ("read", [{"x": counts(), "pca": np.ones((3, 2))}], "differ in length"),
    ],
)
def test_a_wrong_declaration_is_an_error(tmp_path, method, result, message):
    source = OwnCells(labelled())
    setattr(source, method, lambda *_: result)
    with pytest.raises(InputError, match=f"own cells.*{message}"):
        convert(source, tmp_path / "out", label="type")
