"""Where labels, filters or splits rest on a guess, the user hears of it."""

import logging

import pytest
from obs_sources import Cells, Rows, cells, class_names, resolve, table

from shardify import InputError, ShardifyWarning


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return save


def test_of_two_columns_of_names_the_usual_header_wins_or_none_does(saved, caplog):
    source, rows = cells(depth=[1, 2]), "c1,c0,a\nc0,c1,b\n"
    outcome = resolve(source, labels=saved(f"partner,barcode,kind\n{rows}"), label="kind")
    assert class_names(outcome) == ["a", "b"]
    with pytest.raises(InputError, match="'partner', 'own' could hold the samples' names"):
        resolve(source, labels=saved(f"partner,own,kind\n{rows}"), label="kind")
    with caplog.at_level(logging.INFO, "shardify"):
        resolve(source, labels=saved("own,copy,kind\nc0,c0,a\nc1,c1,b\n"), label="kind")
    assert "The names are those in 'own'" in caplog.text


def test_parents_by_id_of_children_by_name_are_refused(saved):
    path = saved("id,label,parent\n1,blood,\n2,lymphoid,1\n3,T,2\n4,B,2\n")
    with pytest.raises(InputError, match="'parent' are found in 'id', and not in 'label'"):
        resolve(cells(cell_type=["T", "B"]), hierarchy={"cell_type": path})


def test_terms_that_are_numbers_are_told_from_a_size(saved):
    hierarchy = {"cell_type": saved("child,parent\na,1\nb,1\nc,2\n")}
    source = cells(cell_type=["a", "b", "c"])
    with pytest.warns(ShardifyWarning, match="--roll-up 1 is taken as a class size"):
        first = resolve(source, hierarchy=hierarchy, roll_up=1)
    assert class_names(first) == ["a", "b", "c"]
    more = resolve(source, existing=first, hierarchy=hierarchy, roll_up=["1", "2"])
    assert class_names(more) == ["1", "1", "2"]


def test_a_roll_up_says_which_part_of_a_joint_label_it_merges(saved, caplog):
    hierarchy = dict.fromkeys(["x", "y"], saved("child,parent\na,top\nb,top\n"))
    source = cells(x=["a", "b"], y=["a", "b"])
    with caplog.at_level(logging.INFO, "shardify"):
        outcome = resolve(source, label=["y", "x"], hierarchy=hierarchy, roll_up="top")
    assert class_names(outcome) == [("top", "a"), ("top", "b")]
    assert "--roll-up merges 'y', and not 'x'" in caplog.text


def test_samples_without_a_split_of_their_own_are_counted():
    split = Rows(table(fold=["train", "test", None]), "a", split="fold")
    with pytest.warns(ShardifyWarning, match="Train takes 3 samples .* 'c2' of a"):
        outcome = resolve(split, Rows(table(depth=[1, 2]), "b"), no_label=True)
    assert outcome.obs["_split"].tolist() == ["train", "test", "train", "train", "train"]


def test_one_group_under_two_spellings_is_reported():
    with pytest.warns(ShardifyWarning, match="'D1', 'd1 ' in 'donor' differ only by case"):
        resolve(cells(donor=["D1", "d1 "] * 2), no_label=True, val=0.5, split_by="donor")


def test_thresholds_for_counts_warn_on_other_values():
    with pytest.warns(ShardifyWarning, match="not counts.* --min-counts and --max-mito"):
        resolve(Cells(table(x=[1]), values="other"), no_label=True, min_counts=5, max_mito=0.2)
