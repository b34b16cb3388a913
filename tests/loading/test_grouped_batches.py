"""Batches that are collated together are those that would be collated one at a time."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from builders import make_adata
from loader_cases import plain

from shardify import Dense, InputError, Pad, Sparse, Tokens, convert, wds_loader

GENES = [f"ENSG{i:011d}" for i in (20, 3, 11, 4)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    adata = make_adata((60, 30, 11))
    adata.obsm["X_pca"] = np.arange(2.0 * len(adata)).reshape(-1, 2)
    adata.layers["spliced"] = adata.X[::-1]
    options = {"obsm": "X_pca", "layer": "spliced", "quiet": True}
    return convert(adata, tmp_path_factory.mktemp("grouped"), **options)


def listed(value):
    if isinstance(value, dict):
        return {name: listed(item) for name, item in value.items()}
    if sp.issparse(value):
        value.check_format()
        return value.toarray().tolist()
    return value.tolist() if isinstance(value, np.ndarray) else plain(value)


@pytest.mark.parametrize(
    ("arguments", "grouped"),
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
@pytest.mark.slow
def test_grouping_changes_no_batch(shards, arguments, grouped):
    def epoch(**more):
        # The first window has more samples than one group takes, and the second has fewer.
        order = {"batch_size": 60, "shuffle_buffer": 1500, "epoch_size": 1700, "ratios": "balanced"}
        return list(wds_loader(shards, **order, **arguments | more))

    def are_views_of_one_block(batches):
        first, second = (np.asarray(batch["index"]) for batch in batches[:2])
        return first.ctypes.data + first.nbytes == second.ctypes.data

    # A transform makes the loader collate one batch at a time.
    alone, together = epoch(transform=lambda batch: batch), epoch()
    assert not are_views_of_one_block(alone)
    assert are_views_of_one_block(together) == grouped
    assert list(map(listed, together)) == list(map(listed, alone))


def test_cells_ragged_fields_are_padded_to_their_own_batchs_longest(tmp_path):
    inputs = [make_adata((12, 4), seed=width, prefix=str(width)) for width in (2, 5)]
    for adata, width in zip(inputs, (2, 5), strict=True):
        adata.obsm["e"] = np.ones((16, width))
    with warnings.catch_warnings(action="ignore"):
        shards = convert(inputs, tmp_path, obsm="e", quiet=True)
    loader = wds_loader(shards, batch_size=8, shuffle=False, collate=Pad(), fields=["x", "e"])
    assert [batch["e"].shape[1] for batch in loader] == [2, 2, 5, 5]


@pytest.mark.parametrize("row", [0, 9, 10, 99])
def test_the_batches_before_a_bad_sample_come_as_usual(tmp_path, row):
    adata = make_adata((60, 40))
    adata.obs["depth"] = np.where(np.arange(100) == row, np.nan, 1)
    shards, rows = convert(adata, tmp_path, quiet=True), []
    collate = Dense(normalize=1, depth="depth")
    with pytest.raises(InputError, match="cannot be a cell's depth"):
        for batch in wds_loader(shards, batch_size=10, shuffle=False, collate=collate):
            rows += batch["index"].tolist()
    assert rows == list(range(row // 10 * 10))
