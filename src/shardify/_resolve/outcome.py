"""The values that pass between the resolver and the writer.

The writer supplies `Existing` and `Measures`, and receives the others.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.lazy import cached_property
from shardify._schema.classes import ClassName
from shardify._schema.schema import Schema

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
    """What the encode pass measured for each input row. Zeros for rows that were not read.

    Attributes:
        total: float64 sum over the genes, before any gene is dropped.
        genes: int32 number of genes that are not zero, also before any is dropped.
        mito: float64 mitochondrial part of `total`, if `--max-mito` is given.
        digest: uint64 hash of the stored sample, or 0 where it is empty.
        values: For each source, `counts` or `other`, now that every value has been seen.
    """

    total: np.ndarray
    genes: np.ndarray
    mito: np.ndarray
    digest: np.ndarray
    values: tuple[str, ...]


@dataclass(frozen=True)
class Assignment:
    """The samples that are kept, and the class and split of each.

    Attributes:
        rows: int64 input rows, ascending, counted through all sources in order.
        labels: int32 index into `classes` for each of `rows`, or -1.
        splits: int8 index into `SPLITS` for each of `rows`.
        keys: A random uint64 for each of `rows`. A class is stored in the order of its keys.
        classes: All classes of the shard set, starting with those that it already had.
        dropped: How many samples each filter dropped, by the option's name.
    """

    rows: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    keys: np.ndarray
    classes: tuple[ClassName, ...]
    dropped: dict[str, int]


@dataclass(frozen=True)
class Outcome:
    """Everything that a part records besides its samples.

    Attributes:
        obs: A row for each of `assignment.rows`, with the columns that shardify adds.
        schema: The schema of the whole shard set, once this part is in it.
        panels: bool, with a row for each distinct panel and a column for each gene.
        source_panels: For each source, its row of `panels`.
        findings: JSON-compatible, for the manifest, such as summed genes and ontology releases.
    """

    assignment: Assignment
    obs: pd.DataFrame
    schema: Schema
    panels: np.ndarray
    source_panels: tuple[int, ...]
    findings: dict[str, Any]


@dataclass(frozen=True)
class Existing:
    """The shard set that a conversion appends to.

    Attributes:
        obs: Its `_source`, `_split` and `_label`, and the columns that group the splits.
        rolled_up: The class that `--roll-up` gave each label that it moved.
        renames: The new name of each label that its last `--rename-labels` table was applied to,
            including the labels that kept their name.
        file_digests: By path, a hash of each file that its last part's options name.
        obs_tables: By column and path, a function that reads what it holds of an `--obs-table`.
        gene_map: The old and the new ids of its last `--gene-map`.
    """

    schema: Schema
    obs: pd.DataFrame
    rolled_up: dict[str, str]
    renames: dict[str, str] = field(default_factory=dict)
    file_digests: dict[str, str] = field(default_factory=dict)
    obs_tables: Mapping[tuple[str, str], Callable[[], pd.DataFrame]] = field(default_factory=dict)
    gene_map: list[list[str]] = field(default_factory=list)
