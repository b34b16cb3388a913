import io
import itertools
import signal
import subprocess
import sys

import anndata as ad
import pytest
from builders import files_of, make_adata, run_cli

from shardify import convert

# In a process of its own, because HDF5 crashes the one in which a write fails.
LIMITED_EXPORTS = """
import os, resource, sys
from importlib.metadata import distribution

main = distribution("shardify").entry_points["shardify"].load()
shards, path = sys.argv[1:]
main(["export", shards, path, "--quiet"])
size = os.path.getsize(path)
for limit in (0, 3000, *range(size // 8, size, size // 8), size - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        main(["export", shards, path, "--quiet", "--overwrite"])
    except SystemExit as stop:
        print(stop.code)
"""


@pytest.mark.slow
def test_a_disk_that_fills_at_any_point_gives_one_error_and_keeps_the_old_file(tmp_path):
    adata = make_adata((3000,), genes=200)
    convert(adata, tmp_path / "out", encoding="packed")
    (folder := tmp_path / "exports").mkdir()
    command = [sys.executable, "-c", LIMITED_EXPORTS, tmp_path / "out", folder / "b.h5ad"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    statuses = ran.stdout.split()
    assert (ran.returncode, set(statuses), len(statuses) >= 10) == (0, {"1"}, True), ran.stderr
    message = f"Error: {folder / 'b.h5ad'} cannot be written: File too large. Free some space"
    assert [line[: len(message)] for line in ran.stderr.splitlines()] == [message] * len(statuses)
    assert list(files_of(folder)) == ["b.h5ad"]
    assert (ad.read_h5ad(folder / "b.h5ad").X != adata.X).nnz == 0


@pytest.mark.slow
def test_ctrl_c_during_any_write_leaves_no_file(tmp_path, monkeypatch):
    convert(make_adata(), tmp_path / "out")

    class InterruptedFile(io.FileIO):
        def write(self, buffer):
            if next(writes) == interrupted:
                signal.raise_signal(signal.SIGINT)
            return super().write(buffer)

    monkeypatch.setattr(io, "FileIO", InterruptedFile)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for interrupted in itertools.count(0, 11):
            writes = itertools.count()
            status = run_cli("export", tmp_path / "out", tmp_path / "b.h5ad").status
            if next(writes) <= interrupted:
                break
            assert (status, [path.name for path in tmp_path.iterdir()]) == (130, ["out"])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (status, interrupted > 50) == (0, True)


@pytest.mark.slow
def test_a_column_name_that_hdf5_cannot_hold_is_changed_with_a_warning(tmp_path):
    adata = make_adata()
    adata.obs["dose"], adata.obs["dose/kg"], adata.obs["ng/ml"] = 1, 2, 3
    convert(adata, tmp_path / "out")
    ran = run_cli("export", tmp_path / "out", tmp_path / "b.h5ad")
    assert "'dose/kg' in obs, so it becomes 'dose_kg'" in ran.err
    obs = ad.read_h5ad(tmp_path / "b.h5ad").obs
    assert obs[["dose", "dose_kg", "ng/ml"]].iloc[0].tolist() == [1, 2, 3]
