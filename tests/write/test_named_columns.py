"""The columns of a table in obsm are matched between inputs by their names."""

import itertools
import json
import zipfile

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from builders import make_adata, run_cli

from shardify import Field, InputError, Schema, ShardifyWarning, Source, convert, wds_loader

VALUES = {"CD4": 1.0, "CD8": 2.0, "CD45RA/RO": 3.0, "CD19": 4.0}
PANEL = ("CD4", "CD8", "CD45RA/RO")
ROW = [1.0, 2.0, 3.0]
ROTATED = PANEL[1:] + PANEL[:1]

pytestmark = pytest.mark.filterwarnings("ignore:Forward slashes")


def cells(columns, seed=0, *, named=True):
    adata = make_adata((4, 2), seed=seed, prefix=f"cell{seed}-")
    table = pd.DataFrame({name: VALUES[name] for name in columns}, adata.obs_names)
    adata.obsm["protein"] = table if named else table.to_numpy()
    return adata


def proteins(data, **options):
    batches = wds_loader(data, fields=["x", "protein"], shuffle=False, batch_size=4, **options)
    return [row for batch in batches for row in batch["protein"].tolist()]


def exported(out):
    assert run_cli("export", out, out.parent / "back.h5ad").status == 0
    return ad.read_h5ad(out.parent / "back.h5ad")


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.slow
def test_columns_meet_by_name_in_any_order_and_come_back_as_a_table(tmp_path, encoding):
    for seed, order in enumerate(itertools.permutations(PANEL)):
        cells(order, seed).write_h5ad(tmp_path / f"{seed}.h5ad")
    shards = convert(tmp_path / "*.h5ad", tmp_path / "out", obsm="protein", encoding=encoding)
    assert [field.columns for field in shards.fields] == [None, PANEL]
    assert proteins(shards) == [ROW] * 36
    back = exported(tmp_path / "out")
    expected = pd.DataFrame([ROW] * 36, back.obs_names, list(PANEL))
    pd.testing.assert_frame_equal(back.obsm["protein"], expected)


def test_a_job_array_appends_in_the_order_of_the_shard_set(tmp_path):
    convert(cells(PANEL), out := tmp_path / "out", obsm="protein")
    cells(ROTATED, 1).write_h5ad(tmp_path / "b.h5ad")
    steps = [["task", out, "encode"], ["task", out, "write"], ["finish", out]]
    for words in (["plan", tmp_path / "b.h5ad", out, "--append"], *steps):
        assert run_cli(*words).status == 0
    assert proteins(out) == [ROW] * 12


def test_a_saved_schema_orders_a_conversion_and_a_query(tmp_path):
    convert(cells(PANEL), tmp_path / "a", obsm="protein").schema.save(like := tmp_path / "schema")
    assert Schema.load(like).fields[1].columns == PANEL
    assert proteins(convert(cells(ROTATED), tmp_path / "b", obsm="protein", like=like)) == [ROW] * 6
    assert proteins(cells(ROTATED), like=like) == [ROW] * 6
    with pytest.warns(ShardifyWarning, match="left out: 'CD19'"):
        assert proteins(cells(["CD19", *ROTATED]), like=like) == [ROW] * 6
    with pytest.raises(InputError, match="schema has 'CD4'"):
        proteins(cells(PANEL[1:]), like=like)


@pytest.mark.parametrize("other", [PANEL[:2], (*PANEL, "CD19"), (*PANEL[:2], "CD19")])
def test_tables_with_other_names_are_refused(tmp_path, other):
    with pytest.raises(InputError, match=r"matched by name, and only AnnData \d has 'CD"):
        convert([cells(PANEL), cells(other, 1)], tmp_path / "out", obsm="protein")
    convert(cells(PANEL), tmp_path / "out", obsm="protein")
    with pytest.raises(InputError, match="matched by name"):
        convert(cells(other, 1), tmp_path / "out", append=True)


@pytest.mark.parametrize("named_first", [True, False])
def test_names_on_one_side_only_get_a_warning(tmp_path, named_first):
    convert(cells(PANEL, named=named_first), tmp_path / "out", obsm="protein")
    with pytest.raises(InputError, match="but no names and shape"):
        convert(cells(PANEL[:2], 1, named=not named_first), tmp_path / "out", append=True)
    with pytest.warns(ShardifyWarning, match="no names in .* matched by position"):
        shards = convert(cells(PANEL, 1, named=not named_first), tmp_path / "out", append=True)
    assert (shards.fields[1].columns, proteins(shards)) == (PANEL, [ROW] * 12)


def test_arrays_of_different_widths_get_a_warning(tmp_path):
    inputs = [cells(PANEL, named=False), cells(PANEL[:2], 1, named=False)]
    with pytest.warns(ShardifyWarning, match=r"shape \(3,\) in AnnData 1, but \(2,\)"):
        convert(inputs, tmp_path / "out", obsm="protein")


def test_repeated_names_are_not_kept(tmp_path):
    adata = cells(PANEL)
    adata.obsm["protein"].columns = ["CD4", "CD4", "CD8"]
    with pytest.warns(ShardifyWarning, match="share a name"):
        shards = convert(adata, tmp_path / "out", obsm="protein")
    assert (shards.fields[1].columns, proteins(shards)) == (None, [ROW] * 6)


def test_a_table_whose_cells_are_in_another_order_is_refused(tmp_path):
    cells(PANEL).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file["obsm/protein/_index"][:] = file["obs/_index"][:][::-1]
    with pytest.raises(InputError, match="in another order than obs"):
        convert(tmp_path / "a.h5ad", tmp_path / "out", obsm="protein")


def test_names_are_stored_only_where_earlier_releases_ignore_them(tmp_path):
    convert(cells(PANEL), tmp_path / "out", obsm="protein").schema.save(tmp_path / "schema")
    x, protein = json.loads((tmp_path / "out/manifest.json").read_text())["fields"]
    assert ("columns" in x, protein["columns"]) == (False, list(PANEL))
    with zipfile.ZipFile(tmp_path / "schema") as archive:
        fields = json.loads(archive.read("schema.json"))["fields"]
    assert [list(field) for field in fields] == [list(x)] * 2


@pytest.mark.parametrize("index_name", ["barcode", "guide 7"])
def test_a_table_comes_back_beside_a_named_index(tmp_path, index_name):
    adata = make_adata((2,))
    adata.obs.index.name = index_name
    names = [f"guide {i}" for i in range(9)]
    values = np.arange(2 * len(names), dtype=np.int16).reshape(2, -1)
    adata.obsm["guides"] = table = pd.DataFrame(values, adata.obs_names, names)
    convert(adata, tmp_path / "out", obsm="guides")
    back = exported(tmp_path / "out").obsm["guides"]
    pd.testing.assert_frame_equal(back, table, check_names=False)


class Readings(Source):
    def __init__(self, columns):
        self.columns = columns

    @property
    def name(self):
        return "+".join(self.columns)

    def fields(self):
        return [Field("protein", "array", "float64", (3,), columns=list(self.columns))]

    def obs(self):
        return pd.DataFrame(index=[self.name])

    def read(self, start, stop, workspace):
        yield {"protein": [np.array([VALUES[name] for name in self.columns])]}


def test_any_source_can_name_its_columns(tmp_path):
    shards = convert([Readings(PANEL), Readings(ROTATED)], tmp_path / "out", no_label=True)
    assert next(iter(wds_loader(shards, batch_size=2)))["protein"].tolist() == [ROW] * 2
    with pytest.raises(InputError, match="a different name for each column"):
        convert(Readings(PANEL[:2]), tmp_path / "other", no_label=True)
