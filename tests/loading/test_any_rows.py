"""`take`, `batch_sampler=`, and a shard set under torch's `DataLoader`."""

import gc
import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
from builders import make_adata
from loader_cases import (
    assert_resumes_from_every_step,
    epoch_of,
    gathered,
    leaving_nothing,
    open_under,
    plain,
    saved,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from shardify import (
    BalancedBatchSampler,
    DamageError,
    Dense,
    HighlyVariable,
    InputError,
    ShardifyWarning,
    Tokens,
    convert,
    open_shards,
    wds_loader,
)

SIZE = 90


@pytest.fixture(scope="module")
def adata():
    adata = make_adata((50, 30, 10))
    adata.obsm["X_state"] = np.random.default_rng(0).random((SIZE, 4), np.float32)
    adata.obs["dose"] = np.arange(SIZE) / 2
    return adata


@pytest.fixture(scope="module")
def shards(adata, tmp_path_factory):
    """Two parts in two encodings, each with two splits."""
    folder = tmp_path_factory.mktemp("rows") / "out"
    options = {"obsm": "X_state", "val": 0.25, "split_by": "age", "quiet": True}
    convert(adata[:45].copy(), folder, encoding="packed", **options)
    return convert(adata[45:].copy(), folder, encoding="plain", append=True, **options)


def rows_of(loader):
    return [batch["index"].tolist() for batch in loader]


class Seeded:
    """Batches of uneven sizes that follow from the epoch. It has no state."""

    epoch = 0

    def __len__(self):
        return 5

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = np.random.default_rng(self.epoch)
        return (rng.integers(SIZE, size=rng.integers(1, 6)) for _ in range(5))


class Walk:
    """One random stream through all epochs, so it resumes only by its state, which it mutates."""

    def __init__(self):
        self.state = {"place": 0, "row": 1}

    def __iter__(self):
        while self.state["place"] < 5:
            self.state["place"] += 1
            self.state["row"] = self.state["row"] * 7 % 89
            yield [self.state["row"], 0]
        self.state["place"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Skipping(Seeded):
    """Resumes as torchdata's samplers do: the next iteration skips what was yielded."""

    yielded = skip = 0

    def __iter__(self):
        self.yielded, self.skip = self.skip, 0
        for rows in itertools.islice(super().__iter__(), self.yielded, None):
            self.yielded += 1
            yield rows

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.yielded = self.skip = state["yielded"]


def balanced():
    return BalancedBatchSampler(np.arange(SIZE) % 3, batch_size=4, epoch_size=20)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda r: np.array(r, np.uint8)])
def test_take_gives_those_rows_in_that_order(shards, adata, kind):
    rows, genes = [89, 3, 44, 3, 45, 0], list(adata.var_names[[7, 2]])
    batch = shards.take(kind(rows), genes=genes, obs="dose", fields=["x", "X_state"])
    assert batch["index"].tolist() == rows
    np.testing.assert_array_equal(batch["x"], adata[:, genes].X[rows].toarray())
    np.testing.assert_array_equal(batch["X_state"], adata.obsm["X_state"][rows])
    np.testing.assert_array_equal(batch["obs"]["dose"], np.array(rows) / 2)
    names = [shards.classes[code] for code in batch["label"]]
    assert names == adata.obs["cell_type"].iloc[rows].tolist()


@pytest.mark.parametrize("collate", ["sparse", Dense(normalize=100), Tokens(k=4, select="random")])
def test_take_gives_what_an_unshuffled_loader_does(shards, collate):
    (whole,) = wds_loader(shards, split="all", shuffle=False, collate=collate)
    assert plain(shards.take(range(SIZE), collate=collate)) == plain(whole)


def test_take_follows_changes_of_its_options_and_leaves_earlier_batches_alone(shards, adata):
    genes, batches = [], []
    for gene in adata.var_names[:12]:
        genes.append(gene)
        batches.append(shards.take([5, 60], genes=genes, output="numpy"))
    for count, batch in enumerate(batches, 1):
        np.testing.assert_array_equal(batch["x"], adata.X[[5, 60], :count].toarray())


