"""A list of genes, and the rule by which the genes of one list are found in another."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from shardify._core.lazy import cached_property
from shardify._resolve.genes.ids import evident_kinds, is_stable, organisms_of
from shardify._schema.genes import stable_ids, stored_ids, strip_version, true_genes

MISSING, AMBIGUOUS = -1, -2


@dataclass(frozen=True)
class GeneTable:
    """Object arrays of text, empty where unknown, with an entry for each gene.

    Attributes:
        names: What `var` is indexed by: the input's own ids or symbols, without versions.
        ids: The stable id, from the name or from a column, or else the name.
        kinds: What a feature is, such as `Antibody Capture`, if it is no gene.
        stable: bool. The id is a stable one, such as Ensembl's.
    """

    names: np.ndarray
    ids: np.ndarray
    symbols: np.ndarray
    organisms: np.ndarray
    kinds: np.ndarray
    stable: np.ndarray

    @classmethod
    def of(
        cls,
        names: np.ndarray,
        symbols: np.ndarray | None = None,
        organisms: np.ndarray | None = None,
        kinds: np.ndarray | None = None,
        ids: np.ndarray | None = None,
    ) -> "GeneTable":
        """Complete what is stated with what the names tell. A name that is no id is a symbol.

        Args:
            ids: The stable ids, empty where there is none. By default, those in the names.
        """
        names = strip_version(names)
        ids = stable_ids(names) if ids is None else ids
        stable, named_by_id = ids != "", is_stable(names)
        symbols, organisms, kinds = (
            np.full(len(names), "", object) if given is None else given.copy()
            for given in (symbols, organisms, kinds)
        )
        bare, untyped = ~named_by_id & (symbols == ""), ~stable & (kinds == "")
        symbols[bare], kinds[untyped] = names[bare], evident_kinds(names[untyped])
        told = organisms_of(names)
        np.copyto(organisms, told, where=named_by_id & (told != ""))
        organisms[kinds != ""] = ""
        return cls(names, np.where(stable, ids, names), symbols, organisms, kinds, stable)

    @classmethod
    def of_var(cls, var: pd.DataFrame) -> "GeneTable":
        """The genes of a stored `var`."""
        names, ids = var.index.to_numpy(object), stored_ids(var)
        unknown = np.full(len(var), "", object)
        symbols, organisms = (
            texts(var[c]) if c in var else unknown for c in ("symbol", "organism")
        )
        kinds = np.where(true_genes(var), unknown, "other")
        return cls(names, np.where(ids != "", ids, names), symbols, organisms, kinds, ids != "")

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

    def may_be_of(self, organism: str) -> np.ndarray:
        """Which genes are not known to be of another organism, as stated or else by their ids."""
        known = np.where(self.organisms != "", self.organisms, organisms_of(self.ids))
        return (known == organism) | (known == "") | (not organism)

    def typed_like(self, features: "GeneTable") -> "GeneTable":
        """This list, in which a name that the inputs give only to an antibody, say, is one.

        If the inputs have no genes, a name that they lack is not taken for a gene either.
        """
        others, genes = features[~features.is_gene], features[features.is_gene]
        kinds = dict(zip([*others.symbols, *others.names], [*others.kinds] * 2, strict=True))
        names = pd.Series(self.names, dtype=object)
        typed = texts(names.map(kinds).mask(names.isin(genes.names) | names.isin(genes.symbols)))
        if not len(genes):
            typed = np.where((typed == "") & ~self.stable, "other", typed)
        return replace(self, kinds=np.where(self.is_gene, typed, self.kinds))

    def find(self, genes: "GeneTable", organism: str) -> np.ndarray:
        """Our row for each of an organism's genes, or `MISSING` or `AMBIGUOUS`.

        Stable ids decide. Names and then symbols are tried only where one side has no stable id,
        since two stable ids are two genes, and never across organisms or between a gene and an
        antibody.
        """
        found = np.full(len(genes), MISSING)
        if not len(self):
            return found
        akin = self.may_be_of(organism)
        for is_gene in (True, False):
            ours, theirs = self.is_gene == is_gene, genes.is_gene == is_gene
            rows = np.flatnonzero(theirs & genes.stable)
            found[rows] = self._by_id(genes[rows], ours & self.stable)
            for wanted, names, among, keys in (
                (~genes.stable, genes.names, akin, self.names),
                (genes.stable, genes.names, akin & ~self.stable, self.names),
                (~genes.stable, genes.symbols, akin, self.symbols),
                (genes.stable, genes.symbols, akin & ~self.stable, self.symbols),
            ):
                rows = np.flatnonzero(theirs & wanted & (found == MISSING))
                free = np.ones(len(self), bool)
                free[found[found >= 0]] = False
                found[rows] = look_up(names[rows], keys, ours & among & free)
        return found

    def _by_id(self, genes: "GeneTable", among: np.ndarray) -> np.ndarray:
        """Where several of our rows have one id, the name or the symbol chooses between them."""
        found = look_up(genes.ids, self.ids, among)
        for theirs, ours in ((genes.names, self.names), (genes.symbols, self.symbols)):
            if len(rows := np.flatnonzero(found == AMBIGUOUS)):
                hits = look_up(genes.ids[rows] + "\t" + theirs[rows], self.ids + "\t" + ours, among)
                found[rows] = np.where(hits >= 0, hits, AMBIGUOUS)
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
