import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from builders import make_adata, run_cli
from stock import assert_same_matrix

from shardify import convert

pytestmark = pytest.mark.filterwarnings("ignore")

FILES = {
    "anndata_v0_5_0": ("bulk_labels", "X"),
    "anndata_v0_7_8": ("obs_cat", "raw"),
    "anndatar_example": ("leiden", "counts"),
    "cas_no_obs": (None, "X"),
    "example_invalid_CL": ("cell_type_ontology_term_id", "raw"),
    "example_valid": ("cell_type_ontology_term_id", "raw"),
    "human_cellxgene_sample": ("cell_type", "X"),
    "mouse_cellxgene": ("major_brain_region", "X"),
    "scp1884": ("Celltype", "X"),
    "scp_dense_counts": ("cell_type__ontology_label", "X"),
    "scp_duplicate_cells": (None, "X"),
    "small_perturbations": ("genetic_perturbation_strategy", "X"),
    "soma_csc": ("groups", "X"),
    "soma_empty_cells": (None, "X"),
    "soma_nan_labels": ("groups", "X"),
    "soma_nan_values": ("louvain", "X"),
    "zellkonverter_example": ("louvain", "counts"),
    "zheng68k": ("celltype", "X"),
}


def there_and_back(path, folder, label, *flags):
    labelled = ["--label", label] if label else ["--no-label"]
    flags = (*flags, "--no-ontology")
    for words in (
        [path, folder / "out", *labelled, *flags],
        ["export", folder / "out", folder / "b"],
    ):
        ran = run_cli(*words)
        assert ran.status == 0, ran.err
    return ad.read_h5ad(folder / "b")


def assert_holds(back, adata, which):
    matrix = adata.raw.X if which == "raw" else adata.X if which == "X" else adata.layers[which]
    var = adata.raw.var if which == "raw" else adata.var
    assert_same_matrix(back.X, matrix)
    assert back.X.dtype == matrix.dtype
    for ours, theirs in ((back.obs, adata.obs), (back.var.set_axis(var.index), var)):
        pd.testing.assert_frame_equal(
            ours[list(theirs.columns)], theirs, check_index_type=False, check_column_type=False
        )


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_a_real_file_comes_back_as_anndata_reads_it(shared_data, tmp_path, name):
    path, (label, which) = shared_data / "h5ad" / f"{name}.h5ad", FILES[name]
    encoding = ("plain", "packed")[list(FILES).index(name) % 2]
    back = there_and_back(path, tmp_path, label, "--encoding", encoding)
    assert_holds(back, ad.read_h5ad(path), which)


@pytest.mark.slow
def test_a_zarr_store_comes_back(shared_data, tmp_path):
    path = shared_data / "other/anndata_v0_7_8.zarr.zip"
    with zarr.storage.ZipStore(path, mode="r") as store:
        assert_holds(there_and_back(path, tmp_path, "obs_cat"), ad.read_zarr(store), "raw")


@pytest.mark.slow
def test_a_cell_ranger_file_comes_back_as_scanpy_reads_it(shared_data, tmp_path):
    import scanpy as sc

    path = shared_data / "other/10x_v3_filtered_feature_bc_matrix.h5"
    back, adata = there_and_back(path, tmp_path, None), sc.read_10x_h5(path)
    assert_same_matrix(back.X, adata.X)
    assert list(back.obs_names) == list(adata.obs_names)
    assert list(back.var_names) == list(adata.var["gene_ids"])


def test_repeated_genes_come_back_summed(shared_data, tmp_path):
    path = shared_data / "h5ad/scp_duplicate_genes.h5ad"
    summed = ad.read_h5ad(path).to_df().T.groupby(level=0, sort=False).sum().T
    pd.testing.assert_frame_equal(there_and_back(path, tmp_path, None).to_df(), summed)


def test_the_file_without_a_matrix_is_refused_with_the_cause(shared_data, tmp_path):
    ran = run_cli(shared_data / "h5ad/soma_no_x.h5ad", tmp_path / "out", "--label", "louvain")
    assert (ran.status, "has no matrix" in ran.err) == (1, True)


@pytest.mark.slow
def test_layers_and_obsm_come_back_and_an_export_converts_again(tmp_path):
    adata = make_adata()
    adata.layers["spliced"] = adata.X * 0.5
    adata.obsm["X_pca"] = np.random.default_rng(0).random((58, 3))
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    for folder in (tmp_path / "once", tmp_path / "twice"):
        flags = ["--layer", "spliced", "--obsm", "X_pca", "--val", "0.2"]
        back, path = there_and_back(path, folder, "cell_type", *flags), folder / "b"
        assert_holds(back, adata, "X")
        assert_same_matrix(back.layers["spliced"], adata.layers["spliced"])
        np.testing.assert_array_equal(back.obsm["X_pca"], adata.obsm["X_pca"])
        path = path.rename(folder / "b.h5ad")


def test_sums_that_outgrow_the_inputs_type_are_widened(tmp_path):
    adata = ad.AnnData(sp.csr_matrix(np.array([[200, 100, 1]], np.uint8)))
    adata.var_names = ["a", "a", "b"]
    convert(adata, tmp_path / "out", no_label=True)
    run_cli("export", tmp_path / "out", tmp_path / "b.h5ad")
    assert ad.read_h5ad(tmp_path / "b.h5ad").X.toarray().tolist() == [[300, 1]]


def test_columns_that_differ_between_inputs_are_all_written(tmp_path):
    first, second = make_adata((2,)), make_adata((2,), seed=1, prefix="other")
    first.obs = first.obs.assign(mixed=[1, 2], flag=True, text="t", day=pd.Timestamp("2020-01-02"))
    first.obs["a/b"], first.obs["blank"] = 1.5, None
    second.obs = second.obs.assign(mixed=["a", "b"], count=[1, 2], real=pd.array([0.5, None]))
    convert([first, second], tmp_path / "out")
    assert run_cli("export", tmp_path / "out", tmp_path / "b.h5ad").status == 0
    obs = ad.read_h5ad(tmp_path / "b.h5ad").obs
    assert list(obs["mixed"]) == ["1", "2", "a", "b"]
    present = obs[["flag", "text", "day", "count", "real", "blank"]].notna().sum()
    assert list(present) == [2, 2, 2, 2, 1, 0]


def test_export_replaces_a_file_only_when_asked_and_only_for_cells(tmp_path):
    convert(make_adata(), tmp_path / "out")
    (path := tmp_path / "b.h5ad").write_text("mine")
    assert "--overwrite" in run_cli("export", tmp_path / "out", path).err
    convert([{"v": np.zeros(2)}], tmp_path / "arrays", no_label=True)
    assert "does not hold cells" in run_cli("export", tmp_path / "arrays", path, "--overwrite").err
    assert path.read_text() == "mine"
    assert run_cli("export", tmp_path / "out", path, "--overwrite").status == 0
