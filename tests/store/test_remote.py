import asyncio
import gc
import itertools
import multiprocessing
import pickle
import shutil
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import fsspec
import numpy as np
import psutil
import pytest
from builders import files_of, run_cli, write_adata
from servers import BUCKET, HOST, SECRET, Proxy, from_folder, from_port, s3_server, upload
from werkzeug.serving import generate_adhoc_ssl_context

from shardify import DamageError, InputError, ShardifyWarning, convert, open_shards, wds_loader
from shardify._schema.errors import MissingExtraError
from shardify._store import remote, remote_link
from shardify._store.remote import Remote
from shardify._store.remote_place import RemoteError
from shardify._store.storage import File, Ranges

pytestmark = pytest.mark.timeout(120)

NAME = "my atlas"
NOISE = np.random.default_rng(0).bytes(300_000)
NOISE_FILE = File("noise", len(NOISE))
IMPATIENT = {"request_timeout": 0.3, "request_retries": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def adata(root):
    adata = write_adata(root / "atlas.h5ad", (60, 25, 11))
    convert(root / "atlas.h5ad", root / NAME, label="cell_type", encoding="packed")
    (root / NAME / NOISE_FILE.path).write_bytes(NOISE)
    return adata


@pytest.fixture(scope="module", autouse=True)
def s3_port(root, adata):
    with s3_server() as port:
        upload(root / NAME, NAME)
        yield port


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote_link, "_FIRST_PAUSE", 0.001)


class Served(NamedTuple):
    proxy: Proxy
    base: str
    options: dict

    def storage(self, **options):
        return closing(Remote(f"{self.base}/{NAME}", self.options | options).fresh())

    def shards(self, name=NAME, **options):
        return open_shards(f"{self.base}/{name}", storage_options=self.options | options)


@pytest.fixture
def web(root):
    with Proxy(from_folder(root)) as proxy:
        yield Served(proxy, proxy.url, {})


@pytest.fixture
def s3(s3_port):
    with Proxy(from_port(s3_port)) as proxy:
        yield Served(proxy, f"s3://{BUCKET}", {"endpoint_url": proxy.url})


@pytest.fixture(params=["web", "s3"])
def served(request):
    return request.getfixturevalue(request.param)


def loader_of(shards, **options):
    return wds_loader(shards, batch_size=16, shuffle_buffer=48, **options)


def assert_right_batches(shards, root, adata, **options):
    """The order is that of the folder, and the values are the input's."""
    local, dense = loader_of(root / NAME, **options), adata.X.toarray()
    for batch, twin in zip(loader_of(shards, **options), local, strict=True):
        assert batch["index"].tolist() == twin["index"].tolist()
        np.testing.assert_array_equal(batch["x"].numpy(), dense[batch["index"].numpy()])


def noise_ranges(offsets, sizes):
    return Ranges([NOISE_FILE], np.zeros(len(sizes), np.int64), np.array(offsets), np.array(sizes))


def collected(fetch, ranges):
    out = np.empty(ranges.sizes.sum(), np.uint8)
    fetch(0, len(ranges.sizes), out)
    return out.tobytes()


def read_noise(storage, offsets=(1000,), sizes=(5000,)):
    ranges = noise_ranges(offsets, sizes)
    return collected(storage.fetch(ranges), ranges)


def left_open(port):
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("shardify")]
    sockets = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]
    return threads + sockets


@pytest.mark.parametrize("options", [{}, {"ratios": "balanced"}, {"shuffle": False}])
def test_a_server_gives_the_batches_that_the_folder_gives(served, root, adata, options):
    assert_right_batches(served.shards(), root, adata, **options)
    assert not left_open(served.proxy.server_port)


