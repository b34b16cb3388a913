"""An export takes some cells, and loses nothing when its file is converted again."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import make_adata, run_cli
from stock import assert_same_matrix
from stored_cases import (
    HIERARCHY,
    STORED,
    assert_same_schema,
    by_name,
    quietly,
    tars_and_tables,
    write_inputs,
)

from shardify import ShardifyWarning, convert, open_shards, preview

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """It has its own panels, codes and totals, none of which obs and X alone would give."""
    folder = tmp_path_factory.mktemp("export")
    (folder / "tree.csv").write_text(HIERARCHY)
    (folder / "renames.csv").write_text("old,new\ntype 0,zebra\n")
    options = {"hierarchy": {"cell_type": folder / "tree.csv"}, "encoding": "packed", "genes": 0.6}
    out = quietly(
        write_inputs(folder, (0, 1, 2)), folder / "out", val=0.2, **STORED, **options
    ).path
    again = {"rename_labels": folder / "renames.csv", "where": "cell_type != 'type 1'"}
    return quietly(out, out, overwrite=True, **again)


def exported(shards, path, *flags):
    ran = run_cli("export", shards.path, path, *flags)
    assert ran.status == 0, ran.err
    return path


def test_an_export_converts_to_the_same_bytes_also_in_a_job_array(shards, tmp_path):
    path, out = exported(shards, tmp_path / "a.h5ad"), tmp_path / "out"
    assert shards.path.encode() not in path.read_bytes()
    for words in (
        ["plan", path, out],
        ["task", out, "encode"],
        ["task", out, "write"],
        ["finish", out],
    ):
        assert run_cli(*words).status == 0
    new = quietly(path, tmp_path / "new")
    assert_same_schema(new, shards)
    assert by_name(new) == by_name(shards)
    pd.testing.assert_frame_equal(new.obs, shards.obs)
    assert tars_and_tables(open_shards(out)) == tars_and_tables(new)


def test_where_and_split_choose_the_cells_as_anndata_and_convert_do(shards, tmp_path):
    whole = ad.read_h5ad(exported(shards, tmp_path / "whole.h5ad"))
    where = "_source != 'in1.h5ad' and age > 25"
    path = exported(
        shards, tmp_path / "a.h5ad", "--where", where, "--split", "train", "--memory", "500MB"
    )
    some, expected = ad.read_h5ad(path), whole[whole.obs.eval(f"{where} and _split == 'train'")]
    assert 0 < some.n_obs < whole.n_obs and list(some.obs_names) == list(expected.obs_names)
    assert_same_matrix(some.X, expected.X)
    assert_same_matrix(some.obsp["knn"], expected.obsp["knn"])
    np.testing.assert_array_equal(some.obsm["X_pca"], expected.obsm["X_pca"])
    assert "donor 0/1" not in some.obs["donor_id"].cat.categories
    filtered = quietly(shards, tmp_path / "filtered", where=f"{where} and _split == 'train'")
    new = quietly(path, tmp_path / "new")
    assert by_name(new) == by_name(filtered) and new.classes == shards.classes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--where", "age > 100"], "holds for no cell"),
        (["--where", "agee > 1"], "Did you mean 'age'"),
        (["--split", "test"], "has no split 'test'"),
        (["--memory", "1MB"], "--memory must be"),
    ],
)
def test_a_bad_choice_writes_nothing(shards, tmp_path, flags, cause):
    ran = run_cli("export", shards.path, tmp_path / "a.h5ad", *flags)
    assert (ran.status, cause in ran.err, list(tmp_path.iterdir())) == (1, True, [])


def test_columns_that_h5ad_cannot_hold_get_their_types_back(tmp_path):
    adata = make_adata((2, 1))
    adata.obs = adata.obs.assign(
        day=pd.to_datetime(["2020-01-02", None, "2021-05-06"]),
        gaps=["a", np.nan, "b"],
        nones=["a", None, "b"],
        mixed=[1, "x", 2.5],
        real=pd.array([0.5, None, 1]),
        count=pd.array([1, None, 3]),
        nullable=pd.array(["a", None, ""], "string"),
        bins=pd.cut([1, 5, 9], [0, 3, 10, 20]),
        **{"age/years": 1},
    )
    old = quietly(adata, tmp_path / "old")
    new = quietly(exported(old, tmp_path / "a.h5ad"), tmp_path / "new")
    pd.testing.assert_frame_equal(new.obs, old.obs)
    assert new.obs["nones"].iloc[1] is old.obs["nones"].iloc[1]
    assert_same_schema(new, old)


def test_modalities_and_entries_that_some_cells_lack_come_back(tmp_path):
    import mudata

    rna, rng = make_adata((3, 3)), np.random.default_rng(0)
    protein = ad.AnnData(rng.integers(0, 9, (4, 3)).astype(np.float32), rna.obs.iloc[1:5, :0])
    peaks = ad.AnnData(sp.random(5, 5000, 0.002, "csr", np.float32, rng), rna.obs.iloc[:5, :0])
    peaks.var_names = [f"peak{n}" for n in range(5000)]
    mudata.MuData({"rna": rna, "protein": protein, "atac": peaks}).write(tmp_path / "a.h5mu")
    other = make_adata((2, 2), prefix="other")
    other.obsm["X_pca"] = rng.random((4, 2))
    sets = [
        quietly(tmp_path / "a.h5mu", tmp_path / "a"),
        quietly(other, tmp_path / "b", obsm="X_pca"),
    ]
    old = quietly(sets, tmp_path / "old")
    new = quietly(exported(old, tmp_path / "a.h5ad"), tmp_path / "new")
    assert new.fields == old.fields and len(old.fields) == 4
    assert by_name(new) == by_name(old)


@pytest.mark.slow
def test_an_export_may_be_saved_as_zarr(tmp_path):
    inputs = [make_adata((2, 2), genes=3), make_adata((1, 1), genes=5, prefix="b")]
    (tmp_path / "renames.csv").write_text("old,new\ntype 0,zebra\n")
    old = quietly(inputs, tmp_path / "old", rename_labels=tmp_path / "renames.csv")
    ad.read_h5ad(exported(old, tmp_path / "a.h5ad")).write_zarr(tmp_path / "a.zarr")
    new = quietly(tmp_path / "a.zarr", tmp_path / "new")
    assert_same_schema(new, old)
    assert by_name(new) == by_name(old)


def test_the_object_of_an_export_gets_a_warning(shards, tmp_path):
    with pytest.warns(ShardifyWarning, match="Save it, and give the path"):
        preview(ad.read_h5ad(exported(shards, tmp_path / "a.h5ad")))


def test_edits_of_the_file_count(shards, tmp_path):
    adata = ad.read_h5ad(exported(shards, tmp_path / "a.h5ad"))[::2, 2:].copy()
    adata.obs["cell_type"] = ["new", *adata.obs["cell_type"][1:]]
    adata.X *= 2
    adata.write_h5ad(tmp_path / "edited.h5ad")
    new, old = quietly(tmp_path / "edited.h5ad", tmp_path / "new"), by_name(shards)
    assert new.classes == [*shards.classes, "new"]
    assert new.labels.tolist() == [len(shards.classes), *shards.labels[2::2]]
    np.testing.assert_array_equal(new.obs["_total_counts"], adata.X.toarray().sum(axis=1))
    for name, cell in by_name(new).items():
        assert cell["measured"] == old[name]["measured"] & set(adata.var_names)


@pytest.mark.parametrize("layer", [None, "counts"])
def test_a_change_to_the_last_count_is_seen(tmp_path, monkeypatch, layer):
    monkeypatch.setattr("shardify._sources.stored.export_record._BLOCK_VALUES", 1 << 15)
    counts = np.random.default_rng(0).integers(1, 9, (400, 200)).astype(np.float32)
    shards = quietly(ad.AnnData(sp.csr_matrix(counts)), tmp_path / "old", no_label=True)
    adata = ad.read_h5ad(exported(shards, tmp_path / "a.h5ad"))
    counts[-1, -1] += 50
    if layer:
        adata.layers[layer] = sp.csr_matrix(counts)
    else:
        adata.X.data[-1] += 50
    adata.write_h5ad(tmp_path / "edited.h5ad")
    new = quietly(tmp_path / "edited.h5ad", tmp_path / "new")
    np.testing.assert_array_equal(new.obs["_total_counts"], counts.sum(axis=1))
    np.testing.assert_array_equal(new.take([399], output="numpy")["x"], counts[-1:])


@pytest.mark.parametrize("edit", ["shuffle", "record"])
def test_a_file_that_no_longer_fits_its_record_is_an_ordinary_h5ad(shards, tmp_path, edit):
    adata = ad.read_h5ad(exported(shards, tmp_path / "a.h5ad"))
    if edit == "shuffle":
        adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    else:
        adata.uns["shardify"] = "{}"
    adata.write_h5ad(tmp_path / "edited.h5ad")
    with pytest.warns(ShardifyWarning, match="converted like any h5ad"):
        new = convert(tmp_path / "edited.h5ad", tmp_path / "new", quiet=True)
    assert set(new.obs["_source"]) == {"edited.h5ad"} and len(new) == len(shards)
