import warnings

import numpy as np
import pytest
import scvi
import torch
from builders import make_adata
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from scvi.train import SaveCheckpoint

from shardify import InputError, ShardifyWarning, convert, wds_loader
from shardify.scvi import ScviDataModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]
KEYS = ["donor_id", "cell_type"]
GENES = [f"ENSG{i:011d}" for i in range(29, 4, -1)]


class Record(Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.rows.append(batch["index"].tolist())


def train(shards, *callbacks, **options):
    data = ScviDataModule(shards, batch_key=KEYS, genes=GENES, batch_size=8, ratios="balanced")
    scvi.settings.seed = 0
    model, record = scvi.model.SCVI(registry=data.registry, n_hidden=16, n_latent=3), Record()
    model.train(
        datamodule=data,
        max_epochs=6,
        accelerator="cpu",
        callbacks=[record, *callbacks],
        enable_progress_bar=False,
        plan_kwargs={"lr": 0.01},
        **options,
    )
    return data, model, record.rows


@pytest.fixture(scope="module")
def trained(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scvi")
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=10, save_top_k=-1)
    return *train(shards, saver, SaveCheckpoint(folder / "best", monitor="elbo_validation")), folder


def test_scvi_learns_and_validates(trained):
    history = trained[1].history
    losses = history["reconstruction_loss_train"].to_numpy().ravel()
    assert losses[-1] < losses[0]
    assert len(history["elbo_validation"]) == 6


def test_batches_hold_counts_the_joint_covariate_and_labels(trained, adata):
    data = trained[0]
    joint = adata.obs[KEYS].astype(str).agg(" | ".join, axis=1).to_numpy()
    assert data.n_batch == len(set(joint))
    for batch in data.train_dataloader():
        rows = batch["index"].numpy()
        np.testing.assert_array_equal(batch["X"], adata[rows, GENES].X.toarray())
        assert batch["batch"].shape == batch["labels"].shape == (len(rows), 1)
        assert list(data.batch_labels[batch["batch"][:, 0].numpy()]) == list(joint[rows])
        labels = data.label_keys[batch["labels"][:, 0].numpy()]
        assert list(labels) == list(adata.obs["cell_type"].iloc[rows])


def test_latent_vectors_come_in_the_inputs_order_and_survive_saving(trained, adata, tmp_path):
    data, model = trained[:2]
    latent = model.get_latent_representation(dataloader=data.inference_dataloader())
    with torch.no_grad():
        expected = model.module.z_encoder(torch.tensor(adata[:, GENES].X.toarray()).log1p())[0].loc
    np.testing.assert_allclose(latent, expected, atol=1e-5)
    model.save(tmp_path / "model")
    loaded = scvi.model.SCVI.load(tmp_path / "model", adata=False, accelerator="cpu")
    again = loaded.get_latent_representation(dataloader=data.inference_dataloader())
    np.testing.assert_array_equal(again, latent)


def test_training_resumes_mid_epoch(trained, shards):
    rows, folder = trained[2:]
    assert train(shards, ckpt_path=folder / "step=30.ckpt")[2] == rows[30:]


def test_unknown_values_get_codes_of_their_own_and_appends_keep_codes(tmp_path):
    adata, more = make_adata(), make_adata(seed=1, prefix="more")
    adata.obs.loc[["cell0", "cell1"], ["donor_id", "cell_type"]] = np.nan
    more.obs["donor_id"] = "a donor"
    data = ScviDataModule(convert(adata, tmp_path / "out", quiet=True), batch_key="donor_id")
    batch = next(iter(data.inference_dataloader()))
    assert data.batch_labels[batch["batch"][0, 0]] == "unknown"
    assert data.label_keys[batch["labels"][0, 0]] == "unknown"
    grown = convert(more, tmp_path / "out", append=True, quiet=True)
    labels = ScviDataModule(grown, batch_key="donor_id").batch_labels
    assert list(labels) == [*data.batch_labels, "a donor"]


@pytest.mark.parametrize("options", [{}, {"balance_by": "donor_id", "ratios": "balanced"}])
def test_no_warning_advises_leaving_out_the_unlabelled_cells(tmp_path, options):
    adata = make_adata()
    adata.obs.loc[["cell0", "cell1"], "cell_type"] = np.nan
    shards = convert(adata, tmp_path / "out", quiet=True)
    with pytest.warns(ShardifyWarning, match="ignore_index=-1"):
        wds_loader(shards, **options)
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        data = ScviDataModule(shards, labels_key="cell_type", **options)
        assert all((batch["labels"] >= 0).all() for batch in data.train_dataloader())


def test_without_a_batch_key_there_is_one_batch(shards):
    data = ScviDataModule(shards, transform=lambda batch: batch | {"x": batch["x"] * 0})
    batch = next(iter(data.train_dataloader()))
    assert data.n_batch == 1 and not batch["batch"].any() and not batch["X"].any()


def test_what_scvi_cannot_model_is_reported(shards, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'donor_id'"):
        ScviDataModule(shards, batch_key="donor")
    logged = make_adata()
    logged.X = logged.X.log1p()
    with pytest.warns(ShardifyWarning) as caught:
        ScviDataModule(convert(logged, tmp_path / "out", quiet=True))
    assert any("scVI's likelihoods" in str(warning.message) for warning in caught)
