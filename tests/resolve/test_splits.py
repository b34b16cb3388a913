import io
import tarfile
from concurrent.futures import Executor

import numpy as np
import pandas as pd
import pytest
from obs_sources import (
    Rows,
    cells,
    findings,
    samples,
    sized,
    split_names,
    table,
)

from shardify import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("ignore:The train split lacks")


def counts(shards, by="cell_type"):
    return pd.crosstab(shards.obs[by].to_numpy(), shards.obs["_split"].array, dropna=False)


def test_everything_is_in_train_by_default(convert):
    assert set(convert(samples(cell_type=list("ab"))).obs["_split"]) == {"train"}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 12))]
)
def test_fractions_are_exact_in_total_and_within_a_sample_or_two_for_each_class(convert, seed):
    rng = np.random.default_rng(seed)
    sizes = np.append(rng.geometric(0.05, rng.integers(1, 30)), 60)
    val, test = rng.uniform(0.02, 0.2, 2).tolist()
    source = samples(cell_type=rng.permutation(np.repeat(np.arange(len(sizes)), sizes)))
    found = counts(convert(source, val=val, test=test, seed=seed))
    assert found["val"].sum() == round(val * sizes.sum())
    assert found["test"].sum() == round(test * sizes.sum())
    assert np.abs(found["test"] - test * sizes).max() <= 1
    assert np.abs(found["val"] - val * sizes).max() < 2
    assert found["train"].min() >= 1


def test_counts_are_exact_and_tiny_classes_keep_a_training_sample(convert):
    found = counts(convert(samples(cell_type=sized(a=1, b=2, c=3, d=20)), val=10, test=12))
    assert found.sum().tolist() == [4, 10, 12, 0]
    assert found["train"].tolist() == [1, 1, 1, 1]


def test_a_class_leaves_train_only_when_the_total_needs_it_and_is_named(convert):
    with pytest.warns(ShardifyWarning, match="train split lacks 2 classes"):
        shards = convert(samples(cell_type=list("abcd")), val=0.5)
    held_out = shards.obs.query("_split == 'val'")["cell_type"].tolist()
    assert findings(shards)["missing_classes"]["train"] == held_out


def test_the_test_split_does_not_depend_on_the_size_of_val(convert):
    source = samples(cell_type=sized(a=50, b=30))
    first, second = (convert(source, test=0.2, val=val).obs["_split"] for val in (0.1, 0.3))
    assert (first == "test").equals(second == "test")


def stored_rows(shards):
    """The input row of each sample in train, in stored order."""
    for path in shards.urls():
        with tarfile.open(path) as tar:
            for member in tar:
                if member.name.endswith(".npy"):
                    yield np.load(io.BytesIO(tar.extractfile(member).read()))[1]


@pytest.mark.slow
def test_a_class_is_stored_in_an_order_unrelated_to_its_rows_filters_and_splits(convert):
    source = samples(cell_type=["a"] * 10_000)
    place_of_row = np.argsort(list(stored_rows(convert(source)))) / 10_000
    shards = convert(source, val=0.3, test=0.2, max_per_class=8000)
    assert (np.diff(place_of_row[list(stored_rows(shards))]) > 0).all()
    rows = shards.obs["_row"].to_numpy()
    correlations = np.corrcoef([place_of_row[rows], rows, shards.obs["_split"].cat.codes])
    assert np.abs(correlations - np.eye(3)).max() < 0.04
    assert place_of_row[rows].mean() == pytest.approx(0.5, abs=0.02)


class NoTasks(Executor):
    def submit(self, *args, **kwargs):
        raise AssertionError("a task was started")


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
@pytest.mark.slow
def test_splits_that_cannot_be_made_are_refused_before_the_matrix_is_read(
    convert, options, message
):
    for matrix in ({}, {"min_genes": 1}):
        with pytest.raises(InputError, match=message):
            convert(
                cells(cell_type=["a"] * 10, n=range(10)), executor=NoTasks(), **options, **matrix
            )


