"""`loader.dataset` under other people's data loaders gives what the loader itself gives."""

import copy
import gc
import itertools
import json
import multiprocessing
import tempfile
import time

import pytest
import torch
import webdataset as wds
from builders import make_adata
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardify import InputError, convert, wds_loader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*set_vital", "ignore:.*multi-threaded"
)
STEPS = 8
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else None


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return convert(make_adata(), tmp_path_factory.mktemp("dataset") / "out", quiet=True)


def make(shards, **options):
    usual = {"batch_size": 8, "ratios": "balanced", "shuffle_buffer": 24, "threads": 1}
    return wds_loader(shards, **usual | options)


def seen(batches):
    return [(batch["index"].tolist(), batch["x"].tolist()) for batch in batches]


@pytest.fixture(scope="module")
def epochs(shards):
    loader = make(shards)
    return [seen(loader) for _ in range(8)]


def under(dataset, workers, persistent=False, kind=DataLoader, method=FORK, **options):
    if workers:
        options |= {"persistent_workers": persistent, "multiprocessing_context": method}
    return kind(dataset, batch_size=None, num_workers=workers, **options)


def state_after(shards, epoch, steps):
    loader = make(shards)
    loader.set_epoch(epoch)
    seen(itertools.islice(loader, steps))
    return loader.state_dict()


WITH_THREE_WORKERS = [
    pytest.param(3, persistent, marks=pytest.mark.slow) for persistent in (False, True)
]
LAYOUTS = [(0, False), (1, False), *WITH_THREE_WORKERS]


@pytest.mark.parametrize(("workers", "persistent"), LAYOUTS)
@pytest.mark.slow
def test_each_iteration_is_the_next_epoch(shards, epochs, workers, persistent):
    loader = make(shards)
    batches = under(loader.dataset, workers, persistent)
    assert len(batches) == STEPS
    assert [seen(batches), seen(batches)] == epochs[:2]
    assert seen(itertools.islice(batches, 1)) == epochs[2][:1]
    assert seen(batches) == epochs[3]
    assert loader.epoch == 3
    assert seen(loader) == epochs[4]
    assert seen(batches) == epochs[5]


@pytest.mark.parametrize(("workers", "persistent"), LAYOUTS)
@pytest.mark.slow
def test_set_epoch_and_loaded_states_reach_the_workers(shards, epochs, workers, persistent):
    loader = make(shards)
    batches = under(loader.dataset, workers, persistent)
    for epoch in (4, 4, 1):
        loader.set_epoch(epoch)
        assert seen(batches) == epochs[epoch]
    loader.load_state_dict(state_after(shards, 5, STEPS - 1))
    assert [seen(batches), seen(batches)] == [epochs[5][-1:], epochs[6]]
    loader.dataset.set_epoch(5)
    assert seen(batches) == epochs[5]
    loader.load_state_dict(state_after(shards, 2, STEPS))
    assert seen(batches) == epochs[3]


@pytest.mark.parametrize(("method", "persistent"), [("spawn", True), ("forkserver", False)])
@pytest.mark.slow
def test_workers_that_are_not_forked_follow_too(shards, epochs, method, persistent):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    # The server imports these once, in place of each worker.
    multiprocessing.set_forkserver_preload(["shardify._load"])
    loader = make(shards)
    batches = under(loader.dataset, 2, persistent, method=method)
    assert [seen(batches), seen(batches)] == epochs[:2]
    loader.load_state_dict(state_after(shards, 5, 3))
    assert seen(batches) == epochs[5][3:]


@pytest.mark.slow
def test_workers_move_on_when_torch_is_seeded_alike_before_each_epoch(shards, epochs):
    generator = torch.Generator()
    batches = under(make(shards).dataset, 2, generator=generator)
    for epoch in epochs[:3]:
        generator.manual_seed(0)
        assert seen(batches) == epoch


@pytest.mark.slow
def test_a_late_worker_of_an_abandoned_iteration_disturbs_no_other(shards, epochs):
    loader, gate = make(shards), multiprocessing.get_context(FORK).Event()
    late = iter(under(loader.dataset, 2, worker_init_fn=lambda worker: worker and gate.wait()))
    assert seen([next(late)]) == epochs[0][:1]
    batches = under(loader.dataset, 2)
    assert seen(batches) == epochs[1]
    gate.set()
    assert seen(late) == epochs[0][1:]
    assert seen(batches) == epochs[2]


