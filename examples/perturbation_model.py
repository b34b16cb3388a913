"""Train a small set-to-set model on a CRISPR screen, and predict perturbations that it never saw.

python examples/perturbation_model.py perturbench.h5ad

The model turns a set of control cells into a set of perturbed ones. It knows a perturbation by its
target genes, so it can only predict a new combination from the members that it has seen. It is
scored against two baselines: no effect, and the mean effect of the line's training perturbations.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from shardify import Sets, convert, wds_loader

CONTROLS = "condition == 'control'"
GROUPS = {"by": ["cell_type", "condition"], "controls": CONTROLS, "match": "cell_type"}


class SetModel(nn.Module):
    """Adds an effect to each control cell, which depends on the cell, its set and the targets."""

    def __init__(self, genes: int, targets: int, width: int = 64) -> None:
        super().__init__()
        self.cells, self.targets = nn.Linear(genes, width), nn.Linear(targets, width, bias=False)
        self.attention = nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True)
        self.effects = nn.Linear(width, genes)
        # Start with no effect. A target that training never sees then adds nothing.
        for weights in (self.targets.weight, self.effects.weight, self.effects.bias):
            nn.init.zeros_(weights)

    def forward(self, controls: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.cells(controls) / 4 + self.targets(targets)[:, None]
        return controls + self.effects(self.attention(hidden))


def energy_distance(predicted: torch.Tensor, observed: torch.Tensor) -> torch.Tensor:
    """Compare sets as distributions, since no cell is measured both before and after."""
    return 2 * torch.cdist(predicted, observed).mean() - torch.cdist(predicted, predicted).mean()


def targets_of(loader, members: pd.Index) -> torch.Tensor:
    """Return a row for each of the loader's groups, with a 1 for each gene that it targets."""
    table = loader.groups["condition"].astype(str).str.get_dummies("+")
    return torch.tensor(table.reindex(columns=members, fill_value=0).to_numpy("float32"))


def group_means(shards, split: str, model: SetModel, members: pd.Index):
    """Return a split's groups, and their mean observed, control and predicted profiles."""
    loader = wds_loader(shards, split=split, sets=Sets(32, **GROUPS), batch_size=16, shuffle=False)
    targets, cells = targets_of(loader, members), torch.tensor(loader.summary()["samples"].values)
    sums = torch.zeros(3, len(cells), len(loader.var))
    for batch in loader:
        controls, groups = batch["control"]["x"], batch["group"]
        profiles = torch.stack([batch["x"], controls, model(controls, targets[groups]).detach()])
        sums.index_add_(1, groups, (profiles * batch["valid"][..., None]).sum(2))
    return loader.groups, *(sums / cells[:, None])


def held_out_errors(h5ad: Path, folder: Path, seed: int, epochs: int) -> pd.DataFrame:
    """Return each held-out group's squared error of its mean profile, for each predictor."""
    split = {"split_by": "condition", "combination_separator": "+", "train_where": CONTROLS}
    shards = convert(h5ad, folder, label=GROUPS["by"], test=0.2, seed=seed, quiet=True, **split)
    members = shards.obs["condition"].astype(str).str.get_dummies("+").columns
    loader = wds_loader(shards, sets=Sets(32, **GROUPS), batch_size=8, ratios="balanced", seed=seed)
    torch.manual_seed(seed)
    model, targets = SetModel(len(shards.var), len(members)), targets_of(loader, members)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            predicted = model(batch["control"]["x"], targets[batch["group"]])
            optimiser.zero_grad()
            energy_distance(predicted, batch["x"]).backward()
            optimiser.step()
            schedule.step()

    groups, observed, controls, _ = group_means(shards, "train", model, members)
    effects = pd.DataFrame(observed - controls).groupby(groups["cell_type"], observed=False).mean()
    groups, observed, controls, predicted = group_means(shards, "test", model, members)
    mean_effects = torch.tensor(effects.loc[groups["cell_type"]].fillna(0).to_numpy())
    guesses = {"controls": controls, "mean effect": controls + mean_effects, "model": predicted}
    errors = {name: (guess - observed).square().sum(1) for name, guess in guesses.items()}
    seen = shards.obs.groupby("condition", observed=True)["_seen"].first()
    return pd.DataFrame(errors).assign(seen=seen[groups["condition"]].to_numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="logged values, with a cell_type and a condition")
    parser.add_argument("--seeds", type=int, default=5, help="each makes another split")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        errors = pd.concat(
            held_out_errors(args.h5ad, Path(folder, str(seed)), seed, args.epochs)
            for seed in range(args.seeds)
        )
    print("Squared error of a held-out group's mean profile, by its targets seen in training")
    by_seen = pd.concat([errors, errors.assign(seen="all")]).groupby("seen")
    print(by_seen.mean().astype(float).round(2).assign(groups=by_seen.size()).to_string())


if __name__ == "__main__":
    main()
