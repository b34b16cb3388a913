"""Drawing from a user's batch sampler ahead of the training loop, and saving its progress.

The sampler runs ahead of the batches that the loop has been given, so its own state is too late to
resume from. Each batch therefore travels with the `SamplerProgress` just after it was drawn, and
that becomes the loader's progress when the batch is delivered.
"""

import copy
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from shardify._core.errors import InputError, warn
from shardify._core.units import by_number, counted
from shardify._loading.rows.reader import checked_rows
from shardify._sampling.state import START_AFRESH, Cursor, checked_epoch, is_count
from shardify._store.shard_set import ShardSet

_KIND = "batch_sampler 1"
"""Tells these states from a plan's, and gives their version."""


@dataclass(frozen=True)
class SamplerProgress:
    """How far an epoch has come.

    Attributes:
        steps: The batches so far.
        finished: Whether the sampler has no batch after them.
        rank: The rank that drew them.
        crc: A checksum of their rows. It shows whether a sampler without a state repeats itself.
        sampler: The sampler's own state after them, or None if it has no `state_dict`.
    """

    epoch: int = 0
    steps: int = 0
    finished: bool = False
    rank: int = 0
    crc: int = 0
    sampler: Any = None

    def after(self, rows: np.ndarray, sampler: Any) -> "SamplerProgress":
        crc = zlib.crc32(rows.data, self.crc)
        return SamplerProgress(self.epoch, self.steps + 1, False, self.rank, crc, sampler)


