"""Memory and open files stay bounded, and memory that the caller holds is left alone."""

import gc
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from builders import make_adata
from loader_cases import drain, epoch_of, gathered, open_file_limit, open_under, peak_of

from shardify import InputError, convert, wds_loader


@pytest.fixture(scope="module")
def small_and_large(tmp_path_factory):
    inputs = [make_adata((n, n // 4), genes=4) for n in (8_000, 80_000)]
    return [convert(a, tmp_path_factory.mktemp("s"), encoding="packed", quiet=True) for a in inputs]


@pytest.mark.parametrize(
    "arguments",
    [
        {"ratios": "balanced", "batch_size": 128, "shuffle_buffer": 512},
        {"shuffle": False, "batch_size": 16, "shuffle_buffer": 16, "steps": 100},
    ],
    ids=str,
)
@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples(small_and_large, arguments):
    drain(small_and_large[0], **arguments)
    small, large = (peak_of(partial(drain, s, threads=1, **arguments)) for s in small_and_large)
    # One int64 for each further sample would be 720,000 bytes.
    assert large < small + 400_000


@pytest.mark.slow
def test_open_files_are_capped_with_500_classes(tmp_path):
    shards = convert(make_adata((2,) * 500, genes=4), tmp_path, encoding="packed", quiet=True)
    assert len(shards.urls()) == 500
    options = {"batch_size": 100, "shuffle_buffer": 200, "ratios": "balanced", "threads": 2}
    # The threads count, since they may have finished by the time the loop gets a batch.
    loader = wds_loader(shards, transform=lambda batch: open_under(tmp_path), **options)
    with open_file_limit(1024):
        assert 0 < max(loader) <= 256 + 2 * 16
    assert not open_under(tmp_path)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its batches are large enough to come from the pool."""
    adata = make_adata((700, 300), genes=3_000)
    return convert(adata, tmp_path_factory.mktemp("wide"), quiet=True), adata.X.toarray()


KEEPERS = {
    "the tensor": ({}, lambda x: x, lambda x: x.numpy()),
    "a view": ({}, lambda x: x[:, 5:].T, lambda x: x.numpy()),
    "its array": ({}, lambda x: x.numpy()[1], np.asarray),
    "an array's view": ({"output": "numpy"}, lambda x: x.reshape(-1)[7:], np.asarray),
    "a memoryview": ({"output": "numpy"}, memoryview, np.asarray),
    "sparse values": ({"collate": "sparse"}, lambda x: x.values(), lambda x: x.numpy()),
    "SciPy's indices": ({"collate": "sparse", "output": "numpy"}, lambda x: x.indices, np.asarray),
}


@pytest.mark.parametrize("what", KEEPERS)
@pytest.mark.slow
def test_nothing_that_the_caller_holds_is_overwritten(wide, what):
    arguments, keep, read = KEEPERS[what]
    loader, held = wds_loader(wide[0], batch_size=20, shuffle_buffer=60, **arguments), []
    for _ in range(2):
        for step, batch in enumerate(loader):
            if step % 5 == 0:
                held.append((kept := keep(batch["x"]), read(kept).copy()))
    assert all(np.array_equal(read(kept), copy) for kept, copy in held)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.slow
def test_writing_into_a_batch_spoils_no_later_one(wide, in_memory):
    shards, matrix = wide
    loader = wds_loader(shards, batch_size=20, ratios="balanced", obs="age", in_memory=in_memory)
    ages = shards.obs["age"].to_numpy()
    for _ in range(2):
        for batch in loader:
            assert np.array_equal(batch["x"], matrix[batch["index"].numpy()])
            assert np.array_equal(batch["obs"]["age"], ages[batch["index"].numpy()])
            for tensor in (batch["x"], batch["label"], batch["index"], batch["obs"]["age"]):
                tensor.fill_(-7)


def test_memory_that_the_caller_let_go_is_used_again(wide):
    loader = wds_loader(wide[0], batch_size=8, threads=1, epoch_fraction=50)
    assert len({batch["x"].data_ptr() for batch in loader}) < len(loader) / 4


def test_dropping_a_loader_frees_its_memory_at_once(wide):
    drain(wide[0], batch_size=100)
    gc.disable()
    tracemalloc.start()
    try:
        drain(wide[0], batch_size=100, steps=3)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < peak / 20


def test_in_memory_reads_once_and_only_the_chosen_samples(tmp_path):
    shards = convert(make_adata(), tmp_path, quiet=True)
    arguments = {"batch_size": 8, "subset": 4, "ratios": "balanced"}
    from_disk = wds_loader(shards, **arguments)
    expected = [epoch_of(from_disk) for _ in range(3)]
    loader = wds_loader(shards, in_memory=True, **arguments)
    for tar in tmp_path.rglob("*.tar"):
        tar.unlink()
    assert [epoch_of(loader) for _ in range(3)] == expected
    assert loader.reads.samples == 4 + 4 + 4 + 1


def test_in_memory_refuses_more_than_the_machine_has(wide, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1000)
    with pytest.raises(InputError, match="more than this machine has"):
        wds_loader(wide[0], in_memory=True)


@pytest.mark.slow
def test_a_shuffled_epoch_is_read_in_long_runs(small_and_large):
    loader = wds_loader(small_and_large[0], shuffle_buffer=2048)
    assert len(gathered(loader)) == loader.reads.samples > 20 * loader.reads.requests


@pytest.mark.slow
def test_the_default_path_imports_no_table_library(wide):
    """The process also ends with an iteration under way, which must neither hang nor abort."""
    script = f"""
import logging, sys
from shardify import wds_loader

logging.getLogger("shardify").setLevel("WARNING")  # It may have to compile.
for collate in ("dense", "sparse"):
    loader = wds_loader({wide[0].path!r}, batch_size=4, ratios="balanced", collate=collate)
    batches = iter(loader)
    next(batches), len(loader), loader.load_state_dict(loader.state_dict())
batches = iter(wds_loader({wide[0].path!r}, transform=lambda batch: batch["x"] @ batch["x"].T))
next(batches)
print(*sorted({{"pandas", "pyarrow", "anndata", "h5py"}} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "", "")
