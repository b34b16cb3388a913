"""A storage can wrap another one, as a cache would. It needs only the five abstract methods."""

import shutil

import numpy as np
import pytest

from shardify import ShardSet, open_shards, wds_loader
from shardify._review.verify import verify
from shardify._store.catalog import Catalog
from shardify._store.obs import checked_file
from shardify._store.shard_set import open_storage
from shardify._store.storage import Storage


class Counting(Storage):
    """Delegates everything, and lists the file and the size of each range that is collected."""

    def __init__(self, inner, collected):
        self.inner, self.collected = inner, collected

    def url(self, path=""):
        return self.inner.url(path)

    def read_manifest(self):
        return self.inner.read_manifest()

    def fetch(self, ranges):
        collect = self.inner.fetch(ranges)

        def collect_and_count(start, stop, out):
            collect(start, stop, out)
            for i in range(start, stop):
                self.collected.append((ranges.files[ranges.which[i]].path, ranges.sizes[i]))

        return collect_and_count

    def fresh(self):
        return Counting(self.inner.fresh(), self.collected)

    def close(self):
        self.inner.close()

    def tar_bytes(self):
        return sum(size for path, size in self.collected if path.endswith(".tar"))


@pytest.fixture(params=["", "file://"], ids=["folder", "url"])
def wrapper(request, copy):
    return Counting(open_storage(f"{request.param}{copy}", None), [])


def test_a_loader_reads_every_sample_once_through_the_wrapper(wrapper, copy):
    options = {"split": "all", "fields": "x", "batch_size": 8, "output": "numpy"}
    wrapped = wds_loader(ShardSet(Catalog.open(wrapper)), **options)
    for batch, expected in zip(wrapped, wds_loader(copy, **options), strict=True):
        np.testing.assert_equal(batch, expected)
    assert wrapper.tar_bytes() == sum(tar.stat().st_size - 1024 for tar in copy.rglob("*.tar"))


def test_a_large_table_comes_through_the_wrapper(wrapper, copy, monkeypatch):
    monkeypatch.setattr(checked_file, "SMALL_FILE_BYTES", 0)
    assert ShardSet(Catalog.open(wrapper)).obs.equals(open_shards(copy).obs)
    assert any(path.endswith("obs.parquet") for path, _ in wrapper.collected)


@pytest.mark.slow
def test_verify_reads_every_byte_through_the_wrapper_and_finds_damage(wrapper, copy):
    tars = sorted(copy.rglob("*.tar"))
    assert verify(wrapper, quiet=True)[1] == {}
    assert wrapper.tar_bytes() == sum(tar.stat().st_size for tar in tars)
    shutil.copy(tars[1], tars[0])
    assert list(verify(wrapper, quiet=True)[1]) == [tars[0].relative_to(copy).as_posix()]


def test_verify_reports_a_lost_manifest_through_the_wrapper(copy):
    (copy / "manifest.json").unlink()
    wrapper = Counting(open_storage(copy, None), [])
    assert list(verify(wrapper, quiet=True)[1]) == ["manifest.json"]
