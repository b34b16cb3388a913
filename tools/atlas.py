#!/usr/bin/env python
"""Write a synthetic atlas that looks like droplet scRNA-seq to a loader.

float32 counts, mostly ones, about 1,700 non-zeros a cell. `cell_type` follows a Zipf law and
each type has its own marker genes; cells are ordered by `donor_id`. The same arguments give the
same cells, and the matrix is never held whole. Files with different seeds share their genes and
markers, so they can stand for the parts of one atlas.
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

DONORS = 100
ZIPF_EXPONENT = 1.3
MARKER_SETS = 1_000
MARKERS_A_SET = 200
MARKER_SHARE = 0.05
MOLECULES_A_BLOCK = 2_000_000
VALUES_A_BAND = 16_000_000


def write_atlas(
    path: str | Path,
    cells: int,
    *,
    classes: int = 160,
    genes: int = 60_000,
    depth: int = 3_800,
    gzip: bool = False,
    csc: bool = False,
    seed: int = 0,
) -> Path:
    """Write `cells` cells of about `depth` molecules each to the h5ad file `path`."""
    rng = np.random.default_rng([seed, 1])
    obs = draw_obs(cells, classes, rng)
    var = pd.DataFrame(index=pd.Index([f"ENSG{i:011d}" for i in range(genes)], dtype=object))
    blocks = _draw_counts(obs["cell_type"].cat.codes.to_numpy(), genes, depth, rng)
    return write_h5ad(path, obs, var, blocks, gzip=gzip, csc=csc)


def draw_obs(cells: int, classes: int, rng: np.random.Generator) -> pd.DataFrame:
    """Imbalanced cell types, none empty if there are cells enough, and donors in order."""
    weights = np.arange(1, classes + 1) ** -ZIPF_EXPONENT
    one_of_each = rng.permutation(classes)[:cells]
    others = rng.choice(classes, cells - len(one_of_each), p=weights / weights.sum())
    types = rng.permutation(np.concatenate([one_of_each, others]))
    donors = np.sort(rng.integers(DONORS, size=cells))
    return pd.DataFrame(
        {
            "cell_type": pd.Categorical.from_codes(types, _names("type ", classes)),
            "donor_id": pd.Categorical.from_codes(donors, _names("donor ", DONORS)),
        },
        index=_names("cell", cells),
    )


def write_h5ad(
    path: str | Path,
    obs: pd.DataFrame,
    var: pd.DataFrame,
    blocks: Iterable[sparse.csr_matrix],
    *,
    gzip: bool = False,
    csc: bool = False,
) -> Path:
    """Stream blocks of rows into an h5ad file, which gets its name only once it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        unfinished = Path(scratch, path.name)
        ad.AnnData(obs=obs, var=var).write_h5ad(unfinished)
        with h5py.File(unfinished, "a") as file:
            x = file.create_group("X")
            x.attrs["encoding-type"] = "csc_matrix" if csc else "csr_matrix"
            x.attrs["encoding-version"] = "0.1.0"
            x.attrs["shape"] = len(obs), len(var)
            _append(x, _column_bands(blocks, Path(scratch)) if csc else blocks, gzip)
        return unfinished.replace(path)


def _names(prefix: str, count: int) -> pd.Index:
    return pd.Index([f"{prefix}{i}" for i in range(count)], dtype=object)


def _draw_counts(
    types: np.ndarray, genes: int, depth: int, rng: np.random.Generator
) -> Iterator[sparse.csr_matrix]:
    """Draw a gene for every molecule, and count the molecules of each cell and gene."""
    biology = np.random.default_rng(0)
    expression = biology.lognormal(0, 2.7, genes)
    # Indexing a table in which each gene appears by its expression beats a weighted draw.
    transcripts = np.repeat(
        np.arange(genes), biology.multinomial(2**19, expression / expression.sum())
    )
    markers = biology.integers(genes, size=(MARKER_SETS, MARKERS_A_SET))

    # The second bound keeps `cell * genes + gene` within int32, which sorts twice as fast.
    step = max(1, min(MOLECULES_A_BLOCK // depth, (2**31 - 1) // genes))
    transcripts = transcripts.astype(np.int32)
    for start in range(0, len(types), step):
        sets = types[start : start + step].astype(np.int64) % MARKER_SETS
        depths = 1 + rng.lognormal(np.log(depth), 0.5, len(sets)).astype(np.int64)
        cell = np.repeat(np.arange(len(sets), dtype=np.int32), depths)
        gene = transcripts[rng.integers(len(transcripts), size=len(cell), dtype=np.int32)]
        marked = rng.integers(len(cell), size=int(MARKER_SHARE * len(cell)))
        gene[marked] = markers[sets[cell[marked]], rng.integers(MARKERS_A_SET, size=len(marked))]
        keys, counts = np.unique(cell * genes + gene, return_counts=True)
        indptr = np.searchsorted(keys, np.arange(len(sets) + 1) * genes)
        yield sparse.csr_matrix(
            (counts.astype(np.float32), keys % genes, indptr), shape=(len(sets), genes)
        )


def _column_bands(
    blocks: Iterable[sparse.csr_matrix], scratch: Path
) -> Iterator[sparse.csc_matrix]:
    """Turn blocks of rows into bands of columns, by way of a file in `scratch`."""
    with h5py.File(scratch / "blocks.h5", "w") as file:
        stored, ends = [], 0
        for number, block in enumerate(blocks):
            block = block.tocsc()
            ad.io.write_elem(file, str(number), block)
            stored.append(ad.io.sparse_dataset(file[str(number)], should_cache_indptr=False))
            ends = ends + block.indptr.astype(np.int64)
        cuts = np.searchsorted(ends, np.arange(VALUES_A_BAND, ends[-1], VALUES_A_BAND))
        for first, last in pairwise(np.unique([0, *cuts, len(ends) - 1])):
            yield sparse.vstack([block[:, first:last] for block in stored], format="csc")


def _append(x: h5py.Group, pieces: Iterable[sparse.spmatrix], gzip: bool) -> None:
    layout = {"maxshape": (None,), "chunks": (2**18,), "compression": "gzip" if gzip else None}
    data = x.create_dataset("data", (0,), np.float32, **layout)
    indices = x.create_dataset("indices", (0,), np.int32, **layout)
    indptr = [np.zeros(1, np.int64)]
    for piece in pieces:
        start = len(data)
        for dataset, values in ((data, piece.data), (indices, piece.indices)):
            dataset.resize((start + len(values),))
            dataset[start:] = values
        indptr.append(piece.indptr[1:].astype(np.int64) + start)
    x["indptr"] = np.concatenate(indptr)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="OUT.h5ad")
    parser.add_argument("cells", metavar="CELLS", type=_positive)
    parser.add_argument("--classes", type=_positive, default=160)
    parser.add_argument("--genes", type=_positive, default=60_000)
    parser.add_argument("--depth", type=_positive, default=3_800, help="median molecules a cell")
    parser.add_argument("--gzip", action="store_true")
    parser.add_argument("--csc", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    write_atlas(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
