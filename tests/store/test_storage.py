import contextlib
import os
import select
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from loader_cases import open_file_limit, open_under
from shard_sets import same_sample

from shardify import DamageError, open_shards
from shardify._native.addresses import c_function
from shardify._store import entries, local, reader
from shardify._store.local import LocalStorage
from shardify._store.obs import checked_file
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


@pytest.mark.parametrize("open_files", [0, 20, 192])
def test_any_slice_of_ranges_comes_end_to_end(tmp_path, system, open_files):
    ranges, pieces = some_ranges(*write_files(tmp_path, 40), seed=0)
    folder = LocalStorage(tmp_path, open_files)
    fetch = folder.fetch(ranges)
    for first, last in (0, 1), (1, 100), (100, 120):
        expected = np.concatenate(pieces[first:last])
        fetch(first, last, out := np.empty_like(expected))
        np.testing.assert_array_equal(out, expected)
    with pytest.raises(ValueError, match="do not fit"):
        fetch(100, 120, out[:-1])
    folder.close()


def test_descriptors_that_were_closed_are_not_used_again(tmp_path):
    ranges, pieces = some_ranges(*write_files(tmp_path, 10), seed=0)
    expected = np.concatenate(pieces)
    with LocalStorage(tmp_path) as folder, contextlib.ExitStack() as others:
        folder.fetch(ranges)
        folder.close()
        for _ in range(10):  # These get the numbers of the closed descriptors.
            others.enter_context((tmp_path / "0").open("rb"))
        folder.fetch(ranges)(0, len(pieces), out := np.empty_like(expected))
    np.testing.assert_array_equal(out, expected)


def test_a_file_that_shrinks_while_it_is_open_is_named(tmp_path, system):
    (file,), _ = write_files(tmp_path, 1)
    folder = LocalStorage(tmp_path)
    folder.read_range(file, 0, 3000)
    os.truncate(tmp_path / "0", 2999)
    with pytest.raises(DamageError, match="0 has 2,999 bytes"):
        folder.read_range(file, 0, 3000)
    folder.close()


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.write_bytes(bytes(3001)), "has 3,001 bytes"),
        (os.mkdir, "is not a regular file"),
        (os.mkfifo, "is not a regular file"),
    ],
)
@pytest.mark.parametrize("open_files", [0, 20])
def test_a_bad_file_is_named_whether_or_not_files_stay_open(tmp_path, replace, cause, open_files):
    files, _ = write_files(tmp_path, 3)
    (tmp_path / "1").unlink()
    replace(tmp_path / "1")
    ranges = Ranges(files, np.arange(3), np.zeros(3, np.int64), np.full(3, 10))
    before = psutil.Process().num_fds()
    with (
        LocalStorage(tmp_path, open_files) as folder,
        pytest.raises(DamageError, match=f"1 {cause}"),
    ):
        folder.fetch(ranges)(0, 3, np.empty(30, np.uint8))
    assert psutil.Process().num_fds() <= before


@contextlib.contextmanager
def only_free(count, place=-1):
    """Take all but `count` of the descriptors that the process may have. Yield how many."""
    taken = []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop(place))
        yield len(taken)
    finally:
        for fd in taken:
            os.close(fd)


@pytest.mark.parametrize("limit", [1024, 2048])
@pytest.mark.parametrize("place", [0, -1], ids=["lowest", "highest"])
def test_the_last_descriptors_are_left_to_other_code(tmp_path, limit, place):
    ranges, pieces = some_ranges(*write_files(tmp_path, 40), seed=0)
    out = np.empty_like(expected := np.concatenate(pieces))
    with open_file_limit(limit), only_free(10, place), LocalStorage(tmp_path) as folder:
        folder.fetch(ranges)(0, len(pieces), out)
        with only_free(0) as were_free:
            assert were_free >= 5
    np.testing.assert_array_equal(out, expected)


def test_kept_files_stop_before_the_last_quarter_of_the_descriptors(tmp_path):
    ranges, pieces = some_ranges(*write_files(tmp_path, 100), seed=0)
    out = np.empty_like(expected := np.concatenate(pieces))
    with open_file_limit(1024), only_free(256 + 3), LocalStorage(tmp_path) as folder:
        folder.fetch(ranges)(0, len(pieces), out)
        kept = [f.fd for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]
    assert kept and max(kept) < 768
    np.testing.assert_array_equal(out, expected)


