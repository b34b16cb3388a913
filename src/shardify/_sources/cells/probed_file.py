"""Sparing a collection of many h5ad files the work that would be repeated for each.

For a small file, opening it and reading its var cost far more than its cells do. So files with the
same genes share one var table, and a file remembers the small answers that planning asks for.
Neither changes a result: a `ProbedFile` answers as a `CellFile` would, and is saved as one.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._schema.fields import Field
from shardify._sources.base import Genes
from shardify._sources.cells.containers import RAW, Container
from shardify._sources.cells.formats.h5ad import H5adFile
from shardify._sources.cells.matrices import Matrix, ScatteredMatrix
from shardify._sources.cells.source import CellFile, CellSource
from shardify._sources.hdf5.lookahead import Probed, stamp_of

T = TypeVar("T")

_KEPT_GENE_SETS = 8
_SMALL_FILE_CELLS = 5_000
_CELLS_READ_EARLY = 500_000
"""The obs of small files is read during the survey, until it has this many cells in all."""


class SharedReads:
    """What the files of one conversion share. Only the thread that plans it uses this.

    Attributes:
        held: The container of the file that is being held open, by its path.
        cells_read_early: The cells of the files for which `read_early` has kept something.
    """

    def __init__(self) -> None:
        self.held: dict[str, Container] = {}
        self.cells_read_early = 0
        self._by_digest: dict[str, dict[Hashable, Any]] = {}

    def get(self, digest: str, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, or its result for a recent file whose genes have the same digest."""
        results = self._by_digest[digest] = self._by_digest.pop(digest, {})
        if len(self._by_digest) > _KEPT_GENE_SETS:
            del self._by_digest[next(iter(self._by_digest))]
        if key not in results:
            results[key] = compute()
        return results[key]


@dataclass(frozen=True, kw_only=True)
class ProbedFile(CellFile):
    """An h5ad file whose genes have a digest. Once it changes on disk, everything is read anew."""

    probed: Probed = field(compare=False, repr=False)
    shared: SharedReads = field(compare=False, repr=False)

    def container(self, stack: ExitStack) -> Container:
        return self.shared.held.get(self.path) or _ProbedH5ad(self, stack)

    def fields(self) -> Sequence[Field]:
        return remembered(self, CellFile.fields)

    def obs_blocks(self) -> Iterator[pd.DataFrame]:
        obs = take_early(self, CellFile.obs)
        return super().obs_blocks() if obs is None else iter([obs])

    def nbytes(self) -> int:
        return remembered(self, CellFile.nbytes)

    def preparations(self, memory: int) -> int:
        return super().preparations(memory) if remembered(self, _is_scattered) else 0

    def genes(self) -> Genes | None:
        return by_genes(self, replace(self, title="", path=""), super().genes)

    def linked_files(self) -> list[str]:
        # The probe gives no digest for a file with links to others.
        return [] if self.is_unchanged() else super().linked_files()

    def is_unchanged(self) -> bool:
        return stamp_of(self.path) == self.probed.stamp

    @cached_property
    def answers(self) -> dict[Callable[[Any], Any], Any]:
        """The results that `remembered` and `read_early` keep."""
        return {}


class _ProbedH5ad(H5adFile):
    def __init__(self, source: ProbedFile, stack: ExitStack) -> None:
        super().__init__(Path(source.path), stack)
        self._source = source
        self._matrices: dict[str, Matrix] = {}
        self._keys: list[str] = []
        self._cell_names: pd.Index | None = None

    def obs(self, key: str) -> pd.DataFrame:
        obs = super().obs(key)
        self._cell_names = obs.index
        return obs

    def cell_names(self, key: str) -> pd.Index:
        return super().cell_names(key) if self._cell_names is None else self._cell_names

    def matrices(self) -> list[str]:
        self._keys = self._keys or super().matrices()
        return list(self._keys)

    def matrix(self, key: str) -> Matrix:
        if key not in self._matrices:
            self._matrices[key] = super().matrix(key)
        return self._matrices[key]

    def var(self, key: str) -> pd.DataFrame:
        return by_genes(self._source, ("var", key == RAW), lambda: H5adFile.var(self, key))


def remembered(source: CellSource, ask: Callable[[Any], T]) -> T:
    """`ask(source)`, which a `ProbedFile` computes only once. The result must be small."""
    if not (isinstance(source, ProbedFile) and source.is_unchanged()):
        return ask(source)
    if ask not in source.answers:
        source.answers[ask] = ask(source)
    return source.answers[ask]


def by_genes(source: CellSource, key: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, which must depend only on `key` and on the source's var tables and organism."""
    if isinstance(source, ProbedFile) and source.is_unchanged():
        return source.shared.get(source.probed.genes, key, compute)
    return compute()


@contextmanager
def held_open(source: CellSource) -> Iterator[None]:
    """Inside the block, a `ProbedFile` is opened only once."""
    if not isinstance(source, ProbedFile):
        yield
        return
    with source.open() as source.shared.held[source.path]:
        try:
            yield
        finally:
            source.shared.held.clear()


def remember(source: CellSource, *questions: Callable[[Any], Any]) -> None:
    """While a `ProbedFile` is held open, cache each `question(source)` and what planning needs."""
    if isinstance(source, ProbedFile):
        # An error is raised again when the answer is needed.
        with suppress(InputError):
            for ask in (CellFile.fields, CellFile.nbytes, _is_scattered, *questions):
                remembered(source, ask)


def read_early(source: CellSource, *questions: Callable[[Any], Any]) -> None:
    """While a small `ProbedFile` is held open, cache its obs and each `question(source)`.

    These results are large, so they are kept only until `take_early` hands them over.
    """
    if not isinstance(source, ProbedFile):
        return
    cells = _count_cells(source)
    # The tables of a file of a few cells take about as much memory as 200 cells do.
    total = source.shared.cells_read_early + max(cells, 200)
    if cells <= _SMALL_FILE_CELLS and total <= _CELLS_READ_EARLY:
        source.shared.cells_read_early = total
        with suppress(InputError):
            for ask in (CellFile.obs, *questions):
                remembered(source, ask)


def take_early(source: CellSource, ask: Callable[[Any], T]) -> T | None:
    """Hand over an answer of `read_early`, and forget it. None if there is none."""
    if isinstance(source, ProbedFile) and source.is_unchanged():
        return source.answers.pop(ask, None)
    return None


def _count_cells(source: CellSource) -> int:
    with source.open() as container:
        return container.matrix(source.matrix).shape[0]


def _is_scattered(source: CellSource) -> bool:
    with source.open() as container:
        matrices = source.sparse_matrices(container).values()
        return any(isinstance(matrix, ScatteredMatrix) for matrix in matrices)
