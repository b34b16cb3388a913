"""The order in which tars are listed for other readers."""

import numpy as np

from shardify._store.codec.row_codec import DTYPES
from shardify._store.manifest import Manifest, Shard


def widest_first(manifest: Manifest, numbers: list[int]) -> list[Shard]:
    """Return these tars in order, unless they are plain and differ in type: then the widest leads.

    Hugging Face's `datasets` takes its columns' types from the first tar, and fails on any later
    value that does not fit. An unlabelled tar would give the classes' names no type at all.
    """
    shards = [manifest.shardlist[number] for number in numbers]
    if len(manifest.parts) == 1:
        return shards
    ends = np.cumsum([shard.nsamples for shard in manifest.shardlist])[numbers]
    part_ends = np.cumsum([part.samples for part in manifest.parts])
    parts = [manifest.parts[part] for part in np.searchsorted(part_ends, ends)]
    widths = [(*map(DTYPES.index, part.dtypes.values()), part.genes > 2**16) for part in parts]
    if len(set(widths)) > 1 and all(part.encoding == "plain" for part in parts):
        first = max(range(len(shards)), key=lambda i: (widths[i], shards[i].label != -1))
        shards.insert(0, shards.pop(first))
    return shards
