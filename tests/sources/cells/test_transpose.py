from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cell_inputs import annotated, assert_same, counts, prepared, read_fields, source_of

from shardify import InputError, ShardifyError, Workspace
from shardify._sources.cells.transpose import sort_by_row


@pytest.mark.parametrize("shift", [0, 3])
def test_the_kernel_is_a_stable_sort_by_key(shift):
    rng = np.random.default_rng(0)
    entries = [rng.integers(16, 80, 500).astype(dtype) for dtype in ("i4", "i4", "f4")]
    keys = (entries[0] - 16) >> shift
    starts, out = np.zeros((64 >> shift) + 2, np.int64), [np.empty_like(a) for a in entries]
    assert sort_by_row(*entries, 16, shift, starts, *out)
    for ours, whole in zip(out, entries, strict=True):
        np.testing.assert_array_equal(ours, whole[keys.argsort(kind="stable")])
    np.testing.assert_array_equal(starts[:-1], np.sort(keys).searchsorted(range(len(starts) - 1)))
    assert not sort_by_row(*entries, 17, shift, np.zeros_like(starts), *out)


@pytest.mark.parametrize("seed", range(8))
def test_the_cells_do_not_depend_on_memory_or_on_how_tasks_are_run(tmp_path, seed):
    rng = np.random.default_rng(seed)
    matrix = counts(rng.integers(300, 1500), rng.integers(5, 30), seed=seed)
    source = source_of(annotated(matrix.tocsc()))
    workspace = Workspace(int(matrix.nnz * rng.uniform(2, 20)), tmp_path / "scratch")
    tasks = source.preparations(workspace.memory)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda t: source.prepare(t, workspace), rng.permutation(2 * tasks) // 2))
    assert len(list(workspace.scratch.iterdir())) == tasks > 1
    ours = read_fields(source, workspace)["x"]
    np.testing.assert_array_equal(ours.indices, matrix.indices)
    assert_same(ours, matrix)


def test_a_small_matrix_needs_no_scratch(tmp_path):
    source = source_of(annotated(counts().tocsc()))
    assert source.preparations(10**8) == 0
    assert_same(read_fields(source, Workspace(10**8, tmp_path / "absent"))["x"], counts())


@pytest.mark.parametrize("keep", [None, 100])
def test_lost_scratch_is_an_error_that_names_it(tmp_path, keep):
    source = source_of(annotated(counts().tocsc()))
    workspace = prepared(source, tmp_path, 4000)
    piece = min(tmp_path.iterdir())
    if keep:
        piece.write_bytes(piece.read_bytes()[:keep])
    else:
        piece.unlink()
    with pytest.raises(ShardifyError, match=f"{piece.name} is missing or damaged"):
        read_fields(source, workspace)


def test_a_failure_to_write_scratch_is_not_blamed_on_the_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError) as raised:
        prepared(source_of(annotated(counts().tocsc())), tmp_path / "file" / "scratch", 4000)
    assert not isinstance(raised.value, InputError)
