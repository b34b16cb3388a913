"""The parts of bench_parquet.py that run in processes of their own."""

import time
from pathlib import Path

import numpy as np
import pyarrow.dataset  # noqa: F401 (read_table would import it while it is timed)
import pyarrow.parquet as pq

from benchmark.child import peak_memory
from shardify import open_shards

BLOCK = 500


def read(folder: str) -> dict:
    """Read each file whole, with pyarrow's defaults, which use every core."""
    start = time.perf_counter()
    for path in sorted(Path(folder).glob("*.parquet")):
        pq.read_table(path)
    return {"seconds": time.perf_counter() - start, "memory": peak_memory()}


def same_cells(first: str, second: str) -> bool:
    """Whether two shard sets have the same genes, and the same obs and values for each name."""
    ours, theirs = open_shards(first), open_shards(second)
    rows = theirs.obs.index.get_indexer(ours.obs.index)
    columns = [name for name in theirs.obs if name not in ("_source", "_row")]
    if not (
        len(ours) == len(theirs)
        and ours.var.equals(theirs.var)
        and ours.obs[columns].astype(str).equals(theirs.obs[columns].iloc[rows].astype(str))
    ):
        return False
    for start in range(0, len(rows), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(rows)))
        pairs = zip(ours.__getitems__(block), theirs.__getitems__(rows[block]), strict=True)
        if not all(np.array_equal(a["x"], b["x"]) for a, b in pairs):
            return False
    return True
