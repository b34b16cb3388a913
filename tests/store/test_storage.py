import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from loader_cases import open_under
from shard_sets import same_sample

from shardify import DamageError, open_shards
from shardify._native.addresses import c_function
from shardify._store import entries, local, reader, tables
from shardify._store.local import LocalStorage
from shardify._store.storage import File, Ranges

WITHOUT = {
    "linux": [],
    "macos": [(local, "_FADVISE"), (reader, "ISAL_CRC")],
    "windows": [(local, "_FADVISE"), (reader, "ISAL_CRC"), (local, "PREAD"), (reader, "PREAD")],
}


@pytest.fixture(params=WITHOUT)
def system(request, monkeypatch):
    """Takes away the C functions that a system lacks."""
    for module, name in WITHOUT[request.param]:
        monkeypatch.setattr(module, name, 0)
    if request.param != "linux":
        for name in ("posix_fadvise", "preadv", "RWF_NOWAIT"):
            monkeypatch.delattr(os, name, raising=False)


def write_files(root, count, size=3000):
    contents = np.random.default_rng(0).integers(0, 256, (count, size), np.uint8)
    for number, content in enumerate(contents):
        (root / str(number)).write_bytes(content.tobytes())
    return [File(str(number), size) for number in range(count)], contents


def some_ranges(files, contents, seed):
    rng = np.random.default_rng(seed)
    which = np.sort(rng.integers(len(files), size=3 * len(files)))
    offsets, sizes = rng.integers(0, 1500, (2, len(which)))
    pieces = [
        contents[n, at : at + size] for n, at, size in zip(which, offsets, sizes, strict=True)
    ]
    return Ranges(files, which, offsets, sizes), pieces


def test_a_missing_library_or_function_has_no_address():
    assert c_function("no-such-library", "pread") == c_function(None, "no_such_function") == 0


def test_any_slice_of_ranges_comes_end_to_end(tmp_path, system):
    ranges, pieces = some_ranges(*write_files(tmp_path, 40), seed=0)
    folder = pickle.loads(pickle.dumps(LocalStorage(tmp_path)))
    fetch = folder.fetch(ranges)
    for first, last in (0, 1), (1, 100), (100, 120):
        expected = np.concatenate(pieces[first:last])
        fetch(first, last, out := np.empty_like(expected))
        np.testing.assert_array_equal(out, expected)
    with pytest.raises(ValueError, match="do not fit"):
        fetch(100, 120, out[:-1])
    folder.close()


def test_a_file_that_shrinks_while_it_is_open_is_named(tmp_path, system):
    (file,), _ = write_files(tmp_path, 1)
    folder = LocalStorage(tmp_path)
    folder.read_range(file, 0, 3000)
    os.truncate(tmp_path / "0", 2999)
    with pytest.raises(DamageError, match="0 is cut short"):
        folder.read_range(file, 0, 3000)
    folder.close()


def test_every_system_reads_the_same_samples(everything, system):
    folder, rows = everything
    assert all(map(same_sample, open_shards(folder).__getitems__(range(len(rows))), rows))


def test_open_files_stay_under_a_low_limit_and_are_given_back(tmp_path):
    resource, process = pytest.importorskip("resource"), psutil.Process()
    files, contents = write_files(tmp_path, 400)
    before, limits = process.num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)

    def read(seed):
        ranges, pieces = some_ranges(files, contents, seed)
        expected = np.concatenate(pieces)
        folder.fetch(ranges)(0, len(pieces), out := np.empty_like(expected))
        return (out == expected).all()

    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 64, limits[1]))
    try:
        folder = LocalStorage(tmp_path)
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(read, range(16)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    folder.close()
    assert not open_under(tmp_path)

    folder = LocalStorage(tmp_path)
    assert read(0)
    assert 0 < open_under(tmp_path) <= local.MAX_OPEN_FILES
    folder.close()


def test_entries_are_read_in_bounded_blocks_and_cannot_be_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_BYTES_AT_ONCE", 6000)
    written = np.zeros(5000, entries.ORDER)
    written["position"] = np.arange(5000) * 7
    raw = entries.with_checksums(written, "a", 0).tobytes()
    for name, data in ("a", raw), ("b", raw):
        (tmp_path / name).write_bytes(data)
    folder, rng = LocalStorage(tmp_path), np.random.default_rng(0)

    def read(name, numbers):
        try:
            return entries.read_entries(folder, File(name, len(raw)), entries.ORDER, numbers)
        finally:
            folder.close()

    for count in (0, 1, 5, 300, 5000):
        numbers = np.sort(rng.choice(5000, count, replace=False))
        assert read("a", numbers)["position"].tolist() == (numbers * 7).tolist()
    (tmp_path / "a").write_bytes(raw[12:] + raw[:12])
    for name, number in ("a", 3), ("b", 3), ("a", 5000):
        with pytest.raises(DamageError, match=f"{name} (is altered|does not hold)"):
            read(name, np.array([number]))


def test_large_reads_and_tables_are_the_same_in_pieces(everything, copy, monkeypatch):
    folder, rows = everything
    obs = open_shards(folder).obs
    monkeypatch.setattr(reader, "CHUNK_BYTES", 9000)
    monkeypatch.setattr(tables, "_MAX_BYTES_IN_MEMORY", 0)
    assert all(map(same_sample, open_shards(folder).__getitems__(range(len(rows))), rows))
    assert open_shards(folder).obs.equals(obs)
    path = next(copy.glob("meta/*/obs.parquet"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DamageError, match=r"obs\.parquet is altered"):
        _ = open_shards(copy).obs
