"""The catalog of a mix. Its manifest is made up, and lists the parts of all its shard sets.

Rows and positions count through the sets, as they do through the parts of one. The stored samples
keep their own set's rows, neighbours, class codes and columns, which are translated when read.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shardify._schema.fields import graph_field_names
from shardify._store.catalog import Catalog, ObsChanges
from shardify._store.codec.column_maps import ColumnMaps, SampleMaps
from shardify._store.manifest import Manifest, Part, Shard, StoredFile
from shardify._store.mix.storage import MixedStorage, mixed_path

if TYPE_CHECKING:
    from shardify._schema.schema import Schema

SHARD_SET = "_shard_set"
"""The obs column that holds each row's place in the list of shard sets."""


class MixedCatalog(Catalog):
    """Several shard sets as one, or one in the genes and codes of `like`. A member may be a mix.

    Args:
        common: The fields, classes and genes in which the members load.
        labels: For each member, the new code of each class code, and last that of -1.
        columns: For each member, the new column of each gene or -1. Empty without genes.
        source_names: For each member, the new name of each value of `obs["_source"]`.
        shares: The name of each set and its share of every batch, if shares are given.
        is_list: Whether the members were given as a list or a mapping, even of only one.
    """

    def __init__(
        self,
        members: Sequence[Catalog],
        common: "Schema",
        labels: Sequence[np.ndarray],
        columns: Sequence[np.ndarray],
        source_names: Sequence[Mapping[str, str]],
        like: "Schema | None",
        shares: tuple[tuple[str, float], ...] | None,
        is_list: bool,
    ) -> None:
        self.members, self.common, self.like, self.shares = tuple(members), common, like, shares
        self._labels, self._columns, self._is_list = labels, columns, is_list
        self.source_names = source_names
        parts = [self._part(n, part) for n, m in enumerate(members) for part in m.manifest.parts]
        tars = [self._shard(n, tar) for n, m in enumerate(members) for tar in m.manifest.shardlist]
        described = common.fields, common.label, common.classes, common.values
        manifest = Manifest(*described, tuple(parts), tuple(tars))
        super().__init__(MixedStorage([member.storage for member in members]), manifest)
        self.width = 0 if common.var is None else len(common.var)
        options = (part.provenance.get("options", {}) for part in parts)
        graphs = (key for own in options for key in own.get("obsp", ()))
        self.row_fields = frozenset(graph_field_names(key)[0] for key in graphs)
        self._member_edges = np.cumsum([0, *map(len, members)])

        # The sets that are stored on disk, which are the members unless some of those are mixes.
        self._stored_sizes: list[int] = []
        self._stored_columns: list[np.ndarray] = []
        for number, member in enumerate(members):
            mix = member if isinstance(member, MixedCatalog) else None
            self._stored_sizes += mix._stored_sizes if mix else [len(member)]
            if columns:
                inner = mix._stored_columns if mix else [np.arange(member.width)]
                self._stored_columns += [np.append(columns[number], -1)[own] for own in inner]
        self._stored_edges = np.cumsum([0, *self._stored_sizes])
        self._maps = ColumnMaps.of(self._stored_columns) if columns else None

    def with_only(self, genes: np.ndarray) -> "MixedCatalog":
        """Return a copy that drops all other columns as it maps a row, which saves later work."""
        kept, narrowed = np.full(self.width + 1, -1), copy.copy(self)
        kept[genes] = genes
        narrowed._maps = ColumnMaps.of([kept[own] for own in self._stored_columns])
        return narrowed

    def sets(self) -> tuple[Catalog, ...]:
        return self.members if self._is_list else self.members[0].sets()

    def row_offsets(self, positions: np.ndarray) -> np.ndarray:
        return self._stored_edges[self._stored_edges.searchsorted(positions, "right") - 1]

    def column_maps(self, positions: np.ndarray) -> SampleMaps | None:
        numbers = self._stored_edges.searchsorted(positions, "right") - 1
        return None if self._maps is None else SampleMaps(self._maps, numbers)

    def obs_changes(self, part: int) -> ObsChanges:
        number = int(self._member_edges.searchsorted(self.part_edges[part], "right")) - 1
        before = sum(len(member.manifest.parts) for member in self.members[:number])
        inner, labels = self.members[number].obs_changes(part - before), self._labels[number]
        return ObsChanges(
            (labels if inner.labels is None else labels[inner.labels]).astype(np.int32),
            {SHARD_SET: number} if self._is_list else inner.constants,
            (*inner.source_names, self.source_names[number]),
        )

    def read_panels(self) -> np.ndarray:
        tables = [np.zeros((0, self.width), bool)]
        for member, columns in zip(self.members, self._columns, strict=False):
            table = np.zeros((len(member.panels), self.width + 1), bool)
            for row, measured in zip(table, member.panels, strict=True):
                row[columns[measured]] = True  # Dropped genes go to the extra, last column.
            tables.append(table[:, :-1])
        return np.concatenate(tables)

    def _part(self, number: int, part: Part) -> Part:
        # States name parts by id. With this suffix, a state fits only the same list of sets.
        suffix = f" (set {number} of {len(self.members)})" if len(self.members) > 1 else ""
        return replace(
            part,
            id=part.id + suffix,
            runs=part.runs | {"label": self._labels[number][part.runs["label"]].tolist()},
            files={name: _in_set(number, file) for name, file in part.files.items()},
        )

    def _shard(self, number: int, shard: Shard) -> Shard:
        label = None if shard.label is None else int(self._labels[number][shard.label])
        return replace(shard, url=mixed_path(number, shard.url), label=label)


def _in_set(number: int, file: StoredFile) -> StoredFile:
    return replace(file, url=mixed_path(number, file.url))