def test_https_checks_the_certificate_unless_told_otherwise(root, adata):
    proxy = Proxy(from_folder(root))
    proxy.socket = generate_adhoc_ssl_context().wrap_socket(proxy.socket, server_side=True)
    with proxy:
        served = Served(proxy, proxy.url.replace("http", "https"), {})
        with pytest.raises(RemoteError, match="certificate"):
            served.shards()
        assert_right_batches(served.shards(ssl=False), root, adata)
        assert not left_open(proxy.server_port)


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
    monkeypatch.setattr(remote, "_PIECE_BYTES", 50_000)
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
    monkeypatch.setattr(remote_link, "_FIRST_PAUSE", 0.1)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    web.proxy.misbehave = lambda request: 503
    with web.storage() as storage, pytest.raises(RemoteError, match="tried 13 times"):
        read_noise(storage)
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
    assert len(web.proxy.requests) == 2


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


def test_a_url_without_a_manifest_is_not_a_shard_set(served):
    with pytest.raises(InputError, match="nothing is not a shard set"):
        served.shards("nothing")


def is_presigned(request):
    return "X-Amz-Signature" in request.target


def test_ranges_of_an_s3_object_share_one_presigned_url(s3):
    with s3.storage() as storage:
        assert read_noise(storage, range(50), [1] * 50) == NOISE[:50]
    assert len(s3.proxy.requests) == 50 and all(map(is_presigned, s3.proxy.requests))


def test_an_expired_presigned_url_is_signed_anew(s3):
    s3.proxy.misbehave = lambda request: len(s3.proxy.requests) % 10 == 5 and 403
    with s3.storage(requests_in_flight=1) as storage:
        assert read_noise(storage, range(30), [1] * 30) == NOISE[:30]
    assert sum(not is_presigned(request) for request in s3.proxy.requests) == len(s3.proxy.faults)


def test_a_bucket_that_refuses_presigned_urls_is_read_by_ordinary_calls(s3):
    s3.proxy.misbehave = lambda request: is_presigned(request) and 403
    with s3.storage(requests_in_flight=2, requester_pays=True) as storage:
        assert read_noise(storage, range(20), [1] * 20) == NOISE[:20]
    assert len(s3.proxy.faults) <= 5
    assert s3.proxy.requests[-1].headers["x-amz-request-payer"] == "requester"


@pytest.mark.parametrize("fault", [403, "drop"])
def test_presigned_urls_are_in_no_error(s3, fault):
    s3.proxy.misbehave = lambda request: fault
    with s3.storage(request_retries=0) as storage, pytest.raises(RemoteError) as caught:
        read_noise(storage)
    assert "X-Amz" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_bucket_is_named_as_such():
    with pytest.raises(RemoteError, match="NoSuchBucket"):
        open_shards("s3://no-such-bucket/atlas")


def test_refused_credentials_are_not_damage_and_are_not_tried_again(served):
    served.proxy.misbehave = lambda request: 403
    with pytest.raises(RemoteError, match=r"answers 403.*Check the (AWS )?credentials"):
        served.shards()
    assert len(served.proxy.requests) == 1


@pytest.fixture
def deaf():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"{HOST}:{held.getsockname()[1]}"


def test_a_server_that_cannot_be_reached_is_given_up_on_soon(deaf):
    for url, options in [
        (f"http://{deaf}/atlas", {}),
        (f"s3://{BUCKET}/atlas", {"endpoint_url": f"http://{deaf}"}),
    ]:
        with pytest.raises(RemoteError, match=rf"(?i)connect.*{deaf}.*tried 3 times"):
            open_shards(url, storage_options=options)


def test_credentials_reach_the_server(web, s3):
    url = web.base.replace("//", "//me:pass@") + f"/{NAME}/?sig=token"
    shards = open_shards(url, storage_options={"headers": {"X-Key": "key"}})
    list(loader_of(shards))
    for request in web.proxy.requests:
        assert request.target.endswith("?sig=token")
        assert request.headers["Authorization"] == "Basic bWU6cGFzcw=="
        assert request.headers["X-Key"] == "key"
    assert shards.path == f"{web.base}/{NAME}"

    list(loader_of(s3.shards(key="other-dummy-id", secret=SECRET)))
    assert all("other-dummy-id" in str(request) for request in s3.proxy.requests)
    s3.proxy.requests.clear()
    list(loader_of(s3.shards(anon=True)))
    assert not any("dummy" in str(request) for request in s3.proxy.requests)


