"""annbatch with zarrs, on a store that it has pre-shuffled. Batches are SciPy's or NumPy's."""

import time
from collections.abc import Iterator

import anndata as ad
import numpy as np
import pandas as pd
import zarr
from annbatch import DatasetCollection, Loader
from annbatch.samplers import RandomSampler, WeightedClassSampler

from benchmark.child import peak_memory
from benchmark.loaders import BATCH_SIZE, BUFFER
from benchmark.loaders.outputs import collator

BURST = BUFFER // BATCH_SIZE
BASELINE = peak_memory()

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
ad.settings.remove_unused_categories = False


def convert(source: str, out: str, grouped: bool) -> dict:
    # The class-weighted sampler reads short runs at any offset, which is quicker from small chunks.
    options = {"groupby": "cell_type", "n_obs_per_chunk": 16} if grouped else {}
    start = time.perf_counter()
    DatasetCollection(out).add_adatas([source], rng=np.random.default_rng(0), **options)
    return {"seconds": time.perf_counter() - start, "memory": peak_memory()}


class load:
    def __init__(
        self, store: str, output: str, columns: list[int] | None = None, **settings: object
    ) -> None:
        self.loader = make_loader(store, **settings)
        self.collate = collator(output, columns)

    def __iter__(self) -> Iterator[tuple]:
        for batch in self.loader:
            yield self.collate(batch["X"]), batch["obs"]["cell_type"].array.codes


def order(store: str, **settings: object) -> tuple[pd.DataFrame, list[np.ndarray]]:
    obs = DatasetCollection(store, mode="r").obs(["cell_type", "donor_id"])
    return obs, [batch["index"] for batch in make_loader(store, return_index=True, **settings)]


def make_loader(
    store: str, ratios: str, chunk_size: int, direct_io: bool = False, **options: object
) -> Loader:
    zarr.config.set({"codec_pipeline.direct_io": direct_io})
    adatas = [
        ad.AnnData(
            X=ad.io.sparse_dataset(group["X"]),
            obs=pd.DataFrame({"cell_type": ad.io.read_elem(group["obs/cell_type"])}),
        )
        for group in DatasetCollection(store, mode="r")
    ]
    rng = np.random.default_rng(0)
    if ratios == "natural":
        sampler = RandomSampler(chunk_size, BUFFER // chunk_size, BATCH_SIZE, rng=rng)
    else:
        labels = pd.concat([adata.obs["cell_type"] for adata in adatas])
        # It refuses a class that is smaller than a chunk.
        smallest = int(labels.value_counts().min())
        chunk_size = min(chunk_size, 2 ** (smallest.bit_length() - 1))
        sampler = WeightedClassSampler(
            chunk_size,
            BUFFER // chunk_size,
            BATCH_SIZE,
            classes=labels.array,
            num_samples=len(labels),
            rng=rng,
        )
    return Loader(batch_sampler=sampler, **options).add_adatas(adatas)
