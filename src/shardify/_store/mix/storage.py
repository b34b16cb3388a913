"""The storage of a mix, which passes each read on to the storage of one of its shard sets.

A path starts with the number of its set: `1:train/a.tar` is the file `train/a.tar` of set 1.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import DamageError
from shardify._store.storage import SET_SEPARATOR, Collect, File, Ranges, Storage, T, Visit


def mixed_path(number: int, path: str) -> str:
    return f"{number}{SET_SEPARATOR}{path}"


def _split(path: str) -> tuple[int, str]:
    number, _, own_path = path.partition(SET_SEPARATOR)
    return int(number), own_path


class _OwnFiles(Sequence[File]):
    """A mix's files, by their paths inside their sets. A read uses few of what may be thousands."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        file = self.files[index]
        return file._replace(path=_split(file.path)[1])


class MixedStorage(Storage):
    """The files of several storages. The ranges of a read must be in the order of the sets."""

    def __init__(self, members: Sequence[Storage]) -> None:
        self._members = tuple(members)
        self.gap = max(member.gap for member in members)
        self._longest_files = _OwnFiles(())

    def url(self, path: str = "") -> str:
        if not path:
            return " + ".join(member.url() for member in self._members)
        number, own_path = _split(path)
        return self._members[number].url(own_path)

    def read_manifest(self) -> bytes:
        raise NotImplementedError("a mix has no manifest of its own")

    def fetch(self, ranges: Ranges) -> Collect:
        own = self._own_ranges(ranges)
        started = [
            (first, stop, member.fetch(own.sliced(slice(first, stop))))
            for member, first, stop in self._by_member(ranges, 0, len(ranges.sizes))
        ]

        def collect(start: int, stop: int, out: np.ndarray) -> None:
            for first, last, collect_own in started:
                low, high = max(start, first), min(stop, last)
                if low < high:
                    collect_own(low - first, high - first, out[ranges.sizes[start:low].sum() :])

        return collect

    def visit_descriptors(self, ranges: Ranges, start: int, stop: int, visit: Visit) -> None:
        own = self._own_ranges(ranges)
        for member, first, last in self._by_member(ranges, start, stop):
            member.visit_descriptors(own, first, last, visit)

    def fresh(self) -> "MixedStorage":
        return MixedStorage([member.fresh() for member in self._members])

    def close(self) -> None:
        for member in self._members:
            member.close()

    def local_path(self, path: str) -> Path | None:
        number, own_path = _split(path)
        return self._members[number].local_path(own_path)

    def retry_on_damage(self, read_and_check: Callable[[], T]) -> T:
        # Ask one storage of each kind, so that the number of tries does not grow with the sets.
        for member in {type(member): member for member in self._members}.values():
            read_and_check = partial(member.retry_on_damage, read_and_check)
        return read_and_check()

    def damaged(self, path: str, cause: str) -> DamageError:
        number, own_path = _split(path)
        return self._members[number].damaged(own_path, cause)

    def _by_member(
        self, ranges: Ranges, start: int, stop: int
    ) -> Iterator[tuple[Storage, int, int]]:
        """Divide the ranges `start:stop` by set. Yield each set's storage, start and stop."""

        def set_of(file: int) -> int:
            return _split(ranges.files[file].path)[0]

        while start < stop:
            number = set_of(ranges.which[start])
            end = bisect_left(ranges.which, number + 1, start, stop, key=set_of)
            yield self._members[number], start, end
            start = end

    def _own_ranges(self, ranges: Ranges) -> Ranges:
        # A storage is faster if it gets the same list each time, so keep that of all tars.
        (files, *arrays), own = ranges, self._longest_files
        if files is not own.files:
            own = _OwnFiles(files)
            if len(own) >= len(self._longest_files):
                self._longest_files = own
        return Ranges(own, *arrays)
