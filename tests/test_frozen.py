"""Format 1 and state version 1, as they were released. Never write `frozen/` again.

`plain` and `packed` hold the same cells in two parts, `records` the other kinds of field.
`expected.json` has what went into them, and loader states with the batches that must follow.
"""

import json
import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import webdataset as wds
from builders import run_cli

import shardify

FROZEN = Path(__file__).parent / "frozen"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
X = np.zeros((len(EXPECTED["cells"]), len(EXPECTED["genes"])), np.float32)
for row, cell in enumerate(EXPECTED["cells"]):
    X[row, cell["genes"]] = cell["counts"]

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
either_encoding = pytest.mark.parametrize("encoding", ["plain", "packed"])


@pytest.mark.parametrize("name", ["plain", "packed", "records"])
def test_every_file_verifies(name):
    assert run_cli("verify", FROZEN / name).status == 0


@either_encoding
def test_cells_and_tables_come_back(encoding):
    shards, cells = shardify.open_shards(FROZEN / encoding), EXPECTED["cells"]
    assert shards.var.index.tolist() == EXPECTED["genes"]
    assert shards.obs.index.tolist() == [cell["name"] for cell in cells]
    for column in ("donor_id", "age", "_split"):
        assert shards.obs[column].tolist() == [cell[column] for cell in cells]
    (batch,) = shardify.wds_loader(shards, split="all", shuffle=False, collate=shardify.Dense())
    assert np.array_equal(batch["x"], X)
    names = [shards.classes[code] if code >= 0 else None for code in batch["label"].tolist()]
    assert names == [cell["class"] for cell in cells]
    assert batch["measured"].sum(1).tolist() == [cell["measured"] for cell in cells]
    assert shards.schema.class_hierarchy().ancestors("T cell") == ("lymphocyte",)
    assert shards.schema.statistics["n_expressing"].sum() == EXPECTED["expressing"]


@either_encoding
def test_recorded_totals_come_back(encoding):
    tokens = shardify.Tokens(k=2)
    (batch,) = shardify.wds_loader(FROZEN / encoding, split="all", shuffle=False, collate=tokens)
    assert np.array_equal(batch["depth"], X.sum(1))


@either_encoding
def test_stock_webdataset_reads_them(encoding):
    urls = shardify.open_shards(FROZEN / encoding).urls("all")
    found = np.zeros_like(X)
    for sample in wds.WebDataset(urls, shardshuffle=False).map(shardify.unpack).decode():
        found[int(sample["__key__"]), sample["genes.npy"]] = sample["counts.npy"]
    assert np.array_equal(found, X)


def test_an_append_still_knows_the_cells_that_are_there(tmp_path):
    """It knows them by a hash of their packed rows, so the writer must go on making those bytes."""
    obs, genes = shardify.open_shards(FROZEN / "packed").obs, EXPECTED["cells"][0]["measured"]
    first = obs.loc[obs["_source"] == obs["_source"].iloc[0], ["cell_type"]]
    again = ad.AnnData(X[: len(first), :genes], obs=first.copy())
    again.var_names = EXPECTED["genes"][:genes]
    shutil.copytree(FROZEN / "packed", tmp_path / "out")
    with pytest.raises(shardify.InputError, match="already"):
        shardify.convert(again, tmp_path / "out", append=True, quiet=True)


def test_other_fields_come_back():
    shards = shardify.open_shards(FROZEN / "records")
    found = [
        {name: list(value) if name == "txt" else value.tolist() for name, value in sample.items()}
        for sample in (
            {key: shards[row][key] for key in ("fixed", "ragged", "txt")}
            for row in range(len(shards))
        )
    ]
    assert found == EXPECTED["records"]


@pytest.mark.parametrize("case", EXPECTED["states"], ids=lambda case: case["name"])
def test_a_saved_state_resumes_with_the_same_batches(case):
    loader = shardify.wds_loader(FROZEN / case["shards"], **case["arguments"])
    loader.load_state_dict(case["state"])
    epochs = [[batch["index"].tolist() for batch in loader] for _ in case["epochs"]]
    assert epochs == case["epochs"]


def test_a_saved_schema_loads():
    schema = shardify.Schema.load(FROZEN / "cells.schema")
    assert schema.var.index.tolist() == EXPECTED["genes"]
    assert schema.classes == tuple(shardify.open_shards(FROZEN / "plain").classes)