def test_take_keeps_files_open_only_as_long_as_the_shard_set(shards):
    own = open_shards(shards.path)
    gc.collect()  # Files that earlier tests left to the collector must not close in between.
    before = open_under(shards.path)
    expected = plain(own.take([1, 80], obs="dose"))
    assert open_under(shards.path) > before
    copy = pickle.loads(pickle.dumps(own))
    del own
    assert open_under(shards.path) == before
    assert plain(copy.take([1, 80], obs="dose")) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 90], "holds the row 90, and .*out has only rows 0 to 89"),
        ([5, -1], "holds the row -1,"),
        ([2**70], f"holds the row {2**70:,},"),
        (np.array([2**64 - 1], np.uint64), f"holds the row {2**64 - 1:,},"),
        ([], "is empty"),
        (np.ones(SIZE, bool), "is a mask"),
        ([1.5], "whole numbers"),
        ([1, None], "whole numbers"),
        (["cell-1"], "whole numbers"),
        ([[1, 2], [3]], "flat list"),
        (4, "flat list"),
        ({1, 2}, "not a set"),
    ],
)
def test_bad_rows_are_named_when_their_turn_comes(shards, rows, message):
    with pytest.raises(InputError, match=message) as caught:
        shards.take(rows)
    assert isinstance(caught.value, IndexError) == ("the row" in message)
    loader = wds_loader(shards, batch_sampler=[[1], [2], rows, [3]])
    batches = iter(loader)
    assert rows_of(itertools.islice(batches, 2)) == [[1], [2]]
    with pytest.raises(InputError, match=f"Batch 2 of batch_sampler.*{message}"):
        next(batches)
    assert loader.state_dict()["steps"] == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threads": 1, "shuffle_buffer": 1},
        {"threads": 4, "shuffle_buffer": 20},
        {"in_memory": True, "split": "all"},
        pytest.param({"num_workers": 2, "shuffle_buffer": 60}, marks=pytest.mark.slow),
    ],
)
def test_a_sampler_gets_its_rows(shards, adata, options):
    rng = np.random.default_rng(1)
    wanted = [rng.integers(SIZE, size=rng.integers(1, 30)).tolist() for _ in range(40)]
    with leaving_nothing():
        loader = wds_loader(shards, batch_sampler=wanted, obs="dose", **options)
        for rows, batch in zip(wanted, loader, strict=True):
            np.testing.assert_array_equal(batch["x"], adata.X[rows].toarray())
            np.testing.assert_array_equal(batch["obs"]["dose"], np.array(rows) / 2)
        assert rows_of(itertools.islice(loader, 1)) == wanted[:1]
    assert (len(loader), loader.epoch, loader.state_dict()["steps"]) == (40, 1, 1)


@pytest.mark.parametrize("sampler", [Seeded, Walk, Skipping, balanced])
def test_a_sampler_resumes_after_the_last_batch_delivered(shards, sampler):
    buffers = itertools.cycle([None, 1, 7])  # The windows must not matter, even to random tokens.
    collate = Tokens(k=4, select="random")
    assert_resumes_from_every_step(
        lambda: wds_loader(
            shards, batch_sampler=sampler(), collate=collate, shuffle_buffer=next(buffers)
        )
    )


@pytest.mark.slow
def test_with_workers_the_sampler_stays_in_this_process(shards):
    unbroken = epoch_of(wds_loader(shards, batch_sampler=Walk()))
    loader = wds_loader(shards, batch_sampler=Walk(), num_workers=2, shuffle_buffer=1)
    first = epoch_of(itertools.islice(loader, 2))
    resumed = wds_loader(shards, batch_sampler=Walk())
    resumed.load_state_dict(saved(loader))
    assert first + epoch_of(resumed) == unbroken


