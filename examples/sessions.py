"""Decode behavioural video from neural activity, with a decoder for each recording session."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

from shardify import convert, unit_scale, wds_loader

NEURONS = {"mouse1/day1": 12, "mouse1/day2": 9, "mouse2/day1": 15}


def make_sessions(root: Path) -> None:
    rng = np.random.default_rng(0)
    for session, neurons in NEURONS.items():
        folder = root / "lab" / "reach" / session
        folder.mkdir(parents=True)
        tuning = rng.normal(size=neurons)
        with h5py.File(folder / "data.hdf5", "w") as file:
            for trial in range(30):
                light = rng.random(rng.integers(10, 20))
                video = np.tile(light[:, None, None, None] * 255, (1, 1, 8, 8))
                file[f"images/trial_{trial:04}"] = video.astype(np.uint8)
                file[f"neural/trial_{trial:04}"] = np.outer(light, tuning).astype(np.float32)


def main(folder: Path) -> list[float]:
    make_sessions(folder / "data")
    shards = convert(folder / "data", folder / "out", split_blocks="8,1,1,0")

    # Two trials a step, from two sessions. Their neuron counts differ, so `neural` is a list.
    loader = wds_loader(
        shards, batch_size=2, classes_per_batch=2, field_transforms={"images": unit_scale}
    )

    torch.manual_seed(0)
    decoders = torch.nn.ModuleList(
        torch.nn.Linear(NEURONS[name.removeprefix("lab/reach/")], 64) for name in shards.classes
    )
    optimizer = torch.optim.SGD(decoders.parameters(), lr=2)
    losses = []
    for batch in loader:
        errors = []
        for row, session in enumerate(batch["label"].tolist()):
            steps = batch["images_length"][row]
            frames = decoders[session](batch["neural"][row][:steps])
            errors.append((frames - batch["images"][row][:steps].flatten(1)).square().mean())
        loss = torch.stack(errors).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
