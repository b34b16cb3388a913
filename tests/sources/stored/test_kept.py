"""Whatever no option changes is kept, and what a filter drops leaves no trace."""

import logging
import shutil
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from builders import files_of, make_adata, run_cli
from obs_sources import class_names
from other_inputs import write_chunk, write_files
from stock import manifest_of
from stored_cases import assert_same_schema, by_name, quietly, rich_adata, tars_and_tables

from shardify import DamageError, InputError, ShardifyWarning, annotate, convert, open_shards


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, "shardify")
    return caplog


def test_without_options_every_byte_is_kept_also_through_the_other_encoding(atlas, tmp_path, notes):
    plain = convert(atlas.shards, tmp_path / "plain", encoding="plain")
    assert manifest_of(plain.path)["parts"][0]["encoding"] == "plain"
    packed = convert(plain.path, tmp_path / "packed", encoding="packed", from_="shards")
    for new in packed, convert(packed, tmp_path / "same"):
        assert tars_and_tables(new) == tars_and_tables(atlas.shards)
        assert (
            manifest_of(new.path)["parts"][0]["sources"]
            == manifest_of(atlas.shards.path)["parts"][0]["sources"]
        )
    assert "renumbered" not in notes.text and "replaced" not in notes.text


def records(folder):
    write_files(folder / "photos", ["train/cat/0.png", "train/dog/1.jpg", "test/dog/2.png"])
    return {"inputs": folder / "photos"}


def arrays(folder):
    write_chunk(folder / "chunk.npz")
    return {"inputs": folder / "chunk.npz", "no_label": True}


def optional_fields(folder):
    samples = [{"label": 0, "a": np.arange(3), "b": b"text"}, {"label": 1, "a": np.arange(5)}]
    return {"inputs": samples}


def large_values(folder):
    adata = make_adata((3, 2))
    adata.X = adata.X.astype(np.int64) * (2**55 + 1)
    adata.layers["scaled"] = adata.X.astype(np.float64) / 7
    return {"inputs": adata, "layer": "scaled", "label": ["cell_type", "donor_id"]}


def organisms_and_antibodies(folder):
    human, mouse = make_adata((3, 2), genes=4), make_adata((2, 2), genes=3, seed=1)
    human.var.index, mouse.var.index = ["CD4", "ACTB", "H19", "CD4"], ["Cd4", "Actb", "H19"]
    human.var["feature_types"] = ["Gene Expression"] * 3 + ["Antibody Capture"]
    human.var["chr"], human.var["start_position"] = "1", [10, 50_000, 20, 5]
    human.obs["organism"], mouse.obs["organism"] = "human", "mouse"
    return {"inputs": [human, mouse], "genes": "union"}


def like_without_labels(folder):
    table = pd.DataFrame({"gene": make_adata().var_names[5:25], "embedding": [[1.0, 2.0]] * 20})
    table.to_parquet(folder / "genes.parquet")
    quietly(make_adata(), folder / "model", genes=folder / "genes.parquet")
    query = make_adata((3, 2), genes=20, seed=1)
    del query.obs["cell_type"]
    return {"inputs": query, "like": folder / "model"}


def renamed(folder):
    (folder / "renames.csv").write_text("old,new\ntype 0,type 1\ntype 1,z\ntype 2,unknown\n")
    return {"inputs": make_adata(), "rename_labels": folder / "renames.csv", "seed": 5}


@pytest.mark.parametrize(
    "case",
    [
        records,
        arrays,
        optional_fields,
        large_values,
        organisms_and_antibodies,
        like_without_labels,
        renamed,
    ],
)
def test_other_kinds_of_shard_sets_are_kept_byte_for_byte(tmp_path, case):
    old = quietly(out=tmp_path / "old", **case(tmp_path))
    new = quietly(old, tmp_path / "new")
    assert_same_schema(new, old)
    assert tars_and_tables(new) == tars_and_tables(old)


