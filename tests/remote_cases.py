"""What the tests of remote shards share."""

import re
import threading
from typing import NamedTuple

import numpy as np
import psutil
from servers import Proxy

from shardify import open_shards, wds_loader
from shardify._store.remote.storage import RemoteStorage
from shardify._store.storage import File, Ranges

NAME = "my atlas"
NOISE = np.random.default_rng(0).bytes(300_000)
NOISE_FILE = File("noise", len(NOISE))
IMPATIENT = {"request_timeout": 0.3, "request_retries": 1}


class Served(NamedTuple):
    proxy: Proxy
    base: str
    options: dict

    def storage(self, **options):
        return RemoteStorage(f"{self.base}/{NAME}", self.options | options).fresh()

    def shards(self, name=NAME, **options):
        return open_shards(f"{self.base}/{name}", storage_options=self.options | options)


def loader_of(shards, **options):
    return wds_loader(shards, batch_size=16, shuffle_buffer=48, **options)


def assert_right_batches(shards, root, adata, **options):
    """The order is that of the folder, and the values are the input's."""
    local, dense = loader_of(root / NAME, **options), adata.X.toarray()
    for batch, expected in zip(loader_of(shards, **options), local, strict=True):
        assert batch["index"].tolist() == expected["index"].tolist()
        np.testing.assert_array_equal(batch["x"].numpy(), dense[batch["index"].numpy()])


def noise_ranges(offsets, sizes):
    return Ranges([NOISE_FILE], np.zeros(len(sizes), np.int64), np.array(offsets), np.array(sizes))


def collected(fetch, ranges):
    out = np.empty(ranges.sizes.sum(), np.uint8)
    fetch(0, len(ranges.sizes), out)
    return out.tobytes()


def read_noise(storage, offsets=(1000,), sizes=(5000,)):
    """Start the requests, then wait for them. To count failed tries, read the manifest instead.

    A request that has failed before the wait begins is made again, so that count depends on timing.
    """
    ranges = noise_ranges(offsets, sizes)
    return collected(storage.fetch(ranges), ranges)


def tar_bytes(requests):
    """How many bytes of tars these requests ask for."""
    spans = [re.findall(r"\d+", r.headers["Range"]) for r in requests if ".tar" in r.target]
    return sum(int(last) + 1 - int(first) for first, last in spans)


def sample_bytes(folder):
    """The bytes of the folder's tars, without the two empty blocks that end each."""
    return sum(path.stat().st_size - 1024 for path in folder.rglob("*.tar"))


def left_open(port):
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("shardify")]
    sockets = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]
    return threads + sockets
