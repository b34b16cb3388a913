"""Learn cell types from balanced batches, alone or under torchrun, and resume after a stop.

python examples/train_classifier.py scp1884.h5ad run/
torchrun --nproc-per-node 2 examples/train_classifier.py scp1884.h5ad run/

Stop it at any time: the same command goes on from the last checkpoint, with the very next batch.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardify import Dense, convert, open_shards, wds_loader

LOGGED = Dense(normalize=1e4, log1p=True)


def accuracy(model: nn.Module, shards) -> float:
    """Over all ranks, each of which reads its own part of the validation split."""
    tally = torch.zeros(2)
    with torch.no_grad():
        for batch in wds_loader(shards, split="val", shuffle="stored", collate=LOGGED):
            hits = (model(batch["x"]).argmax(1) == batch["label"])[batch["label"] >= 0]
            tally += torch.tensor([hits.sum(), len(hits)])
    if dist.is_initialized():
        dist.all_reduce(tally)
    return (tally[0] / tally[1]).item()


def save(parts: dict, path: Path) -> None:
    """By rename, so that a kill never leaves half a checkpoint."""
    partial = path.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def train(shards, checkpoint: Path, *, epochs: int, every: int, leader: bool) -> None:
    loader = wds_loader(shards, batch_size=32, ratios="balanced", collate=LOGGED)
    model = nn.Linear(len(shards.var), len(shards.classes))
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    # The loader's state is the same on every rank, so one rank saves it for all.
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(shared(batch["x"]), batch["label"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if leader and step % every == 0:
                save(parts, checkpoint)
        score = accuracy(model, shards)
        if leader:
            save(parts, checkpoint)
            print(f"epoch {epoch}: val accuracy {score:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="cells with raw counts and a cell type column")
    parser.add_argument("run", type=Path, help="a folder for the shards and the checkpoint")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    args = parser.parse_args()

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    leader = not dist.is_initialized() or dist.get_rank() == 0
    folder = args.run / "shards"
    if leader and not (folder / "manifest.json").exists():
        convert(args.h5ad, folder, val=0.2)
    if dist.is_initialized():
        dist.barrier()
    checkpoint = args.run / "checkpoint.pt"
    train(open_shards(folder), checkpoint, epochs=args.epochs, every=args.every, leader=leader)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
