import socket

import pytest
from builders import write_adata
from remote_cases import NAME, NOISE, NOISE_FILE, Served
from servers import BUCKET, HOST, Proxy, from_folder, from_port, s3_server, upload

from shardify import convert
from shardify._core import retries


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
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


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


@pytest.fixture
def closed_port():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"{HOST}:{held.getsockname()[1]}"
