"""Call a modification from raw signal: npz chunks at 1:5, padded, with soft labels."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from shardify import Pad, SoftLabels, convert, wds_loader


def make_chunks(root: Path) -> None:
    rng = np.random.default_rng(0)
    for folder, files in {"train/pos": 1, "train/neg": 8, "val/pos": 1, "val/neg": 1}.items():
        (root / folder).mkdir(parents=True)
        for number in range(files):
            lengths = rng.integers(20, 65, 200)
            signal = rng.normal(folder.endswith("pos"), 1, (200, 64)).astype(np.float32)
            signal[np.arange(64) >= lengths[:, None]] = 0
            score = rng.uniform(0.5, 1, 200).astype(np.float32)
            path = root / folder / f"{number}.npz"
            np.savez_compressed(path, signal=signal, signal_length=lengths, score=score)


def main(folder: Path) -> list[float]:
    make_chunks(folder / "chunks")
    convert(folder / "chunks", folder / "out")

    # A positive's target runs from 0.5 at a score of 0 to 1 at a score of 1.
    collate = SoftLabels(
        score="score", targets={"neg": 0, "pos": (0.5, 1)}, collate=Pad(multiple=8)
    )
    loader = wds_loader(folder / "out", batch_size=48, ratios={"pos": 1, "neg": 5}, collate=collate)

    torch.manual_seed(0)
    model = torch.nn.Conv1d(1, 1, kernel_size=5, padding=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for batch in loader:
        steps = model(batch["signal"].unsqueeze(1)).squeeze(1)
        logits = (steps * batch["signal_mask"]).sum(1) / batch["signal_length"]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["target"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
