"""The work that is measured. Each function runs in a process of its own, under a memory cap."""

import hashlib
import os
import resource
import signal
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardify
from benchmark.child import peak_memory

MEMORY_CAP = 3_000_000_000
CHECKPOINT_STEPS = 100
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def _measured(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Have the kernel refuse this process, and each one that it starts, more than the cap."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore")
    start, cpu = time.perf_counter(), time.process_time()
    found = work()
    seconds = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}
    return seconds | {"memory": peak_memory()} | found


def _convert(inputs: str, out: str, **options: Any) -> dict[str, Any]:
    shards = shardify.convert(inputs, out, quiet=True, **options)
    # The manifest has a checksum of every other file.
    digest = hashlib.sha256(Path(out, "manifest.json").read_bytes()).hexdigest()
    return {"cells": len(shards), "classes": len(shards.classes), "digest": digest}


def on_threads(inputs: str, out: str, **options: Any) -> dict[str, Any]:
    return _measured(lambda: _convert(inputs, out, **options))


def on_dask(inputs: str, out: str, **options: Any) -> dict[str, Any]:
    """`memory` is that of this process, which plans, lays out and also runs Dask's scheduler."""
    from distributed import Client, LocalCluster

    def work() -> dict[str, Any]:
        workers = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "memory_limit": 0}
        with (
            LocalCluster(**workers, **_LOOPBACK, scheduler_kwargs={"dashboard": False}) as cluster,
            Client(cluster) as client,
        ):
            found = _convert(inputs, out, scheduler=cluster.scheduler_address, **options)
            return found | {"worker_memory": max(client.run(peak_memory).values())}

    return _measured(work)


def dry_run(inputs: str, out: str, **options: Any) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        if problems := shardify.preview(inputs, **options)["problems"]:
            raise RuntimeError(problems)
        return {}

    return _measured(work)


def appends(inputs: list[str], out: str, **options: Any) -> list[float]:
    """Convert the first input, and append each other one. Return the seconds of each append."""
    warnings.simplefilter("ignore")
    shardify.convert(inputs[0], out, quiet=True, **options)
    seconds = []
    for path in inputs[1:]:
        start = time.perf_counter()
        shardify.convert(path, out, quiet=True, append=True)
        seconds.append(time.perf_counter() - start)
    return seconds


def train(path: str, sets: bool, folder: str, kill: bool) -> dict[str, Any]:
    """Train a small classifier of cell lines for an epoch, from any checkpoint in `folder`.

    Each step adds a line to the file `steps` there: its number, its cells, a checksum of the batch
    and the loss. With `kill`, the process dies by SIGKILL midway, between two checkpoints.
    """
    import torch

    def work() -> dict[str, Any]:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        shards, checkpoint = shardify.open_shards(path), Path(folder, "checkpoint.pt")
        loader = _loader(shards, sets)
        lines = len(shards.schema.encoders["cell_line_id"])
        model = torch.nn.EmbeddingBag(len(shards.var), lines, mode="sum", sparse=True)
        torch.nn.init.zeros_(model.weight)
        steps, first = len(loader), 0
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
            first = saved["step"]
        with Path(folder, "steps").open("a", buffering=1) as log:
            for step, batch in enumerate(loader, first):
                genes, targets = (
                    batch["genes"].flatten(0, -2),
                    batch["obs"]["cell_line_id"].flatten(),
                )
                loss = _step(model, genes, batch["mask"].flatten(0, -2), targets)
                checksum = zlib.crc32(batch["index"].numpy(), zlib.crc32(genes.numpy()))
                print(step, len(genes), checksum, loss, file=log)
                if (step + 1) % CHECKPOINT_STEPS == 0:
                    state = {"model": model.state_dict(), "loader": loader.state_dict()}
                    torch.save(state | {"step": step + 1}, checkpoint)
                if kill and step > steps // 2 and step % CHECKPOINT_STEPS == CHECKPOINT_STEPS // 4:
                    os.kill(os.getpid(), signal.SIGKILL)
        return {"steps": steps, "first": first}

    return _measured(work)


def _loader(shards: shardify.ShardSet, sets: bool) -> Any:
    options: dict[str, Any] = {"batch_size": 4096, "ratios": "balanced"}
    if sets:
        controls = {"controls": "drug == 'DMSO_TF'", "match": ["cell_line_id", "plate"]}
        options = {"batch_size": 128, "sets": shardify.Sets(32, **controls, unmatched="drop")}
    return shardify.wds_loader(
        shards, obs=["cell_line_id"], collate=shardify.Tokens(k=64), **options
    )


def _step(model: Any, genes: Any, mask: Any, targets: Any) -> float:
    """Learn from every eighth cell, so that the epoch's time is mostly the loader's."""
    import torch

    scores = model(genes[::8].clamp(min=0), per_sample_weights=mask[::8].float())
    loss = torch.nn.functional.cross_entropy(scores, targets[::8])
    loss.backward()
    with torch.no_grad():
        model.weight.sub_(model.weight.grad, alpha=2.0)
    model.zero_grad()
    return loss.item()
