import logging
import pickle

import numpy as np
import pandas as pd
import pytest
from obs_sources import (
    Rows,
    class_names,
    findings,
    samples,
    sized,
    table,
)

from shardify import InputError, ShardifyWarning


@pytest.mark.parametrize("column", ["cell_type", "Celltype", "Cell Type", "cell.types"])
def test_cell_type_is_taken_in_any_spelling_with_a_note(convert, column, caplog):
    caplog.set_level(logging.INFO, "shardify")
    source = samples(cell_type_ontology_term_id=["x", "y"], **{column: ["b", "a"]})
    assert convert(source).schema.label == (column,)
    assert f"Label: {column!r}" in caplog.text


def test_ontology_ids_are_the_label_where_there_are_no_names(convert):
    source = samples(cell_type=[None, "unknown"], cell_type_ontology_term_id=["x", "y"])
    assert convert(source).schema.label == ("cell_type_ontology_term_id",)


def test_a_column_that_all_inputs_have_beats_a_better_one_that_some_lack(convert):
    first = samples(cell_type=["a"], cell_type_ontology_term_id=["x"])
    second = samples("b", cell_type_ontology_term_id=["x"])
    assert convert(first, second).schema.label == ("cell_type_ontology_term_id",)


def test_two_equally_obvious_columns_are_not_guessed_between(convert):
    with pytest.raises(InputError) as error:
        convert(samples(CellType=list("aabb"), celltype=list("abab")))
    assert error.value.candidates == ("CellType", "celltype")


def test_with_no_obvious_label_the_candidates_are_listed_best_first(convert):
    source = samples(
        donor=list("aabbaabb"),
        score=np.linspace(0, 1, 8),
        barcode=list("abcdefgh"),
        leiden=[0, 1, 2, 0, 1, 2, 0, 1],
        annotation=list("xxxxyyyy"),
    )
    with pytest.raises(InputError, match=r"(?s)^a has.*--label.*--no-label.*leiden +3 classes"):
        convert(source)
    with pytest.raises(InputError) as error:
        convert(source)
    assert pickle.loads(pickle.dumps(error.value)).candidates == ("annotation", "leiden", "donor")


def test_a_source_may_have_its_own_label(convert):
    source = Rows(table(cell_type=["a", "a"], folder=["pos", "neg"]), label=("folder",))
    assert convert(source).schema.classes == ("neg", "pos")


def test_no_label_makes_one_class(convert):
    shards = convert(samples(cell_type=["a", None]), no_label=True)
    assert (shards.schema.label, class_names(shards)) == ((), ["all", "all"])


def test_an_input_that_lacks_the_label_is_named_with_the_nearest_column(convert):
    with pytest.raises(InputError, match=r"b has no obs column 'kind'.*mean 'Kinds'"):
        convert(samples(kind=["a"]), samples("b", Kinds=["a"]), label="kind")


def test_missing_labels_and_placeholders_are_kept_as_unknown_and_counted(convert):
    column = pd.Categorical(["b", None, "unknown", "NA", "a"], ["z", "b", "unknown", "NA", "a"])
    shards = convert(samples(cell_type=column))
    assert shards.schema.classes == ("NA", "a", "b")
    assert shards.obs["_label"].tolist() == [2, -1, -1, 0, 1]
    assert findings(shards)["unlabelled"] == 2


def test_a_label_that_is_always_missing_is_refused(convert):
    with pytest.raises(InputError, match="missing or unknown for every sample"):
        convert(samples(kind=[None, "unknown"]), label="kind")


def test_labels_of_different_types_meet_as_text(convert):
    sources = samples(k=[1, 2]), samples("b", k=[1.0, np.nan]), samples("c", k=["1", "01"])
    assert class_names(convert(*sources, label="k")) == ["1", "2", "1", None, "1", "01"]


def test_a_class_has_the_code_that_the_labels_encoder_gives_it(convert):
    schema = convert(samples(cell_type=range(12))).schema
    assert schema.classes == schema.encoders["cell_type"].values


def test_joint_labels_are_sorted_tuples_and_unknown_where_any_part_is(convert):
    rng = np.random.default_rng(0)
    frame = table(**{c: rng.choice(["x", "y", "z", "unknown"], 60) for c in "abc"})
    shards = convert(Rows(frame), label=["b", "a", "c"])
    rows = list(frame[["b", "a", "c"]].itertuples(index=False, name=None))
    expected = [None if "unknown" in row else row for row in rows]
    assert class_names(shards) == expected
    assert list(shards.schema.classes) == sorted(set(expected) - {None})


