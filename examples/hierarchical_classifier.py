"""Train on labels of mixed depth, and write the predictions for new cells into their obs.

python examples/hierarchical_classifier.py train reference.h5ad model/
python examples/hierarchical_classifier.py predict model/ new.h5ad annotated.h5ad

The model predicts the hierarchy's leaves. A cell labelled "T cell" is right under any kind of
T cell. The reference needs Cell Ontology ids, and training needs shardify[ontology].
"""

import argparse
import tempfile
from pathlib import Path

import anndata
import pandas as pd
import torch
from torch import nn

from shardify import Dense, Schema, Temperature, convert, wds_loader

LOGGED = Dense(normalize=1e4, log1p=True, measured=False)


def hierarchical_loss(logits: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """The negative log of the probability of all the leaves that each cell's label allows."""
    return -logits.log_softmax(1).masked_fill(~allowed, -torch.inf).logsumexp(1).mean()


def train(reference: Path, model_folder: Path, epochs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shards = convert(reference, Path(folder) / "shards")
        schema = shards.schema
        hierarchy = schema.class_hierarchy()
        leaves_under = hierarchy.descendant_matrix()[:, : len(hierarchy.leaves)]
        loader = wds_loader(shards, batch_size=64, ratios=Temperature(0.5), collate=LOGGED)

        torch.manual_seed(0)
        model = nn.Linear(len(shards.var), len(hierarchy.leaves))
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
        for epoch in range(epochs):
            total = 0.0
            for batch in loader:
                allowed = leaves_under[hierarchy.leaf_first(batch["label"])]
                loss = hierarchical_loss(model(batch["x"]), allowed)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    model_folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), model_folder / "weights.pt")
    schema.save(model_folder / "model.schema")


def predict(model_folder: Path, cells: Path, annotated: Path) -> None:
    """Needs neither the shards nor the ontology. The new file may have other genes."""
    schema = Schema.load(model_folder / "model.schema")
    hierarchy = schema.class_hierarchy()
    model = nn.Linear(len(schema.var), len(hierarchy.leaves))
    model.load_state_dict(torch.load(model_folder / "weights.pt"))

    adata = anndata.read_h5ad(cells)
    with torch.no_grad():
        batches = wds_loader(adata, like=schema, collate=LOGGED)
        confidence, leaf = torch.cat([model(b["x"]).softmax(1) for b in batches]).max(1)
    # The batches came in the AnnData's own order.
    names = [hierarchy.name(term) for term in hierarchy.leaves]
    adata.obs["predicted_cell_type"] = pd.Categorical.from_codes(leaf.numpy(), names)
    adata.obs["predicted_probability"] = confidence.numpy()
    adata.write_h5ad(annotated)
    print(adata.obs["predicted_cell_type"].value_counts().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    training, predicting = commands.add_parser("train"), commands.add_parser("predict")
    training.add_argument("reference", type=Path, help="an h5ad file of labelled raw counts")
    training.add_argument("model", type=Path, help="a folder for the weights and the schema")
    training.add_argument("--epochs", type=int, default=15)
    predicting.add_argument("model", type=Path, help="the folder that `train` wrote")
    predicting.add_argument("cells", type=Path, help="an h5ad file of raw counts")
    predicting.add_argument("annotated", type=Path, help="the h5ad file to write")
    args = parser.parse_args()
    if args.command == "train":
        train(args.reference, args.model, args.epochs)
    else:
        predict(args.model, args.cells, args.annotated)


if __name__ == "__main__":
    main()
