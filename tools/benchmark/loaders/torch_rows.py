"""What the peers that run under torch's DataLoader share."""

from collections.abc import Iterable, Iterator, Sequence

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import torch
from torch.utils.data import WeightedRandomSampler


def read_obs(h5ad: str) -> pd.DataFrame:
    with h5py.File(h5ad, "r") as file:
        return ad.io.read_elem(file["obs"])


def balanced_sampler(labels: np.ndarray) -> WeightedRandomSampler:
    weights = 1 / np.bincount(labels)[labels]
    return WeightedRandomSampler(weights, len(labels), generator=torch.Generator().manual_seed(0))


def stack_rows(rows: Sequence[tuple[np.ndarray, np.ndarray, int]]) -> tuple[torch.Tensor, ...]:
    """Collate `(genes, counts, label)` rows into the pieces of a CSR batch, and its labels."""
    genes, counts, labels = zip(*rows, strict=True)
    return (
        torch.from_numpy(np.cumsum([0, *map(len, genes)], dtype=np.int32)),
        torch.from_numpy(np.concatenate(genes, dtype=np.int32)),
        torch.from_numpy(np.concatenate(counts, dtype=np.float32)),
        torch.tensor(labels),
    )


class CsrBatches:
    """Puts the pieces together in the main process: they cross from workers as dense tensors."""

    def __init__(self, pieces: Iterable, genes: int) -> None:
        self.pieces, self.genes = pieces, genes

    def __iter__(self) -> Iterator[tuple]:
        for *x, labels in self.pieces:
            shape = len(labels), self.genes
            yield torch.sparse_csr_tensor(*x, shape, check_invariants=False), labels


def worker_options(workers: int, prefetch_factor: int = 2) -> dict:
    if not workers:
        return {}
    # These datasets hold open files and closures, which cannot be pickled for a spawned worker.
    return {
        "num_workers": workers,
        "prefetch_factor": prefetch_factor,
        "multiprocessing_context": "fork",
    }
