"""Inputs at a URL, from servers on loopback. The oracle is the same input read from disk."""

import gc
import json
import re
import shutil
import socket
import tarfile
import uuid
import zlib
from itertools import product
from urllib.parse import quote, unquote, urlsplit

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
from aligner_outputs import gzipped, save
from builders import files_of, make_adata, run_cli
from servers import BUCKET, HOST, Answer, Proxy, from_folder, from_port, s3_server, upload

from shardify import InputError, RemoteError, convert, open_shards, preview
from shardify._core import retries
from shardify._core.urls import as_path

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

TOKEN = "dummy-token-123"
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}


def with_index_pages(root):
    """An origin like a usual web server, which has ETags and lists its folders."""
    files = from_folder(root)

    def answer(target, headers):
        address = urlsplit(target).path
        path = root / unquote(address).lstrip("/")
        if path.is_dir():
            if not address.endswith("/"):
                return Answer(301, {"Location": f"{address}/"}, b"")
            names = ["../", "?C=N", *(quote(p.name) + "/" * p.is_dir() for p in path.iterdir())]
            page = "".join(f'<a href="{name}">x</a>' for name in names)
            return Answer(200, {"Content-Type": "text/html"}, page.encode())
        status, span, body = files(target, headers)
        tag = {"ETag": f'"{zlib.crc32(path.read_bytes())}"'} if path.is_file() else {}
        return Answer(status, span | tag, body)

    return answer


@pytest.fixture(scope="module", autouse=True)
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "site/data").mkdir(parents=True)
    return tmp_path / "site/data"


@pytest.fixture
def web(data):
    with Proxy(with_index_pages(data.parent)) as proxy:
        yield proxy


@pytest.fixture(params=["web", "s3"])
def publish(request, data):
    """Makes the files in `data` available as they are now, and returns their folder's URL."""
    if request.param == "web":
        url = request.getfixturevalue("web").url
        return lambda: f"{url}/data"
    prefix = f"{uuid.uuid4().hex}/data"
    return lambda: upload(data, prefix) or f"s3://{BUCKET}/{prefix}"


def cells(seed=0, counts=(40, 12, 5), genes=30):
    return make_adata(counts, genes=genes, seed=seed, prefix=f"s{seed}-")


def write_three(data):
    for seed in range(3):
        cells(seed).write_h5ad(data / f"part {seed}.h5ad")


def write_large(data, files=1):
    """Each file has about 3 MB, in many blocks of the cache."""
    for seed in range(files):
        cells(seed, (300, 200), 2000).write_h5ad(data / f"{seed}.h5ad")


def tars_of(folder):
    tars = [content for name, content in files_of(folder).items() if name.endswith(".tar")]
    assert tars
    return tars


def assert_as_from_disk(local, out, **options):
    expected = convert(local, out.with_name("expected"), quiet=True, **options)
    assert tars_of(out) == tars_of(expected.path)
    pd.testing.assert_frame_equal(open_shards(out).obs, expected.obs)


def _write_parquet(path, adata):
    rows = {"genes": adata.X.indices, "expressions": adata.X.data}
    rows = {name: np.split(values, adata.X.indptr[1:-1]) for name, values in rows.items()}
    adata.obs.assign(**rows).to_parquet(path, index=False, row_group_size=20)
    genes = pd.DataFrame({"ensembl_id": adata.var_names, "token_id": range(adata.n_vars)})
    (path.parent / "metadata").mkdir()
    genes.to_parquet(path.parent / "metadata/gene_metadata.parquet")