@pytest.mark.slow
def test_persistent_workers_keep_count_for_many_epochs(shards):
    direct, loader = make(shards, epoch_size=16), make(shards, epoch_size=16)
    batches = under(loader.dataset, 3, True, worker_init_fn=lambda worker: time.sleep(worker / 50))
    assert [seen(batches) for _ in range(40)] == [seen(direct) for _ in range(40)]


@pytest.mark.slow
def test_ranks_forked_with_one_dataset_count_their_own_epochs(shards, epochs):
    context, dataset = multiprocessing.get_context("fork"), make(shards).dataset
    results = context.SimpleQueue()
    for _ in range(2):
        process = context.Process(target=lambda: results.put(seen(under(dataset, 2))))
        process.start()
        assert results.get() == epochs[0]
        process.join()


@pytest.mark.slow
def test_a_copy_counts_its_own_epochs(shards, epochs):
    dataset = make(shards).dataset
    assert seen(under(dataset, 1)) == epochs[0]
    duplicate = copy.deepcopy(dataset)
    assert [seen(under(each, 1)) for each in (dataset, duplicate)] == [epochs[1]] * 2


@pytest.mark.slow
def test_the_workers_leave_no_file_behind(shards, tmp_path, monkeypatch):
    seen(under(make(shards).dataset, 1))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader = make(shards)
    seen(under(loader.dataset, 1))
    assert list(tmp_path.glob("shardify-*"))
    del loader
    gc.collect()
    assert not list(tmp_path.glob("shardify-*"))


@pytest.mark.slow
def test_the_loader_refuses_to_guess_what_workers_have_delivered(shards, epochs):
    loader = make(shards)
    seen(itertools.islice(under(loader.dataset, 0), 3))
    assert loader.state_dict() == state_after(shards, 0, 3)
    seen(itertools.islice(under(loader.dataset, 2), 3))
    with pytest.raises(InputError, match="StatefulDataLoader"):
        loader.state_dict()
    loader.set_epoch(loader.epoch + 1)
    resumed = make(shards)
    resumed.load_state_dict(loader.state_dict())
    assert seen(resumed) == epochs[2]


def negated(batch):
    return batch | {"x": -batch["x"]}


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.slow
def test_stages_can_be_added(shards, epochs, workers, persistent):
    loader = make(shards)
    loader.dataset.append(wds.map(negated))
    composed = loader.dataset.compose(wds.map(negated), wds.map(negated))
    nested = wds.DataPipeline(composed, wds.map(negated), wds.map(negated))
    for pipeline in (composed, nested):
        batches = under(pipeline, workers, persistent, wds.WebLoader).map(negated)
        loader.set_epoch(2)
        assert [seen(batches), seen(batches)] == epochs[2:4]


@pytest.mark.slow
def test_a_repeated_dataset_runs_through_the_epochs(shards, epochs):
    for workers in (0, 2):
        assert seen(under(make(shards).dataset.repeat(2), workers)) == epochs[0] + epochs[1]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), *WITH_THREE_WORKERS])
@pytest.mark.slow
def test_stateful_data_loader_resumes_from_any_step(shards, epochs, workers, persistent):
    def stateful():
        return under(make(shards).dataset, workers, persistent, StatefulDataLoader)

    def saved(batches):
        return json.loads(json.dumps(batches.state_dict()))

    unbroken = stateful()
    cases = [(saved(unbroken), epochs[:2])]
    assert seen(unbroken) == epochs[0]
    iterator = iter(unbroken)
    for step in range(STEPS + 1):
        if step in (0, 1, 5, STEPS - 1, STEPS):
            cases.append((saved(unbroken), [epochs[1][step:], epochs[2]]))
        next(iterator, None)
    cases.append((saved(unbroken), epochs[2:4]))
    for state, expected in cases:
        resumed = stateful()
        resumed.load_state_dict(state)
        assert [seen(resumed), seen(resumed)] == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_stateful_data_loader_resumes_again_and_with_set_epoch(shards, epochs, workers):
    state, got = {}, []
    for steps in (3, 2, None):
        loader = make(shards)
        batches = under(loader.dataset, workers, kind=StatefulDataLoader)
        batches.load_state_dict(state)
        loader.set_epoch(4)
        got += seen(itertools.islice(batches, steps))
        state = batches.state_dict()
    assert got == epochs[4]


def test_a_workers_state_is_refused_on_another_world_size(shards):
    batches = under(make(shards, rank=0, world_size=2).dataset, 1, kind=StatefulDataLoader)
    next(iter(batches))
    resumed = under(make(shards).dataset, 1, kind=StatefulDataLoader)
    resumed.load_state_dict(batches.state_dict())
    with pytest.raises(InputError, match="world_size=2"):
        iter(resumed)
