"""Train a tiny transformer to tell cell types from gene tokens and their places in the genome.

python examples/train_transformer.py cells.h5ad gencode.gtf.gz --label cell_type
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

from shardify import Tokens, convert, wds_loader


class CellTransformer(nn.Module):
    def __init__(self, genes: int, positions: int, classes: int, width: int = 32):
        super().__init__()
        # Padding and unknown positions are -1, so both tables are shifted by one.
        self.gene = nn.Embedding(genes + 1, width, padding_idx=0)
        self.position = nn.Embedding(positions + 1, width, padding_idx=0)
        self.value = nn.Linear(1, width)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens = self.gene(batch["genes"] + 1) + self.position(batch["positions"] + 1)
        tokens = tokens + self.value(batch["x"].unsqueeze(-1))
        # The summary token is never padding, so even an empty cell has something to attend to.
        tokens = torch.cat([self.summary.expand(len(tokens), -1, -1), tokens], dim=1)
        padding = nn.functional.pad(~batch["mask"], (1, 0), value=False)
        return self.head(self.encoder(tokens, src_key_padding_mask=padding)[:, 0])


def train(shards, *, k: int, epochs: int) -> None:
    tokens = Tokens(k=k, order="genome", normalize=100, log1p=True)
    training = wds_loader(shards, batch_size=32, ratios="balanced", collate=tokens)
    validation = wds_loader(shards, split="val", shuffle=False, collate=tokens)

    torch.manual_seed(0)
    positions = shards.var["position_bin"].max() + 1
    model = CellTransformer(len(shards.var), positions, len(shards.classes))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(epochs):
        total = 0.0
        for batch in training:
            loss = nn.functional.cross_entropy(model(batch), batch["label"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        with torch.no_grad():
            hits = [(model(b).argmax(1) == b["label"])[b["label"] >= 0] for b in validation]
        accuracy = torch.cat(hits).float().mean()
        print(f"epoch {epoch}: loss {total / len(training):.3f}, val accuracy {accuracy:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="cells with raw counts")
    parser.add_argument("positions", type=Path, help="a GTF, GFF3, BED or table of gene positions")
    parser.add_argument("--label", default="cell_type", help="the obs column to predict")
    parser.add_argument("--tokens", type=int, default=48, help="genes to keep in each cell")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "shards"
        shards = convert(args.h5ad, out, label=args.label, val=0.2, gene_positions=args.positions)
        train(shards, k=args.tokens, epochs=args.epochs)


if __name__ == "__main__":
    main()
