"""Gene ids and the columns of `var`, as conversion and loading both need them.

A *stable id* names the same gene in every file: it is Ensembl's, FlyBase's, WormBase's or TAIR's.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

EMBEDDING = "_embedding_"
"""The prefix of the columns of `var` that hold gene embeddings. 0, 1, ... follow it."""

LOCUS_COLUMNS = ["chromosome", "start", "end", "strand"]
"""The columns of `var` that say where a gene lies."""

RANK_COLUMNS = ["genomic_order", "position_bin"]
"""The columns of `var` that order the genes by those positions."""

WITHOUT_GENES = "inputs_without_genes"
"""The finding that counts the inputs with only features that are not genes, such as peaks.

Earlier releases did not write it, and recorded totals of 0 for the cells of such inputs.
"""

MAX_FEATURES = 10_000_000
"""The most distinct features that all inputs of a conversion may have together."""

MISSING_TEXTS = ("nan", "NaN", "NA", "<NA>", "None")
"""What a missing value becomes when a column is converted to text, as after an outer join."""

# An id has at least four digits, so that the symbol ENSAP1 is not taken for one.
ENSEMBL = r"ENS[A-Z]+[0-9]{4,}"
_VERSION = r"(?:\.[0-9]+|_PAR_Y|\.[0-9]+_PAR_Y)"

_GENE_ID = r"ENS[A-Z]*G[0-9]{4,}|FBgn[0-9]+|WBGene[0-9]+|AT[1-5CM]G[0-9]{5}"
# Cell Ranger puts the genome before the id (GRCh38_ENSG..., mm10___ENSMUSG...), and Seurat turns
# underscores into dashes.
_GENOME = r"[\w.-]*[_-]"

_ID_COLUMN = re.compile(r"ensembl|ensg|geneid|featureid")
_OTHER_GENES_COLUMN = re.compile(r"ortholog|homolog|paralog|nearest|closest|target")
_SAMPLE_SIZE = 1000

_CONTIG = (
    r"(?:[\w.]+[-_])?(?:chr|scaffold|contig)[\w.]+"
    r"|[XYZW]|MT|[23][LR]|[A-Z]{2}_?[0-9]{6,}(?:[.v][0-9]+)?"
)
_PEAK = (
    r"(?i:^(?:[\w.|-]+:[0-9,]+[-:_][0-9,]+(?::[-+*.])?"
    rf"|(?:{_CONTIG})[-_.\s][0-9]+[-_.\s][0-9]+"
    # On a numbered chromosome, a small start may be a symbol that Excel made a date: 9-11-2020.
    r"|[0-9]{1,2}[-_\s](?:[01]|[0-9]{3,})[-_\s][0-9]{3,})$)"
)
"""A genomic interval: `chr1:0-500`, `chr1-0-500`, `chr1_0_500`, `chr1.0.500` or `1:0-500`."""
_INTERVAL = r".[-:_.][0-9]+[-:_.][0-9]{3,}$"

Texts = Sequence[Any] | np.ndarray


def arrow_texts(texts: Texts) -> "pa.Array":
    """Return the texts as an Arrow array, for pyarrow's fast string functions."""
    import pyarrow as pa

    return pa.array(np.asarray(texts, dtype=object), pa.large_string(), from_pandas=True)


def matches(texts: Texts, pattern: str) -> np.ndarray:
    """Mark the texts that contain a match of an RE2 pattern. A missing text contains none."""
    import pyarrow.compute as pc

    return np.array(pc.match_substring_regex(arrow_texts(texts), pattern).fill_null(False), bool)


def strip_version(ids: Texts) -> np.ndarray:
    """Return the ids as an object array, without `.17` or `_PAR_Y` on those that are Ensembl's.

    Other names keep their dots: `Tex19.1` and `Tex19.2` are two genes.
    """
    stripped = np.array(ids, dtype=object)
    versioned = matches(stripped, f"^{ENSEMBL}{_VERSION}$")
    stripped[versioned] = [
        text.partition(".")[0].removesuffix("_PAR_Y") for text in stripped[versioned]
    ]
    return stripped


