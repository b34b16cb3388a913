"""`Sets` in a `ShardDataModule`."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning_runs import SaveEverywhere, trainer_of
from set_cases import CONTROLS, convert_screen, make_screen, screen_sets

from shardify.lightning import ShardDataModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Effect(LightningModule):
    def __init__(self):
        super().__init__()
        self.effect = torch.nn.Parameter(torch.zeros(12))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append([batch["index"].tolist(), batch["control"]["index"].tolist()])
        return (batch["control"]["x"] + self.effect - batch["x"]).square().mean()

    def on_validation_epoch_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch["index"][batch["valid"]].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD([self.effect], 0.1)


def test_a_run_on_sets_validates_each_cell_once_and_resumes(tmp_path):
    shards = convert_screen(make_screen(), tmp_path / "out", val=0.3, train_where=CONTROLS)

    def fit(checkpoint=None, **options):
        model = Effect()
        data = ShardDataModule(shards, sets=screen_sets(), batch_size=8, ratios="balanced")
        trainer_of(max_epochs=2, **options).fit(model, data, ckpt_path=checkpoint)
        return model

    whole = fit(callbacks=SaveEverywhere(tmp_path))
    assert sorted(whole.validated) == np.flatnonzero(shards.obs["_split"] == "val").tolist()
    resumed = fit(tmp_path / "2-batch.ckpt")
    assert resumed.trained == whole.trained[2:]
    assert resumed.effect.equal(whole.effect)