@pytest.mark.parametrize("sampler", [Seeded, Walk, Skipping, balanced])
@pytest.mark.parametrize("steps", [2, 5])
def test_a_loop_that_sets_the_saved_epoch_neither_replays_nor_skips(shards, sampler, steps):
    whole, first, resumed = (wds_loader(shards, batch_sampler=sampler()) for _ in range(3))
    expected = [rows_of(whole), rows_of(whole)]
    rows_of(itertools.islice(first, steps))
    resumed.load_state_dict(saved(first))
    found = []
    for epoch in range(2):
        resumed.set_epoch(epoch)
        found.append(rows_of(resumed))
    assert found == [expected[0][steps:], expected[1]]


def test_torchs_samplers_own_the_ranks_and_get_the_epoch(shards, monkeypatch):
    def sampler(rank, epoch=0):
        inner = DistributedSampler(shards, 2, rank)
        inner.set_epoch(epoch)
        return BatchSampler(inner, 16, drop_last=False)

    state = None
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        own = sampler(rank)
        loader = wds_loader(shards, batch_sampler=own)
        assert (len(loader), loader.batch_size) == (3, 16)
        assert [rows_of(loader), rows_of(loader)] == [list(sampler(rank, e)) for e in (0, 1)]
        own.sampler.set_epoch(7)
        assert rows_of(itertools.islice(loader, 1)) == list(sampler(rank, 7))[:1]
        state = state or saved(loader)  # Rank 0's state serves every rank.
        loader.load_state_dict(state)
        assert rows_of(loader) == list(sampler(rank, 7))[1:]


def test_an_endless_sampler_runs_on_the_loops_thread_and_little_ahead(shards):
    threads = []

    def endless():
        while True:
            threads.append(threading.current_thread())
            yield [len(threads) % SIZE]

    loader = wds_loader(shards, batch_sampler=endless(), threads=2, shuffle_buffer=1)
    assert rows_of(itertools.islice(loader, 50)) == [[row] for row in range(1, 51)]
    assert set(threads) == {threading.current_thread()}
    assert 50 < len(threads) <= 50 + 2 + 4
    with pytest.raises(TypeError):
        len(loader)


def test_what_cannot_be_repeated_or_resumed_is_reported(shards):
    once = wds_loader(shards, batch_sampler=iter([[1], [2]]))
    assert rows_of(once) == [[1], [2]]
    with pytest.raises(InputError, match="only once"):
        rows_of(once)
    once.set_epoch(2)
    with pytest.raises(InputError, match="only once"):
        rows_of(once)
    peeked = wds_loader(shards, batch_sampler=([row] for row in range(SIZE)), shuffle_buffer=1)
    next(iter(peeked))
    with pytest.warns(ShardifyWarning, match=r"without the \d+ batches that the last loop"):
        rows_of(peeked)

    unseeded = wds_loader(shards, batch_sampler=BatchSampler(RandomSampler(shards), 30, False))
    next(iter(unseeded))
    state = saved(unseeded)
    unseeded.load_state_dict(state)
    with pytest.warns(ShardifyWarning, match="begins that epoch with other rows"):
        assert len(rows_of(unseeded)) == 2

    for loader, wrong, message in [
        (unseeded, wds_loader(shards).state_dict(), "not the state of a loader with batch_sampler"),
        (unseeded, state | {"steps": -1}, "its 'steps' is -1"),
        (wds_loader(shards, batch_sampler=Walk()), state, "without a state of its own"),
        (wds_loader(shards), state, "not a state"),
    ]:
        with pytest.raises(InputError, match=message):
            loader.load_state_dict(wrong)


