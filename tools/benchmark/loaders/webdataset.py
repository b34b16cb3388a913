"""Stock webdataset: RandomMix over one stream for each class of our plain tars.

It runs with no shuffle buffer, which the tars' stored order makes needless and which would only
slow it.
"""

import io
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import numpy as np
import pandas as pd
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmark.loaders import BATCH_SIZE
from benchmark.loaders.torch_rows import CsrBatches, read_obs, stack_rows, worker_options

# Longer than it need be, so that opening every stream is a small part of a run that is cut short.
BURST = 64


class _Mix(IterableDataset):
    def __init__(self, urls: list[list[str]], samples: int, decode: Callable) -> None:
        self.urls, self.samples, self.decode = urls, samples, decode

    def __iter__(self) -> Iterator[tuple]:
        # Not split between workers, since most classes have a single tar.
        streams = [
            wds.WebDataset(urls, shardshuffle=False, workersplitter=None).repeat()
            for urls in self.urls
        ]
        worker = get_worker_info()
        share = self.samples // (worker.num_workers if worker else 1)
        return map(self.decode, islice(wds.RandomMix(streams), share))


def load(
    store: str, urls: list[list[str]], samples: int, workers: int, genes: int | None = None
) -> CsrBatches | DataLoader:
    """Batches of cells, or without `genes`, of images as they are stored."""
    options = worker_options(workers)
    if genes is None:
        mix = _Mix(urls, samples, lambda sample: (sample["jpg"], int(sample["cls"])))
        return DataLoader(mix, BATCH_SIZE, **options)
    loader = DataLoader(_Mix(urls, samples, _cell), BATCH_SIZE, collate_fn=stack_rows, **options)
    return CsrBatches(loader, genes)


def order(store: str) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Mixes each class's rows of the h5ad file, shuffled once as in a tar, to save reading them."""
    obs = read_obs(store)
    rng = np.random.default_rng(0)
    random.seed(0)
    classes = obs.groupby("cell_type", observed=True).indices.values()
    mix = wds.RandomMix([cycle(rng.permutation(rows)) for rows in classes])
    rows = np.fromiter(mix, np.int64, len(obs))
    return obs, np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))


def _cell(sample: dict) -> tuple:
    genes, counts = (np.load(io.BytesIO(sample[key])) for key in ("genes.npy", "counts.npy"))
    return genes, counts, int(sample["cls"])