@pytest.mark.parametrize("fault", [403, 404, 503, "drop", "cut"])
def test_credentials_are_in_no_error(web, s3, fault):
    web.proxy.misbehave = s3.proxy.misbehave = lambda request: fault
    for url, options in [
        (web.base.replace("//", f"//me:{SECRET}@") + f"/{NAME}?sig={SECRET}", {}),
        (web.base.replace("//", f"//me:{SECRET}/{SECRET}@") + f"/{NAME}", {}),
        (f"{web.base}/{NAME}", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        (f"{web.base}/{NAME}", {"params": {"sig": SECRET}}),
        (f"{s3.base}/{NAME}", s3.options | {"key": "dummy", "secret": SECRET, "token": SECRET}),
        (f"s3://dummy:{SECRET}@{BUCKET}/{NAME}", s3.options),
    ]:
        with pytest.raises((RemoteError, InputError)) as caught:
            open_shards(url, storage_options=options | {"request_retries": 0})
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fault", ["stall", "stall midway", 503])
def test_closing_from_another_thread_ends_a_wait_and_leaves_nothing_open(
    served, fault, monkeypatch
):
    monkeypatch.setattr(remote_link, "_FIRST_PAUSE", 1000)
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
        with closing(pickle.loads(pickle.dumps(storage))) as copy:
            assert read_noise(copy) == NOISE[1000:6000]


def test_workers_give_the_same_batches(s3, root, adata):
    assert_right_batches(s3.shards(), root, adata, num_workers=2)


def test_inspect_and_verify_take_s3_urls_by_the_environment(root):
    url = f"s3://{BUCKET}/{NAME}"
    assert run_cli("inspect", url, "--json") == run_cli("inspect", root / NAME, "--json")
    assert run_cli("verify", url).status == 0


def test_fsspecs_environment_variables_stand_in_for_storage_options(web, s3, monkeypatch):
    settings = {}
    names = {"FSSPEC_S3_ANON": "true", "FSSPEC_HTTP": '{"headers": {"X-Key": "key"}}'}
    fsspec.config.set_conf_env(settings, names)
    for protocol, options in settings.items():
        monkeypatch.setitem(fsspec.config.conf, protocol, options)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.url)
    assert not any(run_cli("verify", f"{served.base}/{NAME}").status for served in (web, s3))
    assert {request.headers.get("X-Key") for request in web.proxy.requests} == {"key"}
    assert {"dummy" in str(request) for request in s3.proxy.requests} == {False}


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


@pytest.mark.parametrize("words", [["inspect"], ["verify"], ["inspect", "--label", "age"]])
def test_commands_do_not_print_credentials(web, words):
    ran = run_cli(*words, web.base.replace("//", f"//me:{SECRET}@") + f"/{NAME}?sig={SECRET}")
    assert ran.out + ran.err and SECRET not in ran.out + ran.err


@pytest.mark.parametrize(
    ("module", "kind"), [("fsspec", "web"), ("aiohttp", "web"), ("s3fs", "s3")]
)
def test_a_missing_package_names_the_extra(request, monkeypatch, module, kind):
    served = request.getfixturevalue(kind)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"shardify\[remote\]"):
        served.shards()


def test_an_unknown_protocol_is_refused():
    with pytest.raises(InputError, match="'s4', which fsspec does not know"):
        open_shards("s4://bucket/atlas")


@pytest.mark.parametrize(
    "options", [{"request_timeout": 0}, {"request_retries": "3"}, {"requests_in_flight": 0}]
)
def test_limits_that_make_no_sense_are_refused(web, options):
    with pytest.raises(InputError, match=next(iter(options))):
        web.shards(**options)


def test_an_unknown_storage_option_is_named(served):
    with pytest.raises(RemoteError, match=r"endpoint_ur.*storage_options"):
        served.shards(endpoint_ur="x")