def test_kept_files_are_given_up_when_no_descriptor_is_free(tmp_path):
    files, contents = write_files(tmp_path, 40)
    ranges, pieces = some_ranges(files, contents, seed=0)
    out = np.empty_like(expected := np.concatenate(pieces))
    with open_file_limit(1024), LocalStorage(tmp_path, open_files=2) as folder:
        for file in files[:2]:
            folder.read_range(file, 0, 1)
        assert open_under(tmp_path) == 2
        with only_free(0):
            folder.fetch(ranges)(0, len(pieces), out)
    np.testing.assert_array_equal(out, expected)


def test_every_system_reads_the_same_samples(everything, system):
    folder, rows = everything
    assert all(map(same_sample, open_shards(folder).__getitems__(range(len(rows))), rows))


def test_open_files_stay_under_a_low_limit_and_are_given_back(tmp_path):
    files, contents = write_files(tmp_path, 400)

    def read(seed):
        ranges, pieces = some_ranges(files, contents, seed)
        expected = np.concatenate(pieces)
        folder.fetch(ranges)(0, len(pieces), out := np.empty_like(expected))
        return (out == expected).all()

    with open_file_limit(2 * psutil.Process().num_fds() + 64), ThreadPoolExecutor(8) as pool:
        folder = LocalStorage(tmp_path)
        assert all(pool.map(read, range(16)))
    folder.close()
    assert not open_under(tmp_path)

    # The budget is for all storages of the process together.
    with open_file_limit(1024), LocalStorage(tmp_path) as first, first.fresh() as second:
        for folder in first, second:  # noqa: B007
            assert read(0)
        assert 0 < open_under(tmp_path) <= 256


def test_under_a_high_limit_every_file_stays_open_and_select_still_works(tmp_path):
    files, contents = write_files(tmp_path, 1100, size=4)
    ranges = Ranges(files, np.arange(1100), np.zeros(1100, np.int64), np.full(1100, 4))
    with open_file_limit(4400), LocalStorage(tmp_path) as folder:
        folder.fetch(ranges)(0, 1100, out := np.empty(4400, np.uint8))
        kept = [f.fd for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]
        assert len(kept) == 1100 and not any(map(os.get_inheritable, kept))
        with (tmp_path / "0").open() as other:
            assert select.select([other], [], [], 0)[0] == [other]
    assert not open_under(tmp_path)
    np.testing.assert_array_equal(out, contents.ravel())


def test_closing_leaves_the_descriptors_between_ours_open(tmp_path):
    files, contents = write_files(tmp_path, 6)
    with open_file_limit(4400), LocalStorage(tmp_path) as kept:
        with kept.fresh() as closed:
            for file in files:
                closed.read_range(file, 0, 1)
                kept.read_range(file, 0, 1)
        assert open_under(tmp_path) == 6
        assert [kept.read_range(file, 0, 1)[0] for file in files] == contents[:, 0].tolist()


def test_entries_are_read_in_bounded_blocks_and_cannot_be_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_BYTES_AT_ONCE", 6000)
    written = np.zeros(5000, entries.ORDER)
    written["position"] = np.arange(5000) * 7
    raw = entries.with_checksums(written, "a", 0).tobytes()
    for name, data in ("a", raw), ("b", raw):
        (tmp_path / name).write_bytes(data)
    folder, rng = LocalStorage(tmp_path), np.random.default_rng(0)

    def read(name, numbers):
        with folder:
            files, which = [File(name, len(raw))], np.zeros_like(numbers)
            return entries.read_entries(folder, files, entries.ORDER, which, numbers)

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
    monkeypatch.setattr(checked_file, "SMALL_FILE_BYTES", 0)
    assert all(map(same_sample, open_shards(folder).__getitems__(range(len(rows))), rows))
    assert open_shards(folder).obs.equals(obs)
    path = next(copy.glob("meta/*/obs.parquet"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DamageError, match=r"obs\.parquet is altered"):
        _ = open_shards(copy).obs
