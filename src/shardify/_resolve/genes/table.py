"""`GeneTable`, a list of genes as columns of text, and what a gene's name tells about it.

A *feature* is a column of a matrix: a gene, or else an antibody, a guide, a peak or a spike-in.
A *stable id* names the same gene in every file, as Ensembl's ids do and symbols do not.
"""

import re
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from shardify._core.lazy import cached_property
from shardify._schema.genes import (
    ENSEMBL,
    MISSING_TEXTS,
    are_peaks,
    arrow_texts,
    matches,
    stable_ids,
    stored_ids,
    strip_version,
    true_genes,
)

MISSING, AMBIGUOUS = -1, -2
"""What `look_up` gives instead of a row, for a name that no row has or that several have."""

# By scientific name: the NCBI taxon, the common name, and the prefix of the genes' stable ids.
_ORGANISMS = {
    "Homo sapiens": (9606, "human", "ENSG"),
    "Mus musculus": (10090, "mouse", "ENSMUSG"),
    "Rattus norvegicus": (10116, "rat", "ENSRNOG"),
    "Danio rerio": (7955, "zebrafish", "ENSDARG"),
    "Macaca mulatta": (9544, "rhesus macaque", "ENSMMUG"),
    "Macaca fascicularis": (9541, "crab-eating macaque", "ENSMFAG"),
    "Callithrix jacchus": (9483, "marmoset", "ENSCJAG"),
    "Pan troglodytes": (9598, "chimpanzee", "ENSPTRG"),
    "Gorilla gorilla": (9593, "gorilla", "ENSGGOG"),
    "Microcebus murinus": (30608, "mouse lemur", "ENSMICG"),
    "Sus scrofa": (9823, "pig", "ENSSSCG"),
    "Bos taurus": (9913, "cow", "ENSBTAG"),
    "Oryctolagus cuniculus": (9986, "rabbit", "ENSOCUG"),
    "Gallus gallus": (9031, "chicken", "ENSGALG"),
    "Xenopus tropicalis": (8364, "western clawed frog", "ENSXETG"),
    "Drosophila melanogaster": (7227, "fruit fly", "FBgn"),
    "Caenorhabditis elegans": (6239, "roundworm", "WBGene"),
}
_BY_PREFIX = {prefix: name for name, (_, _, prefix) in _ORGANISMS.items()}
_BY_SPELLING = {
    spelling.lower(): name
    for name, (taxon, common, _) in _ORGANISMS.items()
    for spelling in (name, common, f"NCBITaxon {taxon}", str(taxon))
}

# The numbers in the Ensembl ids of mitochondrial genes, for inputs that have no symbols.
_HUMAN_MITO = (
    *(198695, 198712, 198727, 198763, 198786, 198804, 198840, 198886, 198888, 198899, 198938),
    *(209082, 210049, 210077, 210082, 210100, 210107, 210112, 210117, 210127, 210135, 210140),
    *(210144, 210151, 210154, 210156, 210164, 210174, 210176, 210184, 210191, 210194, 210195),
    *(210196, 211459, 212907, 228253),
)
_MOUSE_MITO = (*range(64336, 64362), *range(64363, 64373), 65947)
_MITO_IDS = [f"ENSG{n:011}" for n in _HUMAN_MITO] + [f"ENSMUSG{n:011}" for n in _MOUSE_MITO]

# Cell Ranger puts the genome before a symbol (GRCh38_MT-ND1), and R turns dashes into dots.
_MITO = r"(?:^|_)mt[-:._][a-z]"
_RIBO = r"^rp(?:[ls][0-9]+(?:a|l|al|x|y)?[0-9]?|lp[012]|sa)$"
_HB = r"^hb(?:[abdegmqz][ae]?[0-9]?[ab]?|[ab]-[abxy][a-z]?[0-9]?)$"

_SPIKE_IN = r"^ERCC[-_.][0-9]{5}"

# anndata's concatenation appends the batch to a column's name, as in feature_types-0.
_TYPE_COLUMN = re.compile(r"(?:feature[_. ](?:types?|biotype)|modality)(?:-.+)?", re.IGNORECASE)
_OTHER_TYPES = {
    *("antibody capture", "antigen capture", "crispr guide capture", "multiplexing capture"),
    *("peaks", "protein expression", "custom", "spike-in", "adt", "hto", "atac", "protein"),
    *("antibody", "peak"),
}
_GENE_TYPES = {"gene expression", *(text.lower() for text in MISSING_TEXTS)}


