"""What the converter asks of an input."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._core.public import public
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import Field

Column = (
    SparseRows
    | np.ndarray
    | Arrays
    | Sequence[np.ndarray | None]
    | Sequence[bytes | tuple[str, bytes] | None]
)
"""One field of consecutive samples.

Sparse fields are `SparseRows` over the source's own genes, in any order and with any repeats.
Arrays are stacked along a first axis, or `Arrays`, or listed. Bytes are listed, as
`(extension, bytes)` where the field has several extensions. None is a sample without the field.
"""

Block = Mapping[str, Column]
"""Consecutive samples, by field name. A field that none of them has may be left out."""


@public
@dataclass(frozen=True)
class Workspace:
    """What a task may use while it reads.

    Attributes:
        memory: Bytes that reading may hold at once, the block being yielded included.
        scratch: A folder for this source alone, shared by all its tasks. It may not exist yet.
    """

    memory: int
    scratch: Path


@dataclass(frozen=True)
class Genes:
    """The columns of a source's sparse fields.

    Attributes:
        var: The input's own var, untouched.
        ids: One text id a column, as written in the input.
        symbols: One a column, where the input has them.
        organism: From `uns`, where it is there.
        values: `counts` (whole, not negative) or `other`, judged from a sample of the matrix.
        matrix: Which matrix was taken, such as `raw.X`.
        columns: For each other sparse field whose columns are not `ids`, its own ids.
    """

    var: pd.DataFrame
    ids: np.ndarray
    symbols: np.ndarray | None
    organism: str | None
    values: str
    matrix: str
    columns: Mapping[str, np.ndarray]


@public
class Source(ABC):
    """An input: a number of samples, each a record of fields with a row of `obs`.

    A subclass gives `name`, `fields`, `obs` and `read`. `read` is called from several threads at
    once, and on a cluster the source is pickled, so it should hold no open file.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What `obs["_source"]` and messages call this input."""

    @abstractmethod
    def fields(self) -> Sequence[Field]: ...

    @abstractmethod
    def obs(self) -> pd.DataFrame:
        """A row for each sample, indexed by the sample's name."""

    @abstractmethod
    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        """Samples `start` to `stop`, in order, in blocks that fit the workspace."""

    def default_label(self) -> tuple[str, ...]:
        """The obs columns that give the class when the user names none."""
        return ()

    def default_split(self) -> str | None:
        """The obs column that gives the split when the user asks for none."""
        return None

    def genes(self) -> Genes | None:
        """Needed by a source with sparse fields, and by no other."""
        return None

    def files(self) -> Sequence[Path]:
        """The files or folders behind it.

        A conversion refuses to remove or replace them, and stops if one changes while it runs.
        """
        return ()

    def nbytes(self) -> int:
        """Roughly what all its samples take in memory, at 8 bytes a non-zero in sparse fields."""
        return sum(path.stat().st_size for path in self.files())

    def seekable(self) -> bool:
        """Whether `read` can start anywhere cheaply. If not, one task reads the whole source."""
        return True

    def preparations(self, memory: int) -> int:
        """How many `prepare` tasks must finish before any `read`."""
        return 0

    def prepare(self, task: int, workspace: Workspace) -> None:
        """Write into the scratch folder what `read` will need. It may be run more than once."""
        raise NotImplementedError
