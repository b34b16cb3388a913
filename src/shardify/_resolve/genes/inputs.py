"""Collecting the features of all inputs, in one pass that keeps only what is distinct.

Each distinct feature (a name as the inputs write it, with its stable id) gets a number, and an
input is kept as the list of its columns' numbers. So 2,000 files cost at most four bytes a column
each, and their text is held once. Which features are the same gene is left to `matching`.
"""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.lazy import cached_property
from shardify._core.units import by_number
from shardify._resolve.genes import stored, table
from shardify._resolve.genes.table import GeneTable, are_numbers, as_texts, look_up
from shardify._schema.fields import MATRIX
from shardify._schema.genes import MAX_FEATURES, stable_ids, stable_ids_in, strip_version
from shardify._sources.base import Genes, Source
from shardify._sources.cells.source import CellSource
from shardify._sources.stored.base import StoredGenes
from shardify._tables.frames import merge_frames, with_default_text

INPUT_NAME = "_name"
"""The column of `var` that keeps an input's own var index, where that differs from ours."""

_MAX_VAR_COLUMNS = 100
"""Later inputs add no var column past this, since an atlas's files have thousands in all."""


class GeneNaming(IntEnum):
    """How an input names most of its genes, from the most reliable way to the least."""

    BY_IDS = 0  # The names are stable ids.
    WITH_IDS = 1  # A var column gives stable ids.
    WITHOUT_IDS = 2
    BY_NUMBERS = 3
    BY_MAP = 4  # Not an input's way, but the group of the features that `--gene-map` renamed.


class InputMatrix(NamedTuple):
    """An input's index in `InputFeatures.lists`, and the `values` and `matrix` of its `Genes`."""

    list_index: int
    values: str
    matrix: str


@dataclass
class FeatureList:
    """The columns of one input, or of several inputs whose columns are the same.

    Attributes:
        by_field: For each sparse field, the int32 number of the feature in each column. A layer
            has -1 for a feature that the main matrix lacks.
        organism: From the ids, or else as the input states it, or else empty.
        measured: The features of the main matrix, without those listed but not measured.
        states_organism: Whether one of the inputs states its organism.
        sources: The inputs' names.
    """

    by_field: dict[str, np.ndarray]
    organism: str
    measured: np.ndarray
    states_organism: bool = False
    sources: list[str] = field(default_factory=list)

    @property
    def features(self) -> np.ndarray:
        """The feature in each column of the main matrix."""
        return self.by_field[MATRIX]


@dataclass
class FeatureGroup:
    """The features of all inputs with one organism and one `GeneNaming`: keys, and numbers."""

    keys: pd.Index = field(default_factory=lambda: pd.Index([], dtype=object))
    features: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))


