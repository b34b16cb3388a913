"""`StoredInput`: the samples that one original input gave to a shard set, as a source again.

A shard set opens as one source for each input that it was made from. So `_source`, the panels and
options such as `--genes intersection` mean what they meant in the first conversion. What those
sources have in common, such as the classes and the genes, is their `Origin`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._core.lazy import cached_property
from shardify._schema.columns import SparseRows
from shardify._schema.fields import MATRIX, Field, graph_field_names
from shardify._schema.schema import Schema
from shardify._sources.base import Genes, Source
from shardify._store.manifest import InputRecord
from shardify._tables.frames import merge_frames

GraphBlock = tuple[np.ndarray, SparseRows]
"""The rows of some cells, and their neighbours' rows with the weights."""


class StoredGenes(Genes):
    """Genes whose `var` is that of a shard set, with the columns that shardify adds."""


class Origin(ABC):
    """All that a shard set holds besides its samples and their obs.

    Attributes:
        name: What messages call it.
        inputs: The inputs that have samples, in the order of their rows.
        provenance: That of each part, the oldest first.
        has_training_only: Whether every sample is in the training split.
        sample_bytes: The mean size of a decoded sample.
        has_totals: Whether `_total_counts` and `_n_genes` in obs can be trusted.
    """

    name: str
    fields: Sequence[Field]
    inputs: Sequence[InputRecord]
    provenance: Sequence[dict[str, Any]]
    encoding: str
    has_training_only: bool
    sample_bytes: int
    has_totals = True
    _paused: tuple[int, tuple[str, ...] | None, pd.DataFrame, Iterator[pd.DataFrame]] | None = None
    """The next row of `obs_blocks`, its columns, the rest of its block, and the later blocks."""

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def panel(self, number: int) -> np.ndarray:
        """Return a bool for each gene: whether the input with this number measured it."""

    @abstractmethod
    def read_obs(self, start: int, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
        """Yield obs from row `start` on: some `columns`, or else all and the samples' names."""

    @abstractmethod
    def graph_blocks(self, key: str, wanted: np.ndarray, memory: int) -> Iterator[GraphBlock]:
        """Yield the graph of `--obsp KEY`, in any order, for the `wanted` rows that have it."""

    def edited_labels(self, column: str) -> np.ndarray:
        """Return a bool for each row: whether its class comes from `column`, and not `_label`."""
        return np.zeros(self.edges[-1], bool)

    @cached_property
    def edges(self) -> np.ndarray:
        """The first row of each input, and then the number of rows."""
        return np.cumsum([0, *(record.samples for record in self.inputs)])

    @property
    def graphs(self) -> list[str]:
        """The keys of the graphs that `--obsp` stored."""
        keys = (key for part in self.provenance for key in part["options"].get("obsp", ()))
        return list(dict.fromkeys(keys))

    def graph_fields(self, key: str) -> list[Field]:
        """Return the field of the neighbours' rows, and that of their weights."""
        by_name = {field.name: field for field in self.fields}
        return [by_name[name] for name in graph_field_names(key)]

    def fields_without_graphs(self) -> list[Field]:
        graphs = [field for key in self.graphs for field in self.graph_fields(key)]
        return [field for field in self.fields if field not in graphs]

    @property
    def findings(self) -> list[dict[str, Any]]:
        return [part["findings"] for part in self.provenance]

    def obs_blocks(self, rows: slice, columns: tuple[str, ...] | None) -> Iterator[pd.DataFrame]:
        """Yield some rows of `read_obs`.

        The inputs ask one after another, and may be thousands. So a call carries on with the
        reading that the call for the rows before it has left unfinished.
        """
        paused, self._paused, left = self._paused, None, rows.stop - rows.start
        if paused and paused[:2] == (rows.start, columns):
            _, _, block, blocks = paused
        else:
            block, blocks = pd.DataFrame(), self.read_obs(rows.start, columns)
        while left:
            block = block if len(block) else next(blocks)
            own, block = block.iloc[:left], block.iloc[left:]
            left -= len(own)
            yield own
        if rows.stop < self.edges[-1]:
            self._paused = rows.stop, columns, block, blocks

    def genes(self, number: int) -> Genes | None:
        """Return an input's genes. Inputs with one panel share one object, which saves work."""
        var, values = self.schema.var, self.schema.values
        if var is None or values is None:
            return None
        panel = self.panel(number)
        if (bits := np.packbits(panel).tobytes()) not in self._genes_by_panel:
            ids, symbols = var.index.to_numpy(object), var["symbol"].to_numpy(object)
            genes = StoredGenes(var, ids, symbols, None, values, MATRIX, {}, panel)
            self._genes_by_panel[bits] = genes
        return self._genes_by_panel[bits]

    @cached_property
    def _genes_by_panel(self) -> dict[bytes, Genes]:
        return {}


@dataclass(frozen=True, kw_only=True)
class StoredInput(Source):
    """The input with this `number` among those of the origin at `path`.

    Its obs has the columns that shardify added, except for `_source`. The sources of one origin
    are always converted together and in order, so that their rows follow each other.
    """

    path: str
    number: int

    @property
    @abstractmethod
    def origin(self) -> Origin: ...

    @property
    def record(self) -> InputRecord:
        return self.origin.inputs[self.number]

    @property
    def rows(self) -> slice:
        """Its rows among those of the origin."""
        return slice(*self.origin.edges[self.number : self.number + 2].tolist())

    @property
    def name(self) -> str:
        return self.record.name

    def fields(self) -> Sequence[Field]:
        # Stems are chosen again, since another shard set may use one for another field.
        return [replace(field, stem="") for field in self.origin.fields]

    def obs(self) -> pd.DataFrame:
        return merge_frames(self.obs_blocks())

    def obs_blocks(self) -> Iterator[pd.DataFrame]:
        for block in self.origin.obs_blocks(self.rows, None):
            yield block.drop(columns="_source")

    def default_split(self) -> str | None:
        return None if self.origin.has_training_only else "_split"

    def genes(self) -> Genes | None:
        return self.origin.genes(self.number)

    def nbytes(self) -> int:
        return self.origin.sample_bytes * self.record.samples


def review(sources: Sequence[Source]) -> None:
    """Warn if two shard sets hold the same input, and say which statistics are lost."""
    holders: dict[str, Origin] = {}
    repeats = []
    for origin in origins_of(sources):
        if origin.schema.statistics is not None:
            note(f"The gene statistics of {origin.name} are not kept. Run `shardify stats` again.")
        for record in origin.inputs:
            # A digest has two hashes: of the input's samples, and of its files.
            hashes = filter(None, record.digest.split("-"))
            if others := [
                h for one in hashes if (h := holders.setdefault(one, origin)) is not origin
            ]:
                repeats.append((record.name, others[0].name, origin.name))
    if repeats:
        names, (_, first, second) = [name for name, _, _ in repeats], repeats[0]
        warn(
            f"Both {first} and {second} were made from {listing(names, 3)}. Samples that both have "
            "kept will be stored twice."
        )


def origins_of(sources: Iterable[Source]) -> list[Origin]:
    """Return the origin of each shard set or exported file among the sources, in order."""
    return [s.origin for s in sources if isinstance(s, StoredInput) and not s.number]
