"""Lightning in one process. test_ranks.py runs it on two ranks."""

import importlib
import sys
import types

import numpy as np
import pytest
import torch
from builders import make_adata
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceStrategy, XLAStrategy
from lightning_runs import CASES, OPTIONS, Recorder, SaveEverywhere, fit, trainer_of

from shardify import HighlyVariable, InputError, Schedule, ShardifyWarning, convert, wds_loader
from shardify.lightning import ShardDataModule

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Your `IterableDataset`", "ignore:.*LeafSpec"),
]


def rows_of(shards, split):
    return np.flatnonzero(shards.obs["_split"] == split).tolist()


def unbroken(shards, limit=None, **options):
    loader = wds_loader(shards, **OPTIONS | options)
    return [
        [epoch, step, batch["index"].tolist()]
        for epoch in range(3)
        for step, batch in enumerate(list(loader)[:limit])
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_from_any_checkpoint(shards, tmp_path, case):
    whole = fit(shards, callbacks=SaveEverywhere(tmp_path), **CASES[case])
    assert whole.trained == unbroken(shards, CASES[case].get("limit_train_batches"))
    steps = len(whole.trained) // 3
    for checkpoint in tmp_path.iterdir():
        done = int(checkpoint.name.split("-")[0])
        if done in (steps + min(steps - 1, 2), 2 * steps):
            resumed = fit(shards, checkpoint, **CASES[case])
            assert resumed.trained == whole.trained[done:], checkpoint.name
            assert torch.equal(resumed.weight, whole.weight), checkpoint.name


@pytest.mark.parametrize("bare", [False, True])
def test_epochs_after_an_append_have_the_new_cells_too(tmp_path, bare):
    old = convert(make_adata(), tmp_path / "out", val=8, quiet=True)
    first = fit(old, bare=bare, max_epochs=1, callbacks=SaveEverywhere(tmp_path))
    new = convert(make_adata(seed=1, prefix="new"), old.path, append=True, quiet=True)
    resumed = fit(new, tmp_path / "2-batch.ckpt", bare=bare, max_epochs=2)
    steps = len(wds_loader(new, **OPTIONS))
    assert resumed.trained[:-steps] == first.trained[2:] and steps > len(first.trained)
    assert [[epoch, step] for epoch, step, _ in resumed.trained[-steps:]] == [
        [1, step] for step in range(steps)
    ]


def test_lightning_has_the_private_names_that_a_bare_loader_reads(shards, tmp_path, monkeypatch):
    """If this fails after an upgrade of Lightning, adapt _loading/lightning_resume.py."""
    options = {"bare": True, "one_cycle": True, "max_epochs": 1, "limit_val_batches": 0}
    whole = fit(shards, callbacks=SaveEverywhere(tmp_path), **options)
    assert fit(shards, tmp_path / "5-batch.ckpt", **options).trained == whole.trained[5:]

    def without_the_states(model):
        del model.trainer.fit_loop._combined_loader_states_to_load

    monkeypatch.setattr(Recorder, "on_train_start", without_the_states)
    with pytest.warns(ShardifyWarning, match="may repeat the resumed epoch"):
        assert fit(shards, tmp_path / "5-batch.ckpt", **options).trained


@pytest.mark.parametrize("bare", [False, True])
def test_a_run_that_max_steps_stopped_goes_on(shards, tmp_path, bare):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_last=True)
    first = fit(shards, bare=bare, max_steps=9, callbacks=saver, enable_checkpointing=True)
    first.trainer.save_checkpoint(tmp_path / "after.ckpt")
    rest = fit(shards, tmp_path / "last.ckpt", bare=bare, max_steps=21)
    assert first.trained + rest.trained == unbroken(shards)
    # Once fit has returned, Lightning counts the epoch that it cut short as done.
    later = fit(shards, tmp_path / "after.ckpt", bare=bare, max_steps=21)
    assert later.trained[0][2] == unbroken(shards)[14][2]