def test_a_donor_is_removed_in_place_and_all_codes_stay(atlas, tmp_path, notes):
    out, donor = shutil.copytree(atlas.shards.path, tmp_path / "out"), "donor 1/2"
    assert run_cli("stats", out).status == 0
    where = f"donor_id != '{donor}' and cell_type != 'type 0' and _source != 'in0.h5ad'"
    new = quietly(out, out, overwrite=True, where=where, encoding="plain")
    assert_same_schema(new, atlas.shards)
    assert new.counts("all")["type 0"] == 0 and "renumbered" not in notes.text
    assert donor not in new.obs["donor_id"].cat.categories
    assert new.schema.statistics is None and "`shardify stats` again" in notes.text

    gone = atlas.shards.obs.index.difference(new.obs.index)
    assert set(gone) == set(atlas.shards.obs.query(f"not ({where})").index)
    files = files_of(out)
    listed = manifest_of(out)["shardlist"] + list(manifest_of(out)["parts"][0]["files"].values())
    assert files.keys() == {"manifest.json", *(file["url"] for file in listed)}
    everything = b"".join(files.values())
    assert f'"{new.obs.index[0]}"'.encode() in everything
    assert not [name for name in gone if f'"{name}"'.encode() in everything]
    assert run_cli("verify", out).status == 0


@pytest.mark.filterwarnings("ignore:The splits were made by")
def test_columns_that_are_replaced_by_their_codes_leave_no_name_and_give_the_same_batches(tmp_path):
    adata, columns = make_adata(), ["donor_id", "remark"]
    adata.obs["donor_id"] = adata.obs["donor_id"].cat.rename_categories({"donor 1": "Ann Lee"})
    adata.obs["remark"] = pd.Categorical([f"from {name}" for name in adata.obs["donor_id"]])
    adata.obs.loc["cell0", "remark"] = None
    old = quietly(adata, out := tmp_path / "out", val=0.25, split_by="donor_id")
    before = old.take(np.flatnonzero(old.obs["donor_id"] != "Ann Lee"), obs=columns)["obs"]
    codes = {name: old.schema.encoders[name].encode(old.obs[name]) for name in columns}
    annotate(out, pd.DataFrame(codes, old.obs.index), quiet=True)
    where = f"donor_id != {old.schema.encoders['donor_id'].code('Ann Lee')}"
    new = quietly(out, out, overwrite=True, where=where)
    after = new.take(range(len(new)), obs=columns)["obs"]
    assert all(after[name].equal(before[name]) for name in columns)
    assert b"Ann Lee" not in b"".join(files_of(out).values())
    assert "Ann Lee" not in new.obs.to_csv()


@pytest.mark.parametrize(
    ("table", "classes", "is_renumbered"),
    [
        ("type 0,zebra", ["zebra", "type 1", "type 2", "type 3"], False),
        ("type 1,type 0", ["type 0", "type 2", "type 3"], True),
        ("type 3,unknown", ["type 0", "type 1", "type 2"], True),
    ],
)
def test_renaming_keeps_the_codes_that_it_can(
    atlas, tmp_path, notes, table, classes, is_renumbered
):
    (tmp_path / "renames.csv").write_text(f"old,new\n{table}\n")
    new = quietly(atlas.shards, tmp_path / "new", rename_labels=tmp_path / "renames.csv")
    assert new.classes == classes
    assert ("renumbered" in notes.text) == is_renumbered


def test_only_corrected_labels_change_class_and_label_reads_obs_again(tmp_path, notes):
    old = quietly(out=tmp_path / "old", **renamed(tmp_path))
    fixed = old.obs[["cell_type"]].astype(str)
    fixed.iloc[0] = "a new type"
    fixed.to_csv(tmp_path / "fixed.csv")
    new = quietly(old, tmp_path / "new", labels=tmp_path / "fixed.csv")
    assert new.classes == [*old.classes, "a new type"] and "renumbered" not in notes.text
    assert new.labels.tolist() == [len(old.classes), *old.labels[1:]]
    undone = quietly(old, tmp_path / "undone", label="cell_type")
    assert undone.classes == [f"type {n}" for n in range(4)] and "renumbered" in notes.text