def _write_input(kind, data):
    adata = cells()
    if kind == "csc.h5ad":
        adata.X = adata.X.tocsc()
    if kind.endswith(".h5ad"):
        adata.write_h5ad(data / kind, compression="gzip" if kind == "chunked.h5ad" else None)
    elif kind == "a.h5ad.gz":
        gzipped(save(data / "a.h5ad", adata))
    elif kind == "a.h5":
        save(data / kind, adata)
    elif kind == "mtx":
        gzipped(save(data / "mtx/matrix.mtx", adata))
    elif kind.startswith("a.zarr"):
        adata.write_zarr(data / "a.zarr")
        if kind.endswith(".zip"):
            shutil.make_archive(data / "a.zarr", "zip", data / "a.zarr")
    elif kind == "GSE1_RAW.tar":
        with tarfile.open(data / kind, "w") as archive:
            archive.add(gzipped(save(data / "GSM1_a.h5ad", adata)), "GSM1_a.h5ad.gz")
    elif kind == "a.loom":
        adata.write_loom(data / kind)
    elif kind == "a.h5mu":
        import mudata

        mudata.MuData({"rna": adata}).write(data / kind)
    elif kind == "counts.csv":
        adata.to_df().T.to_csv(data / kind)
    elif kind == "a.parquet":
        _write_parquet(data / kind, adata)
    elif kind == "a.npz":
        np.savez(data / kind, x=adata.X.toarray(), label=np.arange(adata.n_obs) % 3)
    else:
        for number in range(6):
            (data / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
            (data / f"images/{number % 2}/{number}.jpg").write_bytes(bytes([number]) * 50)
        with tarfile.open(data / "a.tar", "w") as archive:
            archive.add(data / "images", "")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("publish", "kind"),
    [
        *product(["web", "s3"], ["a.h5ad", "a.zarr", "a.parquet", "mtx", "images"]),
        *product(["web"], ["chunked.h5ad", "csc.h5ad", "a.h5ad.gz", "a.h5", "a.zarr.zip"]),
        *product(["web"], ["GSE1_RAW.tar", "counts.csv", "a.loom", "a.h5mu", "a.npz", "a.tar"]),
    ],
    indirect=["publish"],
)
def test_each_format_gives_the_shards_that_it_gives_from_disk(kind, data, publish, tmp_path):
    _write_input(kind, data)
    options = {"no_label": True} if kind in ("a.h5", "mtx", "counts.csv", "a.tar", "a.h5mu") else {}
    convert(f"{publish()}/{kind}", tmp_path / "out", quiet=True, **options)
    assert_as_from_disk(data / kind, tmp_path / "out", **options)
    assert gc.isenabled()


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("name", ["a.h5ad", "a.parquet", "mtx/matrix.mtx.gz"])
@pytest.mark.slow
def test_a_file_needs_no_index_page(name, status, data, tmp_path):
    _write_input(name.partition("/")[0], data)
    with Proxy(from_folder(data)) as web:
        web.misbehave = lambda request: not (data / request.target[1:]).is_file() and status
        convert(f"{web.url}/{name}", tmp_path / "out", no_label=True, quiet=True)
    assert_as_from_disk(data / name, tmp_path / "out", no_label=True)


@pytest.mark.slow
def test_any_other_file_system_of_fsspec_works(data, tmp_path):
    write_three(data)
    memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}/data"
    memory.put(str(data), url, recursive=True)
    convert(url, tmp_path / "out", quiet=True)
    memory.rm(url, recursive=True)
    assert_as_from_disk(data, tmp_path / "out")


@pytest.mark.slow
def test_a_file_that_changes_during_a_run_stops_it(data, web, tmp_path):
    write_large(data)
    changed, out = bytearray((data / "0.h5ad").read_bytes()), tmp_path / "out"
    with h5py.File(data / "0.h5ad") as file:
        changed[file["X/data"].id.get_chunk_info(0).byte_offset + 3] ^= 1

    def change_once_planned(request):
        if (out / ".shardify/job.json").exists():
            (data / "new").write_bytes(changed)
            (data / "new").replace(data / "0.h5ad")

    web.misbehave = change_once_planned
    with pytest.raises(InputError, match="has changed since the job was planned"):
        convert(f"{web.url}/data/0.h5ad", out, jobs=1, quiet=True)
    assert not (out / "manifest.json").exists()


