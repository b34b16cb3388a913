"""Which samples form the groups and which are controls, and what the loader says about it."""

import warnings
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from set_cases import (
    CONTROLS,
    SIZES,
    convert_screen,
    draws_of,
    make_screen,
    screen_sets,
    set_loader,
    valid_rows,
)

from shardify import InputError, Nested, Sets, ShardifyWarning, wds_loader

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    screen = make_screen()
    screen.obs["donor"] = pd.Categorical(np.where(screen.obs["drug"] == "b", None, "D1"))
    return convert_screen(screen, tmp_path_factory.mktemp("screen"))


@pytest.fixture(scope="module")
def split_shards(tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):
        return convert_screen(make_screen(), tmp_path_factory.mktemp("split"), val=0.25, test=0.25)


def control_rows(loader, epochs=1):
    return {r for _ in range(epochs) for batch in loader for r in batch["control"]["index"].flat}


def rows_where(shards, query):
    return np.flatnonzero(shards.obs.eval(query)).tolist()


def test_the_summary_has_each_groups_sets_fillers_and_controls(shards):
    loader = set_loader(shards, ratios="balanced", epoch_size=50)
    summary = loader.summary()
    assert list(summary.index) == list(loader.groups.itertuples(index=False, name=None))
    of_x = summary.iloc[:5]
    assert of_x["samples"].tolist() == [41, 16, 9, 3, 1]
    assert of_x["sets"].tolist() == of_x["size"].tolist() == [11, 4, 3, 1, 1]
    assert of_x["fillers"].tolist() == [3, 0, 3, 1, 3]
    assert of_x["controls"].tolist() == [23, 23, 23, 23, 12]  # The last is on one plate.
    assert set(summary["draws"]) == {5}


def test_the_groups_keep_the_types_of_obs_and_ratios_name_them(shards):
    sets = screen_sets(by=["plate", "line"])
    loader = set_loader(shards, sets, ratios={(1, "X"): 2, (0, "Y"): 1, "*": 0})
    assert loader.groups.dtypes.equals(shards.obs[["plate", "line"]].dtypes)
    assert sorted(loader.groups.iloc[next(iter(loader))["group"]]["plate"]) == [0, 1, 1]
    nested = set_loader(shards, where="line == 'X' and drug != 'DMSO'", ratios=Nested())
    assert np.allclose(nested.summary()["share"], 0.2)


def test_class_weights_are_for_the_labels_of_the_valid_samples(shards):
    loader = set_loader(shards, screen_sets(by="line"))
    labels = shards.labels[valid_rows(loader)]
    totals = np.bincount(labels, loader.class_weights().numpy()[labels])
    assert np.allclose(totals[totals > 0], len(labels) / 10)


def test_where_and_subset_choose_the_groups_samples_and_leave_the_controls_alone(shards):
    loader = set_loader(shards, where="drug == 'a'", subset=6, epoch_size=80)
    rows = set(valid_rows(loader))
    assert rows == set(valid_rows(loader))
    assert shards.obs.iloc[list(rows)].groupby("line", observed=True).size().tolist() == [6, 6]
    assert control_rows(loader, 3) == set(rows_where(shards, CONTROLS))
    with pytest.warns(ShardifyWarning, match="rules out 22 of the 46 controls"):
        set_loader(shards, where="plate == 0")


def test_masks_serve_as_expressions_do(shards):
    sets = screen_sets(controls=shards.obs["drug"] == "DMSO")
    by_mask = set_loader(
        shards, sets, where=(shards.obs["drug"] != "a") & shards.obs.eval("~(" + CONTROLS + ")")
    )
    assert draws_of(by_mask) == draws_of(set_loader(shards, where="drug not in ['a', 'DMSO']"))