class SamplerCursor:
    """Decides where each iteration over the sampler starts, as a `Cursor` does for a plan.

    Args:
        by_row: The cursor of any loader over the same shards and genes. It checks a state's shards.

    Attributes:
        progress: That of the last batch delivered.
        undelivered: That of each batch that the latest iteration has drawn and not delivered.
    """

    def __init__(self, sampler: Any, shards: ShardSet, by_row: Cursor) -> None:
        if isinstance(sampler, str | bytes | Mapping) or not isinstance(sampler, Iterable):
            raise InputError(
                f"batch_sampler is an iterable of lists of rows, not {sampler!r:.100}."
            )
        self.sampler: Any = sampler
        self.shards, self._by_row, self.progress = shards, by_row, SamplerProgress()
        self.undelivered: deque[SamplerProgress] = deque()
        self._has_begun = False
        self._has_state = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
        # torch's BatchSampler has no `set_epoch`, but the DistributedSampler inside it does.
        inner = getattr(sampler, "sampler", None)
        self._with_epoch: Any = sampler if hasattr(sampler, "set_epoch") else inner
        # Whether the next iteration starts at `progress`, rather than in the following epoch.
        self._continues = True
        # Whether the sampler has been told of `progress`, and whether that was by a loaded state.
        self._is_set = self._is_loaded = False
        # Whether `set_epoch` named the loaded state's epoch. If so, stay in it even if it is over.
        self._stay_in_epoch = False
        # Whether the sampler has drawn beyond `progress`, or was given a finished epoch's state.
        self._is_ahead = self._loaded_at_end = False

    def set_epoch(self, epoch: int) -> None:
        epoch = checked_epoch(epoch)
        if self._is_loaded and epoch == self.progress.epoch:
            self._stay_in_epoch = True
            return
        self._set(SamplerProgress(epoch))

    def state_dict(self) -> dict[str, Any]:
        # Between epochs the sampler's present state is right, and has the user's latest changes.
        own = copy.deepcopy(self.progress.sampler) if self._is_ahead else self.sampler_state()
        return {"kind": _KIND, **self._by_row.shards_state(), **vars(self.progress), "sampler": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        progress = _parse(state)
        self._by_row.check_shards(state)
        if (progress.sampler is not None) != self._has_state:
            raise InputError(
                f"This state was saved from a sampler {'without' if self._has_state else 'with'} "
                f"a state of its own, unlike this {type(self.sampler).__name__}. {START_AFRESH}"
            )
        self._set(progress)
        if self._has_state:
            self.sampler.load_state_dict(copy.deepcopy(progress.sampler))
        self._is_loaded, self._loaded_at_end = True, self._has_state and progress.finished

    def sampler_state(self) -> Any:
        return copy.deepcopy(self.sampler.state_dict()) if self._has_state else None

    def begin(self, rank: int) -> tuple[SamplerProgress, Iterator[Any]]:
        """Start an iteration. Return its progress so far, and the sampler's batches from there."""
        if self.progress.finished and self._stay_in_epoch:
            self._stay_in_epoch = False
            return self.progress, iter(())
        is_reused = self._has_begun and isinstance(self.sampler, Iterator) and not self._is_loaded
        if self.progress.finished or not self._is_set:
            self._set(SamplerProgress(self._next_epoch()))
        start = self.progress = replace(self.progress, sampler=self.sampler_state())
        self._is_set = self._is_loaded = self._stay_in_epoch = False
        self._is_ahead = self._has_begun = True
        batches = self._iterator_again() if is_reused else iter(self.sampler)
        self.undelivered = deque()
        if start.steps and not self._has_state:
            start = self._skip(batches, start, rank)
        if self._loaded_at_end:
            self._loaded_at_end, batches = False, self._or_again(batches)
        return replace(start, rank=rank), batches

    def reach(self, progress: SamplerProgress) -> None:
        """Record that the batch with this progress has been delivered."""
        self.progress, self._continues, self._is_ahead = progress, False, not progress.finished

    def _set(self, progress: SamplerProgress) -> None:
        self._tell_epoch(progress.epoch)
        self.progress, self._continues, self._is_set = progress, True, True
        self._is_loaded = self._stay_in_epoch = self._is_ahead = False

    def _tell_epoch(self, epoch: int) -> None:
        if hasattr(self._with_epoch, "set_epoch"):
            self._with_epoch.set_epoch(epoch)

    def _next_epoch(self) -> int:
        """Return the following epoch, unless the user has set another on the sampler itself."""
        epoch, own = self.progress.epoch, getattr(self._with_epoch, "epoch", -1)
        if is_count(own) and own != epoch:
            return int(own)
        return epoch + (self.progress.finished or not self._continues)

    def _iterator_again(self) -> Iterator[Any]:
        """Return the batches of an iterator that has been used before. Few can start anew."""
        batches, kind = iter(self.sampler), type(self.sampler).__name__
        remedy = "Pass a list, or an object whose __iter__ starts anew."
        if not (first := list(islice(batches, 1))):
            raise InputError(
                f"batch_sampler is a {kind}, which gives its batches only once, and has none "
                f"left. {remedy}"
            )
        if (lost := len(self.undelivered)) and isinstance(self.sampler, Generator):
            warn(
                f"batch_sampler is a {kind}, and goes on without the {lost:,} "
                f"{by_number(lost, 'batch', 'batches')} that the last loop had drawn ahead when it "
                f"was left. {remedy}"
            )
        return chain(first, batches)

    def _or_again(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Start the sampler again if it only finishes the epoch at whose end it was saved."""
        if first := list(islice(batches, 1)):
            return chain(first, batches)
        self._tell_epoch(self.progress.epoch)
        return iter(self.sampler)

    def _skip(self, batches: Iterator[Any], saved: SamplerProgress, rank: int) -> SamplerProgress:
        """Pass over the batches that were delivered before the state was saved."""
        progress = SamplerProgress(saved.epoch)
        for rows in islice(batches, saved.steps):
            progress = progress.after(self.checked(rows, progress), None)
        if progress.steps < saved.steps or (rank == saved.rank and progress.crc != saved.crc):
            warn(
                f"This state was saved after {counted(saved.steps, 'step')} of epoch "
                f"{saved.epoch}, and the sampler now begins that epoch with other rows. So the "
                "rest of it may repeat or miss samples. To resume exactly, seed the sampler by "
                "set_epoch, or give it state_dict and load_state_dict."
            )
        return progress

    def checked(self, rows: Any, before: SamplerProgress) -> np.ndarray:
        return checked_rows(rows, self.shards, f"Batch {before.steps:,} of batch_sampler")


class SamplerIteration:
    """One pass over the sampler. Its methods run on the training loop's thread.

    So the sampler needs no locks, and may use global random generators and collectives.
    """

    def __init__(self, cursor: SamplerCursor, rank: int) -> None:
        self._cursor = cursor
        self.start, self._batches = cursor.begin(rank)
        self._undelivered = cursor.undelivered
        self._error: Exception | None = None

    def draw(self) -> Iterator[np.ndarray]:
        """Yield each batch's rows. An error ends them, and is kept for `finish` to raise."""
        cursor, progress = self._cursor, self.start
        try:
            for batch in self._batches:
                rows = cursor.checked(batch, progress)
                progress = progress.after(rows, cursor.sampler_state())
                self._undelivered.append(progress)
                yield rows
        except Exception as error:
            self._error = error
            return
        # The loader always draws ahead, so the last batch, if there is one, is still undelivered.
        if self._undelivered:
            self._undelivered[-1] = replace(progress, finished=True)
        else:
            cursor.reach(replace(progress, finished=True))

    def deliver(self) -> None:
        """Record that the loop is being given the next batch."""
        self._cursor.reach(self._undelivered.popleft())

    def finish(self) -> None:
        """Raise the sampler's error, if any, now that the batches before it are delivered."""
        if self._error:
            raise self._error


def _parse(state: Mapping[str, Any]) -> SamplerProgress:
    if not isinstance(state, Mapping) or state.get("kind") != _KIND:
        raise InputError(
            f"This is not the state of a loader with batch_sampler=: {state!r:.200}. A sampler's "
            "own state goes to the sampler's load_state_dict."
        )
    names = [field.name for field in fields(SamplerProgress)]
    for name in names:
        value = state.get(name)
        checks = {"sampler": name in state, "finished": type(value) is bool}
        if not checks.get(name, is_count(value)):
            raise InputError(f"This state is damaged: its {name!r} is {value!r}. {START_AFRESH}")
    return SamplerProgress(**{name: state[name] for name in names})
