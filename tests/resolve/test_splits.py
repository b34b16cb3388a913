import numpy as np
import pandas as pd
import pytest
from obs_sources import Rows, cells, measures, resolve, resolver, sized, table

from shardify._core.errors import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("ignore:The train split lacks")


def counts(outcome, by="cell_type"):
    return pd.crosstab(outcome.obs[by].to_numpy(), outcome.obs["_split"].array, dropna=False)


def test_everything_is_in_train_by_default():
    assert set(resolve(cells(cell_type=list("ab"))).obs["_split"]) == {"train"}


@pytest.mark.parametrize("seed", range(12))
def test_fractions_are_exact_in_total_and_within_a_sample_or_two_for_each_class(seed):
    rng = np.random.default_rng(seed)
    sizes = np.append(rng.geometric(0.05, rng.integers(1, 30)), 60)
    val, test = rng.uniform(0.02, 0.2, 2).tolist()
    source = cells(cell_type=rng.permutation(np.repeat(np.arange(len(sizes)), sizes)))
    found = counts(resolve(source, val=val, test=test, seed=seed))
    assert found["val"].sum() == round(val * sizes.sum())
    assert found["test"].sum() == round(test * sizes.sum())
    assert np.abs(found["test"] - test * sizes).max() <= 1
    assert np.abs(found["val"] - val * sizes).max() < 2
    assert found["train"].min() >= 1


def test_counts_are_exact_and_tiny_classes_keep_a_training_sample():
    found = counts(resolve(cells(cell_type=sized(a=1, b=2, c=3, d=20)), val=10, test=12))
    assert found.sum().tolist() == [4, 10, 12, 0]
    assert found["train"].tolist() == [1, 1, 1, 1]


def test_a_class_leaves_train_only_when_the_total_needs_it_and_is_named():
    with pytest.warns(ShardifyWarning, match="train split lacks 2 classes"):
        outcome = resolve(cells(cell_type=list("abcd")), val=0.5)
    held_out = outcome.obs.query("_split == 'val'")["cell_type"].tolist()
    assert outcome.findings["missing_classes"]["train"] == held_out


def test_the_test_split_does_not_depend_on_the_size_of_val():
    source = cells(cell_type=sized(a=50, b=30))
    first, second = (resolve(source, test=0.2, val=val).obs["_split"] for val in (0.1, 0.3))
    assert (first == "test").equals(second == "test")


def test_a_class_is_stored_in_an_order_unrelated_to_its_inputs_and_splits():
    sources = [cells(name, cell_type=["a"] * 5000) for name in "xy"]
    assignment = resolve(*sources, val=0.3, test=0.2, max_per_class=8000).assignment
    correlations = np.corrcoef([assignment.keys / 2**64, assignment.rows, assignment.splits])
    assert np.abs(correlations - np.eye(3)).max() < 0.04
    assert (assignment.keys / 2**64).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": 0.01}, "val split would be empty: --val 0.01 of 10 samples"),
        ({"test": 10}, "train split would be empty"),
        ({"val": 0.6, "test": 0.6}, "train split would be empty"),
        ({"val_where": "n > 99"}, "--val-where holds for none"),
        ({"test_where": "n >= 0"}, "train split would be empty"),
        ({"val_where": "n < 3", "test_where": "n == 2"}, "both hold for 1 sample, such as 'c2'"),
        ({"split_by": "n"}, "also give their sizes"),
        ({"test_by": "n", "val": 0.5}, "also give its size"),
        ({"split_by": "m", "val": 0.5}, "no obs column 'm', which --split-by needs"),
        ({"split_by": "cell_type", "val": 0.5}, "'cell_type' gives 1 group"),
        ({"split_by": "n", "val": 50}, "train split would be empty"),
        ({"split_column": "cell_type"}, "holds 'a', not train, val or test, for 10 samples"),
        ({"split_blocks": "1000000,1,1,0"}, "too short for --split-blocks"),
    ],
)
def test_splits_that_cannot_be_made_are_refused_before_the_matrix_is_read(options, message):
    for matrix in ({}, {"min_genes": 1}):
        with pytest.raises(InputError, match=message):
            resolver(cells(cell_type=["a"] * 10, n=range(10)), **options, **matrix).candidates()


