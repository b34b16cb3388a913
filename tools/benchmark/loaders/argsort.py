"""Gene tokens from a NumPy argsort for each cell, over batches that are already in memory."""

from collections.abc import Iterator

import anndata as ad

from benchmark.loaders import BATCH_SIZE, BUFFER
from benchmark.loaders.outputs import tokens

BURST = 8


class load:
    def __init__(self, store: str) -> None:
        adata = ad.read_h5ad(store, backed="r")
        x, labels = adata.X[:BUFFER], adata.obs["cell_type"].cat.codes.to_numpy()[:BUFFER]
        spans = [slice(start, start + BATCH_SIZE) for start in range(0, len(labels), BATCH_SIZE)]
        self.batches = [(x[span], labels[span]) for span in spans]

    def __iter__(self) -> Iterator[tuple]:
        return ((tokens(x), labels) for x, labels in self.batches)
