"""Inputs for the tests of the vocabulary.

Most tests convert `cells`. Those of the maps that the writer gets `resolve` a `GeneSource`.
"""

import itertools
import json
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from shardify import Dense, convert, wds_loader
from shardify._resolve.genes.vocabulary import resolve_genes
from shardify._resolve.options import GeneOptions
from shardify._schema.fields import Field
from shardify._schema.schema import Schema
from shardify._sources.base import Genes, Source

_NUMBERS = itertools.count()


def cells(ids, symbols=None, *, organism=None, **var):
    """An AnnData whose cell `k` expresses only gene `k`, so that `columns_of` can find the gene."""
    ids, number = list(ids), next(_NUMBERS)
    if symbols is not None:
        var["gene_name"] = list(symbols)
    obs = pd.DataFrame(index=[f"cell{number}-{k}" for k in range(len(ids))])
    with warnings.catch_warnings(action="ignore"):  # Of repeated gene names.
        adata = anndata.AnnData(
            sp.identity(len(ids), np.float32, "csr"),
            obs,
            pd.DataFrame(var, pd.Index(ids, dtype=str)),
        )
    if organism:
        adata.uns["organism"] = organism
    return adata


def converted(folder, *inputs, **options):
    """Convert the inputs, without a label, into the shard set `out` in this folder."""
    return convert(list(inputs), folder / "out", no_label=True, quiet=True, **options)


def columns_of(shards):
    """Where each gene of each `cells` input went, in order: a column of `var`, or -1."""
    loader = wds_loader(shards, batch_size=1024, shuffle=False, collate=Dense(measured=False))
    (batch,) = loader
    x = batch["x"].numpy()[batch["index"].numpy().argsort()]
    return np.where(x.any(axis=1), x.argmax(axis=1), -1).tolist()


def findings_of(shards):
    manifest = json.loads((Path(shards.path) / "manifest.json").read_text())
    return manifest["parts"][-1]["provenance"]["findings"]


class GeneSource(Source):
    def __init__(self, ids, symbols=None, *, name="a.h5ad", organism=None, layers=None, **var):
        self._name, self.calls = name, 0
        self._genes = Genes(
            var=pd.DataFrame(var, index=pd.Index(list(ids), dtype=str)),
            ids=np.array(list(ids), object),
            symbols=None if symbols is None else np.array(list(symbols), object),
            organism=organism,
            values="counts",
            matrix="X",
            columns=layers or {},
        )

    @property
    def name(self):
        return self._name

    def fields(self):
        return [Field(name, "sparse", "float32") for name in ("x", *self._genes.columns)]

    def obs(self):
        return pd.DataFrame()

    def read(self, start, stop, workspace):
        return iter(())

    def genes(self):
        self.calls += 1
        return self._genes


def human(numbers):
    return [f"ENSG{number:011}" for number in numbers]


def mouse(numbers):
    return [f"ENSMUSG{number:011}" for number in numbers]


def resolve(*sources, after=None, like=None, **options):
    """The vocabulary of these sources: new, appended `after` another, or `like` it."""
    earlier = after or like
    schema = earlier and Schema((), (), (), "counts", earlier.var, {}, {})
    organisms = [None] * len(sources)
    options |= {"like": "model/"} if like else {}
    return resolve_genes(sources, organisms, GeneOptions(**options), schema, frozen=bool(like))
