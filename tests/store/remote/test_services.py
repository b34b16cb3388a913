"""Servers on loopback that behave as the docs of HTTP, S3, the Hub and Google's storage say."""

import itertools
import json
import re
import time
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from remote_cases import (
    NAME,
    NOISE,
    assert_right_batches,
    loader_of,
    read_noise,
    sample_bytes,
    tar_bytes,
)
from servers import BUCKET, Answer, Proxy, from_folder

from shardify import RemoteError, convert, open_shards
from shardify._core import servers
from shardify._core.retries import RequestError
from shardify._store.remote import s3_client
from shardify._store.remote.storage import RemoteStorage

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": formatdate(1090, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 90),
        ({"Retry-After": formatdate(1000, usegmt=True)}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"day";r=900;t=5000, "minute";r=0;t=12'}, 12),
        ({"Retry-After": "3", "RateLimit": '"api";r=0;t=55'}, 3),
        ({"Retry-After": "86400"}, 600),
        ({"Retry-After": "soon", "RateLimit": ";t=-1,,r"}, 0),
    ],
)
def test_the_pause_that_a_server_asks_for_is_understood(headers, seconds):
    assert RequestError.of_status(429, headers).asked_pause == seconds


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_no_request_is_sent_while_the_server_asks_to_wait(served, headers):
    opens_at = []

    def limited(request):
        opens_at.append(time.monotonic() + 0.9)
        return time.monotonic() < opens_at[0] and Answer(429, headers, b"")

    served.proxy.misbehave = limited
    with served.storage(request_retries=1, requests_in_flight=2) as storage:
        assert read_noise(storage, range(20), [1] * 20) == NOISE[:20]
    assert len(served.proxy.faults) <= 2


