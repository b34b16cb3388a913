"""Large batches are announced, and a cgroup's memory limit changes buffers but not results."""

import logging
import threading
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import files_of, make_adata
from loader_cases import epoch_of, saved

from shardify import Dense, InputError, ShardifyError, ShardifyWarning, Sparse, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

COLUMNS = 100_000
MB = 1_000_000


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """4,000 cells that take 400 kB each as dense rows."""
    cells = 4000
    matrix = sp.csr_matrix((np.ones(cells, np.float32), (range(cells),) * 2), (cells, COLUMNS))
    obs = pd.DataFrame({"cell_type": ["a", "b"] * (cells // 2)}, [f"c{i}" for i in range(cells)])
    var = pd.DataFrame(index=[f"ENSG{i:011d}" for i in range(COLUMNS)])
    out = tmp_path_factory.mktemp("wide") / "out"
    return convert(ad.AnnData(matrix, obs, var), out, quiet=True)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """100 samples of 100 kB."""
    samples = [{"x": np.full(25_000, i, np.float32), "label": i % 2} for i in range(100)]
    return convert(samples, tmp_path_factory.mktemp("deep") / "out", quiet=True)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Puts this process in a cgroup that is made of ordinary files."""
    root = tmp_path / "cgroup"
    monkeypatch.setattr("shardify._core.cgroups.ROOT", root)
    monkeypatch.setattr("shardify._core.cgroups.MEMBERSHIP", root / "membership")

    def limit(size=None, files=None):
        for name, text in (files or {"membership": "0::/job", "job/memory.max": size}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")

    return limit


@pytest.mark.slow
def test_a_large_dense_batch_warns_with_its_size_and_the_remedy(wide):
    with pytest.warns(ShardifyWarning, match=r"takes 280 MB.* 3 in flight .* 840 MB.*genes="):
        wds_loader(wide, batch_size=700)
    with pytest.warns(ShardifyWarning, match=r"takes 350 MB.* 5 in flight .* 1.75 GB"):
        wds_loader(wide, batch_size=700, num_workers=1, collate=Dense(measured=True))
    with pytest.warns(ShardifyWarning, match=r"4,000 samples takes 400 MB.* 1 in flight"):
        wds_loader(wide, batch_size=10**6, collate=Sparse(measured=True))


@pytest.mark.slow
def test_each_remedy_silences_the_warning(wide):
    for remedy in {"batch_size": 64}, {"genes": wide.var.index[:9]}, {"collate": "sparse"}:
        assert len(wds_loader(wide, **{"batch_size": 700} | remedy))


V1_UNLIMITED = 2**63 - 4096


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": 100 * MB},
        {"membership": "0::/a/b", "a/memory.max": 100 * MB, "a/b/memory.max": "max"},
        {"membership": "0::/a/b", "a/memory.max": 900 * MB, "a/b/memory.max": 100 * MB},
        # In a container, the file names the group on the host, which is mounted as the root.
        {"membership": "4:memory:/docker/abc", "memory/memory.limit_in_bytes": 100 * MB},
        {
            "membership": "5:cpu,cpuacct:/other\n4:memory:/a/b",
            "memory/a/memory.limit_in_bytes": 100 * MB,
            "memory/a/b/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": MB,
        },
    ],
)
def test_batches_that_cannot_fit_the_tightest_limit_are_refused(wide, cgroup, files):
    cgroup(files=files)
    with pytest.raises(InputError, match=r"takes 40 MB.* may use 100 MB.* Lower batch_size"):
        wds_loader(wide, batch_size=100)
    assert len(wds_loader(wide, batch_size=10)) == 400


def test_ranks_on_one_machine_share_its_limit(wide, cgroup, monkeypatch):
    cgroup(200 * MB)
    wds_loader(wide, batch_size=100)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.warns(ShardifyWarning, match="the 4 ranks on this machine together may use 200 MB"):
        wds_loader(wide, batch_size=100)


def test_a_shuffle_buffer_that_may_not_fit_warns_and_keeps_its_order(deep, cgroup):
    free = wds_loader(deep, batch_size=4, transform=lambda batch: batch["index"])
    state, expected = saved(free), epoch_of(free)
    cgroup(5 * MB)
    with pytest.warns(ShardifyWarning, match="smaller shuffle_buffer. That changes the order"):
        limited = wds_loader(deep, batch_size=4, transform=lambda batch: batch["index"])
    assert saved(limited) == state and epoch_of(limited) == expected
    wds_loader(deep, batch_size=4, shuffle_buffer=8)


def test_in_memory_respects_the_limit(deep, cgroup):
    cgroup(5 * MB)
    with pytest.raises(InputError, match=r"in_memory=True would hold .* may use 5 MB"):
        wds_loader(deep, in_memory=True)
    cgroup(12 * MB)
    with pytest.warns(ShardifyWarning, match=r"in_memory=True would hold .* may use 12 MB"):
        wds_loader(deep, in_memory=True)


def test_prefetching_shrinks_to_the_limit(wide, cgroup):
    """Batches of 1.6 MB, of which 26 would be made ahead without a limit."""
    made, changed = [], threading.Condition()

    def count(batch):
        with changed:
            made.append(None)
            changed.notify()
        return batch

    cgroup(40 * MB)
    loader = wds_loader(wide, batch_size=4, epoch_size=80, threads=2, transform=count)
    for taken, _ in enumerate(loader, 1):
        with changed:
            assert not changed.wait_for(lambda taken=taken: len(made) > taken + 3, timeout=0.02)


def test_a_pool_keeps_little_of_what_the_loop_has_dropped(wide, cgroup):
    cgroup(40 * MB)
    loader = wds_loader(wide, batch_size=4, epoch_size=160, output="numpy")
    next(iter(loader))
    tracemalloc.start()
    try:
        assert sum(batch["x"].nbytes for batch in list(loader)) == 64 * MB
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 40 * MB


def test_an_allocation_that_fails_names_its_size(wide, monkeypatch):
    empty = np.empty

    def refusing(shape, *arguments, **options):
        if np.prod(shape) > 30 * MB:
            raise MemoryError
        return empty(shape, *arguments, **options)

    loader = wds_loader(wide, batch_size=100, collate="dense")
    next(iter(wds_loader(wide, batch_size=1)))
    monkeypatch.setattr(np, "empty", refusing)
    with pytest.raises(ShardifyError, match=r"cannot get 40 MB .* Lower batch_size") as caught:
        next(iter(loader))
    assert isinstance(caught.value, MemoryError)


def test_the_converter_lowers_its_budget_and_writes_the_same(tmp_path, cgroup, caplog):
    convert(make_adata(), tmp_path / "free", quiet=True)
    cgroup(800 * MB)
    with caplog.at_level(logging.INFO, "shardify"):
        convert(make_adata(), tmp_path / "limited")
    assert "--memory is lowered to 600 MB" in caplog.text
    assert files_of(tmp_path / "limited") == files_of(tmp_path / "free")
    cgroup(300 * MB)
    with pytest.warns(ShardifyWarning, match="may use 300 MB .* converting needs 450 MB"):
        convert(make_adata(), tmp_path / "tight", quiet=True)