def test_a_samplers_state_fits_only_the_rows_and_genes_that_it_was_saved_on(shards, tmp_path):
    def loader(shards, **options):
        return wds_loader(shards, batch_sampler=[[0], [1], [2]], fields="x", **options)

    def after_a_step(loader):
        next(iter(loader))
        return saved(loader)

    old, genes = convert(make_adata(), tmp_path / "out", quiet=True), HighlyVariable(5)
    state, with_genes = after_a_step(loader(old)), after_a_step(loader(old, genes=genes))
    grown = convert(make_adata((90,), seed=1, prefix="new"), old.path, append=True, quiet=True)
    (resumed := loader(grown)).load_state_dict(state)
    assert rows_of(resumed) == [[1], [2]]
    for other, wrong, message in [
        (loader(shards), state, "other shards"),
        (loader(old), after_a_step(loader(grown)), "other shards"),
        (loader([grown, shards]), after_a_step(loader([old, shards])), "shifted the rows"),
        (loader(grown, genes=genes), with_genes, "other genes"),
        (loader(old), state | {"parts": None}, "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            other.load_state_dict(wrong)
        assert len(rows_of(other)) == 3


def test_a_transforms_error_comes_after_the_batches_before_it(shards):
    def reciprocal(batch):
        return 1 / batch["index"].item()

    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(wds_loader(shards, batch_sampler=[[1], [2], [0], [4]], transform=reciprocal))
    assert found == [1, 0.5]


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 8},
        {"split": "val"},
        {"shuffle": False},
        {"ratios": "balanced"},
        {"where": np.ones(SIZE, bool)},
        {"drop_last": True},
        {"block_size": 16},
        {"rank": 0, "world_size": 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_a_sampler_would_override_are_refused(shards, option):
    with pytest.raises(InputError, match=f"{next(iter(option))}= cannot go with batch_sampler="):
        wds_loader(shards, batch_sampler=[[0]], **option)


def test_a_sampler_needs_shards_and_has_no_plan(shards, adata):
    with pytest.raises(InputError, match="batch_sampler= applies to shards"):
        wds_loader(adata, like=shards, batch_sampler=[[0]])
    with pytest.raises(InputError, match="iterable of lists of rows, not 5"):
        wds_loader(shards, batch_sampler=5)
    loader = wds_loader(shards, batch_sampler=[[0]])
    assert not hasattr(loader, "dataset")
    with pytest.raises(InputError, match="only the sampler knows"):
        loader.class_weights()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_torchs_dataloader_reads_a_batch_at_a_time(shards, adata, workers):
    shards.take([0])  # A worker must not use its parent's files.
    for loader in (
        DataLoader(shards, 32, num_workers=workers),
        DataLoader(range(SIZE), 32, collate_fn=shards.take, num_workers=workers),
    ):
        np.testing.assert_array_equal(torch.cat([b["x"] for b in loader]), adata.X.toarray())
    with pytest.raises(IndexError, match="no row 90"):
        list(DataLoader(shards, batch_sampler=[[0, 90]]))


def test_in_memory_keeps_a_small_field_of_samples_that_would_not_fit(tmp_path, monkeypatch):
    samples = [{"bin": bytes(300_000), "row": np.array([row])} for row in range(20)]
    large = convert(samples, tmp_path, no_label=True, quiet=True)
    monkeypatch.setattr("shardify._loading.checks.memory_limit", lambda: 3_000_000)
    with pytest.raises(InputError, match="in_memory=True would hold"):
        wds_loader(large, in_memory=True)
    loader = wds_loader(large, in_memory=True, fields="row", shuffle=False)
    next(tmp_path.glob("train/*.tar")).unlink()
    assert gathered(loader, "row").ravel().tolist() == list(range(20))


def test_the_bytes_of_other_fields_are_still_checked(adata, tmp_path):
    shards = convert(adata, tmp_path / "out", obsm="X_state", encoding="packed", quiet=True)
    assert shards.take([0], fields="X_state").keys() == {"X_state", "label", "index"}
    tar = next((tmp_path / "out").glob("train/*.tar"))
    data = bytearray(tar.read_bytes())
    data[data.index(b"x/row") + 26] ^= 1
    tar.write_bytes(data)
    with pytest.raises(DamageError, match=tar.name):
        shards.take(range(SIZE), fields="X_state")
    with pytest.raises(DamageError, match=tar.name):
        list(wds_loader(shards, batch_sampler=[range(SIZE)], fields="X_state"))
