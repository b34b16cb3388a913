"""The contract between the loader and a collator, and checks that collators share.

The loader calls `Collator.bind` once, with a `ShardSetInfo`, and gets a `Collation`. Its threads
then call the collation's `collate` with the `Samples` of each batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from shardify._core.errors import InputError, listing
from shardify._schema.classes import ClassName
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field
from shardify._store.codec.encoded_rows import EncodedRows

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

T = TypeVar("T")


@dataclass(frozen=True)
class ShardSetInfo:
    """What a collator learns about the shard set when the loader is built.

    Attributes:
        fields: The fields to deliver.
        classes: The name of each class code.
        values: Whether the sparse values are `counts` or `other`. None without a sparse field.
        n_genes: The number of stored columns in a sparse row.
        genes: The stored columns to deliver, as int64 in the order wanted. None for all.
        panels: A bool matrix, `[panel, stored column]`: True where the panel measured the gene.
        schema: Returns the schema, with `var` and the encoders. It reads files.
        statistics: Returns the genes' statistics, and computes them if they are not stored.
    """

    fields: tuple[Field, ...]
    classes: tuple[ClassName, ...]
    values: str | None
    n_genes: int
    genes: np.ndarray | None
    panels: np.ndarray
    schema: Callable[[], "Schema"]
    statistics: Callable[[], "pd.DataFrame"]

    def loaded_panels(self) -> np.ndarray:
        """Return the columns of `panels` for the genes to deliver, in the batches' order."""
        return self.panels if self.genes is None else self.panels[:, self.genes]


class Samples(Protocol):
    """The samples of one batch, or of several. Each method decodes only what it is asked for.

    `Arrays` and `Blobs` point into memory that is reused, so a batch must hold copies of them.
    """

    def __len__(self) -> int: ...

    @property
    def labels(self) -> np.ndarray:
        """The int64 class code of each sample, or -1."""

    def seeds(self) -> np.ndarray:
        """Return a uint64 seed for each draw. A collator must use no other randomness."""

    def totals(self) -> np.ndarray:
        """Return each cell's recorded total as float64, if the `Collation` has `needs_totals`."""

    def panels(self) -> np.ndarray:
        """Return each sample's row of `ShardSetInfo.panels`, as int64."""

    def obs(self, column: str) -> np.ndarray:
        """Return the values, or int64 codes, of a column in the `Collation`'s `needs_obs`."""

    def sparse(self, field: str) -> SparseRows:
        """Return float32 CSR rows with sorted int32 columns, which the caller may overwrite."""

    def use_rows(self, field: str, use: Callable[[EncodedRows], T]) -> T:
        """Return `use(rows)`, whose kernel gets the rows of `sparse` one by one from `load_row`."""

    def arrays(self, field: str) -> Arrays: ...

    def blobs(self, field: str) -> Blobs: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return uninitialised memory for a batch. It is reused once nothing refers to it."""


@dataclass(frozen=True)
class Collation:
    """A collator that is bound to a shard set.

    Attributes:
        collate: Returns the batch's entries for the fields: arrays, `SparseRows` or lists. The
            loader adds `label`, `index` and `obs`, and makes tensors. Several threads call it at
            the same time.
        needs_totals: Whether `collate` calls `Samples.totals`.
        needs_obs: The columns that `collate` passes to `Samples.obs`.
        row_bytes: About how many bytes a sample takes in a batch, beyond its decoded size. Set it
            only if row `i` of every entry, and its shape, depend on sample `i` alone. The loader
            may then collate several batches in one call, and cut the result apart.
        padding: For `Sets(short="pad")`: what fills a blank sample, in entries where it is not 0.
    """

    collate: Callable[[Samples], dict[str, Any]]
    needs_totals: bool = False
    needs_obs: tuple[str, ...] = ()
    row_bytes: int | None = None
    padding: Mapping[str, float] = field(default_factory=dict)


class Collator(ABC):
    """A small picklable description of a batch, with a `repr` that is the same in every run."""

    @abstractmethod
    def bind(self, info: ShardSetInfo) -> Collation:
        """Check that the data suits this collator, and precompute what its kernels need."""


def check_count(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """Return `value` as an int, or refuse it unless it is a whole number in this range."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def check_keys(keys: Iterable[str], info: ShardSetInfo) -> None:
    """Refuse to write `keys` into a batch where a field already has one of those names."""
    if taken := sorted({loaded.name for loaded in info.fields}.intersection(keys)):
        raise InputError(
            f"The collator puts {listing(taken)} in each batch, but a field has that name too. "
            "Leave the field out with fields=, or convert it under another name."
        )
