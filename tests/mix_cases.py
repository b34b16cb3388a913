"""Comparing shard sets by the names of their cells, genes and classes."""

import warnings

import pandas as pd
import torch

from shardify import ShardifyWarning, convert, open_shards, wds_loader


def converted(inputs, out, **options):
    with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        return convert(inputs, out, quiet=True, **options)


def by_name(shards, **options):
    """An epoch's values, with NaN where a gene was not measured, and each cell's class."""
    shards = open_shards(shards)
    loader = wds_loader(
        shards, **{"split": "all", "batch_size": 16, "shuffle_buffer": 40} | options
    )
    frames = []
    for batch in loader:
        if batch["x"].is_sparse_csr:  # This checks that each row's columns ascend.
            x = batch["x"]
            parts = x.crow_indices(), x.col_indices(), x.values()
            torch.sparse_csr_tensor(*parts, x.shape, check_invariants=True)
        cells = shards.obs.index[batch["index"].numpy()]
        frame = pd.DataFrame(batch["x"].to_dense().numpy(), list(cells), list(loader.var.index))
        if "measured" in batch:
            assert not frame.to_numpy()[~batch["measured"].numpy()].any()
            frame = frame.where(batch["measured"].numpy())
        frame["class"] = [[*shards.classes, "none"][code] for code in batch["label"]]
        frames.append(frame)
    return pd.concat(frames).sort_index().sort_index(axis=1)


def assert_same_cells(ours, theirs, **options):
    pd.testing.assert_frame_equal(by_name(ours, **options), by_name(theirs, **options))
