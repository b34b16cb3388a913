import itertools

import numpy as np
import pandas as pd
import pytest
from obs_sources import (
    findings,
    samples,
    sized,
    split_names,
)

from shardify import ShardifyWarning

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


def donors(seed, groups, classes=6, count=6000, name="a"):
    """Donors that differ in size and in their mix of classes."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(classes, 1.0), groups) * rng.lognormal(0, 0.5, (groups, 1))
    donor, kind = np.divmod(
        rng.choice(shares.size, count, p=shares.ravel() / shares.sum()), classes
    )
    return samples(name, cell_type=kind, donor=donor)


def splits_of(obs, by):
    return obs.groupby(by, observed=True)["_split"].nunique()


@pytest.mark.parametrize("groups", [3, 4, 10, 20, 60, 700])
@pytest.mark.slow
def test_a_group_stays_in_one_split_and_every_split_gets_one(convert, groups):
    obs = convert(donors(groups, groups), split_by="donor", val=0.1, test=0.2).obs
    assert splits_of(obs, "donor").max() == 1
    assert set(obs["_split"]) == {"train", "val", "test"}


@pytest.mark.parametrize("groups", [60, 700, 4000])
@pytest.mark.slow
def test_with_many_groups_every_class_is_near_its_fractions(convert, groups):
    obs = convert(donors(1, groups), split_by="donor", val=0.1, test=0.2).obs
    shares = pd.crosstab(obs["cell_type"].to_numpy(), obs["_split"].array, normalize="index")
    assert np.abs(shares[["val", "test"]] - [0.1, 0.2]).max(axis=None) < 0.025


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 8))]
)
def test_with_few_groups_the_choice_is_about_the_best_of_all(convert, seed):
    source = donors(seed, 11)
    shares = pd.crosstab(source.frame["donor"], source.frame["cell_type"], normalize="columns")
    every = np.array(list(itertools.product([0, 1], repeat=11)))
    best = np.sqrt(((every @ shares.to_numpy() - 0.25) ** 2).mean(axis=1)).min()
    obs = convert(source, split_by="donor", val=0.25).obs
    chosen = shares.loc[obs.query("_split == 'val'")["donor"].unique()]
    assert np.sqrt(((chosen.sum() - 0.25) ** 2).mean()) < best + 0.015


def test_the_only_donor_of_a_class_stays_in_train_and_the_class_is_named(convert):
    source = samples(cell_type=sized(a=80, rare=20), donor=np.repeat(range(5), 20))
    for seed in range(5):
        shards = convert(source, split_by="donor", val=0.2, seed=seed)
        assert findings(shards)["missing_classes"] == {"val": ["rare"]}


@pytest.mark.slow
def test_the_total_is_met_even_if_every_class_is_one_group(convert):
    source = samples(cell_type=np.repeat(range(400), 20))
    obs = convert(source, split_by="cell_type", val=0.1).obs
    assert (obs["_split"] == "val").mean() == pytest.approx(0.1, rel=0.2)


def test_groups_match_by_value_across_files_of_different_types(convert):
    first = samples(cell_type=["a"] * 40, donor=np.arange(40) % 10)
    second = samples(
        "b", cell_type=["a"] * 40, donor=pd.Categorical((np.arange(40) % 10).astype(str))
    )
    obs = convert(first, second, split_by="donor", val=0.3).obs
    assert obs["_split"][:40].tolist() == obs["_split"][40:].tolist()


def test_placeholder_groups_go_to_train(convert):
    source = samples(cell_type=["a"] * 8, donor=["unknown", "pooled", None, "na", *"wxyz"])
    assert split_names(convert(source, split_by="donor", val=0.5)) == sized(train=4, val=4)


@pytest.mark.slow
def test_several_columns_make_one_group(convert):
    sources = [donors(seed, 4, name=f"input {seed}") for seed in range(4)]
    obs = convert(*sources, split_by=["_source", "donor"], val=0.2).obs
    assert splits_of(obs, ["_source", "donor"]).max() == 1
    assert splits_of(obs, "donor").max() == 2


def test_test_may_take_whole_files_while_val_takes_random_cells(convert):
    sources = [samples(f"input {i}", cell_type=sized(a=60, b=40)) for i in range(5)]
    obs = convert(*sources, test_by="_source", test=0.2, val=0.1).obs
    found = pd.crosstab(obs["_source"].array, obs["_split"].array)
    assert sorted(found["test"]) == [0, 0, 0, 0, 100]
    assert (found["val"].sum(), (found["val"] > 0).sum()) == (50, 4)


def test_a_group_that_an_expression_divides_is_reported(convert):
    source = samples(cell_type=["a"] * 8, donor=list("wwxxyyzz"), n=range(8))
    with pytest.warns(ShardifyWarning, match="1 group of 'donor' in more than one split"):
        convert(source, split_by="donor", val=0.25, test_where="n == 0")


def test_a_split_far_from_its_fraction_is_reported(convert):
    with pytest.warns(ShardifyWarning, match="give val 50 samples, where --val asks for 10"):
        convert(samples(cell_type=["a"] * 100, donor=sized(x=50, y=50)), split_by="donor", val=0.1)


def test_one_group_under_two_spellings_is_reported(convert):
    with pytest.warns(ShardifyWarning, match="'D1', 'd1 ' in 'donor' differ only by case"):
        convert(samples(donor=["D1", "d1 "] * 2), no_label=True, val=0.5, split_by="donor")
