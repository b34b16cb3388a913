"""loom, h5mu and AnnData with only obsm, each against its own library."""

import gzip

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import shardify
from shardify._review.export.writer import export

pytestmark = pytest.mark.filterwarnings("ignore")


def loaded(shards, **options):
    """All samples in the inputs' order."""
    loader = shardify.wds_loader(
        shards, split="all", shuffle=False, batch_size=7, output="numpy", **options
    )
    batches = list(loader)
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def part(cells, width, prefix, form=np.asarray):
    rng = np.random.default_rng(width)
    values = (rng.poisson(3, (len(cells), width)) * (rng.random(width) < 0.4)).astype("float32")
    values[:, 0] = np.arange(len(cells)) + 1
    return anndata.AnnData(
        form(values),
        pd.DataFrame({"depth": np.arange(len(cells))}, [f"c{i}" for i in cells]),
        pd.DataFrame(index=[f"{prefix}{i}" for i in range(width)]),
    )


def write_h5mu(path, **parts):
    data = pytest.importorskip("mudata").MuData(parts)
    data.obs["kind"] = ["ab"[int(name[1:]) % 2] for name in data.obs_names]
    data.obsm["X_joint"] = np.array([[int(name[1:])] * 2 for name in data.obs_names], "float32")
    data.write(path)
    return path


def assert_aligned(batch, name, cells, modality):
    expected = modality.to_df().reindex(cells)
    np.testing.assert_array_equal(batch[f"has_{name}"], cells.isin(modality.obs_names))
    np.testing.assert_array_equal(batch[name], expected.fillna(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "width", "obsmap"),
    [(np.asarray, 900, True), (sparse.csc_matrix, 5, False), (sparse.csr_matrix, 5000, True)],
)
def test_a_modality_is_aligned_by_cell_and_marked_where_it_lacks(tmp_path, form, width, obsmap):
    rna = part(range(30), 12, "g", sparse.csr_matrix)
    other = part(np.random.default_rng(0).permutation(np.arange(9, 35)), width, "p", form)
    path = write_h5mu(tmp_path / "a.h5mu", adt=other, rna=rna)
    if not obsmap:
        with h5py.File(path, "r+") as file:
            del file["obsmap"]
    with pytest.warns(shardify.ShardifyWarning, match="5 cells of a.h5mu have no 'rna'"):
        shards = shardify.convert(path, tmp_path / "out", label="kind", obsm="X_joint")
    assert list(shards.obs.index) == list(rna.obs_names)
    assert list(shards.obs["kind"]) == list("ab" * 15)
    assert (
        shards.obs["adt:depth"].dropna().to_dict()
        == other.obs["depth"].filter(rna.obs_names).to_dict()
    )
    assert shards.schema.fields[-1].columns == tuple(other.var_names)
    for options in ({}, {"sample_transform": lambda sample: sample}):
        batch = loaded(shards, fields=["x", "adt", "X_joint"], **options)
        np.testing.assert_array_equal(batch["x"], rna.X.toarray())
        np.testing.assert_array_equal(batch["X_joint"][:, 0], np.arange(30))
        assert_aligned(batch, "adt", rna.obs_names, other)

    export(shards, tmp_path / "back.h5ad", quiet=True)
    back = anndata.read_h5ad(tmp_path / "back.h5ad").obsm
    values = back["adt"].toarray() if width == 5000 else back["adt"]
    assert_aligned({"adt": values, "has_adt": back["has_adt"][:, 0]}, "adt", rna.obs_names, other)


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 5000])
def test_appends_match_columns_by_name_and_may_lack_the_modality(tmp_path, width):
    first, second = part(range(8), width, "p"), part(range(8, 20), width, "p")
    a = write_h5mu(tmp_path / "a.h5mu", rna=part(range(8), 9, "g"), adt=first)
    b = write_h5mu(tmp_path / "b.h5mu", rna=part(range(8, 20), 9, "g"), adt=second[:, ::-1].copy())
    c = write_h5mu(tmp_path / "c.h5mu", rna=part(range(20, 29), 9, "g"))
    shardify.convert(a, tmp_path / "out", label="kind")
    shards = shardify.convert([b, c], tmp_path / "out", append=True)
    batch = loaded(shards, fields=["adt"])
    assert_aligned(batch, "adt", shards.obs.index, anndata.concat([first, second]))


@pytest.mark.slow
def test_a_shuffled_modality_that_exceeds_memory_is_sorted_on_disk(tmp_path):
    rna, other = part(range(900), 5, "g"), part(range(950, 50, -1), 2500, "p")
    path = write_h5mu(tmp_path / "a.h5mu", rna=rna, adt=other)
    shards = shardify.convert(path, tmp_path / "out", label="kind")
    assert_aligned(loaded(shards), "adt", rna.obs_names, other)


