"""Classify bags of cells, as patient-level models do, and compare them with single cells.

python examples/bag_classifier.py perturbench.h5ad

A bag is cells of one group: here a cell line with one perturbation, and in a cohort one donor. The
model pools a bag by attention and names its condition. Bags are balanced by condition, short ones
are padded, and the test cells are others than those of training.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

from shardify import Sets, convert, wds_loader


class BagClassifier(nn.Module):
    def __init__(self, mean: torch.Tensor, classes: int, width: int = 64) -> None:
        super().__init__()
        self.mean = mean
        # Without dropout, a model memorises the few bags that a small group can make.
        self.cells = nn.Sequential(nn.Dropout(0.5), nn.Linear(len(mean), width), nn.GELU())
        self.attention, self.classes = nn.Linear(width, 1), nn.Linear(width, classes)

    def forward(self, x: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
        hidden = self.cells(x - self.mean)
        scores = self.attention(hidden).masked_fill(~valid[..., None], -torch.inf)
        return self.classes((scores.softmax(1) * hidden).sum(1))


def balanced_accuracy(shards, by: list[str], label: str, size: int, steps: int) -> float:
    """Train on bags of `size` cells, and return the mean recall of the classes on test bags."""
    options = {"sets": Sets(size, by=by, short="pad"), "batch_size": 32}
    torch.manual_seed(0)
    mean = next(iter(wds_loader(shards, batch_size=2048)))["x"].mean(0)
    model = BagClassifier(mean, len(shards.classes))
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for batch in wds_loader(shards, balance_by=label, epoch_size=32 * steps, **options):
        # A bag's first cell is never padding.
        loss = nn.functional.cross_entropy(model(batch["x"], batch["valid"]), batch["label"][:, 0])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    model.eval()
    truth, predicted = [], []
    with torch.no_grad():
        for batch in wds_loader(shards, split="test", shuffle=False, **options):
            truth.append(batch["label"][:, 0])
            predicted.append(model(batch["x"], batch["valid"]).argmax(1))
    truth, predicted = torch.cat(truth), torch.cat(predicted)
    return (truth.bincount((truth == predicted).float()) / truth.bincount()).nanmean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="cells with logged values")
    parser.add_argument("--label", default="condition", help="what a bag is classified by")
    parser.add_argument("--by", nargs="+", default=["cell_type", "condition"], help="a bag's group")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shards = convert(args.h5ad, Path(folder) / "shards", label=args.label, test=0.3, quiet=True)
        for size in (1, 4, 16):
            score = balanced_accuracy(shards, args.by, args.label, size, args.steps)
            print(f"bags of {size}: balanced accuracy {score:.3f}")
    print(f"chance: {1 / len(shards.classes):.3f}")


if __name__ == "__main__":
    main()