class InputFeatures:
    """The features of all inputs. `add` every input, and then read `features`.

    Attributes:
        lists: The distinct lists of columns.
        matrices: An entry for each input, which is None if the input has no genes.
        groups: By organism and naming. A feature belongs to one group.
        synonyms: Pairs of a symbol and a feature, where an input gives a feature with a stable id
            another symbol than an earlier input did.
        mapped: The features that `--gene-map` renamed.
    """

    def __init__(self, id_column: str | None) -> None:
        self.lists: list[FeatureList] = []
        self.matrices: list[InputMatrix | None] = []
        self.groups: dict[tuple[str, GeneNaming], FeatureGroup] = defaultdict(FeatureGroup)
        self.synonyms: dict[tuple[str, int], None] = {}
        self.mapped = np.empty(0, np.int64)
        self.var_columns = InputVarColumns()
        self._id_column = id_column  # The var column that --gene-ids names.
        self._without_id_column: list[str] = []
        self._other_columns: dict[str, None] = {}  # What those inputs have instead.
        self._list_indices: dict[tuple[object, ...], int] = {}
        # Inputs may share one `Genes`, which is then examined only once for each organism.
        self._examined: dict[tuple[object, ...], tuple[weakref.ref[Genes], int]] = {}
        self._symbols = np.empty(0, object)
        # The names, organisms, kinds and ids of the new features of each input.
        self._new: list[tuple[np.ndarray, ...]] = []

    def add(self, source: Source, organism: str | None) -> None:
        """Record an input's features. `organism` is the one that its obs gives, if any."""
        genes = source.genes()
        if genes is None:
            self.matrices.append(None)
            return
        # Asking a `CellSource` for its fields would open its file.
        layers = source.layers if isinstance(source, CellSource) else source.fields()
        known = self._examined.get(key := (id(genes), organism, str(layers)))
        if known is None or known[0]() is None:  # The id of a freed object may be used again.
            known = self._examined[key] = weakref.ref(genes), self._examine(source, genes, organism)
        if self._id_column not in (None, *genes.var.columns, genes.var.index.name):
            self._without_id_column.append(source.name)
            self._other_columns |= dict.fromkeys(map(str, genes.var.columns))
        self.lists[known[1]].sources.append(source.name)
        self.matrices.append(InputMatrix(known[1], genes.values, genes.matrix))

    def _examine(self, source: Source, genes: Genes, organism: str | None) -> int:
        """Number an input's features, and return the index of its columns in `lists`."""
        names = as_texts(genes.ids)
        if (blank := names == "").any():
            names = np.where(blank, as_texts(genes.var.index), names)
        var, kinds, organisms = genes.var, table.kinds_from_var(genes.var), None
        if isinstance(genes, StoredGenes):
            names, kinds, organisms = stored.names_kinds_and_organisms(var)
            var = stored.own_columns(var)
        is_gene = np.ones(len(names), bool) if kinds is None else kinds == ""
        ids = self._stable_ids(genes.var, names, is_gene)
        stated_organism = table.organism_name(organism or genes.organism or "")
        organism, naming = _organism_and_naming(names[is_gene], ids[is_gene])
        organism = group_organism = organism or stated_organism
        if organisms is not None:
            # All inputs of a shard set must get the same features, whatever their organisms.
            known = set(organisms) - {""}
            group_organism = known.pop() if len(known) == 1 else ""
            organism = table.most_common(organisms[genes.measured]) or stated_organism

        keys = _feature_keys(names, ids, kinds, genes.symbols)
        features, new = self._number(self.groups[group_organism, naming], keys, source.name)
        blanks = np.full(len(new), "", object)
        new_kinds = blanks if kinds is None else kinds[new]
        new_organisms = np.full(len(new), organism, object) if organisms is None else organisms[new]
        self._new.append((names[new], new_organisms, new_kinds, ids[new]))
        if len(new):
            self._symbols = np.concatenate([self._symbols, blanks])
        if genes.symbols is not None:
            self._add_symbols(features, as_texts(genes.symbols), ids)
        self.var_columns.add(var, features, len(self._symbols))

        by_field = {MATRIX: features}
        for name in (f.name for f in source.fields() if f.kind == "sparse"):
            by_field[name] = _layer_features(genes, name, names, features)
        measured = features if genes.measured is None else features[genes.measured]
        lists = [*by_field.items(), ("", measured)]
        digests = [(name, hashlib.sha1(numbers.tobytes()).digest()) for name, numbers in lists]
        index = self._list_indices.setdefault((organism, naming, *digests), len(self.lists))
        if index == len(self.lists):
            self.lists.append(FeatureList(by_field, organism, measured))
        self.lists[index].states_organism |= bool(stated_organism)
        return index

    @cached_property
    def features(self) -> GeneTable:
        """Every feature, by its number. No input may be added after this is read."""
        names, organisms, kinds, ids = map(np.concatenate, zip(*self._new, strict=True))
        return GeneTable.of(names, self._symbols, organisms, kinds, ids)

    def replace_features(self, features: GeneTable, mapped: np.ndarray) -> None:
        """Take the result of `--gene-map`. The `mapped` features form a group of no organism."""
        mapped = np.union1d(self.mapped, mapped)
        self.__dict__["features"], self.mapped = features, mapped
        for group in self.groups.values():
            group.features = group.features[~np.isin(group.features, mapped)]
        self.groups["", GeneNaming.BY_MAP].features = mapped

    @property
    def n_inputs(self) -> int:
        """The number of inputs that have genes."""
        return sum(len(feature_list.sources) for feature_list in self.lists)

    def check_id_column(self, *, required: bool) -> None:
        """Note which inputs lack the column of `--gene-ids`. Raise if all do and it is required."""
        if not (lacking := self._without_id_column):
            return
        verb = by_number(len(lacking), "has", "have")
        message = f"{listing(lacking, 3)} {verb} no var column {self._id_column!r}"
        if required and len(lacking) == self.n_inputs:
            raise InputError(f"{message}. {suggest(self._id_column, self._other_columns)}")
        note(f"{message}, so the genes there are named as they would be without --gene-ids.")

    def _stable_ids(self, var: pd.DataFrame, names: np.ndarray, is_gene: np.ndarray) -> np.ndarray:
        """Return each feature's stable id, or an empty text."""
        if self._id_column is not None and self._id_column in (*var.columns, var.index.name):
            # The names come from the user's column, which no other column may overrule.
            return stable_ids(names)
        return stable_ids_in(var, names, is_gene & (table.kinds_from_names(names) == ""))

    def _number(
        self, group: FeatureGroup, keys: np.ndarray, source: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's feature number, and the first column of each key that is new."""
        if np.array_equal(keys, group.keys):
            return group.features, np.empty(0, np.int64)
        places = np.full(len(keys), -1)
        if len(group.keys):
            places = group.keys.get_indexer(pd.Index(keys, dtype=object))
        new = np.flatnonzero(places < 0)
        if len(new):
            codes, distinct = pd.factorize(keys[new])
            count = len(self._symbols) + len(distinct)
            if count > MAX_FEATURES:
                raise InputError(
                    f"With {source} the inputs have {count:,} distinct features, and the limit is "
                    f"{MAX_FEATURES:,}. Give them a common set of features first."
                )
            places[new] = len(group.keys) + codes
            group.keys = pd.Index(np.concatenate([group.keys, distinct]), dtype=object)
            numbers = np.arange(len(self._symbols), count, dtype=np.int32)
            group.features = np.concatenate([group.features, numbers])
            new = new[np.unique(codes, return_index=True)[1]]
        return group.features[places], new

    def _add_symbols(self, features: np.ndarray, symbols: np.ndarray, ids: np.ndarray) -> None:
        """Keep each feature's first symbol, and record any other as a synonym."""
        rows = np.flatnonzero(self._symbols[features] == "")[::-1]  # Reversed: the first one wins.
        self._symbols[features[rows]] = symbols[rows]
        rows = np.flatnonzero((self._symbols[features] != symbols) & (ids != ""))
        self.synonyms |= dict.fromkeys(zip(symbols[rows], features[rows].tolist(), strict=True))


class InputVarColumns:
    """The inputs' own var columns. A feature's value comes from the first input that has both.

    Attributes:
        pieces: For each column, the values that each input added, indexed by feature number.
        left_out: The columns that came after `_MAX_VAR_COLUMNS` others.
        index_names: The name of each input's var index.
    """

    def __init__(self) -> None:
        self.pieces: dict[str, list[pd.Series]] = {}
        self.left_out: dict[str, None] = {}
        self.index_names: list[Hashable] = []
        self._has_value: dict[str, np.ndarray] = {}

    def add(self, var: pd.DataFrame, features: np.ndarray, n_features: int) -> None:
        """Keep an input's values for those of its features that have none yet."""
        self.index_names.append(var.index.name)
        columns = {INPUT_NAME: var.index} | {str(name): column for name, column in var.items()}
        for name, column in columns.items():
            is_full = len(self.pieces) > _MAX_VAR_COLUMNS and len(self.index_names) > 1
            if is_full and name not in self.pieces:
                self.left_out[name] = None
                continue
            has_value = self._has_value.get(name, np.empty(0, bool))
            has_value = self._has_value[name] = np.pad(has_value, (0, n_features - len(has_value)))
            rows = np.flatnonzero(~has_value[features])
            if len(rows):
                has_value[features[rows]] = True
                piece = pd.Series(column.array[rows], features[rows], column.dtype, name)
                self.pieces.setdefault(name, []).append(piece)

    def frame(self, names: Iterable[str], rows: np.ndarray, n_rows: int) -> pd.DataFrame:
        """Return these columns for `n_rows` genes. `rows` gives each feature's gene, or -1."""
        columns = {}
        for name in names:
            pieces = self.pieces[name]
            genes = rows[np.concatenate([piece.index for piece in pieces])]
            # Each gene picks its first value. The extra entry takes the writes for gene -1.
            picks = np.full(n_rows + 1, -1)
            picks[genes[::-1]] = np.arange(len(genes))[::-1]
            picks = picks[:-1]
            frames = [piece.to_frame() for piece in pieces]
            if (picks < 0).any():  # A gene with no value picks this last, empty row.
                frames.append(pd.DataFrame(index=[-1]))
            merged = frames[0] if len(frames) == 1 else with_default_text(merge_frames(frames))
            columns[name] = merged[name].iloc[picks].reset_index(drop=True)
        return pd.DataFrame(columns, index=pd.RangeIndex(n_rows))


def _feature_keys(
    names: np.ndarray, ids: np.ndarray, kinds: np.ndarray | None, symbols: np.ndarray | None
) -> np.ndarray:
    """Return a text for each column that is equal only for columns of the same feature.

    The name alone is not enough: the antibody CD4 is not the gene CD4, one name may come with two
    stable ids, and a name that is a number may come with two symbols.
    """
    keys = names.copy() if kinds is None else np.where(kinds != "", kinds + "\t" + names, names)
    rows = np.flatnonzero((ids != "") & (ids != names))
    keys[rows] += "\n" + ids[rows]
    if symbols is not None:
        rows = np.flatnonzero(are_numbers(names))
        keys[rows] += "\n" + as_texts(np.asarray(symbols)[rows])
    return keys


def _organism_and_naming(names: np.ndarray, ids: np.ndarray) -> tuple[str, GeneNaming]:
    """Judge an input by up to 500 of its genes. The organism is empty unless 90% of ids agree."""
    step = len(names) // 500 + 1
    names, ids = strip_version(names[::step]), ids[::step]
    organisms = table.organisms_of(names[table.are_stable_ids(names)])
    organism = table.most_common(organisms)
    if np.count_nonzero(organisms == organism) < 0.9 * len(organisms):
        organism = ""
    if 2 * len(organisms) > len(names):
        return organism, GeneNaming.BY_IDS
    if 2 * np.count_nonzero(ids != "") > len(ids):
        return organism, GeneNaming.WITH_IDS
    numbered = 2 * are_numbers(names).sum() > len(names)
    return organism, GeneNaming.BY_NUMBERS if numbered else GeneNaming.WITHOUT_IDS


def _layer_features(
    genes: Genes, layer: str, names: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return the feature in each column of a layer, given the main matrix's names and features."""
    if layer not in genes.columns:
        return features
    layer_names = as_texts(genes.columns[layer])
    rows = look_up(layer_names, names, ~pd.Index(names).duplicated())
    if genes.symbols is not None:
        rows[rows < 0] = look_up(layer_names[rows < 0], as_texts(genes.symbols))
    return np.append(features, np.int32(-1))[np.maximum(rows, -1)]