@pytest.mark.filterwarnings("error:You requested to overfit")
@pytest.mark.parametrize("batches", [3, 7])
def test_overfitting_repeats_the_first_batches_and_resumes(shards, tmp_path, batches):
    whole = fit(shards, overfit_batches=batches, callbacks=SaveEverywhere(tmp_path))
    first = [rows for _, _, rows in unbroken(shards)[:batches]]
    assert [rows for _, _, rows in whole.trained] == first * 3
    for done, hook in ((batches, "epoch"), (batches, "batch"), (batches + 1, "batch")):
        resumed = fit(shards, tmp_path / f"{done}-{hook}.ckpt", overfit_batches=batches)
        assert resumed.trained == whole.trained[done:]


class LikeDeepSpeed(SingleDeviceStrategy):
    """Reads the loader with the real strategy's code, and restores as late as it does."""

    restore_checkpoint_after_setup = DeepSpeedStrategy.restore_checkpoint_after_setup

    def setup(self, trainer):
        self.batch_size = DeepSpeedStrategy._auto_select_batch_size(self)
        super().setup(trainer)


def test_deepspeed_finds_the_batch_size_and_resumes(shards, tmp_path):
    whole = fit(
        shards, one_cycle=True, strategy=LikeDeepSpeed(), callbacks=SaveEverywhere(tmp_path)
    )
    assert whole.trainer.strategy.batch_size == OPTIONS["batch_size"]
    resumed = fit(shards, tmp_path / "9-batch.ckpt", one_cycle=True, strategy=LikeDeepSpeed())
    assert resumed.trained == whole.trained[9:]


class ReadsAhead:
    """Stands in for torch_xla's `MpDeviceLoader`: it has no state, and takes batches early."""

    def __init__(self, loader, device):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        return iter(list(self._loader))


class LikeXla(SingleDeviceStrategy):
    process_dataloader = XLAStrategy.process_dataloader


@pytest.mark.parametrize("options", [{"one_cycle": True}, {"overfit_batches": 5}])
def test_checkpoints_under_xla_hold_the_batches_trained_on(shards, tmp_path, monkeypatch, options):
    syncs = []
    xla = types.SimpleNamespace(MpDeviceLoader=ReadsAhead, sync=lambda: syncs.append(1))
    expected = fit(shards, **options)
    for name in ("torch_xla", "torch_xla.distributed.parallel_loader"):
        monkeypatch.setitem(sys.modules, name, xla)
    monkeypatch.delitem(sys.modules, "shardify._frameworks.xla", raising=False)
    monkeypatch.setattr("shardify.lightning.XLAStrategy", LikeXla)
    whole = fit(shards, strategy=LikeXla(), callbacks=SaveEverywhere(tmp_path), **options)
    assert (whole.trained, whole.validated) == (expected.trained, expected.validated)
    assert len(syncs) >= len(whole.trained)
    resumed = fit(shards, tmp_path / "9-batch.ckpt", strategy=LikeXla(), **options)
    assert resumed.trained == whole.trained[9:]


def test_estimated_stepping_batches_are_those_taken(shards):
    trainer = fit(shards, **CASES["accumulated"]).trainer
    assert trainer.estimated_stepping_batches == trainer.global_step == 3 * 4


@pytest.mark.filterwarnings("error:Your `IterableDataset`")
def test_evaluation_gives_each_sample_once_whatever_shapes_training(shards):
    data = ShardDataModule(shards, **OPTIONS, epoch_size=16, drop_last=True, subset=0.5)
    model, trainer = Recorder(), trainer_of(num_sanity_val_steps=1)
    trainer.fit(model, data)
    sanity, *epochs = model.validated
    assert sorted(epochs[0]) == rows_of(shards, "val")
    assert epochs == [epochs[0]] * 3 and sanity == epochs[0][:8]
    assert (np.diff(shards.labels[epochs[0]]) >= 0).all()
    trainer.test(model, data, verbose=False)
    assert sorted(model.tested) == rows_of(shards, "test")
    assert torch.cat(trainer.predict(model, data)).tolist() == list(range(len(shards)))