def test_a_fraction_beside_an_expression_is_of_all_samples():
    obs = resolve(cells(cell_type=["a"] * 100, n=range(100)), test_where="n < 50", val=0.1).obs
    assert (obs["_split"] == "test").equals(obs["n"] < 50)
    assert (obs["_split"] == "val").sum() == 10


def test_a_split_column_takes_the_usual_spellings():
    source = cells(cell_type=["a"] * 5, fold=["Train", "valid", "validation ", "val", "TEST"])
    assert resolve(source, split_column="fold").assignment.splits.tolist() == [0, 1, 1, 1, 2]


def test_a_blank_in_the_split_column_is_refused():
    with pytest.raises(InputError, match=r"is blank.*'c1' of a\.h5ad"):
        resolve(cells(cell_type=["a"] * 2, fold=["train", None]), split_column="fold")


def test_a_sources_own_splits_hold_until_the_user_asks_for_others():
    own = Rows(table(cell_type=["a"] * 2, split=["val", "train"]), split="split")
    plain = Rows(table(cell_type=["a"], split=["test"]), "plain")
    with pytest.warns(ShardifyWarning, match="Train takes 1 sample"):
        assert resolve(own, plain).obs["_split"].tolist() == ["val", "train", "train"]
    with pytest.warns(ShardifyWarning, match="replace the inputs' own splits"):
        assert set(resolve(own, plain, test=1).obs["_split"]) == {"train", "test"}


def test_blocks_repeat_along_each_source_from_a_seeded_offset():
    sources = [Rows(table(cell_type=["a"] * 30), f"session {i}") for i in range(6)]
    splits = resolve(*sources, split_blocks="4,2,1,1").assignment.splits.reshape(6, 30)
    pattern = np.array([0, 0, 0, 0, 3, 1, 1, 3, 2, 3])
    rotations = [np.tile(np.roll(pattern, shift), 3).tolist() for shift in range(10)]
    assert len({rotations.index(row) for row in splits.tolist()}) > 1
    other = resolve(*sources, split_blocks="4,2,1,1", seed=1).assignment.splits
    assert not np.array_equal(splits.ravel(), other)


def test_a_filter_moves_no_block():
    source = Rows(table(cell_type=["a"] * 40, keep=np.arange(40) % 7 > 0))
    whole = resolve(source, split_blocks="3,1,1,1").obs.query("keep")
    assert (
        resolve(source, split_blocks="3,1,1,1", where="keep").obs["_split"].equals(whole["_split"])
    )


def test_random_splits_of_several_donors_are_warned_about():
    with pytest.warns(ShardifyWarning, match="give --split-by donor_id"):
        resolve(cells(cell_type=["a"] * 4, donor_id=list("xxyy")), val=0.5)


def test_cells_that_are_not_primary_are_warned_about_unless_filtered(recwarn):
    source = cells(cell_type=["a"] * 3, is_primary_data=[True, False, False])
    resolve(source, where="is_primary_data")
    assert not recwarn
    with pytest.warns(ShardifyWarning, match="is_primary_data is false for 2 cells"):
        resolve(source)


def test_identical_cells_are_reported_only_across_splits_and_never_when_empty():
    folds = ["train", "train", "train", "val", "train", "test", "test"]
    resolving = resolver(cells(cell_type=["a"] * 7, fold=folds), split_column="fold")
    with pytest.warns(ShardifyWarning, match="2 samples are identical"):
        outcome = resolving.finish(measures(resolving, digest=np.uint64([5, 5, 7, 7, 0, 0, 9])))
    assert outcome.findings["identical_across_splits"]["examples"] == [
        ["'c2' of a.h5ad (train)", "'c3' of a.h5ad (val)"]
    ]
