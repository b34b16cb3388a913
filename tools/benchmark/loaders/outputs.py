"""What a peer's user writes to turn a SciPy CSR batch into each output, as fast as NumPy goes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from benchmark.loaders import TARGET_SUM, TOKENS


def collator(output: str, columns: list[int] | None) -> Callable[[sparse.csr_matrix], Any]:
    if output == "genes":
        chosen = np.array(columns)
        return lambda x: normalised(x, chosen)
    return {"sparse": lambda x: x, "dense": lambda x: x.toarray(), "tokens": tokens}[output]


def normalised(x: sparse.csr_matrix, columns: np.ndarray) -> np.ndarray:
    totals = np.add.reduceat(x.data, x.indptr[:-1])
    x = x[:, columns]
    x.data *= np.repeat(TARGET_SUM / totals, np.diff(x.indptr))
    np.log1p(x.data, out=x.data)
    return x.toarray()


def tokens(x: sparse.csr_matrix) -> tuple[np.ndarray, ...]:
    shape = x.shape[0], TOKENS
    genes, values = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    negated, bounds = -x.data, x.indptr.tolist()
    for cell in range(x.shape[0]):
        start, end = bounds[cell], bounds[cell + 1]
        top = negated[start:end].argsort()[:TOKENS]
        genes[cell, : len(top)] = x.indices[start:end][top]
        values[cell, : len(top)] = x.data[start:end][top]
    return genes, values, values > 0
