"""What the cache's tests and its part of the fault campaign share."""

import numpy as np
from builders import make_adata

from shardify import convert, wds_loader

CELLS = (420, 200, 80)


def write_shards(out, seed=0, cells=CELLS, **options):
    """Convert about 3.5 MB of cells, and return their counts as a dense matrix."""
    adata = make_adata(cells, genes=400, seed=seed, prefix=f"cell{seed}-")
    convert(adata, out, shard_size="1MB", quiet=True, **options)
    return adata.X.toarray()


def loader_of(shards, **options):
    return wds_loader(shards, batch_size=50, shuffle_buffer=200, output="numpy", **options)


def checked_rows(loader, counts):
    """Run an epoch, compare its values with the input's, and return its rows."""
    rows = []
    for batch in loader:
        np.testing.assert_array_equal(batch["x"], counts[batch["index"]])
        rows += batch["index"].tolist()
    return rows


def disk_bytes(folder):
    """What `du` gives for the files."""
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*") if path.is_file())