def test_names_may_come_from_a_generator(shards):
    data = ShardDataModule(shards, fields=iter(["x"]), obs=iter(["donor_id"]))
    for loader in data.train_dataloader(), data.predict_dataloader():
        batch = next(iter(loader))
        assert "x" in batch and list(batch["obs"]) == ["donor_id"]


def test_each_loader_takes_options_of_its_own(shards):
    data = ShardDataModule(
        shards, batch_size=4, train={"transform": len}, predict={"split": "test", "batch_size": 9}
    )
    assert next(iter(data.train_dataloader())) == 3
    assert len(next(iter(data.val_dataloader()))["x"]) == 4
    assert [b["index"].tolist() for b in data.predict_dataloader()] == [rows_of(shards, "test")]
    with pytest.raises(InputError, match="Did you mean 'batch_size'"):
        ShardDataModule(shards, val={"batchsize": 4})


def test_epochs_of_changing_length_are_followed_when_loaders_are_reloaded(shards):
    options = {"ratios": Schedule(["natural", "balanced"]), "epoch_size": "oversample"}
    model = Recorder()
    trainer = trainer_of(reload_dataloaders_every_n_epochs=1)
    trainer.fit(model, ShardDataModule(shards, **OPTIONS | options))
    assert model.trained == unbroken(shards, **options)


def test_a_fold_validates_on_its_held_out_cells_and_the_training_cells_genes(tmp_path):
    shards = convert(make_adata((150, 50), genes=200), tmp_path, quiet=True)
    train = np.arange(len(shards)) % 4 > 0
    genes = HighlyVariable(30, where=train)
    val = {"split": "all", "where": ~train}
    data = ShardDataModule(shards, genes=genes, train={"where": train}, val=val)
    assert data.val_dataloader().var.index.equals(data.train_dataloader().var.index)
    model = Recorder()
    trainer_of(max_epochs=1, num_sanity_val_steps=0).fit(model, data)
    assert sorted(model.validated[0]) == np.flatnonzero(~train).tolist()

    data = ShardDataModule(shards, genes=genes, train={"where": train}, val={"where": ~train})
    with pytest.warns(ShardifyWarning, match="no validation.*'split': 'all'"):
        trainer_of(max_epochs=1).fit(Recorder(), data)


def test_validating_on_training_samples_gets_a_warning(shards):
    with pytest.warns(ShardifyWarning, match="include training samples"):
        trainer_of(max_epochs=1).fit(Recorder(), ShardDataModule(shards, split="all"))


def test_other_shards_without_a_val_split_can_be_fitted_and_predicted(shards, adata, tmp_path):
    fit(shards, max_epochs=1).trainer.save_checkpoint(tmp_path / "a.ckpt")
    data = ShardDataModule(convert(adata, tmp_path / "out", quiet=True), batch_size=100)
    model, trainer = Recorder(), trainer_of(max_epochs=1)
    assert len(trainer.predict(model, data, ckpt_path=tmp_path / "a.ckpt")[0]) == len(adata)
    trainer.fit(model, data)
    assert (len(model.trained), model.validated) == (1, [])
    with pytest.raises(InputError, match="val"):
        trainer.validate(model, data)
    with pytest.raises(InputError, match="other shards"):
        trainer_of().fit(model, data, ckpt_path=tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("extra", "needed"), [("lightning", "lightning.pytorch"), ("scvi", "scvi")]
)
def test_a_missing_extra_is_named(monkeypatch, extra, needed):
    monkeypatch.setitem(sys.modules, needed, None)
    monkeypatch.delitem(sys.modules, f"shardify.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"shardify\[{extra}\]"):
        importlib.import_module(f"shardify.{extra}")