def test_an_input_waits_as_its_server_asks(web, tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr(servers, "time", SimpleNamespace(sleep=pauses.append))
    web.proxy.misbehave = lambda r: not web.proxy.faults and Answer(503, {"Retry-After": 40}, b"")
    convert(f"{web.base}/atlas.h5ad", tmp_path / "out", quiet=True)
    assert [int(pause) for pause in pauses] == [40]


@pytest.mark.filterwarnings("error:.*ignores Range")
def test_one_whole_file_in_answer_to_a_range_costs_one_more_request(served, root, adata):
    proxy = served.proxy
    proxy.misbehave = lambda r: ".tar" in r.target and not proxy.faults and "ignore range"
    assert_right_batches(served.shards(request_retries=0), root, adata)
    once = [request for request in proxy.requests if not request.is_repeat]
    assert proxy.faults and tar_bytes(once) == sample_bytes(root / NAME)
    assert sum(".tar" in r.target for r in proxy.requests if r.is_repeat) == 1


@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_server_that_honours_range_again_is_asked_for_small_ranges_again(web):
    web.proxy.misbehave = lambda request: "ignore range"
    with web.storage() as storage:
        read_noise(storage)
        web.proxy.misbehave = lambda request: None
        web.proxy.requests.clear()
        assert read_noise(storage, range(0, 300_000, 30_000), [1] * 10) == NOISE[::30_000]
    spans = [re.findall(r"\d+", request.headers["Range"]) for request in web.proxy.requests]
    assert [first == last for first, last in spans] == [False] + [True] * 9


def test_a_reply_with_only_the_start_of_a_range_is_continued(served):
    served.proxy.misbehave = lambda request: "short range"
    with served.storage(request_retries=0) as storage:
        assert read_noise(storage) == NOISE[1000:6000]
    assert len(served.proxy.requests) == 5


@pytest.mark.parametrize("fault", ["short range", "ignore range"])
def test_an_input_survives_short_replies_and_a_whole_one(web, adata, tmp_path, fault):
    web.proxy.misbehave = lambda request: not request.is_repeat and fault
    shards = convert(f"{web.base}/atlas.h5ad", tmp_path / "out", quiet=True)
    assert (shards[5]["x"] == adata.X[5].toarray()[0]).all()
    assert all("Range" in request.headers for request in web.proxy.requests)


def is_presigned(request):
    return "X-Amz-Signature" in request.target


def charging(request):
    """A bucket whose requester pays wants that said in a signed header, or in the query."""
    text = unquote(f"{request.target} {request.headers.get('Authorization')}").lower()
    is_signed = re.search(r"signedheaders=[^&,]*x-amz-request-payer", text)
    has_header = request.headers.get("x-amz-request-payer") == "requester"
    is_paid = has_header if is_signed else "x-amz-request-payer=requester" in text
    return not is_paid and 403


def test_a_bucket_whose_requester_pays_gets_presigned_requests(s3):
    s3.proxy.misbehave = charging
    with s3.storage() as storage, pytest.raises(RemoteError, match="403"):
        read_noise(storage)
    s3.proxy.requests.clear()
    with s3.storage(requester_pays=True) as storage:
        assert read_noise(storage, range(5), [1] * 5) == NOISE[:5]
    assert list(map(is_presigned, s3.proxy.requests)) == [True] * 5


def test_a_whole_bucket_whose_requester_pays_is_an_input(s3):
    s3.proxy.misbehave = charging
    server = servers.Server.at(s3.base, s3.options | {"requester_pays": True})
    assert server.entry("").is_folder and NAME in server.names("")


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_in_another_region_gets_presigned_requests(s3, status, monkeypatch):
    monkeypatch.setattr(s3_client, "_regions", {})
    region = {"x-amz-bucket-region": "eu-south-1"}

    def elsewhere(request):
        if "/eu-south-1/s3/" not in unquote(f"{request.target} {request.headers}"):
            code = {301: "PermanentRedirect", 400: "AuthorizationHeaderMalformed"}[status]
            return Answer(status, region, f"<Error><Code>{code}</Code></Error>".encode())
        return request.target == f"/{BUCKET}" and Answer(200, region, b"")

    s3.proxy.misbehave = elsewhere
    with s3.storage(requests_in_flight=4) as storage:
        assert read_noise(storage, range(12), [1] * 12) == NOISE[:12]
    assert all(is_presigned(request) for request in s3.proxy.requests if "Range" in request.headers)
    s3.proxy.requests.clear()
    with s3.storage() as storage:
        read_noise(storage)
    assert list(map(is_presigned, s3.proxy.requests)) == [True]


@pytest.fixture
def hub(root, monkeypatch):
    """The Hub redirects a file's URL to a signed one on a CDN, good for one Range or for all."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    files, signatures, valid = from_folder(root), itertools.count(), {}

    def cdn(target, headers):
        is_valid = valid.get(urlsplit(target).query, "") in (None, headers.get("Range"))
        return files(target, headers) if is_valid else Answer(403, {}, b"")

    def api(target, headers):
        if headers.get("authorization", headers.get("Authorization")) != "Bearer dummy":
            return Answer(401, {}, b"")
        _, is_resolve, path = target.partition("/datasets/me/cells/resolve/main")
        if is_resolve:
            valid[signature := f"signature={next(signatures)}"] = headers.get("Range")
            return Answer(302, {"Location": f"{cdn_server.url}{path}?{signature}"}, b"")
        entry = {"type": "file", "oid": "0", "size": 1, "path": f"{NAME}/manifest.json"}
        found = [entry] if "/tree/" in target else {"id": "me/cells"}
        return Answer(200, {}, json.dumps(found).encode())

    with Proxy(cdn) as cdn_server, Proxy(api) as server:
        url, options = f"hf://datasets/me/cells/{NAME}", {"endpoint": server.url, "token": "dummy"}
        yield SimpleNamespace(server=server, cdn=cdn_server, valid=valid, url=url, options=options)


def test_the_hub_is_asked_once_a_file_and_its_cdn_for_the_needed_bytes(hub, root, adata):
    assert_right_batches(shards := open_shards(hub.url, storage_options=hub.options), root, adata)
    hub.server.requests.clear()
    hub.cdn.requests.clear()
    list(loader_of(shards))
    ranged = [request for request in hub.cdn.requests if "Range" in request.headers]
    assert tar_bytes(ranged) == sample_bytes(root / NAME)
    resolves = [request.target for request in hub.server.requests if ".tar" in request.target]
    assert len(resolves) == len(set(resolves)) == 3
    assert all(f"/resolve/main/{quote(NAME)}/" in r.target for r in hub.server.requests)
    assert not any("dummy" in str(request) for request in hub.cdn.requests)


def test_the_hubs_urls_may_expire_and_its_limit_is_waited_for(hub):
    with RemoteStorage(hub.url, hub.options | {"request_retries": 1}) as storage:
        read_noise(storage)
        hub.valid.clear()
        opens_at = time.monotonic() + 0.9
        limited = Answer(429, {"RateLimit": '"resolvers";r=0;t=1'}, b"")
        hub.server.misbehave = lambda request: time.monotonic() < opens_at and limited
        assert read_noise(storage) == NOISE[1000:6000]
    with pytest.raises(RemoteError, match=r"401.*credentials"):
        open_shards(hub.url, storage_options=hub.options | {"token": False})


@pytest.fixture
def blocking(root):
    """A file system whose files read ahead, as fsspec's do by default. It lists its requests."""
    state = SimpleNamespace(requests=[], error=None)

    class RangeFile(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            state.requests.append(end - start)
            return (root / self.path.lstrip("/")).read_bytes()[start:end]

    class Blocking(MemoryFileSystem):
        protocol, cachable = "blocking", False
        cat_file = fsspec.AbstractFileSystem.cat_file

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("blocking://")

        def info(self, path, **_):
            if state.error:
                state.requests.append(0)
                raise state.error
            return {"name": path, "type": "file", "size": (root / path).stat().st_size}

        def _open(self, path, mode, **options):
            return RangeFile(self, path, mode, **options)

    fsspec.register_implementation("blocking", Blocking, clobber=True)
    return state


def test_a_file_system_does_not_read_ahead(blocking):
    with RemoteStorage(f"blocking://{NAME}", {}) as storage:
        assert read_noise(storage) == NOISE[1000:6000]
    assert blocking.requests == [5000]


def test_a_file_system_need_not_know_the_option_against_reading_ahead(blocking, root, monkeypatch):
    def open_as_smb_does(self, path, mode, block_size, autocommit, cache_options, **others):
        return (root / path).open(mode, **others)

    monkeypatch.setattr(fsspec.get_filesystem_class("blocking"), "_open", open_as_smb_does)
    with RemoteStorage(f"blocking://{NAME}", {}) as storage:
        assert read_noise(storage) == NOISE[1000:6000]


def test_the_error_that_gcsfs_raises_for_a_403_is_not_retried(blocking):
    blocking.error = OSError("Forbidden: b/bucket/o/manifest.json\nNo storage.objects.get access.")
    with (
        RemoteStorage(f"blocking://{NAME}", {}) as storage,
        pytest.raises(RemoteError, match=r"Forbidden.*Check the credentials"),
    ):
        storage.read_manifest()
    with pytest.raises(servers.RefusedError, match="Forbidden"):
        servers.Server.at("blocking://bucket", {}).entry("cells.h5ad")
    assert len(blocking.requests) == 2
