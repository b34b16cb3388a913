"""Edits to a shard set's tables in memory: used, or else never ignored in silence."""

import pickle

import numpy as np
import pytest
from builders import make_adata
from loader_cases import epoch_of, gathered

from shardify import (
    Dense,
    HighlyVariable,
    InputError,
    ShardifyWarning,
    Tokens,
    convert,
    open_shards,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    adata = make_adata((60, 30, 10), genes=80)
    adata.var["symbol"] = [f"G{i}" for i in range(80)]
    adata.obs["score"] = np.where(adata.obs["age"] > 30, 0.1, np.nan).astype(np.float32)
    adata.obs["comment"] = [f"text {i}" if i % 9 else None for i in range(100)]
    return convert(adata, tmp_path_factory.mktemp("edits"), quiet=True).path


@pytest.fixture
def shards(path):
    return open_shards(path)


def test_a_new_column_stays_and_makes_a_mask(shards):
    shards.obs["fold"] = np.arange(100) % 5
    shards.var["mine"] = True
    loader = wds_loader(shards, where=shards.obs["fold"] == 0, shuffle=False)
    assert gathered(loader).tolist() == list(range(0, 100, 5))
    assert loader.var["mine"].all()


def test_other_types_and_columns_that_are_not_used_change_nothing(shards):
    arguments = {"where": "age > 30", "balance_by": "donor_id", "obs": ["score", "comment"]}
    expected = gathered(wds_loader(shards, **arguments))
    shards.obs["cell_type"] = shards.obs["cell_type"].astype(str)
    shards.obs["donor_id"] = shards.obs["donor_id"].astype(object)
    shards.obs["age"] = shards.obs["age"].astype(float)
    shards.obs["_n_genes"] = 0
    del shards.obs["_split"]
    assert np.array_equal(gathered(wds_loader(shards, **arguments)), expected)


USES = {
    "where": lambda shards, name: wds_loader(shards, where=f"{name} > 30"),
    "balance_by": lambda shards, name: wds_loader(shards, balance_by=name),
    "obs": lambda shards, name: wds_loader(shards, obs=name),
    "depth": lambda shards, name: wds_loader(shards, collate=Dense(normalize=1, depth=name)),
    "batch": lambda shards, name: wds_loader(shards, genes=HighlyVariable(5, name)),
    "statistics": lambda shards, name: shards.gene_statistics(where=f"{name} > 30"),
}


@pytest.mark.parametrize("use", USES)
def test_naming_an_edited_or_a_new_column_is_an_error(shards, use):
    shards.obs.loc["cell7", "age"] = 1000
    shards.obs["new"] = 40
    with pytest.raises(InputError, match=r"'age' of shards\.obs was edited.*mask"):
        USES[use](shards, "age")
    with pytest.raises(InputError, match=r"'new' was added to shards\.obs.*mask"):
        USES[use](shards, "new")


@pytest.mark.parametrize(
    ("column", "value"),
    [("cell_type", "type 0"), ("_label", 0), ("_split", "val"), ("_total_counts", 1.0)],
)
def test_an_edit_to_what_every_loader_uses_gets_a_warning(shards, column, value):
    expected = epoch_of(wds_loader(shards))
    shards.obs[column] = value
    with pytest.warns(ShardifyWarning, match=f"'{column}' of shards.obs was edited"):
        assert epoch_of(wds_loader(shards)) == expected


def test_edited_labels_get_a_warning(shards):
    shards.labels[:] = 0
    with pytest.warns(ShardifyWarning, match=r"shards\.labels was edited"):
        wds_loader(shards)


@pytest.mark.parametrize("change", [lambda obs: obs[:50], lambda obs: obs.sort_values("age")])
def test_other_rows_of_obs_get_a_warning(shards, path, change):
    shards.obs = change(open_shards(path).obs)
    with pytest.warns(ShardifyWarning, match="Rows of shards.obs"):
        wds_loader(shards)


def test_a_series_in_another_order_gets_a_warning(shards, path):
    for obs in shards.obs, shards.obs.reset_index():
        wds_loader(path, where=obs["age"] > 30)
        with pytest.warns(ShardifyWarning, match="another order"):
            wds_loader(path, where=obs.sort_values("age")["age"] > 30)


@pytest.mark.parametrize("change", ["drop", "sort", "rename and sort"])
def test_other_rows_of_var_are_an_error(shards, change):
    if change == "rename and sort":
        shards.var.index = shards.var["symbol"].tolist()
    if change == "drop":
        shards.var.drop(shards.var.index[0], inplace=True)
    else:
        shards.var.sort_index(ascending=False, inplace=True)
    for edited in shards, pickle.loads(pickle.dumps(shards)):
        with pytest.raises(InputError, match=r"Rows of shards\.var"):
            wds_loader(edited, genes=["G5"])
    with pytest.raises(InputError, match=r"Rows of shards\.var"):
        wds_loader(make_adata(genes=80), like=shards)


def test_values_edited_in_var_are_used(shards):
    expected = gathered(wds_loader(shards, genes=["G1"]), "x")
    shards.var["symbol"] = ["G1", "G0", *shards.var["symbol"][2:]]
    assert np.array_equal(gathered(wds_loader(shards, genes=["G0"]), "x"), expected)
    shards.var["is_gene"] = np.arange(80) < 40
    with pytest.warns(ShardifyWarning, match="'is_gene' of shards.var"):
        assert gathered(wds_loader(shards, collate=Tokens(k=9)), "genes").max() < 40


def test_statistics_are_a_copy_and_the_schemas_own_are_checked(shards):
    genes = HighlyVariable(10)
    expected = wds_loader(shards, genes=genes).var.index
    shards.gene_statistics().sort_values("mean", inplace=True)
    assert wds_loader(shards, genes=genes).var.index.equals(expected)
    shards.schema.statistics.sort_values("mean", inplace=True)
    with pytest.raises(InputError, match=r"Rows of shards\.schema\.statistics"):
        wds_loader(shards, genes=genes)
    with pytest.raises(InputError, match="Rows of the schema's"):
        wds_loader(make_adata((9, 9), genes=80), like=shards.schema, genes=genes)
