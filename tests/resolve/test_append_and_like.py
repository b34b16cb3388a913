import logging

import numpy as np
import pandas as pd
import pytest
from obs_sources import cells, class_names, resolve, resolver, sized

from shardify._core.errors import InputError, ShardifyWarning


def test_an_append_keeps_the_label_and_the_codes_and_adds_classes_after():
    first = resolve(cells(kind=["m", "x"], cell_type=pd.Categorical(["p", "q"])), label="kind")
    second = resolve(cells("b", kind=["z", "a", "x"], cell_type=list("ppp")), existing=first)
    assert second.schema.classes == ("m", "x", "a", "z")
    assert second.assignment.labels.tolist() == [3, 2, 1]
    assert second.schema.encoders["cell_type"].values == ("p", "q")


@pytest.mark.parametrize("options", [{"label": "other"}, {"no_label": True}])
def test_an_append_cannot_change_the_label(options):
    source = cells(cell_type=["a"], other=["b"])
    with pytest.raises(InputError, match="The shard set has the label 'cell_type'"):
        resolver(source, existing=resolve(source), **options)


def test_a_different_input_of_the_same_name_gets_its_own():
    source = cells(cell_type=["a"])
    assert resolver(source, source, existing=resolve(source)).names == ("a.h5ad (2)", "a.h5ad (3)")


def test_class_filters_count_the_samples_already_stored():
    options = {"min_class_size": 3, "max_per_class": 5}
    first = resolve(cells(cell_type=sized(a=3, b=9, c=4)), **options)
    second = resolve(cells("b", cell_type=sized(a=1, b=2, c=9, d=2)), existing=first, **options)
    assert class_names(second) == ["a", "c"]
    assert second.schema.classes == ("a", "b", "c")


def test_a_split_may_get_no_new_sample_if_the_set_has_it():
    first = resolve(cells(cell_type=["a"] * 20), val=0.1)
    assert resolve(cells("b", cell_type=["a"]), existing=first, val=0.1).assignment.splits == [0]
    with pytest.raises(InputError, match="test split would be empty"):
        resolve(cells("b", cell_type=["a"]), existing=first, test=0.1)


def test_a_count_is_for_the_whole_set_and_a_fraction_for_the_new_samples():
    first, new = resolve(cells(cell_type=["a"] * 20), val=5), cells("b", cell_type=["a"] * 10)
    added = [resolve(new, existing=first, val=val).assignment.splits.sum() for val in (5, 7, 0.3)]
    assert added == [0, 2, 3]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sizes", [{"val": 0.2, "test": 0.2}, {}])
def test_groups_already_stored_keep_their_split(seed, sizes, recwarn):
    rng = np.random.default_rng(seed)
    old = cells(cell_type=["a"] * 300, donor=rng.integers(0, 15, 300))
    new = cells("b", cell_type=["a"] * 600, donor=rng.integers(5, 40, 600).astype(str))
    first = resolve(old, split_by="donor", val=0.2, test=0.2, seed=seed)
    obs = resolve(new, existing=first, split_by="donor", seed=seed + 1, **sizes).obs
    pairs = {
        (str(d), s) for o in (first.obs, obs) for d, s in zip(o["donor"], o["_split"], strict=True)
    }
    assert len(pairs) == len({donor for donor, _ in pairs})
    assert not recwarn
    for split, fraction in sizes.items():
        assert (obs["_split"] == split).mean() == pytest.approx(fraction, abs=0.02)


def test_like_takes_the_classes_and_reports_labels_that_they_lack():
    model = resolve(cells(kind=["a", "b", "c"]), label="kind")
    with pytest.warns(ShardifyWarning, match="no class 'new', so 2 samples get"):
        outcome = resolve(cells("b", kind=["c", "new", "new"]), like=model)
    assert outcome.schema.classes == ("a", "b", "c")
    assert outcome.assignment.labels.tolist() == [2, -1, -1]
    assert outcome.findings["unseen_labels"] == {"samples": 2, "labels": ["new"]}


def test_like_needs_no_label_column(caplog):
    caplog.set_level(logging.INFO, "shardify")
    outcome = resolve(cells("b", n=[1, 2]), like=resolve(cells(cell_type=["a"])))
    assert (outcome.schema.classes, class_names(outcome)) == (("a",), [None, None])
    assert "no obs column 'cell_type' in 'b'" in caplog.text


def test_like_reads_its_classes_from_another_column_on_request():
    model = resolve(cells(cell_type=["a", "b"]))
    assert class_names(resolve(cells("b", guess=["b"]), like=model, label="guess")) == ["b"]
    with pytest.raises(InputError, match="no obs column 'gues'"):
        resolver(cells("b", guess=["b"]), like=model, label="gues")


def test_like_rolls_labels_up_into_its_classes(tmp_path):
    (tmp_path / "tree.csv").write_text("child,parent\nCD4,T\nCD8,T\nT,lymph\nB,lymph\n")
    options = {"hierarchy": f"cell_type={tmp_path / 'tree.csv'}", "roll_up": 4}
    model = resolve(cells(cell_type=sized(CD4=2, CD8=2, B=4)), **options)
    outcome = resolve(cells("b", cell_type=sized(CD8=5, B=1)), like=model, roll_up=4)
    assert class_names(outcome) == sized(T=5, B=1)
