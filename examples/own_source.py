"""Convert anything that Python can yield as dicts: here, sentences of tokens."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from shardify import convert, wds_loader


def sentences() -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for number in range(600):
        spam = rng.random() < 0.1
        yield {
            "__key__": f"message {number}",
            "tokens": rng.integers(1, 30 if spam else 100, rng.integers(5, 40)),
            "label": "spam" if spam else "ham",
            "sender": f"sender {number % 20}",
        }


def main(folder: Path) -> list[float]:
    shards = convert(sentences(), folder / "out", val=0.1, split_by="sender")
    loader = wds_loader(shards, batch_size=16, ratios="balanced")

    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(100, len(shards.classes), padding_idx=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    losses = []
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch["tokens"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        losses = main(Path(scratch))
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
