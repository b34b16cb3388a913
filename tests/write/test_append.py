"""An append adds a part, inherits options, and changes nothing that was there."""

import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import files_of, make_adata, run_cli, write_adata
from stock import assert_same_matrix, manifest_of

from shardify import InputError, ShardifyWarning, convert, open_shards, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """`old.h5ad`, and `new.h5ad` with a new class, new genes in another order and a new column."""
    monkeypatch.chdir(tmp_path)
    old = write_adata("old.h5ad", (60, 30, 10), donors=10)
    new = make_adata((20, 15, 10), genes=36, donors=15, seed=1, prefix="new")[:, :1:-1].copy()
    new.obs["cell_type"] = new.obs["cell_type"].cat.rename_categories({"type 2": "a new type"})
    new.obs["site"] = 7
    new.X.data[0] = 70_000
    new.write_h5ad("new.h5ad")
    return old, new


@pytest.mark.parametrize("encodings", [("plain", "packed"), ("packed", "plain")])
@pytest.mark.slow
def test_an_append_adds_and_changes_nothing_that_was_there(pair, encodings):
    first = convert("old.h5ad", "out", val=0.2, split_by="donor_id", encoding=encodings[0])
    obs, var, files = first.obs, first.var, files_of("out")
    both = convert("new.h5ad", "out", append=True, encoding=encodings[1])
    del files["manifest.json"]
    assert files.items() <= files_of("out").items()
    assert both.classes == [*first.classes, "a new type"]
    assert list(both.var.index[:30]) == list(var.index)
    for column in obs:
        assert list(both.obs[column].iloc[:100]) == list(obs[column])
    assert (both.obs.groupby("donor_id", observed=True)["_split"].nunique() == 1).all()
    assert [both.classes[code] for code in both.labels] == list(both.obs["cell_type"])
    assert run_cli("verify", "out").status == run_cli("export", "out", "back.h5ad").status == 0
    back = ad.read_h5ad("back.h5ad")
    expected = ad.concat(pair, join="outer")[:, back.var_names]
    assert_same_matrix(back.X, expected.X)
    assert list(back.obs_names) == list(expected.obs_names)
    measured = [back.var_names.isin(adata.var_names) for adata in pair]
    np.testing.assert_array_equal(back.varm["measured"].T, measured)


@pytest.mark.slow
def test_a_running_loader_is_not_disturbed(pair):
    convert("old.h5ad", "out")
    loaders = [wds_loader("out", batch_size=4, shuffle_buffer=8) for _ in range(2)]
    expected = [batch for _ in range(2) for batch in loaders[0]]
    running = iter(loaders[1])
    found = [next(running)]
    convert("new.h5ad", "out", append=True)
    found += [*running, *loaders[1]]
    for ours, theirs in zip(found, expected, strict=True):
        assert all(ours[key].equal(theirs[key]) for key in ("x", "label", "index"))


@pytest.mark.parametrize("options", [{}, {"max_per_class": 40}, {"min_genes": 11}])
@pytest.mark.parametrize("name", ["old.h5ad", "moved/old.h5ad", "renamed.h5ad"])
@pytest.mark.slow
def test_an_input_that_is_already_there_is_refused(pair, tmp_path, name, options):
    convert("old.h5ad", "out", **options)
    before = files_of("out")
    (tmp_path / "moved").mkdir()
    shutil.move("old.h5ad", name)
    with pytest.raises(InputError, match=r"already in .* as 'old\.h5ad'"):
        convert(["new.h5ad", name], "out", append=True)
    assert files_of("out") == before


def test_the_same_cells_are_refused_in_another_form(pair):
    convert("old.h5ad", "out")
    before = files_of("out")
    pair[0].write_h5ad("zipped.h5ad", compression="gzip")
    for again in (pair[0], "zipped.h5ad"):
        with pytest.raises(InputError, match="already in"):
            convert(again, "out", append=True)
    assert files_of("out") == before


def test_new_cells_under_an_old_name_and_of_the_old_size_are_taken(pair):
    old, _ = pair
    convert("old.h5ad", "out")
    old.X.data += 1
    old.write_h5ad("old.h5ad")
    sources = convert("old.h5ad", "out", append=True).obs["_source"]
    assert sources.value_counts().tolist() == [100, 100]