@pytest.mark.slow
def test_counts_and_modality_choose_the_matrices(tmp_path):
    rna, adt = part(range(9), 6, "g"), part(range(9), 3, "p")
    adt.layers["twice"], rna.layers["twice"] = 2 * adt.X, 2 * rna.X
    path = write_h5mu(tmp_path / "a.h5mu", rna=rna, adt=adt, hto=part(range(9), 2, "h"))
    options = {"counts": "adt/twice", "modality": "rna/twice"}
    batch = loaded(shardify.convert(path, tmp_path / "out", label="kind", **options))
    assert batch.keys() == {"x", "rna", "label", "index"}
    np.testing.assert_array_equal(batch["x"], 2 * adt.X)
    np.testing.assert_array_equal(batch["rna"], 2 * rna.X)
    with h5py.File(path, "r+") as file:
        file["obsmap/adt"][0] = 2
    with pytest.raises(shardify.InputError, match="does not list each cell of 'adt' once"):
        shardify.convert(path, tmp_path / "bad", label="kind")
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize(
    ("name", "main", "other", "error"),
    [
        ("multiome", "rna", "atac", None),
        ("mudata_axis0", "mod1", "mod2", "which modality is the gene expression"),
        ("mudata_axis1", "mod1", None, "share genes, not cells"),
    ],
)
@pytest.mark.slow
def test_real_h5mu_files_equal_mudata(shared_data, tmp_path, name, main, other, error):
    path = shared_data / f"other/{name}.h5mu"
    data = pytest.importorskip("mudata").read_h5mu(path)
    if error:
        with pytest.raises(shardify.InputError, match=error):
            shardify.convert(path, tmp_path / "out", no_label=True)
    shards = shardify.convert(path, tmp_path / "out", no_label=True, counts=error and main)
    batch = loaded(shards)
    np.testing.assert_array_equal(batch["x"], data[main].to_df())
    if other:
        np.testing.assert_array_equal(batch[other], data[other].to_df().loc[shards.obs.index])


@pytest.mark.slow
def test_loom_equals_loompy_plain_or_gzipped(shared_data, tmp_path):
    loompy, path = pytest.importorskip("loompy"), shared_data / "other/starmap.loom"
    (packed := tmp_path / "a.loom.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    for one in (path, packed):
        out = tmp_path / one.suffix[1:]
        shards = shardify.convert(one, out, label="Clusters", obsm="Spatial_coordinates")
        batch = loaded(shards, fields=["x", "Spatial_coordinates"])
        with loompy.connect(path, "r") as file:
            np.testing.assert_array_equal(batch["x"], file[:, :].T)
            np.testing.assert_array_equal(batch["Spatial_coordinates"], file.ca.Spatial_coordinates)
            assert list(shards.var.index) == list(file.ra.Gene)
            assert list(shards.obs["Clusters"]) == list(file.ca.Clusters)
            assert list(shards.obs["BatchID"]) == list(file.ca.BatchID[:, 0])


def test_loom_from_r(shared_data, tmp_path):
    path = shared_data / "other/scopeloomr.loom"
    shards = shardify.convert(path, tmp_path / "out", no_label=True, obsm="Embedding")
    batch = loaded(shards, fields=["x", "Embedding"])
    with h5py.File(path) as file:
        np.testing.assert_array_equal(batch["x"], file["matrix"][:].T)
        np.testing.assert_array_equal(batch["Embedding"][:, 1], file["col_attrs/Embedding"]["_Y"])
    assert shards.obs.index[0] == "cell_1"


def test_loom_layers_and_kinds_of_attributes(tmp_path):
    values = np.arange(12).reshape(4, 3)
    with h5py.File(path := tmp_path / "a.loom", "w") as file:
        file["matrix"], file["layers/spliced"], file["layers/u"] = values / 7, values, 2 * values
        file["row_attrs/Gene"] = [b"a", b"b", b"c", b"d"]
        file["col_attrs/name"] = np.array([b"na&#239;ve", b"B", b"B"])
        file["col_attrs/kind"] = np.array([2, 1, 2], h5py.enum_dtype({"T": 1, "NK": 2}))
        logical = h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2})
        file["col_attrs/ok"] = np.array([0, 1, 2], logical)
        file["col_attrs/Clusterings"] = np.array([(5,), (6,), (5,)], [("0", "i4")])
    shards = shardify.convert(path, tmp_path / "out", label="kind", counts="spliced", layer="u")
    batch = loaded(shards, fields=["x", "u"])
    np.testing.assert_array_equal([batch["x"], batch["u"]], [values.T, 2 * values.T])
    assert list(shards.obs["kind"]) == ["NK", "T", "NK"]
    assert list(shards.obs["name"]) == ["naïve", "B", "B"]
    assert list(shards.obs["ok"]) == [False, True, pd.NA]
    assert list(shards.obs["Clusterings.0"]) == [5, 6, 5]


@pytest.mark.parametrize("form", ["object", "h5ad", "zarr"])
@pytest.mark.slow
def test_an_anndata_with_only_obsm(tmp_path, form):
    values = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
    obs = pd.DataFrame({"kind": list("ab" * 10)}, [f"ACGTACGT{i}" for i in range(20)])
    data = given = anndata.AnnData(obs=obs, obsm={"X_emb": values})
    if form != "object":
        getattr(data, f"write_{form}")(given := tmp_path / f"a.{form}")
    shards = shardify.convert(given, tmp_path / "out", label="kind")
    np.testing.assert_array_equal(loaded(shards)["X_emb"], values)
    served = next(iter(shardify.wds_loader(data, like=shards, batch_size=20, shuffle=False)))
    np.testing.assert_array_equal(served["X_emb"], values)
    export(shards, tmp_path / "back.h5ad", quiet=True)
    np.testing.assert_array_equal(anndata.read_h5ad(tmp_path / "back.h5ad").obsm["X_emb"], values)
