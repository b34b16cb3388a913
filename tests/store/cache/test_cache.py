"""`cache_dir=` in front of a web server on loopback, whose requests are counted."""

import fcntl
import itertools
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from cache_cases import checked_rows, disk_bytes, loader_of, write_shards
from loader_cases import open_under
from remote_cases import sample_bytes, tar_bytes
from servers import Proxy, from_folder

from shardify import DamageError, InputError, ShardifyWarning, open_shards, wds_loader
from shardify._core import locks
from shardify._store.cache import folder as cache_folder
from shardify._store.shard_set import catalog_of
from shardify._store.storage import Ranges

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def counts(root):
    return {name: write_shards(root / name, seed) for seed, name in enumerate("ab")}


class Site:
    def __init__(self, proxy, counts, cache):
        self.proxy, self.counts, self.cache = proxy, dict(counts), cache

    def loader(self, name="a", **options):
        return loader_of(f"{self.proxy.url}/{name}", cache_dir=self.cache, **options)

    def epoch(self, name="a", **options):
        """Check a whole epoch, and return how many bytes of tars it fetched."""
        self.proxy.requests.clear()
        rows = checked_rows(self.loader(name, **options), self.counts[name])
        assert sorted(rows) == list(range(len(self.counts[name])))
        return self.fetched()

    def fetched(self):
        return tar_bytes(self.proxy.requests)


@pytest.fixture
def site(root, counts, tmp_path):
    with Proxy(from_folder(root)) as proxy:
        yield Site(proxy, counts, tmp_path / "cache")


def in_processes(*works):
    """Run each in a forked process, all at once, and return their exit codes."""
    children = [multiprocessing.get_context("fork").Process(target=work) for work in works]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        child.kill()
    return [child.exitcode for child in children]


def test_each_byte_is_fetched_once_and_a_warm_cache_asks_only_for_the_manifest(site, root):
    assert site.epoch() == sample_bytes(root / "a")
    for options in {"seed": 1}, {"shuffle": "stored"}, {"seed": 2, "num_workers": 1}:
        site.epoch(**options)
        assert [request.target for request in site.proxy.requests] == ["/a/manifest.json"]
    cached, local = site.loader(ratios="balanced"), loader_of(root / "a", ratios="balanced")
    assert checked_rows(cached, site.counts["a"]) == checked_rows(local, site.counts["a"])
    assert not open_under(site.cache)


def test_open_shards_their_copies_and_their_tables_use_the_cache(site, root):
    plain = open_shards(f"{site.proxy.url}/a")
    checked_rows(loader_of(plain, cache_dir=site.cache), site.counts["a"])
    for _ in range(2):
        site.proxy.requests.clear()
        shards = pickle.loads(pickle.dumps(open_shards(plain, cache_dir=str(site.cache))))
        assert shards.obs.equals(open_shards(root / "a").obs)
        np.testing.assert_array_equal(shards.take([9, 3])["x"], site.counts["a"][[9, 3]])
        batches = wds_loader(plain, batch_sampler=[[5, 600]], cache_dir=site.cache)
        assert checked_rows(batches, site.counts["a"]) == [5, 600]
        assert not site.fetched()
    assert not site.proxy.requests


