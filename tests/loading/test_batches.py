"""What a batch of cells holds: obs columns, genes, layers and the measured mask."""

import inspect
import logging

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy
import torch
from builders import ROOT, make_adata, run_cli
from loader_cases import gathered

from shardify import (
    Dense,
    HighlyVariable,
    InputError,
    ShardifyWarning,
    Sparse,
    convert,
    wds_loader,
)

NAN = float("nan")
COLUMNS = {
    "category": (pd.Categorical(["b", None, "a", "unknown"]), torch.int64, [1, -1, 0, -1]),
    "numbered": (pd.Categorical([10, 2, 2, 7]), torch.int64, [2, 0, 0, 1]),
    "text": (np.array(["y", "x", None, "y"], object), torch.int64, [1, 0, -1, 1]),
    "int8": (np.array([-128, 0, 1, 127], np.int8), torch.int64, [-128, 0, 1, 127]),
    "uint32": (np.array([2**32 - 1, 0, 1, 2], np.uint32), torch.int64, [2**32 - 1, 0, 1, 2]),
    "uint64": (np.array([2**63, 0, 1, 2], np.uint64), torch.uint64, [2**63, 0, 1, 2]),
    "bool": ([True, False, True, True], torch.bool, [True, False, True, True]),
    "float32": (np.array([0.5, NAN, 1, 2], np.float32), torch.float32, [0.5, NAN, 1, 2]),
    "float64": ([0.1, NAN, 1, 2], torch.float64, [0.1, NAN, 1, 2]),
    "nullable": (pd.array([1, 2, 3, 4], "Int32"), torch.int64, [1, 2, 3, 4]),
    "int_na": (pd.array([1, None, 3, 4], "Int32"), torch.float64, [1, NAN, 3, 4]),
    "bool_na": (pd.array([True, None, False, True], "boolean"), torch.float64, [1, NAN, 0, 1]),
    "date": (pd.to_datetime(["2021-01-01", "2020-05-01"] * 2), torch.int64, [1, 0, 1, 0]),
    "cluster": ([30, 4, 4, 30], torch.int64, [1, 0, 0, 1]),
}


@pytest.mark.parametrize("source", ["shards", "adata"])
@pytest.mark.slow
def test_obs_columns_come_as_numbers_or_as_codes(tmp_path, source):
    adata = make_adata((4,))
    for name, (values, _, _) in COLUMNS.items():
        adata.obs[name] = values
    shards = convert(adata, tmp_path, label="cluster", quiet=True)
    given = {"shards": adata, "like": shards} if source == "adata" else {"shards": shards}
    (batch,) = wds_loader(**given, obs=COLUMNS, shuffle=False)
    for name, (_, dtype, values) in COLUMNS.items():
        assert batch["obs"][name].dtype == dtype, name
        np.testing.assert_equal(batch["obs"][name].tolist(), values, name)


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.slow
def test_a_real_file_comes_back_as_anndata_reads_it(shared_data, tmp_path, encoding):
    path = shared_data / "h5ad" / "mouse_cellxgene.h5ad"
    adata, shards = ad.read_h5ad(path), convert(path, tmp_path, encoding=encoding, quiet=True)
    encoder = shards.schema.encoders["major_brain_region"]
    for batch in wds_loader(shards, obs=["major_brain_region", "_total_counts"]):
        cells = adata[batch["index"].numpy()]
        assert batch["x"].dtype == torch.float32
        assert np.array_equal(batch["x"], cells.X.toarray())
        assert [shards.classes[code] for code in batch["label"]] == list(cells.obs["cell_type"])
        regions = encoder.decode(batch["obs"]["major_brain_region"]).tolist()
        assert regions == [None if pd.isna(r) else r for r in cells.obs["major_brain_region"]]
        assert np.array_equal(batch["obs"]["_total_counts"], cells.X.toarray().sum(axis=1))


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    adata = make_adata()
    adata.var["feature_name"] = [f"Sym{i}" for i in range(30)]
    adata.layers["spliced"] = make_adata(seed=1).X
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=(58, 3))
    folder = tmp_path_factory.mktemp("layered")
    return convert(adata, folder, layer="spliced", obsm="X_pca", quiet=True), adata


@pytest.mark.parametrize("collate", ["dense", "sparse"])
def test_genes_come_in_the_order_asked_for_in_every_layer(layered, collate):
    shards, adata = layered
    genes, columns = iter(["Sym7", adata.var_names[2], "Sym29"]), [7, 2, 29]
    loader = wds_loader(shards, genes=genes, fields=["x", "spliced", "X_pca"], collate=collate)
    (batch,) = loader
    cells = adata[batch["index"].numpy(), columns]
    assert np.array_equal(batch["x"].to_dense(), cells.X.toarray())
    assert np.array_equal(batch["spliced"].to_dense(), cells.layers["spliced"].toarray())
    assert np.array_equal(batch["X_pca"], cells.obsm["X_pca"])
    assert list(loader.var.index) == list(cells.var_names)


def test_layers_and_obsm_come_only_on_request(layered):
    assert set(next(iter(wds_loader(layered[0])))) == {"x", "label", "index"}
    assert set(next(iter(wds_loader(layered[0], fields="X_pca")))) == {"X_pca", "label", "index"}


def test_numpy_output_has_arrays_and_scipy_matrices(layered):
    shards, adata = layered
    (batch,) = wds_loader(shards, collate="sparse", output="numpy", obs="age", shuffle=False)
    assert (batch["x"] != adata.X).nnz == 0
    assert type(batch["label"]) is type(batch["obs"]["age"]) is np.ndarray


