"""A read for each cell from the backed h5ad file, under torch's WeightedRandomSampler."""

import h5py
import numpy as np
import pandas as pd
from torch.utils.data import DataLoader, Dataset

from benchmark.loaders import BATCH_SIZE
from benchmark.loaders.torch_rows import (
    CsrBatches,
    balanced_sampler,
    read_obs,
    stack_rows,
    worker_options,
)

BURST = 8


class _Cells(Dataset):
    def __init__(self, store: str) -> None:
        # With a chunk cache, HDF5 would read a whole chunk of a megabyte for each cell.
        x = h5py.File(store, "r", rdcc_nbytes=0)["X"]
        self.genes = int(x.attrs["shape"][1])
        self.indptr, self.indices, self.data = x["indptr"][:], x["indices"], x["data"]
        self.labels = read_obs(store)["cell_type"].cat.codes.to_numpy(np.int64)

    def __getitem__(self, row: int) -> tuple:
        span = slice(self.indptr[row], self.indptr[row + 1])
        return self.indices[span], self.data[span], self.labels[row]


def load(store: str, workers: int) -> CsrBatches:
    cells = _Cells(store)
    sampler = balanced_sampler(cells.labels)
    options = worker_options(workers)
    loader = DataLoader(cells, BATCH_SIZE, sampler=sampler, collate_fn=stack_rows, **options)
    return CsrBatches(loader, cells.genes)


def order(store: str) -> tuple[pd.DataFrame, list[np.ndarray]]:
    obs = read_obs(store)
    rows = np.array(list(balanced_sampler(obs["cell_type"].cat.codes.to_numpy())))
    return obs, np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))
