"""A source may leave empty the rows that the filters on obs have dropped."""

import numpy as np
import pandas as pd

import shardify

VALUES = np.arange(1, 121, dtype=np.float32).reshape(30, 4)


class Cells(shardify.Source):
    name = "cells"

    def __init__(self, skips):
        self.skips, self.rows_skipped = skips, []

    def fields(self):
        return [shardify.Field("x", "sparse", "float32")]

    def genes(self):
        return pd.DataFrame(index=list("ABCD"))

    def obs(self):
        return pd.DataFrame({"kind": list("abc") * 10}, index=[f"c{i}" for i in range(30)])

    def read(self, start, stop, workspace):
        block = VALUES[start:stop].copy()
        if self.skips and workspace.wanted is not None:
            block[~workspace.wanted] = 0
            self.rows_skipped += (start + np.flatnonzero(~workspace.wanted)).tolist()
        yield {"x": block}


def test_skipping_the_dropped_rows_gives_the_same_tars(tmp_path):
    def tars(source, out):
        shardify.convert(source, out, label="kind", where="kind != 'b'", min_genes=1)
        return [path.read_bytes() for path in sorted(out.rglob("*.tar"))]

    skipping = Cells(skips=True)
    assert tars(skipping, tmp_path / "a") == tars(Cells(skips=False), tmp_path / "b") != []
    assert sorted(skipping.rows_skipped) == list(range(1, 30, 3))
