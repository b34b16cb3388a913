import logging

import numpy as np
import pandas as pd
import pytest
from obs_sources import (
    class_names,
    findings,
    samples,
    sized,
    split_names,
)

from shardify import InputError, ShardifyWarning


def test_an_append_keeps_the_label_and_the_codes_and_adds_classes_after(convert):
    first = convert(samples(kind=["m", "x"], cell_type=pd.Categorical(["p", "q"])), label="kind")
    second = convert(samples("b", kind=["z", "a", "x"], cell_type=list("ppp")), append_to=first)
    assert second.schema.classes == ("m", "x", "a", "z")
    assert second.labels[len(first) :].tolist() == [3, 2, 1]
    assert second.schema.encoders["cell_type"].values == ("p", "q")


@pytest.mark.parametrize("options", [{"label": "other"}, {"no_label": True}])
def test_an_append_cannot_change_the_label(convert, options):
    source = samples(cell_type=["a"], other=["b"])
    with pytest.raises(InputError, match="The shard set has the label 'cell_type'"):
        convert(samples("b", cell_type=["a"], other=["b"]), append_to=convert(source), **options)


def test_a_different_input_of_the_same_name_gets_a_name_of_its_own(convert):
    shards = None
    for _ in range(3):
        shards = convert(samples("a", cell_type=["a"]), append_to=shards)
    assert shards.obs["_source"].tolist() == ["a", "a (2)", "a (3)"]


def test_class_filters_count_the_samples_already_stored(convert):
    options = {"min_class_size": 3, "max_per_class": 5}
    first = convert(samples(cell_type=sized(a=3, b=9, c=4)), **options)
    second = convert(samples("b", cell_type=sized(a=1, b=2, c=9, d=2)), append_to=first, **options)
    assert class_names(second)[len(first) :] == ["a", "c"]
    assert second.schema.classes == ("a", "b", "c")


def test_a_split_may_get_no_new_sample_if_the_set_has_it(convert):
    first = convert(samples(cell_type=["a"] * 20), val=0.1)
    second = convert(samples("b", cell_type=["a"]), append_to=first, val=0.1)
    assert split_names(second)[20:] == ["train"]
    with pytest.raises(InputError, match="test split would be empty"):
        convert(samples("b", cell_type=["a"]), append_to=first, test=0.1)


def test_a_count_is_for_the_whole_set_and_a_fraction_for_the_new_samples(convert):
    first, new = convert(samples(cell_type=["a"] * 20), val=5), samples("b", cell_type=["a"] * 10)
    appended = [convert(new, append_to=first, val=val) for val in (5, 7, 0.3)]
    assert [split_names(shards)[20:].count("val") for shards in appended] == [0, 2, 3]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 5))]
)
@pytest.mark.parametrize("sizes", [{"val": 0.2, "test": 0.2}, {"val": 0, "test": 0}])
def test_groups_already_stored_keep_their_split(convert, seed, sizes, recwarn):
    rng = np.random.default_rng(seed)
    old = samples(cell_type=["a"] * 300, donor=rng.integers(0, 15, 300))
    new = samples("b", cell_type=["a"] * 600, donor=rng.integers(5, 40, 600).astype(str))
    first = convert(old, split_by="donor", val=0.2, test=0.2, seed=seed)
    obs = convert(new, append_to=first, split_by="donor", seed=seed + 1, **sizes).obs[300:]
    pairs = {
        (str(d), s) for o in (first.obs, obs) for d, s in zip(o["donor"], o["_split"], strict=True)
    }
    assert len(pairs) == len({donor for donor, _ in pairs})
    (warning,) = recwarn  # The splits get none.
    assert "'donor' has numbers in" in str(warning.message)
    for split, fraction in sizes.items():
        if fraction:
            assert (obs["_split"] == split).mean() == pytest.approx(fraction, abs=0.02)


def test_like_takes_the_classes_and_reports_labels_that_they_lack(convert):
    model = convert(samples(kind=["a", "b", "c"]), label="kind")
    with pytest.warns(ShardifyWarning, match="no class 'new', so 2 samples get"):
        shards = convert(samples("b", kind=["c", "new", "new"]), like=model)
    assert shards.schema.classes == ("a", "b", "c")
    assert shards.labels.tolist() == [2, -1, -1]
    assert findings(shards)["unseen_labels"] == {"samples": 2, "labels": ["new"]}


def test_like_needs_no_label_column(convert, caplog):
    caplog.set_level(logging.INFO, "shardify")
    shards = convert(samples("b", n=[1, 2]), like=convert(samples(cell_type=["a"])))
    assert (shards.schema.classes, class_names(shards)) == (("a",), [None, None])
    assert "no obs column 'cell_type' in 'b'" in caplog.text


def test_like_reads_its_classes_from_another_column_on_request(convert):
    model = convert(samples(cell_type=["a", "b"]))
    assert class_names(convert(samples("b", guess=["b"]), like=model, label="guess")) == ["b"]
    with pytest.raises(InputError, match="no obs column 'gues'"):
        convert(samples("b", guess=["b"]), like=model, label="gues")


def test_like_rolls_labels_up_into_its_classes(convert, tmp_path):
    (tmp_path / "tree.csv").write_text("child,parent\nCD4,T\nCD8,T\nT,lymph\nB,lymph\n")
    options = {"hierarchy": f"cell_type={tmp_path / 'tree.csv'}", "roll_up": 4}
    model = convert(samples(cell_type=sized(CD4=2, CD8=2, B=4)), **options)
    shards = convert(samples("b", cell_type=sized(CD8=5, B=1)), like=model, roll_up=4)
    assert class_names(shards) == sized(T=5, B=1)
