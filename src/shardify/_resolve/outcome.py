"""The values that pass between the resolver and the writer.

The writer supplies `Existing` and `Measures`, and receives the others.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.lazy import cached_property
from shardify._schema.classes import ClassName
from shardify._schema.schema import Schema
from shardify._tables.block_table import BlockTable
from shardify._tables.kinds import Held

DROPPED = -1
"""In place of a split, for a row that a filter has dropped."""

GENE, MITOCHONDRIAL = 1, 2
"""Bits of `ColumnMap.flags`."""


@dataclass(frozen=True)
class ColumnMap:
    """Where the columns of one source's sparse field go.

    Attributes:
        targets: int32 column in the vocabulary, or -1 to drop the column. Columns with the
            same target are summed.
        flags: uint8. Only columns with `GENE` count towards a cell's total and number of genes,
            whether they are dropped or not.
    """

    targets: np.ndarray
    flags: np.ndarray

    @cached_property
    def keeps_columns(self) -> bool:
        """Whether every column keeps its number."""
        return bool((self.targets == np.arange(len(self.targets))).all())

    @cached_property
    def all_alike(self) -> bool:
        """Whether every column is a gene, and none is flagged as mitochondrial."""
        return bool((self.flags == GENE).all())


@dataclass(frozen=True)
class Measures:
    """What the encode pass measured. It is on disk, and is read one block of input rows at a time.

    Attributes:
        read: Gives an array with these fields, which are zero for rows that were not read.
            `total`: float64 sum over the genes, before any gene is dropped.
            `genes`: int32 number of genes that are not zero, also before any is dropped.
            `mito`: float64 mitochondrial part of `total`, if `--max-mito` is given.
            `content`: uint64 hash of the stored sample, or 0 where it is empty.
        values: For each source, `counts` or `other`, now that every value has been seen.
        scratch: A folder for temporary files.
    """

    read: Callable[[slice], np.ndarray]
    values: tuple[str, ...]
    scratch: Path


@dataclass(frozen=True)
class Assignment:
    """The class and the split of every input row, counted through all sources in order.

    Attributes:
        labels: int32 index into `classes`, or -1.
        splits: int8 index into `SPLITS`, or `DROPPED`.
        classes: All classes of the shard set, starting with those that it already had.
        dropped: How many samples each filter dropped, by the option's name.
        seen: With `--combination-separator`, the column `_seen`.
    """

    labels: np.ndarray
    splits: np.ndarray
    classes: tuple[ClassName, ...]
    dropped: dict[str, int]
    seen: np.ndarray | None = None

    def kept(self, rows: slice = slice(None)) -> np.ndarray:
        return self.splits[rows] != DROPPED

    @cached_property
    def size(self) -> int:
        """The number of kept rows."""
        return int(np.count_nonzero(self.kept()))

    def kept_by_source(self, sizes: Sequence[int]) -> list[int]:
        """Count the kept rows of each source, given all sources' `sizes`."""
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [int(np.count_nonzero(self.kept(slice(*span)))) for span in spans]


@dataclass(frozen=True)
class Outcome:
    """Everything that a part records besides its samples.

    Attributes:
        obs: Every input row, kept or not, with the columns that shardify adds.
        schema: The schema of the whole shard set, once this part is in it.
        panels: bool, with a row for each distinct panel and a column for each gene.
        source_panels: For each source, its row of `panels`.
        findings: JSON-compatible, for the manifest, such as summed genes and ontology releases.
    """

    assignment: Assignment
    obs: BlockTable
    schema: Schema
    panels: np.ndarray
    source_panels: tuple[int, ...]
    findings: dict[str, Any]


@dataclass(frozen=True)
class Existing:
    """The shard set that a conversion appends to.

    Attributes:
        source_names: The values of its `_source`.
        counts: Its samples, with a row for each class code from -1 on and a column for each split.
        groups: The distinct rows of `_split` and of the columns that group the splits, as text.
        rolled_up: The class that `--roll-up` gave each label that it moved.
        renames: The new name of each label that its last `--rename-labels` table was applied to,
            including the labels that kept their name.
        file_digests: By path, a hash of each file that its last part's options name.
        obs_tables: By column and path, a function that reads what it holds of an `--obs-table`.
        gene_map: The old and the new ids of its last `--gene-map`.
        earlier_moves: If its labels were renamed or rolled up in several conversions, where all
            but the last put each label. Otherwise None.
        earlier_gene_maps: The ids of the maps that were applied before `gene_map`.
        table_aliases: By column and path, the names that an `--obs-table`'s columns have now.
        control_values: The values that its `--train-where` made no members of combinations.
        where: Its last part's `--where`.
        texts_of: Reads an obs column's distinct values as sorted text. None if it lacks the column.
        kinds_of: Reads the kinds of value that it has in some obs columns.
    """

    schema: Schema
    source_names: frozenset[str]
    counts: np.ndarray
    groups: pd.DataFrame
    rolled_up: dict[str, str]
    renames: dict[str, str] = field(default_factory=dict)
    file_digests: dict[str, str] = field(default_factory=dict)
    obs_tables: Mapping[tuple[str, str], Callable[[], pd.DataFrame]] = field(default_factory=dict)
    gene_map: list[list[str]] = field(default_factory=list)
    earlier_moves: dict[str, str] | None = None
    earlier_gene_maps: Sequence[list[list[str]]] = ()
    table_aliases: Mapping[tuple[str, str], Mapping[str, str]] = field(default_factory=dict)
    control_values: list[str] = field(default_factory=list)
    where: str | None = None
    texts_of: Callable[[str], tuple[str, ...] | None] = lambda column: None
    kinds_of: Callable[[Sequence[str]], Iterable[Held]] = lambda columns: ()
