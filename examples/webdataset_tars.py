"""Give an existing, imbalanced WebDataset exactly balanced batches."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import webdataset as wds

from shardify import convert, wds_loader


def make_tars(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(3):
        with (folder / f"data-{number:03}.tar").open("wb") as file, wds.TarWriter(file) as tar:
            for row, label in enumerate(rng.choice(3, 200, p=[0.9, 0.07, 0.03]).tolist()):
                features = rng.normal(np.arange(8) == label, 0.3).astype(np.float32)
                tar.write({"__key__": f"{number}-{row}", "npy": features, "cls": label})


def main(folder: Path) -> list[float]:
    make_tars(folder)
    shards = convert(folder / "data-{000..002}.tar", folder / "out", label="cls")
    loader = wds_loader(shards, batch_size=24, ratios="balanced", fields=["npy"], decode=True)

    torch.manual_seed(0)
    model = torch.nn.Linear(8, len(shards.classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch["npy"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