def test_controls_come_from_the_split_and_from_train(split_shards):
    obs, sets = split_shards.obs, screen_sets(match="line")
    for split in ("train", "val"):
        loader = set_loader(split_shards, sets, split=split, epoch_size=200, ratios="balanced")
        allowed = f"{CONTROLS} and _split in ['train', '{split}']"
        assert control_rows(loader) == set(rows_where(split_shards, allowed))
        assert set(obs["_split"].iloc[valid_rows(loader)]) == {split}
    with pytest.warns(ShardifyWarning, match="controls are held out"):
        set_loader(split_shards, sets, split="all")
    set_loader(split_shards, sets, split="all", shuffle=False)
    set_loader(split_shards, screen_sets(controls=f"{CONTROLS} and _split == 'train'"), split="all")


def test_controls_form_groups_of_their_own_on_request(shards):
    loader = set_loader(shards, screen_sets(by="line", control_groups=True))
    assert list(loader.summary().index) == ["X", ("X", "control"), "Y", ("Y", "control")]
    assert sorted(valid_rows(loader)) == list(range(len(shards)))
    is_control = (shards.obs["drug"] == "DMSO").to_numpy()
    for batch in loader:
        assert (is_control[batch["index"]] == (batch["group"] % 2 == 1)[:, None]).all()


def test_samples_without_a_matching_control_are_an_error_or_counted(shards):
    controls = f"{CONTROLS} and (line == 'X' or plate == 0)"
    options = {"controls": controls, "match": ["line", "plate"]}
    with pytest.raises(InputError, match=r"44 of 151 samples have no control.*'Y', '1'.*'drop'"):
        set_loader(shards, screen_sets(**options))
    with pytest.warns(ShardifyWarning, match="44 of 151 samples"):
        loader = set_loader(shards, screen_sets(**options, unmatched="drop"))
    kept = "drug != 'DMSO' and (line == 'X' or plate == 0)"
    assert sorted(valid_rows(loader)) == rows_where(shards, kept)
    with pytest.raises(InputError, match="32 of 140 samples have no control"):
        set_loader(shards, screen_sets(match="donor"))


def test_dropping_short_sets_says_how_many(shards):
    with pytest.warns(ShardifyWarning, match="12 of 140 samples.*all of 4 groups"):
        loader = set_loader(shards, screen_sets(short="drop"))
    assert loader.summary()["dropped"].tolist() == [1, 0, 1] * 2


def test_groups_with_an_unknown_value_are_drawn_only_at_natural_ratios(shards):
    sets = Sets(4, by=["line", "donor"])
    with pytest.warns(ShardifyWarning, match="32 of 186 samples have no known.*draw them as if"):
        loader = set_loader(shards, sets)
    assert sorted(valid_rows(loader)) == list(range(len(shards)))
    assert loader.groups["donor"].isna().tolist() == [False, True] * 2
    with pytest.warns(ShardifyWarning, match="never draw them"):
        loader = set_loader(shards, sets, ratios="balanced")
    assert "b" not in set(shards.obs["drug"].iloc[valid_rows(loader)])


