"""A small shard set with every kind of file and field, and every way of reading it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from builders import files_of, run_cli
from shard_sets import convert_everything, same_sample

import shardify
from shardify import open_shards, wds_loader

Read = Callable[[Path], Iterator[Any]]

KINDS: dict[str, Callable[[str, bytes], bool]] = {
    "plain tars": lambda name, data: name.endswith(".tar") and b".packed" not in data[:100],
    "packed tars": lambda name, data: name.endswith(".tar") and b".packed" in data[:100],
    "index, order and totals": lambda name, _: name.endswith(
        ("index.bin", "order.bin", "totals.bin")
    ),
    "tables": lambda name, _: name.endswith((".parquet", "annotations.json", "panels.bin")),
    "manifest": lambda name, _: name == "manifest.json",
}


def comparable(value: Any) -> Any:
    """Convert a result to something that `==` compares exactly."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if hasattr(value, "toarray"):
        return comparable(value.toarray())
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return value.to_csv() if hasattr(value, "to_csv") else value


def _batches(**options: Any) -> Read:
    def read(out: Path) -> Iterator[Any]:
        yield from wds_loader(out, split="all", batch_size=16, output="numpy", threads=1, **options)

    return read


def _rows(out: Path) -> Iterator[Any]:
    shards = open_shards(out)
    yield shards[31]
    yield from shards.__getitems__(range(len(shards)))


def _obs(out: Path) -> Iterator[Any]:
    yield open_shards(out).obs


def _var(out: Path) -> Iterator[Any]:
    shards = open_shards(out)
    yield from (shards.var, shards.gene_statistics(), shards.schema.annotations())


READS: dict[str, Read] = {
    "shuffled": _batches(collate=shardify.Dense(normalize=1e4, measured=True), fields="x"),
    "in order": _batches(shuffle=False, collate="sparse", obs="cell_type"),
    "by row": _rows,
    "obs": _obs,
    "var": _var,
}
TOKENS = _batches(collate=shardify.Tokens(k=50), fields="x", shuffle="stored")


class SmallShardSet:
    """The shard set, the bytes of its files, and what each read gives while it is intact."""

    def __init__(self, folder: Path) -> None:
        self.out = folder / "out"
        rows = convert_everything(self.out)
        assert run_cli("stats", self.out).status == run_cli("verify", self.out).status == 0
        self.files = files_of(self.out)
        assert all(map(same_sample, list(_rows(self.out))[1:], rows))
        dense = np.concatenate([batch["x"].toarray() for batch in READS["in order"](self.out)])
        np.testing.assert_array_equal(dense, [row["x"] for row in rows])
        self.expected = {way: comparable(list(read(self.out))) for way, read in READS.items()}

    def of_kind(self, kind: str) -> list[str]:
        return [name for name, data in self.files.items() if KINDS[kind](name, data)]

    def restore(self) -> None:
        for name, data in self.files.items():
            if not (self.out / name).exists() or (self.out / name).read_bytes() != data:
                (self.out / name).write_bytes(data)
