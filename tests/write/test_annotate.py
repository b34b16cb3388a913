"""`annotate`, against a join that pandas makes of the same table."""

import json
import pickle
import shlex
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from builders import files_of, make_adata, run_cli
from pandas.testing import assert_frame_equal

import shardify
from shardify import InputError, ShardifyError, ShardifyWarning, open_shards, wds_loader
from shardify._store.obs import checked_file
from shardify._tables import text
from shardify._write.annotation import keys, matching, table, values

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


def annotate(*arguments, **options):
    return shardify.annotate(*arguments, quiet=True, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two parts, with the cells cell0 to cell57 and new0 to new19."""
    out = tmp_path_factory.mktemp("annotate") / "out"
    shardify.convert(make_adata(), out, label="cell_type", val=0.2, quiet=True)
    shardify.convert(make_adata((10, 10), seed=1, prefix="new"), out, append=True, quiet=True)
    return out


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.fixture(scope="module")
def obs(original):
    return open_shards(original).obs


@pytest.fixture(scope="module")
def results(obs):
    """A column of each kind, for every cell, in another order than obs."""
    rng = np.random.default_rng(0)
    columns = {
        "keep": rng.random(len(obs)) < 0.7,
        "score": rng.normal(size=len(obs)),
        "reads": rng.permutation(len(obs)) * 1000,
        "cluster": rng.choice(["b", "a, c", 'say "d"\nand e'], len(obs)),
        "remark": [f"remark {number}" for number in range(len(obs))],
    }
    return pd.DataFrame(columns, obs.index).sample(frac=1, random_state=0)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """With "large", these few rows take the paths that millions would."""
    if request.param == "large":
        monkeypatch.setattr(text, "_CHUNK_BYTES", 100)
        monkeypatch.setattr(table, "TEXT_BLOCK", 500)
        monkeypatch.setattr(table, "BLOCK_ROWS", 16)
        monkeypatch.setattr(keys, "ROWS_PER_FILE", 30)
        monkeypatch.setattr(checked_file, "SMALL_FILE_BYTES", 0)
        for module in values, matching:
            monkeypatch.setattr(module, "MANY_VALUES", 20)


def as_objects(frame):
    return frame.astype(object).where(frame.notna(), None)


def indices(loader):
    return [batch["index"].tolist() for batch in loader]


SAVERS = {
    "frame": lambda frame, path: frame,
    "csv": lambda frame, path: frame.to_csv(path) or path,
    "parquet": lambda frame, path: frame.to_parquet(path) or path,
    "excel": lambda frame, path: (
        frame.reset_index(names="Barcode").to_csv(path, sep=";", decimal=",", encoding="utf-16")
        or path
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_columns_are_joined_by_name_and_no_tar_changes(out, obs, results, saver, size, tmp_path):
    before = files_of(out)
    extra = results.iloc[:2].rename(lambda name: f"no {name}")
    given = pd.concat([results, extra, results.iloc[:3]])
    found = annotate(out, SAVERS[saver](given, tmp_path / "table")).obs
    assert_frame_equal(found[obs.columns], obs)
    assert_frame_equal(as_objects(found), as_objects(obs.join(results)))
    assert found.dtypes.iloc[-5:-1].tolist() == [bool, float, "int64", "category"]
    after = files_of(out)
    assert [name for name in before if before[name] != after[name]] == ["manifest.json"]
    assert not (out / ".shardify").exists()
    assert open_shards(out).schema.encoders["cluster"].values == ("a, c", "b", 'say "d"\nand e')


@pytest.mark.parametrize("on", ["donor_id", "age"])
def test_a_table_is_joined_on_a_column(out, obs, on, size, tmp_path):
    known = obs[on].drop_duplicates().iloc[1:].tolist()
    given = pd.DataFrame({on: known, "site": [f"site {k % 3}" for k in range(len(known))]})
    pd.concat([given] * 20).to_csv(tmp_path / "sites.csv")
    result = run_cli("annotate", out, tmp_path / "sites.csv", "--on", on)
    assert result.status == 0
    assert f"The first without one is 'cell0', whose '{on}' is" in result.err
    expected = obs[on].astype(object).map(given.set_index(on)["site"])
    assert as_objects(open_shards(out).obs["site"]).tolist() == as_objects(expected).tolist()


@pytest.mark.parametrize("saver", ["frame", "csv", "parquet"])
def test_samples_without_a_row_keep_old_values_and_old_codes(out, obs, saver, tmp_path):
    given = pd.DataFrame({"donor_id": ["a new one", None], "age": [1, 2], "flag": [True, False]})
    with pytest.warns(ShardifyWarning, match="2 of 78 samples have a row"):
        shards = annotate(out, SAVERS[saver](given.set_axis(["cell3", "cell5"]), tmp_path / "t"))
    assert shards.obs["age"].dtype == "int64"
    expected = as_objects(obs.assign(flag=None))
    expected.loc[["cell3", "cell5"], given.columns] = given.to_numpy()
    assert_frame_equal(as_objects(shards.obs), expected)
    assert shards.schema.encoders["donor_id"].values[3:] == ("donor 3", "a new one")


def test_a_table_from_r_with_a_row_of_units_has_booleans_and_numbers(out, tmp_path):
    rows = ['"","ok","reads","Age"', ",,count,years", '"cell0",TRUE,NA,1', '"cell1",NA,7,2.5']
    (tmp_path / "r.csv").write_text("\n".join(rows))
    with pytest.warns(ShardifyWarning, match="'Age' is added beside 'age'"):
        found = annotate(out, tmp_path / "r.csv").read_obs(["ok", "reads", "Age"], [0, 1])
    assert found.dtypes.tolist() == ["boolean", "Int64", float]
    assert as_objects(found).to_numpy().tolist() == [[True, None, 1], [None, 7, 2.5]]


def test_a_sparse_column_is_stored_and_unmatched_numbers_are_shown_plainly(out, obs):
    given = pd.Series(np.arange(len(obs)) % 2, obs.index, name="hit")
    assert annotate(out, given.astype("Sparse[int]")).obs["hit"].equals(given)
    with pytest.raises(InputError, match=r"The table has '0\.5', and"):
        annotate(out, pd.Series([0.5], name="score"))


def test_a_shared_name_needs_its_source_or_the_order_of_obs(tmp_path):
    for name, seed in ("a", 0), ("b", 1):
        make_adata((3, 3), seed=seed).write_h5ad(tmp_path / f"{name}.h5ad")
    shards = shardify.convert(tmp_path / "*.h5ad", tmp_path / "out", label="cell_type", quiet=True)
    given = shards.obs[["_source"]].assign(number=range(12))
    with pytest.raises(InputError, match=r"could mean several samples.*Add a _source column"):
        annotate(shards, given[["number"]].iloc[:6])
    assert annotate(shards, given["number"]).obs["number"].tolist() == list(range(12))
    by_stem = given.assign(_source=["a"] * 6 + ["b"] * 6, number=range(12, 24)).iloc[::-1]
    assert annotate(shards, by_stem).obs["number"].tolist() == list(range(12, 24))


def test_numbers_are_taken_for_names_only_where_names_belong(tmp_path):
    adata = make_adata((6, 6), prefix="")
    out, saved = tmp_path / "out", tmp_path / "t.csv"
    obs = shardify.convert(adata[::-1][:10].copy(), out, label="cell_type", quiet=True).obs
    given = pd.DataFrame({"score": np.arange(10) / 7, "rank": np.roll(np.arange(2, 12), 3)})
    with pytest.raises(InputError, match=r"numbers in 'rank'.*by chance.*set_axis"):
        annotate(out, given)
    given = given.set_axis(obs.index)
    with pytest.raises(InputError, match="'column 1', 'rank' could hold the samples' names"):
        annotate(out, SAVERS["csv"](given, saved))
    fewer = given.rename({"2": "0"})  # Now `rank` holds more of the names than the index does.
    for named in given, fewer, SAVERS["csv"](fewer.rename_axis("cell"), saved):
        assert_frame_equal(annotate(out, named).obs[given.columns], given)
    whole = open_shards(out).obs.assign(flag=True)
    assert_frame_equal(annotate(out, SAVERS["csv"](whole, saved)).obs, whole)


@pytest.mark.parametrize(
    "size", ["small", pytest.param("large", marks=pytest.mark.slow)], indirect=True
)
def test_obs_saved_with_one_more_column_changes_only_that(out, obs, size, tmp_path):
    awkward = {
        "drug": ["Erdafitinib ", "DMSO", "DMSO ", "", "cafe\u0301\xa0x"],
        "flags": ["TRUE", "false", "NA"],
        "doses": ["1,000", "2,500.5"],
        "day": pd.date_range("2020", periods=3),
        "wait": pd.to_timedelta([1, 36], "h"),
    }
    given = {name: np.resize(np.asarray(own), len(obs)) for name, own in awkward.items()}
    given["note"] = [f" note {number}" for number in range(len(obs))]
    before = annotate(out, pd.DataFrame(given, obs.index))
    expected = before.obs.assign(flag=True)
    after = annotate(out, SAVERS["csv"](expected, tmp_path / "obs.csv"))
    assert_frame_equal(after.obs, expected, check_exact=True)
    assert after.schema.encoders == before.schema.encoders

    edited = expected[["drug", "flags", "note"]].astype(object)
    edited.iloc[1] = ["Erdafitinib ", "TRUE", "another"]
    after = annotate(out, SAVERS["csv"](edited, tmp_path / "obs.csv"))
    assert_frame_equal(after.obs[edited.columns].astype(object), edited)
    assert after.schema.encoders["drug"] == before.schema.encoders["drug"]


def test_numbers_in_text_are_read_exactly(out, obs, size, tmp_path):
    steps = np.arange(len(obs))
    columns = {
        "score": np.random.default_rng(0).random(len(obs)),
        "rounded": np.resize([0.0, -0.0, 0.5], len(obs)),
        "long": pd.array([None, *(2**53 + steps[1:])], "Int64"),
        "hash": steps.astype("uint64") + np.uint64(2**63),
        "time": 1.7e15 + steps,
    }
    given = pd.DataFrame(columns, obs.index)
    found = annotate(out, SAVERS["csv"](given, tmp_path / "t.csv")).obs
    assert_frame_equal(found[given.columns], given, check_exact=True)
    found = annotate(out, SAVERS["csv"](given[["long"]].iloc[1:3] + 1, tmp_path / "t.csv")).obs
    assert found["long"].iloc[1:4].tolist() == [2**53 + 2, 2**53 + 3, 2**53 + 3]


@pytest.mark.parametrize(
    ("content", "on", "message"),
    [
        ("cell,cell_type\ncell0,B\n", None, r"is the label(.|\n)*--overwrite --labels \S*t.csv$"),
        ("cell,cell_type,x\ncell0,B,1\n", None, "is the label"),
        ("donor_id,cell_type\ndonor 0,B\n", "donor_id", "--obs-table donor_id="),
        ("cell,_split,x\ncell0,test,1\n", None, "To split again"),
        ("cell,x\nAAAC,1\n", None, "The table has 'AAAC', and the shard set has 'cell0'"),
        ("cell,x\ncell0,1\ncell0,2\n", None, "disagree about the 'x' of 'cell0'"),
        ("donor_id,x\ndonor 0,1\ndonor 0,2\n", "donor_id", "disagree about 'donor 0'"),
        ("cell0,1\ncell1,2\n", None, "not with a header"),
        ("cell\ncell0\n", None, "no column to store"),
        ("cell,x,\ncell0,1,2\n", None, "no header in 'column 3'"),
        ("cell,x\n", None, "no rows"),
        ("cell,age\ncell0,old\n", None, "holds text.*77 samples whose 'age' holds numbers"),
        ("donor,x\ndonor 0,1\n", "donor", "Did you mean 'donor_id'"),
    ],
)
def test_a_bad_table_is_refused_and_changes_nothing(out, original, content, on, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        annotate(out, tmp_path / "t.csv", on)
    assert files_of(out) == files_of(original)


@pytest.mark.slow
def test_a_new_term_gets_the_place_that_a_conversion_gives_it(tmp_path, monkeypatch):
    adata, column = make_adata((3, 3)), "kind_ontology_term_id"
    adata.obs[column] = pd.Categorical(["CL:0000084", "CL:0000236"] * 3)
    shards = shardify.convert(adata, tmp_path / "out", label="cell_type", quiet=True)
    given = pd.Series("CL:0000625", adata.obs_names[:1], name=column)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Install shardify"):
        patch.setitem(sys.modules, "cellxgene_ontology_guide.supported_versions", None)
        annotate(shards, given)
    shards = annotate(shards, given)
    adata.obs[column] = shards.obs[column].array
    expected = shardify.convert(adata, tmp_path / "direct", label="cell_type", quiet=True).schema
    assert "CL:0000084" in shards.schema.hierarchies[column].ancestors("CL:0000625")
    assert shards.schema.hierarchies == expected.hierarchies
    assert shards.schema.encoders[column] == expected.encoders[column]


def test_a_value_that_a_stored_hierarchy_lacks_is_reported_with_the_remedy(tmp_path):
    out, file = tmp_path / "out", tmp_path / "sites.csv"
    file.write_text("child,parent\nnew,Oslo\n" + "".join(f"donor {k},Oslo\n" for k in range(4)))
    options = {"hierarchy": {"donor_id": file}, "quiet": True}
    shardify.convert(make_adata((6, 6)), out, label="cell_type", **options)
    with pytest.warns(ShardifyWarning, match="no term: 'new'.*again with --hierarchy donor_id="):
        annotate(out, pd.Series("new", ["cell0"], name="donor_id"))
    shards = shardify.convert(out, out, overwrite=True, **options)
    assert shards.schema.hierarchies["donor_id"].ancestors("new") == ("Oslo",)


def test_an_unfinished_append_must_be_finished_first(out, results, tmp_path):
    make_adata(seed=5, prefix="later").write_h5ad(tmp_path / "later.h5ad")
    assert run_cli("plan", tmp_path / "later.h5ad", out, "--append").status == 0
    with pytest.raises(ShardifyError, match="unfinished conversion"):
        annotate(out, results)


@pytest.mark.slow
def test_cells_without_a_value_to_balance_by_are_not_called_unlabelled(out, results, caplog):
    annotate(out, results["cluster"].iloc[:60])
    with caplog.at_level("INFO", "shardify"), pytest.warns(ShardifyWarning) as caught:
        wds_loader(out, split="all", balance_by="cluster", ratios="balanced")
    messages = " ".join(str(warning.message) for warning in caught) + caplog.text
    assert "never draws the 18 of 78 samples whose 'cluster' is unknown" in messages
    assert "no label" not in messages


@pytest.mark.slow
def test_a_loader_uses_the_columns_and_is_not_disturbed_when_they_change(out, results):
    shards = annotate(out, results)
    options = {"where": "keep", "balance_by": "cluster", "obs": ["score"], "batch_size": 8}
    loader = wds_loader(out, **options)
    pickled, expected = pickle.dumps(loader), indices(wds_loader(out, **options))
    batches = iter(loader)
    first = next(batches)
    for _ in range(2):
        annotate(out, results.set_axis(np.roll(results.index, _ + 1)))
    assert [first["index"].tolist(), *indices(batches)] == expected
    assert indices(pickle.loads(pickled)) == expected  # As a worker that starts now would.
    assert shards.obs["keep"].iloc[first["index"]].all()
    assert first["obs"]["score"].tolist() == shards.obs["score"].iloc[first["index"]].tolist()


@pytest.mark.parametrize(
    ("column", "options"),
    [("keep", {"where": "keep and age > 0"}), ("donor_id", {"balance_by": "donor_id"})],
)
@pytest.mark.slow
def test_a_state_is_refused_only_while_its_column_differs(out, obs, results, column, options):
    before = annotate(out, results).obs[column]
    loader = wds_loader(out, batch_size=4, obs=["score"], **options)
    batches = iter(loader)
    next(batches)
    state, rest = json.loads(json.dumps(loader.state_dict())), indices(batches)

    def resumed():
        loader = wds_loader(out, batch_size=4, obs=["score"], **options)
        loader.load_state_dict(state)
        return indices(loader)

    annotate(out, pd.DataFrame({"score": 0.0, "other": 1, column: before}))
    shardify.convert(make_adata((5, 5), seed=2, prefix="later"), out, append=True, quiet=True)
    assert resumed() == rest
    annotate(out, before.set_axis(before.index[::-1]))
    with pytest.raises(InputError, match=f"The obs column '{column}' had other values"):
        resumed()
    annotate(out, before)
    assert resumed() == rest
    assert run_cli("verify", out).status == 0


@pytest.mark.slow
def test_statistics_go_when_their_batch_column_changes(out, obs, results):
    pytest.importorskip("skmisc")
    assert run_cli("stats", out, "--batch", "donor_id").status == 0
    assert annotate(out, results).schema.statistics is not None
    assert annotate(out, obs["donor_id"].set_axis(obs.index[::-1])).schema.statistics is None


def test_inspect_lists_the_annotated_columns(out, results):
    annotate(out, results[["keep", "cluster"]])
    assert "annotated keep, cluster" in run_cli("inspect", out).out


@pytest.mark.slow
def test_the_command_that_the_error_gives_relabels(out, obs, tmp_path):
    with pytest.raises(InputError, match=f"add rows for the other {len(obs) - 2} samples"):
        annotate(out, pd.Series("B cell", obs.index[:2], name="cell_type"))
    pd.Series("B cell", obs.index, name="cell_type").to_csv(tmp_path / "labels.csv")
    refused = run_cli("annotate", out, tmp_path / "labels.csv")
    assert refused.status == 1
    assert run_cli(*shlex.split(refused.err.splitlines()[-1])[1:]).status == 0
    assert open_shards(out).counts("all")["B cell"] == len(obs)


@pytest.mark.parametrize("kind", ["sets", "mix"])
@pytest.mark.slow
def test_sets_and_a_mix_use_a_new_column_and_name_it_when_it_changes(out, original, results, kind):
    def loader():
        if kind == "sets":
            return wds_loader(out, sets=shardify.Sets(2, by="cluster"), batch_size=2)
        return wds_loader([original, out], balance_by="cluster", ratios="balanced", batch_size=2)

    clusters = annotate(out, results).obs["cluster"]
    first = loader()
    rows = next(iter(first))["index"].numpy() % len(clusters)
    assert (
        kind == "mix" or (clusters.to_numpy()[rows[:, 0]] == clusters.to_numpy()[rows[:, 1]]).all()
    )
    loader().load_state_dict(first.state_dict())
    annotate(out, clusters.set_axis(clusters.index[::-1]))
    with pytest.raises(InputError, match="The obs column 'cluster' had other values"):
        loader().load_state_dict(first.state_dict())
