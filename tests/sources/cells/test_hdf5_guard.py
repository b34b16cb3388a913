import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest
from aligner_outputs import gzipped
from cell_inputs import source_of, written

from shardify import InputError, ShardifyWarning
from shardify._sources.discover import discover
from shardify._sources.hdf5 import guard
from shardify._sources.options import ReadOptions


@pytest.mark.slow
def test_damage_that_hangs_or_crashes_hdf5_is_an_error_even_with_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "CPU_SECONDS", 0.3)
    path = written(tmp_path / "whole.h5ad")
    content = path.read_bytes()
    heap = content.index(b"GCOL")
    (tmp_path / "heap.h5ad").write_bytes(content[: heap + 16] + bytes(64) + content[heap + 80 :])
    with h5py.File(path) as file:
        header = h5py.h5o.get_info(file["obs/_index"].id).addr
    kind = content.index(b"\x19\x01\x01\x00", header) + 1
    (tmp_path / "type.h5ad").write_bytes(content[:kind] + b"\xf8" + content[kind + 1 :])
    gzipped(tmp_path / "type.h5ad")
    problems = []
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(discover, [tmp_path], ReadOptions(), problems=problems).result()
    first, second = problems
    assert first.startswith(f"{tmp_path / 'heap.h5ad'} is damaged: the HDF5 library hangs")
    assert second.startswith(str(tmp_path / "type.h5ad.gz"))
    assert [source.name for source in found.sources] == ["whole.h5ad"]


@pytest.mark.slow
def test_a_read_that_never_returns_is_given_up(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    with h5py.File(path := written(tmp_path / "a.h5ad"), "a") as file:
        file["obs/elsewhere"] = h5py.ExternalLink(str(tmp_path / "pipe"), "/")
    with monkeypatch.context() as patch:
        patch.setattr(guard, "STALL_SECONDS", 0.5)
        with pytest.raises(InputError, match=r"a\.h5ad made no progress"):
            source_of(path)
    assert source_of(written(tmp_path / "b.h5ad")).name == "b.h5ad"


def test_one_process_checks_many_files_and_is_replaced_if_it_ends(tmp_path):
    path = written(tmp_path / "a.h5ad")
    source_of(path)
    first = guard._running._process
    source_of(path)
    assert guard._running._process is first
    first.send_signal(signal.SIGKILL)
    assert source_of(path).name == "a.h5ad"


def test_a_guard_that_cannot_start_says_so(tmp_path, monkeypatch):
    path = written(tmp_path / "a.h5ad")
    guard._running.stop()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "none"))
    with pytest.warns(ShardifyWarning, match="checks HDF5 files cannot run"):
        assert len(discover([path], ReadOptions()).sources) == 1
