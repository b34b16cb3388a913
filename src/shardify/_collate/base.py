"""The contract between the loader and collators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from shardify._schema.classes import ClassName
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema


@dataclass(frozen=True)
class ShardSetInfo:
    """What a collator learns once, when the loader is built.

    Attributes:
        fields: Those to deliver.
        classes: What `Samples.labels` points into.
        values: `counts` or `other`. None where there is no sparse field.
        n_genes: Columns of the stored sparse rows.
        genes: int64 stored columns to deliver, in the order wanted. None for all of them.
        panels: bool, panels by stored columns: the genes that each kind of input measured.
        schema: Gives `var` and encoders. It reads tables: call it only if needed.
        statistics: Gives the genes' statistics, computing them if they are not stored.
    """

    fields: tuple[Field, ...]
    classes: tuple[ClassName, ...]
    values: str | None
    n_genes: int
    genes: np.ndarray | None
    panels: np.ndarray
    schema: Callable[[], "Schema"]
    statistics: Callable[[], "pd.DataFrame"]


class Samples(Protocol):
    """A batch or a few, decoded on demand. `Arrays` and `Blobs` point into reused memory."""

    def __len__(self) -> int: ...

    @property
    def labels(self) -> np.ndarray:
        """int64 class of each sample, or -1."""

    def seeds(self) -> np.ndarray:
        """uint64 for each sample, from the seed, the epoch and the draw: the only randomness."""

    def totals(self) -> np.ndarray:
        """float64 recorded total of each cell. Only for a `Collation` that `needs_totals`."""

    def panels(self) -> np.ndarray:
        """int64 row of `ShardSetInfo.panels` for each sample."""

    def obs(self, column: str) -> np.ndarray:
        """Values, or int64 codes, of a column that the `Collation` names in `needs_obs`."""

    def sparse(self, field: str) -> SparseRows:
        """All stored columns, sorted and distinct: int32, int32 and float32, from `empty`."""

    def arrays(self, field: str) -> Arrays: ...

    def blobs(self, field: str) -> Blobs: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Uninitialised memory for output, recycled once nothing refers to it."""


@dataclass(frozen=True)
class Collation:
    """A collator bound to a shard set.

    Attributes:
        collate: Gives the batch's entries for the fields: arrays, `SparseRows`, or lists. The
            loader adds `label`, `index` and `obs`, and makes tensors. Threads call it at once.
        row_bytes: About what a sample takes in a batch, beyond its decoded size. Given only where
            every entry is rows that each depend on one sample alone, in shape too. The loader may
            then collate several batches as one, and cut them apart.
    """

    collate: Callable[[Samples], dict[str, Any]]
    needs_totals: bool = False
    needs_obs: tuple[str, ...] = ()
    row_bytes: int | None = None


class Collator(ABC):
    """A small picklable description of a batch, with a `repr` that is the same in every run."""

    @abstractmethod
    def bind(self, context: ShardSetInfo) -> Collation:
        """Check that the data suits this collator, and precompute what its kernels need."""