def test_too_many_classes_are_refused(convert):
    rows = np.arange(1_000_001)
    source = Rows(pd.DataFrame({"x": rows // 1000, "y": rows % 1000}))
    with pytest.raises(InputError, match="1,000,001 classes, and the limit is 1,000,000"):
        convert(source, label=["x", "y"])


def test_labels_that_differ_by_case_or_spaces_stay_apart_and_are_reported(convert):
    with pytest.warns(ShardifyWarning, match="differ only by case or spaces"):
        shards = convert(samples(cell_type=["B cell", "b cell", "B  cell ", "T"]))
    assert len(shards.schema.classes) == 4
    assert findings(shards)["similar_labels"] == [["B  cell ", "B cell", "b cell"]]


@pytest.fixture
def hierarchy(tmp_path):
    path = tmp_path / "tree.csv"
    path.write_text("child,parent\nCD4,T\nCD8,T\nT,lymph\nB,lymph\nNK,lymph\n")
    return f"cell_type={path}"


def test_roll_up_changes_the_classes_and_not_the_column(convert, hierarchy):
    column = ["CD4", "CD8", "B", None]
    shards = convert(samples(cell_type=column), hierarchy=hierarchy, roll_up="T")
    assert class_names(shards) == ["T", "T", "B", None]
    assert shards.obs["cell_type"].dropna().tolist() == column[:3]
    assert findings(shards)["rolled_up"] == {"CD4": "T", "CD8": "T"}
    assert shards.schema.subtree("lymph") == (0, 1)


def test_roll_up_to_a_size_counts_what_the_filters_left(convert, hierarchy):
    source = samples(
        cell_type=sized(CD4=4, CD8=4, B=4), keep=[True, True, False, False] * 2 + [True] * 4
    )
    assert convert(source, hierarchy=hierarchy, roll_up=4).schema.classes == ("B", "CD4", "CD8")
    assert convert(source, hierarchy=hierarchy, roll_up=4, where="keep").schema.classes == (
        "B",
        "T",
    )


def test_roll_up_of_a_joint_label_moves_the_part_with_a_hierarchy(convert, hierarchy):
    source = samples(site=list("xxy"), cell_type=["CD4", "CD8", "CD4"])
    shards = convert(source, label=["site", "cell_type"], hierarchy=hierarchy, roll_up="T")
    assert class_names(shards) == [("x", "T"), ("x", "T"), ("y", "T")]


def test_a_renamed_label_takes_its_new_place_in_the_hierarchy(convert, hierarchy, tmp_path):
    (tmp_path / "names.csv").write_text("old,new\nkiller,CD8\n")
    source = samples(cell_type=["CD4", "killer"])
    shards = convert(source, hierarchy=hierarchy, rename_labels=tmp_path / "names.csv", roll_up="T")
    assert class_names(shards) == ["T", "T"]


def test_roll_up_needs_a_hierarchy(convert):
    with pytest.raises(InputError, match="--roll-up needs a hierarchy"):
        convert(samples(cell_type=["a"]), roll_up=5)


def test_terms_that_are_numbers_are_told_from_a_size(convert, saved):
    hierarchy = {"cell_type": saved("child,parent\na,1\nb,1\nc,2\n")}
    source = samples(cell_type=["a", "b", "c"])
    with pytest.warns(ShardifyWarning, match="--roll-up 1 is taken as a class size"):
        first = convert(source, hierarchy=hierarchy, roll_up=1)
    assert class_names(first) == ["a", "b", "c"]
    more = convert(
        samples("b", cell_type=["a", "b", "c"]),
        append_to=first,
        hierarchy=hierarchy,
        roll_up=["1", "2"],
    )
    assert class_names(more)[3:] == ["1", "1", "2"]


def test_a_roll_up_says_which_part_of_a_joint_label_it_merges(convert, saved, caplog):
    hierarchy = dict.fromkeys(["x", "y"], saved("child,parent\na,top\nb,top\n"))
    source = samples(x=["a", "b"], y=["a", "b"])
    with caplog.at_level(logging.INFO, "shardify"):
        shards = convert(source, label=["y", "x"], hierarchy=hierarchy, roll_up="top")
    assert class_names(shards) == [("top", "a"), ("top", "b")]
    assert "--roll-up merges 'y', and not 'x'" in caplog.text
