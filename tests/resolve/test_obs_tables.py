"""`--obs-table` and `--obs-alias`, against pandas' own merge."""

import anndata
import numpy as np
import pandas as pd
import pytest
from builders import run_cli

import shardify
from shardify import InputError, ShardifyWarning

SAMPLES = "sample,drug,dose\ns1,aspirin,0.5\ns2,DMSO,0\ns3,aspirin,5\nunused,statin,1\n"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(name="a", **columns):
    obs = pd.DataFrame(columns).rename(index=lambda row: f"{name}{row}")
    counts = np.random.default_rng(ord(name)).integers(1, 99, (len(obs), 3))
    return anndata.AnnData(counts.astype("f4"), obs, pd.DataFrame(index=["A", "B", "C"]))


def written(text, name="samples.csv"):
    with open(name, "w") as file:  # noqa: PTH123
        file.write(text)
    return name


def convert(inputs, **options):
    if "label" not in options and "append" not in options:
        options["no_label"] = True
    return shardify.convert(inputs, "out", quiet=True, **options)


def values(shards, column):
    return [None if pd.isna(value) else value for value in shards.obs[column]]


def test_a_later_table_joins_on_an_earlier_one_and_serves_other_options():
    drugs = pd.DataFrame({"Moa": ["COX", "none"]}, pd.Index(["aspirin", "DMSO"], name="drug"))
    adata = cells(sample=["s3", "s1", "s2", "s1"])
    tables = {"sample": written(SAMPLES), "drug": drugs}
    shards = convert(adata, obs_table=tables, label="moa", where="dose < 1")
    assert values(shards, "dose") == [0.5, 0, 0.5]
    assert shards.counts() == {"COX": 2, "none": 1}


def test_two_tables_join_on_one_column():
    tables = [f"sample={written(SAMPLES)}", "sample=" + written("sample,plate\ns1,p\n", "b.csv")]
    shards = convert(cells(sample=["s1", "s1"]), obs_table=tables)
    assert (values(shards, "drug"), values(shards, "plate")) == (["aspirin"] * 2, ["p"] * 2)


@pytest.mark.parametrize(
    ("keys", "table_keys"),
    [
        (["a ", " b"], [" a", "b"]),
        ([1, 2], ["1", "2.0"]),
        ([1.0, 2.5], ["01", "2.50"]),
        (["007", "08"], [7, 8]),
        ([1031, 2000], ["1,031", "2 000"]),
        (["1", "2"], [1.0, 2.0]),
        (["01", "1"], ["01", "1"]),
        ([2**60, 2**60 + 1], [str(2**60), str(2**60 + 1)]),
    ],
)
@pytest.mark.slow
def test_keys_meet_across_spaces_and_types(keys, table_keys):
    table = pd.DataFrame({"donor": table_keys, "sex": ["f", "m"]})[::-1]
    assert values(convert(cells(donor=keys), obs_table={"donor": table}), "sex") == ["f", "m"]


def test_a_row_of_units_leaves_numbers_as_numbers():
    table = written("Doses\n\nSample;dose\n;uM\ns1;0,05\ns2;5\n")
    shards = convert(cells(sample=["s1", "s2"]), obs_table={"sample": table})
    assert values(shards, "dose") == [0.05, 5]


def test_two_names_of_one_number_stay_apart():
    table = pd.DataFrame({"well": ["1.1"], "sex": ["f"]})
    with pytest.warns(ShardifyWarning, match="no row for 1 key: '1.10'"):
        shards = convert(cells(well=["1.1", "1.10"]), obs_table={"well": table})
    assert values(shards, "sex") == ["f", None]


def test_a_column_that_obs_has_is_kept_once_if_it_agrees():
    inputs = [cells(sample=["s1", "s2"], drug=["aspirin ", "DMSO"], dose=[0.5, 9])]
    shards = convert([*inputs, cells("b", sample=["s3"])], obs_table={"sample": written(SAMPLES)})
    assert values(shards, "drug") == ["aspirin ", "DMSO", "aspirin"]
    assert "drug_original" not in shards.obs
    assert values(shards, "dose") == [0.5, 0, 5]
    assert values(shards, "dose_original") == [0.5, 9, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,a,b\ns1,x,1\ns1 ,x,2\n", "rows that disagree about 's1', in 'b'"),
        ("sample,a\nS1,x\n", "The table has 'S1', and the inputs have 's1'"),
        ("sample\ns1\n", "no column to join"),
        ("sample,a\n", "The table has none"),
        ("id,a\nq,x\n", "has no column 'sample'"),
        ("id,parent\ns1,s1\n", "Each of 'id', 'parent' could be"),
        ("s1,x\ns2,y\n", "not with a header"),
    ],
)
def test_a_bad_table_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(cells(sample=["s1", "s2"]), obs_table={"sample": written(text)})
    assert not (tmp_path / "out").exists()


def test_a_table_may_name_the_input_files_under_any_header():
    for name in "ab":
        cells(name, n=[1]).write_h5ad(f"{name}.h5ad")
    table = written("accession,tissue\nb,lung\na.h5ad,liver\na.h5ad,liver\nc,skin\n")
    shards = convert(["a.h5ad", "b.h5ad"], obs_table={"_source": table})
    assert values(shards, "tissue") == ["liver", "lung"]


