"""BioNeMo SCDL's memory-mapped rows, drawn one by one under torch's DataLoader."""

import mmap
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset
from bionemo.scdl.util.torch_dataloader_utils import collate_sparse_matrix_batch
from scipy import sparse
from torch.utils.data import DataLoader, RandomSampler, default_convert

from benchmark.loaders import BATCH_SIZE
from benchmark.loaders.outputs import collator
from benchmark.loaders.torch_rows import CsrBatches, balanced_sampler, stack_rows, worker_options

BURST = 8
SECONDS = 12
"""A cold epoch starts slowly, and speeds up as the system reads around each page fault."""


def convert(source: str, out: str) -> None:
    SingleCellMemMapDataset(out, source, use_X_not_raw=True).save()


class _Rows:
    """`get_row` gives views of the files, so `stack_rows` makes the only copy."""

    def __init__(self, cells: SingleCellMemMapDataset, labels: np.ndarray) -> None:
        self.cells, self.labels = cells, labels

    def __getitem__(self, row: int) -> tuple:
        (counts, genes), _, _ = self.cells.get_row(row)
        return genes, counts, self.labels[row]


class load:
    """`rows` is "get_row", or "collate" for SCDL's own collate function, which gives no labels.

    That function makes only sparse batches, so the other outputs always come from `get_row`.
    """

    def __init__(
        self,
        store: str,
        ratios: str,
        output: str,
        rows: str,
        workers: int,
        columns: list[int] | None = None,
    ) -> None:
        self.cells = cells = SingleCellMemMapDataset(store)
        (obs,), _ = cells.obs_features()[:]
        labels = pd.factorize(obs["cell_type"])[0]
        if ratios == "natural":
            sampler = RandomSampler(cells, generator=torch.Generator().manual_seed(0))
        else:
            sampler = balanced_sampler(labels)
        options = {"batch_size": BATCH_SIZE, "sampler": sampler, **worker_options(workers)}
        (genes,) = cells.number_of_variables()
        if output != "sparse":
            collate = partial(_collated, collator(output, columns), genes)
            self.batches = DataLoader(_Rows(cells, labels), collate_fn=collate, **options)
        elif rows == "get_row":
            pieces = DataLoader(_Rows(cells, labels), collate_fn=stack_rows, **options)
            self.batches = CsrBatches(pieces, genes)
        else:
            self.batches = DataLoader(cells, collate_fn=_unlabelled, **options)

    def __iter__(self) -> Iterator[tuple]:
        return iter(self.batches)

    def unmap(self) -> None:
        """The system evicts no page that a process has mapped."""
        for array in (self.cells.data, self.cells.col_index, self.cells.row_index):
            array.base.madvise(mmap.MADV_DONTNEED)


def _collated(collate: Callable, genes: int, rows: list[tuple]) -> tuple:
    indptr, indices, data, labels = stack_rows(rows)
    x = collate(
        sparse.csr_matrix((data.numpy(), indices.numpy(), indptr.numpy()), (len(rows), genes))
    )
    # Tensors cross from workers in shared memory, and arrays would be pickled.
    return default_convert(x), labels


def _unlabelled(rows: list[torch.Tensor]) -> tuple:
    return collate_sparse_matrix_batch(rows), range(len(rows))