def test_a_fraction_beside_an_expression_is_of_all_samples(convert):
    obs = convert(samples(cell_type=["a"] * 100, n=range(100)), test_where="n < 50", val=0.1).obs
    assert (obs["_split"] == "test").equals(obs["n"] < 50)
    assert (obs["_split"] == "val").sum() == 10


def test_a_split_column_takes_the_usual_spellings(convert):
    source = samples(cell_type=["a"] * 5, fold=["Train", "valid", "validation ", "val", "TEST"])
    assert split_names(convert(source, split_column="fold")) == sized(train=1, val=3, test=1)


def test_a_blank_in_the_split_column_is_refused(convert):
    with pytest.raises(InputError, match=r"is blank.*'c1' of a"):
        convert(samples(cell_type=["a"] * 2, fold=["train", None]), split_column="fold")


def test_a_sources_own_splits_hold_until_the_user_asks_for_others(convert):
    own = Rows(table(cell_type=["a"] * 2, split=["val", "train"]), split="split")
    plain = Rows(table(cell_type=["a"], split=["test"]), "plain")
    with pytest.warns(ShardifyWarning, match="Train takes 1 sample"):
        assert convert(own, plain).obs["_split"].tolist() == ["val", "train", "train"]
    with pytest.warns(ShardifyWarning, match="replace the inputs' own splits"):
        assert set(convert(own, plain, test=1).obs["_split"]) == {"train", "test"}


def test_blocks_repeat_along_each_source_from_a_seeded_offset(convert):
    sources = [Rows(table(cell_type=["a"] * 30), f"session {i}") for i in range(6)]
    splits = np.reshape(split_names(convert(*sources, split_blocks="4,2,1,1")), (6, 30))
    pattern = ["train"] * 4 + ["gap", "val", "val", "gap", "test", "gap"]
    rotations = [np.tile(np.roll(pattern, shift), 3).tolist() for shift in range(10)]
    assert len({rotations.index(row) for row in splits.tolist()}) > 1
    other = split_names(convert(*sources, split_blocks="4,2,1,1", seed=1))
    assert not np.array_equal(splits.ravel(), other)


def test_a_filter_moves_no_block(convert):
    source = Rows(table(cell_type=["a"] * 40, keep=np.arange(40) % 7 > 0))
    whole = convert(source, split_blocks="3,1,1,1").obs.query("keep")
    assert (
        convert(source, split_blocks="3,1,1,1", where="keep").obs["_split"].equals(whole["_split"])
    )


def test_random_splits_of_several_donors_are_warned_about(convert):
    with pytest.warns(ShardifyWarning, match="give --split-by donor_id"):
        convert(samples(cell_type=["a"] * 4, donor_id=list("xxyy")), val=0.5)


def test_cells_that_are_not_primary_are_warned_about_unless_filtered(convert, recwarn):
    source = samples(cell_type=["a"] * 3, is_primary_data=[True, False, False])
    convert(source, where="is_primary_data")
    assert not recwarn
    with pytest.warns(ShardifyWarning, match="is_primary_data is false for 2 cells"):
        convert(source)


def test_identical_cells_are_reported_only_across_splits_and_never_when_empty(convert):
    folds = ["train", "train", "train", "val", "train", "test", "test"]
    source = cells(np.outer([5, 5, 7, 7, 0, 0, 9], [1, 1, 1]), cell_type=["a"] * 7, fold=folds)
    with pytest.warns(ShardifyWarning, match="2 samples are identical"):
        shards = convert(source, split_column="fold")
    assert findings(shards)["identical_across_splits"]["examples"] == [
        ["'c2' of AnnData (train)", "'c3' of AnnData (val)"]
    ]


def test_samples_without_a_split_of_their_own_are_counted(convert):
    split = Rows(table(fold=["train", "test", None]), "a", split="fold")
    with pytest.warns(ShardifyWarning, match="Train takes 3 samples .* 'c2' of a"):
        shards = convert(split, Rows(table(depth=[1, 2]), "b"), no_label=True)
    assert shards.obs["_split"].tolist() == ["train", "test", "train", "train", "train"]
