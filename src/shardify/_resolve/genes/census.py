"""One pass over the inputs' genes that keeps only what is distinct.

A *feature* is a distinct name as inputs write it, with its stable id, and a *layout* a distinct
list of features. So 2,000 files cost at most four bytes a column each, and their text is held once.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.lazy import cached_property
from shardify._resolve.genes.ids import (
    are_numbers,
    commonest,
    evident_kinds,
    is_stable,
    organism_name,
    organisms_of,
    stated_kinds,
)
from shardify._resolve.genes.table import GeneTable, look_up, texts
from shardify._resolve.genes.var_columns import OwnColumns
from shardify._schema.fields import MATRIX
from shardify._schema.genes import stable_ids, stable_ids_in, strip_version
from shardify._sources.base import Genes, Source

MOST_FEATURES = 10_000_000
_SAMPLE = 500

NAMED_BY_IDS, WITH_IDS, WITHOUT_IDS, NUMBERED = range(4)
"""Most of an input's names are stable ids, come with one, are other text, or are numbers."""


class InputGenes(NamedTuple):
    """A source's position in `Census.layouts`, and what it said of its matrix."""

    layout: int
    values: str
    matrix: str


@dataclass
class SharedColumns:
    """The columns that some inputs share.

    Attributes:
        features: For each sparse field, the int32 feature in each column, or -1.
        organism: As stated or as the ids tell, else empty.
        stated: An input names its organism.
        sources: The inputs' names.
    """

    features: dict[str, np.ndarray]
    organism: str
    stated: bool = False
    sources: list[str] = field(default_factory=list)


@dataclass
class Family:
    """The features of all inputs of one organism that give stable ids in the same way."""

    keys: pd.Index = field(default_factory=lambda: pd.Index([], dtype=object))
    features: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))


class Census:
    """The features of all inputs.

    Attributes:
        id_column: The var column that `--gene-ids` names.
        synonyms: Each symbol that a later input gives to a feature that has another, and the
            feature.
    """

    def __init__(self, id_column: str | None = None) -> None:
        self.id_column = id_column
        self.layouts: list[SharedColumns] = []
        self.inputs: list[InputGenes | None] = []
        self.families: dict[tuple[str, int], Family] = {}
        self.synonyms: dict[tuple[str, int], None] = {}
        self.columns = OwnColumns()
        self._places: dict[tuple[object, ...], int] = {}
        self._lacking: list[str] = []
        self._other_columns: dict[str, None] = {}
        self._names: list[np.ndarray] = []
        self._ids: list[np.ndarray] = []
        self._kinds: list[np.ndarray] = []
        self._organisms: list[np.ndarray] = []
        self._symbols = np.empty(0, object)
        self._named = np.empty(0, bool)

    def add(self, source: Source, organism: str | None) -> None:
        genes = source.genes()
        if genes is None:
            self.inputs.append(None)
            return
        names = texts(genes.ids)
        if (blank := names == "").any():
            names = np.where(blank, texts(genes.var.index), names)
        kinds = stated_kinds(genes.var)
        is_gene = np.ones(len(names), bool) if kinds is None else kinds == ""
        ids = self._stable_ids(genes, names, is_gene, source.name)
        stated = organism_name(organism or genes.organism or "")
        told, style = _judge(names[is_gene], ids[is_gene])
        organism = told or stated
        family = self.families.setdefault((organism, style), Family())
        keys = _keys(names, ids, kinds, genes.symbols)
        features = self._number(family, keys, (names, ids, kinds), organism, source.name)
        if genes.symbols is not None:
            symbols = texts(genes.symbols)
            rows = np.flatnonzero(~self._named[features])[::-1]
            self._symbols[features[rows]] = symbols[rows]
            self._named[features[rows]] = symbols[rows] != ""
            rows = np.flatnonzero((self._symbols[features] != symbols) & (ids != ""))
            self.synonyms |= dict.fromkeys(zip(symbols[rows], features[rows].tolist(), strict=True))
        self.columns.add(genes.var, features, len(self._symbols))

        by_field = {MATRIX: features}
        for name in (f.name for f in source.fields() if f.kind == "sparse"):
            own = genes.columns.get(name)
            by_field[name] = features if own is None else _among(texts(own), genes, names, features)
        digests = [(name, hashlib.sha1(f.tobytes()).digest()) for name, f in by_field.items()]
        place = self._places.setdefault((organism, style, *digests), len(self.layouts))
        if place == len(self.layouts):
            self.layouts.append(SharedColumns(by_field, organism))
        self.layouts[place].stated |= bool(stated)
        self.layouts[place].sources.append(source.name)
        self.inputs.append(InputGenes(place, genes.values, genes.matrix))

    def check_id_column(self, *, required: bool) -> None:
        """Say which inputs lack the column of `--gene-ids`. If all do, it may be misspelt."""
        if self.id_column is None or not self._lacking:
            return
        verb = "has" if len(self._lacking) == 1 else "have"
        message = f"{listing(self._lacking, 3)} {verb} no var column {self.id_column!r}"
        if required and len(self._lacking) == self.n_inputs:
            raise InputError(f"{message}. {suggest(self.id_column, self._other_columns)}")
        note(f"{message}, so the genes there are named as they would be without --gene-ids.")

    @property
    def n_inputs(self) -> int:
        """How many inputs have genes."""
        return sum(len(layout.sources) for layout in self.layouts)

    @cached_property
    def features(self) -> GeneTable:
        """Every feature, in the order first seen. No input may be added after this is read."""
        columns = self._names, self._organisms, self._kinds, self._ids
        names, organisms, kinds, ids = map(np.concatenate, columns)
        return GeneTable.of(names, self._symbols, organisms, kinds, ids)

    def _stable_ids(
        self, genes: Genes, names: np.ndarray, is_gene: np.ndarray, source: str
    ) -> np.ndarray:
        """No other column overrules the one that the user named."""
        if self.id_column is not None:
            if self.id_column in (*genes.var.columns, genes.var.index.name):
                return stable_ids(names)
            self._lacking.append(source)
            self._other_columns |= dict.fromkeys(map(str, genes.var.columns))
        return stable_ids_in(genes.var, names, is_gene & (evident_kinds(names) == ""))

    def _number(
        self,
        family: Family,
        keys: np.ndarray,
        columns: tuple[np.ndarray, np.ndarray, np.ndarray | None],
        organism: str,
        name: str,
    ) -> np.ndarray:
        names, ids, kinds = columns
        if len(keys) and np.array_equal(keys, family.keys):
            return family.features
        places = np.full(len(keys), -1)
        if len(family.keys):
            places = family.keys.get_indexer(pd.Index(keys, dtype=object))
        new = np.flatnonzero(places < 0)
        if len(new) or not self._ids:
            codes, distinct = pd.factorize(keys[new])
            count = len(self._symbols) + len(distinct)
            if count > MOST_FEATURES:
                raise InputError(
                    f"With {name} the inputs have {count:,} distinct features, and the limit is "
                    f"{MOST_FEATURES:,}. Give them a common set of features first."
                )
            firsts = new[np.unique(codes, return_index=True)[1]]
            places[new] = len(family.keys) + codes
            family.keys = pd.Index(np.concatenate([family.keys, distinct]), dtype=object)
            numbers = np.arange(len(self._symbols), count, dtype=np.int32)
            family.features = np.concatenate([family.features, numbers])
            blank = np.full(len(firsts), "", object)
            self._names.append(names[firsts])
            self._ids.append(ids[firsts])
            self._kinds.append(blank if kinds is None else kinds[firsts])
            self._organisms.append(np.full(len(firsts), organism, object))
            self._symbols = np.concatenate([self._symbols, blank])
            self._named = np.concatenate([self._named, np.zeros(len(blank), bool)])
        return family.features[places]


