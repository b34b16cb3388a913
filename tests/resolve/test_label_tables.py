import logging

import pandas as pd
import pytest
from obs_sources import (
    Rows,
    class_names,
    findings,
    samples,
)

from shardify import InputError, ShardifyWarning

THREE = samples(depth=[1, 2, 3])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("cell,kind\nc2,NA\nc0,01\nc1,1\n", "utf-8"),
        (",kind\nc2,NA\nc0,01\nc1,1\n", "utf-8"),
        ("kind\tBarcode\r\nNA\tc2\r\n01\tc0\r\n1\tc1\r\n1\tc1\r\n", "utf-16"),
        ('My labels\n\nCELL; Kind\n\n"c2"; NA\nc0; 01\nc1; 1\n', "utf-8-sig"),
        ("c2,NA\nc0,01\nc1,1\n", "utf-8"),
        ("NA,c2\n01,c0\n1,c1\n", "utf-8"),
    ],
)
@pytest.mark.parametrize("label", [(), "kind"])
@pytest.mark.slow
def test_a_table_joins_on_the_name_however_it_was_saved(convert, saved, text, encoding, label):
    assert class_names(convert(THREE, labels=saved(text, encoding), label=label)) == [
        "01",
        "1",
        "NA",
    ]


def test_parquet_joins_on_its_index(convert, tmp_path):
    pd.DataFrame({"cluster": [7, 8]}, index=["c2", "c0"]).to_parquet(tmp_path / "t.parquet")
    with pytest.warns(ShardifyWarning, match="2 of 3 samples"):
        shards = convert(THREE, labels=tmp_path / "t.parquet")
    assert class_names(shards) == ["8", None, "7"]


def test_a_float_is_the_one_that_was_saved(convert, saved):
    rows = "cell,kind,score\nc0,a,0.04097352393619469\nc1,a,-0.0\nc2,b,0.0\n"
    shards = convert(THREE, labels=saved(rows), label="kind")
    assert shards.obs["score"].tolist() == [0.04097352393619469, 0, 0]


def test_the_match_rate_is_reported(convert, saved):
    with pytest.warns(ShardifyWarning, match=r"1 of 3 samples \(33.3%\).*2 rows for no sample"):
        shards = convert(THREE, labels=saved("cell,kind\nc1,a\nx,b\ny,b\n"))
    assert findings(shards)["joined_labels"] == {"matched": 1, "samples": 3, "unused_rows": 2}


def test_no_match_shows_names_from_both_sides(convert, saved):
    with pytest.raises(InputError, match=r"'c0-1'.*'c0'"):
        convert(THREE, labels=saved("cell,kind\nc0-1,a\n"))


def test_names_that_are_numbers_are_told_from_labels_that_are_numbers(convert, saved):
    source = Rows(pd.DataFrame(index=["0", "1", "2"]))
    shards = convert(source, labels=saved("cluster,cell\n1,0\n1,1\n0,2\n"))
    assert class_names(shards) == ["1", "1", "0"]
    with pytest.warns(ShardifyWarning, match="2 of 3 samples"):
        shards = convert(source, labels=saved("rank,cell\n2,0\n0,1\n1,7\n"))
    assert class_names(shards) == ["2", "0", None]
    with pytest.warns(ShardifyWarning, match="joined on 'id', whose numbers could"):
        shards = convert(source, labels=saved("kind,id\na,2\nb,1\nb,0\n"))
    assert class_names(shards) == ["b", "b", "a"]


def test_other_columns_serve_filters_and_splits_and_are_not_taken_for_the_label(convert, saved):
    path = saved("cell,score,fold\nc0,0.5,train\nc1,10,val\nc2,9.5,train\n")
    shards = convert(
        samples(cell_type=list("aaa")), labels=path, where="score > 1", split_column="fold"
    )
    assert shards.schema.label == ("cell_type",)
    assert shards.obs["_split"].to_dict() == {"c1": "val", "c2": "train"}


def test_columns_become_numbers_only_where_nothing_is_lost(convert, saved):
    path = saved("cell,cell_type,score,age,plate,version\nc0,1,NA,3,01,1.1\nc1,2,0.5,,1,1.10\n")
    obs = convert(samples(n=[0, 1]), labels=path).obs
    assert obs["score"].fillna(-1).tolist() == [-1, 0.5]
    assert obs["age"].fillna(-1).tolist() == [3, -1]
    assert obs["plate"].tolist() == ["01", "1"]
    assert obs["version"].tolist() == ["1.1", "1.10"]


