"""A Lightning model that records its batches, and runs of it that save a checkpoint everywhere."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from shardify import wds_loader
from shardify.lightning import ShardDataModule

OPTIONS = {"batch_size": 8, "ratios": "balanced", "shuffle_buffer": 24, "threads": 1}


class Recorder(LightningModule):
    def __init__(self, one_cycle=False):
        super().__init__()
        self.one_cycle = one_cycle
        self.weight = torch.nn.Parameter(torch.zeros(30, 4))
        self.trained, self.validated, self.tested = [], [], []

    def training_step(self, batch, batch_idx):
        self.trained.append([self.current_epoch, batch_idx, batch["index"].tolist()])
        loss = torch.nn.functional.cross_entropy(batch["x"] @ self.weight, batch["label"])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_validation_epoch_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        rows = batch["index"]
        self.validated[-1] += rows.tolist()
        self.log("row", rows.float().sum(), reduce_fx="sum", sync_dist=True)

    def test_step(self, batch):
        self.tested += batch["index"].tolist()

    def predict_step(self, batch):
        return batch["index"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.weight], 0.01)
        if not self.one_cycle:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class SaveEverywhere(Callback):
    """Names each checkpoint for the batches trained before it."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, model, hook):
        trainer.save_checkpoint(self.folder / f"{len(model.trained)}-{hook}.ckpt")

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def trainer_of(**options):
    usual = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**usual | options)


CASES = {
    "bare": {"bare": True},
    "bare, limited": {"bare": True, "limit_train_batches": 2},
    "bare, one cycle": {"bare": True, "one_cycle": True, "accumulate_grad_batches": 2},
    "accumulated": {"one_cycle": True, "accumulate_grad_batches": 2},
    "limited": {"one_cycle": True, "limit_train_batches": 2},
    "validated often, reloaded": {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1},
    "sparse": {"loading": {"collate": "sparse"}},
}

TWO_RANK_CASES = ["bare", "accumulated", "limited", "sparse"]


def fit(shards, checkpoint=None, *, bare=False, one_cycle=False, loading=(), **options):
    model, trainer = Recorder(one_cycle), trainer_of(**options)
    if bare:
        data = {
            "train_dataloaders": wds_loader(shards, **OPTIONS),
            "val_dataloaders": wds_loader(shards, split="val", shuffle="stored", batch_size=8),
        }
    else:
        data = {"datamodule": ShardDataModule(shards, **OPTIONS, **dict(loading))}
    trainer.fit(model, **data, ckpt_path=checkpoint)
    return model