def _keys(
    names: np.ndarray, ids: np.ndarray, kinds: np.ndarray | None, symbols: np.ndarray | None
) -> np.ndarray:
    """What makes a feature distinct.

    The antibody CD4 is not the gene CD4. Nor is one name one gene if it comes with two ids, or if
    it is a number that comes with two symbols.
    """
    keys = names.copy() if kinds is None else np.where(kinds != "", kinds + "\t" + names, names)
    rows = np.flatnonzero((ids != "") & (ids != names))
    keys[rows] += "\n" + ids[rows]
    if symbols is not None:
        rows = np.flatnonzero(are_numbers(names))
        keys[rows] += "\n" + texts(np.asarray(symbols)[rows])
    return keys


def _judge(names: np.ndarray, ids: np.ndarray) -> tuple[str, int]:
    """From a sample of an input's genes: the one organism that names tell, and where ids are."""
    step = len(names) // _SAMPLE + 1
    names, ids = strip_version(names[::step]), ids[::step]
    told = organisms_of(names[is_stable(names)])
    organism = commonest(told)
    if np.count_nonzero(told == organism) < 0.9 * len(told):
        organism = ""
    if 2 * len(told) > len(names):
        return organism, NAMED_BY_IDS
    if 2 * np.count_nonzero(ids != "") > len(ids):
        return organism, WITH_IDS
    return organism, NUMBERED if 2 * are_numbers(names).sum() > len(names) else WITHOUT_IDS


def _among(own: np.ndarray, genes: Genes, names: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The features of a layer whose columns are not those of the main matrix."""
    rows = look_up(own, names, ~pd.Index(names).duplicated())
    if genes.symbols is not None:
        lost = rows < 0
        rows[lost] = look_up(own[lost], texts(genes.symbols), np.ones(len(names), bool))
    return np.append(features, np.int32(-1))[np.maximum(rows, -1)]