@pytest.mark.parametrize("collate", [Dense(dtype="bfloat16"), Sparse(dtype="float16")], ids=repr)
@pytest.mark.slow
def test_types_that_numpy_or_scipy_lack_come_only_as_tensors(layered, collate):
    (batch,) = wds_loader(layered[0], collate=collate)
    assert batch["x"].dtype == getattr(torch, collate.dtype)
    with pytest.raises(InputError, match="output='numpy'"):
        list(wds_loader(layered[0], collate=collate, output="numpy"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"genes": ["sym12"]}, "Did you mean 'Sym12'"),
        ({"genes": []}, "genes is empty"),
        ({"genes": {"Sym1", "Sym2"}}, "order differs from run to run"),
        ({"genes": 2000}, "HighlyVariable"),
        ({"genes": HighlyVariable(5, batch="donor")}, "Did you mean 'donor_id'"),
        ({"fields": ["splice"]}, "Did you mean 'spliced'"),
        ({"fields": []}, "fields is empty"),
        ({"obs": ["donorid"]}, "Did you mean 'donor_id'"),
        ({"output": "jax"}, "'torch' or 'numpy'"),
        ({"transform": "log"}, "a function of the batch"),
        ({"sample_transform": dict}, "For cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_contents_are_refused_with_a_remedy(layered, arguments, message):
    with pytest.raises(InputError, match=message):
        wds_loader(layered[0], **arguments)


def test_the_mask_says_what_each_cells_input_measured_across_an_append(tmp_path):
    whole = [make_adata(seed=i, prefix=f"file{i}-") for i in range(3)]
    inputs = [whole[0][:, :20].copy(), whole[1][:, 4:24].copy(), whole[2][:, 8:].copy()]
    convert(inputs[:2], tmp_path, quiet=True)
    shards = convert(inputs[2], tmp_path, append=True, quiet=True)
    frames = pd.concat([adata.to_df() for adata in inputs])[shards.var.index]
    with pytest.warns(ShardifyWarning, match="not measured") as caught:
        loader = wds_loader(shards, batch_size=32)
        batches = list(loader)
    assert len(caught) == 1
    for batch in batches:
        expected = frames.iloc[batch["index"].numpy()]
        assert np.array_equal(batch["measured"], expected.notna())
        assert np.array_equal(batch["x"], expected.fillna(0))
    assert "measured" not in next(iter(wds_loader(shards, genes=whole[0].var_names[8:20])))


def test_embeddings_line_up_with_the_genes_being_loaded(tmp_path):
    adata = make_adata()
    table = pd.DataFrame(np.arange(60.0).reshape(20, 3), adata.var_names[:9:-1], list("abc"))
    table.to_parquet(tmp_path / "table.parquet")
    shards = convert(adata, tmp_path / "out", genes=tmp_path / "table.parquet", quiet=True)
    for genes in (None, adata.var_names[[12, 28, 15]]):
        loader = wds_loader(shards, genes=genes, shuffle=False)
        names = table.index if genes is None else genes
        assert np.array_equal(loader.gene_embeddings(), table.loc[names])
        assert np.array_equal(gathered(loader, "x"), adata[:, names].X.toarray())


@pytest.mark.parametrize("batch", [None, "donor_id"])
@pytest.mark.slow
def test_variable_genes_are_scanpys_on_the_training_split_computed_or_stored(
    tmp_path, caplog, batch
):
    adata, rng = make_adata((300, 100), genes=300, donors=2), np.random.default_rng(0)
    shapes = np.exp(rng.normal(0, 1, 300))
    means = np.exp(rng.normal(2.5, 1, 300)) * rng.gamma(shapes, 1 / shapes, adata.shape)
    adata.X = rng.poisson(means).astype(np.float32)
    shards = convert(adata, tmp_path, val_where="age > 65", quiet=True)
    train = adata[adata.obs["age"] <= 65].copy()
    scanpy.pp.highly_variable_genes(train, flavor="seurat_v3", n_top_genes=40, batch_key=batch)
    expected = train[:, train.var["highly_variable"]]

    caplog.set_level(logging.INFO, "shardify")
    for stored in (False, True):
        if stored:
            assert not run_cli("stats", tmp_path, *(["--batch", batch] if batch else [])).status
        caplog.clear()
        loader = wds_loader(shards.path, genes=HighlyVariable(40, batch), shuffle=False)
        assert ("Computing gene statistics" in caplog.text) != stored
        assert list(loader.var.index) == list(expected.var_names)
        assert np.array_equal(gathered(loader, "x"), expected.X.toarray())


def test_variable_genes_need_counts(tmp_path):
    adata = make_adata()
    adata.X = adata.X / 3
    with pytest.warns(ShardifyWarning, match="no counts"):
        shards = convert(adata, tmp_path, quiet=True)
    with pytest.raises(InputError, match="not counts"):
        wds_loader(shards, genes=HighlyVariable(5))


def test_the_loading_page_has_every_argument_in_a_table():
    lines = (ROOT / "docs" / "loading.md").read_text().splitlines()
    listed = " ".join(line.split("|")[1] for line in lines if line.startswith("|"))
    arguments = list(inspect.signature(wds_loader).parameters)[1:]
    assert [name for name in arguments if f"`{name}`" not in listed] == []
