"""One pass over the inputs' genes that keeps only what is distinct.

A *feature* is a distinct id as inputs write it, and a *layout* a distinct list of features. So
2,000 files cost at most four bytes a column each, and their text is held once.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._resolve.gene_ids import (
    commonest,
    is_stable,
    organism_name,
    organisms_of,
    stated_kinds,
)
from shardify._resolve.gene_table import GeneTable, look_up, texts
from shardify._resolve.var_columns import OwnColumns
from shardify._schema.errors import InputError
from shardify._schema.fields import MATRIX
from shardify._schema.genes import strip_version
from shardify._schema.lazy import cached_property
from shardify._sources.base import Source

MOST_FEATURES = 10_000_000
_SAMPLE = 500


class Input(NamedTuple):
    """A source's position in `Census.layouts`, and what it said of its matrix."""

    layout: int
    values: str
    matrix: str


@dataclass
class Layout:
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
    """The features of all inputs of one organism that mostly have stable ids, or that do not."""

    keys: pd.Index = field(default_factory=lambda: pd.Index([], dtype=object))
    features: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))


class Census:
    def __init__(self) -> None:
        self.layouts: list[Layout] = []
        self.inputs: list[Input | None] = []
        self.families: dict[tuple[str, bool], Family] = {}
        self.columns = OwnColumns()
        self._places: dict[tuple[object, ...], int] = {}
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
        ids = texts(genes.ids)
        if (blank := ids == "").any():
            ids = np.where(blank, texts(genes.var.index), ids)
        kinds = stated_kinds(genes.var)
        stated = organism_name(organism or genes.organism or "")
        told, by_ids = _judge(ids if kinds is None else ids[kinds == ""])
        organism = told or stated
        family = self.families.setdefault((organism, by_ids), Family())
        features = self._number(family, ids, kinds, organism, source.name)
        if genes.symbols is not None:
            rows = np.flatnonzero(~self._named[features])[::-1]
            symbols = texts(np.asarray(genes.symbols)[rows])
            self._symbols[features[rows]] = symbols
            self._named[features[rows]] = symbols != ""
        self.columns.add(genes.var, features, len(self._symbols))

        by_field = {MATRIX: features}
        for name in (f.name for f in source.fields() if f.kind == "sparse"):
            own = genes.columns.get(name)
            by_field[name] = features if own is None else _among(texts(own), ids, features)
        digests = [(name, hashlib.sha1(f.tobytes()).digest()) for name, f in by_field.items()]
        place = self._places.setdefault((organism, by_ids, *digests), len(self.layouts))
        if place == len(self.layouts):
            self.layouts.append(Layout(by_field, organism))
        self.layouts[place].stated |= bool(stated)
        self.layouts[place].sources.append(source.name)
        self.inputs.append(Input(place, genes.values, genes.matrix))

    @cached_property
    def features(self) -> GeneTable:
        """Every feature, in the order first seen. No input may be added after this is read."""
        ids, organisms, kinds = map(np.concatenate, (self._ids, self._organisms, self._kinds))
        return GeneTable.of(ids, self._symbols, organisms, kinds)

    def _number(
        self, family: Family, ids: np.ndarray, kinds: np.ndarray | None, organism: str, name: str
    ) -> np.ndarray:
        # The antibody CD4 is not the gene CD4.
        keys = ids if kinds is None else np.where(kinds != "", kinds + "\t" + ids, ids)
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
            self._ids.append(ids[firsts])
            self._kinds.append(blank if kinds is None else kinds[firsts])
            self._organisms.append(np.full(len(firsts), organism, object))
            self._symbols = np.concatenate([self._symbols, blank])
            self._named = np.concatenate([self._named, np.zeros(len(blank), bool)])
        return family.features[places]


def _judge(ids: np.ndarray) -> tuple[str, bool]:
    """From a sample of an input's ids: the one organism that they tell, and if most are stable."""
    sample = strip_version(ids[:: len(ids) // _SAMPLE + 1])
    stable = sample[is_stable(sample)]
    told = organisms_of(stable)
    organism = commonest(told)
    alone = np.count_nonzero(told == organism) >= 0.9 * len(told)
    return organism if alone else "", 2 * len(stable) > len(sample)


def _among(own: np.ndarray, ids: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The features of a layer whose columns are not those of the main matrix."""
    rows = look_up(own, ids, ~pd.Index(ids).duplicated())
    return np.append(features, np.int32(-1))[rows]