@pytest.fixture(scope="module")
def half_swapped(tmp_path_factory):
    """A merge in which only one set has two of its labels swapped."""
    folder = tmp_path_factory.mktemp("swapped")
    (folder / "swap.csv").write_text("old,new\ntype 0,type 1\ntype 1,type 0\n")
    plain = quietly(make_adata((4, 3, 2)), folder / "a")
    other = make_adata((4, 3, 2), seed=1, prefix="b")
    swapped = quietly(other, folder / "b", rename_labels=folder / "swap.csv")
    return quietly([swapped, plain], folder / "merged")


@pytest.mark.parametrize("route", ["table", "export"])
@pytest.mark.parametrize("copy_of", ["column", "classes"])
def test_a_correction_is_taken_as_written_and_moves_no_other_sample(
    half_swapped, tmp_path, copy_of, route
):
    old, expected = half_swapped, class_names(half_swapped)
    labels = old.obs["cell_type"].tolist() if copy_of == "column" else list(expected)
    corrections = {expected.index("type 2"): "type 0"}
    if copy_of == "classes":
        corrections[expected.index("type 1")] = "type 0"  # This is the value that obs has.
    for row, label in corrections.items():
        labels[row] = expected[row] = label
    if route == "table":
        pd.Series(labels, old.obs.index, name="cell_type").to_csv(tmp_path / "fixed.csv")
        arguments = {"inputs": old, "labels": tmp_path / "fixed.csv"}
    else:
        run_cli("export", old.path, path := tmp_path / "a.h5ad")
        adata, arguments = ad.read_h5ad(path), {"inputs": path}
        adata.obs["cell_type"] = labels
        adata.write_h5ad(path)
    with pytest.warns(ShardifyWarning, match="--rename-labels or --roll-up"):
        new = convert(out=tmp_path / "new", quiet=True, **arguments)
    assert class_names(new) == expected and new.classes == old.classes


@pytest.mark.parametrize("values", [["a ", "b", "c "], [0.0, 1.0, 2.5]])
def test_what_saving_a_table_changes_is_no_correction(tmp_path, values):
    adata = make_adata((6,))
    adata.obs["kind"] = values * 2
    old = quietly(adata, tmp_path / "old", label="kind")
    expected, table = class_names(old), old.obs[["kind"]].copy()
    expected[1], table.iloc[1] = expected[0], values[0]
    table.to_csv(tmp_path / "fixed.csv")
    new = quietly(old, tmp_path / "new", labels=tmp_path / "fixed.csv")
    assert class_names(new) == expected and new.classes == old.classes


def test_a_sample_gets_a_joint_class_when_its_missing_value_is_filled_in(tmp_path):
    adata = make_adata((2, 2))
    adata.obs[["cell_type"]].to_csv(tmp_path / "fixed.csv")
    expected = list(zip(adata.obs["cell_type"], adata.obs["donor_id"], strict=True))
    adata.obs.loc["cell0", "cell_type"] = None
    old = quietly(adata, tmp_path / "old", label=["cell_type", "donor_id"])
    assert class_names(quietly(old, tmp_path / "new", labels=tmp_path / "fixed.csv")) == expected


def test_a_screens_seen_follows_what_is_left_in_train(tmp_path):
    adata = make_adata((6,))
    adata.obs["guides"] = ["ctrl", "A+ctrl", "B", "C", "A+B", "B+C"]
    options = {
        "split_by": "guides",
        "combination_separator": "+",
        "train_where": "guides == 'ctrl'",
    }
    old = quietly(adata, tmp_path / "old", test_where="guides in ['A+B', 'B+C']", **options)
    assert old.obs["_seen"].tolist() == [0, 1, 1, 1, 2, 2]
    assert tars_and_tables(quietly(old, tmp_path / "same")) == tars_and_tables(old)
    other = make_adata((1,), seed=1, prefix="b")
    merged = quietly([quietly(other, tmp_path / "other"), old], tmp_path / "merged")
    where = "target != 'A+ctrl'"
    new = quietly(merged, tmp_path / "new", obs_alias={"guides": "target"}, where=where)
    assert new.obs["_seen"].tolist() == [0, 0, 1, 1, 1, 2]
    assert "_seen" not in quietly(new, tmp_path / "split again", val=1).obs
    annotate(old.path, old.obs["guides"].str.replace("ctrl", "control"))
    with pytest.warns(ShardifyWarning, match="'guides' no longer names its controls"):
        assert "_seen" not in convert(old.path, tmp_path / "renamed", quiet=True).obs