def test_no_search_climbs_above_the_host():
    path = as_path("https://127.0.0.1/a/b")
    assert list(map(str, path.parents)) == ["https://127.0.0.1/a", "https://127.0.0.1"]
    assert str(path.parent.parent.parent) == "https://127.0.0.1"


def test_a_table_that_an_option_names_may_be_at_a_url(data, web, tmp_path):
    cells().write_h5ad(data / "a.h5ad")
    rows = "".join(f"donor {number},site {number}\n" for number in range(4))
    (data / "donors.csv").write_text(f"donor_id,site\n{rows}")
    web.misbehave = lambda request: None if TOKEN in request.target else 401
    table = f"donor_id={web.url}/data/donors.csv?key={TOKEN}"
    shards = convert(data / "a.h5ad", tmp_path / "out", obs_table=table, quiet=True)
    assert shards.obs["site"].str[-1].equals(shards.obs["donor_id"].str[-1])
    assert not any(TOKEN.encode() in text for text in files_of(tmp_path / "out").values())


def test_the_command_line_does_not_show_a_token(data, web, tmp_path):
    save(data / "a.h5", cells())
    url = f"{web.url}/data/a.h5?key={TOKEN}"
    suggestion = run_cli(url, tmp_path / "out").err
    warning = run_cli("plan", url, tmp_path / "out", "--no-label").err
    assert "For example" in suggestion and "query are not saved" in warning
    assert TOKEN not in suggestion + warning


@pytest.mark.slow
def test_folders_patterns_and_lists_find_the_files_that_they_find_on_disk(data, publish):
    write_three(data)
    (data / "more").mkdir()
    cells(3).write_h5ad(data / "more/deep.h5ad")
    cells(4).write_h5ad(data / ".hidden.h5ad")
    (data / "list.txt").write_text("part 2.h5ad\nmore/*.h5ad\n")
    url = publish()
    for pattern in ["/", "/*.h5ad", "/**/*.h5ad", "/part {0,2}.h5ad", "/part [12].h5ad"]:
        remote, local = preview(url + pattern), preview(f"{data}{pattern}")
        assert remote["problems"] == []
        assert remote["samples"] == local["samples"]
    assert preview(f"@{url}/list.txt")["samples"] == 2 * 57


@pytest.mark.slow
def test_a_wrong_url_gets_the_cause_and_writes_nothing(data, publish, tmp_path):
    write_three(data)
    (data / "cut.h5ad").write_bytes((data / "part 0.h5ad").read_bytes()[:5000])
    (data / "empty.h5ad").touch()
    with h5py.File(shutil.copy(data / "part 0.h5ad", data / "linked.h5ad"), "a") as file:
        del file["X/data"]
        file.create_virtual_dataset("X/data", h5py.VirtualLayout(file["X/indices"].shape, "f4"))
    url = publish()
    for name, message in {
        "none.h5ad": "none.h5ad does not exist",
        "*.zarr": "No file matches",
        "none/*.h5ad": "No file matches",
        "cut.h5ad": "cut.h5ad cannot be read",
        "empty.h5ad": "empty.h5ad cannot be read",
        "linked.h5ad": "keeps X/data in another file",
    }.items():
        with pytest.raises(InputError, match=message) as caught:
            convert(f"{url}/{name}", tmp_path / "out", quiet=True)
        assert url in str(caught.value)
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_inspect_tells_inputs_from_a_shard_set(data, publish):
    save(data / "sample/b.h5ad", cells())
    cells().write_h5ad(data / "a.h5ad")
    convert(data / "a.h5ad", data / "set", quiet=True)
    url = publish()
    for name, is_input in {"a.h5ad": True, "sample": True, "set": False}.items():
        ran = run_cli("inspect", f"{url}/{name}", "--json")
        assert ran.status == 0, ran.err
        assert ("estimate" in json.loads(ran.out)) == is_input