def stable_ids(names: Texts) -> np.ndarray:
    """Return the stable id in each name, without version or genome, or else an empty text."""
    names = np.asarray(names, dtype=object)
    any_id = f"{ENSEMBL}|{_GENE_ID}"
    # Extracting is many times slower than matching, and few names need it.
    bare = matches(names, f"^(?:{any_id})$")
    found = np.where(bare, names, "")
    rows = np.flatnonzero(~bare)
    rows = rows[matches(names[rows], any_id)]
    found[rows] = _extract(names[rows], rf"^\s*(?P<id>{any_id}){_VERSION}?\s*$")
    # A name made of two ids is neither gene.
    rows = rows[(found[rows] == "") & ~matches(names[rows], f"^(?:{_GENE_ID})")]
    found[rows] = _extract(names[rows], f"^{_GENOME}(?P<id>{_GENE_ID}){_VERSION}?$")
    return found


def stable_ids_in(var: "pd.DataFrame", names: Texts, is_gene: np.ndarray) -> np.ndarray:
    """Return each row's stable id, or an empty text. It is from the name, the index or a column.

    Only genes take an id from a column. For an antibody or a peak, a column names a related gene.
    """
    ids = stable_ids(names)
    columns = [
        (str(name), column)
        for name, column in [("gene_id", var.index.to_series()), *var.items()]
        if column.dtype.kind == "O" and not _OTHER_GENES_COLUMN.search(_letters_of(name))
    ]
    # Columns that are named for ids go first.
    for name, column in sorted(columns, key=lambda pair: not _is_id_column(pair[0])):
        lacking = (ids == "") & is_gene
        if not lacking.any():
            break
        values = column.to_numpy(object)[is_gene]
        if not _holds_gene_ids(name, values):
            continue
        offered = np.full(len(ids), "", object)
        offered[is_gene] = stable_ids([v if isinstance(v, str) else "" for v in values])
        both = (ids != "") & (offered != "")
        # A column is ignored if it mostly contradicts the ids that were found so far.
        if 2 * np.count_nonzero(ids[both] != offered[both]) <= np.count_nonzero(both):
            ids[lacking] = offered[lacking]
    return ids


def stored_ids(var: "pd.DataFrame") -> np.ndarray:
    """Return the stable id of each row of a shard set's `var`, or an empty text."""
    return stable_ids_in(var, var.index.to_numpy(object), var["is_gene"].to_numpy(bool))


def are_peaks(names: Texts) -> np.ndarray:
    """Mark the names that are genomic intervals.

    If most names clearly are, then so is any that ends in two numbers, whatever its contig.
    """
    peaks = matches(names, _PEAK)
    return peaks | matches(names, _INTERVAL) if 2 * peaks.sum() > len(peaks) else peaks


def true_genes(var: "pd.DataFrame") -> np.ndarray:
    """Return `var["is_gene"]`, without the peaks that earlier releases took for genes."""
    return var["is_gene"].to_numpy(bool) & ~are_peaks(var.index.to_numpy(object))


def ranked_features(var: "pd.DataFrame") -> np.ndarray:
    """Mark the rows that can be tokens or highly variable: the genes, or all if there is none."""
    return var["is_gene"].to_numpy(bool) if true_genes(var).any() else np.ones(len(var), bool)


def _letters_of(name: object) -> str:
    return re.sub(r"[^a-z]", "", str(name).lower())


def _is_id_column(name: str) -> bool:
    return _ID_COLUMN.search(_letters_of(name)) is not None


def _holds_gene_ids(name: str, values: np.ndarray) -> bool:
    """Return whether a column holds gene ids.

    One id is enough in a column that is named for ids. Otherwise most must be distinct ids.
    """
    if _is_id_column(name):
        texts = [value for value in values if isinstance(value, str)]
        return bool(matches(texts, _GENE_ID).any())
    texts = [
        value for value in values if isinstance(value, str) and value not in ("", *MISSING_TEXTS)
    ]
    sample = texts[:_SAMPLE_SIZE]
    distinct = {
        text for text, is_id in zip(sample, matches(sample, _GENE_ID), strict=True) if is_id
    }
    return 2 * len(distinct) > len(sample)


def _extract(texts: Texts, pattern: str) -> np.ndarray:
    """Return what the pattern's one group matches in each text, or an empty text."""
    import pyarrow.compute as pc

    groups = pc.struct_field(pc.extract_regex(arrow_texts(texts), pattern), 0).fill_null("")
    return np.array(groups.to_numpy(zero_copy_only=False), dtype=object)


def organism_groups(var: "pd.DataFrame") -> np.ndarray:
    """Return a code for each gene's organism, in order of name, and -1 where it is unknown.

    Where at most one organism is known, every gene is taken to be of it.
    """
    if "organism" not in var or var["organism"].nunique() < 2:
        return np.zeros(len(var), np.int64)
    return np.asarray(var["organism"].astype(object).factorize(sort=True)[0], np.int64)
