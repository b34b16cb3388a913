"""Mosaic streaming, litdata and obstore for `bench_remote.py`. Each runs in its own environment.

A cell is one field of bytes, which is both loaders' cheapest: its columns and then its counts, as
uint16. Nothing is compressed, since on loopback bytes cost less than decompression would.
"""

import asyncio
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np

BATCH_SIZE = 256


def _mosaic() -> Any:
    # These parts are not used here, and would need torchvision and transformers.
    for name in ("multimodal", "text", "vision", "base.dataloader"):
        sys.modules[f"streaming.{name}"] = MagicMock()
    import streaming

    return streaming


def _samples(cells: str) -> Iterator[dict]:
    labels, ends = np.load(f"{cells}/labels_and_ends.npy").tolist()
    with Path(cells, "cells.bin").open("rb") as stream:
        for label, end in zip(labels, ends, strict=True):
            yield {"x": stream.read(end - stream.tell()), "label": label}


def write(peer: str, cells: str, out: str, shard_bytes: int) -> None:
    if peer == "mosaic":
        columns = {"x": "bytes", "label": "int"}
        with _mosaic().MDSWriter(out=out, columns=columns, size_limit=shard_bytes) as writer:
            for sample in _samples(cells):
                writer.write(sample)
        return
    from litdata.streaming import Cache

    Path(out).mkdir()
    cache = Cache(out, chunk_bytes=shard_bytes)
    for number, sample in enumerate(_samples(cells)):
        cache[number] = sample
    cache.done()
    cache.merge()


def _collate(samples: list[dict]) -> dict:
    """Return the parts of a CSR matrix. They stay narrow until they have left the worker."""
    import torch

    rows = [np.frombuffer(sample["x"], np.uint16).reshape(2, -1) for sample in samples]
    return {
        "indptr": torch.from_numpy(np.cumsum([0, *(row.shape[1] for row in rows)], dtype=np.int32)),
        "entries": torch.from_numpy(np.concatenate(rows, axis=1)),
        "label": torch.tensor([sample["label"] for sample in samples]),
    }


def _epoch(loader: Any, genes: int) -> dict:
    import torch

    began, cells, first = time.perf_counter(), 0, None
    for batch in loader:
        columns, counts = batch["entries"]
        shape = len(batch["label"]), genes
        torch.sparse_csr_tensor(batch["indptr"], columns.int(), counts.float(), shape)
        cells, first = cells + shape[0], first or time.perf_counter() - began
    return {"cells": cells, "seconds": time.perf_counter() - began, "first": first}


def load(peer: str, url: str, genes: int, workers: int, ahead: int, epochs: int) -> list[dict]:
    """Run shuffled epochs, the first with an empty cache. `ahead` is the peer's prefetch option."""
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        if peer == "mosaic":
            options = {"batch_size": BATCH_SIZE, "predownload": ahead}
            data = _mosaic().StreamingDataset(remote=url, local=cache, shuffle=True, **options)
            # Forked workers would share the connection that fetched the index, and mix up replies.
            data.streams[0]._downloader.clean_up()
            make = torch.utils.data.DataLoader
        else:
            from litdata import StreamingDataLoader, StreamingDataset
            from litdata.streaming import downloader

            # It has no option that lets its fastest client, obstore, use a server without TLS.
            downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
            data = StreamingDataset(url, cache_dir=cache, shuffle=True, max_pre_download=ahead)
            make = StreamingDataLoader
        make = partial(make, num_workers=workers, persistent_workers=workers > 0)
        loader = make(data, batch_size=BATCH_SIZE, collate_fn=_collate)
        return [_epoch(loader, genes) for _ in range(epochs)]


def obstore_cost(endpoint: str, bucket: str, key: str, size: int, count: int) -> float:
    """Return obstore's processor time for one range of an S3 object, with 96 in flight."""
    from obstore.store import S3Store

    keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    store = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True}, **keys)
    out = np.empty((count, size), np.uint8)

    async def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            out[number] = np.frombuffer(await store.get_range_async(key, start=0, end=size), "u1")

    async def run() -> float:
        for _ in ("to connect", "to measure"):
            began, numbers = time.process_time(), iter(range(count))
            await asyncio.gather(*(work(numbers) for _ in range(96)))
        seconds = time.process_time() - began
        await asyncio.sleep(0.5)  # If Python exits before its threads are idle, obstore aborts.
        return seconds / count

    return asyncio.run(run())
