"""A user's batch sampler in a data module."""

import pytest
from lightning_runs import Recorder, SaveEverywhere, trainer_of
from torch.utils.data import BatchSampler, DistributedSampler

from shardify.lightning import ShardDataModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]


def test_a_sampler_orders_only_training_and_resumes_from_a_checkpoint(shards, tmp_path):
    def sampler(epoch=0):
        inner = DistributedSampler(range(20), 1, 0)
        inner.set_epoch(epoch)
        return BatchSampler(inner, 7, drop_last=False)

    def fit(checkpoint=None, **options):
        model, data = Recorder(), ShardDataModule(shards, batch_sampler=sampler(), batch_size=4)
        trainer_of(max_epochs=2, **options).fit(model, data, ckpt_path=checkpoint)
        return model

    whole = fit(callbacks=SaveEverywhere(tmp_path))
    assert [rows for _, _, rows in whole.trained] == [*sampler(0), *sampler(1)]
    assert len(whole.validated[-1]) == 11
    for name, done in [("2-batch", 2), ("3-epoch", 3), ("4-batch", 4)]:
        assert fit(tmp_path / f"{name}.ckpt").trained == whole.trained[done:]
