import logging
import pickle

import numpy as np
import pandas as pd
import pytest
from obs_sources import Rows, cells, class_names, resolve, resolver, sized, table

from shardify._core.errors import InputError, ShardifyWarning
from shardify._resolve.labels import classes as labels
from shardify._resolve.labels.choice import NoLabelError


@pytest.mark.parametrize("column", ["cell_type", "Celltype", "Cell Type", "cell.types"])
def test_cell_type_is_taken_in_any_spelling_and_said(column, caplog):
    caplog.set_level(logging.INFO, "shardify")
    source = cells(cell_type_ontology_term_id=["x", "y"], **{column: ["b", "a"]})
    assert resolve(source).schema.label == (column,)
    assert f"Label: {column!r}" in caplog.text


def test_ontology_ids_are_the_label_where_there_are_no_names():
    source = cells(cell_type=[None, "unknown"], cell_type_ontology_term_id=["x", "y"])
    assert resolver(source).label == ("cell_type_ontology_term_id",)


def test_a_column_that_all_inputs_have_beats_a_better_one_that_some_lack():
    first = cells(cell_type=["a"], cell_type_ontology_term_id=["x"])
    second = cells("b.h5ad", cell_type_ontology_term_id=["x"])
    assert resolver(first, second).label == ("cell_type_ontology_term_id",)


def test_two_equally_obvious_columns_are_not_guessed_between():
    with pytest.raises(NoLabelError) as error:
        resolver(cells(CellType=list("aabb"), celltype=list("abab")))
    assert error.value.candidates == ("CellType", "celltype")


def test_with_no_obvious_label_the_candidates_are_listed_best_first():
    source = cells(
        donor=list("aabbaabb"),
        score=np.linspace(0, 1, 8),
        barcode=list("abcdefgh"),
        leiden=[0, 1, 2, 0, 1, 2, 0, 1],
        annotation=list("xxxxyyyy"),
    )
    with pytest.raises(NoLabelError, match=r"(?s)a\.h5ad.*--label.*--no-label.*leiden +3 classes"):
        resolver(source)
    with pytest.raises(NoLabelError) as error:
        resolver(source)
    assert pickle.loads(pickle.dumps(error.value)).candidates == ("annotation", "leiden", "donor")


def test_a_source_may_have_its_own_label():
    source = Rows(table(cell_type=["a", "a"], folder=["pos", "neg"]), label=("folder",))
    assert resolve(source).schema.classes == ("neg", "pos")


def test_no_label_makes_one_class():
    outcome = resolve(cells(cell_type=["a", None]), no_label=True)
    assert (outcome.schema.label, class_names(outcome)) == ((), ["all", "all"])


def test_a_file_that_lacks_the_label_is_named_with_the_nearest_column():
    with pytest.raises(InputError, match=r"b\.h5ad has no obs column 'kind'.*mean 'Kinds'"):
        resolver(cells(kind=["a"]), cells("b.h5ad", Kinds=["a"]), label="kind")


def test_missing_labels_and_placeholders_are_kept_as_unknown_and_counted():
    column = pd.Categorical(["b", None, "unknown", "NA", "a"], ["z", "b", "unknown", "NA", "a"])
    outcome = resolve(cells(cell_type=column))
    assert outcome.schema.classes == ("NA", "a", "b")
    assert outcome.obs["_label"].tolist() == [2, -1, -1, 0, 1]
    assert outcome.findings["unlabelled"] == 2


def test_a_label_that_is_always_missing_is_refused():
    with pytest.raises(InputError, match="missing or unknown for every sample"):
        resolver(cells(kind=[None, "unknown"]), label="kind")


def test_labels_of_different_types_meet_as_text():
    sources = cells(k=[1, 2]), cells("b", k=[1.0, np.nan]), cells("c", k=["1", "01"])
    assert class_names(resolve(*sources, label="k")) == ["1", "2", "1", None, "1", "01"]


def test_a_class_has_the_code_that_the_labels_encoder_gives_it():
    schema = resolve(cells(cell_type=range(12))).schema
    assert schema.classes == schema.encoders["cell_type"].values


def test_joint_labels_are_sorted_tuples_and_unknown_where_any_part_is():
    rng = np.random.default_rng(0)
    frame = table(**{c: rng.choice(["x", "y", "z", "unknown"], 60) for c in "abc"})
    outcome = resolve(Rows(frame), label=["b", "a", "c"])
    rows = list(frame[["b", "a", "c"]].itertuples(index=False, name=None))
    expected = [None if "unknown" in row else row for row in rows]
    assert class_names(outcome) == expected
    assert list(outcome.schema.classes) == sorted(set(expected) - {None})


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="3 classes, and the limit is 2"):
        resolver(cells(cell_type=list("abc")))


def test_labels_that_differ_by_case_or_spaces_stay_apart_and_are_reported():
    with pytest.warns(ShardifyWarning, match="differ only by case or spaces"):
        outcome = resolve(cells(cell_type=["B cell", "b cell", "B  cell ", "T"]))
    assert len(outcome.schema.classes) == 4
    assert outcome.findings["similar_labels"] == [["B  cell ", "B cell", "b cell"]]


@pytest.fixture
def hierarchy(tmp_path):
    path = tmp_path / "tree.csv"
    path.write_text("child,parent\nCD4,T\nCD8,T\nT,lymph\nB,lymph\nNK,lymph\n")
    return f"cell_type={path}"


def test_roll_up_changes_the_classes_and_not_the_column(hierarchy):
    column = ["CD4", "CD8", "B", None]
    outcome = resolve(cells(cell_type=column), hierarchy=hierarchy, roll_up="T")
    assert class_names(outcome) == ["T", "T", "B", None]
    assert outcome.obs["cell_type"].dropna().tolist() == column[:3]
    assert outcome.findings["rolled_up"] == {"CD4": "T", "CD8": "T"}
    assert outcome.schema.subtree("lymph") == (0, 1)


def test_roll_up_to_a_size_counts_what_the_filters_left(hierarchy):
    source = cells(
        cell_type=sized(CD4=4, CD8=4, B=4), keep=[True, True, False, False] * 2 + [True] * 4
    )
    assert resolve(source, hierarchy=hierarchy, roll_up=4).schema.classes == ("B", "CD4", "CD8")
    assert resolve(source, hierarchy=hierarchy, roll_up=4, where="keep").schema.classes == (
        "B",
        "T",
    )


def test_roll_up_of_a_joint_label_moves_the_part_with_a_hierarchy(hierarchy):
    source = cells(site=list("xxy"), cell_type=["CD4", "CD8", "CD4"])
    outcome = resolve(source, label=["site", "cell_type"], hierarchy=hierarchy, roll_up="T")
    assert class_names(outcome) == [("x", "T"), ("x", "T"), ("y", "T")]


def test_a_renamed_label_takes_its_new_place_in_the_hierarchy(hierarchy, tmp_path):
    (tmp_path / "names.csv").write_text("old,new\nkiller,CD8\n")
    source = cells(cell_type=["CD4", "killer"])
    outcome = resolve(
        source, hierarchy=hierarchy, rename_labels=tmp_path / "names.csv", roll_up="T"
    )
    assert class_names(outcome) == ["T", "T"]


def test_roll_up_needs_a_hierarchy():
    with pytest.raises(InputError, match="--roll-up needs a hierarchy"):
        resolver(cells(cell_type=["a"]), roll_up=5)