@dataclass(frozen=True)
class GeneTable:
    """A list of features. Each attribute has an entry for each, and unknown text is empty.

    Attributes:
        names: What `var` is indexed by: the input's own ids or symbols, without versions.
        ids: The stable id, or the name if there is no stable id.
        kinds: Empty for a gene. For another feature its type, such as `Antibody Capture`.
        stable: bool. Whether the entry of `ids` is a stable id.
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
        """Make a table, and fill in what the names tell. A name that is no id is a symbol.

        Args:
            ids: The stable ids, empty where there is none. By default, those in the names.
        """
        names = strip_version(names)
        ids = stable_ids(names) if ids is None else ids
        stable, named_by_id = ids != "", are_stable_ids(names)
        symbols, organisms, kinds = (
            np.full(len(names), "", object) if given is None else given.copy()
            for given in (symbols, organisms, kinds)
        )
        is_symbol, untyped = ~named_by_id & (symbols == ""), ~stable & (kinds == "")
        symbols[is_symbol], kinds[untyped] = names[is_symbol], kinds_from_names(names[untyped])
        from_ids = organisms_of(names)
        np.copyto(organisms, from_ids, where=named_by_id & (from_ids != ""))
        organisms[kinds != ""] = ""
        return cls(names, np.where(stable, ids, names), symbols, organisms, kinds, stable)

    @classmethod
    def of_var(cls, var: pd.DataFrame) -> "GeneTable":
        """Make a table of the genes of a shard set's `var`."""
        names, ids = var.index.to_numpy(object), stored_ids(var)
        unknown = np.full(len(var), "", object)
        symbols, organisms = (
            as_texts(var[c]) if c in var else unknown for c in ("symbol", "organism")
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
        """Mark the genes that are not known to be of another organism than this one."""
        known = np.where(self.organisms != "", self.organisms, organisms_of(self.ids))
        return (known == organism) | (known == "") | (not organism)


def look_up(names: np.ndarray, keys: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
    """Return, for each name, the row of `keys` that equals it, or `MISSING` or `AMBIGUOUS`.

    Only the rows that the mask `among` marks are searched, and an empty key matches nothing.
    """
    if not len(names):
        return np.empty(0, np.int64)
    rows = np.flatnonzero(among & (keys != ""))
    codes, distinct = pd.factorize(keys[rows])
    answers = np.full(len(distinct) + 1, MISSING)
    answers[codes] = np.where(np.bincount(codes)[codes] > 1, AMBIGUOUS, rows)
    return answers[pd.Index(distinct, dtype=object).get_indexer(pd.Index(names, dtype=object))]


def as_texts(values: pd.Series | pd.Index | np.ndarray) -> np.ndarray:
    """Return an object array of text, with an empty text for each missing value."""
    array = np.asarray(values, dtype=object)
    if pd.api.types.infer_dtype(array, skipna=False) == "string":
        return array
    return np.where(pd.isna(array), "", np.array([str(value) for value in array], object))


def or_missing(words: np.ndarray) -> np.ndarray:
    """Replace empty texts by None. This undoes `as_texts`."""
    return np.where(words != "", words, np.array(None))


def organism_name(text: str) -> str:
    """Return `Homo sapiens` for `human`, `NCBITaxon:9606` or `homo_sapiens`, and so on."""
    spelling = " ".join(text.replace("_", " ").replace(":", " ").lower().split())
    return _BY_SPELLING.get(spelling, text.strip())


def are_stable_ids(ids: np.ndarray) -> np.ndarray:
    """Mark the names that are exactly an Ensembl, FlyBase or WormBase id, without a version."""
    return matches(ids, f"^(?:{ENSEMBL}|FBgn[0-9]+|WBGene[0-9]+)$")


def are_numbers(names: np.ndarray) -> np.ndarray:
    """Mark the names that are all digits: Entrez ids, or row numbers."""
    return matches(names, "^[0-9]+$")


def organisms_of(ids: np.ndarray) -> np.ndarray:
    """Return the organism that each id's prefix stands for, or an empty text."""
    import pyarrow.compute as pc

    letters = pc.ascii_rtrim(arrow_texts(ids), "0123456789")
    codes = pc.index_in(letters, arrow_texts(list(_BY_PREFIX))).fill_null(-1)
    return np.array([*_BY_PREFIX.values(), ""], object)[np.asarray(codes)]


def most_common(texts: np.ndarray) -> str:
    """Return the most frequent text that is not empty. If all are empty, so is the result."""
    counts = pd.Series(texts[texts != ""]).value_counts(sort=False)
    return str(counts.idxmax()) if len(counts) else ""


def kinds_from_var(var: pd.DataFrame) -> np.ndarray | None:
    """Return `GeneTable.kinds` as `var`'s type columns give them, or None if all are genes."""
    kinds = None
    for name, column in var.items():
        if not _TYPE_COLUMN.fullmatch(str(name)):
            continue
        codes, values = pd.factorize(column)
        types = [str(value).strip() for value in values]
        plain = [text.lower().replace("_", " ") for text in types]
        # In Cell Ranger's column, every type but Gene Expression is no gene. In CELLxGENE's
        # column, an unknown type is a gene's biotype, such as lncRNA.
        from_cell_ranger = "gene expression" in plain
        others = [
            text if kind in _OTHER_TYPES or (from_cell_ranger and kind not in _GENE_TYPES) else ""
            for text, kind in zip(types, plain, strict=True)
        ]
        if any(others):
            found = np.array([*others, ""], object)[codes]
            kinds = found if kinds is None else np.where(kinds != "", kinds, found)
    return kinds


def kinds_from_names(ids: np.ndarray) -> np.ndarray:
    """Return `spike-in` or `Peaks` for each name of that form, and otherwise an empty text."""
    kinds = np.full(len(ids), "", object)
    kinds[are_peaks(ids)], kinds[matches(ids, _SPIKE_IN)] = "Peaks", "spike-in"
    return kinds


def gene_flags(ids: np.ndarray, symbols: np.ndarray) -> dict[str, np.ndarray]:
    """Return the masks `mito`, `ribo` and `hb`: mitochondrial, ribosomal and haemoglobin genes."""
    patterns = {"mito": _MITO, "ribo": _RIBO, "hb": _HB}
    flagged = np.flatnonzero(matches(symbols, f"(?i){'|'.join(patterns.values())}"))
    flags = {name: np.zeros(len(ids), bool) for name in patterns}
    for name, pattern in patterns.items():
        flags[name][flagged] = matches(symbols[flagged], f"(?i){pattern}")
    flags["mito"] |= pd.Index(ids, dtype=object).isin(_MITO_IDS)
    return flags
