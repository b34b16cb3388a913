"""Transforms, workers, pinning and devices change where batches are made, and not what they are."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import types

import numpy as np
import pytest
import torch
from builders import make_adata
from torch.utils.data import get_worker_info

from shardify import DamageError, Dense, InputError, ShardifyWarning, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ACCELERATOR = torch.accelerator.is_available()
# To the loader this is a device like any other, so it takes the path that a GPU would.
DEVICES = ["cpu:0", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(scope="module")
def adata():
    adata = make_adata()
    adata.X.data[: adata.X.indptr[2]] = 0
    return adata


@pytest.fixture(scope="module")
def shards(adata, tmp_path_factory):
    return convert(adata, tmp_path_factory.mktemp("delivery") / "out", quiet=True)


def make(shards, **options):
    return wds_loader(shards, **{"batch_size": 8, "obs": "age"} | options)


def assert_same(got, expected):
    torch.testing.assert_close(list(got), list(expected), rtol=0, atol=0, check_device=False)


def with_maker(batch):
    return batch | {"maker": os.getpid()}


@pytest.mark.filterwarnings("error:Sparse")
@pytest.mark.parametrize("collate", ["dense", "sparse"])
@pytest.mark.slow
def test_workers_run_the_transform_and_keep_the_order(shards, collate):
    plain = make(shards, collate=collate)
    loader = make(shards, collate=collate, num_workers=3, transform=with_maker)
    for _ in range(2):
        batches = list(loader)
        assert len({batch.pop("maker") for batch in batches} - {os.getpid()}) == 3
        assert_same(batches, plain)


@pytest.mark.slow
def test_a_state_counts_delivered_batches_and_suits_any_number_of_workers(shards):
    loader, resumed = make(shards, num_workers=2), make(shards, num_workers=3)
    first = list(itertools.islice(loader, 3))
    assert not multiprocessing.active_children()
    resumed.load_state_dict(loader.state_dict())
    assert_same([*first, *resumed], make(shards))


@pytest.mark.slow
def test_workers_end_of_their_own_accord_when_a_cycle_is_collected(shards):
    cycle = [iter(make(shards, num_workers=2))]
    cycle.append(cycle)
    next(cycle[0])
    workers = multiprocessing.active_children()
    del cycle
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_workers_give_numpy_batches_as_they_are(shards, adata):
    for batch in make(shards, num_workers=1, output="numpy", collate="sparse"):
        assert isinstance(batch["obs"]["age"], np.ndarray)
        np.testing.assert_array_equal(batch["x"].toarray(), adata.X[batch["index"]].toarray())


def die(batch):
    if get_worker_info().id:
        os.kill(os.getpid(), signal.SIGKILL)
    return batch


class Lost:
    """Fails to arrive as a tensor does when its worker has just been killed."""

    def __init__(self, batch):
        pass

    def __reduce__(self):
        return pickle.loads, (b"",)


def divide_by_zero(batch):
    return 1 / 0


def unpicklable(batch):
    return threading.Lock()


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (die, RuntimeError, "DataLoader worker"),
        (Lost, RuntimeError, "worker died"),
        (divide_by_zero, ZeroDivisionError, "divide_by_zero"),
        (unpicklable, TypeError, "cannot pickle"),
    ],
)
@pytest.mark.slow
def test_trouble_in_a_worker_is_an_error_and_leaves_no_process(shards, transform, error, message):
    with pytest.raises(error, match=message):
        list(make(shards, num_workers=2, transform=transform))
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_damage_found_by_a_worker_arrives_as_itself(shards, tmp_path):
    copy = shutil.copytree(shards.path, tmp_path / "out")
    loader, tar = make(copy, num_workers=2), min(copy.glob("train/*.tar"))
    tar.write_bytes(tar.read_bytes()[:1024])
    with pytest.raises(DamageError) as caught:
        list(loader)
    assert caught.value.path == f"train/{tar.name}"
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        {"collate": "sparse"},
        {"collate": Dense(normalize=1e4, log1p=True, dtype="bfloat16", measured=True)},
        {"collate": Dense(dtype="float16"), "genes": [f"ENSG{i:011d}" for i in (7, 2, 11)]},
        {"genes": [f"ENSG{3:011d}"], "batch_size": 1},
    ],
)
@pytest.mark.device
def test_a_device_gets_the_same_batches(shards, device, options):
    assert_same(make(shards, device=device, **options), make(shards, **options))


@pytest.mark.device
@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_samplers_rows_are_moved_too(shards, device):
    options = {"batch_sampler": [[5, 0, 5], [9]], "pin_memory": device == "cuda"}
    batches = list(wds_loader(shards, device=device, **options))
    assert {batch["x"].device.type for batch in batches} == {torch.device(device).type}
    assert_same(batches, wds_loader(shards, **options))


@pytest.mark.device
def test_dense_cells_are_copied_as_sparse_rows(shards):
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                dimensions.add(args[0].dim())
            return function(*args, **kwargs or {})

    dimensions, loader = set(), make(shards, device="meta")
    with Copies():
        batch = next(iter(loader))
    assert dimensions == {1}
    assert batch["x"].is_meta and batch["obs"]["age"].is_meta
    assert (batch["x"].shape, batch["x"].layout) == ((8, 30), torch.strided)


@pytest.mark.device
@pytest.mark.parametrize("device", DEVICES)
def test_samples_that_are_not_cells_are_moved_too(tmp_path, device):
    samples = [{"signal": np.arange(length, dtype=np.float32)} for length in range(1, 9)]
    shards = convert(samples, tmp_path / "out", no_label=True, quiet=True)
    assert_same(wds_loader(shards, device=device), wds_loader(shards))


@pytest.mark.device
def test_the_dataset_stays_on_the_host(shards):
    assert_same(make(shards, device="meta").dataset, make(shards))


@pytest.mark.device
def test_whatever_a_transform_returns_is_moved(shards):
    pair = collections.namedtuple("pair", "x rest")
    box = dataclasses.make_dataclass("box", ["label", "text"], frozen=True)

    def transform(batch):
        assert batch["x"].layout == torch.strided and batch["x"].is_cpu
        return pair(batch["x"], [box(batch["label"], "text"), (batch["index"],)])

    batch = next(iter(make(shards, device="meta", transform=transform)))
    assert batch.x.is_meta and batch.rest[0].label.is_meta and batch.rest[1][0].is_meta
    assert batch.rest[0].text == "text"


class ReadOnly(collections.abc.Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Wraps(ReadOnly):
    def __init__(self, x):
        super().__init__({"x": x})


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((kind, kind) for kind in (types.MappingProxyType, ReadOnly, FrozenDict)),
        *((kind, kind) for kind in (collections.UserDict, collections.OrderedDict)),
        (lambda items: collections.defaultdict(list, items), collections.defaultdict),
        (lambda items: Wraps(items["x"]), dict),
    ],
)
@pytest.mark.device
def test_any_mapping_is_moved_and_keeps_its_type_if_it_can(shards, build, kind):
    loader = make(shards, device="meta", transform=lambda batch: [build({"x": batch["x"]})])
    (batch,) = next(iter(loader))
    assert type(batch) is kind and list(batch) == ["x"] and batch["x"].is_meta


@pytest.mark.slow
@pytest.mark.device
def test_batches_from_workers_are_pinned_on_the_loaders_device(shards, monkeypatch):
    """torch's own pinning thread runs, on a made-up accelerator with a device per thread."""
    current, pinned_on = threading.local(), set()

    def get():
        return getattr(current, "index", 0)

    @contextlib.contextmanager
    def device(chosen):
        before, current.index = get(), chosen.index
        yield
        current.index = before

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", get)
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda i: setattr(current, "index", i)
    )
    monkeypatch.setattr(torch.cpu, "device", device, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: pinned_on.add(get()) or self)
    assert_same(make(shards, device="cpu:3", pin_memory=True, num_workers=1), make(shards))
    assert pinned_on == {3} and get() == 0