def test_a_mix_caches_its_remote_sets(site, root):
    both = np.concatenate([site.counts["a"], site.counts["b"]])
    places = [root / "a", f"{site.proxy.url}/b"]
    for seed, expected in enumerate([sample_bytes(root / "b"), 0]):
        site.proxy.requests.clear()
        rows = checked_rows(loader_of(places, cache_dir=site.cache, seed=seed), both)
        assert len(set(rows)) == len(both) and site.fetched() == expected
    largest = max(site.cache.rglob("*.data"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    checked_rows(loader_of(places, cache_dir=site.cache), both)
    with pytest.raises(InputError, match="Give cache_dir= to that call"):
        loader_of(open_shards(places), cache_dir=site.cache)


def test_any_ranges_are_right_whatever_part_of_them_is_cached(site, root):
    catalog = catalog_of(open_shards(f"{site.proxy.url}/a", cache_dir=site.cache))
    files = [catalog.manifest.parts[0].files["index.bin"].file, *catalog.shard_files[:2]]
    contents = [(root / "a" / file.path).read_bytes()[:20_000] for file in files]
    rng = np.random.default_rng(0)
    with catalog.storage.fresh() as storage:
        for _ in range(25):
            which = np.sort(rng.integers(3, size=4))
            ends = np.array([len(contents[number]) for number in which])
            offsets = rng.integers(ends)
            sizes = np.minimum(rng.integers(3000, size=4), ends - offsets)
            collect = storage.fetch(Ranges(files, which, offsets, sizes))
            for start, stop in (0, 1), (1, 4):
                collect(start, stop, out := np.empty(sizes[start:stop].sum(), np.uint8))
                wanted = (contents[which[i]][offsets[i] :][: sizes[i]] for i in range(start, stop))
                assert out.tobytes() == b"".join(wanted)


def test_a_cache_smaller_than_the_data_stays_within_its_size_and_keeps_its_hits(site, root):
    total = sample_bytes(root / "a")
    fetched = [site.epoch(cache_size=total // 2, seed=seed) for seed in range(3)]
    assert 0.4 * total < disk_bytes(site.cache) <= total // 2
    assert fetched[0] == total and max(fetched[1:]) < 0.75 * total
    site.loader(cache_size="1MB")
    assert 0 < disk_bytes(site.cache) <= 1_000_000


def test_only_as_much_is_evicted_as_is_needed_and_never_from_a_set_in_use(site, root):
    total = sample_bytes(root / "a")
    size = total * 3 // 2
    (site.cache / "shardify").mkdir(parents=True)
    (mine := site.cache / "shardify/notes.txt").write_text("not the cache's")
    site.epoch("a", cache_size=size)
    batches = iter(site.loader("a", cache_size=size, epoch_size=10**4))
    next(batches)
    site.epoch("b", cache_size=size)
    del batches
    assert site.epoch("a", cache_size=size) == 0

    assert site.epoch("b", cache_size=size) > 0
    assert site.epoch("b", cache_size=size) == 0
    assert 0 < site.epoch("a", cache_size=size) < 0.75 * total
    assert disk_bytes(site.cache) <= size + 4096 and mine.exists()


def test_a_replaced_set_is_not_served_and_an_append_fetches_only_its_part(site, root, tmp_path):
    name = tmp_path.name
    out, site.counts[name] = shutil.copytree(root / "a", root / name), site.counts["a"]
    site.epoch(name)
    site.counts[name] = write_shards(out, seed=5, cells=(30, 20), overwrite=True)
    assert site.epoch(name) == (first := sample_bytes(out))
    added = write_shards(out, seed=6, cells=(10, 10), append=True)
    site.counts[name] = np.concatenate([site.counts[name], added])
    assert site.epoch(name) == sample_bytes(out) - first


DAMAGE = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize(("how", "suffix"), [*itertools.product(DAMAGE, ["data", "map"])])
def test_damaged_files_are_fetched_again_once(site, how, suffix):
    site.epoch()
    for path in site.cache.rglob(f"*.{suffix}"):
        DAMAGE[how](path)
    assert site.epoch(obs="age") > 0
    assert site.epoch(obs="age", seed=1) == 0


def test_one_flipped_bit_is_fetched_again_and_the_rest_is_kept(site, root):
    site.epoch()
    largest = max(site.cache.rglob("*.data"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[data.index(b"\x93NUMPY", len(data) // 2) + 130] ^= 1
    largest.write_bytes(data)
    assert 0 < site.epoch() < sample_bytes(root / "a") / 3
    assert site.epoch() == 0


def test_bytes_that_were_altered_on_the_way_do_not_stay(site):
    site.proxy.misbehave = lambda request: ".tar" in request.target and "corrupt"
    with pytest.raises(DamageError, match=rf"{site.proxy.url}/a/.*\.tar is altered"):
        site.epoch()
    site.proxy.misbehave = lambda request: None
    site.epoch()
    assert site.epoch(seed=1) == 0


def test_removing_the_cache_during_an_epoch_does_no_harm(site):
    site.epoch()
    batches = iter(site.loader(epoch_size=2000))
    next(batches)
    shutil.rmtree(site.cache)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShardifyWarning)
        assert len(checked_rows(batches, site.counts["a"])) == 1950
    site.epoch()
    assert site.epoch() == 0


@pytest.mark.parametrize("cache_size", [None, 1_500_000])
def test_ranks_share_a_cache(site, root, cache_size):
    def rank(number):
        loader = site.loader(rank=number, world_size=3, cache_size=cache_size)
        return lambda: checked_rows(loader, site.counts["a"])

    assert in_processes(*map(rank, range(3))) == [0, 0, 0]
    if cache_size:
        assert disk_bytes(site.cache) <= cache_size
    assert bool(site.epoch(seed=1, cache_size=cache_size)) == bool(cache_size)


@pytest.mark.parametrize("writes", [2, 3])
def test_a_kill_in_the_middle_of_a_write_does_no_harm(site, writes):
    def victim():
        write, calls = cache_folder.CacheFolder._write, itertools.count()

        def write_half_and_die(self, file, offset, data):
            is_last = next(calls) == writes
            write(self, file, offset, data[: len(data) // 2] if is_last else data)
            if is_last:
                os.kill(os.getpid(), signal.SIGKILL)

        cache_folder.CacheFolder._write = write_half_and_die
        site.epoch()

    assert in_processes(victim) == [-signal.SIGKILL]
    site.epoch()
    assert site.epoch(seed=1) == 0


@pytest.mark.parametrize("has_files", [False, True])
def test_a_disk_that_takes_no_more_gives_a_warning_and_the_right_batches(site, has_files):
    def without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.warns(ShardifyWarning, match="cache in .* cannot be written: File too large"):
            site.epoch()

    if has_files:
        open_shards(f"{site.proxy.url}/a", cache_dir=site.cache)[0]
    assert in_processes(without_room) == [0]
    assert site.epoch() > 0 and site.epoch() == 0


def test_a_stopped_process_that_holds_the_lock_does_not_stop_the_others(site, monkeypatch):
    pauses = []  # On this clock, each takes a second.
    clock = SimpleNamespace(sleep=pauses.append, monotonic=pauses.__len__)
    monkeypatch.setattr(locks, "time", clock)
    (site.cache / "shardify").mkdir(parents=True)
    with (site.cache / "shardify/lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.warns(ShardifyWarning, match="Another process keeps it locked"):
            assert site.epoch(where="age > 0") > 0
    assert 10 <= len(pauses) < 20  # It has waited once, and not for each table that it read.
    monkeypatch.undo()
    assert site.epoch() > 0 and site.epoch() == 0


def test_a_lock_that_is_taken_during_an_interruption_is_released(site, monkeypatch):
    catalog = catalog_of(open_shards(f"{site.proxy.url}/a", cache_dir=site.cache))
    start_using, taken = cache_folder.CacheFolder.start_using, []

    def interrupted(folder, name):
        storage.close()
        taken.append(start_using(folder, name))
        return taken[-1]

    monkeypatch.setattr(cache_folder.CacheFolder, "start_using", interrupted)
    with catalog.storage.fresh() as storage:
        monkeypatch.setattr(storage.inner, "fetch", lambda ranges: None)
        storage.fetch(Ranges.one(catalog.shard_files[0], 0, 1))
    assert [lock.closed for lock in taken] == [True]


def test_options_that_make_no_sense_are_named(site, root):
    url = f"{site.proxy.url}/a"
    for options, message in [
        ({"cache_size": "1GB"}, "needs cache_dir"),
        ({"cache_dir": site.cache, "cache_size": 100}, "cache_size is a size such as.*not 100"),
        ({"cache_dir": "s3://bucket/cache"}, "a folder on a local disk"),
        ({"cache_dir": True}, "a folder on a local disk"),
        ({"cache_dir": root / "a/manifest.json"}, "manifest.json cannot be used"),
    ]:
        with pytest.raises(InputError, match=message):
            open_shards(url, **options)
    with pytest.warns(ShardifyWarning, match="cache_dir has no effect"):
        open_shards(root / "a", cache_dir=site.cache)
    assert not site.cache.exists()
