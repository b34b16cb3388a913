#!/usr/bin/env python
"""Load cells from a server on loopback, beside Mosaic streaming and litdata, and print tables.

The server is a process of its own, which answers range requests with `sendfile` and counts what it
sends. It ignores signatures, so it stands in for S3 as well as for a web server.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmark.child import RunFailed, call, usable_cores
from benchmark.environments import python_of

HOST = "127.0.0.1"
BUCKET = "bucket"
S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": HOST,
}
LATENCY, REQUESTS, BYTES, TAR_REQUESTS = range(4)
STAMPS = 'ETag: "0"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT'

CORES = usable_cores()
SHARD_BYTES = 64 << 20
"""The size of a shard that both peers recommend."""
PEERS = {
    "litdata": [(CORES, 4), (CORES, 16), (0, 16)],
    "mosaic": [(CORES, 2048), (CORES, 16_384), (0, 2048)],
}
"""The settings to try: workers, and `max_pre_download` or `predownload`."""


def serve(listener: socket.socket, root: Path, shared) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        if shared[LATENCY]:
            await asyncio.sleep(shared[LATENCY])
        path = root / head.split()[1].partition("?")[0].removeprefix(f"/{BUCKET}/")
        if not path.is_file():
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        size = path.stat().st_size
        if span := re.search(r"(?i)range: bytes=(\d+)-(\d*)", head):
            first, last = int(span[1]), min(int(span[2] or size), size - 1)
            status = f"206 Partial Content\r\nContent-Range: bytes {first}-{last}/{size}"
        else:
            first, last, status = 0, size - 1, "200 OK"
        count = last + 1 - first
        writer.write(f"HTTP/1.1 {status}\r\n{STAMPS}\r\nContent-Length: {count}\r\n\r\n".encode())
        shared[REQUESTS] += 1
        shared[TAR_REQUESTS] += path.suffix == ".tar"
        if head.startswith("GET"):
            shared[BYTES] += count
            with path.open("rb") as file:
                await asyncio.get_running_loop().sendfile(writer.transport, file, first, count)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                await answer(reader, writer)

    async def run() -> None:
        await (await asyncio.start_server(converse, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(run())


class Epoch(NamedTuple):
    rate: float
    first_batch: float
    requests: float
    bytes: float
    tar_requests: float = 0


def run_epoch(loader, shared) -> Epoch:
    """A whole epoch, from before its first request."""
    shared[REQUESTS:] = 0, 0, 0
    began, cells, first = time.perf_counter(), 0, None
    for batch in loader:
        cells, first = cells + len(batch["index"]), first or time.perf_counter() - began
    return Epoch(cells / (time.perf_counter() - began), first, *shared[REQUESTS:])


def median(epochs) -> Epoch:
    return Epoch(*map(statistics.median, zip(*epochs, strict=True)))


def print_row(name: str, epoch: Epoch) -> None:
    print(
        f"| {name} | {epoch.rate:,.0f} | {epoch.first_batch:.2f} | {epoch.requests:,.0f} "
        f"| {epoch.bytes / 1e6:,.0f} |",
        flush=True,
    )


def make_shards(work: Path, cells: int) -> Path:
    from atlas import write_atlas

    import shardify

    out = work / f"remote-{cells}"
    if not (out / "manifest.json").is_file():
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            source = write_atlas(Path(scratch) / "atlas.h5ad", cells)
            shardify.convert(source, out, label="cell_type", encoding="packed", overwrite=True)
    return out


def make_peer_shards(work: Path, out: Path, peer: str) -> Path:
    """Write the same cells in the peer's format, in a random order."""
    import shardify

    theirs = work / f"{out.name}-{peer}"
    if (theirs / "index.json").is_file():
        return theirs
    shutil.rmtree(theirs, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=work) as cells:
        labels, sizes = [], []
        with Path(cells, "cells.bin").open("wb") as stream:
            for batch in shardify.wds_loader(out, collate="sparse"):
                x = batch["x"]
                entries = np.array([x.col_indices().numpy(), x.values().numpy()]).astype(np.uint16)
                rows = np.split(entries, x.crow_indices().numpy()[1:-1], axis=1)
                sizes += [stream.write(row.tobytes()) for row in rows]
                labels += batch["label"].tolist()
        np.save(Path(cells, "labels_and_ends"), [labels, np.cumsum(sizes)])
        options = {"peer": peer, "cells": cells, "out": theirs, "shard_bytes": SHARD_BYTES}
        call("streaming_peers.write", python=python_of(peer, work / "peers"), **options)
    return theirs


