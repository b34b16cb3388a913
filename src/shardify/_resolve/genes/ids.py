"""What can be told about a gene from its id, its symbol or its stated type."""

import re

import numpy as np
import pandas as pd

from shardify._schema.genes import ENSEMBL, MISSING_TEXTS, are_peaks, matches

# Scientific name: NCBI taxon, common name, and the letters of its genes' stable ids.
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

# A concatenation leaves the batch after the name: feature_types-0.
_TYPE_COLUMN = re.compile(r"(?:feature[_. ](?:types?|biotype)|modality)(?:-.+)?", re.IGNORECASE)
_OTHER_TYPES = {
    *("antibody capture", "antigen capture", "crispr guide capture", "multiplexing capture"),
    *("peaks", "protein expression", "custom", "spike-in", "adt", "hto", "atac", "protein"),
    *("antibody", "peak"),
}
_GENE_TYPES = {"gene expression", *(text.lower() for text in MISSING_TEXTS)}


def organism_name(text: str) -> str:
    """One spelling for `human`, `NCBITaxon:9606` and `homo_sapiens`."""
    spelling = " ".join(text.replace("_", " ").replace(":", " ").lower().split())
    return _BY_SPELLING.get(spelling, text.strip())


def is_stable(ids: np.ndarray) -> np.ndarray:
    """Which ids, without versions, are ones that Ensembl uses: the same in every file."""
    return matches(ids, f"^(?:{ENSEMBL}|FBgn[0-9]+|WBGene[0-9]+)$")


def are_numbers(names: np.ndarray) -> np.ndarray:
    """Which names are all digits: Entrez ids, or row numbers."""
    return matches(names, "^[0-9]+$")


def organisms_of(ids: np.ndarray) -> np.ndarray:
    """The organism that each id's prefix tells, or an empty text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    letters = pc.ascii_rtrim(pa.array(ids, pa.large_string(), from_pandas=True), "0123456789")
    codes = pc.index_in(letters, pa.array(list(_BY_PREFIX), pa.large_string())).fill_null(-1)
    return np.array([*_BY_PREFIX.values(), ""], object)[np.asarray(codes)]


def commonest(texts: np.ndarray) -> str:
    """The most frequent text that is not empty, if there is any."""
    counts = pd.Series(texts[texts != ""]).value_counts(sort=False)
    return str(counts.idxmax()) if len(counts) else ""


def stated_kinds(var: pd.DataFrame) -> np.ndarray | None:
    """The type of each feature that var says is no gene, else an empty text. None if all are."""
    kinds = None
    for name, column in var.items():
        if not _TYPE_COLUMN.fullmatch(str(name)):
            continue
        codes, values = pd.factorize(column)
        types = [str(value).strip() for value in values]
        plain = [text.lower().replace("_", " ") for text in types]
        # In Cell Ranger's column all else is no gene. In CELLxGENE's, most types are biotypes.
        closed = "gene expression" in plain
        others = [
            text if kind in _OTHER_TYPES or (closed and kind not in _GENE_TYPES) else ""
            for text, kind in zip(types, plain, strict=True)
        ]
        if any(others):
            found = np.array([*others, ""], object)[codes]
            kinds = found if kinds is None else np.where(kinds != "", kinds, found)
    return kinds


def evident_kinds(ids: np.ndarray) -> np.ndarray:
    """`spike-in` or `Peaks` where the id says so, else an empty text."""
    kinds = np.full(len(ids), "", object)
    kinds[are_peaks(ids)], kinds[matches(ids, _SPIKE_IN)] = "Peaks", "spike-in"
    return kinds


def gene_flags(ids: np.ndarray, symbols: np.ndarray) -> dict[str, np.ndarray]:
    """Which genes are mitochondrial, ribosomal proteins and haemoglobins."""
    patterns = {"mito": _MITO, "ribo": _RIBO, "hb": _HB}
    flagged = np.flatnonzero(matches(symbols, f"(?i){'|'.join(patterns.values())}"))
    flags = {name: np.zeros(len(ids), bool) for name in patterns}
    for name, pattern in patterns.items():
        flags[name][flagged] = matches(symbols[flagged], f"(?i){pattern}")
    flags["mito"] |= pd.Index(ids, dtype=object).isin(_MITO_IDS)
    return flags