@pytest.mark.skipif(ACCELERATOR, reason="needs a machine with no accelerator")
@pytest.mark.device
def test_without_an_accelerator_pinning_warns_and_a_gpu_is_refused(shards):
    with pytest.warns(ShardifyWarning, match="pin_memory=True has no effect"):
        assert_same(make(shards, pin_memory=True), make(shards))
    with pytest.raises(InputError, match="not available"):
        make(shards, device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.device
def test_batches_are_pinned(shards, workers):
    options = {"pin_memory": True, "num_workers": workers}
    assert all(batch["x"].is_pinned() for batch in make(shards, **options))
    assert_same(make(shards, device="cuda", **options), make(shards))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "names no torch device"),
        ({"device": "cpu", "output": "numpy"}, "applies to tensors"),
        ({"pin_memory": True, "output": "numpy"}, "applies to tensors"),
        ({"pin_memory": "cuda"}, "True or False"),
        ({"num_workers": -1}, "0 or more"),
    ],
)
@pytest.mark.device
def test_options_that_cannot_work_are_refused(shards, options, message):
    with pytest.raises(InputError, match=message):
        make(shards, **options)


@pytest.mark.parametrize("options", [{"rank": 1}, {"world_size": 2}, {"in_memory": True}])
def test_an_anndata_refuses_what_it_would_ignore(shards, adata, options):
    with pytest.raises(InputError, match="not an AnnData"):
        wds_loader(adata, like=shards, **options)
