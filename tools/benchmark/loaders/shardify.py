"""shardify, with its defaults."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmark.child import peak_memory
from benchmark.loaders import BATCH_SIZE, BUFFER, TARGET_SUM, TOKENS

BURST = BUFFER // BATCH_SIZE
SET_SIZE = 32
# Taken before shardify is imported, so that it and numba count as the loader's memory.
BASELINE = peak_memory()


def make_loader(store: str, output: str, half_of: str | None = None, **options: Any) -> Any:
    """`half_of` names an obs column. The loader keeps every other one of its values."""
    import shardify

    batch_size = BATCH_SIZE
    if half_of:
        values = shardify.open_shards(store).read_obs([half_of])[half_of]
        options["where"] = f"{half_of} in {sorted(values.unique())[::2]}"
    if output == "sets":
        # The first class stands for the controls, which double the cells of a batch.
        options["sets"] = shardify.Sets(SET_SIZE, controls="_label == 0")
        batch_size = BATCH_SIZE // SET_SIZE
    if output in ("genes", "sets"):
        options["collate"] = shardify.Dense(normalize=TARGET_SUM, log1p=True)
    elif output == "tokens":
        options["collate"] = shardify.Tokens(k=TOKENS)
    elif output == "padded":
        options["collate"] = shardify.Pad()
    elif output != "stored":
        options["collate"] = output
    return shardify.wds_loader(store, batch_size=batch_size, shuffle_buffer=BUFFER, **options)


class load:
    def __init__(self, store: str, **options: Any) -> None:
        self.loader = make_loader(store, **options)

    def __iter__(self) -> Iterator[tuple]:
        return ((_leaves(batch), batch["label"]) for batch in self.loader)

    def reads(self) -> dict:
        reads = self.loader.reads
        return {
            "samples_a_read": reads.samples / reads.requests,
            "bytes_a_sample": reads.bytes / reads.samples,
        }


def order(store: str, ratios: str) -> tuple:
    import shardify

    loader = make_loader(store, "sparse", ratios=ratios)
    return shardify.open_shards(store).obs, [batch["index"].numpy().copy() for batch in loader]


def class_urls(store: str) -> list[list[str]]:
    import shardify

    shards = shardify.open_shards(store)
    return [[str(url) for url in shards.urls("train", name)] for name in shards.classes]


def _leaves(batch: dict) -> Iterator:
    for value in batch.values():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif not isinstance(value, torch.Tensor):
            yield from value
        elif value.is_sparse_csr:
            yield from (value.values(), value.col_indices())
        else:
            yield value
