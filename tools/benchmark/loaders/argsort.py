"""Gene tokens from a NumPy argsort for each cell, over batches that are already in memory."""

from collections.abc import Iterator

import anndata as ad
import numpy as np

from benchmark.loaders import BATCH_SIZE, BUFFER, TOKENS
from benchmark.loaders.outputs import tokens

BURST = 8
DENSE_CELLS = BURST * BATCH_SIZE


def dense_tokens(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sorts all of a cell's genes, as scDataLoader's collator does."""
    genes = np.stack([(-row).argsort()[:TOKENS] for row in x])
    values = np.take_along_axis(x, genes, axis=1)
    return genes, values, values > 0


class load:
    def __init__(self, store: str, dense: bool = False) -> None:
        adata, cells = ad.read_h5ad(store, backed="r"), DENSE_CELLS if dense else BUFFER
        x, labels = adata.X[:cells], adata.obs["cell_type"].cat.codes.to_numpy()[:cells]
        x, self.collate = (x.toarray(), dense_tokens) if dense else (x, tokens)
        spans = [slice(start, start + BATCH_SIZE) for start in range(0, len(labels), BATCH_SIZE)]
        self.batches = [(x[span], labels[span]) for span in spans]

    def __iter__(self) -> Iterator[tuple]:
        return ((self.collate(x), labels) for x, labels in self.batches)
