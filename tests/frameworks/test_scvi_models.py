"""SCVI, SCANVI and TOTALVI train from shards, and then work on an AnnData like any other model."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from builders import make_adata
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from scvi.model import SCANVI, SCVI, TOTALVI

from shardify import InputError, MaxRepeats, Sets, ShardifyWarning, convert
from shardify.scvi import ScviDataModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SMALL = {"n_hidden": 16, "n_latent": 3}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "max_epochs": 1}
COVARIATES = {
    "batch_key": "donor_id",
    "categorical_covariate_keys": ["lane", "sex"],
    "continuous_covariate_keys": ["age"],
}
LABELS = {"labels_key": "known", "unlabeled_category": "to do"}


def cells(seed=0, donor="donor"):
    """Each type has a marker gene, a quarter have a label, and the counts are in a layer."""
    adata = make_adata((30, 30, 20), seed=seed, donors=2)
    obs, counts = adata.obs, adata.X.toarray()
    counts[np.arange(80), obs["cell_type"].cat.codes] = 200
    obs["donor_id"] = np.repeat([f"{donor} b", f"{donor} a"], 40)  # Not in sorted order.
    obs["lane"], obs["age"] = pd.Categorical(7 - np.arange(80) % 2), obs["age"] / 100
    obs["sex"] = pd.Categorical(np.resize(["male", "male", "female"], 80))  # Nor are these.
    obs["day"] = np.resize(pd.to_datetime(["2021-02-02", "2020-01-01"]), 80)
    obs["known"] = obs["cell_type"].astype(str).where(np.arange(80) % 4 == 0, "to do")
    proteins = np.random.default_rng(seed).poisson(20, (80, 4)).astype(np.float32)
    proteins[40:, 3] = 0
    obsm = {"adt": pd.DataFrame(proteins, obs.index, list("wxyz"))}
    return anndata.AnnData(np.log1p(counts), obs, adata.var, layers={"counts": counts}, obsm=obsm)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "out"
    return convert(cells(), out, obsm="adt", val=16, quiet=True)


def assert_same_latent(model, data, loaded):
    expected = model.get_latent_representation(dataloader=data.inference_dataloader(model))
    np.testing.assert_allclose(loaded.get_latent_representation(), expected, atol=1e-5)


def map_query(model_class, path, query):
    mapped = model_class.load_query_data(query, str(path), accelerator="cpu")
    mapped.train(**QUIET)
    assert np.isfinite(mapped.get_latent_representation()).all()
    return mapped


class Record(Callback):
    def __init__(self):
        self.pairs = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.pairs.append([one["index"].tolist() for one in batch])


@pytest.mark.parametrize("keys", [{}, COVARIATES, {"batch_key": "lane"}])
def test_scvi_has_the_registry_of_setup_anndata_and_loads_on_the_anndata(shards, tmp_path, keys):
    data, adata = ScviDataModule(shards, **keys), cells()
    model = SCVI(registry=data.registry, encode_covariates=True, **SMALL)
    model.train(datamodule=data, **QUIET)
    SCVI.setup_anndata(adata, layer="counts", **keys)
    theirs = SCVI(adata, **SMALL).registry
    assert model.registry["setup_args"] == theirs["setup_args"]
    for name, field in theirs["field_registries"].items():
        ours = model.registry["field_registries"][name]
        assert ours["data_registry"] == field["data_registry"]
        assert ours["state_registry"].keys() == field["state_registry"].keys()
        assert ours["summary_stats"] | {"n_cells": 0} == field["summary_stats"] | {"n_cells": 0}
    model.save(tmp_path / "model")
    assert_same_latent(model, data, SCVI.load(tmp_path / "model", cells(), accelerator="cpu"))
    query = cells(1, "new")
    del query.obs["cell_type"]
    map_query(SCVI, tmp_path / "model", query)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_querys_covariates_get_the_codes_that_the_model_records(shards, tmp_path, is_prepared):
    data = ScviDataModule(shards, batch_key="day", categorical_covariate_keys=["sex", "donor_id"])
    model = data.create_model(SCVI, **SMALL)
    model.is_trained = True
    model.save(tmp_path / "model")
    query = cells(1, "new")
    given = data.prepare_anndata(query) if is_prepared else query.copy()
    mapped = SCVI.load_query_data(given, str(tmp_path / "model"), accelerator="cpu")
    codes = mapped.adata_manager.get_from_registry("extra_categorical_covs")
    for key, names in mapped.get_state_registry("extra_categorical_covs").mappings.items():
        assert list(names[codes[key].to_numpy()]) == list(query.obs[key])
    assert list(codes["sex"][:3]) == [0, 0, 1] and mapped.summary_stats.n_batch == 2


def test_a_continuous_covariate_may_be_missing_in_cells_that_are_left_out(tmp_path):
    adata = make_adata()
    adata.obs["dose"] = np.where(adata.obs["cell_type"] == "type 0", np.nan, 0.5)
    shards, treated = convert(adata, tmp_path / "out", quiet=True), "cell_type != 'type 0'"
    data = ScviDataModule(shards, continuous_covariate_keys="dose", where=treated)
    assert next(iter(data.inference_dataloader()))["extra_continuous_covs"].eq(0.5).all()
    with pytest.raises(InputError, match="'dose' is missing"):
        ScviDataModule(shards, continuous_covariate_keys="dose", train={"where": treated})


def test_an_anndata_is_prepared_for_two_batch_keys_and_chosen_genes(shards, tmp_path):
    genes = list(shards.var.index[20::-1])
    data = ScviDataModule(shards, batch_key=["donor_id", "lane"], genes=genes)
    model = data.create_model(SCVI, encode_covariates=True, **SMALL)
    data.train_model(model, **QUIET)
    model.save(tmp_path / "model")
    loaded = SCVI.load(tmp_path / "model", data.prepare_anndata(cells()), accelerator="cpu")
    assert_same_latent(model, data, loaded)
    # This sets the AnnData up again, and must number the batches as before.
    scanvi = SCANVI.from_scvi_model(loaded, **LABELS)
    assert list(scanvi.get_state_registry("batch").categorical_mapping) == list(data.batch_labels)
    query = cells(1, "new")[:, 1:].copy()
    del query.obs["cell_type"]
    prepared = data.prepare_anndata(query)
    np.testing.assert_array_equal(
        prepared.X.toarray()[:, :-1], query[:, genes[:-1]].layers["counts"]
    )
    assert not prepared.X[:, -1].nnz
    mapped = map_query(SCVI, tmp_path / "model", prepared)
    assert mapped.summary_stats.n_batch == 8
    labelled = ScviDataModule(shards, batch_key=["donor_id", "lane"], genes=genes, **LABELS)
    assert labelled.create_model(SCANVI, pretrained=mapped).summary_stats.n_batch == 8
    del query.obs["lane"]
    with pytest.raises(InputError, match="no obs column 'lane'"):
        data.prepare_anndata(query)


@pytest.mark.parametrize("way", ["create_model", "constructor", "pretrained", "from_scvi_model"])
def test_scanvi_learns_from_the_labelled_cells_and_maps_a_query(shards, tmp_path, way):
    scvi.settings.seed = 0
    data, adata = ScviDataModule(shards, batch_size=32, **COVARIATES, **LABELS), cells()
    if way == "create_model":
        model = data.create_model(SCANVI, **SMALL)
    elif way == "constructor":
        model = SCANVI(registry=data.registry, datamodule=data, **SMALL)
    else:
        first = ScviDataModule(shards, **COVARIATES) if way == "pretrained" else data
        start = first.create_model(SCVI, **SMALL)
        first.train_model(start, **QUIET)
        if way == "pretrained":
            model = data.create_model(SCANVI, pretrained=start)
        else:
            model = SCANVI.from_scvi_model(start, "to do", datamodule=data)
        assert torch.equal(model.module.px_r, start.module.px_r)
    record, learns = Record(), way == "create_model"
    options = QUIET | {"max_epochs": 20 if learns else 1, "plan_kwargs": {"lr": 0.02}}
    model.train(datamodule=data, callbacks=[record], **options)
    train = (shards.obs["_split"] == "train").to_numpy()
    labelled = train & (adata.obs["known"] != "to do")
    for side, expected in enumerate((train, labelled)):
        assert {row for pair in record.pairs for row in pair[side]} == {*np.flatnonzero(expected)}
    assert model.history["train_classification_loss"].notna().all(axis=None)
    predicted = model.predict(dataloader=data.inference_dataloader())
    assert not learns or (predicted == adata.obs["cell_type"]).mean() > 0.9

    model.save(tmp_path / "model")
    assert b"shardify" not in (tmp_path / "model/model.pt").read_bytes()
    loaded = SCANVI.load(tmp_path / "model", adata, accelerator="cpu")
    assert list(loaded.predict()) == list(predicted)
    query = cells(1, "new")
    del query.obs["known"]
    assert set(map_query(SCANVI, tmp_path / "model", query).predict()) <= {*adata.obs["cell_type"]}


def test_scanvi_resumes_both_of_its_loaders_and_balances_labels(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(scvi.settings, "logging_dir", tmp_path)  # Its own checkpoints go there.

    def train(*callbacks, **options):
        data = ScviDataModule(shards, batch_size=18, labelled={"ratios": "balanced"}, **LABELS)
        model, record = data.create_model(SCANVI, **SMALL), Record()
        options |= QUIET | {"max_epochs": 3, "callbacks": [record, *callbacks]}
        data.train_model(model, enable_checkpointing=bool(callbacks), **options)
        return record.pairs

    whole = train(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1))
    assert train(ckpt_path=tmp_path / "step=6.ckpt") == whole[6:]
    assert np.bincount(shards.labels[whole[0][1]]).tolist() == [6, 6, 6]


def test_options_for_labelled_cells_apply_among_the_labelled(shards):
    labelled = {"where": "donor_id == 'donor b'", "batch_size": 40}
    data, record = ScviDataModule(shards, batch_size=32, labelled=labelled, **LABELS), Record()
    data.train_model(data.create_model(SCANVI, **SMALL), callbacks=[record], **QUIET)
    rows = np.array([pair[1] for pair in record.pairs])
    assert rows.shape == (2, 40) and rows.max() < 40 and not (rows % 4).any()


def test_scvi_trains_on_the_rows_of_a_batch_sampler(shards):
    data = ScviDataModule(shards, batch_sampler=[[5, 0, 2], [9, 3]])
    assert [batch["index"].tolist() for batch in data.train_dataloader()] == [[5, 0, 2], [9, 3]]
    model = data.create_model(SCVI, **SMALL)
    data.train_model(model, **QUIET)
    assert model.trainer.global_step == 2


def test_a_layer_that_the_shards_lack_gets_a_warning(shards):
    with pytest.warns(ShardifyWarning, match="layer 'spliced'.* from 'layers/counts'"):
        ScviDataModule(shards, layer="spliced")


def test_scanvi_takes_a_share_from_a_shard_set_without_labels(shards, tmp_path):
    query, record = cells(1, "new"), Record()
    query.obs["known"] = "to do"
    others = convert(query, tmp_path / "out", obsm="adt", quiet=True)
    data = ScviDataModule({shards: 1, others: 1}, batch_size=16, **LABELS)
    data.train_model(data.create_model(SCANVI, **SMALL), callbacks=[record], **QUIET)
    rows, labelled = np.array(record.pairs[0])
    assert np.count_nonzero(rows >= len(shards)) == 8 and labelled.max() < len(shards)


def test_scanvi_with_every_cell_labelled_has_no_class_for_the_unlabelled(shards):
    data, record = ScviDataModule(shards, labels_key="cell_type"), Record()
    model = data.create_model(SCANVI, **SMALL)
    data.train_model(model, callbacks=[record], check_val_every_n_epoch=1, **QUIET)
    assert model.n_labels == 3 and all(cells == labelled for cells, labelled in record.pairs)
    assert "validation_accuracy" in model.history


def test_totalvi_trains_knows_unmeasured_proteins_and_maps_a_query(shards, tmp_path):
    data, adata = ScviDataModule(shards, protein_expression_obsm_key="adt", **COVARIATES), cells()
    batch = next(iter(data.train_dataloader()))
    np.testing.assert_array_equal(batch["proteins"], adata.obsm["adt"].iloc[batch["index"]])
    model = data.create_model(TOTALVI, **SMALL)
    masks = {code: mask.tolist() for code, mask in model.module.protein_batch_mask.items()}
    assert masks == {"0": [True] * 4, "1": [True, True, True, False]}
    data.train_model(model, **QUIET)
    assert model.adata is None and len(model.history["elbo_validation"]) == 1
    model.save(tmp_path / "model")
    loaded = TOTALVI.load(tmp_path / "model", adata, accelerator="cpu")
    assert_same_latent(model, data, loaded)
    assert list(loaded.get_normalized_expression()[1].columns) == list("wxyz")
    map_query(TOTALVI, tmp_path / "model", cells(1, "new"))


def test_totalvi_sees_a_protein_that_one_cell_has_and_refuses_cells_without_any(tmp_path):
    rna = make_adata((3000, 9), genes=5)
    rna.obs["run"] = np.repeat([1, 2], [3000, 9])
    proteins = pd.DataFrame({"a": 5.0, "b": np.eye(1, 3000)[0]}, rna.obs_names[:3000])
    mudata.MuData({"rna": rna, "adt": anndata.AnnData(proteins)}).write(tmp_path / "cite.h5mu")
    shards = convert(tmp_path / "cite.h5mu", tmp_path / "out", quiet=True)
    data = ScviDataModule(shards, protein_expression_obsm_key="adt", batch_key="run")
    model = data.create_model(TOTALVI, **SMALL)
    assert [m.tolist() for m in model.module.protein_batch_mask.values()] == [[1, 1], [0, 0]]
    data.train_model(model, limit_train_batches=2, **QUIET)
    with pytest.raises(InputError, match="only some cells have 'adt'"):
        ScviDataModule(shards, protein_expression_obsm_key="adt").create_model(TOTALVI)


def test_missing_values_and_numbers_as_labels_load_once_prepared(tmp_path):
    adata = make_adata()
    adata.obs["cluster"] = adata.obs["cell_type"].cat.codes.where(np.arange(58) % 3 > 0)
    adata.obs["site"] = np.resize(np.array(["x", None, "na"], object), 58)
    shards = convert(adata, tmp_path / "out", quiet=True)
    data = ScviDataModule(shards, labels_key="cluster", batch_key="site")
    model = data.create_model(SCANVI, encode_covariates=True, **SMALL)
    data.train_model(model, **QUIET)
    model.save(tmp_path / "model")
    loaded = SCANVI.load(tmp_path / "model", data.prepare_anndata(adata), accelerator="cpu")
    assert_same_latent(model, data, loaded)


def test_a_model_that_would_train_wrongly_is_refused(shards):
    plain, labelled = ScviDataModule(shards), ScviDataModule(shards, **LABELS)
    with pytest.raises(InputError, match="labels_key"):
        SCANVI(registry=plain.registry, datamodule=plain)
    with pytest.raises(InputError, match="labels_key"):
        labelled.create_model(SCANVI).train(datamodule=plain, **QUIET)
    none = ScviDataModule(shards, where="known == 'to do'", **LABELS)
    with pytest.raises(InputError, match=r"No training cell .* has a label"):
        none.train_model(none.create_model(SCANVI), **QUIET)
    half = ScviDataModule(shards, subset=0.5, **LABELS)
    with pytest.raises(InputError, match="which of them subset= allows"):
        half.train_model(half.create_model(SCANVI), **QUIET)
    capped = ScviDataModule(shards, ratios=MaxRepeats(1), **LABELS)
    with pytest.raises(InputError, match=r"second loader.* labelled=\{'ratios': 'natural'\}"):
        capped.train_model(capped.create_model(SCANVI), **QUIET)
    with pytest.raises(InputError, match="take dense counts"):
        ScviDataModule(shards, collate="sparse").create_model(SCVI)
    with pytest.raises(InputError, match="use_observed_lib_size"):
        plain.create_model(SCVI, use_observed_lib_size=False)
    adata = cells()
    SCVI.setup_anndata(adata, layer="counts", batch_key="donor_id")
    with pytest.raises(InputError, match="other batches"):
        ScviDataModule(shards, batch_key="donor_id").inference_dataloader(SCVI(adata))
    with pytest.raises(InputError, match="other batches"):
        SCVI(adata).train(datamodule=ScviDataModule(shards, batch_key="donor_id"), **QUIET)
    with pytest.raises(InputError, match="batch_size= has no effect"):
        plain.train_model(plain.create_model(SCVI), batch_size=8)
    with pytest.raises(InputError, match="needs proteins"):
        plain.create_model(TOTALVI)
    with pytest.raises(InputError, match="PEAKVI cannot be built"):
        plain.create_model(scvi.model.PEAKVI)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"continuous_covariate_keys": "known"}, "not numbers"),
        ({"categorical_covariate_keys": ["lanes"]}, "Did you mean 'lane'"),
        ({"protein_expression_obsm_key": "ADT"}, "Did you mean 'adt'"),
        ({"unlabeled_category": "to do"}, "Give both"),
        ({"labelled": {"ratio": "balanced"}}, "Did you mean 'ratios'"),
        ({"sets": Sets(4)}, "a row for each cell"),
        ({"predict": {"output": "numpy"}}, "takes tensors"),
    ],
)
def test_wrong_keys_are_named(shards, keys, message):
    with pytest.raises(InputError, match=message):
        ScviDataModule(shards, **keys)
