"""scDataset on the backed h5ad file itself."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scdataset import BlockShuffling, ClassBalancedSampling, scDataset
from torch.utils.data import DataLoader

from benchmark.loaders import BATCH_SIZE, BUFFER
from benchmark.loaders.outputs import tokens
from benchmark.loaders.torch_rows import CsrBatches, read_obs, worker_options

FETCH_FACTOR = BUFFER // BATCH_SIZE
BURST = 2 * FETCH_FACTOR


def load(
    store: str, ratios: str, output: str, block_size: int, workers: int
) -> CsrBatches | DataLoader:
    labels = read_obs(store)["cell_type"].cat.codes.to_numpy(np.int64)
    matrix = ad.io.sparse_dataset(h5py.File(store, "r")["X"])

    def batch(fetched: tuple, rows: np.ndarray) -> tuple:
        x, y = (array[rows] for array in fetched)
        return (tokens(x), y) if output == "tokens" else (x.indptr, x.indices, x.data, y)

    dataset = _dataset(
        labels,
        ratios,
        block_size,
        fetch_callback=lambda _, rows: (matrix[rows], labels[rows]),
        batch_callback=batch,
    )
    loader = DataLoader(dataset, batch_size=None, **worker_options(workers, FETCH_FACTOR + 1))
    return loader if output == "tokens" else CsrBatches(loader, matrix.shape[1])


def order(
    store: str, ratios: str, block_size: int, workers: int
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    obs = read_obs(store)
    dataset = _dataset(obs["cell_type"].cat.codes.to_numpy(), ratios, block_size)
    loader = DataLoader(dataset, batch_size=None, **worker_options(workers))
    return obs, [rows.numpy().copy() for rows in loader]


def _dataset(labels: np.ndarray, ratios: str, block_size: int, **callbacks: object) -> scDataset:
    if ratios == "natural":
        strategy = BlockShuffling(block_size)
    else:
        strategy = ClassBalancedSampling(labels, block_size)
    rows = np.arange(len(labels))
    return scDataset(rows, strategy, BATCH_SIZE, FETCH_FACTOR, seed=0, **callbacks)
