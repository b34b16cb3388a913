"""TileDB-SOMA-ML's shuffled batches, as SciPy's. It refuses workers for sparse batches."""

from collections.abc import Iterator

import anndata as ad
import numpy as np
import pyarrow as pa
import tiledbsoma
import tiledbsoma.io
from tiledbsoma_ml import ExperimentDataset

from benchmark.loaders import BATCH_SIZE

BURST = 1
SECONDS = 12
"""Its first read of an epoch is slower than the rest."""
CELLS_A_WRITE = 16_384


def convert(source: str, out: str) -> None:
    """Store the matrix row by row, which loads faster than in the default square tiles.

    The cells are then in TileDB's order already. `from_h5ad` would spend minutes sorting them.
    """
    adata = ad.read_h5ad(source, backed="r")
    tiledbsoma.io.from_anndata(out, ad.AnnData(obs=adata.obs, var=adata.var), "RNA")
    tiles = {"soma_dim_0": {"tile": 1}, "soma_dim_1": {"tile": adata.n_vars}}
    layout = tiledbsoma.TileDBCreateOptions(dims=tiles)
    in_order = tiledbsoma.TileDBWriteOptions(sort_coords=False)
    with tiledbsoma.Experiment.open(out, "w") as experiment:
        matrix = experiment.ms["RNA"].X.add_new_sparse_ndarray(
            "data", type=pa.float32(), shape=adata.shape, platform_config=layout
        )
        for start in range(0, adata.n_obs, CELLS_A_WRITE):
            x = adata.X[start : start + CELLS_A_WRITE].sorted_indices().tocoo()
            columns = x.row.astype(np.int64) + start, x.col.astype(np.int64), x.data
            table = pa.table(list(columns), ["soma_dim_0", "soma_dim_1", "soma_data"])
            matrix.write(table, platform_config=in_order)


class load:
    def __init__(self, store: str, ratios: str, output: str, **settings: int) -> None:
        assert (ratios, output) == ("natural", "sparse")
        with tiledbsoma.Experiment.open(store) as opened, opened.axis_query("RNA") as query:
            self.dataset = ExperimentDataset(
                query,
                "data",
                obs_column_names=["cell_type"],
                batch_size=BATCH_SIZE,
                seed=0,
                return_sparse_X=True,
                **settings,
            )
        self.holds_more = False

    def __iter__(self) -> Iterator[tuple]:
        for step, (x, obs) in enumerate(self.dataset, 1):
            self.holds_more = step * BATCH_SIZE % self.dataset.io_batch_size > 0
            yield x, obs["cell_type"].array.codes
