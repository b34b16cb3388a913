import anndata as ad
import pandas as pd
import pytest
import zarr
from cell_inputs import assert_same, prepared, read_fields, read_matrix, source_of

from shardify import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

CHOICES = {
    "anndata_v0_5_0": ("X", "other"),
    "anndata_v0_7_8": ("raw.X", "counts"),
    "anndatar_example": ("layers/counts", "counts"),
    "cas_no_obs": ("X", "counts"),
    "example_invalid_CL": ("raw.X", "counts"),
    "example_valid": ("raw.X", "counts"),
    "human_cellxgene_sample": ("X", "counts"),
    "mouse_cellxgene": ("X", "counts"),
    "scp1884": ("X", "counts"),
    "scp_dense_counts": ("X", "counts"),
    "scp_duplicate_cells": ("X", "counts"),
    "scp_duplicate_genes": ("X", "counts"),
    "small_perturbations": ("X", "counts"),
    "soma_csc": ("X", "other"),
    "soma_empty_cells": ("X", "counts"),
    "soma_nan_labels": ("X", "other"),
    "soma_nan_values": ("X", "other"),
    "zellkonverter_example": ("layers/counts", "counts"),
    "zheng68k": ("X", "counts"),
}


def assert_reads_as(path, adata, scratch):
    matrices = {"X": adata.X} | {name: adata.layers[name] for name in adata.layers if name}
    if adata.raw is not None:
        matrices["raw"] = adata.raw.X
    for name, matrix in matrices.items():
        source = source_of(path, counts=name)
        assert_same(read_matrix(source, scratch), matrix)
        var = adata.raw.var if name == "raw" else adata.var
        for ours, theirs in ((source.obs(), adata.obs), (source.genes().var, var)):
            pd.testing.assert_frame_equal(
                ours, theirs, check_index_type=False, check_column_type=False
            )


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.slow
def test_every_matrix_and_table_reads_as_anndata_reads_it(shared_data, tmp_path, name):
    path = shared_data / "h5ad" / f"{name}.h5ad"
    genes = source_of(path).genes()
    assert (genes.matrix, genes.values) == CHOICES[name]
    assert_reads_as(path, ad.read_h5ad(path), tmp_path)


def test_the_file_without_a_matrix_is_refused_with_the_cause(shared_data):
    with pytest.raises(InputError, match=r"soma_no_x\.h5ad has no matrix"):
        source_of(shared_data / "h5ad/soma_no_x.h5ad")


@pytest.mark.slow
def test_a_zipped_zarr_store_reads_as_anndata_reads_it(shared_data, tmp_path):
    path = shared_data / "other/anndata_v0_7_8.zarr.zip"
    with zarr.storage.ZipStore(path, mode="r") as store:
        assert_reads_as(path, ad.read_zarr(store), tmp_path)


@pytest.mark.slow
def test_a_cell_ranger_file_reads_as_scanpy_reads_it(shared_data, tmp_path):
    import scanpy as sc

    path = shared_data / "other/10x_v3_filtered_feature_bc_matrix.h5"
    source, adata = source_of(path), sc.read_10x_h5(path, gex_only=False)
    genes = source.genes()
    assert_same(read_matrix(source, tmp_path), adata.X)
    assert list(source.obs().index) == list(adata.obs_names)
    assert list(genes.ids) == list(adata.var.gene_ids)
    assert list(genes.symbols) == list(adata.var_names)
    assert list(genes.var.feature_types) == list(adata.var.feature_types)


def test_ids_come_from_a_column_where_the_index_is_row_numbers(shared_data):
    genes = source_of(shared_data / "h5ad/mouse_cellxgene.h5ad").genes()
    assert list(genes.ids) == list(genes.var.ensembl_id)
    assert list(genes.symbols) == list(genes.var.feature_name)


def test_the_organism_comes_from_uns(shared_data):
    path = shared_data / "h5ad/small_perturbations.h5ad"
    assert source_of(path).genes().organism == ad.read_h5ad(path).uns["organism_ontology_term_id"]


def test_obsm_is_read_from_the_oldest_layout(shared_data, tmp_path):
    path = shared_data / "h5ad/anndata_v0_5_0.h5ad"
    source = source_of(path, obsm="X_umap")
    fields = read_fields(source, prepared(source, tmp_path))
    assert_same(fields["X_umap"], ad.read_h5ad(path).obsm["X_umap"])
