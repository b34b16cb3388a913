"""Matrices whose values come in blocks of any size, one after another."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from shardify._sources.cells.matrices import Entries, ScatteredMatrix
from shardify._sources.read_errors import Unusable


class ChainedMatrix(ScatteredMatrix):
    """Cuts the blocks that a subclass reads to the size that is asked for."""

    sequential = True

    @abstractmethod
    def _blocks(self) -> Iterator[Entries]: ...

    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        blocks, left = self._blocks(), Entries(*np.empty((3, 0)))
        for first in range(start, stop, size):
            count, done = min(size, stop - first), 0
            out = Entries(*(np.empty(count, dtype) for dtype in (np.int32, np.int32, self.dtype)))
            while done < count:
                left = left if len(left.rows) else next(blocks)
                taken = min(count - done, len(left.rows))
                for target, source in zip(out, left, strict=True):
                    target[done : done + taken] = source[:taken]
                left, done = Entries(*(array[taken:] for array in left)), done + taken
            yield out


class SummedMatrix(ChainedMatrix):
    """The entries of several matrices. Those for one cell and gene are added up when read."""

    def __init__(self, name: str, terms: Sequence[ScatteredMatrix]) -> None:
        if len({term.shape for term in terms}) > 1:
            raise Unusable("has matrices of different shapes to add up. Copy its files again.")
        super().__init__(name, terms[0].shape, np.result_type(*(term.dtype for term in terms)))
        self._terms = terms

    def nonzeros(self) -> int:
        return sum(term.nonzeros() for term in self._terms)

    def sample(self) -> np.ndarray:
        return np.concatenate([term.sample() for term in self._terms])

    def _blocks(self) -> Iterator[Entries]:
        for term in self._terms:
            yield from term.all_entries()
