"""`Source`: what the conversion asks of every input, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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

- A sparse field is `SparseRows` over the source's own genes. Indices may be unsorted or repeated.
- An array field is one array stacked along a first axis, or `Arrays`, or a list of arrays.
- A bytes field is a list of `bytes`, or of `(extension, bytes)` if it has several extensions.

In a list, None is a sample without the field.
"""

Block = Mapping[str, Column | Any]
"""Consecutive samples, by field name. A field that none of them has may be left out.

`Any` admits the SciPy matrices of a user's source, which `cells/user_source.py` converts.
"""


@public
@dataclass(frozen=True)
class Workspace:
    """What a task may use while it reads.

    Attributes:
        memory: Bytes that reading may hold at once, the block being yielded included.
        scratch: A folder for this source alone, shared by all its tasks. It may not exist yet.
        wanted: A bool for each row from `start` to `stop` of this `read`, or None if all are
            wanted. The other rows have been dropped already, and what is yielded for them is
            discarded, so a source may yield empty rows instead of reading them.
    """

    memory: int
    scratch: Path
    wanted: np.ndarray | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Genes:
    """The genes that are the columns of a source's sparse fields.

    Attributes:
        var: The input's own var table, unchanged.
        ids: Each gene's id, as the input writes it.
        symbols: Each gene's symbol, if the input has them.
        organism: As the input's `uns` states it, if it does.
        values: `counts` (whole, not negative) or `other`, judged from a sample of the matrix.
        matrix: Which matrix was taken, such as `raw.X`.
        columns: The gene ids of each sparse field whose columns are not `ids`.
        measured: A bool for each gene, if the input lists some that it did not measure.
    """

    var: pd.DataFrame
    ids: np.ndarray
    symbols: np.ndarray | None
    organism: str | None
    values: str
    matrix: str
    columns: Mapping[str, np.ndarray]
    measured: np.ndarray | None = None


@public
class Source(ABC):
    """The reader of one input: samples, each with some fields and a row of `obs`.

    A subclass defines `name`, `fields`, `obs` and `read`, and for cells also `genes`. Several
    threads call `read` at once, and a cluster pickles the source, so it should hold no open file.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What `obs["_source"]` and messages call this input."""

    @abstractmethod
    def fields(self) -> Sequence[Field]:
        """The parts of a sample. Cells have a sparse field named `x`."""

    @abstractmethod
    def obs(self) -> pd.DataFrame:
        """A row for each sample, indexed by the sample's name."""

    @abstractmethod
    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        """Yield samples `start` to `stop` in order, in blocks of at most `workspace.memory` bytes.

        A block is a dict by field name. An array field is a stacked array or a list of arrays, a
        bytes field is a list, and a sparse field is a SciPy or NumPy matrix of cells by genes.
        """

    def obs_blocks(self) -> Iterator[pd.DataFrame]:
        """`obs()` as one or more frames of consecutive rows. A conversion reads it this way.

        Override it if the whole table would take too much memory.
        """
        yield self.obs()

    def default_label(self) -> tuple[str, ...]:
        """The obs columns that give the class when the user names none."""
        return ()

    def default_split(self) -> str | None:
        """The obs column that gives the split when the user asks for none."""
        return None

    def genes(self) -> pd.DataFrame | Genes | None:
        """For cells, a `var` table: a row for each column of the sparse fields, indexed by gene.

        shardify's own sources return `Genes`, and so does every source that `discover` gives.
        """
        return None

    def files(self) -> Sequence[Path]:
        """The files or folders that it reads.

        A conversion refuses to remove or replace them, and stops if one changes while it runs.
        """
        return ()

    def nbytes(self) -> int:
        """Roughly the size of all samples in memory, at 8 bytes for each sparse value."""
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
