"""Compare the presets of `Tokens` with the originals' own code, value for value.

python tools/compare_presets.py [--h5ad COUNTS.h5ad] [--geneformer CHECKOUT]

scdataloader and scGPT are installed from PyPI, each in an environment of its own. Geneformer is not
on PyPI, so give a checkout of its repository. The exit status is 1 if a comparison fails.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from atlas import write_atlas
from benchmark.child import check_call
from benchmark.environments import python_of

from shardify import Tokens, convert, wds_loader

ORIGINALS = Path(__file__).parent / "benchmark" / "originals.py"
SCALED = {"norm_to": 1e4, "logp1": True}
VALUES = {"counts": {}, "scaled": SCALED, "bins": {"n_bins": 51}, "both": SCALED | {"n_bins": 51}}

SCGPT_ROUNDING = 1e-3
"""The share of bins that may differ. scGPT rounds its edges, and the released preset does not."""


def prepare(source: Path, folder: Path, cells: int) -> dict:
    """Write the cells, and made-up tables for them. The tables lack a tenth of the genes."""
    counts = sp.csr_matrix(ad.read_h5ad(source).X[:cells], dtype=np.float32)
    counts = counts[counts.getnnz(axis=1) > 20]
    rng, width = np.random.default_rng(0), counts.shape[1]
    ids = np.array([f"ENSG{number:011d}" for number in range(width + 20)], object)
    # With float32 totals, Geneformer's rounding swaps a few genes whose scores nearly tie.
    totals = np.ravel(counts.sum(1)).astype(np.int64)
    obs = pd.DataFrame({"cell_type": "any", "n_counts": totals}).rename(str)
    var = pd.DataFrame({"ensembl_id": ids[:width]}, index=ids[:width])
    ad.AnnData(counts, obs, var).write_h5ad(folder / "cells.h5ad")

    # Sixty ids are old: twenty become ids that the data lacks, and forty are added to other genes.
    unknown, known = np.split(rng.permutation(ids[:width]), [width // 10])
    known, new = [*known, *ids[width:]], [*ids[width:], *rng.choice(known[:30], 40)]
    names = ["<pad>", "<mask>", "<cls>", "<eos>", *known]
    longest = int(counts.getnnz(axis=1).max())
    choices = {
        "all": {"how": "all"},
        "most expr": {"how": "most expr", "max_len": longest // 3, "add_zero_genes": 0},
        # With room for every expressed gene, only the zeros are random.
        "random expr": {"how": "random expr", "max_len": longest, "add_zero_genes": 10},
    }
    inputs = {
        "vocabulary": {name: token for token, name in enumerate(names)},
        "medians": dict(zip(known, rng.lognormal(0.5, 0.5, len(known)), strict=True)),
        "map": {gene: gene for gene in known} | dict(zip(unknown[:60], new, strict=True)),
        "scdataloader": {f"{a}, {b}": choices[a] | VALUES[b] for a in choices for b in VALUES},
        "geneformer": {
            "version 1, gene_map": {"version": 1, "mapped": True},
            "version 2, gene_map": {"version": 2, "mapped": True},
            "version 2": {"version": 2, "mapped": False},
        },
    }
    (folder / "inputs.json").write_text(json.dumps(inputs))
    return inputs


def by_gene(genes: np.ndarray, values: np.ndarray, width: int) -> np.ndarray:
    matrix = np.zeros((len(genes), width))
    np.put_along_axis(matrix, genes.astype(np.int64), values, axis=1)
    return matrix


def scdataloader(load, theirs, inputs):
    for case, options in inputs["scdataloader"].items():
        ours, genes, x = (
            load(Tokens.scdataloader(**options)),
            *(theirs[f"{case}/{k}"] for k in ("genes", "x")),
        )
        assert ours["x"].shape == x.shape and np.array_equal(ours["depth"], theirs[f"{case}/depth"])
        found = ours["x"]
        # Its sort is unstable, so under "most expr" only the values have one right order.
        if options["how"] != "most expr":
            width = max(genes.max(), ours["genes"].max()) + 1
            found, x = by_gene(ours["genes"], found, width), by_gene(genes, x, width)
        yield case, ~np.isclose(found, x, rtol=1e-5, atol=0)[(found != 0) | (x != 0)], 0


def geneformer(load, theirs, inputs):
    for case, options in inputs["geneformer"].items():
        tables = {
            "medians": inputs["medians"],
            "gene_map": (options["mapped"] and inputs["map"]) or None,
        }
        ours = load(Tokens.geneformer(inputs["vocabulary"], version=options["version"], **tables))
        padding = ours["genes"].shape[1] - theirs[case].shape[1]
        tokens = np.pad(theirs[case], ((0, 0), (0, padding)))
        yield case, (ours["genes"] != tokens)[ours["mask"] | (tokens != 0)], 0


def scgpt(load, theirs, inputs):
    vocabulary, length = inputs["vocabulary"], theirs["lowest/gene"].shape[1]
    ours = load(Tokens.scgpt(vocabulary, length=length, bins=None, start_value=0))
    differs = ours["genes"] != theirs["fine-tuning/genes"]
    yield "fine-tuning, unbinned", differs | (ours["x"] != theirs["fine-tuning/values"]), 0

    ours = load(Tokens.scgpt(vocabulary, length=length, mask_values=0.15))
    yield "pretraining, tokens", ours["genes"] != theirs["lowest/gene"], 0
    outside = (ours["x"] < theirs["lowest/expr"]) | (ours["x"] > theirs["highest/expr"])
    is_gene = ours["genes"] > vocabulary["<eos>"]
    yield "pretraining, bins", outside[is_gene], SCGPT_ROUNDING
    hidden = theirs["lowest/masked_expr"]
    yield "pretraining, <cls> and padding", (ours["masked_x"] != hidden)[~is_gene], 0
    shares = [(values[is_gene] == -1).mean() for values in (ours["masked_x"], hidden)]
    print("scgpt: the preset hid {:.2%} of the values, and the original {:.2%}".format(*shares))


def compare(args: argparse.Namespace, folder: Path) -> bool:
    source, work = args.h5ad or folder / "atlas.h5ad", folder / "work"
    if not args.h5ad:
        write_atlas(source, args.cells, classes=5, genes=20_000, depth=12_000)
    work.mkdir()
    inputs = prepare(source, work, args.cells)
    shards = convert(work / "cells.h5ad", folder / "shards", quiet=True)

    def load(collate: Tokens) -> dict[str, np.ndarray]:
        options = {"batch_size": len(shards), "shuffle": False, "output": "numpy"}
        return next(iter(wds_loader(shards, collate=collate, **options)))

    agrees = True
    for comparison in (scdataloader, scgpt, geneformer):
        name = comparison.__name__
        if name != "geneformer":
            command = [python_of(name, args.environments), ORIGINALS, name, work]
        elif args.geneformer:
            command = [sys.executable, ORIGINALS, name, work, args.geneformer]
        else:
            print("geneformer: not compared, since there is no --geneformer")
            continue
        check_call(command, f"Running {name}")
        for case, differs, allowed in comparison(load, np.load(work / f"{name}.npz"), inputs):
            print(f"{name}, {case}: {differs.sum():,} of {differs.size:,} values differ")
            agrees &= bool(differs.mean() <= allowed)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--h5ad", type=Path, help="counts in X. The default is a generated atlas.")
    parser.add_argument("--cells", type=int, default=500, help="how many of its cells to compare")
    parser.add_argument("--geneformer", type=Path, help="a checkout of Geneformer's repository")
    parser.add_argument("--environments", type=Path, help="a folder in which to keep the originals")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.environments = (args.environments or Path(folder, "environments")).resolve()
        sys.exit(0 if compare(args, Path(folder)) else 1)


if __name__ == "__main__":
    main()
