import asyncio
import gc
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from builders import run_cli
from remote_cases import (
    IMPATIENT,
    NAME,
    NOISE,
    Served,
    assert_right_batches,
    collected,
    left_open,
    loader_of,
    noise_ranges,
    read_noise,
)
from servers import BUCKET, upload

from shardify import DamageError, RemoteError, ShardifyWarning, open_shards
from shardify._core import retries

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.mark.parametrize(
    "fault", ["latency", "drop", 429, 500, 503, "cut", "corrupt", "other range"]
)
def test_a_fault_in_every_first_try_ends_in_the_right_batches(served, root, adata, fault):
    served.proxy.misbehave = lambda request: not request.is_repeat and fault
    shards = served.shards()
    assert_right_batches(shards, root, adata)
    assert shards.obs["age"].equals(adata.obs["age"])
    assert len(served.proxy.faults) > 5


@pytest.mark.parametrize("fault", ["stall", "stall midway", "trickle"])
def test_a_stalled_request_is_made_again(served, fault):
    served.proxy.misbehave = lambda request: not request.is_repeat and fault
    with served.storage(request_timeout=0.4) as storage:
        assert read_noise(storage) == NOISE[1000:6000]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (503, "answers 503"),
        ("drop", "(?i)disconnected|closed"),
        ("cut", "(?i)payload|incomplete|stream"),
        ("other range", "other bytes"),
        ("stall", "(?i)stalls for 0.3 s|timeout"),
        ("trickle", "stalls for 0.3 s"),
    ],
)
def test_a_lasting_fault_ends_in_an_error_that_is_not_damage(served, fault, cause):
    served.proxy.misbehave = lambda request: fault
    patience = {} if fault in ("stall", "trickle") else {"request_timeout": 30}
    with served.storage(**IMPATIENT | patience) as storage, pytest.raises(RemoteError) as caught:
        read_noise(storage)
    assert caught.match(cause) and caught.match("noise cannot be read.*tried 2 times")


def test_an_outage_stops_the_loader_and_leaves_nothing_open(served):
    loader = loader_of(served.shards(request_retries=1))
    served.proxy.misbehave = lambda request: ".tar" in request.target and 503
    with pytest.raises(RemoteError, match=r"\.tar cannot be read: the server answers 503"):
        list(loader)
    assert not left_open(served.proxy.server_port)


def test_pauses_between_tries_double_up_to_a_limit(web, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.1)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    web.proxy.misbehave = lambda request: 503
    with web.storage() as storage, pytest.raises(RemoteError, match="tried 13 times"):
        storage.read_manifest()
    shares = np.array(list(filter(None, pauses))) / np.minimum(0.1 * 2 ** np.arange(12), 30)
    assert ((shares >= 0.5) & (shares <= 1)).all()


def test_an_outage_that_is_over_when_the_bytes_are_needed_does_no_harm(web):
    web.proxy.misbehave = lambda request: "stall" if request.is_repeat else 503
    ranges, marker = noise_ranges([10], [20]), noise_ranges([10], [20])
    with web.storage(request_retries=0, requests_in_flight=1, request_timeout=0.5) as storage:
        fetch = storage.fetch(ranges)
        storage.fetch(marker)
        assert web.proxy.stalled.acquire(timeout=20)
        web.proxy.misbehave = lambda request: None
        assert collected(fetch, ranges) == NOISE[10:30]


def test_a_server_that_ignores_range_gives_the_right_batches_and_a_warning(served, root, adata):
    served.proxy.misbehave = lambda request: "ignore range"
    with pytest.warns(ShardifyWarning, match="ignores Range"):
        assert_right_batches(served.shards(), root, adata)


def test_where_range_is_ignored_one_request_serves_all_ranges_of_a_file(web):
    web.proxy.misbehave = lambda request: "ignore range"
    with web.storage() as storage, pytest.warns(ShardifyWarning):
        read_noise(storage)
        assert read_noise(storage, range(0, 300_000, 1000), [1] * 300) == NOISE[::1000]
    assert len(web.proxy.requests) == retries.RANGE_TRIES + 1