def test_a_column_that_obs_has_too_is_kept_beside_the_tables(convert, saved):
    shards = convert(samples(cell_type=["old"]), labels=saved("cell,cell_type\nc0,new\n"))
    assert class_names(shards) == ["new"]
    assert shards.obs["cell_type_original"].tolist() == ["old"]


def test_rows_that_disagree_are_refused(convert, saved):
    with pytest.raises(InputError, match="disagree about 'c0'"):
        convert(THREE, labels=saved("cell,kind\nc0,a\nc0,b\n"))


def test_a_name_in_two_inputs_needs_a_source_column(convert, saved):
    sources = samples("x/a.h5ad", n=[1]), samples("x/b.h5ad", n=[1]), samples("y/b.h5ad", n=[1])
    with pytest.raises(InputError, match="Add a _source column"):
        convert(*sources, labels=saved("cell,kind\nc0,p\n"))
    with pytest.raises(InputError, match=r"'b\.h5ad' could mean any of"):
        convert(*sources, labels=saved("_source,cell,kind\nb.h5ad,c0,p\n"))
    path = saved("_source,cell,kind\n/data/y/b.h5ad,c0,r\na,c0,p\nx/b.h5ad,c0,q\n")
    assert class_names(convert(*sources, labels=path)) == ["p", "q", "r"]


def test_a_name_repeated_in_one_input_is_refused(convert, saved):
    with pytest.raises(InputError, match="names in that input unique"):
        convert(Rows(pd.DataFrame(index=["c", "c"])), labels=saved("cell,kind\nc,p\n"))


def test_several_columns_need_a_header(convert, saved):
    with pytest.raises(InputError, match="not with a header"):
        convert(THREE, labels=saved("c0,a,x\nc1,b,y\nc2,c,z\n"))


@pytest.mark.parametrize(
    "text",
    [
        "old,new\nb cell,B cell\njunk,unknown\n",
        "b cell\tB cell\njunk\tunknown\n",
        "Why;TO;From\ncase;B cell;b cell\n;unknown;junk\n",
    ],
)
def test_renaming_merges_classes_and_leaves_the_column(convert, saved, text):
    column = ["b cell ", "B cell", "junk", "T"]
    shards = convert(samples(cell_type=column), rename_labels=saved(text))
    assert class_names(shards) == ["B cell", "B cell", None, "T"]
    assert shards.obs["cell_type"].tolist() == column


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("old,new\na,x\na,y\n", "several new labels for 'a'"),
        ("old,new\nb,x\na,\n", "blank beside 'a'"),
        ("a,b,c\n", "3 columns"),
    ],
)
def test_an_ambiguous_renaming_is_refused(convert, saved, text, cause):
    with pytest.raises(InputError, match=cause):
        convert(samples(cell_type=["a"]), rename_labels=saved(text))


def test_each_label_is_renamed_once_and_a_chain_is_reported(convert, saved):
    with pytest.warns(ShardifyWarning, match="both an old and a new label"):
        shards = convert(samples(cell_type=["a", "b"]), rename_labels=saved("a,b\nb,c\n"))
    assert class_names(shards) == ["b", "c"]


def test_a_renaming_that_matches_nothing_is_a_warning(convert, saved):
    with pytest.warns(ShardifyWarning, match="renames 0 of 1 label"):
        convert(samples(cell_type=["a"]), rename_labels=saved("x,y\n"))


def test_of_two_columns_of_names_the_usual_header_wins_or_none_does(convert, saved, caplog):
    source, rows = samples(depth=[1, 2]), "c1,c0,a\nc0,c1,b\n"
    shards = convert(source, labels=saved(f"partner,barcode,kind\n{rows}"), label="kind")
    assert class_names(shards) == ["a", "b"]
    with pytest.raises(InputError, match="'partner', 'own' could hold the samples' names"):
        convert(source, labels=saved(f"partner,own,kind\n{rows}"), label="kind")
    with caplog.at_level(logging.INFO, "shardify"):
        convert(source, labels=saved("own,copy,kind\nc0,c0,a\nc1,c1,b\n"), label="kind")
    assert "The names are those in 'own'" in caplog.text
