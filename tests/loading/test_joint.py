"""Batches that are collated together are those that would be collated one at a time."""

import numpy as np
import pytest
import scipy.sparse as sp
from builders import make_adata
from loader_cases import plain

from shardify import Dense, Sparse, Tokens, convert, wds_loader
from shardify._loading import batches

GENES = [f"ENSG{i:011d}" for i in (20, 3, 11, 4)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    adata = make_adata((60, 30, 11))
    adata.obsm["X_pca"] = np.arange(2.0 * len(adata)).reshape(-1, 2)
    adata.layers["spliced"] = adata.X[::-1]
    options = {"obsm": "X_pca", "layer": "spliced", "quiet": True}
    return convert(adata, tmp_path_factory.mktemp("joint"), **options)


def listed(value):
    if isinstance(value, dict):
        return {name: listed(item) for name, item in value.items()}
    if sp.issparse(value):
        value.check_format()
        return value.toarray().tolist()
    return value.tolist() if isinstance(value, np.ndarray) else plain(value)


@pytest.mark.parametrize(
    ("arguments", "joint"),
    [
        ({"obs": ["age", "donor_id"], "fields": ["x", "X_pca", "spliced"]}, True),
        ({"collate": Dense(normalize=10, log1p=True, dtype="bfloat16", measured=True)}, True),
        ({"collate": "sparse", "fields": ["x", "spliced"]}, True),
        ({"collate": Sparse(log1p=True), "genes": GENES, "output": "numpy"}, True),
        ({"collate": Tokens(k=5, select="random", zeros=2, bins=4)}, True),
        ({"collate": Tokens(k=None)}, False),
        ({"transform": lambda batch: batch}, False),
    ],
)
def test_they_are_the_same(shards, arguments, joint, monkeypatch):
    cuts, cut = [], batches._cut
    monkeypatch.setattr(batches, "_cut", lambda value, rows: cuts.append(rows) or cut(value, rows))

    def epoch(samples):
        monkeypatch.setattr(batches, "_JOINT_SAMPLES", samples)
        loader = wds_loader(shards, batch_size=6, shuffle_buffer=48, ratios="balanced", **arguments)
        return [listed(batch) for batch in loader]

    alone = epoch(0)
    assert not any(cuts)
    assert epoch(20) == epoch(1024) == alone
    assert any(cuts) == joint
