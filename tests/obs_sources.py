"""Small inputs made from an obs table, for the tests of labels, filters and splits."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from shardify import Field, Source

_SERIAL_NUMBERS = itertools.count()


@dataclass
class Rows(Source):
    """Samples that are not cells. Each holds its source's serial number and its own row."""

    frame: pd.DataFrame
    name: str = "rows"
    label: tuple[str, ...] = ()
    split: str | None = None
    serial: int = field(default_factory=lambda: next(_SERIAL_NUMBERS))

    def fields(self):
        return [Field("signal", "array", "int64", (2,))]

    def obs(self):
        return self.frame

    def read(self, start, stop, workspace):
        yield {"signal": np.c_[np.full(stop - start, self.serial), np.arange(start, stop)]}

    def default_label(self):
        return self.label

    def default_split(self):
        return self.split


def table(**columns):
    """An obs table whose samples are called c0, c1, ..."""
    frame = pd.DataFrame(columns)
    return frame.set_axis([f"c{row}" for row in range(len(frame))])


def samples(name="a", **columns):
    return Rows(table(**columns), name)


def cells(matrix=None, genes=("CD4", "CD8A", "MT-CO1"), **columns):
    """An AnnData. Without a `matrix`, it has counts that differ in every cell."""
    obs = table(**columns)
    if matrix is None:
        matrix = np.ones((len(obs), len(genes)))
        matrix[:, 0] += np.arange(len(obs))
        matrix[:, 1] += next(_SERIAL_NUMBERS)
    matrix = sp.csr_matrix(np.asarray(matrix, np.float32))
    return anndata.AnnData(matrix, obs=obs, var=pd.DataFrame(index=list(genes)))


def sized(**sizes):
    """A label column with these classes, of these sizes."""
    return np.repeat(list(sizes), list(sizes.values())).tolist()


def class_names(shards):
    """Each sample's class, or None."""
    classes = shards.classes
    return [classes[code] if code >= 0 else None for code in shards.labels]


def split_names(shards):
    return shards.obs["_split"].tolist()


def provenance(shards):
    """What the manifest records about the last conversion."""
    return json.loads(Path(shards.path, "manifest.json").read_text())["parts"][-1]["provenance"]


def findings(shards):
    return provenance(shards)["findings"]
