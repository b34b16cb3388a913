"""Which samples go into which tar, and what the tars are called. Arithmetic only."""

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
from shardify._write.spill import batches

OWN_TARS = 1000
"""With more classes than this, the small ones share tars."""

_SMALL_SHARE = 8


class Cut(NamedTuple):
    split: int
    label: int | None
    samples: int
    size: int


def stored_order(assignment: Assignment) -> np.ndarray:
    """Places in the assignment, by split, class and key."""
    return np.lexsort((assignment.keys, assignment.labels, assignment.splits))


def runs_of(splits: np.ndarray, labels: np.ndarray) -> dict[str, list[int]]:
    """The stretches of one split and one class, in samples that are in stored order."""
    firsts = np.flatnonzero(
        np.concatenate([[True], (np.diff(splits) != 0) | (np.diff(labels) != 0)])
    )
    return {
        "split": splits[firsts].tolist(),
        "label": labels[firsts].tolist(),
        "samples": np.diff(firsts, append=len(labels)).tolist(),
    }


def cut(runs: dict[str, list[int]], sizes: np.ndarray, shard_size: int) -> Iterator[Cut]:
    """Tars of at most `shard_size` bytes, but for a larger sample, which has one to itself."""
    room = shard_size - len(tar.END)
    sharing = len(set(runs["label"]) - {UNKNOWN}) > OWN_TARS
    edges = np.cumsum([0, *runs["samples"]])
    totals = np.add.reduceat(sizes, edges[:-1]).tolist()
    shared: Cut | None = None
    for run, (split, label) in enumerate(zip(runs["split"], runs["label"], strict=True)):
        size, samples = totals[run], runs["samples"][run]
        small = sharing and size <= room // _SMALL_SHARE
        if shared and small and shared.split == split and shared.size + size <= room:
            shared = Cut(split, None, shared.samples + samples, shared.size + size)
            continue
        if shared:
            yield shared
        shared = Cut(split, label, samples, size) if small else None
        if not small:
            own = sizes[edges[run] : edges[run + 1]]
            for some in batches(own, room):
                yield Cut(split, label, some.stop - some.start, int(own[some].sum()))
    if shared:
        yield shared


def _slug(name: ClassName) -> str:
    ascii_name = unicodedata.normalize("NFKD", display(name)).encode("ascii", "ignore").decode()
    return "-".join(re.findall("[a-z0-9]+", ascii_name.lower()))[:40].strip("-") or "class"


def name_shards(cuts: Sequence[Cut], classes: Sequence[ClassName], part: str) -> Iterator[Shard]:
    """Shards whose checksum is still to come. The code keeps names unique, the slug readable."""
    used: Counter[str] = Counter()
    for split, label, samples, size in cuts:
        if label is None or label == UNKNOWN:
            what = "shared" if label is None else "unlabelled"
        else:
            what = f"{label:04d}-{_slug(classes[label])}"
        stem = f"{SPLITS[split]}/{SPLITS[split]}-{what}-{part}"
        yield Shard(
            f"{stem}-{used[stem]:04d}.tar", size + len(tar.END), 0, samples, SPLITS[split], label
        )
        used[stem] += 1
