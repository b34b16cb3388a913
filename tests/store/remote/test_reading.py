import gc
import multiprocessing
import pickle
import shutil
import sys

import fsspec
import numpy as np
import pytest
from builders import files_of
from remote_cases import (
    NAME,
    NOISE,
    assert_right_batches,
    left_open,
    loader_of,
    noise_ranges,
    read_noise,
)

from shardify import open_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.mark.parametrize("options", [{}, {"ratios": "balanced"}, {"shuffle": False}])
def test_a_server_gives_the_batches_that_the_folder_gives(served, root, adata, options):
    assert_right_batches(served.shards(), root, adata, **options)
    assert not left_open(served.proxy.server_port)


def test_tables_and_single_rows_come_from_a_server(served, adata):
    shards = served.shards()
    assert shards.obs["age"].equals(adata.obs["age"])
    assert shards.var.index.tolist() == adata.var_names.tolist()
    np.testing.assert_array_equal(shards[7]["x"], adata.X[7].toarray()[0])


@pytest.mark.parametrize("kind", ["file", "memory", "zip", "tar", "cached"])
def test_other_file_systems_give_the_same_batches(kind, root, adata, web, tmp_path):
    url, options = f"file://{root / NAME}/", {}
    if kind == "memory":
        url = f"memory://{tmp_path.name}"
        fsspec.get_mapper(url).update(files_of(root / NAME))
    elif kind == "cached":
        url, options = f"simplecache::{url}", {"simplecache": {"cache_storage": str(tmp_path)}}
    elif kind != "file":
        url = f"{kind}://{NAME}::{shutil.make_archive(tmp_path / 'all', kind, root, NAME)}"
    assert_right_batches(open_shards(url, storage_options=options), root, adata)
    assert not left_open(web.proxy.server_port)


@pytest.mark.parametrize("fault", [None, "ignore range"])
@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_any_ranges_come_end_to_end(web, monkeypatch, fault):
    monkeypatch.setattr("shardify._store.remote.storage._MAX_REQUEST_BYTES", 50_000)
    web.proxy.misbehave = lambda request: fault
    rng = np.random.default_rng(1)
    with web.storage(requests_in_flight=3) as storage:
        for _ in range(10):
            offsets = [*rng.integers(len(NOISE), size=6), 0, len(NOISE) - 1, 9]
            sizes = [*(rng.integers(len(NOISE) - at) for at in offsets[:6]), len(NOISE), 1, 0]
            wanted = [NOISE[at : at + size] for at, size in zip(offsets, sizes, strict=True)]
            assert read_noise(storage, offsets, sizes) == b"".join(wanted)


def test_an_epoch_asks_for_each_byte_of_a_tar_at_most_once(web, root):
    list(loader_of(web.shards()))
    spans = [r.headers["Range"][6:].split("-") for r in web.proxy.requests if ".tar" in r.target]
    tars = [path.stat().st_size - 1024 for path in (root / NAME).rglob("*.tar")]
    assert sum(int(last) + 1 - int(first) for first, last in spans) == sum(tars)


def test_fetch_starts_its_requests_together_without_waiting(served):
    served.proxy.misbehave = lambda request: "stall"
    with served.storage(requests_in_flight=20) as storage:
        storage.fetch(noise_ranges(range(30), [1] * 30))
        assert all(served.proxy.stalled.acquire(timeout=20) for _ in range(20))
    assert len(served.proxy.requests) == 20


def test_what_is_waited_for_goes_before_what_is_read_ahead(web):
    web.proxy.misbehave = lambda request: "latency"
    with web.storage(requests_in_flight=1) as storage:
        storage.fetch(noise_ranges(range(1000), [1] * 1000))
        assert read_noise(storage) == NOISE[1000:6000]
    assert len(web.proxy.requests) < 500


def _read_in_child(storage):
    is_right = read_noise(storage) == NOISE[1000:6000]
    storage.close()
    gc.collect()
    sys.exit(not is_right)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_reads_without_disturbing_its_parent(served):
    with served.storage(request_retries=0) as storage:
        read_noise(storage)
        child = multiprocessing.get_context("fork").Process(target=_read_in_child, args=(storage,))
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
        assert read_noise(storage) == NOISE[1000:6000]


def test_a_storage_in_use_can_be_pickled(served):
    with served.storage() as storage:
        read_noise(storage)
        with pickle.loads(pickle.dumps(storage)) as copy:
            assert read_noise(copy) == NOISE[1000:6000]


def test_workers_give_the_same_batches(s3, root, adata):
    assert_right_batches(s3.shards(), root, adata, num_workers=2)
