"""A loaded state means the same to a `DataLoader`'s workers as to the loader itself."""

import pytest
from builders import make_adata
from torch.utils.data import DataLoader

from shardify import MaxRepeats, Schedule, ShardifyWarning, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def in_a_worker(loader):
    return DataLoader(loader.dataset, batch_size=None, num_workers=1, persistent_workers=True)


def test_a_state_with_no_step_taken_keeps_its_epoch_across_an_append(tmp_path):
    convert(make_adata((20, 10)), tmp_path, quiet=True)
    before = wds_loader(tmp_path, batch_size=8)
    state, expected = before.state_dict(), indices(before)
    convert(make_adata((9, 9), seed=1, prefix="new"), tmp_path, append=True, quiet=True)
    for wrap in (lambda loader: loader, in_a_worker):
        after = wds_loader(tmp_path, batch_size=8)
        after.load_state_dict(state)
        batches = wrap(after)
        assert indices(batches) == expected
        assert sorted(index for batch in indices(batches) for index in batch) == list(range(48))


def test_a_running_worker_follows_a_state_that_has_no_rounding_entry(tmp_path):
    shards = convert(make_adata((20, 20, 20)), tmp_path, quiet=True)
    ratios = Schedule({0: MaxRepeats(100), 9: "balanced"})
    new, old, wrapped = (
        wds_loader(shards, batch_size=4, epoch_size=10, ratios=ratios) for _ in range(3)
    )
    batches = in_a_worker(wrapped)
    indices(batches)
    new.set_epoch(9)
    state = new.state_dict()
    del state["rounding"]
    old.load_state_dict(state)
    wrapped.load_state_dict(state)
    for _ in range(2):
        assert indices(batches) == indices(old) != indices(new)


def test_samples_lost_to_a_resize_are_warned_of_in_the_main_process(tmp_path):
    shards = convert(make_adata((5, 4)), tmp_path, quiet=True)
    saved = wds_loader(shards, batch_size=7)
    next(iter(saved))
    resized = wds_loader(shards, batch_size=7, rank=0, world_size=3)
    in_a_worker(resized)
    with pytest.warns(ShardifyWarning, match="last 2 samples cannot be shared out among 3"):
        resized.load_state_dict(saved.state_dict())
