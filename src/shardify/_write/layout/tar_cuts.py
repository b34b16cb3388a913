"""Which samples go into which tar, and what the tars are called."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._schema.classes import SPLITS, UNKNOWN, ClassName, display
from shardify._store.codec import tar
from shardify._store.manifest import Shard
from shardify._write.job import edges_of
from shardify._write.passes.encode import slices_by_size

_MAX_CLASSES_WITH_OWN_TARS = 1000
"""With more classes than this, those that fill at most an eighth of a tar share tars."""


class Cut(NamedTuple):
    """The content of one tar. `label` is None if classes share it, and `size` is in bytes."""

    split: int
    label: int | None
    samples: int
    size: int


ReadSizes = Callable[[slice], np.ndarray]
"""Gives a number of bytes for each of some consecutive positions."""


def sums_of(read: ReadSizes, lengths: Sequence[int]) -> np.ndarray:
    """Add up the sizes within consecutive ranges of positions, which have these `lengths`."""
    edges = edges_of(lengths)
    before, total = np.zeros(len(edges), np.int64), 0
    for rows in row_blocks(int(edges[-1])):
        ends = total + read(rows).cumsum(dtype=np.int64)
        inside = slice(*edges.searchsorted([rows.start, rows.stop], "right"))
        before[inside], total = ends[edges[inside] - rows.start - 1], ends[-1]
    return np.diff(before)


def cut(runs: dict[str, list[int]], read: ReadSizes, shard_size: int) -> Iterator[Cut]:
    """Cut the runs into tars of at most `shard_size` bytes, given the size of each sample.

    A sample that is larger than that gets a tar to itself.
    """
    room = shard_size - len(tar.END)
    may_share = len(set(runs["label"]) - {UNKNOWN}) > _MAX_CLASSES_WITH_OWN_TARS
    edges = edges_of(runs["samples"])
    run_sizes = sums_of(read, runs["samples"]).tolist()
    open_tar: Cut | None = None  # A tar of small runs, which the next small run may join.
    for run, (split, label) in enumerate(zip(runs["split"], runs["label"], strict=True)):
        size, samples = run_sizes[run], runs["samples"][run]
        small = may_share and size <= room // 8
        if open_tar and small and open_tar.split == split and open_tar.size + size <= room:
            open_tar = Cut(split, None, open_tar.samples + samples, open_tar.size + size)
            continue
        if open_tar:
            yield open_tar
        open_tar = Cut(split, label, samples, size) if small else None
        if size > room:
            tars = _fill_tars(read, int(edges[run]), samples, room)
            yield from (Cut(split, label, *content) for content in tars)
        elif not small:
            yield Cut(split, label, samples, size)
    if open_tar:
        yield open_tar


def _fill_tars(read: ReadSizes, first: int, count: int, room: int) -> Iterator[tuple[int, int]]:
    """Put `count` samples from position `first` on into tars. Yield each tar's samples and size."""
    samples = size = 0
    for rows in row_blocks(count):
        sizes = read(slice(first + rows.start, first + rows.stop))
        # What the last tar has so far counts as one item, which the block's samples may join.
        counts = np.append(samples, np.ones(len(sizes), np.int64))[not samples :]
        sizes = np.append(size, sizes)[not samples :]
        tars = [(int(counts[t].sum()), int(sizes[t].sum())) for t in slices_by_size(sizes, room)]
        samples, size = tars.pop()
        yield from tars
    yield samples, size


def name_shards(cuts: Sequence[Cut], classes: Sequence[ClassName], part_id: str) -> Iterator[Shard]:
    """Name each tar, as in `train/train-0003-b-cell-PART-0000.tar`. Its checksum is left 0.

    The class's code makes the name unique, and the words after it are only for people to read.
    """
    counts: Counter[str] = Counter()
    for split_code, label, samples, size in cuts:
        if label is None or label == UNKNOWN:
            content = "shared" if label is None else "unlabelled"
        else:
            content = f"{label:04d}-{_slug(classes[label])}"
        split = SPLITS[split_code]
        stem = f"{split}/{split}-{content}-{part_id}"
        yield Shard(f"{stem}-{counts[stem]:04d}.tar", size + len(tar.END), 0, samples, split, label)
        counts[stem] += 1


def _slug(name: ClassName) -> str:
    """Reduce a class's name to at most 40 characters that are safe in any path."""
    ascii_name = unicodedata.normalize("NFKD", display(name)).encode("ascii", "ignore").decode()
    return "-".join(re.findall("[a-z0-9]+", ascii_name.lower()))[:40].strip("-") or "class"
