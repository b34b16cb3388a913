"""SLAF's loader with its mixture of scanners, as Geneformer tokens or in its raw mode.

A raw batch is a Polars frame with a row for each non-zero value. SLAF delivers no labels, so the
cells' numbers stand in for them.
"""

from collections.abc import Iterator

from slaf import SLAFArray
from slaf.data import SLAFConverter
from slaf.ml import SLAFDataLoader

from benchmark.loaders import BATCH_SIZE, TOKENS

BURST = 1
SECONDS = 12
"""It reaches its full rate only after some seconds, once every scanner is open."""


def convert(source: str, out: str) -> None:
    SLAFConverter().convert(source, out)


class load:
    def __init__(self, store: str, ratios: str, output: str, **settings: int) -> None:
        assert ratios == "natural"
        self.array, self.raw = SLAFArray(store), output == "sparse"
        self.array.wait_for_metadata()
        self.options = {"batch_size": BATCH_SIZE, "max_genes": TOKENS, "verbose": False, **settings}
        self.holds_more = False

    def __iter__(self) -> Iterator[tuple]:
        # A loader starts to read when it is built, and cannot start again, so each epoch has one.
        loader = SLAFDataLoader(self.array, raw_mode=self.raw, **self.options)
        prefetcher, delivered = loader._dataset.prefetcher, 0
        try:
            for batch in loader:
                delivered += len(batch["cell_ids"])
                self.holds_more = delivered < prefetcher.total_cells_added
                x = batch["x"] if self.raw else (batch["input_ids"], batch["attention_mask"])
                yield x, batch["cell_ids"]
                # Left to itself, it waits 80 seconds for more before it ends.
                if delivered >= self.array.shape[0]:
                    return
        finally:
            prefetcher.stop()
            prefetcher.worker_thread.join()