@pytest.mark.parametrize("suffix", [".tar", "index"])
def test_bytes_that_always_come_altered_are_damage(served, suffix):
    loader = loader_of(served.shards())
    served.proxy.misbehave = lambda request: suffix in request.target and "corrupt"
    with pytest.raises(DamageError, match="is altered") as caught:
        list(loader)
    assert suffix in caught.value.path


@pytest.mark.parametrize("kind", ["web", "s3", "file"])
@pytest.mark.parametrize(
    ("size", "cause"),
    [(None, "is missing"), (600, "has 600 bytes|is cut short"), (10**6, "has 1,")],
)
def test_a_missing_short_or_long_object_is_damage(request, root, tmp_path, kind, size, cause):
    copy = shutil.copytree(root / NAME, root / tmp_path.name)
    victim = min(copy.rglob("*.tar"))
    if size is None:
        victim.unlink()
    else:
        victim.write_bytes(victim.read_bytes()[:size].ljust(size, b"\0"))
    if kind == "s3":
        upload(copy, copy.name)
    served = Served(None, f"file://{root}", {}) if kind == "file" else request.getfixturevalue(kind)
    with pytest.raises(DamageError, match=f"{victim.name} ({cause})") as caught:
        list(loader_of(served.shards(copy.name)))
    assert caught.value.path == victim.relative_to(copy).as_posix()


def test_a_server_that_cannot_be_reached_is_given_up_on_soon(closed_port):
    for url, options in [
        (f"http://{closed_port}/atlas", {}),
        (f"s3://{BUCKET}/atlas", {"endpoint_url": f"http://{closed_port}"}),
    ]:
        with pytest.raises(RemoteError, match=rf"(?i)connect.*{closed_port}.*tried 3 times"):
            open_shards(url, storage_options=options)


@pytest.mark.parametrize("fault", ["stall", "stall midway", 503])
def test_closing_from_another_thread_ends_a_wait_and_leaves_nothing_open(
    served, fault, monkeypatch
):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 1000)
    asked = threading.Event()
    served.proxy.misbehave = lambda request: asked.set() or fault
    with ThreadPoolExecutor(1) as pool, served.storage(request_timeout=1000) as storage:
        waiting = pool.submit(read_noise, storage)
        assert asked.wait(20)
        storage.close()
        with pytest.raises(RemoteError, match="was closed"):
            waiting.result(20)
        with pytest.raises(RemoteError, match="was closed"):
            read_noise(storage)
        assert not left_open(served.proxy.server_port)


def test_leaving_a_loop_does_not_wait_for_a_stalled_server(web):
    loader = loader_of(web.shards(request_timeout=1000), epoch_size=5000, threads=2)
    look_ups = itertools.count()
    web.proxy.misbehave = lambda r: "index" in r.target and next(look_ups) >= 4 and "stall"
    batches = iter(loader)
    next(batches)
    assert web.proxy.stalled.acquire(timeout=20)
    del batches, loader
    gc.collect()
    assert not left_open(web.proxy.server_port)


def test_verify_tells_damage_from_faults_on_the_way(web):
    url = f"{web.base}/{NAME}"
    web.proxy.misbehave = lambda request: not request.is_repeat and "corrupt"
    assert run_cli("verify", url).status == 0
    web.proxy.misbehave = lambda request: "type-1" in request.target and 404
    ran = run_cli("verify", url)
    assert ran.status == 1 and ".tar is missing" in ran.out and "Damaged: 1 of" in ran.out
    web.proxy.misbehave = lambda request: ".tar" in request.target and 403
    ran = run_cli("verify", url)
    assert ran.status != 0 and "403" in ran.err and "Damaged" not in ran.out
