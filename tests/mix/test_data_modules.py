"""The data modules take a mapping of shard sets, and `like=`."""

import numpy as np
import pytest
from mix_cases import converted

from shardify import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")]


def test_shares_apply_to_training_and_not_to_validation(sets):
    from shardify.lightning import ShardDataModule

    data = ShardDataModule({sets[0]: 1, sets[1]: 3}, batch_size=8, obs="_shard_set", like=sets[2])
    batch = next(iter(data.train_dataloader()))
    assert batch["obs"]["_shard_set"].sum() == 6 and batch["x"].shape == (8, len(sets[2].var))
    rows = np.concatenate([batch["index"] for batch in data.val_dataloader()])
    assert sorted(rows) == list(range(5, 78, 6))


def test_every_set_needs_the_fields_of_every_loader(sets, inputs, tmp_path):
    from shardify.lightning import ShardDataModule

    adata = inputs[1].copy()
    adata.obsm["X_pca"] = np.ones((len(adata), 2))
    mix = [sets[0], converted(adata, tmp_path, obsm="X_pca")]
    assert len(ShardDataModule(mix, fields="x").shards) == 78
    with pytest.raises(InputError, match=r"has the field 'X_pca', and .* has only 'x'"):
        ShardDataModule(mix, fields="x", predict={"fields": ["x", "X_pca"]})


def test_scvi_trains_with_the_shard_set_as_its_batch(sets):
    import scvi

    from shardify.scvi import ScviDataModule

    data = ScviDataModule(dict.fromkeys(sets, 1), batch_key="_shard_set", batch_size=9)
    assert (data.n_batch, data.n_labels, data.n_obs) == (3, 6, 80)
    assert next(iter(data.train_dataloader()))["batch"].ravel().bincount().tolist() == [3, 3, 3]
    model = scvi.model.SCVI(registry=data.registry, n_hidden=8, n_latent=2)
    model.train(datamodule=data, max_epochs=1, accelerator="cpu", enable_progress_bar=False)
    latent = model.get_latent_representation(dataloader=data.inference_dataloader())
    assert latent.shape == (96, 2) and np.isfinite(latent).all()
