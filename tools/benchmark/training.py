"""How long the steps of a real model wait for their batches, on any torch device."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from benchmark import disk
from benchmark.loaders import TARGET_SUM

HIDDEN = 256
TIMED_SECONDS = 3

Epoch = Callable[[], Iterable[tuple[torch.Tensor, torch.Tensor]]]


def on_shardify(store: str, target: str, classes: int, **options: Any) -> dict:
    """Train on the device `target`. Without `device=`, the loop moves the batches."""
    from benchmark.loaders.shardify import make_loader

    loader = make_loader(store, **options)
    disk.read_through(store)
    return waiting(lambda: ((b["x"].to(target), b["label"].to(target)) for b in loader), classes)


def on_annbatch(
    store: str, target: str, classes: int, columns: list[int] | None = None, **settings: Any
) -> dict:
    """As annbatch's docs advise: sparse torch batches, which are made dense on the device."""
    from benchmark.loaders.annbatch import make_loader

    loader = make_loader(store, "natural", to="torch", **settings)
    chosen = torch.tensor(columns, device=target) if columns else None
    disk.read_through(store)

    def epoch() -> Iterator[tuple]:
        for batch in loader:
            x = batch["X"].to(target).to_dense()
            labels = torch.tensor(batch["obs"]["cell_type"].array.codes, dtype=torch.int64)
            yield x if chosen is None else normalised(x, chosen), labels.to(target)

    return waiting(epoch, classes)


def normalised(x: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return (x[:, columns] * (TARGET_SUM / x.sum(dim=1, keepdim=True))).log1p_()


def waiting(epoch: Epoch, classes: int) -> dict:
    """Time whole epochs of training, and as many steps on a batch that is already on the device.

    The wait is the difference. A GPU runs behind its program, so the time spent in `next` would
    count waits that cost nothing, and miss the copies and kernels that the loader queues.
    """
    first = next(iter(epoch()))
    model = torch.nn.Sequential(
        torch.nn.Linear(first[0].shape[1], HIDDEN),
        torch.nn.LayerNorm(HIDDEN),
        torch.nn.ReLU(),
        torch.nn.Linear(HIDDEN, classes),
    ).to(first[0].device)
    optimiser = torch.optim.AdamW(model.parameters())

    def train(batches: Iterable[tuple]) -> tuple[float, list[int]]:
        sizes, start = [], time.perf_counter()
        for x, labels in batches:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            sizes.append(len(labels))
        next(model.parameters())[0, 0].item()  # This returns once the device has caught up.
        return time.perf_counter() - start, sizes

    train(epoch())
    loading, resident, sizes = 0.0, 0.0, []
    while loading < TIMED_SECONDS:
        seconds, some = train(epoch())
        loading += seconds
        resident += train((first[0][:size], first[1][:size]) for size in some)[0]
        sizes += some
    return {
        "rate": sum(sizes) / loading,
        "step": resident / len(sizes),
        "wait": (loading - resident) / len(sizes),
        "waiting": 1 - resident / loading,
    }
