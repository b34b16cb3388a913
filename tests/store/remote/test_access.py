import sys
import traceback

import fsspec
import pytest
from builders import run_cli
from remote_cases import NAME, NOISE, Served, assert_right_batches, left_open, loader_of, read_noise
from servers import BUCKET, SECRET, Proxy, from_folder
from werkzeug.serving import generate_adhoc_ssl_context

from shardify import InputError, RemoteError, ShardifyError, open_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def test_https_checks_the_certificate_unless_told_otherwise(root, adata):
    proxy = Proxy(from_folder(root))
    proxy.socket = generate_adhoc_ssl_context().wrap_socket(proxy.socket, server_side=True)
    with proxy:
        served = Served(proxy, proxy.url.replace("http", "https"), {})
        with pytest.raises(RemoteError, match="certificate"):
            served.shards()
        assert_right_batches(served.shards(ssl=False), root, adata)
        assert not left_open(proxy.server_port)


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


def test_ordinary_calls_take_the_additional_options_that_apply_to_them(s3):
    s3.shards(s3_additional_kwargs={"ExpectedBucketOwner": "123456789012", "ACL": "private"})
    assert s3.proxy.requests[-1].headers["x-amz-expected-bucket-owner"] == "123456789012"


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
    with pytest.raises(ImportError, match=r"shardify\[remote\]") as caught:
        served.shards()
    assert isinstance(caught.value, ShardifyError)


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
