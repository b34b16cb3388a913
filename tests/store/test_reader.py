"""Samples of any size are read whole, by any route, and only what is wanted is kept."""

import contextlib
import ctypes
import os
import tarfile
import time
from dataclasses import replace

import numpy as np
import pytest
from builders import make_adata
from loader_cases import epoch_of, leaving_nothing

from shardify import DamageError, convert, open_shards, wds_loader
from shardify._store import reader
from shardify._store.codec.members import MemberSlots
from shardify._store.locations import locate
from shardify._store.reader import SLICE_BYTES, SampleRead
from shardify._store.shard_set import catalog_of

SIZES = [1, 63, 64, 65, 100_000, 2 * SLICE_BYTES, *range(SLICE_BYTES - 4096, SLICE_BYTES, 512)] * 2
BLOBS = [np.random.default_rng(row).bytes(size) for row, size in enumerate(SIZES)]


@pytest.fixture(scope="module", params=["plain", "packed"])
def folder(request, tmp_path_factory):
    samples = [{"bin": blob, "row": np.array([row])} for row, blob in enumerate(BLOBS)]
    folder = tmp_path_factory.mktemp("sizes")
    convert(samples, folder, no_label=True, encoding=request.param, quiet=True)
    return folder


def assert_all_come_back(place):
    samples = open_shards(place).__getitems__(range(len(BLOBS)))
    assert [(s["row"].item(), s["bin"]) for s in samples] == list(enumerate(BLOBS))


@pytest.mark.parametrize("chunk", [1 << 12, 1 << 20, 1 << 30])
@pytest.mark.parametrize("prefix", ["", "file://"])
def test_samples_on_both_sides_of_a_slices_size_come_back(folder, prefix, chunk, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", chunk)
    assert_all_come_back(f"{prefix}{folder}")


@pytest.mark.parametrize("chunk", [1, 5000, 1 << 30])
def test_samples_are_located_where_tar_finds_them(tmp_path, chunk):
    options = {"encoding": "packed", "shard_size": "20KB", "quiet": True}
    catalog, spans = catalog_of(convert(make_adata((60, 20, 1)), tmp_path, **options)), []
    for shard, file in enumerate(catalog.shard_files):
        with tarfile.open(tmp_path / file.path) as tar:
            spans += [(shard, m.offset, 512 + (m.size + 511) // 512 * 512) for m in tar]
    positions = np.flatnonzero(np.random.default_rng(0).random(len(spans)) < 0.7)
    with catalog.storage.fresh() as storage:
        at = locate(catalog, storage, positions, chunk, pytest.fail)

    shards, offsets, sizes = expected = np.array(spans)[positions].T
    assert np.array_equal(at.samples[1:], expected)
    starts_chunk = np.diff((sizes.cumsum() - sizes) // chunk, prepend=-1) > 0
    firsts = np.flatnonzero(starts_chunk | (np.diff(positions, prepend=-2) > 1) | (offsets == 0))
    joined = shards[firsts], offsets[firsts], np.add.reduceat(sizes, firsts)
    assert np.array_equal(at.ranges[1:], joined)
    assert at.sample_edges == [*np.flatnonzero(starts_chunk), len(positions)]
    assert at.range_edges == [*np.flatnonzero(starts_chunk[firsts]), len(firsts)]


@pytest.mark.parametrize("good_calls", [0, 1, 7, 20])
def test_reads_that_fall_short_or_fail_are_repeated(folder, good_calls, monkeypatch):
    calls = []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, *[ctypes.c_int64] * 3)
    def pread(fd, target, size, offset):
        calls.append(size)
        if len(calls) > good_calls:
            return -1
        data = os.pread(fd, min(size, 150_000), offset)
        ctypes.memmove(target, data, len(data))
        return len(data)

    monkeypatch.setattr(reader, "PREAD", ctypes.cast(pread, ctypes.c_void_p).value)
    assert_all_come_back(folder)
    assert len(calls) == good_calls + 1


def test_a_field_that_is_not_wanted_is_checked_but_not_kept(tmp_path):
    samples = [{"bin": bytes(5000), "row": np.array([row])} for row in range(100)]
    catalog = catalog_of(convert(samples, tmp_path, no_label=True, quiet=True))
    slots = MemberSlots([field for field in catalog.manifest.fields if field.name == "row"])

    def read():
        with catalog.storage.fresh() as storage:
            return SampleRead(catalog, storage, np.arange(100)).read(slots)

    assert read().found.sum(axis=2).max() < 100 * 200
    (tar,) = tmp_path.rglob("*.tar")
    tar.write_bytes(tar.read_bytes().replace(bytes(4000), b"\1" * 4000, 1))
    with pytest.raises(DamageError, match="is altered"):
        read()


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_small_field_of_large_samples_takes_only_its_own_memory(folder, prefix):
    shards, rows = open_shards(f"{prefix}{folder}"), list(range(len(BLOBS)))
    assert shards.take(rows, fields="row")["row"].ravel().tolist() == rows
    catalog = catalog_of(shards)
    (field,) = [field for field in shards.fields if field.name == "row"]
    with catalog.storage.fresh() as storage:
        read = SampleRead(catalog, storage, np.array(rows))
        assert len(read.read(MemberSlots([field])).buffer) < 300 * len(rows)
        # A member that is larger than the manifest says must not overrun that buffer.
        with pytest.raises(DamageError, match="is altered"):
            read.read(MemberSlots([replace(field, shape=(0,))]))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.slow
def test_a_loaders_last_reads_may_outlast_the_start_of_its_last_task(tmp_path, prefix, monkeypatch):
    convert(make_adata((200, 60, 20)), tmp_path, shard_size="100KB", quiet=True)
    arguments = {"batch_size": 4, "shuffle_buffer": 16}
    expected = epoch_of(wds_loader(tmp_path, threads=3, **arguments))
    read = SampleRead._read_chunk
    monkeypatch.setattr(SampleRead, "_read_chunk", lambda *given: time.sleep(0.02) or read(*given))
    loader = wds_loader(f"{prefix}{tmp_path}", threads=8, **arguments)
    with contextlib.nullcontext() if prefix else leaving_nothing():
        assert epoch_of(loader) == expected