@pytest.mark.slow
def test_options_are_inherited_from_any_folder_unless_given(pair, tmp_path, monkeypatch):
    (tmp_path / "renames.csv").write_text("old,new\ntype 0,big\n")
    convert("old.h5ad", "out", rename_labels="renames.csv", where="age > 40", val=0.2, seed=3)
    monkeypatch.chdir(tmp_path.parent)
    ran = run_cli(tmp_path / "new.h5ad", tmp_path / "out", "--append", "--val-where", "age > 70")
    assert "Keeping the shard set's --rename-labels, --where, --seed." in ran.err
    shards = open_shards(tmp_path / "out")
    new = shards.obs[shards.obs["_source"] == "new.h5ad"]
    assert "type 0" not in shards.classes
    assert list(new.index) == list(pair[1].obs.query("age > 40").index)
    assert list(new["_split"] == "val") == list(new["age"] > 70)


def test_an_inherited_hold_out_need_not_match_a_new_cell(pair):
    convert("old.h5ad", "out", val_where="cell_type == 'type 2'")
    assert sum(convert("new.h5ad", "out", append=True).counts("val").values()) == 10


@pytest.mark.slow
def test_an_append_drops_stored_statistics(pair):
    convert("old.h5ad", "out")
    assert run_cli("stats", "out").status == 0
    assert len(open_shards("out").schema.statistics) == 30
    convert("new.h5ad", "out", append=True)
    assert manifest_of("out")["statistics"] is None
    assert not [name for name in files_of("out") if "statistics" in name]


def test_there_must_be_a_set_of_the_same_kind_of_values(pair):
    with pytest.raises(InputError, match="no shard set to append to"):
        convert("old.h5ad", "out", append=True)
    convert("old.h5ad", "out")
    pair[1].X = pair[1].X.log1p()
    with pytest.raises(InputError, match="counts"):
        convert(pair[1], "out", append=True)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.slow
def test_like_converts_to_the_same_genes_and_classes(pair, saved):
    old, new = pair
    model = convert("old.h5ad", "model")
    model.schema.save("schema")
    with pytest.warns(ShardifyWarning, match="a new type"):
        shards = convert("new.h5ad", "out", like="schema" if saved else model)
    pd.testing.assert_frame_equal(shards.var, model.var)
    assert shards.classes == model.classes
    codes = pd.Categorical(new.obs["cell_type"].astype(str), model.classes).codes
    np.testing.assert_array_equal(shards.labels, codes)
    expected = new.to_df().reindex(columns=old.var_names, fill_value=0)
    np.testing.assert_array_equal([shards[row]["x"] for row in range(45)], expected)


@pytest.mark.slow
def test_an_append_after_like_keeps_the_schema_even_when_that_is_gone(pair):
    model = convert(make_adata((5, 5), seed=2), "model")
    convert("old.h5ad", "out", like="model")
    shutil.rmtree("model")
    shards = convert("new.h5ad", "out", append=True)
    assert (shards.classes, len(shards.var), len(shards)) == (model.classes, 30, 145)
    assert (shards.labels == -1).sum() == 20


@pytest.mark.slow
def test_an_append_can_be_like_its_own_set_and_no_other(pair):
    convert("old.h5ad", "out")
    convert("new.h5ad", "other")
    with pytest.raises(InputError, match="cannot be --like"):
        convert("new.h5ad", "out", append=True, like="other")
    shards = convert("new.h5ad", "out", append=True, like="out")
    assert (len(shards.classes), len(shards.var)) == (3, 30)


def test_a_label_that_was_rolled_up_keeps_its_class_however_large_it_grows(pair, tmp_path):
    (tmp_path / "tree.csv").write_text(
        "child,parent\ntype 0,all\ntype 1,few\ntype 2,few\nfew,all\n"
    )
    first = convert("old.h5ad", "out", hierarchy={"cell_type": "tree.csv"}, roll_up=35)
    assert first.counts() == {"few": 40, "type 0": 60}
    both = convert(make_adata((5, 50, 50), seed=2, prefix="later"), "out", append=True)
    assert both.counts() == {"few": 140, "type 0": 65}


@pytest.mark.slow
def test_an_append_warns_that_it_does_not_join_the_earlier_table(pair):
    pair[0].obs[["cell_type"]].rename_axis("cell").to_csv("labels.csv")
    convert("old.h5ad", "out", labels="labels.csv")
    with pytest.warns(ShardifyWarning, match=r"joined --labels .*labels\.csv"):
        convert("new.h5ad", "out", append=True)