@pytest.mark.slow
def test_an_append_takes_only_the_new_files(data, publish, tmp_path):
    cells(0).write_h5ad(data / "part 0.h5ad")
    convert(data / "part 0.h5ad", tmp_path / "out", quiet=True)
    write_three(data)
    url = publish()
    assert len(convert(url, tmp_path / "out", append=True, quiet=True)) == 3 * 57
    assert f"{url}/part" in (tmp_path / "out/manifest.json").read_text()
    with pytest.raises(InputError, match="is already in"):
        convert(f"{url}/part 2.h5ad", tmp_path / "out", append=True, quiet=True)


@pytest.mark.slow
def test_a_job_array_reads_the_url_and_notices_a_change(data, publish, tmp_path):
    write_three(data)
    url, out = publish(), tmp_path / "out"
    assert run_cli("plan", url, out).status == 0
    original = (data / "part 1.h5ad").read_bytes()
    with h5py.File(data / "part 1.h5ad", "a") as file:
        file["X/data"][0] += 1
    assert (data / "part 1.h5ad").stat().st_size == len(original)
    publish()
    assert "part 1.h5ad has changed since" in run_cli("task", out, "encode").err
    (data / "part 1.h5ad").write_bytes(original)
    publish()
    for words in [("task", out, "encode"), ("task", out, "write"), ("finish", out)]:
        assert run_cli(*words).status == 0
    assert_as_from_disk(data, out)


@pytest.mark.parametrize("fault", ["drop", "cut", 503, "stall midway", "other range"])
@pytest.mark.slow
def test_a_failed_request_is_made_again(fault, data, web, tmp_path):
    write_large(data)
    web.misbehave = lambda request: (
        (len(web.requests) % 3 == 0 and len(web.faults) < (2 if fault == "stall midway" else 50))
        and fault
    )
    options = {"request_timeout": 0.5}
    convert(f"{web.url}/data/0.h5ad", tmp_path / "out", storage_options=options, quiet=True)
    assert web.faults
    assert_as_from_disk(data / "0.h5ad", tmp_path / "out")


@pytest.mark.slow
def test_a_dropped_connection_to_s3_is_retried(data, s3_port, tmp_path):
    write_large(data)
    upload(data, "dropped")
    with Proxy(from_port(s3_port)) as proxy:
        faults = ["drop", None, None, "cut", None, None, 503, None, None]
        proxy.misbehave = lambda request: faults[len(proxy.requests) % len(faults)]
        options = {"s3": {"endpoint_url": proxy.url}}
        convert(f"s3://{BUCKET}/dropped", tmp_path / "out", storage_options=options, quiet=True)
    assert set(proxy.faults) == {"drop", "cut", 503}
    assert_as_from_disk(data, tmp_path / "out")


@pytest.mark.slow
def test_a_server_that_ignores_ranges_sends_each_file_once(data, web, tmp_path):
    write_large(data)
    web.misbehave = lambda request: "ignore range"
    convert(f"{web.url}/data/0.h5ad", tmp_path / "out", quiet=True)
    assert sum("Range" not in request.headers for request in web.requests) == 1
    assert_as_from_disk(data / "0.h5ad", tmp_path / "out")


def _bytes_asked(requests, name):
    spans = [
        re.findall(r"\d+", r.headers.get("Range", "0-0")) for r in requests if name in r.target
    ]
    return sum(int(last) - int(first) + 1 for first, last in spans)


@pytest.mark.slow
def test_a_stopped_run_does_not_fetch_again_what_it_finished(data, web, tmp_path):
    for seed in range(2):
        cells(seed, (1500, 1500), 2000).write_h5ad(data / f"{seed}.h5ad")
    out, size = tmp_path / "out", (data / "0.h5ad").stat().st_size
    options = {"jobs": 1, "skip_bad": True, "storage_options": {"request_retries": 1}}
    web.misbehave = lambda request: (
        "1.h5ad" in request.target and (out / ".shardify/job.json").exists() and 500
    )
    with pytest.raises(RemoteError, match=r"1\.h5ad cannot be read .*same command again"):
        convert(f"{web.url}/data", out, quiet=True, **options)
    assert 0.9 * size < _bytes_asked(web.requests, "0.h5ad") < 1.2 * size
    web.misbehave, web.requests[:] = lambda request: None, []
    convert(f"{web.url}/data", out, quiet=True, **options)
    assert _bytes_asked(web.requests, "0.h5ad") < 0.25 * size
    assert_as_from_disk(data, out)


