import os
import subprocess
import sys
import zlib
from io import FileIO

import h5py
import hdf5plugin
import numpy as np
import pytest
from cell_inputs import assert_same, counts, read_matrix, source_of, written

from shardify._sources.cells.hdf5_arrays import DirectArray, hdf5_array, unshuffle
from shardify._sources.hdf5.files import open_hdf5

LAYOUTS = {
    "unchunked": ({}, True),
    "chunked": ({"chunks": True}, True),
    "gzip": ({"chunks": True, "compression": "gzip"}, True),
    "gzip and shuffle": ({"chunks": True, "compression": "gzip", "shuffle": True}, True),
    "shuffle": ({"chunks": True, "shuffle": True}, False),
    "lzf": ({"chunks": True, "compression": "lzf"}, False),
    "checksummed": ({"chunks": True, "compression": "gzip", "fletcher32": True}, False),
    "zstd": ({"chunks": True, **hdf5plugin.Zstd()}, False),
    "blosc": ({"chunks": True, **hdf5plugin.Blosc()}, False),
}


def assert_ranges_match_h5py(path, *, direct):
    rng = np.random.default_rng(0)
    with open_hdf5(path) as file, FileIO(file.filename) as handle:
        array, whole = hdf5_array(file["a"], handle), file["a"][...]
        assert isinstance(array, DirectArray) == direct
        ranges = [(0, len(whole)), *np.sort(rng.integers(len(whole) + 1, size=(30, 2))).tolist()]
        for start, stop in ranges + [(i, i + 5) for i in range(0, len(whole) - 5, 5)]:
            np.testing.assert_array_equal(array.read(start, stop), whole[start:stop])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "chunks", "dtype"),
    [
        ((300,), (64,), "<f4"),
        ((300,), (7,), ">i8"),
        ((40, 30), (7, 8), "<u2"),
        ((40, 3), (9, 3), "<f8"),
    ],
)
def test_any_range_of_any_layout_reads_as_h5py_reads_it(tmp_path, layout, shape, chunks, dtype):
    settings, direct = LAYOUTS[layout]
    values = np.random.default_rng(1).integers(60_000, size=shape).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, **settings | ({"chunks": chunks} if settings else {}))
    assert_ranges_match_h5py(tmp_path / "a.h5", direct=direct)


@pytest.mark.parametrize(
    "settings", [{}, {"chunks": (8,)}, {"chunks": (8,), "compression": "gzip"}]
)
def test_what_was_never_written_reads_as_the_fill_value(tmp_path, settings):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (100,), "f4", fillvalue=3, **settings)
        if settings:
            dataset[30:50] = 1
    assert_ranges_match_h5py(tmp_path / "a.h5", direct=True)


def test_a_chunk_that_skipped_a_filter_is_read_without_it(tmp_path):
    values = np.arange(16, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (32,), "i4", chunks=(16,), compression=1, shuffle=True)
        dataset.id.write_direct_chunk((0,), values.tobytes(), filter_mask=0b11)
        dataset.id.write_direct_chunk((16,), zlib.compress(values.tobytes()), filter_mask=0b01)
    assert_ranges_match_h5py(tmp_path / "a.h5", direct=True)


def test_data_that_lies_elsewhere_is_left_to_h5py(tmp_path):
    with h5py.File(tmp_path / "user.h5", "w", userblock_size=512) as file:
        file.create_dataset("a", data=np.arange(50), chunks=(8,))
    with h5py.File(tmp_path / "real.h5", "w") as file:
        file["a"] = np.arange(50)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["a"] = h5py.ExternalLink("real.h5", "a")
    assert_ranges_match_h5py(tmp_path / "user.h5", direct=False)
    assert_ranges_match_h5py(tmp_path / "link.h5", direct=False)


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_unshuffling_is_a_transposition_of_bytes(itemsize):
    planes = np.frombuffer(np.random.default_rng(0).bytes(itemsize * 101), np.uint8)
    out = unshuffle(planes, itemsize, np.empty_like(planes))
    np.testing.assert_array_equal(out, planes.reshape(itemsize, -1).T.ravel())


def test_a_read_only_file_that_cannot_be_locked_opens(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    path = written(tmp_path / "a.h5ad")
    path.chmod(0o444)
    with path.open("rb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        assert_same(read_matrix(source_of(path), tmp_path), counts())
    assert os.listdir(tmp_path) == ["a.h5ad"]  # noqa: PTH208


def test_a_file_that_this_process_has_open_already_opens(tmp_path):
    path = written(tmp_path / "a.h5ad")
    with h5py.File(path) as theirs:
        assert_same(read_matrix(source_of(path), tmp_path), counts())
        assert theirs["X/data"].size == counts().nnz


@pytest.mark.slow
def test_a_new_process_loads_plugins_on_demand_and_nothing_else_that_is_heavy(tmp_path):
    path = written(tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file["X"].create_dataset("data", data=file["X"].pop("data")[...], **hdf5plugin.Zstd())
    script = """
import sys
from pathlib import Path
from shardify._core.errors import MissingExtraError
from shardify._sources.options import ReadOptions
from shardify._sources.base import Workspace
from shardify._sources.discover import discover
sys.modules["hdf5plugin"] = None
try:
    discover(sys.argv[1:], ReadOptions())
except MissingExtraError as error:
    print("shardify[hdf5-plugins]" in str(error))
del sys.modules["hdf5plugin"]
(source,) = discover(sys.argv[1:], ReadOptions()).sources
source.obs(), source.genes()
print(next(source.read(0, 60, Workspace(10**8, Path())))["x"].values.sum())
print({"anndata", "zarr", "torch", "scipy.sparse", "shardify._sources.records.npz"}
      & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.split() == ["True", str(counts().sum()), "set()"]