def test_an_epoch_from_before_an_append_is_finished_and_points_into_the_new_groups(tmp_path):
    shards = convert_screen(make_screen(), tmp_path)
    loader = set_loader(shards)
    batches = iter(loader)
    list(islice(batches, 2))
    state, rest = loader.state_dict(), list(batches)
    more = make_screen({"DMSO": 4, "A": 5, "a": 4}, seed=1)
    with warnings.catch_warnings(action="ignore"):
        shards = convert_screen(more, tmp_path, append=True)
    resumed = set_loader(shards)
    resumed.load_state_dict(state)
    batches = list(resumed)
    assert draws_of(batches) == draws_of(rest)
    for batch in batches:
        drugs = shards.obs["drug"].iloc[batch["index"][:, 0]]
        assert resumed.groups["drug"].iloc[batch["group"]].tolist() == drugs.tolist()
    assert sorted(valid_rows(resumed)) == rows_where(shards, "drug != 'DMSO'")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (screen_sets(5), "sets="),
        (screen_sets(match="line"), "sets="),
        (screen_sets(controls="drug in ['DMSO', 'e']"), "other samples"),
    ],
)
def test_a_state_is_refused_under_other_sets(shards, other, cause):
    state = set_loader(shards).state_dict()
    with pytest.raises(InputError, match=cause):
        set_loader(shards, other).load_state_dict(state)
    with pytest.raises(InputError, match="This state was saved"):
        wds_loader(shards, batch_size=3).load_state_dict(state)


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        ({"by": "drugs"}, {}, "no obs column 'drugs'. Did you mean 'drug'"),
        ({"controls": "score < 0"}, {}, "No sample of the train split satisfies controls="),
        ({"controls": "score > 0"}, {}, "Every sample of the train split is a control"),
        ({"controls": [True]}, {}, "controls= takes an expression, or a boolean for each"),
        ({"size": max(SIZES.values()) + 1, "short": "drop"}, {}, "largest group has 41 samples"),
        ({}, {"where": "score < 0"}, "No sample of the train split satisfies where="),
        ({}, {"balance_by": "plate"}, "'plate' varies within"),
        ({}, {"balance_by": "moa", "shuffle": False}, "Without shuffling"),
        ({}, {"ratios": {("X", "DMSO"): 1, "*": 1}}, "is not a class"),
        ({}, {"rank": 0, "world_size": 41}, "An epoch of 40 sets cannot"),
        ({}, {"batch_sampler": [[0]], "batch_size": 256}, "sets= cannot go with batch_sampler="),
        ({"size": 2**20}, {"batch_size": 256}, "Lower batch_size, or the size of a set"),
    ],
)
def test_what_cannot_work_is_refused_when_the_loader_is_built(shards, sets, options, message):
    with pytest.raises(InputError, match=message):
        set_loader(shards, screen_sets(**sets), **options)


@pytest.mark.parametrize("collate", ["dense", "sparse"])
def test_a_batch_too_large_for_memory_is_refused(shards, collate, monkeypatch):
    monkeypatch.setattr("shardify._loading.checks.memory_limit", lambda: 10**6)
    message = r"3 sets of 4,096 with their controls \(24,576 samples\).*or the size of a set"
    with pytest.raises(InputError, match=message):
        set_loader(shards, screen_sets(4096), collate=collate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size of a set must be a whole number"),
        ({"by": []}, "by is empty"),
        ({"match": "line"}, "match= has no effect without controls="),
        ({"control_groups": True}, "control_groups= has no effect"),
        ({"short": "keep"}, "short must be one of"),
        ({"unmatched": "any"}, "unmatched must be one of"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        Sets(**{"size": 4} | options)


def test_sets_and_groups_need_each_other(shards):
    with pytest.raises(InputError, match=r"sets takes a Sets\(\.\.\.\), not 32"):
        wds_loader(shards, sets=32)
    with pytest.raises(InputError, match="Only a loader of sets has groups"):
        _ = wds_loader(shards).groups


def test_a_stored_summary_of_the_classes_gives_the_same_sets_without_a_scan(tmp_path, monkeypatch):
    first, more = make_screen(), make_screen({"DMSO": 4, "A": 5, "a": 4}, seed=1)
    # `dose` has one value in each class of each part, but not of both parts together.
    first.obs["dose"], more.obs["dose"] = 1.0, 2.0

    def loaders(folder):
        convert_screen(first, folder)
        with warnings.catch_warnings(action="ignore"):
            shards = convert_screen(more, folder, append=True)
        choices = [{"match": "line"}, {"match": "plate"}, {"by": ["drug", "dose"], "match": "line"}]
        return shards, [draws_of(set_loader(shards, screen_sets(**one))) for one in choices]

    _, expected = loaders(tmp_path / "scanned")
    monkeypatch.setattr("shardify._tables.parquet._MIN_SUMMARISED_ROWS", 0)
    monkeypatch.setattr("shardify._tables.parquet._MIN_ROWS_PER_KEY", 0)
    shards, found = loaders(tmp_path / "summarised")
    assert found == expected
    monkeypatch.delattr("shardify._tables.parquet.FrameReader.blocks")
    assert draws_of(set_loader(shards, screen_sets(match="line"))) == expected[0]
