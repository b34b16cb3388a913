"""The genes that a loader chooses for `HighlyVariable`, against scanpy."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from count_matrices import counts, seurat_v3
from scipy import sparse

from shardify import HighlyVariable, InputError, ShardifyWarning, convert, wds_loader


def converted(folder, matrix, batches=None):
    """A shard set of these counts. `batches` gives each cell's donor, or -1 if it is unknown."""
    adata = anndata.AnnData(sparse.csr_matrix(matrix))
    adata.var_names = [f"g{column}" for column in range(adata.n_vars)]
    if batches is not None:
        adata.obs["donor"] = pd.Categorical.from_codes(batches, list("abc"))
    return convert(adata, folder, no_label=True, encoding="packed", quiet=True)


def chosen(shards, which):
    return shards.var.index.get_indexer(wds_loader(shards, genes=which).var.index)


@pytest.mark.slow
def test_variable_genes_of_a_real_file_are_scanpys(shared_data, tmp_path):
    matrix = anndata.read_h5ad(shared_data / "h5ad/mouse_cellxgene.h5ad").X
    donors = np.arange(1000) % 2
    shards = converted(tmp_path, matrix, donors)
    for batch, batches in (None, None), ("donor", donors):
        expected = np.flatnonzero(seurat_v3(matrix, 300, batches)["highly_variable"])
        np.testing.assert_array_equal(chosen(shards, HighlyVariable(300, batch)), expected)


@pytest.mark.filterwarnings("ignore:2 of 300 cells have no known 'donor'")
def test_a_batch_too_small_to_fit_is_left_out_with_a_warning(tmp_path):
    matrix, batches = counts(4), np.r_[np.arange(297) % 2, 2, -1, -1]
    shards = converted(tmp_path, matrix, batches)
    with pytest.warns(ShardifyWarning, match="in 1 of the 'donor' batches"):
        shards.gene_statistics("donor")
    expected = np.flatnonzero(seurat_v3(matrix[:297], 30, batches[:297])["highly_variable"])
    np.testing.assert_array_equal(chosen(shards, HighlyVariable(30, "donor")), expected)


def test_asking_for_more_genes_than_there_are_gives_all_and_warns(tmp_path):
    shards = converted(tmp_path, counts(5))
    with pytest.warns(ShardifyWarning, match="only 400"):
        assert len(chosen(shards, HighlyVariable(999))) == 400


def test_too_few_genes_for_a_fit_is_an_error_only_when_genes_are_chosen(tmp_path):
    shards = converted(tmp_path, counts(0, 30, 5))
    assert len(shards.gene_statistics()) == 5
    with pytest.raises(InputError, match="Too few genes vary"):
        chosen(shards, HighlyVariable(2))


@pytest.mark.parametrize("arguments", [(0,), (2.5,), (True,), ("9",), (5, ["a"])])
def test_highly_variable_refuses_what_is_no_count_or_column(arguments):
    with pytest.raises(InputError):
        HighlyVariable(*arguments)


def test_highly_variable_is_a_picklable_value():
    assert pickle.loads(pickle.dumps(HighlyVariable(np.int64(5), "b"))) == HighlyVariable(5, "b")
