"""Sources that are only an obs table, for testing decisions without any matrix."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from shardify._resolve.outcome import Existing, Measures
from shardify._resolve.resolver import Resolver
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Genes, Source
from shardify._write.options import Options


@dataclass
class Rows(Source):
    """Samples that are not cells."""

    frame: pd.DataFrame
    name: str = "rows"
    label: tuple[str, ...] = ()
    split: str | None = None

    def fields(self):
        return [Field("signal", "array", "float32", (3,))]

    def obs(self):
        return self.frame

    def read(self, start, stop, workspace):
        raise AssertionError("resolving reads no samples")

    def default_label(self):
        return self.label

    def default_split(self):
        return self.split


@dataclass
class Cells(Rows):
    values: str = "counts"
    symbols: tuple[str, ...] = ("CD4", "CD8A", "MT-CO1")

    def fields(self):
        return [Field(MATRIX, "sparse", "float32")]

    def genes(self):
        ids = np.array(self.symbols, object)
        return Genes(pd.DataFrame(index=ids), ids, ids, None, self.values, "X", {})


def table(prefix="c", **columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis([f"{prefix}{row}" for row in range(len(frame))])


def cells(name="a.h5ad", **columns):
    return Cells(table(**columns), name)


def sized(**sizes):
    """A label column with these classes, of these sizes."""
    return np.repeat(list(sizes), list(sizes.values())).tolist()


def resolver(*sources, existing=None, like=None, problems=None, **options):
    if existing is not None:
        existing = Existing(existing.schema, existing.obs, existing.findings.get("rolled_up", {}))
    schema = None if like is None else like.schema
    given = Options.of(**options)
    return Resolver(
        sources, given, seed=given.output.seed, existing=existing, like=schema, problems=problems
    )


def measures(resolving, **given):
    """Distinct cells of 100 counts in 3 genes, but for what is `given`."""
    count = sum(resolving.sizes)
    usual = Measures(
        total=np.full(count, 100.0),
        genes=np.full(count, 3, np.int32),
        mito=np.zeros(count),
        digest=np.arange(1, count + 1, dtype=np.uint64),
        values=("counts",) * len(resolving.sizes),
    )
    return replace(usual, **given)


def resolve(*sources, **options):
    """The outcome. `existing` and `like` are earlier outcomes."""
    resolving = resolver(*sources, **options)
    resolving.candidates()
    return resolving.finish(measures(resolving))


def class_names(outcome):
    """Each kept sample's class, or None."""
    classes = outcome.schema.classes
    return [classes[code] if code >= 0 else None for code in outcome.assignment.labels]
