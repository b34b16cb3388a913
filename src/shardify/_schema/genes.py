"""What both halves know about gene ids and the columns of `var`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

EMBEDDING = "_embedding_"
"""Followed by 0, 1, ...: the columns of `var` that hold gene embeddings."""

# Four digits at least, since ENSAP1 is a symbol.
ENSEMBL = r"ENS[A-Z]+[0-9]{4,}"
_SUFFIX = r"(?:\.[0-9]+|_PAR_Y|\.[0-9]+_PAR_Y)"

Texts = Sequence[Any] | np.ndarray


def matches(texts: Texts, pattern: str) -> np.ndarray:
    """Whether each text holds the RE2 pattern. A missing text does not."""
    import pyarrow as pa
    import pyarrow.compute as pc

    array = pa.array(np.asarray(texts, dtype=object), pa.large_string(), from_pandas=True)
    return np.array(pc.match_substring_regex(array, pattern).fill_null(False), dtype=bool)


def strip_version(ids: Texts) -> np.ndarray:
    """The ids as an object array, without `.17` or `_PAR_Y` on those that are Ensembl's.

    Other names keep their dots: `Tex19.1` and `Tex19.2` are two genes.
    """
    stripped = np.array(ids, dtype=object)
    versioned = matches(stripped, f"^{ENSEMBL}{_SUFFIX}$")
    stripped[versioned] = [
        text.partition(".")[0].removesuffix("_PAR_Y") for text in stripped[versioned]
    ]
    return stripped


def organism_groups(var: "pd.DataFrame") -> np.ndarray:
    """A code for each gene's organism, in order of name, and -1 where it is unknown.

    Where at most one organism is known, every gene is taken to be of it.
    """
    if "organism" not in var or var["organism"].nunique() < 2:
        return np.zeros(len(var), np.int64)
    return np.asarray(var["organism"].astype(object).factorize(sort=True)[0], np.int64)