def test_totals_outlast_the_genes(atlas, tmp_path):
    few = quietly(atlas.shards, tmp_path / "few", genes="intersection")
    new = quietly(few, tmp_path / "new", min_counts=25)
    expected = atlas.shards.obs.query("_total_counts >= 25")["_total_counts"]
    assert {name: cell["total"] for name, cell in by_name(new).items()} == expected.to_dict()


def test_the_first_set_of_a_merge_keeps_its_codes_and_genes(atlas, tmp_path, notes):
    other = rich_adata(7)
    other.obs["cell_type"] = other.obs["cell_type"].cat.rename_categories({"type 3": "a type"})
    other = quietly(other, tmp_path / "other")
    new = quietly([atlas.shards, other], tmp_path / "new")
    assert new.classes == [*atlas.shards.classes, "a type"]
    assert new.var.index[: len(atlas.shards.var)].equals(atlas.shards.var.index)
    for column, encoder in atlas.shards.schema.encoders.items():
        assert new.schema.encoders[column].values[: len(encoder)] == encoder.values
    assert f"classes of {other.path}" in notes.text
    assert new[-1]["knn_rows"] is None and new[0]["knn_rows"] is not None
    with pytest.raises(InputError, match="labels differ"):
        convert([atlas.shards, quietly(other, tmp_path / "by", label="tissue")], tmp_path / "no")


def test_a_set_that_holds_nothing_out_is_merged_with_a_note(tmp_path, notes):
    whole = quietly(make_adata((3, 3)), tmp_path / "whole")
    split = quietly(make_adata((3, 3), seed=1, prefix="b"), tmp_path / "split", val=2)
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        convert([whole, split], tmp_path / "merged", quiet=True)
    assert f"{whole.path} holds nothing out" in notes.text


def test_a_set_and_its_copy_are_merged_with_a_warning_and_not_appended(atlas, tmp_path):
    copy = shutil.copytree(atlas.shards.path, tmp_path / "copy")
    with pytest.warns(ShardifyWarning) as caught:
        assert len(convert([atlas.shards, copy], tmp_path / "both")) == 2 * len(atlas.shards)
    assert any("will be stored twice" in str(warning.message) for warning in caught)
    with pytest.raises(InputError, match="is already in"):
        quietly(atlas.shards, copy, append=True)


@pytest.mark.parametrize("kind", ["file", "object"])
def test_an_input_that_the_set_holds_is_merged_with_one_warning(tmp_path, kind):
    again = adata = make_adata((3, 2))
    adata.write_h5ad(tmp_path / "a.h5ad")
    where = "age > 30" if kind == "file" else None
    old = quietly(tmp_path / "a.h5ad", tmp_path / "out", where=where)
    if kind == "file":
        again = shutil.move(tmp_path / "a.h5ad", tmp_path / "moved.h5ad")
    with pytest.warns(ShardifyWarning, match="will be stored twice") as caught:
        convert([old, again, make_adata(seed=1, prefix="new")], old.path, overwrite=True)
    (message,) = (str(one.message) for one in caught if "stored twice" in str(one.message))
    assert "AnnData 2" not in message


def test_an_append_still_inherits_the_first_options(tmp_path):
    options = renamed(tmp_path) | {"where": "age > 25", "val": 0.2, "min_genes": 10}
    out = quietly(out=tmp_path / "out", **options).path
    quietly(out, out, overwrite=True, where="donor_id != 'donor 1'")
    first = len(open_shards(out))
    added = quietly(make_adata(seed=1, prefix="new"), out, append=True).obs[first:]
    assert added["age"].min() > 25 and added["_n_genes"].min() >= 10
    assert "donor 1" not in set(added["donor_id"]) and "val" in set(added["_split"])
    assert open_shards(out).classes == ["type 1", "type 3", "z"]