def test_skip_bad_does_not_skip_a_file_that_the_server_fails_to_send(data, web, tmp_path):
    write_three(data)
    web.misbehave = lambda request: (
        "1.h5ad" in request.target and request.headers["Range"] != "bytes=0-0" and 500
    )
    options = {"skip_bad": True, "storage_options": {"request_retries": 2}}
    with pytest.raises(RemoteError, match=r"1\.h5ad"):
        convert(f"{web.url}/data", tmp_path / "out", quiet=True, **options)
    assert len(web.faults) == 3


def test_a_server_that_is_not_there_is_reported(tmp_path):
    with socket.socket() as held:
        held.bind((HOST, 0))
        address = f"http://{HOST}:{held.getsockname()[1]}"
        for url, options in [(address, {}), (f"s3://{BUCKET}", {"endpoint_url": address})]:
            with pytest.raises(RemoteError, match="Check the address"):
                convert(f"{url}/a.h5ad", tmp_path / "out", storage_options=options)


def _credentials(way, web):
    """A URL and options that carry the token, and a test of whether a request has it."""
    return {
        "query": (f"{web.url}/data/*.h5ad?key={TOKEN}", {}, lambda r: TOKEN in r.target),
        "password": (
            web.url.replace("//", f"//me:{TOKEN}@") + "/data/*.h5ad",
            {},
            lambda r: "Authorization" in r.headers,
        ),
        "header": (
            f"{web.url}/data/*.h5ad",
            {"headers": {"X-Key": TOKEN}},
            lambda r: r.headers.get("X-Key") == TOKEN,
        ),
    }[way]


@pytest.mark.parametrize("way", ["query", "password", "header"])
@pytest.mark.slow
def test_a_token_is_sent_and_is_never_saved_or_shown(way, data, web, tmp_path, caplog):
    write_three(data)
    url, options, has_token = _credentials(way, web)
    out, saved = tmp_path / "out", {}

    def guard(request):
        if (job := out / ".shardify/job.json").exists():
            saved["job"] = job.read_bytes()
        return None if has_token(request) else 401

    web.misbehave = guard
    with caplog.at_level("INFO", "shardify"):
        convert(url, out, storage_options=options)
    assert web.faults == [] and saved
    assert not [name for name, text in (files_of(out) | saved).items() if TOKEN.encode() in text]
    web.misbehave = lambda request: 403
    with pytest.raises(RemoteError, match="403") as caught:
        preview(url, storage_options=options)
    assert TOKEN not in str(caught.value) + caplog.text
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


@pytest.mark.slow
def test_dask_workers_get_the_storage_options(data, web, tmp_path):
    from distributed import LocalCluster

    write_three(data)
    url, options, has_token = _credentials("header", web)
    web.misbehave = lambda request: None if has_token(request) else 401
    with LocalCluster(n_workers=1, local_directory=str(tmp_path / "dask"), **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        convert(url, tmp_path / "out", storage_options=options, scheduler=address, quiet=True)
    assert_as_from_disk(data, tmp_path / "out")


@pytest.mark.parametrize("sign", "/?#")
def test_a_password_that_needs_escaping_is_refused_and_not_shown(web, tmp_path, sign):
    url = web.url.replace("://", f"://user:secret{sign}word@")
    with pytest.raises(InputError, match="Write it as %2F") as caught:
        convert(f"{url}/data/0.h5ad", tmp_path / "out")
    assert "secret" not in str(caught.value) and not web.requests
