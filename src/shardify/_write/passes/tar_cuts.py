"""Which samples go into which tar, and what the tars are called. No file is read or written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardify._resolve.outcome import Assignment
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


def stored_order(assignment: Assignment) -> np.ndarray:
    """Return the indices that sort the samples by split, then class, then random key."""
    return np.lexsort((assignment.keys, assignment.labels, assignment.splits))


def runs_of(splits: np.ndarray, labels: np.ndarray) -> dict[str, list[int]]:
    """Given samples in stored order, return the split, label and length of each run."""
    starts_run = np.ones(len(labels), bool)
    starts_run[1:] = (np.diff(splits) != 0) | (np.diff(labels) != 0)
    firsts = np.flatnonzero(starts_run)
    return {
        "split": splits[firsts].tolist(),
        "label": labels[firsts].tolist(),
        "samples": np.diff(firsts, append=len(labels)).tolist(),
    }


def cut(runs: dict[str, list[int]], sizes: np.ndarray, shard_size: int) -> Iterator[Cut]:
    """Cut the runs into tars of at most `shard_size` bytes, given the size of each sample.

    A sample that is larger than that gets a tar to itself.
    """
    room = shard_size - len(tar.END)
    may_share = len(set(runs["label"]) - {UNKNOWN}) > _MAX_CLASSES_WITH_OWN_TARS
    edges = edges_of(runs["samples"])
    run_sizes = np.add.reduceat(sizes, edges[:-1]).tolist()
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
        if not small:
            sample_sizes = sizes[edges[run] : edges[run + 1]]
            for rows in slices_by_size(sample_sizes, room):
                yield Cut(split, label, rows.stop - rows.start, int(sample_sizes[rows].sum()))
    if open_tar:
        yield open_tar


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
