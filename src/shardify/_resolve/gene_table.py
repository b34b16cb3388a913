"""A list of genes, and the rule by which the genes of one list are found in another."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from shardify._resolve.gene_ids import evident_kinds, is_stable, organisms_of
from shardify._schema.genes import strip_version
from shardify._schema.lazy import cached_property

MISSING, AMBIGUOUS = -1, -2


@dataclass(frozen=True)
class GeneTable:
    """Object arrays of text, empty where unknown, with an entry for each gene.

    Attributes:
        ids: Without versions.
        kinds: What a feature is, such as `Antibody Capture`, if it is no gene.
        stable: bool. The id is one of Ensembl's.
    """

    ids: np.ndarray
    symbols: np.ndarray
    organisms: np.ndarray
    kinds: np.ndarray
    stable: np.ndarray

    @classmethod
    def of(
        cls,
        ids: np.ndarray,
        symbols: np.ndarray | None = None,
        organisms: np.ndarray | None = None,
        kinds: np.ndarray | None = None,
    ) -> "GeneTable":
        """Complete what is stated with what the ids tell. A name that is no id is a symbol."""
        ids = strip_version(ids)
        stable = is_stable(ids)
        symbols, organisms, kinds = (
            np.full(len(ids), "", object) if given is None else given.copy()
            for given in (symbols, organisms, kinds)
        )
        named = np.flatnonzero(~stable)
        bare, untyped = named[symbols[named] == ""], named[kinds[named] == ""]
        symbols[bare], kinds[untyped] = ids[bare], evident_kinds(ids[untyped])
        told = organisms_of(ids)
        np.copyto(organisms, told, where=stable & (told != ""))
        organisms[kinds != ""] = ""
        return cls(ids, symbols, organisms, kinds, stable)

    @classmethod
    def of_var(cls, var: pd.DataFrame) -> "GeneTable":
        """The genes of a stored `var`."""
        ids = var.index.to_numpy(object)
        unknown = np.full(len(var), "", object)
        symbols, organisms = (
            texts(var[c]) if c in var else unknown for c in ("symbol", "organism")
        )
        kinds = np.where(var["is_gene"].to_numpy(bool), unknown, "other")
        return cls(ids, symbols, organisms, kinds, is_stable(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray) -> "GeneTable":
        if rows.dtype != bool and np.array_equal(rows, np.arange(len(self))):
            return self
        return GeneTable(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "GeneTable") -> "GeneTable":
        if not len(self):
            return other
        names = [field.name for field in fields(self)]
        return GeneTable(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    @cached_property
    def is_gene(self) -> np.ndarray:
        return self.kinds == ""

    def typed_like(self, features: "GeneTable") -> "GeneTable":
        """This list, in which a name that the inputs give only to an antibody, say, is one."""
        others, genes = features[~features.is_gene], features[features.is_gene]
        kinds = dict(zip([*others.symbols, *others.ids], [*others.kinds] * 2, strict=True))
        names = pd.Series(self.ids, dtype=object)
        typed = texts(names.map(kinds).mask(names.isin(genes.ids) | names.isin(genes.symbols)))
        return replace(self, kinds=np.where(self.is_gene, typed, self.kinds))

    def find(self, genes: "GeneTable", organism: str) -> np.ndarray:
        """Our row for each of an organism's genes, or `MISSING` or `AMBIGUOUS`.

        Ids decide. Symbols are tried only where one side has no stable id, since two stable ids
        are two genes, and never across organisms or between a gene and an antibody.
        """
        found = np.full(len(genes), MISSING)
        if not len(self):
            return found
        akin = (self.organisms == organism) | (self.organisms == "") | (not organism)
        for is_gene in (True, False):
            ours, theirs = self.is_gene == is_gene, genes.is_gene == is_gene
            for wanted, names, among, keys in (
                (theirs, genes.ids, ours & (akin | self.stable), self.ids),
                (theirs & ~genes.stable, genes.symbols, ours & akin, self.symbols),
                (theirs & genes.stable, genes.symbols, ours & akin & ~self.stable, self.symbols),
            ):
                rows = np.flatnonzero(wanted & (found == MISSING))
                free = np.ones(len(self), bool)
                free[found[found >= 0]] = False
                found[rows] = look_up(names[rows], keys, among & free)
        return found


def look_up(names: np.ndarray, keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each name, the one row in the mask `among` with that key, `MISSING` or `AMBIGUOUS`."""
    if not len(names):
        return np.empty(0, np.int64)
    rows = np.flatnonzero(among & (keys != ""))
    codes, distinct = pd.factorize(keys[rows])
    answers = np.full(len(distinct) + 1, MISSING)
    answers[codes] = np.where(np.bincount(codes)[codes] > 1, AMBIGUOUS, rows)
    return answers[pd.Index(distinct, dtype=object).get_indexer(pd.Index(names, dtype=object))]


def texts(values: pd.Series | pd.Index | np.ndarray) -> np.ndarray:
    """An object array of text, empty where a value is missing."""
    array = np.asarray(values, dtype=object)
    if pd.api.types.infer_dtype(array, skipna=False) == "string":
        return array
    return np.where(pd.isna(array), "", np.array([str(value) for value in array], object))


def or_missing(words: np.ndarray) -> np.ndarray:
    """The inverse of `texts`."""
    return np.where(words != "", words, np.array(None))