def test_an_appended_set_that_goes_against_test_where_gets_a_warning(tmp_path):
    held_out = "cell_type == 'type 1'"
    old = quietly(make_adata((6, 6)), tmp_path / "out", test_where=held_out)
    other = quietly(make_adata((6, 4), seed=1, prefix="b"), tmp_path / "other", val=0.2)
    copy = shutil.copytree(old.path, tmp_path / "copy")
    with pytest.warns(ShardifyWarning, match="--test-where holds for 4 samples"):
        convert(other, old.path, append=True, quiet=True)
    obs = quietly(other, copy, append=True, test_where=held_out).obs
    assert (obs["_split"] == "test").equals(obs["cell_type"] == "type 1")


@pytest.mark.parametrize("split_by", [None, "_source"])
def test_an_appended_set_keeps_its_splits_unless_the_command_has_a_split_option(tmp_path, split_by):
    a, b, c, d = (make_adata((6, 6), seed=n, prefix=f"{n}-") for n in range(4))
    old = quietly([a, b], tmp_path / "out", val=0.5, split_by=split_by)
    other = quietly(c, tmp_path / "other", test=0.25)
    copy, own = shutil.copytree(old.path, tmp_path / "copy"), other.obs["_split"].tolist()
    d.write_h5ad(tmp_path / "d.h5ad")
    assert run_cli("plan", other.path, tmp_path / "d.h5ad", old.path, "--append").status == 0
    for words in ["task", old.path, "encode"], ["task", old.path, "write"], ["finish", old.path]:
        assert run_cli(*words).status == 0
    splits = open_shards(old.path).obs["_split"][24:].tolist()
    assert splits[:12] == own and (split_by or splits[12:].count("val") == 6)
    assert "test" not in set(quietly(other, copy, append=True, val=0.5).obs["_split"])


def test_an_append_can_do_without_a_where_that_only_a_shard_set_can_answer(tmp_path, notes):
    out, more = quietly(make_adata(), tmp_path / "out").path, make_adata(seed=1, prefix="new")
    first = len(quietly(out, out, overwrite=True, where="_n_genes > 10"))
    with pytest.raises(InputError, match="shard set's --where '_n_genes > 10' needs it"):
        quietly(more, out, append=True)
    assert len(quietly(more, out, append=True, where="")) == first + len(more)
    assert "--where '_n_genes > 10' is replaced" in notes.text


@pytest.mark.parametrize("change", ["append", "annotate"])
def test_a_set_that_was_opened_earlier_does_not_undo_a_change_in_place(tmp_path, change):
    earlier = quietly(make_adata(), out := tmp_path / "out")
    if change == "append":
        quietly(make_adata(seed=1, prefix="new"), out, append=True)
    else:
        annotate(out, (earlier.obs["age"] > 50).rename("is_old"))
    before = files_of(out)
    with pytest.raises(InputError, match="has changed since it was opened"):
        quietly(earlier, out, overwrite=True)
    assert files_of(out) == before
    assert len(quietly(open_shards(out), out, overwrite=True)) >= len(earlier)


@pytest.mark.parametrize("name", ["*.tar", "obs.parquet", "index.bin", "var.parquet", "panels.bin"])
def test_damage_is_refused_and_the_set_is_left_as_it_was(atlas, tmp_path, name):
    out = shutil.copytree(atlas.shards.path, tmp_path / "out")
    file = min(out.rglob(name))
    data = bytearray(file.read_bytes())
    data[min(600, len(data) - 1)] ^= 1
    file.write_bytes(data)
    before = files_of(out)
    with pytest.raises(DamageError, match=file.name):
        quietly(out, out, overwrite=True)
    assert files_of(out).items() >= before.items()


def test_an_edit_of_obs_in_memory_is_not_ignored(atlas, tmp_path):
    shards = open_shards(atlas.shards.path)
    shards.obs["fixed"] = 1
    with pytest.raises(InputError, match="only in memory"):
        convert(shards, tmp_path / "new")