def test_inspect_shows_aliases_tables_and_keys_without_a_row():
    cells(sample=["s1", "s9"]).write_h5ad("a.h5ad")
    cells("b", orig=["s2"]).write_h5ad("b.h5ad")
    options = ["--obs-alias", "orig=sample", "--obs-table", f"sample={written(SAMPLES)}"]
    shown = run_cli("inspect", "a.h5ad", "b.h5ad", *options, "--label", "drug").out
    assert "orig as sample, in 1 input" in shown
    assert "samples.csv on sample: 'drug', 'dose', for 2 of 3 cells; no row for 1 key" in shown


def test_an_alias_joins_two_names_and_must_apply_somewhere():
    inputs = [cells(cell_type=["T"]), cells("b", CellType=["B"])]
    with pytest.raises(InputError, match="No input has the obs column 'Celltype'"):
        convert(inputs, obs_alias={"Celltype": "cell_type"})
    shards = convert(inputs, obs_alias={"CellType": "cell_type"}, label="cell_type")
    assert values(shards, "cell_type") == ["T", "B"]
    assert "CellType" not in shards.obs


def test_the_inputs_own_label_and_split_follow_their_aliases():
    samples = [
        {"x": np.ones(2), "label": label, "split": split}
        for label, split in zip("abab", ["train", "train", "val", "val"], strict=True)
    ]
    aliases = {"label": "kind", "split": "published"}
    shards = shardify.convert(iter(samples), "out", obs_alias=aliases, quiet=True)
    assert values(shards, "kind") == list("abab") and list(shards.classes) == ["a", "b"]
    assert values(shards, "_split") == values(shards, "published")


def test_an_alias_overwrites_no_column():
    with pytest.warns(ShardifyWarning, match="renames nothing"):
        shards = convert(cells(old=["x"], new=["y"]), obs_alias="old=new")
    assert values(shards, "old") + values(shards, "new") == ["x", "y"]


@pytest.mark.slow
def test_an_append_inherits_the_table_even_when_it_has_gone(tmp_path):
    options = {"obs_table": {"sample": written(SAMPLES)}, "obs_alias": "orig=sample"}
    convert(cells(orig=["s1"]), label="drug", **options)
    convert(cells("b", sample=["s2"]), append=True)
    (tmp_path / "samples.csv").unlink()
    shards = convert(cells("c", orig=["s2", "s1"]), append=True)
    assert values(shards, "dose") == [0.5, 0, 0, 0.5]
    with pytest.raises(InputError, match=r"no row for the key 's3'.*--obs-table sample=FILE"):
        convert(cells("d", sample=["s3"]), append=True)
    table = {"sample": written(SAMPLES, "moved.csv")}
    shards = convert(cells("d", sample=["s3"]), append=True, obs_table=table)
    assert shards.counts() == {"aspirin": 3, "DMSO": 2}


def test_an_append_inherits_a_data_frame():
    table = pd.DataFrame({"sample": ["s1", "s2"], "age": [30, 40]})
    convert(cells(sample=["s1", "s2"]), obs_table={"sample": table})
    assert values(convert(cells("b", sample=["s2"]), append=True), "age") == [30, 40, 40]
    convert(cells("c", sample=["s2"]), append=True, obs_table={"sample": table.assign(age=50)})
    with pytest.raises(InputError, match="no row for the key 's1'"):
        convert(cells("d", sample=["s1"]), append=True)


def test_a_job_notices_that_its_table_has_changed():
    cells(sample=["s1"]).write_h5ad("a.h5ad")
    run_cli("plan", "a.h5ad", "out", "--obs-table", f"sample={written(SAMPLES)}", "--no-label")
    written(SAMPLES.replace("0.5", "0.7"))
    assert not run_cli("task", "out", "encode").status
    assert "has changed since the job was planned" in run_cli("task", "out", "write").err


def test_the_tables_of_tahoe_join_as_pandas_joins_them(shared_data):
    paths = {
        name: shared_data / "tahoe" / f"{name}_metadata.parquet" for name in ("sample", "drug")
    }
    samples, drugs = map(pd.read_parquet, paths.values())
    with pytest.warns(ShardifyWarning, match="no row for 1 key: 'DMSO_TF'"):
        shards = convert(cells(sample=samples["sample"][::-1].tolist()), obs_table=paths)
    trimmed = [table.assign(drug=table["drug"].str.strip()) for table in (samples[::-1], drugs)]
    expected = trimmed[0].merge(trimmed[1], how="left", on="drug")
    for column in expected.columns.drop("drug"):
        assert values(shards, column) == [None if pd.isna(v) else v for v in expected[column]]


def test_keys_may_be_an_index_of_consecutive_numbers_in_parquet():
    index = pd.RangeIndex(1, 4, name="donor")
    pd.DataFrame({"visits": [3, 1, 2]}, index).to_parquet("donors.parquet")
    shards = convert(cells(donor=[1, 2, 3]), obs_table={"donor": "donors.parquet"})
    assert values(shards, "visits") == [3, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        '"","sample","drug","dose"\n"1","s1","aspirin",5\n"2","s1","aspirin",5\n',
        ",Treatment,\nsample,drug,dose\ns1,aspirin,5\n",
    ],
    ids=["row numbers", "merged cells"],
)
def test_what_a_program_adds_around_the_table_is_not_joined(text):
    shards = convert(cells(sample=["s1"]), obs_table={"sample": written(text)})
    assert [name for name in shards.obs if name[0] != "_"] == ["sample", "drug", "dose"]
