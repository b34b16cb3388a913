"""The loader for `wds_loader(batch_sampler=...)`.

The training loop's thread draws from the sampler, and joins consecutive batches into small windows.
Each window is then read and collated as a whole, by one of the loader's threads or by a worker.
"""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import Any, NoReturn

import numpy as np
import torch

from shardify._core.cores import ranks_on_node
from shardify._core.errors import InputError, ShardifyError, note
from shardify._core.lazy import cached_property
from shardify._loading.devices import pin_batches
from shardify._loading.lightning_resume import load_dropped_state
from shardify._loading.loader import Loader
from shardify._loading.prefetch import Failure, PrefetchTask, Tasks, drained, prefetch
from shardify._loading.rows.reader import RowReader
from shardify._loading.rows.sampler import SamplerCursor, SamplerIteration
from shardify._loading.stages import ReadStage, thread_count
from shardify._loading.workers import from_workers
from shardify._sampling.arithmetic import edges_of
from shardify._sampling.kernels import hashes, key_of
from shardify._sampling.orders.base import Window
from shardify._sampling.ranks import RankLookup
from shardify._store.shard_set import ShardSet

_WINDOW_ROWS, _WINDOW_BYTES = 1024, 9 << 20
"""Enough to spread the cost of a look-up, and little enough to keep a sampler's choices fresh."""


class NoPlanError(InputError, AttributeError):
    """A member needs a plan. Frameworks probe for `dataset` with `hasattr`, hence the bases."""


class SamplerLoader(Loader):
    """A `Loader` whose batches hold the rows that a user's sampler yields.

    Args:
        by_row: An unshuffled loader over all splits. Only its plan is not used.
        most_rows: Caps the rows of a window, which always holds at least one batch.
    """

    def __init__(
        self, by_row: Loader, shards: ShardSet, sampler: Any, seed: int, most_rows: int | None
    ) -> None:
        super().__init__(by_row._epochs, by_row._read, by_row._runtime)
        self._cursor, self._seed = SamplerCursor(sampler, shards, self._epochs.cursor), seed
        self._rank_and_world_size = RankLookup(None, None)
        maker, sample_bytes = self._read.maker, self._read.reader.sample_bytes
        fit = _WINDOW_BYTES // max(maker.collation().row_bytes or 0, sample_bytes, 1)
        if self._runtime.num_workers:
            # Workers get the user's transforms one batch at a time, so that they share that work.
            fit = maker.group_size(sample_bytes)
        self._window_rows = min(fit, _WINDOW_ROWS, most_rows or _WINDOW_ROWS)

    def __repr__(self) -> str:
        sampler = type(self._cursor.sampler).__name__
        return f"<Loader of the batches of a {sampler}, at epoch {self.epoch}>"

    def __len__(self) -> int:
        """Return the sampler's length. It is a `TypeError` if the sampler has none."""
        return len(self._cursor.sampler)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        runtime, (rank, world_size) = self._runtime, self._rank_and_world_size()
        if world_size > 1:
            note("batch_sampler= is not divided among the ranks: each reads what its own yields.")
        iteration = SamplerIteration(self._cursor, rank)
        epoch, step = iteration.start.epoch, iteration.start.steps
        key = key_of("batch_sampler", self._seed, epoch, rank)
        windows = _windows(iteration.draw(), self._window_rows, key, step)
        if runtime.num_workers:
            dataset = _WindowDataset(self._read)
            results = from_workers(dataset, (self._seed, epoch, rank, step), runtime, windows)
        else:
            results = self._from_threads(windows)
        batches = _one_by_one(results)
        if runtime.device:
            batches = self._to_device(runtime.device, runtime.pin_memory)(batches)
        with closing(batches):
            for batch in batches:
                iteration.deliver()
                yield batch
        iteration.finish()

    def _from_threads(self, windows: Iterator[Window]) -> Generator[list[Any], None, None]:
        """Yield each window's batches. Only this thread takes from `windows`."""
        runtime, ranks = self._runtime, ranks_on_node()
        threads = thread_count(runtime.threads, ranks)
        # The threads start at most `depth` windows beyond the one that is being waited for. So
        # with one more than that drawn, they find `drawn` empty only at the sampler's end.
        depth = threads + 2
        drawn = deque(islice(windows, depth + 1))

        def read(window: Window) -> tuple[list[Any], int]:
            batches, size = reader.batches(window)
            return [batches], size

        def tasks() -> Tasks:
            while drawn:
                yield PrefetchTask(partial(read, drawn.popleft()), True, reader.close)

        with closing(RowReader(self._read)) as reader:
            work = pin_batches(tasks(), runtime.device) if runtime.pin_memory else tasks()
            with closing(prefetch(work, threads, ranks, depth)) as results:
                for batches in results:
                    drawn.extend(islice(windows, 1))
                    yield batches

    @property
    def batch_size(self) -> Any:
        """The sampler's `batch_size`, or None if it has none."""
        return getattr(self._cursor.sampler, "batch_size", None)

    @property
    def epoch(self) -> int:
        return self._cursor.progress.epoch

    def set_epoch(self, epoch: int) -> None:
        load_dropped_state(self)
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's progress after the last batch delivered, with the sampler's state."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)

    def summary(self, epoch: int | None = None) -> NoReturn:
        raise NoPlanError("With batch_sampler=, only the sampler knows each class's draws.")

    def class_weights(self, epoch: int | None = None) -> NoReturn:
        self.summary()

    @cached_property
    def dataset(self) -> NoReturn:
        raise NoPlanError(
            "A loader with batch_sampler= has no dataset. Use its num_workers=, or give the "
            "sampler to DataLoader(range(len(shards)), batch_sampler=..., collate_fn=shards.take)."
        )


def _windows(
    batches: Iterator[np.ndarray], most_rows: int, key: np.uint64, first_step: int
) -> Iterator[Window]:
    """Join consecutive batches into windows of up to `most_rows` rows, or of one larger batch."""
    steps, joined, size = count(first_step), list[np.ndarray](), 0
    for rows in batches:
        if joined and size + len(rows) > most_rows:
            yield _window(joined, steps, key)
            joined, size = [], 0
        joined.append(rows)
        size += len(rows)
    if joined:
        yield _window(joined, steps, key)


def _window(batches: list[np.ndarray], steps: Iterator[int], key: np.uint64) -> Window:
    # A draw's seed depends on its step and its place in the batch, and not on the window.
    counters = [np.arange(len(rows)) + (next(steps) << 32) for rows in batches]
    offsets = edges_of(np.array([len(rows) for rows in batches]))
    return Window(np.concatenate(batches), offsets, hashes(key, np.concatenate(counters)))


def _one_by_one(results: Generator[list[Any], None, None]) -> Generator[Any, None, None]:
    with closing(results):
        for batches in results:
            yield from drained(batches)


class _WindowDataset(torch.utils.data.Dataset[list[Any]]):
    """What a worker holds. Its index is a window, and its item that window's batches."""

    def __init__(self, stage: ReadStage) -> None:
        self._stage = stage

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._stage)

    def __getitem__(self, window: Window) -> list[Any]:
        try:
            return self._reader.batches(window)[0]
        except ShardifyError as error:
            return [Failure(error)]  # torch would rebuild the error from its text.
