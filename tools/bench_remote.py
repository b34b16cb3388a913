#!/usr/bin/env python
"""Load packed shards from a server on loopback, with and without latency, and print a table.

The server is a process of its own, which answers range requests with `sendfile` and counts what it
sends. It ignores signatures, so it stands in for S3 as well as for a web server.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

HOST = "127.0.0.1"
BUCKET = "bucket"
S3_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": HOST,
}
LATENCY, REQUESTS, BYTES = range(3)


def serve(listener: socket.socket, root: Path, shared) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        if shared[LATENCY]:
            await asyncio.sleep(shared[LATENCY])
        path = root / head.split()[1].partition("?")[0].removeprefix(f"/{BUCKET}/")
        size = path.stat().st_size
        if span := re.search(r"(?i)range: bytes=(\d+)-(\d+)", head):
            first, count = int(span[1]), int(span[2]) + 1 - int(span[1])
            status = f"206 Partial Content\r\nContent-Range: bytes {span[1]}-{span[2]}/{size}"
        else:
            first, count, status = 0, size, "200 OK"
        shared[REQUESTS] += 1
        shared[BYTES] += count
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {count}\r\n\r\n".encode())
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
    cells: int
    seconds: float
    cpu_seconds: float
    requests: float
    bytes: float


def run_epoch(loader, shared, latency: float) -> Epoch:
    """A whole epoch, from before its first request."""
    shared[:] = latency, 0, 0
    began, cpu = time.perf_counter(), time.process_time()
    cells = sum(len(batch["index"]) for batch in loader)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return Epoch(cells, seconds, cpu, shared[REQUESTS], shared[BYTES])


def request_cost(url: str, options: dict, shared) -> float:
    """The client's processor time for one small request, in seconds."""
    import numpy as np

    from shardify._store.catalog import Catalog
    from shardify._store.shard_set import open_storage
    from shardify._store.storage import Ranges

    shared[LATENCY], count = 0, 1000
    catalog = Catalog.open(open_storage(url, options))
    zeros = np.zeros(count, np.int64)
    ranges = Ranges(catalog.shard_files, zeros, zeros, zeros + 512)
    with contextlib.closing(catalog.storage.fresh()) as storage:
        for _ in ("to connect", "to measure"):
            began = time.process_time()
            storage.fetch(ranges)(0, count, np.empty(512 * count, np.uint8))
        return (time.process_time() - began) / count


def make_shards(work: Path, cells: int) -> Path:
    from atlas import write_atlas

    import shardify

    out = work / f"remote-{cells}"
    if not (out / "manifest.json").is_file():
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            source = write_atlas(Path(scratch) / "atlas.h5ad", cells)
            shardify.convert(source, out, label="cell_type", encoding="packed", overwrite=True)
    return out


def measure(out: Path, endpoint: str, shared, latency: float, repeats: int) -> None:
    import shardify

    keys = {"key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}
    places = {
        "http": (f"{endpoint}/{BUCKET}/{out.name}", {}),
        "s3": (f"s3://{BUCKET}/{out.name}", {"endpoint_url": endpoint, **keys}),
    }
    cells = len(shardify.open_shards(out))
    cell_bytes = sum(path.stat().st_size for path in out.rglob("*.tar")) / cells
    print(
        f"{cells:,} cells of {cell_bytes:,.0f} bytes; sparse batches; median of {repeats} epochs\n"
    )
    print(
        f"| client | ratios | cells/s, no latency | cells/s at {latency * 1000:g} ms | ratio "
        "| bytes fetched / delivered | requests / 1,000 cells | CPU µs / cell |"
    )
    print("| --- | --- |" + " ---: |" * 6)
    for _ in shardify.wds_loader(out, collate="sparse"):
        pass  # compiles the kernels and fills the page cache
    for client, (url, options) in places.items():
        for ratios in ("natural", "balanced"):
            shared[LATENCY] = 0
            loader = shardify.wds_loader(
                url, ratios=ratios, collate="sparse", storage_options=options
            )
            # In turns, so that a slow spell of the machine falls on both.
            pairs = [[run_epoch(loader, shared, s) for s in (0, latency)] for _ in range(repeats)]
            near, far = (
                Epoch(*map(statistics.median, zip(*epochs, strict=True)))
                for epochs in zip(*pairs, strict=True)
            )
            print(
                f"| {client} | {ratios} | {near.cells / near.seconds:,.0f} "
                f"| {far.cells / far.seconds:,.0f} | {near.seconds / far.seconds:.2f} "
                f"| {far.bytes / (far.cells * cell_bytes):.2f} "
                f"| {1000 * far.requests / far.cells:.0f} "
                f"| {1e6 * far.cpu_seconds / far.cells:.0f} |",
                flush=True,
            )
    costs = [
        f"{name} {1e6 * request_cost(*place, shared):,.0f} µs" for name, place in places.items()
    ]
    print(f"\nThe client's CPU time for one small request: {', '.join(costs)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=100_000, help="default: 100000")
    add("--latency", type=float, default=30, help="milliseconds a request; default: 30")
    add("--repeats", type=int, default=3, help="default: 3")
    add("--work", type=Path, help="keeps the shards for the next run; default: a temporary folder")
    args = parser.parse_args()
    if args.cells < 1000 or args.repeats < 1 or args.latency <= 0:
        parser.error("--cells must be 1000 or more, --repeats 1 or more, and --latency above 0")
    os.environ.update(S3_ENVIRONMENT)
    warnings.filterwarnings("ignore", module="shardify|torch")

    context = multiprocessing.get_context("spawn")
    shared = context.RawArray("d", 3)
    with tempfile.TemporaryDirectory() as scratch, socket.create_server((HOST, 0)) as listener:
        work = args.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        out = make_shards(work, args.cells)
        server = context.Process(target=serve, args=(listener, work, shared), daemon=True)
        server.start()
        try:
            endpoint = f"http://{HOST}:{listener.getsockname()[1]}"
            measure(out, endpoint, shared, args.latency / 1000, args.repeats)
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