def measure_ours(out: Path, endpoint: str, shared, repeats: int) -> None:
    import shardify

    s3, cache = f"s3://{BUCKET}/{out.name}", out.with_name("cache")
    size = sum(path.stat().st_size for path in out.rglob("*.tar"))

    def loader(place, **options):
        return shardify.wds_loader(place, collate="sparse", **options)

    def one_round() -> dict[str, Epoch]:
        shutil.rmtree(cache, ignore_errors=True)
        whole = loader(s3, cache_dir=cache / "whole")
        half = loader(s3, cache_dir=cache / "half", cache_size=size // 2)
        run_epoch(half, shared)
        loaders = {
            "no cache": loader(s3),
            "no cache, over plain HTTP": loader(f"{endpoint}/{BUCKET}/{out.name}"),
            "no cache, balanced": loader(s3, ratios="balanced"),
            "empty cache": whole,
            "full cache of half the size": half,
            "warm cache": whole,
            "from a local folder": loader(out),
        }
        return {name: run_epoch(one, shared) for name, one in loaders.items()}

    run_epoch(loader(out), shared)  # This compiles the kernels and fills the page cache.
    rounds = [one_round() for _ in range(repeats)]  # In turns, so that slow spells fall on all.
    for name in rounds[0]:
        print_row(f"shardify, {name}", median(epochs[name] for epochs in rounds))
    if asked := sum(epochs["warm cache"].tar_requests for epochs in rounds):
        raise SystemExit(f"A warm cache made {asked:.0f} requests for tars.")
    shutil.rmtree(cache)


def measure_peer(work: Path, out: Path, peer: str, shared) -> None:
    """Try each setting once, and print the best cold epoch and the best warm one."""
    import shardify

    theirs, shards = make_peer_shards(work, out, peer), shardify.open_shards(out)
    options = {"peer": peer, "url": f"s3://{BUCKET}/{theirs.name}", "genes": len(shards.var)}
    options |= {"python": python_of(peer, work / "peers"), "epochs": 2}
    cold, warm = [], []
    for workers, ahead in PEERS[peer]:
        shared[REQUESTS:] = 0, 0, 0
        try:
            epochs = call("streaming_peers.load", workers=workers, ahead=ahead, **options)
        except RunFailed as error:
            print(f"{peer} fails with {workers} workers, {ahead} ahead: {error}", file=sys.stderr)
            continue
        print(peer, workers, ahead, epochs, file=sys.stderr)
        # The second epoch finds all shards in the cache, so the requests are those of the first.
        traffic = shared[REQUESTS:TAR_REQUESTS], (0, 0)
        for found, epoch, counts in zip((cold, warm), epochs, traffic, strict=True):
            assert epoch["cells"] >= len(shards), f"{peer} gave only {epoch['cells']} cells"
            rate = epoch["cells"] / epoch["seconds"]
            found.append(
                (Epoch(rate, epoch["first"], *counts), f"{workers} workers, {ahead} ahead")
            )
    if not cold:
        raise SystemExit(f"{peer} has failed at every setting.")
    for name, found in ("empty cache", cold), ("warm cache", warm):
        best, setting = max(found)
        print_row(f"{peer}, {name} ({setting})", best)


def measure_clients(work: Path, out: Path, endpoint: str) -> None:
    """Print the client's processor time for one request, with many in flight."""
    from shardify._store.catalog import Catalog
    from shardify._store.shard_set import open_storage
    from shardify._store.storage import Ranges

    catalog, count = Catalog.open(open_storage(f"s3://{BUCKET}/{out.name}", {})), 2000
    file, zeros = max(catalog.shard_files, key=lambda file: file.size), np.zeros(count, np.int64)
    print("\n| CPU µs a request to S3 | shardify | obstore |\n| --- | ---: | ---: |")
    for size in 512, min(128 << 10, file.size):
        with catalog.storage.fresh() as storage:
            buffer = np.empty(size * count, np.uint8)
            for _ in ("to connect", "to measure"):
                began = time.process_time()
                storage.fetch(Ranges([file], zeros, zeros, zeros + size))(0, count, buffer)
            ours = (time.process_time() - began) / count
        place = {"endpoint": endpoint, "bucket": BUCKET, "key": f"{out.name}/{file.path}"}
        python = python_of("litdata", work / "peers")  # It has obstore.
        theirs = call(
            "streaming_peers.obstore_cost", python=python, size=size, count=count, **place
        )
        print(f"| {size:,} bytes | {1e6 * ours:,.0f} | {1e6 * theirs:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=100_000, help="default: 100000")
    add("--latency", type=float, default=30, help="milliseconds a request; default: 30")
    add("--repeats", type=int, default=3, help="default: 3")
    parts = ["shardify", *PEERS, "clients"]
    add("--only", nargs="+", choices=parts, default=parts, help="default: all")
    add("--work", type=Path, help="keeps shards and peers; default: a temporary folder")
    args = parser.parse_args()
    if args.cells < 1000 or args.repeats < 1 or args.latency <= 0:
        parser.error("--cells must be 1000 or more, --repeats 1 or more, and --latency above 0")
    os.environ.update(S3_ENVIRONMENT)
    warnings.filterwarnings("ignore", module="shardify|torch")

    context = multiprocessing.get_context("spawn")
    shared = context.RawArray("d", 4)
    with tempfile.TemporaryDirectory() as scratch, socket.create_server((HOST, 0)) as listener:
        work = (args.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        out = make_shards(work, args.cells)
        server = context.Process(target=serve, args=(listener, work, shared), daemon=True)
        server.start()
        try:
            endpoint = f"http://{HOST}:{listener.getsockname()[1]}"
            os.environ.update(AWS_ENDPOINT_URL=endpoint, S3_ENDPOINT_URL=endpoint)
            shared[LATENCY] = args.latency / 1000
            print(f"| {args.latency:g} ms a request | cells/s | first batch, s | requests | MB |")
            print("| --- |" + " ---: |" * 4)
            if "shardify" in args.only:
                measure_ours(out, endpoint, shared, args.repeats)
            for peer in PEERS:
                if peer in args.only:
                    measure_peer(work, out, peer, shared)
            if "clients" in args.only:
                measure_clients(work, out, endpoint)
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
