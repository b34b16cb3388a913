"""How much disk a conversion needs, and where its spill goes."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardify._core.errors import InputError
from shardify._core.units import in_bytes
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._write import fingerprints
from shardify._write.job import first_rows
from shardify._write.options import Options
from shardify._write.target import OutputFolder


class Needs(NamedTuple):
    """Estimates, in bytes."""

    spill: int
    shards: int


def needed(sources: Sequence[Source], resolver: Resolver, options: Options, memory: int) -> Needs:
    """`memory` is a task's, on which it depends whether a matrix is transposed on disk."""
    rows = resolver.candidates().rows
    kept = np.diff(rows.searchsorted(first_rows(resolver.sizes)))
    vocabulary, members = resolver.vocabulary, len(resolver.fields)
    compact = plain = scratch = 0.0
    for number, source in enumerate(sources):
        whole = source.nbytes()
        size = whole * kept[number] / max(resolver.sizes[number], 1)
        if vocabulary:
            share = np.mean(
                [(where.targets >= 0).mean() for where in vocabulary.maps[number].values()]
            )
            nonzeros, counts = size / 8 * share, vocabulary.values[number] == "counts"
            compact += nonzeros * (1.6 if counts else 5)
            plain += nonzeros * (4 if counts else 6)
            if kept[number] and source.preparations(memory // 2):
                scratch += 1.5 * whole
        else:
            compact, plain = compact + size, plain + size
    # A member has a header of 512 bytes, and on average half as much padding.
    if options.output.encoding == "packed":
        shards = compact + 850 * len(rows)
    else:
        shards = plain + (2100 + 900 * members * (1 + bool(vocabulary))) * len(rows)
    return Needs(int(compact + scratch), int(shards))


def check(wanted: Iterable[tuple[Path, int]]) -> None:
    """Raise unless each file system has room for all that is wanted of it."""
    devices: dict[int, tuple[Path, int]] = {}
    for path, size in wanted:
        there = next(folder for folder in (path, *path.parents) if folder.exists())
        first, before = devices.get(there.stat().st_dev, (there, 0))
        devices[there.stat().st_dev] = first, before + size
    for path, size in devices.values():
        free = shutil.disk_usage(path).free
        if size > free:
            raise InputError(
                f"{path} has {in_bytes(free)} free, and about {in_bytes(size)} is needed. Free "
                "some space, use --encoding packed, or put the spill on another disk with --tmp."
            )


def spill_name(target: OutputFolder) -> str:
    """Named after the output, so that the next run finds what an abandoned one left."""
    return f"shardify-{fingerprints.of_json(str(target.root))}"


def spill_folder(target: OutputFolder, options: Options) -> Path:
    tmp = options.run.tmp
    return (Path(tmp).expanduser().resolve() if tmp else target.work) / spill_name(target)
