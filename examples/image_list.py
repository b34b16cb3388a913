"""Learn an embedding from a list of labelled images, in batches of P classes by K images.

Needs the `images` extra.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from shardify import convert, wds_loader

P, K = 4, 4


def make_list(root: Path) -> Path:
    rng = np.random.default_rng(0)
    lines = []
    for label, count in enumerate([80, 40, 20, 10, 10, 5]):
        (root / f"object {label}").mkdir(parents=True)
        colour = rng.integers(60, 196, 3)
        for number in range(count):
            name = f"object {label}/frame_{number:04}.png"
            pixels = colour + rng.integers(-60, 60, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name)
            lines.append(f"{name} {label}\n")
    (root / "images.txt").write_text("".join(lines))
    return root / "images.txt"


def centre(sample: dict) -> dict:
    return sample | {"image": sample["image"] - 0.5}


def main(folder: Path) -> list[float]:
    convert(make_list(folder / "images"), folder / "out")
    loader = wds_loader(
        folder / "out",
        batch_size=P * K,
        classes_per_batch=P,
        ratios="balanced",
        epoch_size=30 * P * K,
        decode="torchrgb",
        sample_transform=centre,
    )

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for batch in loader:
        points = model(batch["image"])
        distances = torch.cdist(points, points)
        same = batch["label"][:, None] == batch["label"]
        # The batch-hard triplet loss: the farthest of an image's class against the nearest other.
        farthest = distances.masked_fill(~same, 0).amax(1)
        nearest = distances.masked_fill(same, torch.inf).amin(1)
        loss = torch.nn.functional.softplus(farthest - nearest).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
