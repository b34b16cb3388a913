"""Sources that have genes and no cells, for the tests of the vocabulary."""

import numpy as np
import pandas as pd

from shardify._resolve.genes.vocabulary import resolve_genes
from shardify._resolve.options import GeneOptions
from shardify._schema.fields import Field
from shardify._schema.schema import Schema
from shardify._sources.base import Genes, Source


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