@pytest.mark.slow
def test_like_may_start_at_home_and_must_be_saved(pair, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    first = convert("old.h5ad", "out")
    assert convert("new.h5ad", "query", like="~/out").classes == first.classes
    with pytest.raises(InputError, match=r"schema\.save"):
        convert("new.h5ad", "other", like=first.schema)


def write_dense_parquet(path, adata):
    pq.write_table(pa.table({"name": list(adata.obs_names), "umis": list(adata.X.toarray())}), path)


def test_an_append_takes_its_own_gene_table_and_not_the_last_var(tmp_path):
    old, new = make_adata((4, 3)), make_adata((5, 2), seed=1, prefix="new")
    (tmp_path / "other").mkdir()
    write_dense_parquet(tmp_path / "old.parquet", old)
    write_dense_parquet(tmp_path / "other/new.parquet", new[:, ::-1])
    (tmp_path / "list.txt").write_text("\n".join(old.var_names))
    pd.DataFrame({"gene_id": new.var_names[::-1]}).to_parquet(tmp_path / "other/genes.parquet")
    options = {"counts": "umis", "var": tmp_path / "list.txt", "no_label": True}
    convert(tmp_path / "old.parquet", tmp_path / "out", **options)
    shards = convert(tmp_path / "other/new.parquet", tmp_path / "out", append=True)
    np.testing.assert_array_equal(shards.take(range(7, 14))["x"], new.X.toarray())


def test_an_append_tells_the_orientation_of_its_own_table(tmp_path):
    old, new = make_adata((4, 3)), make_adata((5, 2), seed=1, prefix="new")
    old.to_df().T.to_csv(tmp_path / "old.csv")
    new.to_df().to_csv(tmp_path / "new.csv")
    convert(tmp_path / "old.csv", tmp_path / "out", cells_in="columns", no_label=True)
    shards = convert(tmp_path / "new.csv", tmp_path / "out", append=True)
    np.testing.assert_array_equal(shards.take(range(7, 14))["x"], new.X.toarray())


def test_only_the_users_own_options_must_fit_an_appended_format(tmp_path):
    old, new = make_adata((4, 3)), make_adata((5, 2), seed=1, prefix="new")
    rows = {"umis": [row.data for row in old.X], "columns": [row.indices for row in old.X]}
    pq.write_table(pa.table(rows), tmp_path / "old.parquet")
    pd.DataFrame({"gene_id": old.var_names}).to_parquet(tmp_path / "genes.parquet")
    new.to_df().to_csv(tmp_path / "new.csv")
    out = tmp_path / "out"
    convert(tmp_path / "old.parquet", out, counts="umis", indices="columns", no_label=True)
    with pytest.raises(InputError, match="--indices applies to parquet inputs"):
        convert(tmp_path / "new.csv", out, append=True, indices="columns")
    shards = convert(tmp_path / "new.csv", out, append=True)
    np.testing.assert_array_equal(shards.take(range(7, 14))["x"], new.X.toarray())


DOSES = {
    "float32": np.float32([0.1, 2.7]),
    "float32 categories": pd.Categorical(np.float32([0.1, 2.7])),
    "float64 categories": pd.Categorical([0.1, 0.5]),
    "text categories": pd.Categorical(["0.1", "high"]),
    "integers": np.array([3, 10]),
    "text": np.array(["low", "high"], object),
}


@pytest.mark.parametrize("plain", ["float32", "float32 categories", "integers", "text"])
@pytest.mark.parametrize("categorical", ["float64 categories", "text categories"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_column_of_two_types_decodes_to_its_values(tmp_path, plain, categorical, order):
    inputs, expected = [], []
    for number, kind in enumerate([plain, categorical][::order]):
        inputs.append(adata := make_adata((3, 3), seed=number, prefix=kind))
        adata.obs["dose"] = DOSES[kind][[0, 1] * 3]
        expected += [str(value) for value in np.asarray(DOSES[kind])] * 3
    apart = [convert(adata, tmp_path / str(n), quiet=True).path for n, adata in enumerate(inputs)]
    shutil.copytree(apart[0], tmp_path / "appended")
    last = inputs[1].obs_names[-1]
    inputs[1].obs["wanted"] = inputs[1].obs_names != last  # A filter prunes the encoders.
    appended = convert(inputs[1], tmp_path / "appended", append=True, where="wanted", quiet=True)
    together = convert(inputs, tmp_path / "together", quiet=True)
    for shards in appended, together, open_shards(apart):
        codes = shards.take(range(11), obs="dose", output="numpy")["obs"]["dose"]
        assert shards.schema.encoders["dose"].decode(codes).tolist() == expected[:11]
